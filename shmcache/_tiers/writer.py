"""Writes behind for one tier: new chunks from the pool's ring, and the prefixes that are in use.

A chunk is useless in a tier without its ancestors, and a popular head is stored in the pool once
and then only hit. So the writer *renews* the ancestors of each new chunk and each chunk that is
hit: it marks their records as used, and writes again those that the tier has lost. A disk
that is added to a pool in use is *backfilled* by renewing every chunk once.
"""

from __future__ import annotations

import array
import math
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from shmcache._pool.tier.area import DISK, TierArea
from shmcache._pool.tier.chunks import Chunk, Chunks, Outgoing
from shmcache._tiers.base import Tier
from shmcache._tiers.hits import HandleQueue, Hits
from shmcache._tiers.invalidation import Clears
from shmcache._tiers.record import Keyspace

_BATCH = 64
_HITS_PER_STEP = 128
# This many ancestors of a new chunk are always renewed, and the others only when they are due.
_NEAR_ANCESTORS = 4
# A prefix is followed this far towards its head, which is a million tokens at 256 a chunk.
_MAX_ANCESTORS = 4096
# A batch ends once it has this many chunks, ancestors included. That bounds its memory.
_MAX_PLANNED = 4096
# If the pool's hot chunks outgrow the tier, writing each again on every hit would wear a disk out.
_REWRITE_SECONDS = 600.0
_RETRY_SECONDS, _MAX_RETRY_SECONDS = 0.5, 8.0
_REMEMBERED = 1 << 17


class _Times:
    """A time for each handle, in fixed memory. A handle may be forgotten for another."""

    def __init__(self) -> None:
        self._handles = array.array("Q", bytes(8 * _REMEMBERED))
        self._times = array.array("d", bytes(8 * _REMEMBERED))

    def get(self, handle: int) -> float:
        slot = handle % _REMEMBERED
        return self._times[slot] if self._handles[slot] == handle else -math.inf

    def set(self, handle: int, when: float) -> None:
        slot = handle % _REMEMBERED
        self._handles[slot], self._times[slot] = handle, when


@dataclass
class _Plan:
    """The chunks of one batch and their ancestors."""

    chunks: dict[str, list[Chunk]] = field(default_factory=dict)  # By namespace, heads first.
    # For each chunk, the time by which the whole prefix that ends in it will have been renewed.
    renewed_at: dict[int, float] = field(default_factory=dict)
    # The first chunk of each prefix whose earlier chunks were left out because they are not due.
    cuts: set[int] = field(default_factory=set)
    taken: int = 0  # How many of the batch's handles this covers.


