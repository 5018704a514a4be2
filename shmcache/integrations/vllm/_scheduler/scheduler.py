"""The scheduler's side: decides what to load and what to save.

Three rules keep it safe.

1. Every load is one that vLLM waits for, also in synchronous mode. The request computes nothing
   until all ranks have reported, so nothing is ever computed, or saved, on top of a failed load.
2. It holds no block and no pin. A save reads blocks that the engine may free at any time; each
   plan names the blocks that are about to be reused, and workers end such saves first.
3. A request's KV is stored only in the pool and epoch that it was admitted in.
"""

from __future__ import annotations

import logging
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from vllm.config import VllmConfig
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.outputs import KVConnectorOutput
from vllm.v1.request import Request, RequestStatus

from shmcache import Cache
from shmcache.integrations._common.connection import FAULTS, ReconnectingCache
from shmcache.integrations.vllm._groups.groups import Group
from shmcache.integrations.vllm._identity import fingerprint
from shmcache.integrations.vllm._identity.weights import Adapters
from shmcache.integrations.vllm._keys import Digests
from shmcache.integrations.vllm._messages import (
    ConnectorMetadata,
    HandshakeMetadata,
    Job,
    PoolEpoch,
    WorkerMetadata,
)
from shmcache.integrations.vllm._metrics import Counters
from shmcache.integrations.vllm._options import Options
from shmcache.integrations.vllm._scheduler.search import AHEAD, Search, has_tiers

_LORA_SETTINGS = ("lora_dtype", "target_modules", "enable_tower_connector_lora")
_ENDED_WELL = (RequestStatus.FINISHED_STOPPED, RequestStatus.FINISHED_LENGTH_CAPPED)

logger = logging.getLogger(f"vllm.{__name__}")


@dataclass
class _Tracked:
    """One request. Positions are in chunks, unless they say tokens."""

    request: Request
    digests: Digests
    adapter: str
    chain: int = 0  # the last lookup's answer for the chained lanes
    hit: int = 0  # and for all lanes
    limit: int = sys.maxsize  # a load failed here, so nothing from here on is offered again
    local_tokens: int | None = None  # set from a lookup until the admission that follows it
    loading_tokens: int = 0
    prefetch: Iterator[None] | None = None
    pool_epoch: PoolEpoch | None = None
    saved: int = 0  # the next save begins here
    planned: int = 0  # and is due once the request is past here


