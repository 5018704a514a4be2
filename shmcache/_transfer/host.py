"""Copies between chunks and paged KV in host memory: one C call a batch, no buffer between."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from shmcache import Cache, Spans
from shmcache._transfer.job import Control, Prefix, SaveResult, chunks_per_batch
from shmcache._transfer.pages import SKIP, BlockTable, PagedKV


class HostCopier:
    def __init__(self, kv: PagedKV) -> None:
        if kv.device.type != "cpu":
            raise ValueError(f"this KV is on {kv.device}, not in host memory")
        self.kv = kv
        self._addresses, self._lengths, self._steps = kv.runs()
        self._discarded = np.empty(self._lengths.max(), dtype=np.uint8)

    def save(
        self,
        cache: Cache,
        keys: Sequence[bytes],
        table: BlockTable,
        *,
        start: int = 0,
        epoch: int | None = None,
    ) -> int:
        """Like `Cache.put_prefix`, with the blocks in row `i` as the value of `keys[start + i]`."""
        self.kv.check(table, lowest=0)
        return cache.put_prefix(keys, self._spans(table), start=start, epoch=epoch)

    def load(self, cache: Cache, keys: Sequence[bytes], table: BlockTable) -> int:
        """Load `keys[i]` into the blocks in row `i`; returns how many leading keys were loaded."""
        self.kv.check(table, lowest=SKIP)
        return cache.get_prefix(keys, self._spans(table))

    def _spans(self, table: BlockTable) -> list[Spans]:
        addresses = self._addresses + table[:, :, None] * self._steps
        addresses[table == SKIP] = self._discarded.ctypes.data
        lengths = np.tile(self._lengths, table.shape[1])
        return [Spans(row.ravel(), lengths, owner=self, dtype=self.kv.dtype) for row in addresses]


class HostTransfer:
    def __init__(self, kv: PagedKV) -> None:
        self.kv, self._copier = kv, HostCopier(kv)

    def load(self, cache: Cache, keys: Sequence[bytes], table: BlockTable, control: Control) -> int:
        size, loaded = chunks_per_batch(table.shape[1] * self.kv.block_bytes), 0
        for first in range(0, len(keys), size):
            if loaded < first or control.stopped():
                break
            batch = slice(first, first + size)
            loaded += self._copier.load(cache, keys[batch], table[batch])
        return loaded

    def save(self, cache: Cache, prefix: Prefix, table: BlockTable, control: Control) -> SaveResult:
        keys, start, epoch = prefix
        epoch = cache.epoch if epoch is None else epoch
        size, copied = chunks_per_batch(table.shape[1] * self.kv.block_bytes), 0
        for first in range(start, start + max(1, len(table)), size):
            rows = table[first - start :][: 0 if control.stopped() else size]
            new = [key not in cache for key in keys[first : first + len(rows)]]
            present = self._copier.save(cache, keys, rows, start=first, epoch=epoch)
            copied += sum(new[: max(0, present - first)])
            if present < first + size:
                break
        return SaveResult(present, copied)
