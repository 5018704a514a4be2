"""Decides what to save for a request, and when.

While the pool has room, each chunk is saved in the step that completes it, so that another engine
hits at once. In a full pool that copy would evict a waiting conversation for KV that is safe in
the engine anyway, so the chains of full attention then wait for the request's end.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from vllm.config import VllmConfig
from vllm.v1.request import RequestStatus

from shmcache._engine.groups import Rows
from shmcache._engine.prefixes import Usage, has_room
from shmcache._engine.search import PrefixSearch
from shmcache.integrations.vllm._groups.layout import Layout
from shmcache.integrations.vllm._messages import Job
from shmcache.integrations.vllm._metrics import Counters
from shmcache.integrations.vllm._options import Options
from shmcache.integrations.vllm._scheduler.accounting import KEYS_AHEAD
from shmcache.integrations.vllm._scheduler.checkpoints import Checkpoints, OfferedState
from shmcache.integrations.vllm._scheduler.engine_blocks import EngineBlocks
from shmcache.integrations.vllm._scheduler.state import Offer, RequestState, Saving
from shmcache.integrations.vllm._scheduler.transfers import Save, Transfers


class Saves:
    def __init__(
        self,
        config: VllmConfig,
        options: Options,
        layout: Layout,
        search: PrefixSearch,
        blocks: EngineBlocks,
        transfers: Transfers,
        counters: Counters,
    ) -> None:
        self._layout, self._search, self._chunk = layout, search, layout.chunk_tokens
        self._blocks, self._transfers, self._counters = blocks, transfers, counters
        roles = config.kv_transfer_config
        self._enabled = roles.is_kv_producer
        self._checkpoints = Checkpoints(layout, search, blocks) if layout.has_checkpoints else None
        self._kept = [index for index, group in layout.groups.items() if group.keeps_blocks]
        self._may_defer = bool(self._kept) and roles.is_kv_consumer and not options.synchronous
        # vLLM tells a connector its own hit in whole blocks, though it may take part of one more.
        unit = config.cache_config.prefix_match_unit or layout.block_tokens
        self._unreported_tokens = layout.block_tokens - unit

    def after_lookup(self, state: RequestState, offer: Offer) -> None:
        if self._checkpoints and self._is_saved(state, offer):
            offer.stops = self._checkpoints.choose_stops(state, offer)

    def begin(self, state: RequestState, offer: Offer, load_tokens: int) -> Saving | None:
        if (target := offer.target) is None or not self._is_saved(state, offer):
            return None
        groups = self._layout.groups.items()
        may_defer = self._may_defer and not state.controls.do_remote_decode
        return Saving(
            target,
            target.pool_epoch(),
            {index: target.chain if group.chained else target.hit for index, group in groups},
            planned=target.hit,
            start_tokens=offer.local_tokens + load_tokens,
            usage=Usage.IN_USE if may_defer else Usage.PLAIN,
            checkpoint=target.hit,
            stops=offer.stops,
        )

    def step(
        self,
        state: RequestState,
        tokens: int,
        offered_states: Sequence[OfferedState],
        *,
        at_risk: bool,
    ) -> None:
        """Plan the saves of a step that computes `tokens` more.

        `at_risk` says that vLLM may soon preempt the request, so that no save should wait.
        """
        request, saving = state.request, state.saving
        assert saving is not None
        begin, end = request.num_computed_tokens, request.num_computed_tokens + tokens
        if saving.start_tokens is not None:
            if begin > saving.start_tokens + self._unreported_tokens:
                state.saving = None  # Another connector supplied KV, for which no key can vouch.
                return
            if self._checkpoints and 0 < begin == saving.start_tokens and not begin % self._chunk:
                offered_states = [*offered_states, *self._checkpoints.local_states(request, begin)]
            saving.start_tokens = None
        if (
            offered_states
            or end >= (saving.planned + 1) * self._chunk
            or (at_risk and saving.deferred)
        ):
            self._save(state, saving, end, offered_states, Usage.ENDED if at_risk else saving.usage)
        if self._checkpoints and saving.stops:
            saving.stops = self._checkpoints.steer(request, saving.stops, end)

    def finish(self, state: RequestState, saving: Saving, present: int) -> bool:
        """Save what is missing of a request that has ended. `present` is its chain in the pool.

        Returns whether that is more than its last chunk.
        """
        request = state.request
        has_computed = saving.start_tokens is None and request.num_computed_tokens > 0
        if not has_computed or request.status == RequestStatus.FINISHED_ERROR:
            return False
        if saving.usage is Usage.IN_USE and not saving.in_flight:
            # Chunks that are in use are the first to be evicted, so some may have gone since.
            for index in self._kept:
                saving.next_chunk[index] = min(present, saving.next_chunk[index])
        # With asynchronous scheduling or drafts, a step is planned before its tokens are known.
        computed = request.num_computed_tokens - request.num_in_flight_tokens
        before = dict(saving.next_chunk)
        self._save(state, saving, computed, (), Usage.ended(state.finish_reason))
        return any(saving.next_chunk[index] > before[index] + 1 for index in self._kept)

    def fell_short(self, save: Save, chunk: int) -> None:
        """Let the request's next save repair the prefix."""
        next_chunk = save.saving.next_chunk
        for index in save.job.rows:
            next_chunk[index] = min(next_chunk[index], chunk)
        save.saving.deferred |= save.job.usage is Usage.IN_USE

    def _is_saved(self, state: RequestState, offer: Offer) -> bool:
        wanted = state.controls.max_offload_tokens >= self._chunk
        return bool(self._enabled and wanted and offer.target is not None)

    def _save(
        self,
        state: RequestState,
        saving: Saving,
        computed_tokens: int,
        offered_states: Sequence[OfferedState],
        usage: Usage,
    ) -> None:
        request, known = state.request, saving.target.digests.known()
        most = min(computed_tokens, state.controls.max_offload_tokens) // self._chunk
        end, positions = min(most, known, self._layout.shareable_chunks(request)), []
        if self._checkpoints:
            positions = self._checkpoints.accept(state, saving, offered_states, end)
            # Attention KV beyond the deepest checkpoint could never be part of a hit.
            last = self._checkpoints.last_in_prompt(state, saving.target)
            end = min(end, max(saving.checkpoint, last))
        new, saving.planned = end - saving.planned, max(saving.planned, end)
        if saving.pool_epoch is None:
            reason = saving.target.attempt(lambda cache: "stale", "no_pool")
            self._counters.drop(reason, max(0, new))
            return
        usage = Usage.PLAIN if saving.usage is Usage.PLAIN else usage
        saving.deferred = usage is Usage.IN_USE and not self._has_room(saving, end)
        rows = {}
        for index, group in self._layout.groups.items():
            waits = group.checkpointed or (saving.deferred and group.keeps_blocks)
            if not waits and (first := saving.next_chunk[index]) < end:
                rows[index] = group.rows_to_save(self._blocks.ids(request, index), first, end)
                saving.next_chunk[index] = end
        self._add(state, saving, rows, usage)
        for position in positions:
            states = {
                index: group.rows_to_save(self._blocks.ids(request, index), position - 1, position)
                for index, group in self._layout.groups.items()
                if group.checkpointed
            }
            self._add(state, saving, states, Usage.PLAIN)

    def _has_room(self, saving: Saving, end: int) -> bool:
        chunks = max(0, end - saving.next_chunk[self._kept[0]])
        nbytes = chunks * self._search.bytes_per_chunk(self._search.chained)
        return saving.target.attempt(lambda cache: has_room(cache, nbytes), True)

    def _add(
        self, state: RequestState, saving: Saving, by_group: Mapping[int, Rows], usage: Usage
    ) -> None:
        if not (rows := {index: rows for index, rows in by_group.items() if rows.chunks}):
            return
        target, request = saving.target, state.request
        reach = max(max(some.end, some.first + KEYS_AHEAD) for some in rows.values())
        digests = target.digests.get(0, min(reach, self._layout.shareable_chunks(request)))
        job = Job(request.request_id, target.scope, saving.pool_epoch, digests, rows, usage)
        self._transfers.add_save(Save(job, state, saving, saving.step))
