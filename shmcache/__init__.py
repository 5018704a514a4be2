"""A node-local KV cache for LLM serving, in POSIX shared memory.

The names in `__all__` are the public interface. The modules that define them are private.
"""

from shmcache._client.attachment import attach, create, destroy
from shmcache._client.cache import Cache
from shmcache._pool.chunk import Pin, Reservation
from shmcache._pool.keys import Key, prefix_keys
from shmcache._pool.location import PoolArgument
from shmcache._pool.stats import (
    ByteStats,
    ClearStats,
    ClientStats,
    EvictionAge,
    NamespaceStats,
    QuotaStats,
    Refusals,
    SlabStats,
    Stats,
    TenantStats,
    TierStats,
    TokenStats,
)
from shmcache._pool.tenants import tenant_hash
from shmcache._pool.tensor_meta import DType
from shmcache._pool.values import Spans, Value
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

__version__ = "0.3.0"

__all__ = [
    "ByteStats",
    "Cache",
    "CacheClosed",
    "ClearStats",
    "ClientStats",
    "DType",
    "EvictionAge",
    "Key",
    "NamespaceStats",
    "NotEnoughMemory",
    "Pin",
    "PinExpired",
    "PoolArgument",
    "PoolBusy",
    "PoolInvalid",
    "PoolNotFound",
    "PutRefused",
    "PutResult",
    "QuotaStats",
    "Refusals",
    "Reservation",
    "ShmCacheError",
    "SlabStats",
    "Spans",
    "Stats",
    "TenantStats",
    "TierStats",
    "TokenStats",
    "Value",
    "attach",
    "create",
    "destroy",
    "prefix_keys",
    "tenant_hash",
]
