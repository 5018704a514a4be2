"""Passes the pool's hits on to each tier's writer."""

from __future__ import annotations

import threading
import time

from shmcache._pool.tier.chunks import Chunks

# The pause after a scan is this many times its cost, so scans take 0.5% of a core at most.
_PAUSE_RATIO = 200
# While no client does anything that stats count, the pause is this many times as long.
_IDLE_FACTOR = 20


class Hits:
    """One scan of the pool serves every tier. The writers share it."""

    def __init__(self, chunks: Chunks) -> None:
        self._chunks = chunks
        self._lock = threading.Lock()
        self._next_scan = self._next_idle_scan = 0.0
        self._activity = 0
        self._up_to_date: set[int] = set()  # The tiers that have taken every hit found so far.

    def take(self, tier: int, most: int) -> list[int]:
        """The handles of chunks whose hits this tier has not heard of."""
        with self._lock:
            if time.monotonic() >= self._next_scan:
                self._scan()
            if tier in self._up_to_date:
                return []
            handles = self._chunks.take_hits(tier, most)
            if len(handles) < most:
                self._up_to_date.add(tier)
            return handles

    def scan_soon(self) -> None:
        """Makes the next `take` scan the pool, however recent the last scan was."""
        self._next_scan = self._next_idle_scan = 0.0

    def _scan(self) -> None:
        activity = self._chunks.activity()
        if activity == self._activity and time.monotonic() < self._next_idle_scan:
            return
        began = time.thread_time()
        if self._chunks.scan_hits():
            self._up_to_date.clear()
        pause, now = _PAUSE_RATIO * (time.thread_time() - began), time.monotonic()
        self._activity = activity
        self._next_scan, self._next_idle_scan = now + pause, now + _IDLE_FACTOR * pause
