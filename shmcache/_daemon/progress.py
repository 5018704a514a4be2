"""Showing that a large pool is being allocated, so that the daemon never seems hung."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable

from shmcache._daemon.log import LineWriter
from shmcache._util.sizes import format_size

log = logging.getLogger(__name__)

_QUIET_SECONDS = 0.5
_LOG_SECONDS = 2.0
_BAR_WIDTH = 30


class AllocationProgress:
    """A bar if there is a terminal to draw it on, or else a log line every few seconds."""

    def __init__(
        self, path: str, bar: LineWriter | None, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self.began: float | None = None
        self._path = path
        self._bar = bar
        self._clock = clock
        self._next = 0.0

    def __call__(self, done: int, total: int) -> None:
        now = self._clock()
        if self.began is None:
            self.began, self._next = now, now + _QUIET_SECONDS
            log.info("allocating %s at %s", format_size(total), self._path)
        if now < self._next or not 0 < done < total:
            return
        left = (now - self.began) * (total - done) / done
        state = (
            f"{format_size(done)} of {format_size(total)} ({done / total:.0%}), {left:.0f} s left"
        )
        if self._bar:
            filled = _BAR_WIDTH * done // total
            self._bar.show(f"[{'#' * filled:{_BAR_WIDTH}}] {state}")
        else:
            self._next = now + _LOG_SECONDS
            log.info("allocated %s", state)
