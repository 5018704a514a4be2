"""Keeps KV of earlier weights out of vLLM's own prefix cache, from which it would reach the pool.

A trainer may change the weights and reset nothing. A later request would then hit the old KV in
vLLM's cache, compute on top of it, and save both under the new weights' keys. So at a change that
cache is emptied. The requests that were running go on adding to it, and are followed here. So is
a request whose images or other media were encoded with the earlier weights.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable
from typing import Any

from shmcache.integrations.vllm._internals.blocks import EngineBlocks
from shmcache.integrations.vllm._scheduler.request import Phase, RequestState


class StaleBlocks:
    def __init__(
        self, blocks: EngineBlocks, encoded_media: Callable[[], Collection[str] | None]
    ) -> None:
        self._blocks, self._encoded_media = blocks, encoded_media
        #: The media that vLLM's encoder cache had at the last change. None stands for any.
        self._media: set[str] | None = set()
        self._requests: set[RequestState] = set()
        #: The blocks that those requests had in the last step, which vLLM may have cached since.
        self._ids: set[int] = set()

    def weights_changed(self, admitted: Iterable[RequestState]) -> None:
        self._blocks.uncache(None)
        encoded = self._encoded_media()
        self._media = None if encoded is None else set(encoded)
        self._requests.update(admitted)
        self._ids |= self._current_ids()

    def builds_on_them(self, state: RequestState, local_tokens: int) -> bool:
        """Whether a request that is admitted anew has such KV or media. It is then followed too."""
        self._requests.discard(state)
        if self._media:
            self._media.intersection_update(self._encoded_media() or ())
        names = (item.identifier for item in state.request.mm_features or ())
        if any(self._media is None or name in self._media for name in names):
            self._requests.add(state)
        if self._ids or self._requests:
            hit = self._blocks.all_ids(state.request, local_tokens)
            if not hit.isdisjoint(self._ids | self._current_ids()):
                self._requests.add(state)
        return state in self._requests

    def end_step(self, output: Any) -> None:
        if self._ids or self._requests:
            phases = (Phase.LOADING, Phase.RUNNING)
            self._requests = {state for state in self._requests if state.phase in phases}
            current = self._current_ids()
            for state in self._requests:
                current.update(b for _, b, _ in self._blocks.offered_states(output, state.request))
            self._blocks.uncache(self._ids | current)
            self._ids = current

    def _current_ids(self) -> set[int]:
        return set().union(*(self._blocks.all_ids(state.request) for state in self._requests))
