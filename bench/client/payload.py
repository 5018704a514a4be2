"""Keys and values. Each is a function of its number, so any process can make or check it."""

from __future__ import annotations

import functools
import hashlib
import mmap
from collections.abc import Sequence

import numpy as np

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
HUGE_PAGE = 2 * MIB


class WrongBytes(Exception):
    """A store lost or changed a value, so its figures mean nothing."""


def key(number: int) -> bytes:
    return hashlib.sha256(b"%d" % number).digest()


def size_name(nbytes: int) -> str:
    return f"{nbytes // MIB} MiB" if nbytes >= MIB else f"{nbytes // KIB} KiB"


def allocate(nbytes: int) -> np.ndarray:
    """Private memory, aligned and touched, in huge pages if the kernel gives them."""
    room = np.frombuffer(mmap.mmap(-1, nbytes + HUGE_PAGE, flags=mmap.MAP_PRIVATE), np.uint8)
    room.base.obj.madvise(mmap.MADV_HUGEPAGE)
    start = -room.ctypes.data % HUGE_PAGE
    memory = room[start : start + nbytes]
    memory[:] = 0
    return memory


@functools.cache
def _pattern(size: int) -> np.ndarray:
    words = np.random.default_rng(size).integers(2**64, size=size // 8, dtype=np.uint64)
    words[0] = 0  # so that a value's first byte is its number's
    return words


def _words(memory: np.ndarray, size: int, count: int) -> np.ndarray:
    return memory[: count * size].view(np.uint64).reshape(count, size // 8)


def fill(memory: np.ndarray, size: int, numbers: Sequence[int]) -> None:
    """Write these values in a row. No two values have a word in common at the same place."""
    column = np.asarray(numbers, np.uint64)[:, None]
    np.bitwise_xor(_pattern(size), column, out=_words(memory, size, len(numbers)))


def verify(memory: np.ndarray, size: int, numbers: Sequence[int]) -> None:
    """Check every byte of these values in a row. It spoils them, so that none passes twice."""
    words = _words(memory, size, len(numbers))
    words ^= _pattern(size)
    expected = np.asarray(numbers, np.uint64)
    wrong = (words.min(axis=1) != expected) | (words.max(axis=1) != expected)
    if wrong.any():
        raise WrongBytes(f"value {expected[wrong][0]} of {size_name(size)} came back changed")
