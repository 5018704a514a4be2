"""A worker's side, under vLLM's names for its hooks. One thread runs the loads, and one the saves.

The two need no order between them, nor with later steps. The scheduler holds a save's blocks until
every worker has reported its end, so no load or step is ever given one of them.
"""

from __future__ import annotations

import functools
import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from vllm.config import VllmConfig
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorTransferResults
from vllm.v1.kv_cache_interface import KVCacheConfig

from shmcache._client.engine import EngineClient, Usage
from shmcache._transfer.copier import Copier, open_copier
from shmcache._transfer.finite import FLOAT_DTYPES, Floats
from shmcache._transfer.pages import SKIP, BlockTable, PagedKV
from shmcache._transfer.queue import CopyQueue, Task
from shmcache.integrations._common.connection import FAULTS, Connection, Namespace
from shmcache.integrations._common.live_weights import Sample
from shmcache.integrations.vllm import _internals, _shards
from shmcache.integrations.vllm._groups import (
    Rows,
    ShardGroup,
    Unsupported,
    allows_tails,
    needs_whole_chunks,
)
from shmcache.integrations.vllm._identity import fields, settings
from shmcache.integrations.vllm._identity.weights import WorkerIdentity
from shmcache.integrations.vllm._internals import CacheGroup
from shmcache.integrations.vllm._messages import (
    ConnectorMetadata,
    Handshake,
    Job,
    Place,
    Roles,
    WorkerMetadata,
)
from shmcache.integrations.vllm._metrics import Counters
from shmcache.integrations.vllm._options import Options
from shmcache.integrations.vllm._purges import PurgeHistory

_SYNCHRONOUS_SECONDS = 2.0  # After this long, even a synchronous copy goes on in the background.
_DRAIN_SECONDS = 30.0  # Only a broken device keeps a cancelled copy going for so long.

logger = logging.getLogger(f"vllm.{__name__}")


class Copy(NamedTuple):
    """One worker's share of a job."""

    job: Job
    is_load: bool
    groups: Collection[int]
    #: On a GPU, the event that the copy must follow.
    after: Any


