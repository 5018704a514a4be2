"""Copies between chunks and paged KV in host memory: one C call a batch, no buffer between."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from shmcache import Cache, Spans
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
