"""vLLM's real GPU worker with a hybrid model, whose blocks vLLM zeroes, and with a CUDA graph.

Its KV cache has a fixed size. It is then one storage, as in vLLM 0.33, and the connector exists
before the graph is captured.
"""

import threading

import pytest
import stand_in
import torch
from engines import CHUNK, Engine, assert_same_output, core_of, greedy
from gpu_workers import (
    LENGTH,
    SMALL,
    Oracle,
    beside_a_stalled_save,
    check,
    check_interruption,
    check_round_trip,
    control,
    runner_of,
    sleep_and_wake,
    storages,
)
from model_families import write_family
from support import eventually
from tiny_models import new_prompt

import shmcache
from shmcache._device import registration

GRAPH = {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY", "cudagraph_capture_sizes": [1]}
_steps_within_capture = []


def _pin_within_the_capture():
    """As with a very large pool, start-up has no time to pin, and a thread does it meanwhile."""
    registration.START_UP_SECONDS = 0
    capturing = threading.Event()
    run, end = registration.Registration._run, torch.cuda.CUDAGraph.capture_end

    def end_after_a_step(graph):
        if not capturing.is_set():
            with stand_in.counting() as calls:
                before = stand_in.counts()["cuMemHostRegister"]
                capturing.set()
                eventually(lambda: stand_in.counts()["cuMemHostRegister"] > before, 60)
            _steps_within_capture.append(calls["cuMemHostRegister"])
        end(graph)

    registration.Registration._run = lambda self: (capturing.wait(), run(self))
    torch.cuda.CUDAGraph.capture_end = end_after_a_step


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_family(tmp_path_factory.mktemp("model"), "lfm2")


@pytest.fixture(scope="module")
def oracle(model):
    return Oracle(model)


@pytest.fixture(scope="module")
def engine(model, module_pool):
    settings = {"enable_prefix_caching": True, "enable_sleep_mode": True, **SMALL}
    settings |= {"enforce_eager": False, "compilation_config": GRAPH}
    settings |= {"kv_cache_memory_bytes": 4 << 20, "before_start": _pin_within_the_capture}
    with Engine(model, module_pool, **settings) as engine:
        yield engine


@pytest.fixture(autouse=True)
def rules_hold(engine):
    yield
    assert engine.call(control, "take_violations") == []


def pinned_bytes(pool):
    with shmcache.attach(pool) as cache:
        return max(client.device_registered_bytes for client in cache.stats().clients)


def _start_up_facts(llm):
    return runner_of(llm).kv_cache_config.needs_kv_cache_zeroing, _steps_within_capture


def test_a_graph_that_was_captured_while_the_pool_was_pinned_decodes_a_hit(engine, oracle):
    zeroes_blocks, (steps,) = engine.call(_start_up_facts)
    assert (zeroes_blocks, steps > 0, engine.call(storages)) == (True, True, 1)
    check_round_trip(engine, oracle)
    assert engine.call(control, "counts")["cuGraphLaunch"] >= 2


def _reset_and_serve_another(llm, resume):
    """Every free block is zeroed, as in a busy engine, so the save needs its own held."""
    assert llm.reset_prefix_cache()
    pool = core_of(llm).scheduler.kv_cache_manager.block_pool
    free = pool.free_block_queue.get_all_free_blocks()
    for layer in runner_of(llm).kv_caches:
        assert len(layer) == pool.num_gpu_blocks
        layer[[block.block_id for block in free]] = 0
    llm.generate([{"prompt_token_ids": [1, 2, 3]}], greedy(1), use_tqdm=False)


def test_a_save_stays_in_the_background_and_survives_a_reset(engine, oracle):
    tokens = new_prompt(LENGTH)
    results = engine.call(beside_a_stalled_save, tokens, _reset_and_serve_another)
    assert_same_output(results, oracle(tokens))
    assert check(engine, oracle, tokens) == CHUNK


def _pause_and_resume(llm, resume):
    core_of(llm).pause_scheduler(mode="keep")
    core_of(llm).resume_scheduler()


@pytest.mark.parametrize("action", [_pause_and_resume, sleep_and_wake])
def test_the_engine_can_be_stopped_with_a_save_in_flight(engine, oracle, action):
    check_interruption(engine, oracle, action)


def test_a_pool_that_appears_after_the_capture_is_pinned_and_hits(engine, oracle, module_pool):
    shmcache.destroy(module_pool)
    shmcache.create(module_pool, size="64MiB", min_chunk="16KiB").close()
    tokens = new_prompt(LENGTH)

    def is_attached():
        with shmcache.attach(module_pool) as cache:
            return any(client.name == "vllm scheduler" for client in cache.stats().clients)

    eventually(is_attached, 60)
    assert [check(engine, oracle, tokens) for _ in range(2)] == [0, CHUNK]
    eventually(lambda: pinned_bytes(module_pool) == 64 << 20, 60)
