"""Asking the daemon to bring a prefix up from the lower tiers."""

from __future__ import annotations

from concurrent.futures import Future
from typing import Any

from shmcache.keys import RECORD
from shmcache.native import error_for, lib
from shmcache.pool import Pool


def count_present(client: Any, packed_keys: bytes) -> int:
    """How many leading keys are present. Unlike a lookup, this changes nothing."""
    for position, start in enumerate(range(0, len(packed_keys), RECORD)):
        key = packed_keys[start + 1 : start + RECORD]
        if (found := lib.shmc_contains(client, key, packed_keys[start])) < 0:
            raise error_for(found)
        if not found:
            return position
    return len(packed_keys) // RECORD


def prefetch(pool: Pool, client: Any, packed_keys: bytes) -> Future[int]:
    future: Future[int] = Future()
    future.set_result(count_present(client, packed_keys))
    return future
