"""Brings waiting requests' prefixes up from the disk and remote tiers, for an engine's scheduler.

A thread takes each read through its stages, so that none depends on the engine's steps. Reads
start in the order of their requests, and only while the pool has room for all that they pin.
"""

from __future__ import annotations

import logging
import math
import threading
import time
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

from shmcache._client.cache import Cache
from shmcache._engine.groups import ShardGroup
from shmcache._engine.search import PrefixSearch, Prompt
from shmcache._engine.tiers import Prefetch, read_ahead_bytes, start_prefetch

#: By default a request stops waiting this long after its read has fallen behind a prefill.
GRACE_SECONDS = 0.5
#: By default no read lasts longer than this, and none waits longer for a queue that stands still.
CAP_SECONDS = 10.0
_POLL_SECONDS = 0.001

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Wanted:
    """What a request wants from one namespace. The prompt's digests must all be made already."""

    cache: Cache
    prompt: Prompt
    end: int
    #: The request has this many chunks without the tiers, so that a shorter hit is of no use.
    already_has: int


class Read:
    """One request's read. What it fetched stays pinned until `ReadAhead.close`."""

    def __init__(self, wanted: Sequence[Wanted], tiers: Collection[str], deadline: float) -> None:
        self.wanted, self.tiers, self.deadline = wanted, tiers, deadline
        #: Until then, waiting for the running stage is faster than computing.
        self.worth_waiting_until = math.inf
        self.done = False
        #: Whether it was given up while the tiers may have had more.
        self.too_late = False
        #: For each tier, how many chunks it supplied to one shard group.
        self.sources: Counter[str] = Counter()
        self.nbytes = 0
        self.prefetches: list[Prefetch] = []
        self.stages: Iterator[None] | None = None


class ReadAhead:
    """One engine's reads from the tiers.

    `timeout` is a hard limit on each read. With None, a request waits for its read for as long as
    that is faster than computing.
    """

    def __init__(self, search: PrefixSearch, chunk_tokens: int, timeout: float | None) -> None:
        self._search, self._chunk_tokens, self._timeout = search, chunk_tokens, timeout
        #: The engine's prefill speed. Until it is measured, a slow one is assumed.
        self.tokens_per_second = 1000.0
        self._lock = threading.Lock()
        self._pending: list[Read] = []  # These are running or waiting for room, oldest first.
        self._reserved = 0
        self._last_start = 0.0
        self._thread_runs = False

    def start(self, wanted: Sequence[Wanted], tiers: Collection[str]) -> Read:
        """Try each of `wanted` in turn, until one gives the whole prefix."""
        limit = CAP_SECONDS if self._timeout is None else self._timeout
        read = Read(wanted, tiers, time.monotonic() + limit)
        with self._lock:
            self._pending.append(read)
            if not self._thread_runs:
                threading.Thread(target=self._run, name="shmcache-read-ahead", daemon=True).start()
                self._thread_runs = True
        return read

    def is_running(self, read: Read) -> bool:
        """Whether the request should go on waiting. Call it often, since it renews the pins."""
        with self._lock:
            now = time.monotonic()
            if self._timeout is None and now >= read.worth_waiting_until:
                # Only now is the read in the engine's way. What has arrived may still be of use.
                for prefetch in read.prefetches:
                    prefetch.extend(0)
            elif self._timeout is not None and now >= read.deadline:
                self._end(read, too_late=True)
            for prefetch in read.prefetches if read.done else ():
                prefetch.poll()
            return not read.done

    def close(self, read: Read) -> None:
        """Stop the read and release its pins, which makes room for the next."""
        with self._lock:
            self._end(read)
            self._release(read)

    def _run(self) -> None:
        while True:
            with self._lock:
                self._advance_all()
                if not self._pending:
                    self._thread_runs = False
                    return
            time.sleep(_POLL_SECONDS)

    def _advance_all(self) -> None:
        now, blocked = time.monotonic(), False
        for read in list(self._pending):
            try:
                if read.stages is None and not blocked:
                    blocked = not self._reserve(read, now)
                if read.stages is not None:
                    if next(read.stages, True):
                        self._end(read)
                elif now >= read.deadline and now >= self._last_start + CAP_SECONDS:
                    self._end(read, too_late=True)
            except Exception as fault:  # Whatever it is, the request must stop waiting.
                logger.debug("a read from the tiers failed: %s", fault)
                self._end(read)

    def _reserve(self, read: Read, now: float) -> bool:
        search, first = self._search, read.wanted[0]
        nbytes = search.bytes_per_chunk(search.chained) * first.end
        windows = search.windows(first.prompt, first.end)
        nbytes += sum(
            search.chunk_bytes[shard_group] * len(keys) for shard_group, keys in windows.items()
        )
        if self._reserved and self._reserved + nbytes > read_ahead_bytes(first.cache):
            return False
        self._reserved += nbytes
        read.nbytes, read.stages, self._last_start = nbytes, self._stages(read), now
        if self._timeout is None:
            read.deadline = now + CAP_SECONDS
        return True

    def _stages(self, read: Read) -> Iterator[None]:
        search = self._search
        for wanted in read.wanted:
            cache, prompt = wanted.cache, wanted.prompt
            yield from self._fetch(read, cache, search.chains(prompt, wanted.end))
            end = search.chain(cache, prompt, wanted.end)
            # The windows that a hit needs are known only once the chain has ended.
            while end > wanted.already_has and search.first_gap(cache, prompt, end) < end:
                if time.monotonic() >= read.deadline:
                    read.too_late = True
                    return
                yield from self._fetch(read, cache, search.windows(prompt, end))
                end = search.first_gap(cache, prompt, end)
            if end == wanted.end or read.too_late:
                return

    def _fetch(
        self, read: Read, cache: Cache, keys: Mapping[ShardGroup, list[bytes]]
    ) -> Iterator[None]:
        now = time.monotonic()
        timeout = max(0.0, read.deadline - now)
        running = []
        for chain in keys.values():
            running.append(start_prefetch(cache, chain, timeout=timeout, tiers=read.tiers))
            read.prefetches.append(running[-1])
        arrived, read.worth_waiting_until = 0, now + GRACE_SECONDS
        while not all(prefetch.done for prefetch in running):
            yield
            # Each chunk extends the wait by the time that the engine would take to compute it.
            earlier, arrived = arrived, sum(prefetch.arrived for prefetch in running)
            chunk_seconds, now = self._chunk_tokens / self.tokens_per_second, time.monotonic()
            saved = (arrived - earlier) / len(running) * chunk_seconds
            read.worth_waiting_until = min(
                read.worth_waiting_until + saved, now + GRACE_SECONDS + chunk_seconds
            )
        read.too_late |= any(prefetch.timed_out for prefetch in running)

    def _end(self, read: Read, *, too_late: bool = False) -> None:
        if read.done:
            return
        self._pending.remove(read)
        for prefetch in read.prefetches:
            prefetch.extend(0)
            read.sources |= Counter(prefetch.sources)
        if not any(prefetch.arrived for prefetch in read.prefetches):
            self._release(read)
        read.wanted, read.stages = (), None  # They would keep a destroyed pool's memory.
        read.too_late |= too_late
        read.done = True

    def _release(self, read: Read) -> None:
        for prefetch in read.prefetches:
            prefetch.close()
        self._reserved -= read.nbytes
        read.prefetches, read.nbytes = [], 0
