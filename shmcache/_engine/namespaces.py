"""Clients for an engine that maps its pool before it knows its namespace, or that has several."""

from __future__ import annotations

from shmcache._client.cache import Cache
from shmcache._pool.location import Location, PoolArgument
from shmcache._pool.mapping import Pool


def attach_without_namespace(pool: PoolArgument, name: str) -> Cache:
    """Map a pool, or raise `PoolNotFound`. The client can neither read nor store chunks."""
    return Cache(Pool.open(Location.of(pool)), None, name)  # type: ignore[arg-type]


def attach_beside(cache: Cache, namespace: str, name: str) -> Cache:
    """Make another client on the mapping of `cache`, which a GPU then has to pin only once."""
    return Cache(cache._pool, namespace, name)
