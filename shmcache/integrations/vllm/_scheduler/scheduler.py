"""The scheduler's side: takes each request through its phases, under vLLM's names for its hooks.

Three rules keep it safe.

1. vLLM waits for every load, also in synchronous mode. The request computes nothing until all
   ranks have reported, so nothing is ever computed, or saved, on top of a failed load.
2. A save holds its blocks until every worker has reported its end, so nothing overwrites them.
3. A request's KV is stored only in the pool and epoch that it was admitted in, and not once its
   tenant has been purged since it arrived.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from typing import Any

from vllm.config import VllmConfig
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.metrics.cache_hit_source import CacheHitSource
from vllm.v1.outputs import KVConnectorOutput
from vllm.v1.request import Request

from shmcache._client.engine import Usage
from shmcache.integrations._common.speed import PrefillSpeed
from shmcache.integrations.vllm._groups import Layout, choose_chunk_tokens
from shmcache.integrations.vllm._identity.scheduler import Access, SchedulerIdentity
from shmcache.integrations.vllm._internals import CacheGroup, encoded_media
from shmcache.integrations.vllm._internals.blocks import EngineBlocks, end_steps_at
from shmcache.integrations.vllm._messages import ConnectorMetadata, Ranks
from shmcache.integrations.vllm._metrics import Counters
from shmcache.integrations.vllm._options import Options
from shmcache.integrations.vllm._scheduler.admission import Admission
from shmcache.integrations.vllm._scheduler.controls import HAND_OVER_KEY, HandOver
from shmcache.integrations.vllm._scheduler.events import KVEvents
from shmcache.integrations.vllm._scheduler.jobs import Jobs, Load, Save
from shmcache.integrations.vllm._scheduler.lookup import Lookup
from shmcache.integrations.vllm._scheduler.prefix import KEYS_AHEAD, Prefix
from shmcache.integrations.vllm._scheduler.read_ahead import ReadAhead
from shmcache.integrations.vllm._scheduler.reports import Reports
from shmcache.integrations.vllm._scheduler.request import Hit, Phase, Requests, RequestState
from shmcache.integrations.vllm._scheduler.retention import Retention
from shmcache.integrations.vllm._scheduler.saves import SavePlan, choose_stops
from shmcache.integrations.vllm._scheduler.stale import StaleBlocks
from shmcache.integrations.vllm._scheduler.trace import TraceRecorder, finish_reason, tool_call_ends

#: A waiting request gives a save this long to end, before it takes the save's place or blocks.
SAVE_GRACE_SECONDS = 0.25

_SOURCES = {"disk": CacheHitSource.DISK, "remote": CacheHitSource.EXTERNAL_UNSPECIFIED}


class Scheduler:
    """`manager` is vLLM's `KVCacheManager`, and `engine` gives its scheduler.

    `siblings_keep_own_kv` says that other connectors can supply only what this engine computed.
    """

    def __init__(
        self,
        config: VllmConfig,
        options: Options,
        groups: Sequence[CacheGroup],
        manager: Any,
        ranks: Ranks,
        counters: Counters,
        *,
        engine: Callable[[], Any],
        siblings_keep_own_kv: bool,
    ) -> None:
        self._siblings_keep_own_kv = siblings_keep_own_kv
        self._options, self._ranks, self._counters = options, ranks, counters
        self._role = config.kv_transfer_config
        self._lookahead = config.num_prefill_lookahead_tokens
        self._tool_call_ends = tool_call_ends(config)
        chunk = choose_chunk_tokens(groups, options.chunk_tokens)
        self._blocks = blocks = EngineBlocks(manager)
        self.layout = layout = Layout(
            groups,
            blocks.group_managers,
            ranks.block_bytes,
            chunk,
            whole_chunks=ranks.whole_chunks,
            tails=ranks.tails,
        )
        # vLLM tells a connector its own hit in whole blocks, though it may take part of one more.
        unit = config.cache_config.prefix_match_unit or layout.block_tokens
        self._unreported_tokens = layout.block_tokens - unit
        self.requests = Requests()
        self._jobs = Jobs(layout, blocks, len(ranks.handshakes), counters)
        self._admission = Admission(config, layout, blocks, self.requests)
        self._read_ahead = ReadAhead(options.prefetch_timeout, chunk, speed := PrefillSpeed())
        self._stale = StaleBlocks(blocks, lambda: encoded_media(engine()))
        self._trace = None
        if options.trace_dir:
            self._trace = TraceRecorder(options.trace_dir, chunk, options.trace_size)
        # This connects to the pool, and so comes after all that may refuse the engine.
        self.identity = SchedulerIdentity(config, options, ranks, chunk)
        self.connection = self.identity.connection
        self.reports = Reports(
            self.connection, speed, config.max_concurrent_batches, self._unreported_tokens
        )
        self._lookup = Lookup(
            config, layout, self.identity, self.requests, self._jobs, self._read_ahead
        )
        self.events = KVEvents(config, options, layout, self.identity, manager, engine)
        self._retention = Retention(self.connection)
        self.requests.on_end = self._retention.end
        self._plan = ConnectorMetadata(roles=ranks.roles(self.connection.pool))
        self._waiting_needs_room = False
        self._first_tenant: int | None = None
        # vLLM's reset also tells routers to forget all of this engine's blocks, ours included.
        blocks.watch_resets(self._before_reset, self.events.after_reset)

    # WAITING and READING: vLLM asks how much of a request can be loaded

    def on_new_request(self, request: Request) -> None:
        if not self.requests.has_unfinished():
            self.identity.doubt_weights(thoroughly=False)
        state = self.requests.of(request)
        state.first_step, state.purges = self.identity.step + 1, self.connection.purges()
        self._retention.begin(state)
        self._jobs.ages.expire(self.connection)

    def may_load_async(self, request: Request) -> bool:
        """Whether the pool now has more of the request than vLLM's own cache."""
        local_tokens = self._blocks.local_hit(request)
        return self._lookup.find(self.requests.of(request), local_tokens).tokens > 0

    def get_num_new_matched_tokens(
        self, request: Request, local_tokens: int, *, for_sibling: bool
    ) -> int | None:
        """The tokens that a load can add to the local hit, or None if the request should wait."""
        state = self.requests.of(request)
        if state.retrying and state.hit and state.hit.tokens:
            # vLLM found no room to retry a load, and may never: it counts the request's own earlier
            # reservation against it, and holds back all behind it. Recomputing needs no such room.
            state.limit = 0
        # If it had blocks, a preemption or a failed load took them.
        state.hit = state.saves = None
        reading = state.read is not None and self._read_ahead.is_running(state.read)
        self.requests.move(state, Phase.READING if reading else Phase.WAITING)
        if for_sibling:  # Another connector will load it, and must not be held up.
            state.hit = Hit(local_tokens)
            return 0
        if reading or self._lookup.should_wait(
            state, hit := self._lookup.find(state, local_tokens)
        ):
            return None
        if hit.tokens and self._lookup.is_quicker_to_compute(state, hit):
            hit.tokens, hit.tail = 0, None
        if self.layout.checkpointed:
            self._steer_steps(state, hit)
        self._waiting_needs_room = self._admission.check(request, hit)
        state.hit = hit
        return hit.tokens

    def _steer_steps(self, state: RequestState, hit: Hit) -> None:
        """Choose where a hybrid's prefill ends its steps. vLLM sizes the first after the lookup."""
        block, prefix, ends = self.layout.block_tokens, state.prefix, []
        if hit.tail:  # A step that ran past this edge would leave a wrong state for it.
            ends.append(-(-hit.end_tokens // block) * block)
        if prefix and self._is_saved(state, hit):
            most_tokens = state.controls.max_offload_tokens
            hit.stops = choose_stops(prefix, self._blocks, hit.end_tokens, most_tokens)
            if tokens := self._hand_over_tokens(state, prefix):
                ends += [tokens // block * block, tokens]
        end_steps_at(state.request, (e for e in ends if e < state.request.num_tokens))

    def _hand_over_tokens(self, state: RequestState, prefix: Prefix) -> int:
        """The end of the tail from which a decode engine will go on, or 0 if it needs none."""
        request, controls = state.request, state.controls
        tokens = request.num_prompt_tokens - max(1, self._lookahead)
        tokens -= tokens % self.layout.tail_unit
        most = self.layout.longest_early_tail(request, controls.max_offload_tokens)
        is_tail = 0 < tokens <= most and tokens % self.layout.chunk_tokens
        return int(tokens) if controls.do_remote_decode and is_tail else 0

    def _is_saved(self, state: RequestState, hit: Hit) -> bool:
        wanted = state.controls.wants_saves
        return bool(self._role.is_kv_producer and wanted and Access.SAVE in hit.access)

    # To LOADING or RUNNING: vLLM has allocated blocks, for the first time or again after a load

    def update_state_after_alloc(self, request: Request, load_tokens: int) -> None:
        state = self.requests.of(request)
        self.requests.move(state, Phase.LOADING if load_tokens else Phase.RUNNING)
        self._waiting_needs_room = False
        self._admission.uncharged_tokens += load_tokens
        self._guard_tails(state)
        if (hit := state.hit) is None:
            return
        state.hit, state.retrying, prefix = None, False, state.prefix
        self.identity.check_weights()
        if self._stale.builds_on_them(state, hit.local_tokens + self._unreported_tokens):
            hit.access &= ~Access.SAVE
        if prefix is not None and hit.access:
            if self._is_saved(state, hit):
                state.saves = self._plan_saves(state, prefix, hit, load_tokens)
            self._mark(state, prefix, hit, lease=load_tokens > 0)
            self.events.notice(prefix, state.controls.max_offload_tokens)
        if prefix is not None and load_tokens:
            hit.tokens = load_tokens
            self._jobs.add_load(state, prefix, hit)
        else:
            self.reports.settle(state, hit, loaded=False)
            self._end_read(state)

    def get_external_cache_hit_sources(
        self, request: Request, tokens: int
    ) -> dict[CacheHitSource, int]:
        """Split a hit's tokens by the tier that supplied them."""
        sources, read = {}, self.requests.of(request).read
        for tier, chunks in read.sources.items() if read else ():
            sources[_SOURCES[tier]] = share = min(tokens, chunks * self.layout.chunk_tokens)
            tokens -= share
        sources[CacheHitSource.HOST] = tokens
        return {source: count for source, count in sources.items() if count}

    def _guard_tails(self, state: RequestState) -> None:
        """What a request leaves in a block must not reach the pool in a later request's tail.

        That matters if it was not to be saved, or if a purge or the maximum age is to erase it.
        """
        request, controls = state.request, state.controls
        if self._first_tenant is None:
            self._first_tenant = state.tenant
        is_limited = controls.max_offload_tokens < request.num_prompt_tokens + request.max_tokens
        is_erased_apart = state.tenant != self._first_tenant or self._jobs.ages.max_age
        if is_limited or not controls.wants_saves or is_erased_apart:
            self.layout.keep_old_kv_out_of_tails()

    def _plan_saves(self, state: RequestState, prefix: Prefix, hit: Hit, loaded: int) -> SavePlan:
        awaited = self._options.synchronous or state.controls.do_remote_decode
        return SavePlan(
            prefix,
            self._blocks,
            self._counters,
            most_tokens=state.controls.max_offload_tokens,
            start_tokens=hit.local_tokens + loaded,
            unreported_tokens=self._unreported_tokens,
            stops=hit.stops,
            hand_over_tokens=self._hand_over_tokens(state, prefix),
            may_defer=self._role.is_kv_consumer and not awaited,
            must_keep=state.controls.wants_retention,
            purges=state.purges,
        )

    def _mark(self, state: RequestState, prefix: Prefix, hit: Hit, *, lease: bool) -> None:
        """Mark the prefix as used, even if the engine's own cache served it."""
        allowed = state.controls.max_offload_tokens // self.layout.chunk_tokens
        end = min(self.layout.shareable_chunks(state.request), allowed)
        if prefix.has_room(end - prefix.chain):
            end = min(end, prefix.hit + KEYS_AHEAD)
        usage = state.saves.usage if state.saves else Usage.PLAIN
        # A checkpoint in an earlier chunk than the tail has been outgrown, and is left to age.
        windows = 0 if hit.tail and prefix.hit < prefix.chain else prefix.hit
        needed = hit.tail.tokens // self.layout.chunk_tokens if hit.tail else prefix.hit
        prefix.mark(max(end, needed), windows, lease=lease, usage=usage)
        if hit.tail:
            prefix.mark_tail(hit.tail, lease=lease)

    def _end_read(self, state: RequestState) -> None:
        if state.read is not None:
            self._read_ahead.close(state.read)
            state.read = None

    # A step: the plan goes to the workers, and their reports come back

    def build_connector_meta(self, output: SchedulerOutput) -> ConnectorMetadata:
        plan, self._plan = self._plan, ConnectorMetadata()
        self.identity.begin_step()
        self._stale.end_step(output)
        self._admission.end_step(output.total_num_scheduled_tokens)
        self.reports.begin_step(output)
        if self._waiting_needs_room:
            self._waiting_needs_room = False
            self._jobs.make_room(older_than=SAVE_GRACE_SECONDS)
        self._plan_step_saves(output)
        self._jobs.send(plan, self.identity.may_save)
        plan.identity = self.identity.query(computes=output.total_num_scheduled_tokens > 0)
        self.requests.forget_ended()
        return plan

    def _plan_step_saves(self, output: SchedulerOutput) -> None:
        at_risk, quiet_until = self._admission.near_preemption(), self.requests.quiet_until
        running = output.scheduled_cached_reqs
        computed = dict(zip(running.req_ids, running.num_computed_tokens, strict=True))
        for request_id, tokens in output.num_scheduled_tokens.items():
            is_quiet = computed.get(request_id, 0) + tokens < quiet_until.get(request_id, 0)
            if is_quiet and request_id not in at_risk:
                continue
            if (state := self.requests.get(request_id)) is None or (saves := state.saves) is None:
                continue
            if not saves.has_own_kv() and not self._trusts_siblings(state.request):
                state.saves = None
            elif self.layout.checkpointed:
                self._save_hybrid(state, saves, output, at_risk=request_id in at_risk)
            else:
                if jobs := saves.step(tokens, (), at_risk=request_id in at_risk):
                    self._jobs.add_saves(state, saves, jobs, self.identity.step)
                quiet_until[request_id] = saves.quiet_until

    def _trusts_siblings(self, request: Request) -> bool:
        """Whether KV that another connector has supplied is known to fit the request's keys."""
        is_plain = request.lora_request is None and not self.identity.has_ever_changed
        return self._siblings_keep_own_kv and is_plain

    def _save_hybrid(
        self, state: RequestState, saves: SavePlan, output: SchedulerOutput, *, at_risk: bool
    ) -> None:
        request, blocks = state.request, self._blocks
        saves.has_drafted |= request.request_id in output.scheduled_spec_decode_tokens
        tokens = output.num_scheduled_tokens[request.request_id]
        states = blocks.offered_states(output, request)
        if saves.needs_copy_of_states():
            with blocks.copied_states(output, request, self.layout.checkpointed) as copies:
                jobs = saves.step(tokens, [*states, *copies], at_risk=at_risk)
                self._jobs.add_saves(state, saves, jobs, self.identity.step)
        elif jobs := saves.step(tokens, states, at_risk=at_risk):
            self._jobs.add_saves(state, saves, jobs, self.identity.step)

    def update_connector_output(self, output: KVConnectorOutput) -> None:
        if (report := output.kv_connector_worker_meta) is not None:
            if self.identity.update(report.ranks):
                phases = (Phase.LOADING, Phase.RUNNING)
                self._stale.weights_changed(it for it in self.requests if it.phase in phases)
            for transfer in self._jobs.take_ended(report):
                if isinstance(transfer, Load):
                    self._load_ended(transfer)
                else:
                    self._save_ended(transfer)
        for request_id in output.finished_recving or ():
            # Rule 1: vLLM is about to compute on this load, for which the workers must vouch.
            if (state := self.requests.get(request_id)) and self._jobs.abandon_load(state):
                self._restart(state, limit=0)
        self.requests.forget_ended()

    def has_pending_block_frees(self) -> bool:
        """A running request needs blocks, so it is the moment to cancel saves."""
        self._admission.running_needs_room = self._jobs.make_room()
        return self._admission.running_needs_room

    def has_pending_push_work(self) -> bool:
        """Whether the engine must go on stepping, for jobs to be sent and to be reported."""
        return bool(self._jobs or self._plan.clear)

    def _load_ended(self, load: Load) -> None:
        state = load.state
        load.prefix.end_lease(time.monotonic() - load.began, load.hit.tail)
        if load.abandoned or load.stopped_at is not None:
            self._end_read(state)
            if not load.abandoned and state.phase is Phase.LOADING:
                is_void = load.job.scope.generation != self.identity.generation
                self._restart(state, limit=state.limit if is_void else load.stopped_at or 0)
        else:
            self._counters.add("hit_tokens", load.hit.tokens)
            self.reports.settle(state, load.hit, loaded=True)
            self._end_read(state)
            if state.phase is Phase.LOADING:
                self._blocks.cache_loaded(state.request)

    def _restart(self, state: RequestState, *, limit: int) -> None:
        """Send a request whose load came to nothing back to its lookup, which stops at `limit`.

        vLLM is not told that the load failed, since its policy for that may be to fail the request.
        """
        self._blocks.restart(state.request)
        if state.phase is not Phase.ENDING:
            self.requests.move(state, Phase.WAITING)
        state.limit, state.retrying = min(state.limit, limit), True

    def _save_ended(self, save: Save) -> None:
        state, saves = save.state, save.plan
        self.events.notice(saves.prefix, state.controls.max_offload_tokens)
        if save.stopped_at is not None:
            saves.fell_short(save.job, save.stopped_at)
        # The mark at the request's end came too early for the chunks of this save.
        hand_over = state.controls.do_remote_decode
        too_early = save.job.usage is Usage.IN_USE or hand_over
        if too_early and state.phase is Phase.ENDING and not saves.in_flight:
            saves.mark_ended(state.finish_reason, hand_over=hand_over)

    # To ENDING

    def request_finished(self, request: Request) -> dict[str, Any] | None:
        """Returns what a decode engine needs to know, if one will take over the request."""
        if (state := self.requests.get(request.request_id)) is None:
            return None
        self.requests.move(state, Phase.ENDING)
        self._jobs.cancel_load(state)
        self._end_read(state)
        reason = state.controls.finish_reason or finish_reason(request, self._tool_call_ends)
        state.finish_reason, hand_over = reason, state.controls.do_remote_decode
        if self._trace and state.prefix:
            most_tokens = state.controls.max_offload_tokens
            self._trace.record_request(state.prefix, state.began, reason, most_tokens)
        if (saves := state.saves) is not None:
            jobs, is_long = saves.finish(reason, saves.mark_ended(reason, hand_over=hand_over))
            self._jobs.add_saves(state, saves, jobs, self.identity.step)
            state.keeps_place_until = time.monotonic() + SAVE_GRACE_SECONDS if is_long else 0.0
        self.reports.request_ended(state)
        self.requests.forget_ended()
        if not hand_over or saves is None or saves.pool_epoch is None:
            return None
        pool, namespace = str(saves.pool_epoch.pool_id), saves.prefix.scope.namespace
        return {
            HAND_OVER_KEY: HandOver(
                pool, namespace, saves.reach, saves.tail.tokens if saves.tail else 0
            )._asdict()
        }

    # The engine's life

    def reset_cache(self) -> bool:
        """vLLM may be about to change its weights, so no KV from before this may be stored."""
        for state in self.requests:
            if state.saves:
                state.saves.pool_epoch = None
            self._end_read(state)
        self._jobs.drop_unsent_saves()
        if self._ranks.remote and self._options.clear_on_reset:
            self._plan.clear = self.connection.namespace
        return self.identity.reset()

    def wake_up(self) -> None:
        """vLLM repeats the handshake after it has discarded the KV cache."""
        self._jobs.drop_unsent_saves()

    def is_idle(self) -> bool:
        """Whether nothing is left of any request: no state, no job, no held block and no read."""
        busy = self.requests or self._jobs or self._blocks.holds_any
        return not busy and self._read_ahead.is_idle()

    def shutdown(self) -> None:
        for state in self.requests:
            self._end_read(state)
        if self._trace:
            self._trace.close()
        self.events.close()
        self.connection.close()

    def _before_reset(self) -> None:
        """Take the blocks from the requests that wait for a load, which vLLM cannot preempt."""
        self.identity.doubt_weights(thoroughly=True)  # Trainers reset it after an update.
        if self.requests.running():
            return  # vLLM has not preempted the running ones, so its reset will fail in any case.
        for state in list(self.requests):
            if self._jobs.abandon_load(state) or state.phase is Phase.LOADING:
                self._restart(state, limit=state.limit)
