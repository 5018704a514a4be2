"""Write-behind: follows the pool's ring of new chunks, for one tier."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from shmcache._tiers.base import Tier
from shmcache._tiers.channel import Channel
from shmcache._tiers.chunks import Chunk, Chunks, Outgoing
from shmcache._tiers.invalidation import Clears

_BATCH = 64
# How far a chain is followed towards its head: a million tokens, at 256 a chunk.
_MAX_ANCESTORS = 4096
# A batch ends once it has this many chunks, ancestors included. That bounds its memory.
_MAX_PLANNED = 4096


class _Plan(NamedTuple):
    chunks: dict[str, list[Chunk]]  # by namespace, heads first
    new: set[Chunk]  # those that a client has just stored
    taken: int  # how many of the commits this covers


class Writer:
    def __init__(self, channel: Channel, chunks: Chunks, clears: Clears, tier: Tier) -> None:
        self._channel = channel
        self._chunks = chunks
        self._clears = clears
        self._tier = tier

    def step(self, out_of_time: Callable[[], bool]) -> bool:
        """Writes one batch. False if there was nothing to do, or no tier to do it with."""
        tier = self._tier
        if not tier.prepare():
            return False
        batch = self._channel.next_batch(tier.counters.tier, _BATCH)
        if not batch.commits and not batch.lost:
            return False
        plan, new, taken = self._plan(batch.commits)
        unsaved = batch.lost + sum(not fetched for _, fetched in batch.commits[:taken])
        pinned: list[Outgoing] = []
        try:
            for namespace, chunks in plan.items():
                keyspace = self._clears.current(namespace)
                # Tail first, so that the head is the most recently used.
                old = [chunk for chunk in reversed(chunks) if chunk not in new]
                held = tier.touch(keyspace, [chunk.key for chunk in old])
                present = {chunk for chunk, found in zip(old, held, strict=True) if found}
                wanted = (chunk for chunk in chunks if chunk not in present)
                tier.write(keyspace, self._pin(wanted, pinned, out_of_time))
        finally:
            for outgoing in pinned:
                outgoing.release()
                unsaved -= outgoing.stored and outgoing.source in new
            # A batch that a stop cut short stays in the ring, for the pool's next daemon.
            if not (unsaved and out_of_time()):
                tier.counters.add("skipped", unsaved)
                self._channel.advance(tier.counters.tier, batch.lost + taken)
        return True

    def _plan(self, commits: Iterable[tuple[int, bool]]) -> _Plan:
        """Adds each chunk's ancestors to it.

        A popular head is stored in the pool once and then only hit. Without this walk it would
        expire from the tier, or be lost in a restart, and strand every chunk below it.
        """
        plan: dict[str, list[Chunk]] = {}
        new: set[Chunk] = set()
        seen: set[int] = set()
        taken = 0
        for handle, fetched in commits:
            if len(seen) >= _MAX_PLANNED:
                break
            taken += 1
            chunk = self._chunks.find(handle)
            if chunk is None:
                continue
            if not fetched:
                new.add(chunk)
            chain: list[Chunk] = []
            while chunk and chunk.handle not in seen and len(chain) <= _MAX_ANCESTORS:
                seen.add(chunk.handle)
                chain.append(chunk)
                chunk = self._chunks.find(chunk.parent_handle)
            if chain:
                plan.setdefault(chain[0].namespace, []).extend(reversed(chain))
        return _Plan(plan, new, taken)

    def _pin(
        self, chunks: Iterable[Chunk], pinned: list[Outgoing], out_of_time: Callable[[], bool]
    ) -> Iterator[Outgoing]:
        """Pins each chunk only as the tier comes to it, so that eviction is hardly held up."""
        for chunk in chunks:
            if out_of_time():
                return
            if outgoing := self._chunks.pin(chunk):
                pinned.append(outgoing)
                yield outgoing
