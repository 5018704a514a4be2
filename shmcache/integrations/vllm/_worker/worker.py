"""A worker's side: one thread runs the loads and saves, in the order they were planned.

That order is a fence in itself: a load into a freed block follows every save that reads it.
The forward pass is no part of the queue, so `fence` holds it back from such blocks.
"""

from __future__ import annotations

import logging
import queue
import threading
import time
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch
from vllm.config import VllmConfig
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorTransferResults
from vllm.v1.kv_cache_interface import KVCacheConfig, group_kernel_blocks

from shmcache import Cache
from shmcache._device.cuda import CudaDevice, Device
from shmcache._transfer.host import HostCopier
from shmcache._transfer.pages import PagedKV
from shmcache._transfer.staged import StagedCopier, Staging
from shmcache.integrations._common.connection import FAULTS, ReconnectingCache
from shmcache.integrations.vllm._groups.groups import Group, refusal
from shmcache.integrations.vllm._identity.weights import ReloadWatch
from shmcache.integrations.vllm._messages import ConnectorMetadata, Job, ShardGroup, WorkerMetadata
from shmcache.integrations.vllm._metrics import Counters
from shmcache.integrations.vllm._options import Options
from shmcache.integrations.vllm._worker.copier import ShardGroupCopier

_MAX_SAVES = 1024  # waiting at once
_FENCE_SECONDS = 2.0  # after this a save is cut short, not finished

logger = logging.getLogger(f"vllm.{__name__}")


@dataclass(eq=False)
class _Task:
    job: Job
    is_load: bool
    mark: object  # on a GPU, the compute that must come first
    blocks: set[int] = field(default_factory=set)  # what a save reads
    cancelled: threading.Event = field(default_factory=threading.Event)
    done: threading.Event = field(default_factory=threading.Event)
    copying: threading.Lock = field(default_factory=threading.Lock)
    stopped_at: int | None = None  # the first chunk that was not loaded or saved


def open_device(device: torch.device) -> Device | None:
    if device.type not in ("cpu", "cuda"):
        raise refusal(f"KV on a device of the type {device.type}")
    return CudaDevice(device) if device.type == "cuda" else None


