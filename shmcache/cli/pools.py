"""Opening the pool that a command names."""

from __future__ import annotations

from shmcache.doctor import other_pools
from shmcache.errors import PoolNotFound
from shmcache.files import Location
from shmcache.pool import Pool


def open_pool(location: Location) -> Pool:
    """Like `Pool.open`, but a wrong name leads to the pools that there are."""
    try:
        return Pool.open(location)
    except PoolNotFound as error:
        raise PoolNotFound("\n  ".join([str(error), *other_pools(location)])) from None
