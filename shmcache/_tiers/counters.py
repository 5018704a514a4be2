"""A tier's figures, which live in the pool's file so that `stats` needs no daemon."""

from __future__ import annotations

import logging
import math
import time

from shmcache._pool.tier.area import Count, TierArea
from shmcache._pool.tier.prefetch import TIER_NAMES

log = logging.getLogger(__name__)

_LOG_SECONDS = 10.0


class TierCounters:
    def __init__(self, area: TierArea, tier: int) -> None:
        self.tier = tier
        self.name = TIER_NAMES[tier]
        self._area = area
        self._logged_at = -math.inf

    def add(self, count: Count, amount: int) -> None:
        self._area.add_count(self.tier, count, amount)

    def set_stored(self, nbytes: int) -> None:
        self._area.set_stored_bytes(self.tier, nbytes)

    def fail(self, cause: str, *, trace: bool = False) -> None:
        """Counts every error, and logs only some: one fault can fail a thousand chunks a second."""
        if time.monotonic() - self._logged_at >= _LOG_SECONDS:
            self._logged_at = time.monotonic()
            log.warning("%s tier: %s", self.name, cause, exc_info=trace)
        self.add("errors", 1)
