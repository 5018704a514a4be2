"""Brings waiting requests' prefixes up from the disk and remote tiers.

A thread takes each read through its stages, so that none depends on the engine's steps. Reads
start in the order of their requests, and only while the pool has room for all that they pin.
"""

from __future__ import annotations

import logging
import math
import threading
import time
from collections import Counter
from collections.abc import Collection, Iterator, Mapping

from shmcache._client.engine import EngineClient, Prefetch
from shmcache.integrations._common.speed import PrefillSpeed
from shmcache.integrations.vllm._groups import ShardGroup
from shmcache.integrations.vllm._metrics import log_failure
from shmcache.integrations.vllm._scheduler.prefix import Prefix

#: By default a request stops waiting this long after its read has fallen behind a prefill.
GRACE_SECONDS = 0.5
#: By default no read lasts longer than this, and none waits longer for a queue that stands still.
CAP_SECONDS = 10.0
_POLL_SECONDS = 0.001
_ASSUMED_TOKEN_SECONDS = 0.001  # Until an engine's speed is measured, it is taken to be slow.

logger = logging.getLogger(f"vllm.{__name__}")


class Read:
    """One request's read. What it fetched stays pinned until `ReadAhead.close`.

    The request has `has_chunks` without the tiers, so a shorter hit is of no use. It wants `end`.
    """

    def __init__(
        self, prefix: Prefix, has_chunks: int, end: int, tiers: Collection[str], deadline: float
    ) -> None:
        self.prefix, self.has_chunks, self.end = prefix, has_chunks, end
        self.tiers, self.deadline = tiers, deadline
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

    def __init__(self, timeout: float | None, chunk_tokens: int, speed: PrefillSpeed) -> None:
        self._timeout, self._chunk_tokens, self._speed = timeout, chunk_tokens, speed
        self._lock = threading.Lock()
        self._pending: list[Read] = []  # These are running or waiting for room, oldest first.
        self._reserved = 0
        self._last_start = 0.0
        self._thread_runs = False

    def start(
        self, prefix: Prefix, has_chunks: int, end: int, tiers: Collection[str]
    ) -> Read | None:
        """Begin a read. Returns None if none of these tiers can be read."""
        served: tuple[str, ...] = prefix.attempt(EngineClient.served_tiers, ())
        if self._timeout == 0 or not set(tiers) & set(served):
            return None
        prefix.digests.get(0, end)  # Once they are all made, another thread can read them.
        limit = CAP_SECONDS if self._timeout is None else self._timeout
        read = Read(prefix, has_chunks, end, tiers, time.monotonic() + limit)
        with self._lock:
            if not self._thread_runs:
                thread = threading.Thread(target=self._run, name="shmcache-read-ahead", daemon=True)
                try:
                    thread.start()
                except RuntimeError:
                    log_failure("starting the thread that reads from the tiers")
                    return None
                self._thread_runs = True
            self._pending.append(read)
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

    def is_idle(self) -> bool:
        return not self._pending and not self._reserved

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
                logger.warning("shmcache: a read from the tiers failed: %s", fault)
                self._end(read)

    def _reserve(self, read: Read, now: float) -> bool:
        prefix, layout = read.prefix, read.prefix.layout
        chunk_bytes, windows = layout.bytes_per_chunk(layout.chained), prefix.windows(read.end)
        nbytes = sum(layout.chunk_bytes[part] * len(keys) for part, keys in windows.items())
        room = prefix.attempt(EngineClient.read_ahead_bytes, 0)
        if chunk_bytes:  # A longer chain would leave no room for its windows, nor for saves.
            read.end = max(0, min(read.end, (room - nbytes) // chunk_bytes))
        nbytes += chunk_bytes * read.end
        if self._reserved and self._reserved + nbytes > room:
            return False
        self._reserved += nbytes
        read.nbytes, read.stages, self._last_start = nbytes, self._stages(read), now
        if self._timeout is None:
            read.deadline = now + CAP_SECONDS
        return True

    def _stages(self, read: Read) -> Iterator[None]:
        prefix = read.prefix
        if read.end <= read.has_chunks:
            return
        yield from self._fetch(read, prefix.chains(read.end))
        end = prefix.find_chain(read.end)
        # The windows that a hit needs are known only once the chain has ended.
        while end > read.has_chunks and prefix.first_gap(end) < end:
            if time.monotonic() >= read.deadline:
                read.too_late = True
                return
            yield from self._fetch(read, prefix.windows(end))
            end = prefix.first_gap(end)

    def _fetch(self, read: Read, keys: Mapping[ShardGroup, list[bytes]]) -> Iterator[None]:
        now, first = time.monotonic(), len(read.prefetches)
        timeout = max(0.0, read.deadline - now)

        def start(client: EngineClient) -> None:
            for chain in keys.values():
                prefetch = client.start_prefetch(chain, timeout=timeout, tiers=read.tiers)
                read.prefetches.append(prefetch)

        read.prefix.attempt(start, None)
        running = read.prefetches[first:]
        arrived, read.worth_waiting_until = 0, now + GRACE_SECONDS
        while not all(prefetch.done for prefetch in running):
            yield
            # Each chunk extends the wait by the time that the engine would take to compute it.
            earlier, arrived = arrived, sum(prefetch.arrived for prefetch in running)
            token_seconds = self._speed.token_seconds or _ASSUMED_TOKEN_SECONDS
            chunk_seconds, now = self._chunk_tokens * token_seconds, time.monotonic()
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
        read.stages = None  # It would keep a destroyed pool's memory.
        read.too_late |= too_late
        read.done = True

    def _release(self, read: Read) -> None:
        for prefetch in read.prefetches:
            prefetch.close()
        self._reserved -= read.nbytes
        read.prefetches, read.nbytes = [], 0
