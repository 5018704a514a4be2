"""A node-local KV cache for LLM serving, in POSIX shared memory.

The names in `__all__` are the public interface. The modules that define them are not.
"""

from shmcache.attachment import attach, create, destroy
from shmcache.cache import Cache
from shmcache.chunk import Pin, Reservation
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
from shmcache.keys import prefix_keys
from shmcache.stats import Stats
from shmcache.values import Spans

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
