"""Carries out one job on one worker's KV, and counts what it moved and what it dropped."""

from __future__ import annotations

import time
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from shmcache import Cache
from shmcache._engine.groups import NO_BLOCK, Rows, ShardGroup
from shmcache._engine.prefixes import Usage
from shmcache._transfer.copier import open_copier
from shmcache._transfer.job import Control
from shmcache._transfer.pages import SKIP, BlockTable, PagedKV
from shmcache.integrations.vllm._messages import Job
from shmcache.integrations.vllm._metrics import Counters
from shmcache.integrations.vllm._options import Options


class Copies:
    """Copies between one worker's KV and the pool.

    `load` and `save` return the first chunk that they could not move, or None.
    """

    def __init__(
        self, kvs: Mapping[ShardGroup, PagedKV], options: Options, counters: Counters
    ) -> None:
        self._counters = counters
        self.block_bytes = {shard_group: kv.block_bytes for shard_group, kv in kvs.items()}
        self.copier = open_copier(list(kvs.values()), options.copy_method, options.staging_size)

    def load(self, cache: Cache, job: Job, control: Control) -> int | None:
        stops = []
        for index, shard_group, rows in self._shard_groups(job, job.rows):
            table, began = _table(rows), time.perf_counter()
            keys = shard_group.keys(job.digests[rows.first : rows.end])
            loaded = self.copier.load(cache, index, keys, table, **control._asdict())
            blocks = int(np.count_nonzero(table[:loaded] != SKIP))
            self._counters.add("loaded_bytes", blocks * self.block_bytes[shard_group])
            self._counters.add("load_seconds", time.perf_counter() - began)
            if loaded < rows.chunks:
                stops.append(rows.first + loaded)
                self._counters.drop("lost", 0 if control.stopped() else rows.chunks - loaded)
        return min(stops, default=None)

    def save(
        self, cache: Cache, job: Job, control: Control, groups: Collection[int], epoch: int
    ) -> int | None:
        stops = []
        for index, shard_group, rows in self._shard_groups(job, groups):
            table, began = _table(rows), time.perf_counter()
            # The keys beyond the rows tell eviction how long the prompt is.
            keys = shard_group.keys(
                job.digests if rows.chained else job.digests[rows.first : rows.end]
            )
            start = rows.first if rows.chained else 0
            usage = job.usage if rows.chained else Usage.PLAIN
            how: dict[str, Any] = {"start": start, "epoch": epoch, "chained": rows.chained}
            result = self.copier.save(
                cache, index, keys, table, usage=usage, **how, **control._asdict()
            )
            chunk_bytes = table.shape[1] * self.block_bytes[shard_group]
            self._counters.add("saved_bytes", result.copied * chunk_bytes)
            self._counters.add("save_seconds", time.perf_counter() - began)
            if (stop := result.present - start + rows.first) >= rows.end:
                continue
            if control.stopped() or cache.epoch != epoch:
                reason = "reused" if control.stopped() else "stale"
            else:
                reason = "no_parent" if stop < rows.first else "refused"
            self._counters.drop(reason, rows.end - max(stop, rows.first))
            stops.append(stop)
        return min(stops, default=None)

    def drop(self, job: Job, groups: Collection[int], reason: str) -> None:
        self._counters.drop(
            reason, sum(rows.chunks for *_, rows in self._shard_groups(job, groups))
        )

    def _shard_groups(
        self, job: Job, groups: Collection[int]
    ) -> list[tuple[int, ShardGroup, Rows]]:
        return [
            (index, shard_group, job.rows[shard_group.group])
            for index, shard_group in enumerate(self.block_bytes)
            if shard_group.group in groups and shard_group.group in job.rows
        ]


def _table(rows: Rows) -> BlockTable:
    table = np.array(rows.blocks, dtype=np.int64).reshape(rows.chunks, -1)
    return np.where(table == NO_BLOCK, SKIP, table)
