"""Finds a request's hit, and decides whether it is worth waiting for a longer one."""

from __future__ import annotations

import time
from dataclasses import dataclass

from vllm.config import VllmConfig

from shmcache import Cache
from shmcache._engine.pool import pool_id
from shmcache._engine.read_ahead import ReadAhead, Wanted
from shmcache._engine.search import PrefixSearch
from shmcache._engine.tiers import served_tiers
from shmcache.integrations.vllm._groups.layout import Layout
from shmcache.integrations.vllm._identity import SchedulerIdentity, Scope, Scopes
from shmcache.integrations.vllm._keys import Digests
from shmcache.integrations.vllm._options import Options
from shmcache.integrations.vllm._scheduler.controls import reads_no_cache
from shmcache.integrations.vllm._scheduler.state import Match, Offer, RequestState

#: A decode engine waits this long for a prefill engine's save to begin, or to go on.
_HAND_OVER_SECONDS = 2.0


@dataclass(frozen=True)
class _Hashed:
    """A prompt whose digests are all made, so that another thread can read them."""

    digests: list[bytes]
    num_tokens: int

    def get(self, first: int, end: int) -> list[bytes]:
        return self.digests[first:end]


class Lookups:
    def __init__(
        self,
        config: VllmConfig,
        options: Options,
        identity: SchedulerIdentity,
        layout: Layout,
        search: PrefixSearch,
    ) -> None:
        self._identity, self._layout, self._search = identity, layout, search
        self._lookahead = config.num_prefill_lookahead_tokens
        self._loads = config.kv_transfer_config.is_kv_consumer
        self._reads_tiers = options.prefetch_timeout != 0
        self.read_ahead = ReadAhead(search, layout.chunk_tokens, options.prefetch_timeout)

    def offer(self, state: RequestState, scopes: Scopes, local_tokens: int) -> Offer:
        """What the pool holds for the request now. Nothing in the pool is changed."""
        request, offer = state.request, Offer(local_tokens)
        sources = [self._match(state, scope) for scope in scopes.read]
        offer.target = self._match(state, scopes.write) if scopes.write else None
        for match in dict.fromkeys(filter(None, [*sources, offer.target])):
            self._search_in(match, self._end(state, match))
        offer.source = max(sources, key=lambda match: match.hit, default=None)
        if offer.source is None or not self._loads or reads_no_cache(request):
            offer.source, offer.skipped_tokens = None, request.num_tokens - local_tokens
            return offer
        source, allowed = offer.source, self._allowed(state, local_tokens)
        if (hit := source.hit) > allowed:
            hit = source.attempt(lambda c: self._search.usable(c, source.digests, allowed), 0)
        offer.tokens = max(0, self._layout.hit_tokens(request, hit) - local_tokens)
        if allowed < self._end(state, source):
            offer.skipped_tokens = request.num_tokens - max(
                local_tokens, allowed * self._layout.chunk_tokens
            )
        return offer

    def is_reading(self, state: RequestState) -> bool:
        return state.read is not None and self.read_ahead.is_running(state.read)

    def wait_for_more(self, state: RequestState, scopes: Scopes, offer: Offer) -> bool:
        """Whether a prefill engine or a lower tier may soon lengthen the hit."""
        if (source := offer.source) is None:
            return False
        end = min(self._end(state, source), self._allowed(state, offer.local_tokens))
        has_tokens = offer.local_tokens + offer.tokens
        if self._layout.hit_tokens(state.request, end) <= has_tokens:
            return False
        return self._awaits_hand_over(state, scopes) or self._start_read(
            state, scopes, end, has_tokens // self._layout.chunk_tokens
        )

    def end_read(self, state: RequestState) -> None:
        if state.read is not None:
            self.read_ahead.close(state.read)
            state.read = None

    def _match(self, state: RequestState, scope: Scope) -> Match:
        if scope not in state.matches:
            known = (m.digests for m in state.matches.values() if m.scope.adapter == scope.adapter)
            digests = next(known, None) or Digests(
                state.request, self._layout.chunk_tokens, self._lookahead, scope.adapter
            )
            state.matches[scope] = Match(self._identity, scope, digests)
        return state.matches[scope]

    def _end(self, state: RequestState, match: Match) -> int:
        return min(self._layout.loadable_chunks(state.request), match.digests.known(), state.limit)

    def _allowed(self, state: RequestState, local_tokens: int) -> int:
        return (local_tokens + state.controls.max_load_tokens) // self._layout.chunk_tokens

    def _search_in(self, match: Match, end: int) -> None:
        def search(cache: Cache) -> tuple[int, int]:
            chain = self._search.chain(cache, match.digests, end, match.chain)
            return chain, self._search.usable(cache, match.digests, chain)

        match.chain, match.hit = match.attempt(search, (0, 0))

    def _awaits_hand_over(self, state: RequestState, scopes: Scopes) -> bool:
        if (hand_over := state.controls.hand_over) is None:
            return False
        matches = (state.matches[s] for s in scopes.read if s.namespace == hand_over.namespace)
        match, now = next(matches, None), time.monotonic()
        if match is None or match.attempt(lambda c: str(pool_id(c)), None) != hand_over.pool:
            return False
        if not state.hand_over_deadline or match.chain > state.hand_over_progress:
            state.hand_over_deadline = now + _HAND_OVER_SECONDS
            state.hand_over_progress = match.chain
        return match.hit < hand_over.chunks and now < state.hand_over_deadline

    def _start_read(self, state: RequestState, scopes: Scopes, end: int, already_has: int) -> bool:
        tiers = state.controls.kv_load_tiers
        if state.read is not None or not self._reads_tiers:
            return False
        wanted = []
        for match in map(state.matches.__getitem__, scopes.read):
            served: tuple[str, ...] = match.attempt(served_tiers, ())
            if (
                set(served) & set(tiers)
                and (cache := self._identity.cache(match.scope)) is not None
            ):
                prompt = _Hashed(match.digests.get(0, end), match.digests.num_tokens)
                wanted.append(Wanted(cache, prompt, end, already_has))
        if wanted:
            state.read = self.read_ahead.start(wanted, tiers)
        return bool(wanted)
