"""Times a store's calls and checks the bytes. Runs in a worker, beside nothing else."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from bench.client import payload
from bench.client.payload import WrongBytes
from bench.client.peers.base import Store
from bench.client.timing import Round, time_all, time_each


class Client:
    """A call takes `batch` values, which have the numbers from its `first` on."""

    def __init__(self, kind: type[Store], address: Any, memory_bytes: int) -> None:
        self.store = kind(address, memory_bytes)

    def expect(self, size: int, batch: int = 1) -> None:
        self.size, self.batch = size, batch
        self.store.expect(size)
        values = self.store.memory.reshape(-1, size)
        places = [self.store.place(value) for value in values]
        batches = [places[start : start + batch] for start in range(0, len(places), batch)]
        self.places = places if batch == 1 else batches

    def clear(self) -> None:
        self.store.clear()

    def put(self, firsts: Sequence[int], limit: float = math.inf) -> Round:
        payload.fill(self.store.memory, self.size, self._numbers(firsts))
        loop = self.store.put if self.batch == 1 else self.store.put_batch
        source, places = self.store.source, self.places[: len(firsts)]
        values = [source(one) if self.batch == 1 else list(map(source, one)) for one in places]
        timed = time_each(loop, list(zip(self._keys(firsts), values, strict=True)), limit)
        timed.nbytes = timed.result * self.size
        return timed

    def get(self, firsts: Sequence[int], limit: float = math.inf, reuse: bool = False) -> Round:
        """With `reuse` every call fills the same place, and only the last can be checked."""
        places = self.places[:1] * len(firsts) if reuse else self.places
        loop = self.store.get if self.batch == 1 else self.store.get_batch
        timed = time_each(loop, list(zip(self._keys(firsts), places, strict=False)), limit)
        _require(timed.result, timed.calls * self.batch, "values copied")
        done = firsts[timed.calls - 1 if reuse else 0 : timed.calls]
        payload.verify(self.store.memory, self.size, self._numbers(done))
        timed.nbytes = timed.result * self.size
        return timed

    def probe(self, operation: str, firsts: Sequence[int], limit: float = math.inf) -> Round:
        """`contains`, `lookup` or `view`: half of the calls for the p99, half for the median."""
        loop, half = getattr(self.store, operation), len(firsts) // 2
        each = time_each(loop, self._keys(firsts[:half]), limit / 2)
        rest = firsts[half : half + each.calls]
        timed = time_all(loop, self._keys(rest))
        numbers = self._numbers([*firsts[: each.calls], *rest])
        expected = sum(number % 256 for number in numbers) if operation == "view" else len(numbers)
        _require(each.result + timed.result, expected, f"the result of {operation}")
        timed.latencies = each.latencies
        return timed

    def _numbers(self, firsts: Sequence[int]) -> list[int]:
        return [number for first in firsts for number in range(first, first + self.batch)]

    def _keys(self, firsts: Sequence[int]) -> list[Any]:
        if self.batch == 1:
            return [self.store.key(first) for first in firsts]
        return [self.store.keys(range(first, first + self.batch)) for first in firsts]


def _require(found: int, expected: int, what: str) -> None:
    if found != expected:
        raise WrongBytes(f"{what}: {found}, where {expected} was expected")
