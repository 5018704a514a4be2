"""Opening the pool that a command names."""

from __future__ import annotations

from shmcache._diagnostics.doctor import other_pools
from shmcache._pool.location import Location
from shmcache._pool.mapping import Pool
from shmcache.errors import PoolNotFound


def open_pool(location: Location) -> Pool:
    """Like `Pool.open`, but root may open any pool, and a wrong name leads to those there are."""
    location = location.for_administration()
    try:
        return Pool.open(location)
    except PoolNotFound as error:
        raise PoolNotFound("\n  ".join([str(error), *other_pools(location)])) from None
