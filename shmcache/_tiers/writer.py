"""Writes behind for one tier: new chunks from the pool's ring, and the prefixes that are in use.

A chunk is useless in a tier without its ancestors, and a popular head is stored in the pool once
and then only hit. So the writer *renews* the ancestors of each new chunk and each chunk that is
hit: it marks their records as used, and writes again those that the tier has lost. A tier
that is added to a pool in use is *backfilled* by renewing every chunk once.
"""

from __future__ import annotations

import array
import itertools
import math
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from shmcache._pool.tier.area import TierArea
from shmcache._pool.tier.chunks import Chunk, Chunks, Outgoing
from shmcache._tiers.base import Tier
from shmcache._tiers.compression import Compression
from shmcache._tiers.hits import Hits
from shmcache._tiers.invalidation import Clears
from shmcache._tiers.record import Keyspace

# A batch takes at most this many chunks and bytes for each of the tier's devices.
_BATCH, _BATCH_BYTES = 256, 1 << 30
# This many ancestors of a new chunk are always renewed, and the others only when they are due.
_NEAR_ANCESTORS = 4
# A longer prefix is renewed in parts of this length, and a batch ends once it has this many chunks,
# ancestors included. That bounds its memory.
_MAX_PLANNED = 4096
_MAX_FAILED = 16384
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


class _Queue:
    """Handles in order of arrival, each at most once. When full, it drops the oldest."""

    def __init__(self) -> None:
        self._handles: dict[int, None] = {}

    def __bool__(self) -> bool:
        return bool(self._handles)

    def extend(self, handles: Iterable[int]) -> None:
        self._handles.update(dict.fromkeys(handles))
        self.take(max(0, len(self._handles) - _MAX_FAILED))

    def take(self, most: int) -> list[int]:
        taken = list(itertools.islice(self._handles, most))
        for handle in taken:
            del self._handles[handle]
        return taken


@dataclass
class _Plan:
    """The chunks of one batch and their ancestors."""

    chunks: dict[str, list[Chunk]] = field(default_factory=dict)  # By namespace, heads first.
    # For each chunk, the time by which the whole prefix that ends in it will have been renewed.
    renewed_at: dict[int, float] = field(default_factory=dict)
    # The first chunk of each prefix whose earlier chunks were left out because they are not due.
    cuts: set[int] = field(default_factory=set)
    # The last chunk of each head that is due, but was left out because its prefix is too long.
    distant: list[int] = field(default_factory=list)
    began: float = field(default_factory=time.monotonic)
    taken: int = 0  # How many of the batch's handles this covers.


