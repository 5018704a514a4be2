"""vLLM's real scheduler and the real connector and pool, around workers without a model.

A worker writes a value derived from the whole prefix, the layer and the shard at each position
that it computes, and checks every position that attention would read: so every loaded block.
"""

import copy
import pickle
import random
import time
from collections import Counter, deque
from dataclasses import dataclass
from unittest import mock

import numpy as np
import torch
from engines import engine_arguments
from tiny_models import VOCABULARY
from vllm import EngineArgs, SamplingParams
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.utils import KVOutputAggregator
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole
from vllm.platforms.cpu import CpuPlatform
from vllm.utils.hashing import sha256
from vllm.v1 import kv_cache_interface as kinds
from vllm.v1.core import single_type_kv_cache_manager as managers
from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.outputs import DraftTokenIds, KVConnectorOutput, ModelRunnerOutput
from vllm.v1.request import Request
from vllm.v1.structured_output import StructuredOutputManager

BLOCK = 4
CHUNK = 8
_SINCE_0_35 = hasattr(kinds, "ManagerConfig")
_WEIGHTS = np.random.default_rng(0).integers(1, 1 << 40, size=1 << 18)


@dataclass(frozen=True)
class Shape:
    windows: tuple = (None,)  # one cache group for each; None is full attention
    mla: bool = False
    tp: int = 1
    pp: int = 1
    async_scheduling: bool = False
    prefix_caching: bool = True
    drafts: int = 0  # speculative tokens a step, of which the seed rejects some
    policy: str = "fcfs"
    blocks: int = 40
    block: int = BLOCK
    step_tokens: int = 37
    max_tokens: int = 256
    layout: str = "LBHNC"

    def spec(self, window):
        sizes = {"block_size": self.block, "num_kv_heads": 1, "head_size": 2, "dtype": torch.int32}
        if self.mla:
            return kinds.MLAAttentionSpec(**sizes, max_tp_shards=1)
        if _SINCE_0_35:
            return kinds.AttentionSpec(**sizes)
        if window:
            return kinds.SlidingWindowSpec(**sizes, sliding_window=window)
        return kinds.FullAttentionSpec(**sizes)

    def group(self, layers, window=None, spec=None):
        spec = spec or self.spec(window)
        if not _SINCE_0_35:
            return kinds.KVCacheGroupSpec(layers, spec)
        manager = managers.SlidingWindowManager if window else managers.FullAttentionManager
        policy = kinds.ManagerConfig(manager, manager.Params(*[window] if window else []))
        specs = dict.fromkeys(layers, spec)
        return kinds.KVCacheGroup(specs, policy, self.block, unprojected_specs=(spec,))

    def kv_config(self, stage):
        """Two layers a group, but for windowed groups, which only the last stage has."""
        groups = [
            self.group(
                [f"{stage}.{group}.{n}" for n in range(2) if not window or stage == self.pp - 1],
                window,
            )
            for group, window in enumerate(self.windows)
        ]
        replicas = self.tp if self.mla else 1
        return kinds.KVCacheConfig(
            self.blocks, [], groups, kv_cache_layout=self.layout, kv_tp_replicas=replicas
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
    config.scheduler_config.max_num_seqs = 6
    config.scheduler_config.policy = shape.policy
    config.cache_config.block_size = shape.block
    config.cache_config.num_gpu_blocks = shape.blocks
    config.cache_config.enable_prefix_caching = shape.prefix_caching
    config.parallel_config.tensor_parallel_size = shape.tp
    config.parallel_config.pipeline_parallel_size = shape.pp
    config.parallel_config.world_size = shape.tp * shape.pp
    return config


class Worker:
    def __init__(self, config, shape, rank):
        config = copy.copy(config)
        config.parallel_config = copy.copy(config.parallel_config)
        config.parallel_config.rank = rank
        self.shape, self.place = shape, divmod(rank, shape.tp)
        kv_config = shape.kv_config(self.place[0])
        # The groups overlay one memory, as in vLLM, so a stray block harms another group.
        memory = torch.zeros(2, shape.blocks, 1, shape.block, 2, dtype=torch.int64)
        self._slots = memory.numpy().reshape(2, -1, 2)
        self._groups = [i for i, g in enumerate(kv_config.kv_cache_groups) if g.layer_names]
        shard = rank - rank % kv_config.kv_tp_replicas
        self._marks = np.arange(4).reshape(2, 1, 2) + 100 * shard
        self.connector = KVConnectorFactory.create_connector(
            config, KVConnectorRole.WORKER, kv_config
        )
        layers = [name for group in kv_config.kv_cache_groups for name in group.layer_names]
        self.connector.register_kv_caches({name: memory[int(name[-1])] for name in layers})
        self.side = self.connector._worker
        self.held = deque()

    def hold_copies(self):
        """From now on a copy runs only in `release`, or when the engine's thread waits for it."""
        self.side._thread.start = lambda: None
        self.side._queue = type("Held", (), {"put": self.held.append})
        end = self.side._end

        def end_after_running(tasks):
            while any(not task.done.is_set() for task in tasks):
                self.release(1)
            end(tasks)

        self.side._end = end_after_running

    def release(self, count):
        for _ in range(min(count, len(self.held))):
            self.side._run(self.held.popleft(), self.side._link)

    def step(self, plan, work):
        connector = self.connector
        connector.handle_preemptions(plan)
        connector.bind_connector_metadata(plan)
        for request in work:
            self.forward(*request)
        connector.start_load_kv(None)
        connector.wait_for_save()
        results = connector.get_transfer_results(set())
        output = KVConnectorOutput(
            finished_recving=results.finished_recving,
            failed_recving=results.failed_recving,
            kv_connector_stats=connector.get_kv_connector_stats(),
            kv_connector_worker_meta=connector.build_connector_worker_meta(),
        )
        connector.clear_connector_metadata()
        return output

    def forward(self, values, tables, begin, end, rejected):
        for group in self._groups:
            window, block = self.shape.windows[group], self.shape.block
            first = max(0, begin - window + 1) if window else 0
            positions = np.arange(first, end)
            slots = tables[group][positions // block] * block + positions % block
            expected = values[first:end, None] + self._marks + 10 * group
            expected[:, end - first - rejected :] = -1
            self._slots[:, slots[begin - first :]] = expected[:, begin - first :]
            assert (self._slots[:, slots] == expected).all(), "attention would read wrong KV"


class Simulation:
    """One engine. With `late`, copies run when the seed says; without, on their real threads."""

    def __init__(self, config, shape, *, late=True, seed=0):
        self.shape, self.rng, self.late = shape, random.Random(seed), late
        self.workers = [Worker(config, shape, rank) for rank in range(shape.tp * shape.pp)]
        self.scheduler = (AsyncScheduler if shape.async_scheduling else Scheduler)(
            config, shape.kv_config(0), StructuredOutputManager(config), block_size=shape.block
        )
        self.scheduler.connector.set_xfer_handshake_metadata_pp_aware(
            {worker.place: worker.connector.get_handshake_metadata() for worker in self.workers}
        )
        self.side = self.scheduler.connector._scheduler
        for worker in self.workers if late else ():
            worker.hold_copies()
        init_none_hash(sha256)
        self.hasher = get_request_block_hasher(shape.block, sha256)
        self.counts = Counter()
        self.live = {}  # by request: its tokens, those it will generate included, and their KV
        self.after_schedule = lambda plan: None
        self.scheduler.make_stats = lambda _, stats, *__, **___: self.counts.update(
            stats.data if stats else {}
        )
        self._aggregator = KVOutputAggregator(len(self.workers))
        self._depth = shape.pp + shape.async_scheduling
        self._in_flight = deque()
        self._positions = {}  # by request; with drafts in flight the scheduler only guesses these

    def add(self, tokens, new_tokens=1, *, variant=0, sampling=None, **extras):
        """`variant` stands for whatever in `extras` changes the KV. Returns prompt and answer."""
        self.counts["requests"] += 1
        name = str(self.counts["requests"])
        sampling = SamplingParams(max_tokens=new_tokens, ignore_eos=True, **sampling or {})
        request = Request(name, list(tokens), sampling, None, block_hasher=self.hasher, **extras)
        self.scheduler.add_request(request)
        tokens = list(tokens)
        for _ in range(new_tokens + 3 * self.shape.drafts + 3):
            tokens.append((tokens[-1] * 31 + len(tokens)) % VOCABULARY)
        self.live[name] = tokens, np.cumsum((np.array(tokens) + 1) * _WEIGHTS[: len(tokens)])
        self.live[name][1][:] += variant << 50
        return tokens[: len(request.prompt_token_ids) + new_tokens]

    def step(self, *, release=None):
        scheduler = self.scheduler
        if scheduler.has_requests():
            output = scheduler.schedule()
            self.after_schedule(output.kv_connector_metadata)
            self._in_flight.append((output, self._execute(output)))
        for worker in self.workers if self.late else ():
            worker.release(self.rng.choice([0, 0, 0, 1, 5]) if release is None else release)
        if self._in_flight and (
            len(self._in_flight) >= self._depth or not scheduler.has_requests()
        ):
            for outputs in scheduler.update_from_output(*self._in_flight.popleft()).values():
                self.counts.update(str(o.finish_reason) for o in outputs.outputs if o.finished)
            if self.shape.drafts and not self.shape.async_scheduling:
                names = [request.request_id for request in scheduler.running]
                drafts = [[0] * self.shape.drafts for _ in names]
                scheduler.update_draft_token_ids(DraftTokenIds(names, drafts))
        for name in self.live.keys() - scheduler.requests.keys():
            del self.live[name]
            self._positions.pop(name, None)

    def drain(self):
        give_up = time.monotonic() + 120
        while self.scheduler.has_requests() or self._in_flight:
            assert time.monotonic() < give_up, "the engine is stuck"
            self.step(release=100)

    def run(self, tokens, new_tokens=1, **extras):
        """One request with an empty local cache. Returns how many tokens came from the pool."""
        before = self.counts["hit_tokens"]
        assert self.scheduler.reset_prefix_cache()
        self.add(tokens, new_tokens, **extras)
        self.drain()
        return self.counts["hit_tokens"] - before

    def close(self):
        self.scheduler.connector.shutdown()
        for worker in self.workers:
            worker.connector.shutdown()

    def _execute(self, output):
        assert not output.has_sync_kv_loads
        self.counts["preemptions"] += len(output.preempted_req_ids)
        for name in output.preempted_req_ids:
            self._positions.pop(name, None)
        work, sampled = [], []
        for name, count in output.num_scheduled_tokens.items():
            request, (tokens, values) = self.scheduler.requests[name], self.live[name]
            begin = self._positions.get(name, request.num_computed_tokens - count)
            drafts = len(output.scheduled_spec_decode_tokens.get(name, ()))
            end, rejected = begin + count, self.rng.randint(0, drafts)
            self._positions[name] = end - rejected
            self.counts["rejected_drafts"] += rejected
            tables = [np.array(t) for t in self.scheduler.kv_cache_manager.get_block_ids(name)]
            work.append((values, tables, begin, end, rejected))
            answer = tokens[end - drafts : end - rejected + 1]
            sampled.append([] if request.is_prefill_chunk else answer)
        plan = output.kv_connector_metadata
        if not self.late:
            plan = pickle.loads(pickle.dumps(plan))
        names = list(output.num_scheduled_tokens)
        fields = {"req_ids": names, "sampled_token_ids": sampled}
        if not _SINCE_0_35:
            fields["req_id_to_index"] = {name: i for i, name in enumerate(names)}
        result = self._aggregator.aggregate(
            [
                ModelRunnerOutput(**fields, kv_connector_output=w.step(plan, work))
                for w in self.workers
            ]
        )
        self.counts["failed_loads"] += len(result.kv_connector_output.failed_recving)
        return result
