"""The chunks of one namespace that have transcripts, and where each of them is.

The pool does not say what it stores and evicts, so a catalog compares one survey of its entries
with the next. Apart from that survey, its work is in proportion to what has changed.

Each engine that announces has a catalog, and so has the daemon. Every one of them keeps the
transcripts alive with leases, and drops those whose chunks have gone, so that none depends on
another. With no catalog left, the leases end and transcripts are the first values to be evicted.
"""

from __future__ import annotations

import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from shmcache._pool import prefix_usage
from shmcache._pool.keys import pack_keys
from shmcache._pool.transcripts import (
    CHAIN,
    ID_SHIFT,
    IS_TRANSCRIPT,
    KINDS,
    STATES,
    Parts,
    Transcripts,
)

#: The most transcripts in a pool. With 256 tokens in a chunk, they cover eight million tokens.
MAX_CHUNKS = 32768
#: In a model with no attention, most chunks hold nothing. The transcript of one waits this long for
#: those that follow it.
_CHILD_SECONDS = 2.0


@dataclass(eq=False, slots=True)
class Listing:
    """One chunk. `in_pool` and `on_disk` have a bit for each kind of part that is all there."""

    digest: bytes
    parent: int
    position: int
    parts: Parts
    #: The entry that holds its transcript.
    entry: int = 0
    in_pool: int = 0
    on_disk: int = 0
    #: Whether the pool or the disk has had it since it was listed.
    was_held: bool = False

    def is_held(self, kinds: int) -> bool:
        """Whether the chunk exists in a place that has these kinds of its parts."""
        return bool(kinds & (CHAIN if self.parts[0] else STATES))


class Catalog:
    """For one thread at a time. Chunks are known by their ids."""

    def __init__(self, transcripts: Transcripts) -> None:
        self.transcripts = transcripts
        self.chunks: dict[int, Listing] = {}
        #: Ordered sets, since thousands of prompts may branch from one chunk.
        self._children: dict[int, dict[int, None]] = {}
        self._survey = np.zeros(0, np.uint64)
        #: The chunks that are not in the pool, in the order in which they left it.
        self._cold: dict[int, None] = {}
        #: Those that are not on the disk either, and since when.
        self._lost: dict[int, float] = {}

    def children(self, number: int) -> Collection[int]:
        return self._children.get(number, ())

    def refresh(self, patience: float, others: Sequence[Catalog] = ()) -> set[int]:
        """Catch up with the pool, and return the chunks that have come, gone or moved.

        A chunk that has left the pool has `patience` seconds to be reported on the disk.
        `others` are the catalogs of other namespaces, with which this one shares `MAX_CHUNKS`.
        """
        before, survey = self._survey, self.transcripts.survey()
        if len(before) < len(survey):
            before = np.pad(before, (0, len(survey) - len(before)))
        entries, self._survey = np.flatnonzero(survey != before), survey
        changed, gone = set(), set()
        for word in before[entries].tolist():
            if (number := word >> ID_SHIFT) in self.chunks:
                changed.add(number)
                if word & IS_TRANSCRIPT:
                    gone.add(number)
        for entry, word in zip(entries.tolist(), survey[entries].tolist(), strict=True):
            number = word >> ID_SHIFT
            if word & IS_TRANSCRIPT:
                if chunk := self.chunks.get(number) or self._add(number):
                    chunk.entry, chunk.on_disk = entry, word & (IS_TRANSCRIPT - 1)
                    gone.discard(number)
                else:
                    survey[entry] = 0  # If it is still there next time, it is tried again.
            if number in self.chunks:
                changed.add(number)
        for number in gone:
            self._forget(number)
        for number in changed - gone:
            self._locate(number)
        unused = MAX_CHUNKS - sum(len(other.chunks) for other in others)
        share = max(unused, MAX_CHUNKS // (len(others) + 1))
        return changed.union(self._drop_lost(patience), self._trim(share))

    def drop_all(self) -> bool:
        """False if some are left, since the writer lock is stuck."""
        return all(map(self._drop, self._deepest_first(list(self.chunks))))

    def _add(self, number: int) -> Listing | None:
        if len(self.chunks) >= 2 * MAX_CHUNKS or not (found := self.transcripts.get(number)):
            return None
        chunk = Listing(found.digest, found.parent, found.position, found.parts)
        self.chunks[number] = chunk
        self._children.setdefault(chunk.parent, {})[number] = None
        return chunk

    def _locate(self, number: int) -> None:
        chunk, client = self.chunks[number], self.transcripts.client
        chunk.in_pool = 0
        for kind, suffixes in zip(KINDS, chunk.parts, strict=True):
            keys = [chunk.digest + suffix for suffix in suffixes]
            if not keys or prefix_usage.find(client, pack_keys(keys)) == len(keys):
                chunk.in_pool |= kind
        if chunk.is_held(chunk.in_pool):
            self._cold.pop(number, None)
        else:
            self._cold[number] = None
        if chunk.is_held(chunk.in_pool | chunk.on_disk):
            self._lost.pop(number, None)
            chunk.was_held = True
        else:
            self._lost.setdefault(number, time.monotonic())

    def _drop_lost(self, patience: float) -> list[int]:
        now, dropped = time.monotonic(), []
        due = [number for number, since in self._lost.items() if since + patience <= now]
        for number in self._deepest_first(due):
            # With no chain, a later checkpoint is all that a hit needs.
            if not self.chunks[number].parts[0] and (
                self.children(number) or now < self._lost[number] + _CHILD_SECONDS
            ):
                continue
            if not self._drop(number):
                break
            dropped.append(number)
        return dropped

    def _awaits_child(self, number: int) -> bool:
        """Whether this chunk never held anything, and the next transcript may be on its way."""
        chunk = self.chunks.get(number)
        if chunk is None or chunk.parts[0] or chunk.was_held:
            return False
        return time.monotonic() < self._lost[number] + _CHILD_SECONDS

    def _trim(self, share: int) -> list[int]:
        """Keep within the bounds, from the ends of prompts, and of those on the disk first."""
        dropped: list[int] = []
        for candidates, most in (self._cold, self.transcripts.allowance()), (self.chunks, share):
            excess = max(len(candidates) - most, len(self.chunks) - share)
            for number in list(candidates) if excess > 0 else ():
                if candidates is self._cold and self._awaits_child(number):
                    continue
                while excess > 0 and number in candidates and not self.children(number):
                    parent = self.chunks[number].parent
                    if not self._drop(number):
                        return dropped
                    dropped.append(number)
                    number, excess = parent, excess - 1
                if not excess:
                    break
        return dropped

    def _deepest_first(self, numbers: list[int]) -> list[int]:
        return sorted(numbers, key=lambda number: -self.chunks[number].position)

    def _drop(self, number: int) -> bool:
        if is_dropped := self.transcripts.drop(number):
            self._survey[self.chunks[number].entry] = 0  # It may soon be back, in the same entry.
            self._forget(number)
        return is_dropped

    def _forget(self, number: int) -> None:
        parent = self.chunks.pop(number).parent
        del self._children[parent][number]
        if not self._children[parent]:
            del self._children[parent]
        self._cold.pop(number, None)
        self._lost.pop(number, None)