class WorkerSide:
    def __init__(
        self,
        config: VllmConfig,
        kv_config: KVCacheConfig,
        options: Options,
        groups: Sequence[Group],
        kv_caches: Mapping[str, torch.Tensor],
        counters: Counters,
    ) -> None:
        self._options, self._counters = options, counters
        # vLLM may zero a block for its new owner before it calls the fence.
        self._wait_for_saves = options.synchronous or kv_config.needs_kv_cache_zeroing
        self._rank = config.parallel_config.rank % config.parallel_config.world_size
        # Neighbouring ranks with identical KV, as under MLA, share chunks that the first stores.
        shard = self._rank - self._rank % kv_config.kv_tp_replicas
        self._stores = shard == self._rank
        self._device = open_device(next(iter(kv_caches.values())).device)
        staging = self._device and Staging(self._device, options.staging_size)
        self.lanes: dict[ShardGroup, ShardGroupCopier] = {}
        for index, group in enumerate(kv_config.kv_cache_groups):
            # Layers that share their KV have one tensor between them.
            layers = list({id(kv_caches[n]): kv_caches[n] for n in group.layer_names}.values())
            if layers:  # a pipeline stage may have none of a group
                kv = PagedKV([group_kernel_blocks(t, kv_config.num_blocks) for t in layers])
                copier = StagedCopier(kv, staging) if staging else HostCopier(kv)
                lane = ShardGroup(shard, index)
                self.lanes[lane] = ShardGroupCopier(lane, groups[index].chained, copier, counters)
        # An engine that is set up for new weights shares with no other, and resets its own KV.
        modules = config.compilation_config.static_forward_context.values()
        self._weights = ReloadWatch(() if config.weight_transfer_config else modules)
        self._reloaded = False
        self._link: ReconnectingCache | None = None
        self._queue: queue.SimpleQueue[_Task | None] = queue.SimpleQueue()
        self._tasks: deque[_Task] = deque()  # not yet reported; only the engine's thread uses it
        self._report = WorkerMetadata()
        self._thread = threading.Thread(target=self._serve, name="shmcache-copy", daemon=True)

    def fence(self, plan: ConnectorMetadata) -> None:
        """Return once no save will read a block that this step overwrites."""
        if self._link is None:
            name = f"vllm worker {self._rank}"
            self._link = ReconnectingCache(plan.pool, plan.namespace, name, logger=logger)
            self._thread.start()
        if not self._reloaded and self._weights.reloaded():
            logger.warning("shmcache: the weights were reloaded; restart to use the cache again")
            self._reloaded = self._report.reloaded = True
            self.drain()
            self._link.close()
        if plan.reused:
            self._end([task for task in self._tasks if not task.blocks.isdisjoint(plan.reused)])

    def start_loads(self, plan: ConnectorMetadata) -> None:
        tasks = self._submit(plan.loads, is_load=True)
        if tasks and self._options.synchronous:
            tasks[-1].done.wait(_FENCE_SECONDS)  # or else a later step reports it

    def start_saves(self, plan: ConnectorMetadata) -> None:
        if not plan.saves or not self._stores:
            return
        room = max(0, _MAX_SAVES - len(self._tasks))
        for job in plan.saves[room:]:
            self._counters.drop("backlog", sum(len(rows.table) for rows in job.rows.values()))
        tasks = self._submit(plan.saves[:room], is_load=False)
        if self._wait_for_saves:
            self._end(tasks)

    def results(self) -> KVConnectorTransferResults:
        """Each load is reported exactly once, whether it worked, failed or was aborted."""
        results = KVConnectorTransferResults()
        while self._tasks and self._tasks[0].done.is_set():
            task = self._tasks.popleft()
            request_id, chunk = task.job.request_id, task.stopped_at
            if task.is_load:
                results.finished_recving.add(request_id)
            if chunk is not None:
                if task.is_load:
                    results.failed_recving.add(request_id)
                trouble = self._report.lost if task.is_load else self._report.unsaved
                trouble[request_id] = min(chunk, trouble.get(request_id, chunk))
        return results

    def report(self) -> WorkerMetadata | None:
        report, self._report = self._report, WorkerMetadata()
        report.busy = bool(self._tasks)
        return None if report == WorkerMetadata() else report

    def drain(self) -> None:
        """Return once nothing touches the KV tensors."""
        self._end(list(self._tasks))

    def close(self) -> None:
        self.drain()
        if self._thread.is_alive():
            self._queue.put(None)
            self._thread.join(_FENCE_SECONDS)
        if self._link is not None:
            self._link.close()

    def _submit(self, jobs: Sequence[Job], *, is_load: bool) -> list[_Task]:
        mark = self._device.record_event() if self._device and jobs else None
        tasks = [_Task(job, is_load, mark, set() if is_load else job.blocks()) for job in jobs]
        for task in tasks:
            self._tasks.append(task)
            self._queue.put(task)
        return tasks

    def _end(self, tasks: Sequence[_Task]) -> None:
        deadline = time.monotonic() + _FENCE_SECONDS
        late = [task for task in tasks if not task.done.wait(deadline - time.monotonic())]
        for task in late:
            task.cancelled.set()
        for task in late:
            with task.copying:  # only the batch under way remains, and its waits are bounded
                task.blocks = set()

    def _serve(self) -> None:
        assert self._link is not None
        while task := self._queue.get():
            self._run(task, self._link)

    def _run(self, task: _Task, link: ReconnectingCache) -> None:
        job = task.job
        stops: list[int | None] = [0]
        try:
            if self._cache_for(job, link) is None:
                link.refresh()  # the scheduler may have seen a new pool first
            if (cache := self._cache_for(job, link)) is None:
                for copier in self.lanes.values():
                    copier.drop(job, "lost" if task.is_load else "no_pool")
                return
            with task.copying:
                if self._device:
                    self._device.wait_event(task.mark)
                stops = [
                    (copier.load if task.is_load else copier.save)(cache, job, task.cancelled)
                    for copier in self.lanes.values()
                ]
        except Exception as error:  # any fault of the cache is a miss
            log = logger.warning if isinstance(error, FAULTS) else logger.exception
            log("shmcache: a %s failed: %s", "load" if task.is_load else "save", error)
            for copier in self.lanes.values():
                copier.drop(job, "error")
        finally:
            task.stopped_at = min((stop for stop in stops if stop is not None), default=None)
            task.done.set()

    @staticmethod
    def _cache_for(job: Job, link: ReconnectingCache) -> Cache | None:
        cache = link.cache()
        right = cache is not None and job.pool_epoch and cache._pool.id == job.pool_epoch.pool_id
        return cache if right else None
