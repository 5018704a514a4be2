"""`ShmCacheConnector`: vLLM's interface, handed on to the scheduler's side or a worker's."""

from __future__ import annotations

import logging
import sys
import traceback
from collections.abc import Iterable
from typing import Any

import torch
from vllm.config import KVTransferConfig, VllmConfig
from vllm.distributed.kv_events import KVCacheEvent
from vllm.distributed.kv_transfer.kv_connector.v1 import multi_connector
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorRole,
    KVConnectorTransferResults,
    SupportsHMA,
)
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.metrics.cache_hit_source import CacheHitSource
from vllm.v1.outputs import KVConnectorOutput
from vllm.v1.request import Request

from shmcache.integrations.vllm._groups.description import describe_groups
from shmcache.integrations.vllm._groups.layout import choose_chunk_tokens
from shmcache.integrations.vllm._groups.refusals import refusal, refuse_unsupported
from shmcache.integrations.vllm._messages import (
    ConnectorMetadata,
    HandshakeMetadata,
    WorkerMetadata,
)
from shmcache.integrations.vllm._metrics import ConnectorStats, Counters, PromMetrics
from shmcache.integrations.vllm._options import Options
from shmcache.integrations.vllm._scheduler.scheduler import SchedulerSide
from shmcache.integrations.vllm._worker.worker import WorkerSide

# Before vLLM 0.35, a MultiConnector gives one child's handshake to all the others.
_SIBLINGS_SHARE_HANDSHAKES = not hasattr(multi_connector, "MultiKVConnectorHandshakeMetadata")

logger = logging.getLogger(f"vllm.{__name__}")


def _enclosing_config() -> KVTransferConfig | None:
    """The settings of the MultiConnector that is making this one, which a child is not told."""
    callers = [frame.f_locals.get("self") for frame, _ in traceback.walk_stack(None)]
    parents = [one for one in callers if isinstance(one, multi_connector.MultiConnector)]
    return parents[-1]._kv_transfer_config if parents else None