class Writer:
    def __init__(
        self,
        area: TierArea,
        chunks: Chunks,
        clears: Clears,
        hits: Hits,
        tier: Tier,
        compression: Compression,
    ) -> None:
        self._area, self._chunks, self._clears = area, chunks, clears
        self._hits, self._tier, self._compression = hits, tier, compression
        self.idle_steps = 0  # How many steps in a row have found nothing to do.
        self._batch_size = _BATCH * tier.lanes
        self._renewed = _Times()
        self._written_for_hit = _Times()
        self._due_hits: list[int] = []
        self._failed = _Queue()
        self._retry_at, self._retry_pause = 0.0, _RETRY_SECONDS

    def step(self, out_of_time: Callable[[], bool]) -> bool:
        """Does one batch of each kind of work. False if there was none that could be done."""
        busy = False
        # Hits go first, so that the new chunks do not evict what has just been used.
        for work in (self._renew_hits, self._retry, self._backfill, self._write_commits):
            busy |= self._tier.writable and work(out_of_time)
        self.idle_steps = 0 if busy else self.idle_steps + 1
        if not busy:
            self._compression.note_caught_up()
        return busy

    def _backfill(self, out_of_time: Callable[[], bool]) -> bool:
        counters = self._tier.counters
        handles = self._area.next_older_chunks(counters.tier, self._batch_size)
        if not handles:
            return False
        batch = _Batch(self._chunks, out_of_time)
        try:
            self._write(batch, handles)
        finally:
            self._end(batch)
            # Otherwise this batch is taken again, by the pool's next daemon if need be.
            if not out_of_time() and self._tier.writable:
                handles = handles[: batch.plan.taken]
                left_out = batch.refused.union(batch.unwritten).intersection(handles)
                counters.add("skipped", len(left_out))
                self._area.pass_older_chunks(counters.tier, handles)
        return True

    def _renew_hits(self, out_of_time: Callable[[], bool]) -> bool:
        """True if more hits may be waiting."""
        tier, due, has_more = self._tier, self._due_hits, False
        if not due:
            hits = self._hits.take(tier.counters.tier, self._batch_size)
            since = time.monotonic() - tier.hit_seconds
            due += [handle for handle in hits if self._renewed.get(handle) <= since]
            has_more = len(hits) == self._batch_size
        if not due:
            return has_more
        batch = _Batch(self._chunks, out_of_time, for_hits=True)
        try:
            self._write(batch, due)
        finally:
            self._end(batch)
            del due[: batch.plan.taken]
        return has_more or bool(due)

    def _retry(self, out_of_time: Callable[[], bool]) -> bool:
        """Tries again the chunks that an error kept out, as long as the pool has them."""
        if not self._failed or time.monotonic() < self._retry_at:
            return False
        batch, handles = _Batch(self._chunks, out_of_time), self._failed.take(self._batch_size)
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
        return bool(batch.stored)

    def _write_commits(self, out_of_time: Callable[[], bool]) -> bool:
        counters = self._tier.counters
        lost, commits = self._area.next_commits(counters.tier, self._batch_size)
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
            if out_of_time() or not self._tier.writable:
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
        for handle in batch.stored | batch.refused if batch.for_hits else ():
            self._written_for_hit.set(handle, time.monotonic())

    def _write(
        self, batch: _Batch, handles: Sequence[int], new: Collection[int] = (), near: int = 0
    ) -> None:
        """Writes the `new` chunks, and renews the others and the ancestors of all."""
        since = time.monotonic() - _REWRITE_SECONDS

        def may_write(handle: int) -> bool:
            return not batch.for_hits or self._written_for_hit.get(handle) <= since

        batch.adopt(self._plan(handles, near))
        keyspaces, found = self._touch(batch.plan, new)
        if any(found.get(handle) is False and may_write(handle) for handle in batch.plan.cuts):
            # The tier has lost a chunk that was renewed not long ago, so it may have lost more.
            batch.adopt(self._plan(handles, _MAX_PLANNED))
            keyspaces, found = self._touch(batch.plan, new)
        for handle, exists in found.items():
            if exists or not may_write(handle):
                del batch.unwritten[handle]
        for handle in batch.plan.distant if not batch.is_part else ():
            if not self._renew_in_parts(handle, batch):
                batch.refuse_descendants(handle)
        for namespace, chunks in batch.plan.chunks.items():
            if wanted := [chunk for chunk in chunks if chunk.handle in batch.unwritten]:
                self._send(batch, keyspaces[namespace], wanted)
        batch.release()
        for handle, when in batch.plan.renewed_at.items():
            if found.get(handle) or handle in batch.stored:
                self._renewed.set(handle, when if when < batch.plan.began else time.monotonic())

    def _renew_in_parts(self, handle: int, whole: _Batch) -> bool:
        """Renews the prefix that ends in `handle` from its head on. False if it does not fit."""
        ends: dict[int, None] = {}
        while handle and handle not in ends:  # Parents may form a loop.
            ends[handle] = None
            handle = self._chunks.ancestor(handle, _MAX_PLANNED)
        for end in reversed(ends):
            if whole.out_of_time():
                break
            part = _Batch(self._chunks, whole.out_of_time, for_hits=whole.for_hits, is_part=True)
            try:
                self._write(part, [end], near=_MAX_PLANNED)
            finally:
                self._end(part)
            if part.refused:
                return False
        return True

    def _send(self, batch: _Batch, keyspace: Keyspace, chunks: list[Chunk]) -> None:
        tier, nbytes = self._tier, sum(chunk.nbytes for chunk in chunks)
        waiting = max(len(chunks), self._area.backlog(tier.counters.tier))
        compress = self._compression.choose(nbytes * waiting // len(chunks))
        began = time.monotonic()
        tier.write(
            keyspace, batch.pin(_interleaved(chunks) if tier.lanes > 1 else chunks), compress
        )
        batch.release()
        stored = sum(chunk.nbytes for chunk in chunks if chunk.handle in batch.stored)
        self._compression.note_write(compress, stored, time.monotonic() - began)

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
        plan, nbytes = _Plan(), 0
        now, due = plan.began, plan.began - self._tier.renew_seconds
        for handle in handles:
            if len(plan.renewed_at) >= _MAX_PLANNED or nbytes >= _BATCH_BYTES * self._tier.lanes:
                break
            plan.taken += 1
            chain: list[Chunk] = []
            renewed_at = now
            while handle:
                if handle in plan.renewed_at:
                    renewed_at = plan.renewed_at[handle]
                    break
                if len(chain) > near and self._renewed.get(handle) > due:
                    renewed_at = self._renewed.get(handle)
                    plan.cuts.add(chain[-1].handle)
                    break
                if len(chain) == _MAX_PLANNED:
                    plan.distant.append(handle)
                    break
                if (chunk := self._chunks.find(handle)) is None:
                    break
                chain.append(chunk)
                plan.renewed_at[handle] = now  # This ends the walk if parents form a loop.
                handle = chunk.parent_handle
            nbytes += chain[0].nbytes if chain else 0
            for chunk in reversed(chain):
                plan.chunks.setdefault(chunk.namespace, []).append(chunk)
                plan.renewed_at[chunk.handle] = renewed_at
        return plan


def _interleaved(chunks: list[Chunk]) -> list[Chunk]:
    """The prompts' chunks in turns, so that all devices work at once. Parents stay ahead."""
    depths: dict[int, int] = {}
    for chunk in chunks:
        depths[chunk.handle] = depths.get(chunk.parent_handle, 0) + 1
    child_runs: dict[int, int] = {}  # By parent. Its first child is the last to be entered.
    measured = []
    for chunk in reversed(chunks):
        child_runs[chunk.parent_handle] = chunk.nbytes + child_runs.get(chunk.handle, 0)
        measured.append(chunk._replace(run_bytes=child_runs[chunk.parent_handle]))
    measured.reverse()
    return sorted(measured, key=lambda chunk: depths[chunk.handle])


class _Batch:
    """The pins of one batch, and what has become of its chunks."""

    def __init__(
        self,
        chunks: Chunks,
        out_of_time: Callable[[], bool],
        *,
        for_hits: bool = False,
        is_part: bool = False,
    ) -> None:
        """A batch `is_part` if it is one stretch of a long prefix whose head is renewed already."""
        self._chunks, self.out_of_time = chunks, out_of_time
        self.for_hits, self.is_part = for_hits, is_part
        self._pinned: list[Outgoing] = []
        self.stored: set[int] = set()
        self.refused: set[int] = set()
        self.adopt(_Plan())

    def adopt(self, plan: _Plan) -> None:
        self.plan = plan
        #: The chunks that the tier may lack and should have, heads first.
        self.unwritten = {c.handle: None for chunks in plan.chunks.values() for c in chunks}

    def refuse_descendants(self, handle: int) -> None:
        """Leaves out the chunks that nobody could use, because `handle` is left out."""
        refused = {handle}
        for chunk in itertools.chain(*self.plan.chunks.values()):
            if chunk.parent_handle in refused:
                refused.add(chunk.handle)
                self.unwritten.pop(chunk.handle, None)
        self.refused |= refused

    def pin(self, chunks: Iterable[Chunk]) -> Iterator[Outgoing]:
        """Pins each chunk only as the tier comes to it, so that eviction is hardly held up."""
        for chunk in chunks:
            if self.out_of_time():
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
