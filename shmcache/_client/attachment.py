"""Attaching to a pool, creating one and destroying one."""

from __future__ import annotations

from shmcache._client.cache import Cache
from shmcache._device.settings import check_gpu_settings
from shmcache._pool.creation import PoolConfig, create_pool, destroy_pool
from shmcache._pool.location import Location, PoolArgument
from shmcache._pool.mapping import Pool, encode_namespace


def attach(
    pool: PoolArgument = None,
    *,
    namespace: str = "default",
    name: str | None = None,
    timeout: float = 0.0,
) -> Cache:
    """Attach to a pool that exists, and return the new client.

    Args:
        pool: A name, or a path if it holds a "/". The default is `$SHMCACHE_POOL`, or "default".
        namespace: 1 to 255 bytes as UTF-8. Clients see only the keys of their own namespace.
        name: Labels this client in stats. The default is the program's name.
        timeout: Seconds to wait for the pool to appear.

    Raises:
        PoolNotFound: There is no such pool, or it is still being made.
        PoolInvalid: The file is not a pool that this process may use.
        PoolBusy: The pool has no free slot for a client or a namespace.

    Example:
        >>> with shmcache.attach(namespace="my-model/bf16") as cache:
        ...     cache.put(b"key", b"value")
    """
    _check_settings(namespace, name)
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
    """Make a pool and attach to it, or attach to an existing one of the same size.

    The pool needs no daemon, and stays until `destroy`. Of many callers that race, one makes it.
    An interrupted call may leave a whole pool, or an empty file that the next call uses.

    Args:
        pool: As for `attach`.
        size: Bytes, or text such as "32GiB". All of this memory is allocated now.
        namespace: As for `attach`.
        pin_timeout: The most seconds that a pin, a lease or a reservation can hold a chunk.
        min_chunk: The pool has one index entry for each `min_chunk` of its size.
        name: As for `attach`.

    Raises:
        NotEnoughMemory: A pool of this size does not fit.
        PoolInvalid: The pool exists with another size, or its file cannot be used.
    """
    _check_settings(namespace, name)  # a bad argument must not leave a pool behind
    config = PoolConfig.of(size, pin_timeout, min_chunk)
    return Cache(create_pool(Location.of(pool), config), namespace, name)


def destroy(pool: PoolArgument = None) -> None:
    """Remove a pool, if there is one. Its memory is freed when its last client has gone.

    Args:
        pool: As for `attach`.

    Raises:
        PoolInvalid: The file is not a pool, or is not this user's to remove.
    """
    destroy_pool(Location.of(pool))


def _check_settings(namespace: str, name: str | None) -> None:
    check_gpu_settings()
    encode_namespace(namespace)
    if name is not None and not isinstance(name, str):
        raise TypeError(f"name must be a str, not {type(name).__name__}")