class ShmCacheConnector(KVConnectorBase_V1, SupportsHMA):
    """Shares KV through a shmcache pool. Name it in `--kv-transfer-config`."""

    _cache_hit_source = CacheHitSource.HOST

    def __init__(
        self, vllm_config: VllmConfig, role: KVConnectorRole, kv_cache_config: KVCacheConfig
    ) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        self._options = Options.parse(vllm_config.kv_transfer_config.kv_connector_extra_config)
        self._groups = describe_groups(vllm_config, kv_cache_config)
        refuse_unsupported(vllm_config, self._groups)
        self._chunk_tokens = choose_chunk_tokens(self._groups, self._options.chunk_tokens)
        self._counters = Counters()
        # One of these is set during start-up, once vLLM has handed over what it needs.
        self._scheduler: SchedulerSide | None = None
        self._worker: WorkerSide | None = None
        self._reported_handshakes: list[HandshakeMetadata] = []
        self._reset_is_due = False
        #: The exception that was being handled when the step began, which is not the step's own.
        self._exception_before_step: BaseException | None = None
        enclosing = _enclosing_config()
        self._has_siblings = enclosing is not None
        self._handshakes_in_reports = self._has_siblings and _SIBLINGS_SHARE_HANDSHAKES
        self._engine_transfer = enclosing or vllm_config.kv_transfer_config
        if role == KVConnectorRole.SCHEDULER:
            self._check_transfer_config()

    # Both sides

    @property
    def requires_kv_delivery(self) -> bool:
        return False

    @property
    def supports_transfer_polling(self) -> bool:
        return True

    def get_kv_connector_stats(self) -> ConnectorStats | None:
        return self._counters.take()

    @classmethod
    def build_kv_connector_stats(cls, data: dict[str, Any] | None = None) -> ConnectorStats:
        return ConnectorStats(data or {})

    @classmethod
    def build_prom_metrics(
        cls,
        vllm_config: VllmConfig,
        metric_types: dict[Any, Any],
        labelnames: list[str],
        per_engine_labelvalues: dict[int, list[object]],
    ) -> PromMetrics:
        return PromMetrics(vllm_config, metric_types, labelnames, per_engine_labelvalues)

    def shutdown(self) -> None:
        for side in (self._scheduler, self._worker):
            if side is not None:
                side.close()

    # The scheduler

    def set_xfer_handshake_metadata_pp_aware(self, metadata: dict[tuple[int, int], Any]) -> None:
        if self._scheduler is not None:
            self._scheduler.wake()
        elif not self._handshakes_in_reports:
            self._start_scheduler(metadata.values())

    def may_load_async(self, request: Request) -> bool:
        return self._scheduler is not None and self._scheduler.may_load(request)

    def get_num_new_matched_tokens(
        self, request: Request, num_computed_tokens: int
    ) -> tuple[int | None, bool]:
        params = request.kv_transfer_params if self._has_siblings else None
        for_sibling = isinstance(params, dict) and bool(params.get("do_remote_prefill"))
        if self._scheduler is None:  # The handshakes will come with this step's reports.
            return 0 if for_sibling else None, False
        tokens = self._scheduler.lookup(request, num_computed_tokens, for_sibling=for_sibling)
        return tokens, bool(tokens)

    def update_state_after_alloc(
        self, request: Request, blocks: Any, num_external_tokens: int
    ) -> None:
        if self._scheduler is not None:
            self._scheduler.admit(request, num_external_tokens)

    def get_external_cache_hit_sources(
        self, request: Request, num_external_tokens: int
    ) -> dict[CacheHitSource, int]:
        assert self._scheduler is not None
        return self._scheduler.hit_sources(request, num_external_tokens)

    def build_connector_meta(self, scheduler_output: SchedulerOutput) -> ConnectorMetadata:
        return self._scheduler.plan(scheduler_output) if self._scheduler else ConnectorMetadata()

    def update_connector_output(self, connector_output: KVConnectorOutput) -> None:
        report = connector_output.kv_connector_worker_meta
        if self._scheduler is None and report is not None:
            self._reported_handshakes += report.handshakes
            if len(self._reported_handshakes) == self._vllm_config.parallel_config.world_size:
                self._start_scheduler(self._reported_handshakes)
        if self._scheduler is not None:
            self._scheduler.update(report)

    def request_finished(
        self, request: Request, block_ids: list[int]
    ) -> tuple[bool, dict[str, Any] | None]:
        return self.request_finished_all_groups(request, (block_ids,))

    def request_finished_all_groups(
        self, request: Request, block_ids: tuple[list[int], ...]
    ) -> tuple[bool, dict[str, Any] | None]:
        """A save holds its own blocks, so vLLM need never keep a request's."""
        return False, self._scheduler.finish(request) if self._scheduler else None

    def take_events(self) -> Iterable[KVCacheEvent]:
        return self._scheduler.events.take() if self._scheduler else ()

    def has_pending_block_frees(self) -> bool:
        """vLLM asks this before it preempts a request, so it is the moment to cancel saves."""
        return self._scheduler is not None and self._scheduler.make_room()

    def has_pending_push_work(self) -> bool:
        return self._scheduler is not None and self._scheduler.has_work

    def reset_cache(self) -> bool:
        if self._scheduler is None:
            self._reset_is_due = True
            return True
        return self._scheduler.reset()

    # A worker

    def register_kv_caches(self, kv_caches: dict[str, torch.Tensor]) -> None:
        if self._worker is not None:
            self._worker.replace_kv(kv_caches)
            return
        self._worker = WorkerSide(
            self._vllm_config, self._kv_cache_config, self._options, kv_caches, self._counters
        )

    def get_handshake_metadata(self) -> HandshakeMetadata | None:
        if self._worker is None or self._handshakes_in_reports:
            return None
        return self._worker.handshake

    def unregister_kv_caches(self) -> None:
        if self._worker is not None:
            self._worker.finish_saves()
            self._worker.has_kv = False

    def restore_kv_caches(self) -> None:
        if self._worker is not None:
            self._worker.has_kv = True

    def handle_preemptions(self, kv_connector_metadata: ConnectorMetadata) -> None:
        self._exception_before_step = sys.exc_info()[1]
        self._worker_side.begin_step(kv_connector_metadata)

    def bind_connector_metadata(self, connector_metadata: ConnectorMetadata) -> None:
        """vLLM has zeroed the step's new blocks by now, and has yet to run the model."""
        super().bind_connector_metadata(connector_metadata)
        self._worker_side.before_forward(connector_metadata)

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        self._worker_side.start_loads(self._get_connector_metadata().loads)

    def wait_for_layer_load(self, layer_name: str) -> None:
        """Nothing happens by layer, because a replayed CUDA graph would skip it."""

    def save_kv_layer(
        self, layer_name: str, kv_layer: torch.Tensor, attn_metadata: Any, **kwargs: Any
    ) -> None:
        """Nothing happens by layer, because a replayed CUDA graph would skip it."""

    def wait_for_save(self) -> None:
        # vLLM calls this from a `finally`, so also after a forward pass that died half-way.
        computed = sys.exc_info()[1] is self._exception_before_step
        self._worker_side.start_saves(self._get_connector_metadata().saves, computed=computed)

    def get_transfer_results(self, finished_req_ids: set[str]) -> KVConnectorTransferResults:
        return self._worker_side.results()

    def build_connector_worker_meta(self) -> WorkerMetadata | None:
        return self._worker_side.report()

    @property
    def _worker_side(self) -> WorkerSide:
        assert self._worker is not None, "vLLM has not registered its KV caches"
        return self._worker

    def _check_transfer_config(self) -> None:
        config, transfer = self._vllm_config, self._engine_transfer
        if config.kv_transfer_config.is_kv_consumer and not transfer.is_kv_consumer:
            # vLLM would then reuse blocks for our loads while a step still writes to them.
            raise refusal(config, 'loading inside a MultiConnector whose kv_role is "kv_producer"')
        if transfer.kv_load_failure_policy != "recompute":
            logger.warning(
                "shmcache: with kv_load_failure_policy=%r, a chunk that is lost before its load "
                'fails the request. Add "kv_load_failure_policy":"recompute" to '
                "--kv-transfer-config to make that a miss.",
                transfer.kv_load_failure_policy,
            )

    def _start_scheduler(self, unordered: Iterable[HandshakeMetadata]) -> None:
        handshakes = sorted(unordered, key=lambda handshake: handshake.rank)
        spans_nodes = len({handshake.place for handshake in handshakes}) > 1
        if spans_nodes and self._engine_transfer.kv_load_failure_policy != "recompute":
            what = 'ranks on other nodes unless kv_load_failure_policy is "recompute"'
            raise refusal(self._vllm_config, what)
        self._scheduler = SchedulerSide(
            self._vllm_config,
            self._options,
            self._groups,
            self._chunk_tokens,
            self._kv_cache_manager,
            handshakes,
            self._counters,
        )
        if self._reset_is_due:
            self._scheduler.reset()
