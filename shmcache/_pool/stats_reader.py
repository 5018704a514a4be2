"""Turning the C's figures into the records of `stats.py`."""

from __future__ import annotations

import dataclasses
import json
import re
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from typing import Any, TypeVar

from shmcache._pool.native import ffi, lib, text_of
from shmcache._pool.quotas import names_model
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
from shmcache._pool.tenants import name_of

_Record = TypeVar("_Record")


def _record(kind: type[_Record], raw: Any, **given: Any) -> _Record:
    """Fill in a record from the C struct's fields of the same names."""
    names = (field.name for field in dataclasses.fields(kind))  # type: ignore[arg-type]
    return kind(**{name: getattr(raw, name) for name in names if name not in given}, **given)


def _text(array: Any) -> str:
    return text_of(array, len(array))


def _name(raw: Any) -> str:
    return _text(raw.name)


def _fields(description: Any) -> dict[str, str]:
    try:
        fields = json.loads(text_of(description, lib.SHMC_NAMESPACE_DESCRIPTION) or "{}")
    except (ValueError, RecursionError):
        return {}  # a client is writing them at this moment
    return {key: str(value) for key, value in fields.items()} if isinstance(fields, dict) else {}


def _namespace(raw: Any, with_fields: bool) -> NamespaceStats:
    quota, fields = raw.quota_bytes or None, _fields(raw.description) if with_fields else {}
    return _record(
        NamespaceStats,
        raw,
        name=_name(raw),
        quota_bytes=quota,
        fields=fields,
        tokens=_tokens(raw.tokens),
        estimated_seconds_saved=raw.tokens.saved_microseconds / 1e6,
    )


def _tokens(raw: Any) -> TokenStats:
    parts = raw.served, raw.never_seen, raw.evicted, raw.too_short, raw.skipped, raw.too_late
    later = raw.declined, raw.elsewhere, raw.incomplete, raw.not_kept
    return TokenStats(sum(parts + later), *parts, *later)


def _clear(raw: Any) -> ClearStats:
    namespace = _text(raw.namespace_name) or None
    tenant = re.fullmatch("tenant ([0-9a-f]{12})", namespace or "")
    return _record(
        ClearStats,
        raw,
        client=_text(raw.client),
        namespace=namespace,
        reason=_text(raw.reason),
        tenant=tenant and tenant[1],
    )


def _tenant(raw: Any) -> TenantStats:
    ratio = raw.hits / (raw.hits + raw.misses) if raw.hits or raw.misses else None
    return _record(TenantStats, raw, hash=name_of(raw.tenant), hit_ratio=ratio)


def read_tenant(handle: Any, tenant: int) -> TenantStats:
    """One tenant's figures, however little it holds."""
    raw = ffi.new("shmc_tenancy_stats *")
    lib.shmc_read_tenancy(handle, tenant, raw)
    return _tenant(raw.tenants[0])


def _tenancy(handle: Any) -> dict[str, Any]:
    raw = ffi.new("shmc_tenancy_stats *")
    lib.shmc_read_tenancy(handle, 0, raw)
    tenants = [_tenant(tenant) for tenant in raw.tenants[0 : raw.listed] if tenant.chunks]
    return {
        "tenants": tuple(sorted(tenants, key=lambda tenant: (-tenant.bytes, tenant.hash))),
        "tenant_count": raw.tenant_count - (raw.listed - len(tenants)),
        "tenant_quota_bytes": lib.shmc_tenant_quota(handle) or None,
        "retained_bytes": raw.retained_bytes,
        "max_age_seconds": lib.shmc_max_age(handle) or None,
        "expired_chunks": raw.expired_chunks,
    }


def _warming(handle: Any, tier: str, free: int) -> dict[str, int]:
    loaded = left = 0
    if tier == "disk":
        loaded = lib.shmc_note(handle, lib.SHMC_NOTE_WARMED_BYTES)
        left = min(lib.shmc_note(handle, lib.SHMC_NOTE_BYTES_TO_WARM), max(free, 1))
    return {"warmed_bytes": loaded, "warming_bytes": left}


