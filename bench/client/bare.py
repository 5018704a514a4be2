"""memcpy and the bare C loops, between the same kinds of memory that the stores copy."""

from __future__ import annotations

import os
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import cffi
import numpy as np

from bench.client import payload
from bench.client.timing import Round


class Variant(NamedTuple):
    threads: int
    lanes: int  # 0 is memcpy
    stream: bool


MEMCPY = Variant(1, 0, False)


def variants(threads: int) -> list[Variant]:
    """Which is fastest depends on the CPU, and on whether the destination is in its cache."""
    shapes = [(0, False), (1, True), (2, True), (2, False), (4, False)]
    return [Variant(threads, lanes, stream) for lanes, stream in shapes]


class Bare:
    def __init__(self, working_set: int, memory_bytes: int) -> None:
        self.ffi = cffi.FFI()
        self.ffi.cdef("double bare_copy(void *, void *, size_t, size_t, size_t, size_t, int);")
        with tempfile.TemporaryDirectory() as folder:
            command = [os.environ.get("CC", "cc"), "-O3", "-march=native", "-pthread", "-shared"]
            source, library = Path(__file__).with_suffix(".c"), f"{folder}/bare.so"
            subprocess.run([*command, "-fPIC", source, "-o", library], check=True)
            self.library = self.ffi.dlopen(library)
        self.pool, self.memory = payload.allocate(working_set), payload.allocate(memory_bytes)

    def expect(self, size: int) -> None:
        self.size = size

    def put(self, variant: Variant, numbers: Sequence[int]) -> Round:
        payload.fill(self.memory, self.size, numbers)
        return self._copy(variant, self._at(self.pool, numbers), self._places(len(numbers)))

    def get(self, variant: Variant, numbers: Sequence[int], reuse: bool = False) -> Round:
        places = self._at(self.memory, [0] * len(numbers)) if reuse else self._places(len(numbers))
        timed = self._copy(variant, places, self._at(self.pool, numbers))
        payload.verify(self.memory, self.size, numbers[-1:] if reuse else numbers)
        return timed

    def _at(self, memory: np.ndarray, positions: Sequence[int]) -> np.ndarray:
        return memory.ctypes.data + np.array(positions, np.int64) * self.size

    def _places(self, count: int) -> np.ndarray:
        return self._at(self.memory, range(count))

    def _copy(self, variant: Variant, to: np.ndarray, source: np.ndarray) -> Round:
        lists = self.ffi.from_buffer(to), self.ffi.from_buffer(source)
        seconds = self.library.bare_copy(*lists, len(to), self.size, *variant)
        return Round(seconds, len(to), nbytes=len(to) * self.size)
