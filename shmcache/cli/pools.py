"""Opening the pool that a command names."""

from __future__ import annotations

from shmcache._diagnostics.doctor import other_pools
from shmcache._pool.location import Location
from shmcache._pool.mapping import Pool
from shmcache.errors import PoolNotFound

_RESIZE_SECONDS = 10.0  # A pool that is resized in place cannot be opened meanwhile.


def open_pool(location: Location) -> Pool:
    """Like `Pool.open`, but root may open any pool, and a wrong name leads to those there are."""
    location = location.for_administration()
    try:
        return Pool.open(location, _RESIZE_SECONDS if location.has_companions() else 0)
    except PoolNotFound as error:
        raise PoolNotFound("\n  ".join([str(error), *other_pools(location)])) from None
