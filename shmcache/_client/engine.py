"""The client that integrations use, which can do what an engine needs beyond the public calls."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, NamedTuple

from shmcache._client import copies
from shmcache._client.cache import Cache
from shmcache._device.settings import check_gpu_settings
from shmcache._pool import prefix_usage, reports, tenants
from shmcache._pool.catalog import Catalog, Listing
from shmcache._pool.copy_threads import configure_copy_threads
from shmcache._pool.keys import TAIL_MARK, Key, pack_keys
from shmcache._pool.location import Location, PoolArgument
from shmcache._pool.mapping import Pool
from shmcache._pool.prefix_store import PrefixStore
from shmcache._pool.prefix_usage import FINISH_REASONS, Usage
from shmcache._pool.stats import TokenStats
from shmcache._pool.tenants import (
    MAX_RETENTION,
    NO_ORIGIN,
    UNKNOWN_AGE,
    Origin,
    Owner,
    name_of,
    tenant_of,
    with_purges,
)
from shmcache._pool.tier import prefetch
from shmcache._pool.tier.prefetch import Prefetch
from shmcache._pool.transcripts import CHAIN, STATES, WINDOWS, Transcript, Transcripts, id_of
from shmcache._pool.values import Value
from shmcache.errors import PutResult

if TYPE_CHECKING:
    from shmcache._device.gpu import Gpu
    from shmcache._device.host_range import HostRange

__all__ = [
    "CHAIN",
    "FINISH_REASONS",
    "MAX_RETENTION",
    "NO_ORIGIN",
    "STATES",
    "TAIL_MARK",
    "UNKNOWN_AGE",
    "WINDOWS",
    "Catalog",
    "EngineClient",
    "Listing",
    "Origin",
    "Owner",
    "PoolEpoch",
    "Prefetch",
    "Transcript",
    "Transcripts",
    "Usage",
    "checked_pool_name",
    "id_of",
    "name_of",
    "tenant_of",
    "with_purges",
]


def checked_pool_name(pool: PoolArgument) -> str:
    """Return the name or path that `attach(pool)` would use, which need not exist yet.

    Raises `TypeError` or `ValueError` for a setting with which no attempt to attach can succeed.
    """
    configure_copy_threads()
    check_gpu_settings()
    return Location.of(pool).name


class PoolEpoch(NamedTuple):
    """A namespace between two clears, in one pool. No two pools ever have the same id."""

    pool_id: int
    epoch: int


class EngineClient(Cache):
    """A `Cache` for an engine.

    `Cache.lookup` finds, marks and counts at once. An engine needs the three apart, because it
    also marks prefixes that its own cache served, and may ask about one request many times.
    """

    @classmethod
    def open(cls, pool: PoolArgument, namespace: str | None, name: str) -> EngineClient:
        """Like `attach`. With no namespace, the client only maps the pool."""
        return cls(Pool.open(Location.of(pool)), namespace, name)  # type: ignore[arg-type]

    def beside(self, namespace: str | None, name: str) -> EngineClient:
        """Make another client on this one's mapping, which a GPU then has to register only once."""
        return EngineClient(self._pool, namespace, name)  # type: ignore[arg-type]

    @property
    def namespace(self) -> str | None:
        return self._namespace

    @property
    def pool_epoch(self) -> PoolEpoch:
        return PoolEpoch(self._pool.id, self.epoch)

    # Prefixes

    def find(self, keys: Sequence[Key]) -> int:
        """Return how many leading keys are present. Nothing is marked or counted."""
        return prefix_usage.find(self._client, pack_keys(keys))

    def find_last(self, keys: Sequence[Key]) -> int:
        """Return one more than the position of the last key that is present, or 0."""
        return prefix_usage.find_last(self._client, pack_keys(keys))

    def discard(self, key: Key) -> None:
        """Evict a chunk that will not be asked for again. Unlike `delete`, this erases nothing."""
        prefix_usage.discard(self._client, key)

    def find_evicted(self, keys: Sequence[Key]) -> int:
        """Return how many leading keys are absent because of a recent eviction."""
        return reports.count_evicted(self._client, keys)

    def note_seen(self, keys: Sequence[Key]) -> None:
        """Have the pool remember for a while, across clears too, that a request had these keys."""
        reports.note_seen(self._client, keys)

    def find_last_seen(self, keys: Sequence[Key]) -> int:
        """Like `find_last`, for what is remembered of `note_seen`. Only stats may rely on it."""
        return reports.find_last_seen(self._client, keys)

    def mark(self, keys: Sequence[Key], *, lease: float = 0.0, usage: Usage = Usage.PLAIN) -> int:
        """Like `lookup`, but counts no hit or miss in the statistics.

        With `Usage.IN_USE` the chunks become cheap to evict once the lease is over. That lasts
        until a mark or a store says that the request has ended, or for the pool's pin timeout.
        """
        return prefix_usage.mark(self._client, pack_keys(keys), usage, lease)

    def end_lease(self, keys: Sequence[Key], *, within: float) -> None:
        """End the leases on these chunks that have at most `within` seconds left.

        All clients share a chunk's lease. Give the time that is left of your own, so that a later
        one stays.
        """
        prefix_usage.end_lease(self._client, pack_keys(keys), within)

    def has_room(self, nbytes: int, tenant: int = 0) -> bool:
        """Return whether the pool and the quotas that apply have this many bytes free."""
        return prefix_usage.has_room(self._client, nbytes, tenant)

    def is_outdated(self, epoch: int, tenant: int) -> bool:
        """Return whether the namespace or the tenant has been cleared since this epoch."""
        return tenants.is_outdated(self._client, tenant, epoch)

    def put_as(self, owner: Owner, key: Key, value: Value, parent: Key | None = None) -> PutResult:
        """Like `put`, for a tenant of which only the hash is known."""
        return copies.put(self._pool, self._client, key, parent, value, owner)

    def put_prefix_as(
        self, owner: Owner, keys: list[Key], values: Sequence[Value], start: int
    ) -> int:
        """The same for `put_prefix`."""
        epoch, origin = with_purges(*self.pool_epoch, owner.purges), Origin(owner.tenant)
        return copies.put_prefix(
            self._pool, self._client, keys, values, start, epoch, Usage.PLAIN, origin
        )

    def report_tenant_lookup(self, tenant: int, *, hits: int, misses: int) -> None:
        """Count one request's chunks towards its tenant's hit ratio."""
        tenants.count_lookup(self._client, tenant, hits, misses)

    def purges(self) -> int:
        """Return a mark of this pool and its purges of tenants so far, for `with_purges`."""
        return tenants.purge_mark(self._pool.handle)

    def max_age(self) -> int:
        """Return the age in seconds at which the pool's chunks expire, or 0."""
        return tenants.max_age(self._pool.handle)

    def computed_ms(self, keys: Sequence[Key]) -> int:
        """Return when the oldest of these chunks was computed, as in `Origin`."""
        return tenants.computed_ms(self._client, pack_keys(keys))

    def end_retention(self, keys: Sequence[Key], *, within: float, drop: bool = False) -> None:
        """Like `end_lease`, for `retain`. With `drop`, what is then not retained is evicted."""
        tenants.end_retention(self._client, pack_keys(keys), within, drop=drop)

    def free_unshared(self, keys: Sequence[Key]) -> int:
        """Evict the end of a prefix that nothing else needs. Returns how many chunks that was."""
        return tenants.free_unshared(self._client, pack_keys(keys))

    def begin_store(
        self, keys: Sequence[Key], start: int, epoch: int, usage: Usage, origin: Origin = NO_ORIGIN
    ) -> PrefixStore:
        """Begin a `put_prefix` whose chunks the caller reserves, fills and commits itself."""
        packed = pack_keys(keys)
        return PrefixStore(
            self._pool, self._client, packed, start=start, epoch=epoch, usage=usage, origin=origin
        )

    def clear_because(self, reason: str) -> None:
        """Like `clear`. The daemon's log and `stats` show the first 63 bytes of `reason`."""
        self._pool.clear(self._namespace, client=self._client, reason=reason)

    def transcripts(self) -> Transcripts:
        """The tokens of the namespace's chunks, which KV events need."""
        return Transcripts(self._client)

    # The tiers. None of these calls waits for one.

    def served_tiers(self) -> tuple[str, ...]:
        """The tiers that a live daemon runs for this pool: none, "disk", "remote" or both."""
        return prefetch.served_tiers(self._pool)

    def read_ahead_bytes(self) -> int:
        """How many bytes one engine's open prefetches should pin at most.

        That is half of what the namespace can hold, so that saves and other engines find room.
        """
        return prefetch.namespace_capacity(self._client) // 2

    def start_prefetch(
        self, keys: Sequence[Key], *, timeout: float, tiers: Collection[str] = prefetch.TIER_NAMES
    ) -> Prefetch:
        """Start to bring a whole prefix up from `tiers`, and pin its chunks until it is closed.

        Reading goes on with no further call for up to `timeout` seconds.
        """
        packed = pack_keys(keys)
        return Prefetch(self._pool, self._client, packed, timeout, tiers=tiers, pin=True).start()

    # Devices

    def registered(
        self, gpu: Gpu, method: str, *, wait: bool = False
    ) -> AbstractContextManager[HostRange]:
        """The pool's memory, for the time of a copy. See `registration.registered`."""
        from shmcache._device import registration  # It imports torch.

        return registration.registered(self._pool, self._client, gpu, method, wait=wait)

    # What `stats` shows

    def report_copy_method(self, method: str) -> None:
        """Say how a client that registers nothing with a GPU copies its KV, if it copies any."""
        reports.note_device(self._client, 0, 0, method)

    def report_lookup(self, *, hits: int, misses: int, evicted: int = 0) -> None:
        """Count one request's chunks. `evicted` of the misses are those of `find_evicted`."""
        prefix_usage.count_lookup(self._client, hits, misses, evicted)

    def report_speed(self, token_seconds: float) -> None:
        """Say how long this engine's prefill takes for each token."""
        reports.share_speed(self._client, token_seconds)

    def report_request(self, *, missed: int, token_seconds: float = 0.0, **outcomes: int) -> None:
        """Count one request's prompt tokens. Call it once for each request, when its hit is final.

        Args:
            missed: The tokens that the engine's own cache did not have.
            token_seconds: As for `report_speed`. An engine that has yet to measure it gives 0, and
                the last speed that was reported in its namespace then counts.
            outcomes: What became of the tokens, by the fields of `TokenStats`. The rest are new.
        """
        tokens = TokenStats(missed, new=missed - sum(outcomes.values()), **outcomes)
        if min(counts := tuple(vars(tokens).values())[1:]) < 0:
            raise ValueError(f"cannot count {outcomes} among {missed} tokens")
        token_seconds = token_seconds or reports.share_speed(self._client, 0.0)
        reports.add_tokens(self._client, counts, tokens.served * token_seconds)
