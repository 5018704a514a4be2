"""Real engines that sleep, pause, exit, or start by the variable or with restricted plugins."""

import asyncio
import os

import pytest
from engines import CHUNK, Engine, ask, assert_same_output, core_of, greedy, transfer_config
from tiny_models import new_prompt

import shmcache

LENGTH, HIT = 3 * CHUNK + 5, 3 * CHUNK


@pytest.fixture(scope="module")
def twin(llama, module_pool):
    with Engine(llama, module_pool) as engine:
        yield engine


@pytest.fixture(scope="module")
def sleeper(llama, module_pool):
    with Engine(llama, module_pool) as engine:
        yield engine


def shares(writer, reader):
    expected = writer.generate([tokens := new_prompt(LENGTH)])
    results = reader.generate([tokens])
    if results[0].cached:
        assert_same_output(results, expected)
    return results[0].cached == HIT


def _sleep(llm, scale_weights=1):
    """A trainer changes the weights while the engine sleeps, and so after its reset."""
    llm.sleep()
    model = core_of(llm).model_executor.driver_worker.get_model()
    next(p for name, p in model.named_parameters() if "qkv" in name).data.mul_(scale_weights)
    llm.wake_up()


def test_with_clear_on_reset_sleep_clears_the_namespace_and_says_who_asked(
    llama, twin, module_pool, start_engine
):
    clearing = start_engine(llama, module_pool, {"clear_on_reset": True})
    twin.generate([tokens := new_prompt(LENGTH)])
    clearing.call(_sleep)
    assert clearing.generate([tokens])[0].cached == 0
    with shmcache.attach(module_pool) as cache:
        clear = cache.stats().recent_clears[-1]
    assert clear.pid == clearing.pid
    assert "vllm" in clear.client
    assert shares(clearing, twin)


def test_by_default_an_engine_wakes_to_a_warm_pool(twin, sleeper):
    expected = twin.generate([tokens := new_prompt(LENGTH)])
    sleeper.call(_sleep)
    results = sleeper.generate([tokens])
    assert results[0].cached == HIT
    assert_same_output(results, expected)
    assert shares(sleeper, twin)


def test_weights_that_changed_in_sleep_share_nothing_until_they_are_restored(twin, sleeper):
    sleeper.call(_sleep, 2)
    assert (shares(twin, sleeper), shares(sleeper, twin)) == (False, False)
    sleeper.call(_sleep, 0.5)
    assert (shares(twin, sleeper), shares(sleeper, twin)) == (True, True)


async def _pause_under_load(llm, prompts):
    requests = [asyncio.ensure_future(ask(llm, tokens, 20)) for tokens in prompts]
    await asyncio.wait(requests, return_when=asyncio.FIRST_COMPLETED)
    await llm.pause_generation(mode="keep")
    await llm.resume_generation()
    return await asyncio.gather(*requests)


def test_a_pause_that_keeps_its_requests_works_while_others_wait_for_loads(
    llama, twin, module_pool, start_engine
):
    engine = start_engine(llama, module_pool, served=True, max_num_seqs=1)
    expected = twin.generate(prompts := [new_prompt(LENGTH) for _ in range(8)], 20)
    results = engine.call(_pause_under_load, prompts)
    assert_same_output(results, expected)
    assert results[0].cached == results[-1].cached == HIT


@pytest.mark.parametrize("plugins", ["other", "other,shmcache"])
def test_the_connector_must_be_among_the_allowed_plugins(
    llama, twin, module_pool, start_engine, plugins
):
    engine = start_engine(llama, module_pool, env={"VLLM_PLUGINS": plugins})
    if "shmcache" in plugins:
        assert shares(twin, engine)
    else:
        with pytest.raises(RuntimeError, match="Unsupported connector type"):
            engine.metrics()


def test_its_module_path_works_whatever_the_plugins(llama, twin, module_pool, start_engine):
    from vllm.config import KVTransferConfig

    module = {"kv_connector_module_path": "shmcache.integrations.vllm.connector"}
    transfer = KVTransferConfig(**transfer_config(module_pool) | module)
    assert shares(twin, start_engine(llama, env={"VLLM_PLUGINS": ""}, kv_transfer_config=transfer))


def test_two_engines_share_with_nothing_set_but_the_variable(llama, pool_name, start_engine):
    switch = {"SHMCACHE_VLLM": "1", "SHMCACHE_POOL": pool_name}
    with shmcache.create(pool_name, size="32MiB"):
        first, second = (start_engine(llama, env=switch) for _ in range(2))
        expected = first.generate([tokens := new_prompt(300)], 2)
        results = second.generate([tokens], 2)
    assert results[0].cached >= 256
    assert_same_output(results, expected)


def _generate_and_die(llm, tokens):
    """The last chunk is complete only after the last step, so that no step is left to save it."""
    (output,) = llm.generate([{"prompt_token_ids": tokens}], greedy(3), use_tqdm=False)
    os._exit(0 if output.finished else 1)


def test_an_offline_engine_keeps_its_last_save(llama, pool_name, start_engine):
    with shmcache.create(pool_name, size="32MiB") as cache:
        engine = start_engine(llama, pool_name, async_scheduling=True)
        with pytest.raises(EOFError):
            engine.call(_generate_and_die, new_prompt(2 * CHUNK - 2))
        assert cache.stats().chunks == 2
