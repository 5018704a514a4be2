"""Two of vLLM's real GPU workers, each in its own process, share KV through one pool.

They run as they do by default on a GPU: Model Runner V2, asynchronous scheduling, and a storage
of its own for each layer. The oracle is transformers on the CPU.
"""

import pytest
from engines import CHUNK, Engine, assert_same_output
from gpu_workers import (
    NEW_TOKENS,
    SMALL,
    Oracle,
    check_interruption,
    control,
    sleep_and_wake,
    storages,
)
from test_engine_weights import _spoil_one_value, _update
from tiny_models import new_prompt

import shmcache

LENGTH = 2 * CHUNK + 5


@pytest.fixture(scope="module")
def workers(llama, module_pool):
    """The first copies by kernel. The second has a broken kernel, which its self-check finds."""
    with (
        Engine(llama, module_pool, enable_sleep_mode=True, **SMALL) as first,
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setenv("CUDA_STAND_IN", "seed=1 corrupt=cuLaunchKernel")
        with Engine(llama, module_pool, **SMALL) as second:
            patch.undo()
            yield first, second


@pytest.fixture(autouse=True)
def rules_hold(workers):
    yield
    assert [worker.call(control, "take_violations") for worker in workers] == [[], []]


@pytest.fixture(scope="module")
def oracle(llama):
    return Oracle(llama)


def test_each_worker_pins_the_pool_and_proves_a_method_before_it_serves(workers, module_pool):
    assert [worker.call(storages) for worker in workers] == [2, 2]
    with shmcache.attach(module_pool) as cache:
        clients = [client for client in cache.stats().clients if client.device_registered_bytes]
    assert [client.device_registered_bytes for client in clients] == [128 << 20] * 2
    assert {client.copy_method for client in clients} == {"kernel", "batch"}


@pytest.mark.parametrize("writer", [0, 1])
def test_one_worker_loads_what_the_other_computed(workers, oracle, writer):
    tokens, reader = new_prompt(LENGTH), workers[1 - writer]
    computed = workers[writer].generate([tokens], NEW_TOKENS)
    before = reader.call(control, "counts")
    loaded = reader.generate([tokens], NEW_TOKENS)
    calls = reader.call(control, "counts") - before
    assert (computed[0].cached, loaded[0].cached) == (0, 2 * CHUNK)
    assert_same_output(computed + loaded, 2 * oracle(tokens))
    # One call moves both chunks of both layers.
    assert calls["cuLaunchKernel" if writer else "cuMemcpyBatchAsync"] == 1


def test_a_load_that_the_driver_refuses_is_recomputed(workers, oracle):
    workers[1].generate([tokens := new_prompt(CHUNK + 5)], 1)
    workers[0].call(control, "fail", "cuLaunchKernel")
    results = workers[0].generate([tokens], NEW_TOKENS)
    workers[0].call(control, "reset")
    assert_same_output(results, oracle(tokens))
    assert results[0].cached == 0
    assert workers[0].metrics()["error"]


def test_a_worker_sleeps_with_a_save_in_flight_and_copies_again_when_it_wakes(workers, oracle):
    check_interruption(workers[0], oracle, sleep_and_wake)


def test_a_nan_is_found_once_it_has_crossed_the_bus(workers, oracle):
    workers[0].call(_spoil_one_value, 0, CHUNK + 3)
    workers[0].generate([tokens := new_prompt(LENGTH)], 1)
    results = workers[1].generate([tokens], NEW_TOKENS)
    assert (results[0].cached, workers[0].metrics()["not_finite"] > 0) == (CHUNK, True)
    assert_same_output(results, oracle(tokens))


def test_a_write_to_the_weights_on_the_gpu_is_noticed_with_no_reset(workers):
    workers[1].generate([tokens := new_prompt(CHUNK + 5)], 1)
    for seed, hit in ((1, 0), (None, CHUNK + 4)):
        workers[0].call(_update, "write", seed)
        assert workers[0].generate([tokens], 1)[0].cached == hit
