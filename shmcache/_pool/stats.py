"""What a pool holds and how well it works, as frozen records."""

from __future__ import annotations

import dataclasses
import json
from dataclasses import dataclass
from typing import Any, TypeVar

from shmcache._pool.native import ffi, lib, text_of


@dataclass(frozen=True)
class ByteStats:
    """These four add up to the capacity."""

    free: int
    evictable: int
    pinned: int
    writing: int


@dataclass(frozen=True)
class Refusals:
    full: int
    busy: int
    quota: int
    no_parent: int


@dataclass(frozen=True)
class ClientStats:
    id: int
    name: str
    pid: int  # in the client's own PID namespace
    namespace: str
    pins: int  # taken and not released, timed out or not
    writing_bytes: int
    device_registered_bytes: int
    device_failures: int
    copy_method: str | None = None


@dataclass(frozen=True)
class TokenStats:
    missed_by_engines: int = 0
    served: int = 0
    new: int = 0
    evicted: int = 0
    too_short: int = 0
    skipped: int = 0
    too_late: int = 0


@dataclass(frozen=True)
class ClearStats:
    serial: int
    unix_time: int
    client: str
    pid: int
    namespace: str | None
    reason: str


@dataclass(frozen=True)
class NamespaceStats:
    name: str
    chunks: int
    bytes: int
    hits: int
    misses: int
    quota_bytes: int | None
    fields: dict[str, str]
    tokens: TokenStats = TokenStats()


@dataclass(frozen=True)
class SlabStats:
    chunk_bytes: int  # 0 for the class of mixed sizes
    chunks: int
    bytes: int


@dataclass(frozen=True)
class EvictionAge:
    """Chunks evicted less than `under_seconds` after their store, and in no earlier bucket."""

    under_seconds: int
    chunks: int


@dataclass(frozen=True)
class TierStats:
    name: str
    hits: int
    misses: int
    read_bytes: int
    written_bytes: int
    stored_bytes: int
    backlog: int
    skipped: int
    errors: int


@dataclass(frozen=True)
class Stats:
    """Counters cover the pool's whole life, clients that have gone included."""

    pool: str
    format_version: int
    daemon_alive: bool
    size_bytes: int
    metadata_bytes: int
    capacity_bytes: int
    huge_page_bytes: int
    min_chunk_bytes: int
    pin_timeout_seconds: float
    bytes: ByteStats
    chunks: int
    hits: int
    misses: int
    lookup_hits: int
    lookup_misses: int
    read_hits: int
    read_misses: int
    recently_evicted_misses: int
    stores: int
    evictions: int
    expired_pins: int
    dead_clients: int
    refused: Refusals
    eviction_ages: tuple[EvictionAge, ...]
    clients: tuple[ClientStats, ...]
    namespaces: tuple[NamespaceStats, ...]
    slabs: tuple[SlabStats, ...]
    tiers: tuple[TierStats, ...]
    tokens: TokenStats = TokenStats()
    clears: int = 0
    recent_clears: tuple[ClearStats, ...] = ()

    def as_dict(self) -> dict[str, Any]:
        """What `shmcache stats --json` prints."""
        fields = dataclasses.asdict(self).items()
        return {key: list(value) if isinstance(value, tuple) else value for key, value in fields}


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
        fields = json.loads(text_of(description, lib.SHMC_NAMESPACE_NOTES) or "{}")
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
    )


def _tokens(raw: Any) -> TokenStats:
    parts = raw.served, raw.never_seen, raw.evicted, raw.too_short, raw.skipped, raw.too_late
    return TokenStats(sum(parts), *parts)


def _clear(raw: Any) -> ClearStats:
    namespace = _text(raw.namespace_name) or None
    return _record(
        ClearStats, raw, client=_text(raw.client), namespace=namespace, reason=_text(raw.reason)
    )


def _tiers(handle: Any) -> tuple[TierStats, ...]:
    tiers = ffi.new("shmc_tier_figures[]", lib.SHMC_TIERS)
    count = lib.shmc_tier_stats(handle, tiers, len(tiers))
    return tuple(_record(TierStats, tier, name=_name(tier)) for tier in tiers[0:count])


def read_stats(handle: Any, pool: str, *, with_fields: bool = True) -> Stats:
    raw = ffi.new("shmc_stats *")
    lib.shmc_read_stats(handle, raw)
    counters = raw.counters
    held = raw.evictable_bytes, raw.pinned_bytes, raw.writing_bytes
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
                namespace=_name(raw.namespaces[client.namespace_id]),
                copy_method=_text(client.copy_method) or None,
            )
            for client in raw.clients[0 : raw.client_count]
        ),
        namespaces=tuple(
            _namespace(space, with_fields)
            for space in raw.namespaces[0 : raw.namespace_count]
            if _name(space)
        ),
        slabs=tuple(
            _record(SlabStats, slab)
            for slab in sorted(raw.slabs, key=lambda slab: slab.chunk_bytes)
            if slab.chunks
        ),
        tiers=_tiers(handle),
        tokens=_tokens(raw.tokens),
        recent_clears=tuple(
            _clear(clear)
            for clear in sorted(raw.recent_clears, key=lambda clear: clear.serial)
            if clear.serial
        ),
    )
