"""What an integration may ask about its pool, and the checks that it makes at start-up."""

from __future__ import annotations

from shmcache._client.cache import Cache
from shmcache._pool.copy_threads import configure_copy_threads
from shmcache._pool.location import Location, PoolArgument
from shmcache._pool.mapping import encode_namespace


def pool_id(cache: Cache) -> int:
    """Return a number that differs for every pool ever made, even under the same name."""
    return cache._pool.id


def pool_name(pool: PoolArgument) -> str:
    """Return the name or path that `attach(pool)` would use, which need not exist yet.

    None stands for `$SHMCACHE_POOL` or "default". Raises `TypeError` or `ValueError` for a name
    that no pool can have.
    """
    return Location.of(pool).name


def check_namespace(namespace: str) -> None:
    """Raise `TypeError` or `ValueError` if no namespace can have this name."""
    encode_namespace(namespace)


def check_copy_threads() -> None:
    """Raise `ValueError` for a bad `$SHMCACHE_COPY_THREADS` now, and not once a pool appears."""
    configure_copy_threads()
