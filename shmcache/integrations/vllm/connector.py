"""`ShmCacheConnector`: vLLM's interface, handed on to the scheduler's side or a worker's."""

from __future__ import annotations

import logging
import sys
from pathlib import Path
from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.distributed.kv_transfer import get_kv_transfer_group, has_kv_transfer_group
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

from shmcache.integrations.vllm._groups.groups import describe_groups, refusal, refuse_unsupported
from shmcache.integrations.vllm._identity.fingerprint import worker_fields
from shmcache.integrations.vllm._messages import (
    ConnectorMetadata,
    HandshakeMetadata,
    WorkerMetadata,
)
from shmcache.integrations.vllm._metrics import Counters, PromMetrics, Stats
from shmcache.integrations.vllm._options import Options
from shmcache.integrations.vllm._scheduler.scheduler import SchedulerSide
from shmcache.integrations.vllm._worker.worker import WorkerSide

logger = logging.getLogger(f"vllm.{__name__}")


def _node() -> str:
    """The same in every container of a node, which a host name is not."""
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


class ShmCacheConnector(KVConnectorBase_V1, SupportsHMA):
    _cache_hit_source = CacheHitSource.HOST

    # One of these is set during start-up, once vLLM has handed over what it needs.
    _scheduler: SchedulerSide
    _worker: WorkerSide

    def __init__(
        self, vllm_config: VllmConfig, role: KVConnectorRole, kv_cache_config: KVCacheConfig
    ) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        transfer = vllm_config.kv_transfer_config
        self._options = Options.parse(transfer.kv_connector_extra_config)
        refuse_unsupported(vllm_config, kv_cache_config)
        self._groups = describe_groups(kv_cache_config, self._options.chunk_tokens)
        self._counters = Counters()
        self._handshake: HandshakeMetadata | None = None
        self._handled: BaseException | None = None
        if role == KVConnectorRole.SCHEDULER and transfer.kv_load_failure_policy != "recompute":
            logger.warning(
                "shmcache: with kv_load_failure_policy=%r, a chunk that is lost before its load "
                'fails the request. Add "kv_load_failure_policy":"recompute" to '
                "--kv-transfer-config to make that a miss.",
                transfer.kv_load_failure_policy,
            )

    # Both sides

    @property
    def requires_kv_delivery(self) -> bool:
        return False

    def get_kv_connector_stats(self) -> Stats | None:
        return self._counters.take()

    @classmethod
    def build_kv_connector_stats(cls, data: dict[str, Any] | None = None) -> Stats:
        return Stats(data or {})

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
        for side in ("_scheduler", "_worker"):
            if hasattr(self, side):
                getattr(self, side).close()

    # The scheduler

    def set_xfer_handshake_metadata_pp_aware(self, metadata: dict[tuple[int, int], Any]) -> None:
        handshakes = [metadata[rank] for rank in sorted(metadata)]
        if any(handshake.node != _node() for handshake in handshakes):
            raise refusal("ranks on other nodes")
        if not hasattr(self, "_scheduler"):  # vLLM may repeat the handshake
            self._scheduler = SchedulerSide(
                self._vllm_config,
                self._options,
                self._groups,
                self._kv_cache_manager,
                handshakes,
                self._counters,
            )

    def get_num_new_matched_tokens(
        self, request: Request, num_computed_tokens: int
    ) -> tuple[int | None, bool]:
        tokens = self._scheduler.lookup(request, num_computed_tokens)
        return tokens, bool(tokens)

    def update_state_after_alloc(
        self, request: Request, blocks: Any, num_external_tokens: int
    ) -> None:
        self._scheduler.admit(request, num_external_tokens)

    def build_connector_meta(self, scheduler_output: SchedulerOutput) -> ConnectorMetadata:
        return self._scheduler.plan(scheduler_output)

    def update_connector_output(self, connector_output: KVConnectorOutput) -> None:
        self._scheduler.update_from_output(connector_output)

    def request_finished(self, request: Request, block_ids: list[int]) -> tuple[bool, None]:
        return self.request_finished_all_groups(request, (block_ids,))

    def request_finished_all_groups(
        self, request: Request, block_ids: tuple[list[int], ...]
    ) -> tuple[bool, None]:
        self._scheduler.finish(request)
        return False, None

    def has_pending_push_work(self) -> bool:
        """Saves end by themselves, but their counts reach `/metrics` only with a step."""
        return self._scheduler.workers_busy

    def reset_cache(self) -> bool:
        return self._scheduler.reset()

    # A worker

    def register_kv_caches(self, kv_caches: dict[str, torch.Tensor]) -> None:
        if has_kv_transfer_group() and get_kv_transfer_group() is not self:
            # Another connector's loads would overwrite blocks that our saves have yet to read.
            raise refusal("being part of a MultiConnector")
        config, kv_config = self._vllm_config, self._kv_cache_config
        self.shutdown()  # in case vLLM replaces its tensors
        self._worker = WorkerSide(
            config, kv_config, self._options, self._groups, kv_caches, self._counters
        )
        fields = worker_fields(config, kv_config, kv_caches)
        self._handshake = HandshakeMetadata(_node(), list(self._worker.lanes), fields)

    def get_handshake_metadata(self) -> HandshakeMetadata | None:
        return self._handshake

    def unregister_kv_caches(self) -> None:
        if hasattr(self, "_worker"):
            self._worker.drain()

    def handle_preemptions(self, kv_connector_metadata: ConnectorMetadata) -> None:
        self._handled = sys.exc_info()[1]
        self._worker.fence(kv_connector_metadata)

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        self._worker.start_loads(self._get_connector_metadata())

    def wait_for_layer_load(self, layer_name: str) -> None:
        """Nothing happens by layer: a replayed CUDA graph would skip it."""

    def save_kv_layer(
        self, layer_name: str, kv_layer: torch.Tensor, attn_metadata: Any, **kwargs: Any
    ) -> None:
        """Nothing happens by layer: a replayed CUDA graph would skip it."""

    def wait_for_save(self) -> None:
        # vLLM calls this from a `finally`, so also after a forward pass that died half-way.
        if sys.exc_info()[1] is self._handled:
            self._worker.start_saves(self._get_connector_metadata())

    def get_transfer_results(self, finished_req_ids: set[str]) -> KVConnectorTransferResults:
        return self._worker.results()

    def build_connector_worker_meta(self) -> WorkerMetadata | None:
        return self._worker.report()
