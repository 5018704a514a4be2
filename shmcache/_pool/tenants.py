"""Tenants, ages and retention, as the pool knows them. Keys come from `pack_keys`.

A tenant is a hash of its salt, and 0 stands for none. The salt itself never leaves this process.
"""

from __future__ import annotations

import hashlib
import math
from typing import Any, NamedTuple

from shmcache._pool.keys import PACKED_KEY_BYTES
from shmcache._pool.native import lib, milliseconds, require_count, require_ok

#: The `computed_ms` of a chunk whose age is not known. It is older than any limit.
UNKNOWN_AGE: int = lib.SHMC_UNKNOWN_AGE
EVERY_TENANT: int = lib.SHMC_EVERY_TENANT
MAX_RETENTION: int = lib.SHMC_MAX_RETENTION

_FIRST_TENANT: int = lib.SHMC_FIRST_TENANT
_SPARE_BITS: int = 64 - lib.SHMC_TENANT_BITS


class Origin(NamedTuple):
    """Whose a chunk is, and when it was computed, in milliseconds since 1970. 0 means now."""

    tenant: int = 0
    computed_ms: int = 0


NO_ORIGIN = Origin()


class Owner(NamedTuple):
    """A tenant, and the `purge_mark` since which its purges stop a store. None means now."""

    tenant: int = 0
    purges: int | None = None


class Tenancy(NamedTuple):
    """The daemon's limits: each tenant's bytes, and each chunk's age in seconds. 0 means none."""

    quota_bytes: int = 0
    max_age: int = 0


def tenant_hash(salt: str | bytes) -> str:
    """Return the short hash under which stats, metrics and logs show a tenant.

    Args:
        salt: The tenant's salt, such as vLLM's `cache_salt`. A str stands for its UTF-8.

    Raises:
        ValueError: The salt is empty.
    """
    return name_of(required_tenant(salt))


def name_of(tenant: int) -> str:
    return f"{tenant:012x}"


def tenant_of(salt: str | bytes | None) -> int:
    """The tiers store this number, so it never changes. As in vLLM, an empty salt is none."""
    if salt is None:
        return 0
    if isinstance(salt, str):
        salt = salt.encode(errors="surrogatepass")  # A request's JSON may hold half a pair.
    elif not isinstance(salt, bytes | bytearray):
        raise TypeError(f"a tenant must be its salt, as str or bytes, not {type(salt).__name__}")
    if not salt:
        return 0
    digest = hashlib.blake2b(salt, digest_size=8, person=b"shmcache tenant").digest()
    return max(int.from_bytes(digest, "big") >> _SPARE_BITS, _FIRST_TENANT)


def required_tenant(salt: str | bytes) -> int:
    if not (tenant := tenant_of(salt)):
        raise ValueError("a tenant's salt cannot be empty")
    return tenant


def purge_mark(handle: Any) -> int:
    """The pool's id, and below it as many bits of its count of purges as an epoch has."""
    return int(lib.shmc_id(handle) << 32 | lib.shmc_purge_count(handle) & 0x7FFFFFFF)


def with_purges(pool_id: int, epoch: int, mark: int | None) -> int:
    """`epoch`, but for a store that its tenant's purges since an earlier `purge_mark` stop too.

    Any purge in this pool may have come after another pool's mark, or after the mark 0.
    """
    if mark is None:
        return epoch
    count = mark & 0xFFFFFFFF if mark >> 32 == pool_id else 0
    return count << 32 | epoch & 0xFFFFFFFF


def max_age(handle: Any) -> int:
    return int(lib.shmc_max_age(handle))


def computed_ms(client: Any, keys: bytes) -> int:
    return require_count(lib.shmc_computed_ms(client, keys, len(keys) // PACKED_KEY_BYTES))


def is_outdated(client: Any, tenant: int, epoch: int) -> bool:
    """Whether the namespace or the tenant has been cleared since this epoch."""
    return bool(require_count(lib.shmc_is_outdated(client, tenant, epoch)))


def count_lookup(client: Any, tenant: int, hits: int, misses: int) -> None:
    if tenant:
        require_ok(lib.shmc_count_for_tenant(client, tenant, hits, misses))


def retain(client: Any, keys: bytes, seconds: float) -> int:
    """Retain the leading chunks that are present, and return how many of them are retained."""
    whole = math.ceil(milliseconds(seconds, "seconds") / 1000)
    return require_count(lib.shmc_retain(client, keys, len(keys) // PACKED_KEY_BYTES, whole))


def end_retention(client: Any, keys: bytes, within: float, *, drop: bool = False) -> None:
    """End the retentions that have at most `within` seconds left. `drop` evicts the chunks too."""
    whole = math.ceil(min(max(within, 0), MAX_RETENTION)) + 2  # The pool rounds a retention up.
    require_count(lib.shmc_end_retention(client, keys, len(keys) // PACKED_KEY_BYTES, whole, drop))


def free_unshared(client: Any, keys: bytes) -> int:
    """Evict the end of a prefix that nothing else needs, and return how many chunks that was."""
    return require_count(lib.shmc_free_unshared(client, keys, len(keys) // PACKED_KEY_BYTES))
