"""vLLM's real scheduler and the real connector and pool, around workers without a model.

`simulated_groups` has the layers, which check every byte that a real one would read.
"""

import copy
import dataclasses
import itertools
import pickle
import random
import time
from collections import Counter, deque
from dataclasses import dataclass
from unittest import mock

import numpy as np
import torch
from engines import engine_arguments
from simulated_groups import SINCE_0_35, SINCE_0_36, Full, Idle, Pages, State, Work
from tiny_models import VOCABULARY
from vllm import EngineArgs, SamplingParams
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.utils import KVOutputAggregator
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole
from vllm.model_executor.model_loader.reload import record_metadata_for_reloading
from vllm.platforms.cpu import CpuPlatform
from vllm.utils.hashing import sha256
from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.outputs import DraftTokenIds, KVConnectorOutput, ModelRunnerOutput
from vllm.v1.request import Request
from vllm.v1.structured_output import StructuredOutputManager

import shmcache
from shmcache.integrations.vllm._messages import WorkerMetadata

BLOCK = 4
CHUNK = 8
_OUTPUT_FIELDS = {field.name for field in dataclasses.fields(ModelRunnerOutput) if field.init}
_WEIGHTS = np.random.default_rng(0).integers(1, 1 << 30, size=1 << 18)


@dataclass(frozen=True)
class Shape:
    groups: tuple = (Full(),)
    mla: bool = False
    tp: int = 1
    pp: int = 1
    dcp: int = 1
    replicas: int = 1  # So many neighbouring ranks have the same KV heads.
    heads: int = 0  # These KV heads are divided among the ranks. With 0, each rank has one.
    async_scheduling: bool = False
    prefix_caching: bool = True
    match_unit: int | None = None  # This is vLLM's prefix_match_unit.
    retention: int | None = 0  # This is vLLM's prefix_cache_retention_interval.
    drafts: int = 0  # A step has so many speculative tokens, of which the seed rejects some.
    policy: str = "fcfs"
    blocks: int = 40
    block: int = BLOCK
    width: int = 2  # A token takes so many words of 8 bytes in each layer.
    step_tokens: int = 37
    max_tokens: int = 256
    max_requests: int = 6
    layout: str = "LBHNC"

    @property
    def rank_heads(self):
        return max(1, self.heads // self.tp)

    def kv_config(self, stage=None):
        """A pipeline stage's, or the scheduler's. vLLM's own planner would fill in the same."""
        stages = range(self.pp)
        config = self._kv_config(stages if stage is None and SINCE_0_36 else [stage or 0])
        if SINCE_0_36:
            whole = self._kv_config(stages)
            config.global_kv_cache_groups = tuple(whole.kv_cache_groups)
            config.needs_kv_cache_zeroing = whole.has_mamba_layers
        return config

    def _kv_config(self, stages):
        """A group has two layers in each stage, except that windows are only in the last."""
        groups = [
            kind.describe(
                self,
                [
                    f"{stage}.{index}.{layer}"
                    for stage in stages
                    for layer in range(2)
                    if kind.in_every_stage or stage == self.pp - 1
                ],
            )
            for index, kind in enumerate(self.groups)
        ]
        return KVCacheConfig(
            self.blocks,
            [],
            groups,
            self.retention,
            kv_cache_layout=self.layout,
            kv_tp_replicas=self.tp if self.mla and self.dcp == 1 else 1,
        )


def make_config(model, pool, shape, options=None, **overrides):
    options = {"chunk_tokens": CHUNK} | (options or {})
    if shape.drafts:
        overrides["speculative_config"] = {
            "method": "ngram",
            "num_speculative_tokens": shape.drafts,
        }
    arguments = EngineArgs(**engine_arguments(model, pool, options, **overrides))
    # No model runs here, so what the CPU platform can and cannot do is beside the point.
    with mock.patch.object(CpuPlatform, "check_and_update_config"):
        config = arguments.create_engine_config()
    config.model_config.max_model_len = shape.max_tokens
    config.scheduler_config.async_scheduling = shape.async_scheduling
    config.scheduler_config.max_num_batched_tokens = shape.step_tokens
    config.scheduler_config.max_num_scheduled_tokens = shape.step_tokens
    config.scheduler_config.max_num_seqs = shape.max_requests
    config.scheduler_config.policy = shape.policy
    config.cache_config.block_size = shape.block
    config.cache_config.prefix_match_unit = shape.match_unit
    config.cache_config.num_gpu_blocks = shape.blocks
    config.cache_config.enable_prefix_caching = shape.prefix_caching
    if State() in shape.groups and not SINCE_0_35:
        config.cache_config.mamba_cache_mode = "align"
    config.parallel_config.tensor_parallel_size = shape.tp
    config.parallel_config.pipeline_parallel_size = shape.pp
    config.parallel_config.decode_context_parallel_size = shape.dcp
    config.parallel_config.world_size = shape.tp * shape.pp
    return config


def ours(connector):
    """The ShmCacheConnector that is, or is a child of, this connector. None if there is none."""
    children = getattr(connector, "_connectors", [connector])
    return next((one for one in children if type(one).__name__ == "ShmCacheConnector"), None)


def warning_in(pool):
    """What `stats` warns of for the engines of this pool."""
    with shmcache.attach(pool) as cache:
        return " ".join(space.fields.get("_warning", "") for space in cache.stats().namespaces)


class HeldQueue:
    """Runs a copy only in `release`, or when the engine's thread waits for it."""

    def __init__(self, name):
        self.tasks = deque()

    def submit(self, task):
        self.tasks.append(task)

    def cancel(self, task):
        task.cancelled.set()
        if task in self.tasks:
            self.tasks.remove(task)
            task.run()

    def wait(self, tasks, seconds):
        while not all(task.done.is_set() for task in tasks):
            self.release(1)

    def release(self, count):
        for _ in range(min(count, len(self.tasks))):
            self.tasks.popleft().run()

    def close(self):
        assert not self.tasks


class Model(torch.nn.Module):
    """Weights that no simulated layer reads, for the connector to watch."""

    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Module()
        self.layer.weight = torch.nn.Parameter(torch.zeros(1 << 15), requires_grad=False)
        record_metadata_for_reloading(self)

    def load_weights(self, weights):
        self.layer.weight.data.copy_(weights)


class Worker:
    def __init__(self, config, shape, rank, late):
        config = copy.copy(config)
        config.parallel_config = copy.copy(config.parallel_config)
        config.parallel_config.rank = rank
        self.model, config.compilation_config = Model(), copy.copy(config.compilation_config)
        layers = config.compilation_config.static_forward_context
        config.compilation_config.static_forward_context = layers | {"model": self.model.layer}
        self.shape, self.rank, self.place = shape, rank, divmod(rank, shape.tp)
        kv_config = shape.kv_config(self.place[0])
        # The groups overlay one memory, as in vLLM, so a stray block harms another group.
        sizes = {"L": 2, "B": shape.blocks, "H": shape.rank_heads, "N": shape.block}
        memory = torch.zeros([sizes.get(axis, shape.width) for axis in shape.layout], dtype=int)
        self.memory = memory.permute([shape.layout.index(axis) for axis in "LBHNC"])
        self._groups = [i for i, g in enumerate(kv_config.kv_cache_groups) if g.layer_names]
        head = rank - rank % max(kv_config.kv_tp_replicas, shape.replicas)
        head = rank * shape.heads // shape.tp if shape.heads else head
        self._marks = np.arange(2 * shape.width).reshape(2, 1, -1) % 5 + 100 * head
        self.late, self.queues = late, []  # With `late`, the loads' queue and then the saves'.
        self.connector = self.connect(config, kv_config)
        self.side = getattr(ours(self.connector), "_worker", None)

    def connect(self, config, kv_config):
        connector = KVConnectorFactory.create_connector(config, KVConnectorRole.WORKER, kv_config)
        if self.late and ours(connector):
            ours(connector)._make_queue = self._held_queue
        layers = [name for group in kv_config.kv_cache_groups for name in group.layer_names]
        connector.register_kv_caches({name: self.memory[int(name[-1])] for name in layers})
        return connector

    @property
    def held(self):
        return sum(len(queue.tasks) for queue in self.queues)

    def release(self, loads, saves):
        for queue, count in zip(self.queues, (loads, saves), strict=False):
            queue.release(count)

    def step(self, output, plan, work):
        connector = self.connector
        # Model Runner V2 zeroes new blocks before it calls the connector.
        self.memory.numpy()[:, output.new_block_ids_to_zero or []] = 0
        self.copy_blocks(output)
        connector.handle_preemptions(plan)
        connector.bind_connector_metadata(plan)
        self.forward(work)
        connector.start_load_kv(None)
        connector.wait_for_save()
        results = connector.get_transfer_results(output.finished_req_ids)
        reply = KVConnectorOutput(
            finished_recving=results.finished_recving,
            failed_recving=results.failed_recving,
            kv_connector_stats=connector.get_kv_connector_stats(),
            kv_connector_worker_meta=connector.build_connector_worker_meta(),
        )
        connector.clear_connector_metadata()
        return reply

    def copy_blocks(self, output):
        for source, target in output.kv_cache_block_copies or ():
            self.memory[:, target] = self.memory[:, source]

    def forward(self, work):
        memory, dcp = self.memory.numpy(), self.shape.dcp
        for share, head in itertools.product(work, range(self.shape.rank_heads)):
            for index in self._groups if share.tables else ():
                marks = self._marks + 10 * index + 100 * head
                pages = Pages(memory[:, :, head], share.tables[index], marks, dcp, self.rank % dcp)
                self.shape.groups[index].forward(pages, share)

    def _held_queue(self, name):
        self.queues.append(HeldQueue(name))
        return self.queues[-1]


class BareWorker(Worker):
    """The worker of an engine that has no connector."""

    def connect(self, config, kv_config):
        return None

    def step(self, output, plan, work):
        self.copy_blocks(output)
        self.forward(work)
        return KVConnectorOutput()


class Simulation:
    """One engine. With `late`, copies run when the seed says; without, on their real threads."""

    def __init__(self, config, shape, *, late=True, seed=0, worker=Worker):
        self.shape, self.rng, self.late = shape, random.Random(seed), late
        self.workers, self.scheduler = [], None
        block = shape.block * shape.dcp
        try:
            self.workers += (
                worker(config, shape, rank, late) for rank in range(shape.tp * shape.pp)
            )
            self.scheduler = (AsyncScheduler if shape.async_scheduling else Scheduler)(
                config,
                shape.kv_config(),
                StructuredOutputManager(config),
                block_size=block,
                hash_block_size=shape.match_unit,
            )
            self.handshake()
        except BaseException:
            # A real engine's workers exit now. Left open, ours would make their pool again.
            self.close()
            raise
        init_none_hash(sha256)
        self.hasher = get_request_block_hasher(shape.match_unit or block, sha256)
        self.counts = Counter()
        self.live = {}  # For each request: its tokens, with those it will generate, and their KV.
        self.answers = {}  # The kv_transfer_params of the responses that had some.
        self.after_schedule = lambda plan: None
        self.scheduler.make_stats = lambda _, stats, *__, **___: self._count(stats)
        self._aggregator = KVOutputAggregator(len(self.workers))
        self._depth = shape.pp + shape.async_scheduling
        self._in_flight = deque()
        self._loads = deque(maxlen=100)  # These are the numbers of the latest that have not failed.
        self._positions = {}  # With drafts in flight, the scheduler only guesses these.

    @property
    def side(self):
        return ours(self.scheduler.connector)._scheduler

    @property
    def cache(self):
        """The scheduler's client in the namespace that the engine writes."""
        return self.side.connection.client()

    @property
    def free_blocks(self):
        return self.scheduler.kv_cache_manager.block_pool.get_num_free_blocks()

    def stats(self):
        return self.cache.stats().as_dict()

    def is_idle(self):
        """Whether the connector has nothing left of any request, on either side."""
        return all(side.is_idle() for side in (self.side, *(one.side for one in self.workers)))

    def watch_loads(self, action=lambda load: None):
        """Returns a list that will hold the length of each load, in chunks."""
        lengths = []

        def watch(plan):
            for load in plan.loads:
                lengths.append(len(load.digests))
                action(load)

        self.after_schedule = watch
        return lengths

    def handshake(self):
        connectors = {one.place: one.connector for one in self.workers if one.connector}
        metadata = {place: one.get_handshake_metadata() for place, one in connectors.items()}
        if any(metadata.values()):
            self.scheduler.connector.set_xfer_handshake_metadata_pp_aware(metadata)

    def add(
        self, tokens, new_tokens=1, *, variant=0, sampling=None, params=None, stops=False, **extras
    ):
        """`variant` stands for whatever in `extras` changes the KV. Returns prompt and answer.

        If it `stops`, the answer ends with a stop token, which the scheduler cannot foresee.
        """
        self.counts["requests"] += 1
        name = str(self.counts["requests"])
        prompt, tokens, sampling = list(tokens), list(tokens), dict(sampling or {})
        for _ in range(new_tokens + 3 * self.shape.drafts + 3):
            tokens.append((tokens[-1] * 31 + len(tokens)) % VOCABULARY)
        if stops:
            sampling["stop_token_ids"] = [stop := tokens[len(prompt) + new_tokens - 1]]
            new_tokens = tokens.index(stop, len(prompt)) - len(prompt) + 1
        sampling = SamplingParams(max_tokens=new_tokens + 9 * stops, ignore_eos=True, **sampling)
        sampling.extra_args = params and {"kv_transfer_params": params}
        request = Request(name, prompt, sampling, None, block_hasher=self.hasher, **extras)
        self.scheduler.add_request(request)
        self.live[name] = tokens, np.cumsum((np.array(tokens) + 1) * _WEIGHTS[: len(tokens)])
        self.live[name][1][:] += variant << 55
        return tokens[: len(request.prompt_token_ids) + new_tokens]

    def step(self, *, release=None):
        """`release` is how many loads and how many saves each worker runs after the step.

        The empty steps in which an idle engine has its weights checked are taken first.
        """
        connector = ours(self.scheduler.connector)
        identity = connector and connector._scheduler and connector._scheduler.identity
        for _ in range(self._depth + 1 if identity and self.scheduler.requests else 0):
            if not identity._awaits_check() or self.scheduler.running:
                break
            self._step(0)
        self._step(release)

    def _step(self, release):
        scheduler = self.scheduler
        if scheduler.has_requests():
            output = scheduler.schedule()
            self.after_schedule(output.kv_connector_metadata)
            self._in_flight.append((output, self._execute(output)))
        for worker in self.workers if self.late else ():
            counts = self.rng.choices([0, 0, 0, 1, 5], k=2) if release is None else [release] * 2
            worker.release(*counts)
        if self._in_flight and (
            len(self._in_flight) >= self._depth or not scheduler.has_requests()
        ):
            for outputs in scheduler.update_from_output(*self._in_flight.popleft()).values():
                for one in outputs.outputs:
                    self.counts.update([str(one.finish_reason)] if one.finished else [])
                    if one.kv_transfer_params:
                        self.answers[one.request_id] = one.kv_transfer_params
            if self.shape.drafts and not self.shape.async_scheduling:
                names = [request.request_id for request in scheduler.running]
                drafts = [[0] * self.shape.drafts for _ in names]
                scheduler.update_draft_token_ids(DraftTokenIds(names, drafts))
        for name in self.live.keys() - scheduler.requests.keys():
            del self.live[name]
            self._positions.pop(name, None)

    def supply(self, rank, name, begin):
        """Write a request's KV from `begin` on, as another connector's load does."""
        request, manager = self.scheduler.requests[name], self.scheduler.kv_cache_manager
        tables = [np.array(table) for table in manager.get_block_ids(name)]
        work = Work(self.live[name][1], tables, begin, request.num_tokens, 0, request)
        self.workers[rank].forward([work])

    def steps(self, count, *, release):
        for _ in range(count):
            self.step(release=release)

    def drain(self):
        give_up = time.monotonic() + 60
        while self.scheduler.has_requests() or self._in_flight:
            assert time.monotonic() < give_up, "the engine is stuck"
            computed = self.counts["computed_tokens"]
            self.step(release=100)
            if computed == self.counts["computed_tokens"] and self.scheduler.requests:
                time.sleep(0.0002)  # Like vLLM's own loop, it lets other threads work.

    def run(self, tokens, new_tokens=1, **extras):
        """One request with an empty local cache. Returns how many tokens came from the pool."""
        before = self.counts["hit_tokens"]
        assert self.scheduler.reset_prefix_cache()
        self.add(tokens, new_tokens, **extras)
        self.drain()
        return self.counts["hit_tokens"] - before

    def close(self):
        for side in (self.scheduler, *self.workers):
            if side and side.connector:
                side.connector.shutdown()

    def _count(self, stats):
        # A MultiConnector nests them.
        stats = stats and stats.data.get("ShmCacheConnector", stats)
        if stats and ours(self.scheduler.connector):
            self.counts.update(stats.data)

    def _execute(self, output):
        assert not output.has_sync_kv_loads
        counts, manager = self.counts, self.scheduler.kv_cache_manager
        counts["preemptions"] += len(output.preempted_req_ids)
        counts["computed_tokens"] += output.total_num_scheduled_tokens
        counts["steps" if output.total_num_scheduled_tokens else "empty_steps"] += 1
        used = self.shape.blocks - 1 - self.free_blocks
        counts["peak_blocks"] = max(counts["peak_blocks"], used)
        for name in output.preempted_req_ids:
            self._positions.pop(name, None)
        work, sampled, idle = [], [], self.shape.groups == (Idle(),)
        for name, count in output.num_scheduled_tokens.items():
            request, (tokens, values) = self.scheduler.requests[name], self.live[name]
            begin = self._positions.get(name, request.num_computed_tokens - count)
            drafts = len(output.scheduled_spec_decode_tokens.get(name, ()))
            end, rejected = begin + count, self.rng.randint(0, drafts)
            goes_on, self._positions[name] = name in self._positions, end - rejected
            counts["rejected_drafts"] += rejected
            tables = [] if idle else [np.array(table) for table in manager.get_block_ids(name)]
            work.append(Work(values, tables, begin, end, rejected, request, drafts, goes_on))
            answer = tokens[end - drafts : end - rejected + 1]
            sampled.append([] if request.is_prefill_chunk else answer)
        plan = output.kv_connector_metadata
        if not self.late:
            plan = pickle.loads(pickle.dumps(plan))
        names = list(output.num_scheduled_tokens)
        fields = {"req_ids": names, "sampled_token_ids": sampled}
        if "req_id_to_index" in _OUTPUT_FIELDS:
            fields["req_id_to_index"] = {name: i for i, name in enumerate(names)}
        result = self._aggregator.aggregate(
            [
                ModelRunnerOutput(**fields, kv_connector_output=one.step(output, plan, work))
                for one in self.workers
            ]
        )
        self._loads.extend(job.number for job in getattr(plan, "loads", ()))
        if isinstance(
            report := result.kv_connector_output.kv_connector_worker_meta, WorkerMetadata
        ):
            failed = set(self._loads).intersection(number for number, _ in report.shortfalls)
            counts["failed_loads"] += len(failed)
            self._loads = deque((one for one in self._loads if one not in failed), 100)
        return result
