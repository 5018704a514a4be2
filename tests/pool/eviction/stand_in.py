"""A pool whose capacity is an exact number of chunks."""

from shmcache import Cache
from shmcache._pool.replay import nameless_pool


def stand_in_pool(chunks):
    """A client of a private pool with room for exactly this many empty chunks."""
    return Cache(nameless_pool(chunks), "replay")
