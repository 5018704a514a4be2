"""The ways in: attach to a pool, create one, destroy one."""

from __future__ import annotations

from shmcache._client.cache import Cache
from shmcache._pool.creation import Plan, create_pool, destroy_pool
from shmcache._pool.location import Location, PoolArgument
from shmcache._pool.mapping import Pool, encode_namespace


def attach(
    pool: PoolArgument = None,
    *,
    namespace: str = "default",
    name: str | None = None,
    timeout: float = 0.0,
) -> Cache:
    """Attach to a pool, waiting up to `timeout` seconds for it; else raise `PoolNotFound`.

    `pool` is a name or a path, by default `$SHMCACHE_POOL` or "default". `name` labels this
    client in stats.
    """
    _check_names(namespace, name)
    return Cache(Pool.open(Location.of(pool), timeout), namespace, name)


def create(
    pool: PoolArgument = None,
    *,
    size: int | str,
    namespace: str = "default",
    pin_timeout: float = 30.0,
    min_chunk: int | str = "64KiB",
    name: str | None = None,
) -> Cache:
    """Make a pool and attach to it, or attach to an existing one of that size.

    It needs no daemon, and stays until `destroy`.
    """
    _check_names(namespace, name)  # a bad argument must not leave a pool behind
    plan = Plan.of(size, pin_timeout, min_chunk)
    return Cache(create_pool(Location.of(pool), plan), namespace, name)


def destroy(pool: PoolArgument = None) -> None:
    """Remove the pool's name, if there is one. Its memory is freed when its last client goes."""
    destroy_pool(Location.of(pool))


def _check_names(namespace: str, name: str | None) -> None:
    encode_namespace(namespace)
    if name is not None and not isinstance(name, str):
        raise TypeError(f"name must be a str, not {type(name).__name__}")
