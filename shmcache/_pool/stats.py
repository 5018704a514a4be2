"""What a pool holds and how well it works, as frozen records."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class ByteStats:
    """The pool's capacity by state. The four add up to `Stats.capacity_bytes`.

    Attributes:
        free: Bytes that hold no chunk.
        evictable: Bytes of chunks that a store may replace.
        pinned: Bytes of chunks that an unexpired pin or lease holds.
        writing: Bytes that are reserved and not yet committed.
    """

    free: int
    evictable: int
    pinned: int
    writing: int


@dataclass(frozen=True)
class Refusals:
    """How many stores were refused, for each reason that `PutResult` has.

    Attributes:
        full: There was not enough that could be evicted.
        busy: The writer lock was stuck, or a clear or the timeout overtook the store.
        quota: Like `full`, within a namespace's or a tenant's quota.
        no_parent: The chunk's parent was not in the pool.
    """

    full: int
    busy: int
    quota: int
    no_parent: int


@dataclass(frozen=True)
class ClientStats:
    """One attached client.

    Attributes:
        id: A number that no other client of this pool has had.
        name: The `name` that it gave to `attach`.
        pid: Its process id, as seen in its own PID namespace.
        namespace: The name of its namespace, or "" for a worker that has not joined one yet.
        pins: Pins that it has taken and not released, whether or not they have timed out.
        writing_bytes: Bytes that it has reserved and not yet committed.
        device_registered_bytes: How much of the pool it has registered with CUDA.
        device_failures: How many of those registrations failed, or await GPU memory.
        copy_method: How it copies KV: "host", "batch", "kernel", "torch", or "none" if no method
            works. None if it has not said.
    """

    id: int
    name: str
    pid: int
    namespace: str
    pins: int
    writing_bytes: int
    device_registered_bytes: int
    device_failures: int
    copy_method: str | None = None


@dataclass(frozen=True)
class TokenStats:
    """The prompt tokens that engines' own caches missed, and what became of them.

    The pool's hit ratio is `served / missed_by_engines`. vLLM and SGLang report these figures.

    Attributes:
        missed_by_engines: The sum of the others.
        served: Tokens that were loaded from the pool.
        new: Tokens that the pool has no trace of. Traces last until it has stored 16 times its
            size, and cover only some places inside a chunk.
        evicted: Tokens that were given up for lack of room, which a larger pool would have had.
        too_short: Tokens that were seen before, but not as a whole chunk or tail. A repeated
            prompt's last token counts here too.
        skipped: Tokens that the request or the engine did not allow to be loaded.
        too_late: Tokens that a lower tier was still reading when the engine stopped waiting.
        declined: Tokens that the pool had, and that the engine computed all the same.
        elsewhere: Tokens that another connector of the engine supplied.
        incomplete: Tokens that lacked only a recurrent state or a sliding window.
        not_kept: Tokens that were seen before, and were since removed or never saved.
    """

    missed_by_engines: int = 0
    served: int = 0
    new: int = 0
    evicted: int = 0
    too_short: int = 0
    skipped: int = 0
    too_late: int = 0
    declined: int = 0
    elsewhere: int = 0
    incomplete: int = 0
    not_kept: int = 0


@dataclass(frozen=True)
class ClearStats:
    """One recent clear, and who asked for it.

    Attributes:
        serial: Its position among the pool's clears, from 1.
        unix_time: When it happened, in seconds.
        client: The first 47 bytes of the client's name.
        pid: The client's process id, as seen in its own PID namespace.
        namespace: The first 127 bytes of the namespace's name, or None if all were cleared.
        reason: What the client gave as its reason, which may be empty.
        tenant: The tenant's hash, if one was cleared. `namespace` is then "tenant HASH".
    """

    serial: int
    unix_time: int
    client: str
    pid: int
    namespace: str | None
    reason: str
    tenant: str | None = None


@dataclass(frozen=True)
class NamespaceStats:
    """One namespace. Its counters start again if its slot is ever given to another name.

    Attributes:
        name: Its full name.
        chunks: The chunks that it holds.
        bytes: Their size, with padding.
        hits: Keys that lookups and reads found.
        misses: Keys that lookups and reads did not find.
        quota_bytes: Its quota, or None.
        fields: What its clients gave to `Cache.describe`.
        tokens: What its engines have reported about their requests.
        disk_chunks: The chunks that the disk tier has of it, as the daemon last counted them.
            That was about a second ago, or a minute ago with millions of chunks.
        disk_bytes: The size of their files.
        estimated_seconds_saved: Its share of `Stats.estimated_seconds_saved`.
    """

    name: str
    chunks: int
    bytes: int
    hits: int
    misses: int
    quota_bytes: int | None
    fields: dict[str, str]
    tokens: TokenStats = TokenStats()
    disk_chunks: int = 0
    disk_bytes: int = 0
    estimated_seconds_saved: float = 0.0


@dataclass(frozen=True)
class TenantStats:
    """One tenant, over all namespaces. Its counters may start again while it holds little.

    Attributes:
        hash: The `tenant_hash` of its salt.
        chunks: The chunks that it holds.
        bytes: Their size, with padding.
        retained_bytes: How much of that is retained.
        hits: Keys that its lookups found.
        misses: Keys that its lookups did not find.
        hit_ratio: The share of hits among those two, or None before its first lookup.
    """

    hash: str
    chunks: int
    bytes: int
    retained_bytes: int
    hits: int
    misses: int
    hit_ratio: float | None


@dataclass(frozen=True)
class QuotaStats:
    """One `--quota` of the daemon.

    Attributes:
        pattern: The glob.
        bytes: The limit for each namespace that it applies to.
        namespaces: How many namespaces the glob matches now.
    """

    pattern: str
    bytes: int
    namespaces: int


@dataclass(frozen=True)
class SlabStats:
    """The chunks of one size.

    Attributes:
        chunk_bytes: That size, with padding, or 0 for the class of mixed sizes.
        chunks: How many there are.
        bytes: Their total size.
    """

    chunk_bytes: int
    chunks: int
    bytes: int


@dataclass(frozen=True)
class EvictionAge:
    """One bucket of the histogram of the time from a chunk's first store to its eviction.

    Attributes:
        under_seconds: The bucket's upper bound, a power of two.
        chunks: Chunks that were evicted sooner than that, and are in no earlier bucket.
    """

    under_seconds: int
    chunks: int


@dataclass(frozen=True)
class TierStats:
    """One lower tier.

    Attributes:
        name: "disk" or "remote".
        hits: Chunks that it gave back.
        misses: Chunks that it was asked for and lacked. The daemon asks for up to 110 at a time.
        read_bytes: Bytes read from it.
        written_bytes: Bytes written to it.
        stored_bytes: Bytes that it holds, where that is known.
        backlog: Chunks that are waiting to be written.
        skipped: Chunks that were not written because it fell behind.
        errors: Operations that failed.
        erase_backlog: Clears and deletes whose chunks it has yet to erase. The disk counts them all
            as 1.
        warmed_bytes: Bytes that warming has loaded from it into the pool.
        warming_bytes: About how many more it will load. This is 0 once warming is over.
    """

    name: str
    hits: int
    misses: int
    read_bytes: int
    written_bytes: int
    stored_bytes: int
    backlog: int
    skipped: int
    errors: int
    erase_backlog: int = 0
    warmed_bytes: int = 0
    warming_bytes: int = 0


@dataclass(frozen=True)
class Stats:
    """What a pool holds and how well it works, as returned by `Cache.stats`.

    Counters cover the pool's whole life, including clients that have gone. The figures are read
    without a lock, so on a busy pool they are not all of one instant.

    Attributes:
        pool: The pool's name or path.
        format_version: The version of the file's layout.
        daemon_alive: Whether a daemon runs.
        size_bytes: The size of the file, which is `metadata_bytes` plus `capacity_bytes`.
        metadata_bytes: The part of the file that holds no chunks.
        capacity_bytes: The part of the file that can hold chunks.
        huge_page_bytes: How much of the file was in huge pages when it was made.
        min_chunk_bytes: The pool has one key for every so many bytes.
        pin_timeout_seconds: The longest that a pin, a lease or a reservation lasts.
        bytes: The capacity by state.
        chunks: The chunks that it holds now.
        hits: `lookup_hits` plus `read_hits`.
        misses: `lookup_misses` plus `read_misses`.
        lookup_hits: Keys that lookups found.
        lookup_misses: Keys of lookups from the first absent one on.
        read_hits: Chunks that were pinned or copied out.
        read_misses: Reads that found no chunk.
        recently_evicted_misses: Misses of keys that the pool remembers evicting.
        stores: Chunks that were committed.
        evictions: Chunks that were evicted to make room.
        expired_pins: Pins that timed out.
        dead_clients: Clients that died without closing.
        refused: Stores that were refused, by reason.
        eviction_ages: The histogram of ages at eviction, without its empty buckets.
        clients: The clients that are attached now.
        namespaces: Every namespace, with or without clients.
        slabs: The chunks by size.
        tiers: The lower tiers.
        tokens: What engines have reported about their requests, which gives the true hit ratio.
        clears: How many clears clients have asked for.
        recent_clears: The last eight of those, oldest first.
        quotas: The daemon's quotas, in order.
        unerased_bytes: At most this much of the pool may still hold cleared or deleted values.
        tenants: The 20 tenants that hold the most, the largest first.
        tenant_count: How many tenants hold chunks. It counts up to an eighth of the pool's keys.
        tenant_quota_bytes: Each tenant's quota, or None.
        retained_bytes: Bytes of chunks that are retained.
        max_age_seconds: The age at which chunks expire, or None.
        expired_chunks: Chunks that were dropped for their age.
        estimated_seconds_saved: The time that engines would have taken to compute the tokens that
            the pool served, at the speeds that they measured. An engine that has measured none uses
            another's in its namespace.

    Example:
        >>> tokens = cache.stats().tokens
        >>> hit_ratio = tokens.served / max(tokens.missed_by_engines, 1)
    """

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
    quotas: tuple[QuotaStats, ...] = ()
    unerased_bytes: int = 0
    tenants: tuple[TenantStats, ...] = ()
    tenant_count: int = 0
    tenant_quota_bytes: int | None = None
    retained_bytes: int = 0
    max_age_seconds: int | None = None
    expired_chunks: int = 0
    estimated_seconds_saved: float = 0.0

    def as_dict(self) -> dict[str, Any]:
        """Return the figures as plain dicts and lists, as `shmcache stats --json` prints them."""
        fields = dataclasses.asdict(self).items()
        return {key: list(value) if isinstance(value, tuple) else value for key, value in fields}
