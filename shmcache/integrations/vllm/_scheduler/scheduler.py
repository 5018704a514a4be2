"""The scheduler's side: follows each request and each step, and decides what to load and save.

Three rules keep it safe.

1. vLLM waits for every load, also in synchronous mode. The request computes nothing until all
   ranks have reported, so nothing is ever computed, or saved, on top of a failed load.
2. A save holds its blocks until every worker has reported its end, so nothing overwrites them.
3. A request's KV is stored only in the pool and epoch that it was admitted in.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from vllm.config import VllmConfig
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.metrics.cache_hit_source import CacheHitSource
from vllm.v1.request import Request

from shmcache._engine.prefixes import Usage
from shmcache._engine.search import PrefixSearch
from shmcache.integrations.vllm._groups.description import GroupDescription
from shmcache.integrations.vllm._groups.layout import Layout
from shmcache.integrations.vllm._identity import SchedulerIdentity, Scopes
from shmcache.integrations.vllm._messages import (
    ConnectorMetadata,
    HandshakeMetadata,
    WorkerMetadata,
)
from shmcache.integrations.vllm._metrics import Counters
from shmcache.integrations.vllm._options import Options
from shmcache.integrations.vllm._scheduler.accounting import Accounting
from shmcache.integrations.vllm._scheduler.admission import SAVE_GRACE_SECONDS, Admission
from shmcache.integrations.vllm._scheduler.controls import HAND_OVER_KEY, HandOver, RequestControls
from shmcache.integrations.vllm._scheduler.endings import Endings
from shmcache.integrations.vllm._scheduler.engine_blocks import EngineBlocks
from shmcache.integrations.vllm._scheduler.events import KVEvents
from shmcache.integrations.vllm._scheduler.loads import Loads
from shmcache.integrations.vllm._scheduler.lookups import Lookups
from shmcache.integrations.vllm._scheduler.prefill_speed import PrefillSpeed
from shmcache.integrations.vllm._scheduler.ranks import Ranks
from shmcache.integrations.vllm._scheduler.saves import Saves
from shmcache.integrations.vllm._scheduler.state import Offer, RequestState
from shmcache.integrations.vllm._scheduler.transfers import Load, Save, Transfers


class SchedulerSide:
    def __init__(
        self,
        config: VllmConfig,
        options: Options,
        groups: Sequence[GroupDescription],
        chunk_tokens: int,
        manager: Any,
        handshakes: Sequence[HandshakeMetadata],
        counters: Counters,
    ) -> None:
        self._clears_on_reset = options.clear_on_reset
        self._ranks = ranks = Ranks(config, options, handshakes)
        # This refuses a bad `trace_dir`, and so comes before the connection to the pool.
        self._endings = Endings(config, options, chunk_tokens)
        self.identity = SchedulerIdentity(
            config,
            options,
            [handshake.identity for handshake in handshakes],
            chunk_tokens=chunk_tokens,
            any_tensor_parallel=ranks.all_replicas,
        )
        self._blocks = blocks = EngineBlocks(manager, self._before_local_reset)
        self.layout = layout = Layout(
            groups, blocks.group_managers, chunk_tokens, whole_chunks=ranks.whole_chunks
        )
        self.search = search = PrefixSearch(layout.groups, ranks.local_block_bytes)
        self._transfers = transfers = Transfers(blocks, len(handshakes), counters)
        self._lookups = Lookups(config, options, self.identity, layout, search)
        self._saves = Saves(config, options, layout, search, blocks, transfers, counters)
        self._admission = Admission(config, layout, blocks)
        self._accounting = Accounting(self.identity, layout, search)
        self._loads = Loads(layout, blocks, transfers, self._accounting, counters)
        self._speed = PrefillSpeed(chunk_tokens, config.max_concurrent_batches)
        loads = config.kv_transfer_config.is_kv_consumer
        self.events = KVEvents(manager, self.identity, layout, search, loads=loads)
        self._states: dict[str, RequestState] = {}
        self._plan = ConnectorMetadata(roles=ranks.roles(self.identity.pool))
        self._waiting_needs_room = False

    # A request's life

    def may_load(self, request: Request) -> bool:
        """Whether the pool now has more of the request than vLLM's own cache."""
        state, local_tokens = self._state(request), self._blocks.local_hit(request)
        scopes = self._scopes(request, local_tokens)
        return scopes is not None and self._lookups.offer(state, scopes, local_tokens).tokens > 0

    def lookup(self, request: Request, local_tokens: int, *, for_sibling: bool) -> int | None:
        """The tokens that a load can add to the local hit, or None if the request should wait."""
        state = self._state(request)
        if state.retrying and state.offer and state.offer.tokens:
            # vLLM found no room to retry a load, and may never: it counts the request's own earlier
            # reservation against it, and holds back all behind it. Recomputing needs no such room.
            state.limit = 0
        state.offer = state.saving = None
        self._admission.forget(request)  # If it had blocks, a preemption or a failure took them.
        if for_sibling:  # Another connector will load it, and must not be held up.
            state.offer = Offer(local_tokens)
            return 0
        scopes = self._scopes(request, local_tokens)
        if scopes is None or self._lookups.is_reading(state):
            return None
        offer = self._lookups.offer(state, scopes, local_tokens)
        if self._loads.shared.should_wait(state, offer):
            return None
        if self._lookups.wait_for_more(state, scopes, offer):
            return None
        is_trivial = 0 < offer.tokens < self.layout.block_tokens
        if is_trivial and (state.leaders or self._admission.running()):
            # In a busy engine, even the shortest load would make the request sit out a step.
            offer.tokens, offer.trivial_tokens = 0, offer.tokens
        self._saves.after_lookup(state, offer)
        self._waiting_needs_room = self._admission.check(request, offer)
        state.offer = offer
        return offer.tokens

    def admit(self, request: Request, load_tokens: int) -> None:
        """vLLM has allocated blocks, for the first time or again after a load."""
        self._waiting_needs_room = False
        self._admission.admit(request, load_tokens)
        state = self._states.get(request.request_id)
        if state is None or (offer := state.offer) is None:
            return
        state.offer, state.retrying = None, False
        state.saving = self._saves.begin(state, offer, load_tokens)
        self._accounting.admitted(state, offer, load_tokens)
        self.events.notice(request, offer.target)
        if load_tokens:
            offer.tokens = load_tokens
            self._loads.start(state, offer)
        else:
            self._accounting.count(state, offer, 0)
            self._lookups.end_read(state)

    def hit_sources(self, request: Request, tokens: int) -> dict[CacheHitSource, int]:
        return self._accounting.hit_sources(self._states.get(request.request_id), tokens)

    def finish(self, request: Request) -> dict[str, Any] | None:
        """Returns what a decode engine needs to know, if one will take over the request."""
        self._loads.cancel(request)
        self._admission.forget(request)
        self.identity.forget(request.request_id)
        if (state := self._states.pop(request.request_id, None)) is None:
            return None
        self._lookups.end_read(state)
        self._endings.end(state)
        if (saving := state.saving) is None:
            return None
        if self._saves.finish(state, saving, present=self._accounting.ended(state, saving)):
            self._admission.keep_place(saving)
        if not state.controls.do_remote_decode or saving.pool_epoch is None:
            return None
        pool, namespace = str(saving.pool_epoch.pool_id), saving.target.scope.namespace
        return {HAND_OVER_KEY: HandOver(pool, namespace, saving.planned)._asdict()}

    # A step

    def plan(self, output: SchedulerOutput) -> ConnectorMetadata:
        plan, self._plan = self._plan, ConnectorMetadata()
        plan.identity = self.identity.query()
        self.events.watch_for_reset()
        self._admission.end_step(output.total_num_scheduled_tokens)
        if (speed := self._speed.step(output.total_num_scheduled_tokens)) is not None:
            self._lookups.read_ahead.tokens_per_second = speed
        if self._waiting_needs_room:
            self._waiting_needs_room = False
            self._transfers.make_room(older_than=SAVE_GRACE_SECONDS)
        block_state = output.kv_connector_block_state
        offered_states = block_state.boundary_state_offloads if block_state else {}
        at_risk, step = self._admission.near_preemption(), self.identity.step
        for request_id, tokens in output.num_scheduled_tokens.items():
            if (state := self._states.get(request_id)) and state.saving:
                state.saving.step = step
                states = offered_states.get(request_id, ())
                self._saves.step(state, tokens, states, at_risk=request_id in at_risk)
        self._transfers.send(plan, lambda save: self.identity.may_save(save.job.scope, save.step))
        return plan

    def update(self, report: WorkerMetadata | None) -> None:
        self.identity.update(report and report.identity)
        self.events.watch_for_reset()
        for transfer in self._transfers.take_ended(report) if report else ():
            if isinstance(transfer, Load):
                self._loads.ended(transfer)
                self._lookups.end_read(transfer.state)
            else:
                self._save_ended(transfer)

    def make_room(self) -> bool:
        """A running request needs blocks. True if saves will soon free some."""
        self._admission.running_needs_room = self._transfers.make_room()
        return self._admission.running_needs_room

    @property
    def has_work(self) -> bool:
        """Whether the engine must go on stepping, for jobs to be sent and to be reported."""
        return bool(self._transfers or self._plan.clear)

    # The engine's life

    def reset(self) -> bool:
        """vLLM may be about to change its weights, so no KV from before this may be stored."""
        for state in self._states.values():
            if state.saving:
                state.saving.pool_epoch = None
            self._lookups.end_read(state)
        self._transfers.drop_unsent_saves()
        if self._ranks.remote and self._clears_on_reset:
            self._plan.clear = self.identity.namespaces
        return self.identity.reset()

    def wake(self) -> None:
        """vLLM repeats the handshake after it has discarded the KV cache."""
        self._transfers.drop_unsent_saves()

    def close(self) -> None:
        for state in self._states.values():
            self._lookups.end_read(state)
        self._endings.close()
        self.identity.close()

    def _state(self, request: Request) -> RequestState:
        if (state := self._states.get(request.request_id)) is None:
            state = self._states[request.request_id] = RequestState(
                request, RequestControls.of(request)
            )
        return state

    def _scopes(self, request: Request, local_tokens: int) -> Scopes | None:
        return self.identity.scopes(request, local_tokens) if self._ranks.can_copy else Scopes()

    def _save_ended(self, save: Save) -> None:
        state = save.state
        self.events.notice(state.request, save.saving.target)
        if save.stopped_at is not None:
            self._saves.fell_short(save, save.stopped_at)
        # The mark at the request's end came too early for the chunks of this save.
        too_early = save.job.usage is Usage.IN_USE or state.controls.do_remote_decode
        if too_early and state.request.is_finished() and not save.saving.in_flight:
            self._accounting.ended(state, save.saving)

    def _before_local_reset(self) -> None:
        """Take the blocks from the requests that wait for a load, which vLLM cannot preempt."""
        if self._admission.running():
            return  # vLLM has not preempted the running ones, so the reset will fail in any case.
        self._loads.abandon_all()
        for request in list(self._admission.loading.values()):
            self._blocks.restart(request)
            self._admission.forget(request)
            self._states[request.request_id].retrying = True
