"""The engines of one host, with each kind of cache. Every copy ends within a step of its plan."""

import os
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import partial

from simulated_groups import Idle
from simulation import BareWorker, Shape, Simulation, Worker, make_config
from vllm.config import KVTransferConfig
from vllm.v1.kv_cache_interface import KVCacheTensor
from vllm.v1.outputs import KVConnectorOutput
from vllm.v1.simple_kv_offload.metadata import INVALID_JOB_ID, SimpleCPUOffloadWorkerMetadata

import shmcache
from bench.integrations.scale.traffic import SCALE
from bench.integrations.vllm_traffic import OffloadingWorker

#: This is about what an 80 GB GPU holds beside an 8B model.
ENGINE_TOKENS = 450_000 // SCALE
BLOCK, CHUNK = 128 // SCALE, 256 // SCALE
#: The smallest slot of a pool. It is also what vLLM's offloaders are told that a block takes.
PAGE = 4096


class ShapeWithTensors(Shape):
    """vLLM's offloaders take the size of a block from the tensors."""

    def kv_config(self, stage=None):
        config = super().kv_config(stage)
        tensor = KVCacheTensor(self.blocks * PAGE, config.kv_cache_groups[0].layer_names, 0, PAGE)
        return replace(config, kv_cache_tensors=[tensor])


ENGINE = ShapeWithTensors(
    (Idle(),),
    block=BLOCK,
    blocks=ENGINE_TOKENS // BLOCK,
    width=PAGE // (2 * 8 * CHUNK),
    step_tokens=16384 // SCALE,
    max_tokens=ENGINE_TOKENS - CHUNK,
    max_requests=128,
)


class SimpleWorker(BareWorker):
    """Reports each copy of `SimpleCPUOffloadConnector` in the next step, and moves nothing."""

    loading, storing = (), INVALID_JOB_ID

    def step(self, output, plan, work):
        report = None
        if self.storing != INVALID_JOB_ID:
            report = SimpleCPUOffloadWorkerMetadata({self.storing: 1})
        loaded = set(self.loading)
        self.loading = list(plan.load_event_to_reqs.get(plan.load_event, ()))
        self.storing = plan.store_event
        return KVConnectorOutput(finished_recving=loaded, kv_connector_worker_meta=report)


@contextmanager
def _engines(config, count, worker, shape=ENGINE):
    with ExitStack() as stack:
        start = partial(Simulation, config, shape, worker=worker)
        yield [stack.enter_context(closing(start())) for _ in range(count)]


def no_cache(model, count, tokens):
    return _engines(make_config(model, None, ENGINE), count, BareWorker)


def _private(connector, worker, model, count, tokens, **settings):
    settings["cpu_bytes_to_use"] = tokens // count // BLOCK * PAGE
    transfer = KVTransferConfig(
        kv_connector=connector, kv_role="kv_both", kv_connector_extra_config=settings
    )
    return _engines(make_config(model, None, ENGINE, kv_transfer_config=transfer), count, worker)


def _create_pool(name, room):
    """Beside chunks as small as these the index is large, so it comes on top of `room`.

    A pool's size is a multiple of 2 MiB, so at the default sizes its room is off by up to 2%.
    """
    size = room + (4 << 20)
    for _ in range(4):  # The index grows with the pool, so each try comes closer.
        with shmcache.create(name, size=size, min_chunk=PAGE) as cache:
            size += room - cache.stats().capacity_bytes
        shmcache.destroy(name)
    shmcache.create(name, size=size, min_chunk=PAGE).close()


@contextmanager
def pool(model, count, tokens, shape=ENGINE, **options):
    _create_pool(name := f"bench-scale-{os.getpid()}", tokens // CHUNK * PAGE)
    try:
        config = make_config(model, name, shape, {"chunk_tokens": CHUNK} | options)
        with _engines(config, count, Worker, shape) as engines:
            for engine in engines:
                engine.run([1])  # This waits for the hash of its weights.
            yield engines
    finally:
        shmcache.destroy(name)


# By default it would not keep answers, which the next turns hold.
_offloading = partial(_private, "OffloadingConnector", OffloadingWorker, offload_prompt_only=False)

SYSTEMS = {
    "none": no_cache,
    "shmcache": pool,
    "offloading-lru": partial(_offloading, eviction_policy="lru"),
    "offloading-arc": partial(_offloading, eviction_policy="arc"),
    "simple-lazy": partial(_private, "SimpleCPUOffloadConnector", SimpleWorker, lazy_offload=True),
}
