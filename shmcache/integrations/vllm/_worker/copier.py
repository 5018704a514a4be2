"""Carries out one lane's share of a job, in batches between which it can be cancelled."""

from __future__ import annotations

import threading
import time

from shmcache import Cache
from shmcache._transfer.host import HostCopier
from shmcache._transfer.pages import SKIP, BlockTable
from shmcache._transfer.staged import StagedCopier
from shmcache.integrations.vllm._keys import shard_group_keys
from shmcache.integrations.vllm._messages import Job, ShardGroup
from shmcache.integrations.vllm._metrics import Counters

_BATCH_BYTES = 128 << 20


class ShardGroupCopier:
    """`load` and `save` return the first chunk that they could not move, or None."""

    def __init__(
        self, lane: ShardGroup, chained: bool, copier: HostCopier | StagedCopier, counters: Counters
    ) -> None:
        self._lane, self._chained, self._copier, self._counters = lane, chained, copier, counters

    def load(self, cache: Cache, job: Job, cancelled: threading.Event) -> int | None:
        keys, end = shard_group_keys(job.digests, self._lane), self._end(job)
        for first, table in self._batches(job):
            began = time.perf_counter()
            batch = keys[first : first + len(table)]
            loaded = 0 if cancelled.is_set() else self._copier.load(cache, batch, table)
            self._count("loaded", "load", table[:loaded], began)
            if loaded < len(table):
                self._counters.drop("lost", end - first - loaded)
                return first + loaded
        return None

    def save(self, cache: Cache, job: Job, cancelled: threading.Event) -> int | None:
        assert job.pool_epoch is not None
        keys, end, epoch = (
            shard_group_keys(job.digests, self._lane),
            self._end(job),
            job.pool_epoch.epoch,
        )
        for first, table in self._batches(job, at_most=None if self._chained else 1):
            if cancelled.is_set() or cache.epoch != epoch:
                self._counters.drop("reused" if cancelled.is_set() else "stale", end - first)
                return first
            began = time.perf_counter()
            new = [key not in cache for key in keys[first : first + len(table)]]
            if self._chained:
                stored = self._copier.save(cache, keys, table, start=first, epoch=epoch)
            else:
                stored = first + self._copier.save(cache, [keys[first]], table, epoch=epoch)
            self._count("saved", "save", table[new][: sum(new[: max(0, stored - first)])], began)
            if stored < first + len(table):
                reason = "no_parent" if stored < first else "refused"
                self._counters.drop(reason, end - max(first, stored))
                return stored
        return None

    def drop(self, job: Job, reason: str) -> None:
        self._counters.drop(reason, len(job.rows[self._lane.group].table))

    def _end(self, job: Job) -> int:
        rows = job.rows[self._lane.group]
        return rows.first + len(rows.table)

    def _batches(self, job: Job, at_most: int | None = None) -> list[tuple[int, BlockTable]]:
        rows = job.rows[self._lane.group]
        size = at_most or max(
            1, _BATCH_BYTES // (rows.table.shape[1] * self._copier.kv.block_bytes)
        )
        return [(rows.first + i, rows.table[i : i + size]) for i in range(0, len(rows.table), size)]

    def _count(self, moved: str, verb: str, table: BlockTable, began: float) -> None:
        nbytes = int((table != SKIP).sum()) * self._copier.kv.block_bytes
        self._counters.add(f"{moved}_bytes", nbytes)
        self._counters.add(f"{verb}_seconds", time.perf_counter() - began)
