"""What an engine tells the pool about its prompts, apart from loading and saving them.

`Cache.lookup` finds, marks and counts at once. An engine needs the three apart, because it also
marks prefixes that its own cache served, and may ask about one request many times.
"""

from __future__ import annotations

from collections.abc import Sequence

from shmcache._client.cache import Cache
from shmcache._pool import prefix_usage
from shmcache._pool.keys import Key, pack_keys
from shmcache._pool.prefix_usage import FINISH_REASONS, Usage

__all__ = ["FINISH_REASONS", "Usage", "count_lookup", "end_lease", "find", "has_room", "mark"]


def find(cache: Cache, keys: Sequence[Key]) -> int:
    """Return how many leading keys are present. Nothing is marked or counted."""
    return prefix_usage.find(cache._client, pack_keys(keys))


def mark(
    cache: Cache, keys: Sequence[Key], *, lease: float = 0.0, usage: Usage = Usage.PLAIN
) -> int:
    """Like `Cache.lookup`, but counts no hit or miss in the statistics.

    With `Usage.IN_USE` the chunks become cheap to evict once the lease is over. That lasts until
    a mark or a store says that the request has ended, or for the pool's pin timeout.
    """
    return prefix_usage.mark(cache._client, pack_keys(keys), usage, lease)


def end_lease(cache: Cache, keys: Sequence[Key], *, within: float) -> None:
    """End the leases on these chunks that have at most `within` seconds left.

    All clients share a chunk's lease. Give the time that is left of your own, so that a later one
    stays.
    """
    prefix_usage.end_lease(cache._client, pack_keys(keys), within)


def count_lookup(cache: Cache, *, hits: int, misses: int, evicted: int = 0) -> None:
    """Count one request's chunks in `lookup_hits`, `lookup_misses` and the namespace's figures.

    `evicted` of the misses count as `recently_evicted_misses`; see `reports.count_evicted`.
    """
    prefix_usage.count_lookup(cache._client, hits, misses, evicted)


def has_room(cache: Cache, nbytes: int) -> bool:
    """Return whether the pool and the namespace's quota have this many bytes free."""
    return prefix_usage.has_room(cache._client, nbytes)
