"""A worker's side: one thread runs the loads, and another the saves.

The two need no order between them, nor with later steps. The scheduler holds a save's blocks until
every worker has reported its end, so no load or step is ever given one of them.
"""

from __future__ import annotations

import functools
import logging
import threading
from collections import deque
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorTransferResults
from vllm.v1.kv_cache_interface import KVCacheConfig, group_kernel_blocks

from shmcache import Cache
from shmcache._engine.groups import ShardGroup
from shmcache._transfer.job import Control
from shmcache._transfer.pages import PagedKV
from shmcache._transfer.queue import CopyQueue, Task
from shmcache.integrations._common.connection import FAULTS
from shmcache.integrations.vllm._groups.description import describe_groups
from shmcache.integrations.vllm._groups.refusals import refusal
from shmcache.integrations.vllm._groups.replicas import count_replicas, is_replicated_at_any_size
from shmcache.integrations.vllm._identity import WorkerIdentity
from shmcache.integrations.vllm._messages import (
    ConnectorMetadata,
    HandshakeMetadata,
    Job,
    Place,
    Roles,
    WorkerMetadata,
)
from shmcache.integrations.vllm._metrics import Counters
from shmcache.integrations.vllm._options import Options
from shmcache.integrations.vllm._worker.clients import Clients
from shmcache.integrations.vllm._worker.copies import Copies

_SYNCHRONOUS_SECONDS = 2.0  # After this long, even a synchronous copy goes on in the background.
_DRAIN_SECONDS = 30.0  # Only a broken device keeps a cancelled copy going for so long.

logger = logging.getLogger(f"vllm.{__name__}")


