"""Tells the pool which prefixes are in use, and what it served and missed."""

from __future__ import annotations

import time
from functools import partial

from vllm.v1.metrics.cache_hit_source import CacheHitSource

from shmcache import Cache
from shmcache._engine import prefixes, reports
from shmcache._engine.prefixes import Usage
from shmcache._engine.search import PrefixSearch
from shmcache.integrations.vllm._groups.layout import Layout
from shmcache.integrations.vllm._identity import SchedulerIdentity, Scope
from shmcache.integrations.vllm._scheduler.state import Match, Offer, RequestState, Saving
from shmcache.integrations.vllm._scheduler.transfers import Load

#: Eviction tells requests apart by their new chunks, up to this many. While the pool has room, more
#: keys would teach it little, and would cost a long prompt milliseconds in one step.
KEYS_AHEAD = 32
#: Chunks are kept for this long for a load to come, which then pins them itself.
_LEASE_SECONDS = 2.0

_SOURCES = {"disk": CacheHitSource.DISK, "remote": CacheHitSource.EXTERNAL_UNSPECIFIED}


class Accounting:
    def __init__(self, identity: SchedulerIdentity, layout: Layout, search: PrefixSearch) -> None:
        self._identity = identity
        self._layout, self._search, self._chunk = layout, search, layout.chunk_tokens

    def admitted(self, state: RequestState, offer: Offer, load_tokens: int) -> None:
        """Mark the prefix as used, even if the engine's own cache served it."""
        usage = state.saving.usage if state.saving else Usage.PLAIN
        loading = offer.source if load_tokens else None
        if loading is not None and loading is not offer.target:
            self._mark(loading, loading.hit, loading.hit, lease=_LEASE_SECONDS)
        if (target := offer.target) is not None:
            end = self._storable_chunks(state)
            nbytes = (end - target.chain) * self._search.bytes_per_chunk(self._search.chained)
            if target.attempt(lambda cache: prefixes.has_room(cache, max(0, nbytes)), True):
                end = min(end, target.hit + KEYS_AHEAD)
            lease = _LEASE_SECONDS if loading is target else 0.0
            self._mark(target, max(end, target.hit), target.hit, lease=lease, usage=usage)

    def ended(self, state: RequestState, saving: Saving) -> int:
        """Tell the pool that the request has ended. Returns how much of its chain was marked."""
        if state.controls.do_remote_decode:
            return self._mark(saving.target, saving.planned, saving.planned, lease=_LEASE_SECONDS)
        if saving.usage is Usage.PLAIN:
            return 0
        end = self._storable_chunks(state)
        return self._mark(saving.target, end, 0, usage=Usage.ended(state.finish_reason))

    def end_lease(self, load: Load) -> None:
        match, left = load.offer.source, _LEASE_SECONDS - (time.monotonic() - load.began)

        def work(cache: Cache) -> None:
            assert match is not None
            chains = self._search.chains(match.digests, match.chain)
            for keys in (chains | self._search.windows(match.digests, match.hit)).values():
                prefixes.end_lease(cache, keys, within=left + 0.01)  # The pool rounds times.

        if match is not None and left > 0:
            match.attempt(work, None)

    def count(self, state: RequestState, offer: Offer, served_tokens: int) -> None:
        """Count the request as vLLM does: once, and only the tokens that its own cache missed."""
        if state.counted:
            return
        state.counted = True
        if match := offer.target or offer.source:
            self._count(state, offer, match, served_tokens)
        elif connection := self._identity.connection(Scope(self._identity.namespace or "")):
            tokens = state.request.num_tokens - offer.local_tokens
            connection.attempt(partial(reports.report_request, missed=tokens, skipped=tokens), None)

    def hit_sources(self, state: RequestState | None, tokens: int) -> dict[CacheHitSource, int]:
        """Split a hit's tokens by the tier that supplied them."""
        sources = {}
        fetched = state.read.sources if state and state.read else {}
        for tier, chunks in fetched.items():
            sources[_SOURCES[tier]] = share = min(tokens, chunks * self._chunk)
            tokens -= share
        sources[CacheHitSource.HOST] = tokens
        return {source: count for source, count in sources.items() if count}

    def _storable_chunks(self, state: RequestState) -> int:
        allowed = state.controls.max_offload_tokens // self._chunk
        return min(self._layout.shareable_chunks(state.request), allowed)

    def _mark(
        self, match: Match, end: int, hit: int, *, lease: float = 0.0, usage: Usage = Usage.PLAIN
    ) -> int:
        """Mark the chains up to `end` and the windows of `hit`. Returns the shortest chain."""

        def work(cache: Cache) -> int:
            for keys in self._search.windows(match.digests, hit).values():
                prefixes.mark(cache, keys, lease=lease)
            chains = self._search.chains(match.digests, end).values()
            return min(
                (prefixes.mark(cache, c, lease=lease, usage=usage) for c in chains), default=0
            )

        return match.attempt(work, 0)

    def _count(self, state: RequestState, offer: Offer, match: Match, served_tokens: int) -> None:
        request, chunk = state.request, self._chunk
        local, reached = offer.local_tokens, offer.local_tokens + served_tokens
        end = min(self._layout.loadable_chunks(request), match.digests.known())
        possible = max(reached, self._layout.hit_tokens(request, end))
        missing = possible - reached - offer.trivial_tokens
        too_late = state.read is not None and state.read.too_late

        def work(cache: Cache) -> None:
            evicted = 0
            if missing > 0:
                reach = self._search.reach_without_eviction(cache, match.digests, match.chain, end)
                evicted = min(missing, max(0, reach * chunk - reached))
            reports.report_request(
                cache,
                missed=request.num_tokens - local,
                served=served_tokens,
                evicted=evicted,
                too_short=0 if offer.skipped_tokens else request.num_tokens - reached - missing,
                skipped=offer.skipped_tokens,
                too_late=missing if too_late else 0,
            )
            hits, misses, lost = (-(-n // chunk) for n in (served_tokens, missing, evicted))
            prefixes.count_lookup(cache, hits=hits, misses=misses, evicted=lost)

        match.attempt(work, None)