class Worker:
    """Raises `Uncached` if this worker must not or cannot copy KV.

    `make_queue` makes what runs the copies of one direction, given a name for its thread.
    """

    def __init__(
        self,
        config: VllmConfig,
        kv_config: KVCacheConfig,
        groups: Sequence[CacheGroup],
        options: Options,
        kv_caches: Mapping[str, torch.Tensor],
        counters: Counters,
        make_queue: Callable[[str], CopyQueue],
    ) -> None:
        device = next(iter(kv_caches.values())).device
        if device.type not in ("cpu", "cuda"):
            raise Unsupported(config, f"KV on a device of the type {device.type}")
        if obstacle := fields.reuse_obstacle(config, groups, device):
            raise _internals.Uncached(f"vLLM cannot reuse KV with {obstacle}")
        self._config, self._kv_config, self._groups = config, kv_config, groups
        self._options, self._counters = options, counters
        self._rank = config.parallel_config.rank % config.parallel_config.world_size
        # This outlives the KV tensors, since it remembers the weights that the engine began with.
        self.identity = WorkerIdentity(config, options)
        #: Jobs that are not reported yet, by number. Only the engine's thread uses this.
        self._tasks: dict[int, tuple[CopyQueue, Task]] = {}
        self._ended: deque[tuple[Copy, int | None]] = deque()
        self._report = WorkerMetadata()
        self._stored_groups: Collection[int] = ()
        self._before_forward: Any = None
        self._is_remote, self._purges = False, PurgeHistory()
        #: False while the engine sleeps, when the KV tensors have no memory.
        self._has_kv = True
        stored = self._open(kv_caches)
        if self.copier.failure:
            raise _internals.Uncached(f"worker {self._rank} cannot copy KV: {self.copier.failure}")
        self.handshake = Handshake(
            self._rank,
            Place.here(options.pool),
            self._block_bytes,
            whole_chunks=any(map(needs_whole_chunks, groups)),
            tails=all(allows_tails(config, group) for group in groups),
            replicated=_shards.is_replicated_at_any_size(config, groups),
            size_obstacle=_shards.size_obstacle(config, groups),
            fields=[fields.rank_fields(config, kv_config, groups, rank) for rank in stored],
            variables=settings.changed_variables(),
            weights=self.identity.loaded(at_start_up=True),
        )
        self._loads, self._saves = make_queue("shmcache-load"), make_queue("shmcache-save")
        # Under Ray, a pool that is not named in the settings may not be the scheduler's.
        trusted = options.pool is not None or not config.parallel_config.use_ray
        self._starting = True
        self._connection = self._connect(options.pool, options.size if trusted else None)
        self._starting = False

    # The engine's life

    def register_kv_caches(self, kv_caches: Mapping[str, torch.Tensor]) -> None:
        """vLLM has replaced its KV tensors. If the new ones cannot be copied, every job fails."""
        self._drain()
        self.copier.close()
        self._open(kv_caches)
        if client := self._connection.attached:
            self.copier.prepare(client, wait=True)

    def unregister_kv_caches(self) -> None:
        """Give the queued saves a moment to end, before the KV goes away."""
        tasks = [task for queue, task in self._tasks.values() if queue is self._saves]
        self._saves.wait(tasks, _SYNCHRONOUS_SECONDS)
        self._drain()
        self.identity.finish_samples()
        self._has_kv = False

    def restore_kv_caches(self) -> None:
        self._has_kv = True

    def is_idle(self) -> bool:
        """Whether every job has ended and has been reported."""
        return not self._tasks and not self._ended

    def shutdown(self) -> None:
        self.unregister_kv_caches()
        for part in (self._loads, self._saves, self._connection, self.copier, self.identity):
            part.close()

    # A step

    def handle_preemptions(self, plan: ConnectorMetadata) -> None:
        """This is the first call of a step, before anything overwrites a block."""
        self.identity.begin_step(plan.identity, is_awake=self._has_kv)
        if plan.roles is not None:
            self._take_roles(plan.roles)
        if self._is_remote:
            self._purges.note(plan.identity.step, self._connection)
        for number in plan.cancel:
            if number in self._tasks:
                queue, task = self._tasks[number]
                queue.cancel(task)
        if plan.clear and self._is_remote:
            self._drain()
            self._connection.use(Namespace(plan.clear))
            self._connection.clear("vLLM reset its connector, on another node")

    def bind_connector_metadata(self, plan: ConnectorMetadata) -> None:
        """vLLM has zeroed the step's new blocks by now, and has yet to run the model.

        A load follows the work that is on the GPU at this point, and overlaps the step's own.
        """
        if plan.loads and self._has_kv:
            self._before_forward = self.copier.record_event()

    def start_load_kv(self, plan: ConnectorMetadata) -> None:
        if plan.loads:
            every = range(len(self._groups))
            copies = [Copy(job, True, every, self._before_forward) for job in plan.loads]
            self._submit(copies, self._loads, valid=self._has_kv)

    def wait_for_save(self, plan: ConnectorMetadata, *, computed: bool) -> None:
        """Start the saves. `computed` is False if the forward pass has failed half-way."""
        if plan.saves:
            valid = computed and self._has_kv
            after = self.copier.record_event() if valid else None
            copies = [Copy(job, False, self._stored_groups, after) for job in plan.saves]
            self._submit(copies, self._saves, valid=valid)

    def get_transfer_results(self) -> KVConnectorTransferResults:
        """Each job is reported exactly once, whether it worked, failed or was cancelled.

        The scheduler's side deals with a load that fell short, so vLLM hears of no failure.
        """
        results = KVConnectorTransferResults()
        while self._ended:
            (job, is_load, *_), stopped_at = self._ended.popleft()
            self._tasks.pop(job.number, None)
            self._report.ended.append(job.number)
            if is_load:
                results.finished_recving.add(job.request_id)
            if stopped_at is not None:
                self._report.shortfalls.append((job.number, stopped_at))
        return results

    def build_connector_worker_meta(self) -> WorkerMetadata | None:
        report = self._report
        if news := self.identity.report():
            report.ranks.append((self._rank, news))
        if not (report.ended or report.ranks):
            return None
        self._report = WorkerMetadata()
        return report

    def _open(self, kv_caches: Mapping[str, torch.Tensor]) -> list[_shards.StoredRank]:
        kvs, by_block, options = {}, _internals.get("group_kernel_blocks"), self._options
        self.copier = Copier([], "none")  # It stays so if the rest raises.
        stored = _shards.stored_ranks(self._config, self._groups, kv_caches, options.store_tp_size)
        for tensors, shards, _ in stored:
            for index, shard in shards.items():
                group = self._groups[index]
                # Layers that share their KV have one tensor between them.
                names = {id(tensors[name]): name for name in reversed(group.layers)}.values()
                layers = {
                    name: by_block(tensors[name], self._kv_config.num_blocks)
                    for name in group.layers
                    if name in names
                }
                floats = self._floats(group, layers)
                kvs[ShardGroup(shard, index)] = PagedKV(list(layers.values()), floats)
        self._block_bytes = {part: kv.block_bytes for part, kv in kvs.items()}
        self.copier = open_copier(list(kvs.values()), options.copy_method, options.staging_size)
        logger.info("shmcache: worker %d copies by the method '%s'", self._rank, self.copier.method)
        return stored

    def _floats(self, group: CacheGroup, layers: Mapping[str, torch.Tensor]) -> list[Floats]:
        """The numbers in a block that must be finite for it to be saved."""
        floats, offset, modules = [], 0, _internals.layers_of(self._config)
        for name, layer in layers.items():
            spec, page = group.layers[name], layer[0]
            start, nbytes, dtype = _internals.floats_in_page(spec, modules.get(name), page)
            if (dtype := str(dtype).removeprefix("torch.")) in FLOAT_DTYPES:
                floats.append(Floats(offset + start, nbytes, dtype))
            offset += page.nbytes
        if page.device.type == "cpu":
            return floats
        # A processor could not read all that a GPU sends. But a NaN in one layer reaches all later
        # layers of its token, so the last layer shows it. A drafter's layer may follow that one.
        return floats[-2:] if fields.draft_model(self._config) else floats[-1:]

    def _connect(self, pool: str | None, size: int | None) -> Connection:
        def prepare(client: EngineClient) -> None:
            self.copier.prepare(client, wait=self._starting)

        name = f"vllm worker {self._rank}"
        return Connection(pool, name, size=size, logger=logger, on_attach=prepare)

    def _take_roles(self, roles: Roles) -> None:
        self._stored_groups = roles.stored_groups[self._rank]
        self._is_remote = self._rank in roles.remote_ranks
        if self._options.pool is None and roles.pool != self._connection.pool:
            self._connection.close()
            self._connection = self._connect(roles.pool, None)

    def _submit(self, copies: Sequence[Copy], queue: CopyQueue, *, valid: bool) -> None:
        tasks, samples = [], self.identity.pending_samples()
        for copy in copies:
            job = copy.job
            if not copy.groups:  # A replica of this rank stores its KV.
                self._ended.append((copy, None))
            elif valid and job.pool_epoch is not None and self.identity.allows(job.scope):
                tasks.append(Task(functools.partial(self._run, copy, samples)))
                self._tasks[job.number] = queue, tasks[-1]
                queue.submit(tasks[-1])
            else:
                self._ended.append((copy, self._drop(copy, "lost" if copy.is_load else "stale")))
        if self._options.synchronous:
            queue.wait(tasks, _SYNCHRONOUS_SECONDS)

    def _drain(self) -> None:
        """Cancel every copy, and return once nothing touches the KV tensors."""
        for queue, task in self._tasks.values():
            queue.cancel(task)
        for queue, task in self._tasks.values():
            queue.wait([task], _DRAIN_SECONDS)

    # On the two threads. A copy gives the first chunk that it could not move, or else None.

    def _run(self, copy: Copy, samples: Sequence[Sample], cancelled: threading.Event) -> None:
        stopped_at: int | None = 0
        try:
            if cancelled.is_set():
                stopped_at = 0 if copy.is_load else self._drop(copy, "reused")
            elif not all(sample.matches() for sample in samples):
                stopped_at = self._drop(copy, "lost" if copy.is_load else "stale")
            elif (client := self._client_for(copy.job)) is None:
                stopped_at = self._drop(copy, "lost" if copy.is_load else "no_pool")
            else:
                move = self._load if copy.is_load else self._save
                stopped_at = min(move(client, copy, cancelled), default=None)
                if stopped_at is None and (outgrown := copy.job.outgrown):
                    for part in self._block_bytes:
                        client.discard(*part.keys([outgrown]))
        except Exception as error:  # Any fault of the cache is a miss.
            log = logger.warning if isinstance(error, FAULTS) else logger.exception
            log("shmcache: a %s failed: %s", "load" if copy.is_load else "save", error)
            self._drop(copy, "error")
        finally:
            self._ended.append((copy, stopped_at))

    def _client_for(self, job: Job) -> EngineClient | None:
        """A client in the job's namespace, and in the very pool for which it was planned."""
        connection = self._connection

        def if_right(client: EngineClient) -> EngineClient | None:
            assert job.pool_epoch is not None
            if self._is_remote:  # Another node has a pool of its own.
                right_pool = not client.replaced()
            else:
                right_pool = client.pool_epoch.pool_id == job.pool_epoch.pool_id
            return client if right_pool and client.namespace == job.scope.namespace else None

        connection.use(Namespace(job.scope.namespace))
        if (client := connection.attempt(if_right, None)) is None:
            connection.refresh()  # The scheduler may have seen a new pool first.
            client = connection.attempt(if_right, None)
        return client

    def _load(self, client: EngineClient, copy: Copy, cancelled: threading.Event) -> Iterator[int]:
        for index, part, rows in self._parts(copy):
            table, began = _table(rows), time.perf_counter()
            keys = part.keys(copy.job.digests[rows.first : rows.end])
            loaded = self.copier.load(
                client, index, keys, table, after=copy.after, cancelled=cancelled
            )
            blocks = int(np.count_nonzero(table[:loaded] != SKIP))
            self._counters.add("loaded_bytes", blocks * self._block_bytes[part])
            self._counters.add("load_seconds", time.perf_counter() - began)
            if loaded < rows.chunks:
                self._counters.drop("lost", 0 if cancelled.is_set() else rows.chunks - loaded)
                yield rows.first + loaded

    def _save(self, client: EngineClient, copy: Copy, cancelled: threading.Event) -> Iterator[int]:
        job = copy.job
        assert job.pool_epoch is not None
        # Another node's pool has epochs of its own. A reset drains the saves before it clears it.
        epoch = (
            self._purges.epoch(client, job.first_step) if self._is_remote else job.pool_epoch.epoch
        )
        for index, part, rows in self._parts(copy):
            table, began = _table(rows), time.perf_counter()
            # The keys beyond the rows tell eviction how long the prompt is.
            keys = part.keys(job.digests if rows.chained else job.digests[rows.first : rows.end])
            start = rows.first if rows.chained else 0
            result = self.copier.save(
                *(client, index, keys, table),
                start=start,
                epoch=epoch,
                usage=job.usage if rows.chained else Usage.PLAIN,
                origin=job.origin,
                chained=rows.chained,
                after=copy.after,
                cancelled=cancelled,
            )
            chunk_bytes = table.shape[1] * self._block_bytes[part]
            self._counters.add("saved_bytes", result.copied * chunk_bytes)
            self._counters.add("save_seconds", time.perf_counter() - began)
            if (stop := result.present - start + rows.first) >= rows.end:
                continue
            if result.not_finite:
                reason = "not_finite"
                message = f"the KV of request {job.request_id} has a NaN or an infinity, so it is "
                self._connection.warn_once(reason, message + "not saved; the engine may be faulty")
            elif cancelled.is_set() or client.is_outdated(epoch, job.origin.tenant):
                reason = "reused" if cancelled.is_set() else "stale"
            else:
                reason = "no_parent" if stop < rows.first else "refused"
            self._counters.drop(reason, rows.end - max(stop, rows.first))
            yield stop

    def _drop(self, copy: Copy, reason: str) -> int:
        self._counters.drop(reason, sum(rows.chunks for *_, rows in self._parts(copy)))
        return 0

    def _parts(self, copy: Copy) -> list[tuple[int, ShardGroup, Rows]]:
        """The shard groups of a copy, each with its number in the copier and with its rows."""
        return [
            (index, part, rows)
            for group, rows in copy.job.all_rows
            for index, part in enumerate(self._block_bytes)
            if part.group == group and group in copy.groups
        ]


def _table(rows: Rows) -> BlockTable:
    return np.array(rows.blocks, dtype=np.int64).reshape(rows.chunks, -1)