class Writer:
    def __init__(
        self, area: TierArea, chunks: Chunks, clears: Clears, hits: Hits, tier: Tier
    ) -> None:
        self._area, self._chunks, self._clears = area, chunks, clears
        self._hits, self._tier = hits, tier
        self._renewed = _Times()
        self._written_for_hit = _Times()
        self._failed = HandleQueue()
        self._retry_at, self._retry_pause = 0.0, _RETRY_SECONDS

    def step(self, out_of_time: Callable[[], bool]) -> bool:
        """Writes one batch. False if there was no chunk to write, or the tier is not available."""
        self._tier.prepare()
        # Hits go first, so that the new chunks do not evict what has just been used.
        if self._tier.available:
            self._renew_hits(out_of_time)
        if self._tier.available and self._failed and time.monotonic() >= self._retry_at:
            self._retry(out_of_time)
        backfilled = self._tier.counters.tier == DISK and self._backfill(out_of_time)
        return (self._tier.available and self._write_commits(out_of_time)) or backfilled

    def _backfill(self, out_of_time: Callable[[], bool]) -> bool:
        handles = self._area.next_older_chunks(_BATCH)
        if not handles:
            return False
        batch = _Batch(self._chunks, out_of_time)
        try:
            self._write(batch, handles)
        finally:
            self._end(batch)
            if not out_of_time():  # Otherwise the pool's next daemon takes this batch again.
                handles = handles[: batch.plan.taken]
                left_out = batch.refused.union(batch.unwritten).intersection(handles)
                self._tier.counters.add("skipped", len(left_out))
                self._area.pass_older_chunks(handles)
        return True

    def _renew_hits(self, out_of_time: Callable[[], bool]) -> None:
        tier, now = self._tier, time.monotonic()
        hits = self._hits.take(tier.counters.tier, _HITS_PER_STEP)
        due = [handle for handle in hits if self._renewed.get(handle) <= now - tier.hit_seconds]
        if not due:
            return

        def may_write(handle: int) -> bool:
            return self._written_for_hit.get(handle) <= now - _REWRITE_SECONDS

        batch = _Batch(self._chunks, out_of_time)
        try:
            self._write(batch, due, may_write=may_write)
        finally:
            self._end(batch)
            for handle in batch.stored | batch.refused:
                self._written_for_hit.set(handle, now)

    def _retry(self, out_of_time: Callable[[], bool]) -> None:
        """Tries again the chunks that an error kept out, as long as the pool has them."""
        batch, handles = _Batch(self._chunks, out_of_time), self._failed.take(_BATCH)
        try:
            self._write(batch, handles)
        finally:
            self._end(batch)
            self._failed.extend(handles[batch.plan.taken :])
            if batch.stored or not batch.unwritten:
                self._retry_pause = _RETRY_SECONDS
            else:
                self._retry_at = time.monotonic() + self._retry_pause
                self._retry_pause = min(2 * self._retry_pause, _MAX_RETRY_SECONDS)

    def _write_commits(self, out_of_time: Callable[[], bool]) -> bool:
        counters = self._tier.counters
        lost, commits = self._area.next_commits(counters.tier, _BATCH)
        if not commits and not lost:
            return False
        new = {commit.handle for commit in commits if not commit.fetched}
        # A hit may have had a chunk written before its turn came.
        new = {handle for handle in new if self._written_for_hit.get(handle) == -math.inf}
        batch = _Batch(self._chunks, out_of_time)
        try:
            self._write(batch, [commit.handle for commit in commits], new, _NEAR_ANCESTORS)
        finally:
            batch.release()
            handles = [commit.handle for commit in commits[: batch.plan.taken]]
            if out_of_time() or not self._tier.available:
                # The rest stays in the ring, for the tier's return or for the pool's next daemon.
                left = (i for i, handle in enumerate(handles) if handle in batch.unwritten)
                handles = handles[: next(left, None)]
            else:
                self._end(batch)
            counters.add("skipped", lost + len(new.intersection(handles) - batch.stored))
            self._area.advance(counters.tier, lost + len(handles))
        return True

    def _end(self, batch: _Batch) -> None:
        batch.release()
        if batch.unwritten and not self._failed:
            self._retry_at = time.monotonic() + _RETRY_SECONDS
        self._failed.extend(batch.unwritten)

    def _write(
        self,
        batch: _Batch,
        handles: Sequence[int],
        new: Collection[int] = (),
        near: int = 0,
        may_write: Callable[[int], bool] = lambda handle: True,
    ) -> None:
        """Writes the `new` chunks, and renews the others and the ancestors of all."""
        batch.adopt(self._plan(handles, near))
        keyspaces, found = self._touch(batch.plan, new)
        if any(found.get(handle) is False and may_write(handle) for handle in batch.plan.cuts):
            # The tier has lost a chunk that was renewed not long ago, so it may have lost more.
            batch.adopt(self._plan(handles, _MAX_ANCESTORS))
            keyspaces, found = self._touch(batch.plan, new)
        for handle, exists in found.items():
            if exists or not may_write(handle):
                del batch.unwritten[handle]
        for namespace, chunks in batch.plan.chunks.items():
            wanted = [chunk for chunk in chunks if chunk.handle in batch.unwritten]
            self._tier.write(keyspaces[namespace], batch.pin(wanted))
        batch.release()
        for handle, when in batch.plan.renewed_at.items():
            if found.get(handle) or handle in batch.stored:
                self._renewed.set(handle, when)

    def _touch(
        self, plan: _Plan, new: Collection[int]
    ) -> tuple[dict[str, Keyspace], dict[int, bool | None]]:
        """Each namespace's keyspace, and whether the tier has each chunk that is not new."""
        keyspaces: dict[str, Keyspace] = {}
        found: dict[int, bool | None] = {}
        for namespace, chunks in plan.chunks.items():
            keyspaces[namespace] = self._clears.keyspace(namespace, self._tier.counters.tier)
            # The tail goes first, so that the head is the most recently used.
            old = [chunk for chunk in reversed(chunks) if chunk.handle not in new]
            exists = self._tier.touch(keyspaces[namespace], [chunk.key for chunk in old])
            found.update(zip((chunk.handle for chunk in old), exists, strict=True))
        return keyspaces, found

    def _plan(self, handles: Iterable[int], near: int) -> _Plan:
        """Adds to each chunk its `near` closest ancestors, and all others that are due."""
        plan, now = _Plan(), time.monotonic()
        due = now - self._tier.renew_seconds
        for handle in handles:
            if len(plan.renewed_at) >= _MAX_PLANNED:
                break
            plan.taken += 1
            chain: list[Chunk] = []
            renewed_at = now
            while len(chain) <= _MAX_ANCESTORS:
                if handle in plan.renewed_at:
                    renewed_at = plan.renewed_at[handle]
                    break
                if len(chain) > near and self._renewed.get(handle) > due:
                    renewed_at = self._renewed.get(handle)
                    plan.cuts.add(chain[-1].handle)
                    break
                if (chunk := self._chunks.find(handle)) is None:
                    break
                chain.append(chunk)
                plan.renewed_at[handle] = now  # This ends the walk if parents form a loop.
                handle = chunk.parent_handle
            for chunk in reversed(chain):
                plan.chunks.setdefault(chunk.namespace, []).append(chunk)
                plan.renewed_at[chunk.handle] = renewed_at
        return plan


class _Batch:
    """The pins of one batch, and what has become of its chunks."""

    def __init__(self, chunks: Chunks, out_of_time: Callable[[], bool]) -> None:
        self._chunks, self._out_of_time = chunks, out_of_time
        self._pinned: list[Outgoing] = []
        self.stored: set[int] = set()
        self.refused: set[int] = set()
        self.adopt(_Plan())

    def adopt(self, plan: _Plan) -> None:
        self.plan = plan
        #: The chunks that the tier may lack and should have, heads first.
        self.unwritten = {c.handle: None for chunks in plan.chunks.values() for c in chunks}

    def pin(self, chunks: Iterable[Chunk]) -> Iterator[Outgoing]:
        """Pins each chunk only as the tier comes to it, so that eviction is hardly held up."""
        for chunk in chunks:
            if self._out_of_time():
                return
            if outgoing := self._chunks.pin(chunk):
                self._pinned.append(outgoing)
                yield outgoing
            else:
                del self.unwritten[chunk.handle]

    def release(self) -> None:
        while self._pinned:
            outgoing = self._pinned[-1]
            outgoing.abandon()
            if outgoing.stored or outgoing.refused:
                self.unwritten.pop(outgoing.source.handle, None)
                (self.stored if outgoing.stored else self.refused).add(outgoing.source.handle)
            del self._pinned[-1]
