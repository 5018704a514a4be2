"""Keys: made from tokens, and packed for the pool."""

from __future__ import annotations

import array
import functools
import hashlib
import operator
import struct
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

Key = bytes | str

MAX_KEY = 4096
HELD = 32  # the pool holds a key of up to this many bytes as it is, and a longer one as a digest
DIGEST = 255  # the length that marks a digest
RECORD = 34  # sizeof(shmc_key)


def prefix_keys(
    token_ids: Iterable[int], chunk_tokens: int = 256, *, salt: bytes = b""
) -> list[bytes]:
    """One 32-byte key for each full chunk of tokens. Each covers the salt and all tokens so far.

    The keys are the same in every process and release.
    """
    chunk_tokens = operator.index(chunk_tokens)
    if not 0 < chunk_tokens < 2**32:
        raise ValueError(f"chunk_tokens must be a positive number, not {chunk_tokens}")
    if not isinstance(salt, bytes | bytearray):
        raise TypeError(f"salt must be bytes, not {type(salt).__name__}")
    data, step = _token_bytes(token_ids), 4 * chunk_tokens
    key = hashlib.sha256(b"shmcache prefix 1" + struct.pack("<I", chunk_tokens) + salt).digest()
    keys = []
    for start in range(0, len(data) - step + 1, step):
        key = hashlib.sha256(key + data[start : start + step]).digest()
        keys.append(key)
    return keys


def _token_bytes(token_ids: Any) -> bytes:
    """Each id as four bytes, little-endian as both supported architectures are."""
    out_of_range = ValueError("token ids must be from 0 to 2**32 - 1")
    if isinstance(token_ids, str | bytes | bytearray):
        raise TypeError("token_ids must be a sequence of integers: tokenize the text first")
    if hasattr(token_ids, "ndim"):
        if token_ids.ndim != 1:
            raise ValueError(f"token_ids must be one prompt, not of shape {tuple(token_ids.shape)}")
        ids = np.asarray(token_ids.cpu() if hasattr(token_ids, "cpu") else token_ids)
        if ids.size and ids.dtype.kind not in "iu":
            raise TypeError(f"token ids must be integers, not {ids.dtype}")
        if ids.size and (int(ids.min()) < 0 or int(ids.max()) >= 2**32):
            raise out_of_range
        return ids.astype("<u4").tobytes()
    try:
        return array.array("I", token_ids).tobytes()
    except OverflowError:
        raise out_of_range from None
    except TypeError as error:
        raise TypeError(f"token_ids must be a sequence of integers: {error}") from None


def held_form(key: Key) -> tuple[bytes, int]:
    """The bytes and the length by which the pool knows a key."""
    if isinstance(key, str):
        key = key.encode()
    elif not isinstance(key, bytes | bytearray):
        raise TypeError(f"a key must be bytes or str, not {type(key).__name__}")
    if not 0 < len(key) <= MAX_KEY:
        raise ValueError(f"a key must be 1 to {MAX_KEY} bytes, not {len(key)}")
    if len(key) > HELD:
        return hashlib.sha256(key).digest(), DIGEST
    return bytes(key), len(key)


@functools.lru_cache(maxsize=32)
def _packer(count: int) -> struct.Struct:
    return struct.Struct(f"{RECORD}p" * count)


def pack_keys(keys: Sequence[Key]) -> bytes:
    """An array of shmc_key."""
    if isinstance(keys, str | bytes):
        raise TypeError("expected a list of keys, not one key")
    if not isinstance(keys, list | tuple):
        keys = list(keys)
    # shmc_key is a Pascal string, so struct packs short bytes keys with no Python work for each.
    if keys and type(keys[0]) is bytes and len(keys) <= 4096:
        try:
            packed = _packer(len(keys)).pack(*keys)
        except struct.error:
            return _pack_one_by_one(keys)
        lengths = packed[::RECORD]
        if 0 not in lengths and HELD + 1 not in lengths:
            return packed
    return _pack_one_by_one(keys)


def _pack_one_by_one(keys: Sequence[Key]) -> bytes:
    record = struct.Struct(f"B{RECORD - 1}s").pack
    return b"".join([record(length, held) for held, length in map(held_form, keys)])
