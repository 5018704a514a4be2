"""A node-local KV cache for LLM serving, in POSIX shared memory.

The names in `__all__` are the public interface. The modules that define them are not.
"""

from shmcache._client.attachment import attach, create, destroy
from shmcache._client.cache import Cache
from shmcache._pool.chunk import Pin, Reservation
from shmcache._pool.keys import prefix_keys
from shmcache._pool.stats import Stats
from shmcache._pool.values import Spans
from shmcache.errors import (
    CacheClosed,
    NotEnoughMemory,
    PinExpired,
    PoolBusy,
    PoolInvalid,
    PoolNotFound,
    PutRefused,
    PutResult,
    ShmCacheError,
)

__version__ = "0.1.0"

__all__ = [
    "Cache",
    "CacheClosed",
    "NotEnoughMemory",
    "Pin",
    "PinExpired",
    "PoolBusy",
    "PoolInvalid",
    "PoolNotFound",
    "PutRefused",
    "PutResult",
    "Reservation",
    "ShmCacheError",
    "Spans",
    "Stats",
    "attach",
    "create",
    "destroy",
    "prefix_keys",
]
