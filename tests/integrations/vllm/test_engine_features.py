"""Hits stay exact under the kinds of model and of parallelism that change what a connector sees."""

import asyncio

import numpy as np
import pytest
from engines import CHUNK, ask, assert_same_output, check_boundaries, core_of
from model_families import IMAGE_PIXELS, IMAGE_TOKEN, IMAGE_TOKENS, write_family, write_llava
from tiny_models import HIDDEN, new_prompt

import shmcache

BOUNDARY = [2 * CHUNK - 1, 2 * CHUNK, 2 * CHUNK + 1]
HEAD_BYTES = 2 * HIDDEN * 4  # the keys and values of one token in one layer


def bytes_of_one_hit(engine, length):
    engine.generate([tokens := new_prompt(length)])
    engine.forget()
    before = engine.metrics()["loaded_bytes"]
    assert engine.generate([tokens])[0].cached == length // CHUNK * CHUNK
    return engine.metrics()["loaded_bytes"] - before


def test_layers_that_share_kv_match_and_are_stored_once(module_pool, start_engine, tmp_path):
    model = write_family(tmp_path, "gemma4_text")
    engine = start_engine(model, module_pool)
    oracle = start_engine(model, enable_prefix_caching=False)
    check_boundaries(engine, engine, oracle, BOUNDARY, block=CHUNK)
    # Of four layers only two have KV: one with a window, and one with heads of twice the size.
    assert bytes_of_one_hit(engine, 4 * CHUNK + 1) == (2 * CHUNK + 2 * 4 * CHUNK) * HEAD_BYTES


def test_chunked_attention_matches_at_and_between_its_edges(module_pool, start_engine, tmp_path):
    model = write_family(tmp_path, "llama4_text")
    engine = start_engine(model, module_pool)
    oracle = start_engine(model, enable_prefix_caching=False)
    check_boundaries(engine, engine, oracle, [*BOUNDARY, 3 * CHUNK + 1])


def test_an_image_hits_only_its_own_kv(module_pool, start_engine, tmp_path):
    from PIL import Image

    model, settings = write_llava(tmp_path), {"skip_tokenizer_init": False}
    writer, reader = (start_engine(model, module_pool, **settings) for _ in range(2))
    before, after = ([t % IMAGE_TOKEN for t in new_prompt(length)] for length in (CHUNK + 9, 70))
    assert (len(before) + IMAGE_TOKENS + len(after)) // CHUNK == 3
    outputs = []
    for seed, shared in enumerate([0, CHUNK]):  # the first chunk comes before the image
        pixels = np.random.default_rng(seed).integers(256, size=(IMAGE_PIXELS, IMAGE_PIXELS, 3))
        request = {
            "prompt_token_ids": [*before, IMAGE_TOKEN, *after],
            "multi_modal_data": {"image": Image.fromarray(pixels.astype(np.uint8))},
        }
        for engine in (writer, reader):
            engine.forget()
        (missed,), (hit,) = writer.generate([request]), reader.generate([request])
        assert (missed.cached, hit.cached) == (shared, 3 * CHUNK)
        assert_same_output([hit], [missed])
        outputs.append(hit.logprobs)
    assert outputs[0] != pytest.approx(outputs[1], abs=0.01)


def _warm_up_stages(llm):
    """The CPU worker makes the buffers between stages only in a dummy run."""
    core_of(llm).execute_dummy_batch()


@pytest.mark.parametrize("kind", ["tensor", "pipeline"])
def test_two_ranks_match(llama, module_pool, start_engine, uncached, kind):
    engine = start_engine(llama, module_pool, **{f"{kind}_parallel_size": 2})
    engine.call(_warm_up_stages)
    check_boundaries(engine, engine, uncached, BOUNDARY)


def _scheduler_class(llm):
    return type(core_of(llm).scheduler).__name__


def test_asynchronous_scheduling_matches(llama, module_pool, start_engine, uncached):
    engine = start_engine(llama, module_pool, async_scheduling=True)
    assert engine.call(_scheduler_class) == "AsyncScheduler"
    check_boundaries(engine, engine, uncached, BOUNDARY)
    # Here a step is scheduled before the last one's token is known, and decoded chunks are saved.
    (answer,) = engine.generate([question := new_prompt(40)], 100)
    engine.forget()
    results = engine.generate([question + answer.tokens])
    assert results[0].cached == 139
    assert_same_output(results, uncached.generate([question + answer.tokens]))


async def _ask_each_rank(llm, pool, tokens):
    first = await ask(llm, tokens, data_parallel_rank=0)
    with shmcache.attach(pool) as cache:
        while cache.stats().chunks < len(tokens) // CHUNK:  # the first rank saves in the background
            await asyncio.sleep(0.01)
    return [first, await ask(llm, tokens, data_parallel_rank=1)]


def test_data_parallel_ranks_share(llama, pool_name, start_engine, uncached):
    engine = start_engine(llama, pool_name, {"size": "16MiB"}, served=True, data_parallel_size=2)
    results = engine.call(_ask_each_rank, pool_name, tokens := new_prompt(3 * CHUNK + 5))
    assert [result.cached for result in results] == [0, 3 * CHUNK]
    assert_same_output(results, 2 * uncached.generate([tokens]))
