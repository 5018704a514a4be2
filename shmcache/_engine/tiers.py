"""Reading ahead from the disk and remote tiers, for an engine's scheduler. No call blocks."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from shmcache._client.cache import Cache
from shmcache._pool.keys import Key, pack_keys
from shmcache._pool.tier import prefetch as tier_prefetch
from shmcache._pool.tier.prefetch import TIER_NAMES, Prefetch

__all__ = ["Prefetch", "read_ahead_bytes", "served_tiers", "start_prefetch"]


def served_tiers(cache: Cache) -> tuple[str, ...]:
    """The tiers that a live daemon runs for this pool: none, "disk", "remote" or both."""
    return tier_prefetch.served_tiers(cache._pool)


def read_ahead_bytes(cache: Cache) -> int:
    """How many bytes one engine's open prefetches should pin at most.

    That is half of what the namespace can hold, so that saves and other engines still find room.
    """
    return tier_prefetch.namespace_capacity(cache._client) // 2


def start_prefetch(
    cache: Cache, keys: Sequence[Key], *, timeout: float, tiers: Collection[str] | None = None
) -> Prefetch:
    """Starts to bring a whole prefix into the pool, and pins its chunks until it is closed.

    Reading goes on with no further call for up to `timeout` seconds. `tiers` names the tiers that
    may be read, which a daemon of version 0.1 does not honour.
    """
    allowed = TIER_NAMES if tiers is None else tiers
    packed = pack_keys(keys)
    return Prefetch(cache._pool, cache._client, packed, timeout, tiers=allowed, pin=True).start()
