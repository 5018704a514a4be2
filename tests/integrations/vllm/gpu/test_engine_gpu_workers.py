"""Two of vLLM's real GPU workers, each in its own process, share KV through one pool.

They run as they do by default on a GPU: Model Runner V2, asynchronous scheduling, and a storage
of its own for each layer. The oracle is transformers on the CPU.
"""

import pytest
import stand_in
import torch
from engines import CHUNK, Engine, Result, assert_same_output, core_of
from tiny_models import new_prompt
from transformers import AutoModelForCausalLM

import shmcache

NEW_TOKENS = 2  # Triton's interpreter takes most of a second for each step
LENGTH = 2 * CHUNK + 5


@pytest.fixture(scope="module")
def workers(llama, module_pool):
    """The first copies by kernel. The second has a broken kernel, which its self-check finds."""
    small = {"max_model_len": 256, "max_num_batched_tokens": 256}
    with Engine(llama, module_pool, **small) as first, pytest.MonkeyPatch.context() as patch:
        patch.setenv("CUDA_STAND_IN", "seed=1 corrupt=cuLaunchKernel")
        with Engine(llama, module_pool, **small) as second:
            patch.undo()
            yield first, second


@pytest.fixture(autouse=True)
def rules_hold(workers):
    yield
    assert [worker.call(_control, "take_violations") for worker in workers] == [[], []]


@pytest.fixture(scope="module")
def oracle(llama):
    model = AutoModelForCausalLM.from_pretrained(llama)

    def generate(prompt):
        result = Result([], [], 0)
        for _ in range(NEW_TOKENS):
            best = model(torch.tensor([prompt + result.tokens])).logits[0, -1].log_softmax(0).max(0)
            result.tokens.append(best.indices.item())
            result.logprobs.append(best.values.item())
        return [result]

    return generate


def _control(llm, name, *args, **kwargs):
    return getattr(stand_in, name)(*args, **kwargs)


def _storages(llm):
    layers = core_of(llm).model_executor.driver_worker.model_runner.kv_caches
    return len({layer.untyped_storage().data_ptr() for layer in layers})


def test_each_worker_pins_the_pool_and_proves_a_method_before_it_serves(workers, module_pool):
    assert [worker.call(_storages) for worker in workers] == [2, 2]
    with shmcache.attach(module_pool) as cache:
        clients = [client for client in cache.stats().clients if client.device_registered_bytes]
    assert [client.device_registered_bytes for client in clients] == [128 << 20] * 2
    assert {client.copy_method for client in clients} == {"kernel", "batch"}


@pytest.mark.parametrize("writer", [0, 1])
def test_one_worker_loads_what_the_other_computed(workers, oracle, writer):
    tokens, reader = new_prompt(LENGTH), workers[1 - writer]
    computed = workers[writer].generate([tokens], NEW_TOKENS)
    before = reader.call(_control, "counts")
    loaded = reader.generate([tokens], NEW_TOKENS)
    calls = reader.call(_control, "counts") - before
    assert (computed[0].cached, loaded[0].cached) == (0, 2 * CHUNK)
    assert_same_output(computed + loaded, 2 * oracle(tokens))
    # One call moves both chunks of both layers.
    assert calls["cuLaunchKernel" if writer else "cuMemcpyBatchAsync"] == 1


def test_a_load_that_the_driver_refuses_is_recomputed(workers, oracle):
    workers[1].generate([tokens := new_prompt(CHUNK + 5)], 1)
    workers[0].call(_control, "fail", "cuLaunchKernel")
    results = workers[0].generate([tokens], NEW_TOKENS)
    workers[0].call(_control, "reset")
    assert_same_output(results, oracle(tokens))
    assert results[0].cached == 0
    assert workers[0].metrics()["error"]
