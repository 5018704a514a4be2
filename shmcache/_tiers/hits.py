"""Passes the pool's hits on to each tier's writer."""

from __future__ import annotations

import itertools
import threading
import time
from collections.abc import Iterable

from shmcache._pool.tier.chunks import Chunks

# The pause after a scan is this many times its cost, so scans take 0.5% of a core at most.
_PAUSE_RATIO = 200
_MAX_WAITING = 16384


class HandleQueue:
    """Chunks' handles in order of arrival, each at most once. When full, it drops the oldest."""

    def __init__(self) -> None:
        self._handles: dict[int, None] = {}

    def __bool__(self) -> bool:
        return bool(self._handles)

    def extend(self, handles: Iterable[int]) -> None:
        self._handles.update(dict.fromkeys(handles))
        self.take(max(0, len(self._handles) - _MAX_WAITING))

    def take(self, most: int) -> list[int]:
        taken = list(itertools.islice(self._handles, most))
        for handle in taken:
            del self._handles[handle]
        return taken


class Hits:
    """One scan of the pool serves every tier. The writers share it."""

    def __init__(self, chunks: Chunks, tiers: Iterable[int]) -> None:
        self._chunks = chunks
        self._waiting = {tier: HandleQueue() for tier in tiers}
        self._lock = threading.Lock()
        self._next_scan = 0.0

    def take(self, tier: int, most: int) -> list[int]:
        """The handles of chunks whose hits this tier has not heard of."""
        with self._lock:
            if time.monotonic() >= self._next_scan:
                began = time.thread_time()
                handles = self._chunks.scan_hits()
                self._next_scan = time.monotonic() + _PAUSE_RATIO * (time.thread_time() - began)
                for waiting in self._waiting.values():
                    waiting.extend(handles)
            return self._waiting[tier].take(most)

    def scan_soon(self) -> None:
        """Makes the next `take` scan the pool, however recent the last scan was."""
        self._next_scan = 0.0