class SchedulerSide:
    def __init__(
        self,
        config: VllmConfig,
        options: Options,
        groups: Sequence[Group],
        manager: Any,
        handshakes: Sequence[HandshakeMetadata],
        counters: Counters,
    ) -> None:
        self._config, self._options, self._groups = config, options, groups
        self._manager, self._counters = manager, counters
        self._chunk_tokens = options.chunk_tokens
        self._loads = config.kv_transfer_config.is_kv_consumer
        self._saves = config.kv_transfer_config.is_kv_producer
        lanes = sorted({lane for handshake in handshakes for lane in handshake.lanes})
        managers = manager.coordinator.single_type_managers
        self._search = Search(groups, lanes, managers, options.chunk_tokens)
        self._adapters = Adapters(fingerprint.started_ns(config))
        self._tracked: dict[str, _Tracked] = {}
        self._clear_owed = False
        self.workers_busy = False

        fields = fingerprint.engine_fields(config, options, handshakes)
        self.namespace = fingerprint.namespace_of(config, fields)
        self._link = ReconnectingCache(
            options.pool, self.namespace, "vllm scheduler", options.size, fields, logger
        )
        self._plan = ConnectorMetadata(self._link.pool, self.namespace)

    def lookup(self, request: Request, local_tokens: int) -> int | None:
        """Tokens that a load can add to the local hit, or None while a prefetch runs."""
        tracked = self._tracked.get(request.request_id) or self._track(request)
        if tracked is None:
            return 0
        if tracked.limit != sys.maxsize and tracked.hit and tracked.local_tokens is not None:
            # vLLM found no room to retry a failed load, and may never: it counts the request's own
            # reservation against it, and holds back all behind it. Recomputing needs no such room.
            tracked.limit = 0
        tracked.local_tokens, tracked.hit = local_tokens, 0
        if (cache := self._cache()) is None:
            return 0
        digests = tracked.digests
        wanted = self._loads and not _reads_no_cache(request)
        try:
            tracked.chain = self._search.chain(cache, digests, tracked.chain)
            timeout = self._options.prefetch_timeout if wanted and has_tiers(cache) else 0
            if timeout and self._hit_tokens(request, digests.known()) > local_tokens:
                if tracked.prefetch is None:
                    tracked.prefetch = self._search.prefetch(cache, digests, tracked.chain, timeout)
                if next(tracked.prefetch, True) is None:
                    return None
                tracked.chain = self._search.chain(cache, digests, tracked.chain)
            tracked.hit = self._search.usable(cache, digests, min(tracked.chain, tracked.limit))
        except FAULTS as fault:
            logger.debug("shmcache: a lookup missed: %s", fault)
        return max(0, self._hit_tokens(request, tracked.hit) - local_tokens) if wanted else 0

    def admit(self, request: Request, external_tokens: int) -> None:
        tracked = self._tracked.get(request.request_id)
        if tracked is None or tracked.local_tokens is None:  # or it is back from its load
            return
        local_tokens, tracked.local_tokens = tracked.local_tokens, None
        tracked.pool_epoch, tracked.prefetch = None, None
        tracked.saved = tracked.planned = tracked.hit
        if (cache := self._cache()) is not None:
            try:
                tracked.pool_epoch = PoolEpoch(cache._pool.id, cache.epoch)
                self._search.mark(cache, tracked.digests, tracked.hit, loading=external_tokens > 0)
            except FAULTS as fault:
                logger.debug("shmcache: a prefix was not marked: %s", fault)
        if external_tokens:
            tracked.loading_tokens = external_tokens
            self._plan.loads.append(self._load(tracked, local_tokens, external_tokens))
        if local_tokens and tracked.adapter and self._adapters.was_replaced(request.lora_request):
            tracked.pool_epoch = None

    def plan(self, output: SchedulerOutput) -> ConnectorMetadata:
        plan, self._plan = self._plan, ConnectorMetadata(self._link.pool, self.namespace)
        self.workers_busy = False  # until this step's report says otherwise
        plan.reused = self._reused_blocks(output)
        # So far the saves are those of requests that have ended, and whose blocks are free.
        taken = plan.reused.union(*(load.blocks() for load in plan.loads)) if plan.saves else set()
        for job in [job for job in plan.saves if not taken.isdisjoint(job.blocks())]:
            plan.saves.remove(job)
            self._counters.drop("reused", sum(len(rows.table) for rows in job.rows.values()))
        for request_id, tokens in output.num_scheduled_tokens.items():
            if tracked := self._tracked.get(request_id):
                computed = tracked.request.num_computed_tokens + tokens
                if computed >= (tracked.planned + 1) * self._chunk_tokens:
                    plan.saves += self._save(tracked, computed)
        return plan

    def update_from_output(self, output: KVConnectorOutput) -> None:
        report = output.kv_connector_worker_meta
        if isinstance(report, WorkerMetadata):
            self.workers_busy = report.busy
            if report.reloaded:
                self.close()
            for request_id, chunk in report.lost.items():
                if tracked := self._tracked.get(request_id):
                    tracked.limit, tracked.loading_tokens = min(tracked.limit, chunk), 0
            for request_id, chunk in report.unsaved.items():
                if tracked := self._tracked.get(request_id):
                    tracked.saved = min(tracked.saved, chunk)
        for request_id in output.finished_recving or ():
            if tracked := self._tracked.get(request_id):
                self._counters.add("hit_tokens", tracked.loading_tokens)

    def finish(self, request: Request) -> None:
        tracked = self._tracked.pop(request.request_id, None)
        if tracked and request.status in _ENDED_WELL:
            # With async scheduling or drafts, a step is planned before its tokens are known.
            computed = request.num_computed_tokens - request.num_in_flight_tokens
            self._plan.saves += self._save(tracked, computed)

    def reset(self) -> bool:
        """Empty the namespace. If that fails, nothing is read or stored until a retry works."""
        self._clear_owed = True
        for tracked in self._tracked.values():
            tracked.pool_epoch = None
        self._plan.saves.clear()
        cache = self._link.cache()
        return cache is None or cache.replaced() or self._cache() is not None

    def close(self) -> None:
        self._link.close()

    def _cache(self) -> Cache | None:
        cache = self._link.cache()
        if cache is not None and self._clear_owed:
            try:
                if cache.replaced():  # the debt is to its successor
                    return None
                cache.clear()
            except FAULTS as fault:
                logger.debug("shmcache: the namespace is not cleared yet: %s", fault)
                return None
            self._clear_owed = False
        return cache

    def _track(self, request: Request) -> _Tracked | None:
        """None for a request whose KV its keys could not vouch for."""
        media = self._config.model_config.multimodal_config
        local_cache = self._config.cache_config.enable_prefix_caching
        if request.resumable:  # a streaming session takes tokens back
            return None
        if request.mm_features and media and not (media.mm_processor_cache_gb or local_cache):
            return None  # vLLM then names an image by a counter, not by its content
        if (adapter := self._adapter(request)) is None:
            return None
        lookahead = self._config.num_prefill_lookahead_tokens
        digests = Digests(request, self._chunk_tokens, lookahead, adapter)
        return self._tracked.setdefault(request.request_id, _Tracked(request, digests, adapter))

    def _adapter(self, request: Request) -> str | None:
        if (lora := request.lora_request) is None:
            return ""
        if (weights := self._adapters.identify(lora)) is None:
            return None
        settings = fingerprint.pick(self._config.lora_config, _LORA_SETTINGS)
        return fingerprint.short([lora.lora_name, weights, lora.is_3d_lora_weight, settings])

    def _hit_tokens(self, request: Request, chunks: int) -> int:
        # The engine must compute at least the last token, to sample the next.
        return min(chunks * self._chunk_tokens, int(request.num_tokens) - 1)

    def _load(self, tracked: _Tracked, local_tokens: int, external_tokens: int) -> Job:
        request = tracked.request
        end = -(-(local_tokens + external_tokens) // self._chunk_tokens)
        tables = self._manager.get_blocks(request.request_id).blocks
        rows = {
            index: group.rows_to_load(blocks, local_tokens, end)
            for index, (group, blocks) in enumerate(zip(self._groups, tables, strict=True))
        }
        # vLLM may take less than was offered, and so need blocks that a short window never stored.
        whole = local_tokens + external_tokens == self._hit_tokens(request, end)
        servable = whole or all(group.stored == group.span for group in self._groups)
        pool_epoch = tracked.pool_epoch if servable else None
        return Job(request.request_id, pool_epoch, tracked.digests.get(0, end), rows)

    def _save(self, tracked: _Tracked, computed_tokens: int) -> list[Job]:
        request, first = tracked.request, tracked.saved
        end = min(computed_tokens // self._chunk_tokens, tracked.digests.known())
        if end <= tracked.planned or not self._saves:
            return []
        new, tracked.saved, tracked.planned = end - tracked.planned, end, end
        if tracked.adapter and self._adapter(request) != tracked.adapter:
            tracked.pool_epoch = None
        if tracked.pool_epoch is None:
            self._counters.drop("no_pool" if self._link.cache() is None else "stale", new)
            return []
        tables = self._manager.get_blocks(request.request_id).blocks
        rows = {
            index: group.rows_to_save(blocks, first, end)
            for index, (group, blocks) in enumerate(zip(self._groups, tables, strict=True))
        }
        digests = tracked.digests.get(0, max(end, first + AHEAD))
        return [Job(request.request_id, tracked.pool_epoch, digests, rows)]

    def _reused_blocks(self, output: SchedulerOutput) -> set[int]:
        """Blocks handed out in this step, other than to loads, which queue behind saves."""
        reused: set[int] = set()
        for new in output.scheduled_new_reqs:
            for group, blocks in zip(self._groups, new.block_ids, strict=True):
                reused.update(blocks[new.num_computed_tokens // group.block_tokens :])
        for tables in output.scheduled_cached_reqs.new_block_ids:
            reused.update(*tables or ())
        return reused


def _reads_no_cache(request: Request) -> bool:
    """As for the log probabilities of a prompt, which need every token computed."""
    if hasattr(request, "skip_reading_external_kv"):  # from vLLM 0.35 on
        return bool(request.skip_reading_external_kv)
    return bool(request.skip_reading_prefix_cache)