def _tiers(handle: Any, free: int) -> tuple[TierStats, ...]:
    tiers = ffi.new("shmc_tier_figures[]", lib.SHMC_TIERS)
    count = lib.shmc_tier_stats(handle, tiers, len(tiers))
    numbers = (tier for tier in range(len(tiers)) if lib.shmc_tier_enabled(handle) >> tier & 1)
    backlogs = (lib.shmc_tier_erase_backlog(handle, number) for number in numbers)
    return tuple(
        _record(
            TierStats,
            tier,
            name=_name(tier),
            erase_backlog=next(backlogs, 0),
            **_warming(handle, _name(tier), free),
        )
        for tier in tiers[0:count]
    )


def _quota(raw: Any, namespaces: Sequence[NamespaceStats]) -> QuotaStats:
    pattern = _text(raw.pattern)
    by_model = sum(
        names_model(pattern, it.name, it.fields) and not fnmatchcase(it.name, pattern)
        for it in namespaces
    )
    return QuotaStats(pattern, raw.bytes, raw.namespaces + by_model)


def read_descriptions(handle: Any) -> Iterator[tuple[str, dict[str, str]]]:
    """Each namespace's name and fields, one at a time. Unlike `read_stats`, it visits no chunk."""
    name = ffi.new("char[]", lib.SHMC_NAMESPACE_NAME)
    description = ffi.new("char[]", lib.SHMC_NAMESPACE_DESCRIPTION)
    position = 0
    while position := lib.shmc_next_description(handle, position, name, description):
        yield _text(name), _fields(description)


def read_stats(handle: Any, pool: str, *, with_fields: bool = True) -> Stats:
    """Read the pool's figures. Without `with_fields`, the namespaces' `fields` are left empty."""
    raw = ffi.new("shmc_stats *")
    lib.shmc_read_stats(handle, raw)
    counters = raw.counters
    held = raw.evictable_bytes, raw.pinned_bytes, raw.writing_bytes
    namespaces = tuple(
        _namespace(namespace, with_fields)
        for namespace in raw.namespaces[0 : raw.namespace_count]
        if _name(namespace)
    )
    return _record(
        Stats,
        raw,
        pool=pool,
        format_version=lib.SHMC_FORMAT_VERSION,
        daemon_alive=bool(raw.daemon_alive),
        metadata_bytes=raw.size_bytes - raw.capacity_bytes,
        pin_timeout_seconds=raw.pin_timeout_ms / 1000,
        bytes=ByteStats(raw.capacity_bytes - sum(held), *held),
        hits=counters.lookup_hits + counters.read_hits,
        misses=counters.lookup_misses + counters.read_misses,
        lookup_hits=counters.lookup_hits,
        lookup_misses=counters.lookup_misses,
        read_hits=counters.read_hits,
        read_misses=counters.read_misses,
        recently_evicted_misses=counters.recently_evicted_misses,
        stores=counters.stores,
        refused=_record(Refusals, counters),
        eviction_ages=tuple(
            EvictionAge(2**bucket, chunks)
            for bucket, chunks in enumerate(raw.eviction_ages)
            if chunks
        ),
        clients=tuple(
            _record(
                ClientStats,
                client,
                name=_name(client),
                namespace=""
                if client.namespace_id < 0
                else _name(raw.namespaces[client.namespace_id]),
                copy_method=_text(client.copy_method) or None,
            )
            for client in raw.clients[0 : raw.client_count]
        ),
        namespaces=namespaces,
        slabs=tuple(
            _record(SlabStats, slab)
            for slab in sorted(raw.slabs, key=lambda slab: slab.chunk_bytes)
            if slab.chunks
        ),
        **_tenancy(handle),
        tiers=_tiers(handle, raw.capacity_bytes - sum(held)),
        tokens=_tokens(raw.tokens),
        estimated_seconds_saved=raw.tokens.saved_microseconds / 1e6,
        quotas=tuple(_quota(quota, namespaces) for quota in raw.quotas[0 : raw.quota_count]),
        recent_clears=tuple(
            _clear(clear)
            for clear in sorted(raw.recent_clears, key=lambda clear: clear.serial)
            if clear.serial
        ),
    )
