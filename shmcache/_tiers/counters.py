"""A tier's figures, which live in the pool's file so that `stats` needs no daemon."""

from __future__ import annotations

import logging
import math
import time
from typing import Literal

from shmcache._pool.mapping import Pool
from shmcache._pool.native import lib

log = logging.getLogger(__name__)

DISK, REMOTE = 0, 1
Count = Literal["hits", "misses", "read_bytes", "written_bytes", "skipped", "errors"]

_LOG_SECONDS = 10.0


class TierCounters:
    def __init__(self, pool: Pool, tier: int) -> None:
        self.tier = tier
        self.name = ("disk", "remote")[tier]
        self._pool = pool
        self._logged_at = -math.inf

    def add(self, count: Count, amount: int) -> None:
        position = getattr(lib, f"SHMC_TIER_{count.upper()}")
        lib.shmc_tier_add(self._pool.handle, self.tier, position, amount)

    def set_stored(self, nbytes: int) -> None:
        lib.shmc_tier_set(self._pool.handle, self.tier, lib.SHMC_TIER_STORED_BYTES, nbytes)

    def fail(self, cause: str, *, trace: bool = False) -> None:
        """Counts every error, and logs only some: one fault can fail a thousand chunks a second."""
        if time.monotonic() - self._logged_at >= _LOG_SECONDS:
            self._logged_at = time.monotonic()
            log.warning("%s tier: %s", self.name, cause, exc_info=trace)
        self.add("errors", 1)
