"""A worker's side of identity: it finds out what it has loaded, and notices when that changes."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from vllm.config import VllmConfig
from vllm.v1.kv_cache_interface import KVCacheConfig

from shmcache.integrations.vllm._identity import released, settings
from shmcache.integrations.vllm._identity.adapter_loads import WorkerAdapters, loads_of_this_process
from shmcache.integrations.vllm._identity.messages import (
    IdentityHandshake,
    IdentityQuery,
    IdentityReport,
    RankReport,
    Scope,
)
from shmcache.integrations.vllm._identity.model import ModelWeights
from shmcache.integrations.vllm._identity.namespace import page_fields
from shmcache.integrations.vllm._identity.reloads import WeightsWatch
from shmcache.integrations.vllm._identity.reuse import reuse_obstacle
from shmcache.integrations.vllm._options import Options


class WorkerIdentity:
    """The identity of one worker's weights. Only the engine's own thread may call it."""

    def __init__(
        self,
        config: VllmConfig,
        options: Options,
        kv_config: KVCacheConfig,
        kv_caches: Mapping[str, torch.Tensor],
    ) -> None:
        self._rank = config.parallel_config.rank % config.parallel_config.world_size
        self._weights = ModelWeights(config, options)
        self._watch = WeightsWatch(config, checksums=not options.clear_on_reset)
        # An engine that is set up for new weights shares with no other, and resets its own KV.
        self._expects_reloads = config.weight_transfer_config is not None
        self._adapters = WorkerAdapters(loads_of_this_process() if config.lora_config else None)
        self._query = IdentityQuery()
        self._checked = 0, ""
        #: Whether the weights may no longer be those that the namespace stands for.
        self.reloaded = False
        groups = [released.GroupSpec.of(group) for group in kv_config.kv_cache_groups]
        self.handshake = IdentityHandshake(
            fields=page_fields(kv_config, kv_caches),
            released_fields=released.worker_fields(config, kv_config, kv_caches),
            released_weights=self._weights.released(),
            released_could_serve=not any(group.obstacles for group in groups),
            weights=self._weights.loaded(at_start_up=True),
            variables=settings.changed_variables(),
            reuse_obstacle=reuse_obstacle(config, kv_config, kv_caches),
        )

    def begin_step(self, query: IdentityQuery) -> None:
        self._query = query
        if query.check_after_reset > self._checked[0]:
            self._checked = query.check_after_reset, self._watch.check()
        self.reloaded = not self._expects_reloads and self._watch.reloaded()
        if query.adapters:
            self._adapters.ask(query.adapters)

    def allows(self, scope: Scope) -> bool:
        """Whether this worker's weights are still those that a load or save was planned for."""
        if self.reloaded or scope.resets < self._checked[0]:
            return False
        return scope.question is None or self._adapters.holds(scope.question)

    def report(self) -> IdentityReport | None:
        answers, revoked = self._adapters.news()
        if not (self._query.wants_report or self.reloaded or answers or revoked):
            return None
        report = RankReport(
            self._query.step, self._weights.loaded(), self.reloaded, self._checked, answers, revoked
        )
        return IdentityReport({self._rank: report})

    def close(self) -> None:
        self._adapters.close()
