"""Keeps loads from crowding out the running requests.

vLLM limits prefills by a number of requests and by a budget of tokens for each step. It applies
neither limit to a request that waits for a load, so a burst of hits would fill the KV cache with
requests that cannot run yet, and that cannot be preempted. Here a load counts against both limits
as its prefill would have. A hit is thus admitted no later than a miss, and takes no more room.
A request whose KV is saved at its end likewise keeps its place while that save holds its blocks.
"""

from __future__ import annotations

import sys
import time

from vllm.config import VllmConfig
from vllm.v1.request import Request

from shmcache.integrations.vllm._groups import Layout
from shmcache.integrations.vllm._internals.blocks import EngineBlocks
from shmcache.integrations.vllm._scheduler.request import Hit, Phase, Requests

#: An engine is nearly full if its running requests would fill it within so many tokens each.
_NEARLY_FULL_TOKENS = 64


class Admission:
    """The engine's limits, and how much of them the loads have taken."""

    def __init__(
        self, config: VllmConfig, layout: Layout, blocks: EngineBlocks, requests: Requests
    ) -> None:
        limits = config.scheduler_config
        self._layout, self._blocks, self._requests = layout, blocks, requests
        self._slots = getattr(limits, "max_num_active_seqs", None) or limits.max_num_seqs
        self._step_tokens = limits.max_num_scheduled_tokens or limits.max_num_batched_tokens
        self._by_priority = limits.policy == "priority"
        # With this setting, the user asks for loads to run ahead, within a limit.
        self._loads_run_ahead = bool(getattr(limits, "max_num_inflight_kv_loads", None))
        #: Tokens of loads that have not been counted against the budget of any step yet.
        self.uncharged_tokens = 0
        #: Whether a running request is waiting, in this step, for held blocks to be freed.
        self.running_needs_room = False

    def check(self, request: Request, hit: Hit) -> bool:
        """Hold the request back, and return False, unless the limits allow it in now."""
        if self.running_needs_room or (not self._loads_run_ahead and self._full(hit.tokens)):
            self._blocks.reserve(request, sys.maxsize)
            return False
        loading = self._requests.in_phase(Phase.LOADING)
        if hit.tokens and ((running := len(self._requests.running())) or loading):
            # The rest of the prompt must fit too, or the loaded blocks would lie idle. And each
            # running request may need its next blocks before the load ends.
            groups, rest = self._layout.groups.values(), request.num_tokens - hit.end_tokens
            own = sum(-(-rest // group.block_tokens) for group in groups if group.keeps_blocks)
            self._blocks.reserve(request, own + running * len(groups))
        return True

    def end_step(self, scheduled_tokens: int) -> None:
        """Count the loads against what the step has left of its budget of tokens."""
        self._blocks.end_reservation()
        self.running_needs_room = False
        uncharged = self.uncharged_tokens - (self._step_tokens - scheduled_tokens)
        self.uncharged_tokens = max(0, uncharged) if self._admitted() else 0

    def near_preemption(self) -> set[str]:
        """The requests that vLLM will preempt if the running ones go on for a little while."""
        block_tokens, free = self._layout.block_tokens, self._blocks.free_blocks
        growth = -(-_NEARLY_FULL_TOKENS // block_tokens) * len(self._layout.groups)
        if free >= self._admitted() * growth:
            return set()
        running, victims = self._requests.running(), set()
        if self._by_priority:
            running.sort(key=lambda request: (request.priority, request.arrival_time))
        while running and free < len(running) * growth:
            victims.add((victim := running.pop()).request_id)
            free += victim.num_computed_tokens // block_tokens
        return victims

    def _admitted(self) -> int:
        return sum(len(self._requests.in_phase(phase)) for phase in (Phase.LOADING, Phase.RUNNING))

    def _full(self, load_tokens: int) -> bool:
        if load_tokens and self.uncharged_tokens >= self._step_tokens:
            return True
        requests, now = self._requests, time.monotonic()
        ending = requests.in_phase(Phase.ENDING)
        uncounted = len(requests.in_phase(Phase.LOADING))
        uncounted += sum(1 for state in ending if state.jobs and now < state.keeps_place_until)
        return uncounted > 0 and len(requests.running()) + uncounted >= self._slots
