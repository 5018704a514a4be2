"""How much of a waiting request can be loaded, and whether waiting would make that more."""

from __future__ import annotations

from vllm.config import VllmConfig

from shmcache.integrations.vllm._groups import Layout
from shmcache.integrations.vllm._identity.scheduler import Access, SchedulerIdentity
from shmcache.integrations.vllm._internals import reads_no_cache
from shmcache.integrations.vllm._keys import Digests
from shmcache.integrations.vllm._scheduler.jobs import Jobs
from shmcache.integrations.vllm._scheduler.prefix import Prefix
from shmcache.integrations.vllm._scheduler.read_ahead import ReadAhead
from shmcache.integrations.vllm._scheduler.request import Hit, Phase, Requests, RequestState

#: A GPU computes about so many more tokens in the time of a step, which a load would sit out.
_STEP_TOKENS = 256


class Lookup:
    def __init__(
        self,
        config: VllmConfig,
        layout: Layout,
        identity: SchedulerIdentity,
        requests: Requests,
        jobs: Jobs,
        read_ahead: ReadAhead,
    ) -> None:
        self._layout, self._identity, self._requests = layout, identity, requests
        self._jobs, self._read_ahead = jobs, read_ahead
        self._loads = config.kv_transfer_config.is_kv_consumer
        self._lookahead = config.num_prefill_lookahead_tokens

    def find(self, state: RequestState, local_tokens: int) -> Hit:
        """What the pool holds for the request now. Nothing in the pool is changed."""
        request, layout = state.request, self._layout
        others = (other.identity for other in self._requests)
        loading = (other.identity for other in self._requests.in_phase(Phase.LOADING))
        access, scope = self._identity.resolve(
            request, state.identity, local_tokens, others, loading
        )
        if not self._loads or reads_no_cache(request):
            access &= ~Access.LOAD
        hit = Hit(local_tokens, access, skipped_tokens=request.num_tokens - local_tokens)
        if scope is None:
            return hit
        if (prefix := state.prefix) is None or prefix.scope != scope:
            digests = Digests(request, layout.chunk_tokens, self._lookahead, scope.variant)
            prefix = state.prefix = Prefix(
                request, scope, digests, layout, self._identity.connection
            )
        prefix.search(min(prefix.loadable_chunks(), state.limit))
        if Access.LOAD in access:
            allowed = self._allowed_chunks(state, hit)
            chunks = prefix.hit if prefix.hit <= allowed else prefix.usable(allowed)
            hit.tokens = max(0, layout.hit_tokens(request, chunks) - local_tokens)
            unloaded = request.num_tokens - max(local_tokens, allowed * layout.chunk_tokens)
            is_limited = local_tokens + state.controls.max_load_tokens < request.num_tokens - 1
            hit.skipped_tokens = unloaded if is_limited else 0
            prefix.search_tail(self._allowed_tokens(state, hit))
            tokens = min(prefix.tail.tokens, request.num_tokens - 1) if prefix.tail else 0
            if tokens > hit.end_tokens:
                hit.tokens, hit.tail = tokens - local_tokens, prefix.tail
            hit.found_tokens = hit.end_tokens
        return hit

    def should_wait(self, state: RequestState, hit: Hit) -> bool:
        """Whether the workers, another load, a prefill engine or a tier may lengthen the hit."""
        if Access.PENDING in hit.access:
            self._identity.check_weights()
            return True
        if Access.LOAD not in hit.access or (prefix := state.prefix) is None:
            return False
        if self._jobs.will_lengthen(state, prefix, hit):
            return True
        most_tokens = min(self._allowed_tokens(state, hit), state.request.num_tokens - 1)
        if state.awaits_hand_over(hit.end_tokens, most_tokens):
            return True
        end = min(prefix.loadable_chunks(), state.limit, self._allowed_chunks(state, hit))
        if state.read is not None or self._layout.hit_tokens(state.request, end) <= hit.end_tokens:
            return False
        has_chunks = hit.end_tokens // self._layout.chunk_tokens
        state.read = self._read_ahead.start(prefix, has_chunks, end, state.controls.kv_load_tiers)
        if state.read is not None:
            self._requests.move(state, Phase.READING)
        return state.read is not None

    def is_quicker_to_compute(self, state: RequestState, hit: Hit) -> bool:
        """In a busy engine, even the shortest load would make the request sit out a step."""
        size, in_chunks = self._layout.chunk_tokens, hit.tokens
        if hit.tail:
            in_chunks = hit.tail.tokens // size * size - hit.local_tokens
        if in_chunks >= self._layout.block_tokens or hit.tokens >= min(size, _STEP_TOKENS):
            return False
        is_busy = state.leaders or self._requests.running()
        return bool(is_busy) and state.controls.hand_over is None

    def _allowed_tokens(self, state: RequestState, hit: Hit) -> int:
        limit = state.limit * self._layout.chunk_tokens
        return min(limit, hit.local_tokens + state.controls.max_load_tokens)

    def _allowed_chunks(self, state: RequestState, hit: Hit) -> int:
        return (hit.local_tokens + state.controls.max_load_tokens) // self._layout.chunk_tokens