class WorkerSide:
    def __init__(
        self,
        config: VllmConfig,
        kv_config: KVCacheConfig,
        options: Options,
        kv_caches: Mapping[str, torch.Tensor],
        counters: Counters,
    ) -> None:
        if (device := next(iter(kv_caches.values())).device.type) not in ("cpu", "cuda"):
            raise refusal(config, f"KV on a device of the type {device}")
        self._config, self._kv_config = config, kv_config
        # This outlives the KV tensors, since it remembers the weights that the engine began with.
        self._identity = WorkerIdentity(config, options, kv_config, kv_caches)
        self._options, self._counters = options, counters
        self._rank = config.parallel_config.rank % config.parallel_config.world_size
        self._loads, self._saves = CopyQueue("shmcache-load"), CopyQueue("shmcache-save")
        #: Jobs that are not reported yet, by number. Only the engine's thread uses this.
        self._tasks: dict[int, tuple[CopyQueue, Task]] = {}
        self._ended: deque[tuple[Job, bool, int | None]] = deque()
        self._report = WorkerMetadata()
        self._stored_groups: Collection[int] = ()
        self._before_forward: Any = None
        self._is_remote = self._handshake_sent = False
        #: False while the engine sleeps, when the KV tensors have no memory.
        self.has_kv = True
        self._open(kv_caches)
        # Under Ray, a pool that is not named in the settings may not be the scheduler's.
        trusted = options.pool is not None or not config.parallel_config.use_ray
        self._clients = self._connect(options.pool, options.size if trusted else None)
        self._clients.prepare(wait=True)

    def replace_kv(self, kv_caches: Mapping[str, torch.Tensor]) -> None:
        self.drain()
        self._copies.copier.close()
        self._open(kv_caches)
        self._clients.prepare(wait=True)

    def begin_step(self, plan: ConnectorMetadata) -> None:
        if plan.identity is None:
            if not self._handshake_sent:
                self._report.handshakes, self._handshake_sent = [self.handshake], True
            return
        self._identity.begin_step(plan.identity)
        if plan.roles is not None:
            self._take_roles(plan.roles)
        for number in plan.cancel:
            if number in self._tasks:
                queue, task = self._tasks[number]
                queue.cancel(task)
        if plan.clear and self._is_remote:
            self.drain()
            self._clients.clear(plan.clear)
        if self._identity.reloaded:
            self.drain()

    def before_forward(self, plan: ConnectorMetadata) -> None:
        """A load follows the work that is on the GPU by now, and overlaps this step's own."""
        if plan.loads and self.has_kv:
            self._before_forward = self._copies.copier.record_event()

    def start_loads(self, jobs: Sequence[Job]) -> None:
        if jobs:
            self._submit(jobs, self._loads, self._before_forward, valid=self.has_kv)

    def start_saves(self, jobs: Sequence[Job], *, computed: bool) -> None:
        """`computed` is False if the forward pass that should have made the KV has failed."""
        if jobs:
            valid = computed and self.has_kv
            after = self._copies.copier.record_event() if valid else None
            self._submit(jobs, self._saves, after, valid=valid)

    def results(self) -> KVConnectorTransferResults:
        """Each job is reported exactly once, whether it worked, failed or was cancelled."""
        results = KVConnectorTransferResults()
        while self._ended:
            job, is_load, stopped_at = self._ended.popleft()
            self._tasks.pop(job.number, None)
            self._report.ended.append(job.number)
            if is_load:
                results.finished_recving.add(job.request_id)
            if stopped_at is not None:
                self._report.shortfalls.append((job.number, stopped_at))
                if is_load:
                    results.failed_recving.add(job.request_id)
        return results

    def report(self) -> WorkerMetadata | None:
        report = self._report
        report.identity = self._identity.report()
        if not (report.ended or report.identity or report.handshakes):
            return None
        self._report = WorkerMetadata()
        return report

    def drain(self) -> None:
        """Cancel every copy, and return once nothing touches the KV tensors."""
        for queue, task in self._tasks.values():
            queue.cancel(task)
        for queue, task in self._tasks.values():
            queue.wait([task], _DRAIN_SECONDS)

    def finish_saves(self) -> None:
        """Give the queued saves a moment to end, before the KV goes away."""
        tasks = [task for queue, task in self._tasks.values() if queue is self._saves]
        self._saves.wait(tasks, _SYNCHRONOUS_SECONDS)
        self.drain()

    def close(self) -> None:
        self.finish_saves()
        self.has_kv = False
        for part in (self._loads, self._saves, self._clients, self._copies.copier, self._identity):
            part.close()

    def _open(self, kv_caches: Mapping[str, torch.Tensor]) -> None:
        config, kv_config = self._config, self._kv_config
        descriptions = describe_groups(config, kv_config)
        kvs = {}
        for index, description in enumerate(descriptions):
            names = kv_config.kv_cache_groups[index].layer_names
            if description.stored and names:  # A pipeline stage may have no layer of a group.
                # Layers that share their KV have one tensor between them.
                tensors = {id(kv_caches[name]): kv_caches[name] for name in names}.values()
                shard = self._rank - self._rank % count_replicas(config, description, names)
                layers = [group_kernel_blocks(tensor, kv_config.num_blocks) for tensor in tensors]
                kvs[ShardGroup(shard, index)] = PagedKV(layers)
        self._copies = Copies(kvs, self._options, self._counters)
        copier = self._copies.copier
        if copier.failure:
            logger.warning("shmcache: worker %d cannot copy KV: %s", self._rank, copier.failure)
        else:
            logger.info("shmcache: worker %d copies by the method '%s'", self._rank, copier.method)
        self.handshake = HandshakeMetadata(
            self._rank,
            Place.here(self._options.pool),
            self._copies.block_bytes,
            whole_chunks=any(description.needs_whole_chunks for description in descriptions),
            replicated=is_replicated_at_any_size(config, descriptions),
            can_copy=not copier.failure,
            identity=self._identity.handshake,
        )

    def _connect(self, pool: str | None, size: int | None) -> Clients:
        return Clients(pool, size, f"vllm worker {self._rank}", self._prepare)

    def _prepare(self, cache: Cache, wait: bool) -> None:
        self._copies.copier.prepare(cache, wait=wait)

    def _take_roles(self, roles: Roles) -> None:
        self._stored_groups = roles.stored_groups[self._rank]
        self._is_remote = self._rank in roles.remote_ranks
        if self._options.pool is None and roles.pool != self._clients.pool:
            self._clients.close()
            self._clients = self._connect(roles.pool, None)

    def _submit(self, jobs: Sequence[Job], queue: CopyQueue, after: Any, *, valid: bool) -> None:
        is_load, tasks = queue is self._loads, []
        for job in jobs:
            groups = job.rows.keys() if is_load else self._stored_groups
            if not groups:  # A replica of this rank stores its KV.
                self._ended.append((job, is_load, None))
            elif valid and job.pool_epoch is not None and self._identity.allows(job.scope):
                tasks.append(Task(functools.partial(self._run, job, is_load, groups, after)))
                self._tasks[job.number] = queue, tasks[-1]
                queue.submit(tasks[-1])
            else:
                self._copies.drop(job, groups, "lost" if is_load else "stale")
                self._ended.append((job, is_load, 0))
        if self._options.synchronous:
            queue.wait(tasks, _SYNCHRONOUS_SECONDS)

    def _run(
        self,
        job: Job,
        is_load: bool,
        groups: Collection[int],
        after: Any,
        cancelled: threading.Event,
    ) -> None:
        stopped_at: int | None = 0
        try:
            stopped_at = self._copy(job, is_load, groups, Control(after, cancelled))
        except Exception as error:  # Any fault of the cache is a miss.
            log = logger.warning if isinstance(error, FAULTS) else logger.exception
            log("shmcache: a %s failed: %s", "load" if is_load else "save", error)
            self._copies.drop(job, groups, "error")
        finally:
            self._ended.append((job, is_load, stopped_at))

    def _copy(
        self, job: Job, is_load: bool, groups: Collection[int], control: Control
    ) -> int | None:
        assert job.pool_epoch is not None
        if control.stopped():
            self._copies.drop(job, () if is_load else groups, "reused")
            return 0
        wanted_pool = None if self._is_remote else job.pool_epoch.pool_id
        if (cache := self._clients.get(job.scope.namespace, wanted_pool)) is None:
            self._copies.drop(job, groups, "lost" if is_load else "no_pool")
            return 0
        if is_load:
            return self._copies.load(cache, job, control)
        # Another node's pool has epochs of its own. A reset drains the saves before it clears it.
        epoch = cache.epoch if self._is_remote else job.pool_epoch.epoch
        return self._copies.save(cache, job, control, groups, epoch)
