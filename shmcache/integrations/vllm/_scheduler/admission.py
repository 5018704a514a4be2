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
from vllm.v1.request import Request, RequestStatus

from shmcache.integrations.vllm._groups.layout import Layout
from shmcache.integrations.vllm._scheduler.engine_blocks import EngineBlocks
from shmcache.integrations.vllm._scheduler.state import Offer, Saving

#: A waiting request gives a save this long to end, before it takes the save's place or blocks.
SAVE_GRACE_SECONDS = 0.25
#: An engine is nearly full if its running requests would fill it within so many tokens each.
_NEARLY_FULL_TOKENS = 64


class Admission:
    def __init__(self, config: VllmConfig, layout: Layout, blocks: EngineBlocks) -> None:
        limits = config.scheduler_config
        self._layout, self._blocks = layout, blocks
        self._slots = getattr(limits, "max_num_active_seqs", None) or limits.max_num_seqs
        self._step_tokens = limits.max_num_scheduled_tokens or limits.max_num_batched_tokens
        self._by_priority = limits.policy == "priority"
        # With this setting of vLLM 0.35, the user asks for loads to run ahead, within a limit.
        self._loads_run_ahead = bool(getattr(limits, "max_num_inflight_kv_loads", None))
        #: Requests that have been admitted, oldest first. Some may have been preempted since.
        self._admitted: dict[str, Request] = {}
        #: Requests that have been admitted for a load of ours, and have not begun to compute.
        self.loading: dict[str, Request] = {}
        #: The saves of requests that have ended, each with the time at which it loses its place.
        self._ending: list[tuple[Saving, float]] = []
        #: Tokens of loads that have not been counted against the budget of any step yet.
        self._uncharged_tokens = 0
        #: Whether a running request is waiting, in this step, for held blocks to be freed.
        self.running_needs_room = False

    def running(self) -> list[Request]:
        return [r for r in self._admitted.values() if r.status == RequestStatus.RUNNING]

    def check(self, request: Request, offer: Offer) -> bool:
        """Hold the request back, and return False, unless the limits allow it in now."""
        if self.running_needs_room or (not self._loads_run_ahead and self._full(offer.tokens)):
            self._blocks.reserve(request, sys.maxsize)
            return False
        if offer.tokens and ((running := len(self.running())) or self.loading):
            # The rest of the prompt must fit too, or the loaded blocks would lie idle. And each
            # running request may need its next blocks before the load ends.
            groups = self._layout.groups.values()
            rest = request.num_tokens - offer.local_tokens - offer.tokens
            own = sum(-(-rest // group.block_tokens) for group in groups if group.keeps_blocks)
            self._blocks.reserve(request, own + running * len(groups))
        return True

    def admit(self, request: Request, load_tokens: int) -> None:
        self.forget(request)
        self._admitted[request.request_id] = request
        if load_tokens:
            self.loading[request.request_id] = request
            self._uncharged_tokens += load_tokens

    def forget(self, request: Request) -> None:
        self._admitted.pop(request.request_id, None)
        self.loading.pop(request.request_id, None)

    def keep_place(self, saving: Saving) -> None:
        self._ending.append((saving, time.monotonic() + SAVE_GRACE_SECONDS))

    def end_step(self, scheduled_tokens: int) -> None:
        """Count the loads against what the step has left of its budget of tokens."""
        self._blocks.end_reservation()
        self.running_needs_room = False
        self._ending = self._still_ending()
        uncharged = self._uncharged_tokens - (self._step_tokens - scheduled_tokens)
        self._uncharged_tokens = max(0, uncharged) if self._admitted else 0

    def near_preemption(self) -> set[str]:
        """The requests that vLLM will preempt if the running ones go on for a little while."""
        block_tokens = self._layout.block_tokens
        growth = -(-_NEARLY_FULL_TOKENS // block_tokens) * len(self._layout.groups)
        if self._blocks.free_blocks >= len(self._admitted) * growth:
            return set()
        running, victims = self.running(), set()
        if self._by_priority:
            running.sort(key=lambda request: (request.priority, request.arrival_time))
        free = self._blocks.free_blocks
        while running and free < len(running) * growth:
            victims.add((victim := running.pop()).request_id)
            free += victim.num_computed_tokens // block_tokens
        return victims

    def _full(self, load_tokens: int) -> bool:
        if load_tokens and self._uncharged_tokens >= self._step_tokens:
            return True
        uncounted = len(self.loading) + len(self._still_ending())
        return uncounted > 0 and len(self.running()) + uncounted >= self._slots

    def _still_ending(self) -> list[tuple[Saving, float]]:
        return [(one, end) for one, end in self._ending if one.in_flight and time.monotonic() < end]
