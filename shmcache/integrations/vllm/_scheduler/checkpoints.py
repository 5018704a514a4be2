"""Decides where the recurrent state of a hybrid model is saved.

A state exists only where a step ended, and one is as large as thousands of tokens of attention KV.
So a request saves a checkpoint at three kinds of position:

1. At the last chunk boundary of its prompt, where the next turn of a chat resumes.
2. Where its prompt leaves one that the pool or vLLM has seen, as after a shared system prompt.
3. Wherever else vLLM offers a state, if that adds at most a quarter to the attention KV.

vLLM ends a step and offers the state at `Request.shared_prefix_boundary`, so that field is moved
from each wanted position to the next.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from vllm.v1.request import Request

from shmcache._engine.groups import NO_BLOCK
from shmcache._engine.search import PrefixSearch
from shmcache.integrations.vllm._groups.layout import Layout
from shmcache.integrations.vllm._scheduler.engine_blocks import EngineBlocks
from shmcache.integrations.vllm._scheduler.state import Match, Offer, RequestState, Saving

#: vLLM offers a state as its group, its block, and the number of tokens that it has taken in.
OfferedState = tuple[int, int, int]

_ATTENTION_PER_PERIODIC_STATE = 4


class Checkpoints:
    def __init__(self, layout: Layout, search: PrefixSearch, blocks: EngineBlocks) -> None:
        self._layout, self._blocks, self._chunk = layout, blocks, layout.chunk_tokens
        self._groups = {index for index, group in layout.groups.items() if group.checkpointed}
        self._has_chain = bool(search.chained)
        states = search.bytes_per_chunk(p for p in search.chunk_bytes if p.group in self._groups)
        attention = search.bytes_per_chunk(search.chunk_bytes) - states
        self._period = _ATTENTION_PER_PERIODIC_STATE * states / attention if attention else math.inf

    def last_in_prompt(self, state: RequestState, target: Match) -> int:
        tokens = min(int(state.request.num_prompt_tokens) - 1, state.controls.max_offload_tokens)
        return min(tokens // self._chunk, target.digests.known())

    def choose_stops(self, state: RequestState, offer: Offer) -> list[int]:
        """Call this after a lookup, since vLLM then sizes the first step. Positions are tokens."""
        assert offer.target is not None
        request, last = state.request, self.last_in_prompt(state, offer.target) * self._chunk
        stops = {request.shared_prefix_boundary, last}
        if self._has_chain:
            stops.add(min(offer.target.chain * self._chunk, last))
        block = self._layout.block_tokens
        # vLLM keeps this state unasked, and some kernels export it without ending the step.
        stops.discard((request.num_prompt_tokens - 1) // block * block)
        return self.steer(request, sorted(stops), offer.local_tokens + offer.tokens)

    def steer(self, request: Request, stops: list[int], computed_tokens: int) -> list[int]:
        """Point vLLM at the next stop, and return those that are still ahead."""
        if ahead := [stop for stop in stops if stop > computed_tokens]:
            request.shared_prefix_boundary = ahead[0]
        return ahead

    def accept(
        self, state: RequestState, saving: Saving, offered_states: Sequence[OfferedState], end: int
    ) -> list[int]:
        """The positions up to `end` at which to save the offered states."""
        request, last = state.request, self.last_in_prompt(state, saving.target)
        accepted = []
        for tokens in sorted(
            {tokens for _, _, tokens in offered_states if tokens % self._chunk == 0}
        ):
            position = tokens // self._chunk
            wanted = position == last or tokens in saving.stops
            due = wanted or position - saving.checkpoint >= self._period
            whole = self._groups == {
                group
                for group, block, position_tokens in offered_states
                if position_tokens == tokens and self._still_has(request, group, block, tokens)
            }
            if due and whole and saving.checkpoint < position <= end:
                accepted.append(position)
                saving.checkpoint = position
        return accepted

    def local_states(self, request: Request, tokens: int) -> list[OfferedState]:
        """The states of a hit in vLLM's own cache, which vLLM does not offer again."""
        return [(group, self._block_at(request, group, tokens), tokens) for group in self._groups]

    def _still_has(self, request: Request, group: int, block: int, tokens: int) -> bool:
        """An offer may be a step old, and vLLM may have given its block to another since."""
        return group in self._groups and 0 <= block == self._block_at(request, group, tokens)

    def _block_at(self, request: Request, group: int, tokens: int) -> int:
        index = tokens // self._layout.groups[group].block_tokens
        return next(iter(self._blocks.ids(request, group)(index - 1, index)), NO_BLOCK)
