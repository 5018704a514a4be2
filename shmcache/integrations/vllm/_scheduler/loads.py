"""Starts a request's load, and settles the request once the load has ended."""

from __future__ import annotations

from vllm.v1.request import Request

from shmcache.integrations.vllm._groups.layout import Layout
from shmcache.integrations.vllm._messages import Job
from shmcache.integrations.vllm._metrics import Counters
from shmcache.integrations.vllm._scheduler.accounting import Accounting
from shmcache.integrations.vllm._scheduler.engine_blocks import EngineBlocks
from shmcache.integrations.vllm._scheduler.shared_loads import SharedLoads
from shmcache.integrations.vllm._scheduler.state import Offer, RequestState
from shmcache.integrations.vllm._scheduler.transfers import Load, Transfers


class Loads:
    def __init__(
        self,
        layout: Layout,
        blocks: EngineBlocks,
        transfers: Transfers,
        accounting: Accounting,
        counters: Counters,
    ) -> None:
        self._layout, self._blocks, self._transfers = layout, blocks, transfers
        self._accounting, self._counters = accounting, counters
        self.shared = SharedLoads(layout, prefix_caching=blocks.prefix_caching)

    def start(self, state: RequestState, offer: Offer) -> None:
        load = Load(self._job(state.request, offer), state, offer)
        self._transfers.add_load(load)
        self.shared.add(load)

    def ended(self, load: Load) -> None:
        state, offer = load.state, load.offer
        self.shared.remove(load)
        self._accounting.end_lease(load)
        if load.abandoned:
            return
        if load.stopped_at is not None:
            state.limit, state.retrying = min(state.limit, load.stopped_at), True
            return
        self._counters.add("hit_tokens", offer.tokens)
        self._accounting.count(state, offer, offer.tokens)
        if not state.request.is_finished():
            self._blocks.cache_loaded(state.request)

    def cancel(self, request: Request) -> None:
        for load in self._transfers.loads.values():
            if load.state.request is request:
                self._transfers.cancel(load)
                self.shared.remove(load)

    def abandon_all(self) -> None:
        """Take the blocks from the requests, and hold them until the workers have stopped."""
        for load in self._transfers.loads.values():
            if not load.abandoned:
                load.abandoned = True
                self._transfers.hold(load)
                self.shared.remove(load)
                self._blocks.restart(load.state.request)

    def _job(self, request: Request, offer: Offer) -> Job:
        source, layout = offer.source, self._layout
        assert source is not None
        tokens = offer.local_tokens + offer.tokens
        end, rows = -(-tokens // layout.chunk_tokens), {}
        for index, group in layout.groups.items():
            group.prepare_load(request.request_id, request.num_tokens)
            some = group.rows_to_load(self._blocks.ids(request, index), offer.local_tokens, end)
            if some.chunks:
                rows[index] = some
        # vLLM may take less than was offered, and then need a window or state that was not stored.
        whole = tokens == layout.hit_tokens(request, min(end, layout.loadable_chunks(request)))
        partial = any(
            g.checkpointed or g.stored_blocks < g.chunk_blocks for g in layout.groups.values()
        )
        pool_epoch = source.pool_epoch() if whole or not partial else None
        return Job(request.request_id, source.scope, pool_epoch, source.digests.get(0, end), rows)
