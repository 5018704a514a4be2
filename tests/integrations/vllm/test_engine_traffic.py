"""On real engines, a hit costs no more than a miss, and the pool's hit ratio is vLLM's."""

import dataclasses
from collections import Counter

import pytest
from engines import (
    BLOCK,
    CHUNK,
    Engine,
    assert_same_output,
    core_of,
    finish_saves,
    greedy,
    lose_second_chunk_of_next_load,
    result_of,
)
from tiny_models import HIDDEN, new_prompt

import shmcache

PREFIX = 8 * CHUNK
PREFIX_BYTES = PREFIX * 2 * 2 * HIDDEN * 4
BURST = 16


@pytest.fixture(scope="module")
def engine(llama, module_pool):
    """Its KV cache has room for a burst that shares its prefix, and for three that do not."""
    with Engine(llama, module_pool, max_num_seqs=BURST, num_gpu_blocks_override=56) as engine:
        yield engine


def _burst(llm, prompts, abort_first):
    """Returns the results by position, and the most blocks that were in use."""
    engine, blocks = llm.llm_engine, core_of(llm).scheduler.kv_cache_manager.block_pool
    numbers = [
        engine.add_request(str(number), {"prompt_token_ids": tokens}, greedy(6))
        for number, tokens in enumerate(prompts)
    ]
    results, peak = {}, 0
    while engine.has_unfinished_requests():
        results |= {int(o.request_id): result_of(o) for o in engine.step() if o.finished}
        peak = max(peak, blocks.num_gpu_blocks - 1 - blocks.get_num_free_blocks())
        if abort_first:  # the first step has started its load
            engine.abort_request(numbers[:1], internal=True)
            abort_first = False
    finish_saves(llm)
    return [results[number] for number in sorted(results)], peak


def burst_on_a_stored_prefix(engine, oracle, *, abort_first=False, lose_chunk=False):
    """Checks the output, and returns each request's hit and what vLLM's metrics gained."""
    prefix = new_prompt(PREFIX)
    prompts = [prefix + new_prompt(5) for _ in range(BURST)]
    engine.generate([[*prefix, 1]], 1)
    engine.forget()
    if lose_chunk:
        engine.call(lose_second_chunk_of_next_load)
    before = Counter(engine.metrics())
    results, peak = engine.call(_burst, prompts, abort_first)
    gains = Counter(engine.metrics()) - before
    assert_same_output(results, oracle.generate(prompts[abort_first:]))
    assert gains["preemptions"] == 0
    # With no connector the burst takes the prefix once, and one more block for each request.
    assert peak <= (1 + abort_first) * PREFIX // BLOCK + BURST
    return [result.cached for result in results], gains


def test_a_burst_loads_its_common_prefix_once(engine, uncached):
    hits, gains = burst_on_a_stored_prefix(engine, uncached)
    assert hits == [PREFIX] * BURST
    assert gains["loaded_bytes"] == PREFIX_BYTES


def test_the_others_still_hit_if_the_request_that_loads_is_aborted(engine, uncached):
    hits, gains = burst_on_a_stored_prefix(engine, uncached, abort_first=True)
    assert hits == [PREFIX] * (BURST - 1)
    assert gains["loaded_bytes"] <= 2 * PREFIX_BYTES


def test_one_request_recomputes_the_prefix_if_its_load_fails(engine, uncached):
    hits, gains = burst_on_a_stored_prefix(engine, uncached, lose_chunk=True)
    assert sorted(hits) == [CHUNK] + [PREFIX] * (BURST - 1)
    assert gains["lost"] > 0


@pytest.fixture
def token_gains(engine, module_pool):
    """Gives what the pool's token counts have gained, after checking them against vLLM's."""

    def read():
        with shmcache.attach(module_pool) as cache:
            return Counter(dataclasses.asdict(cache.stats().tokens)), Counter(engine.metrics())

    def gains():
        ours, vllms = (now - then for now, then in zip(read(), before, strict=True))
        assert ours.pop("missed_by_engines") == vllms["external_prefix_cache_queries"]
        assert ours["served"] == vllms["external_prefix_cache_hits"]
        return ours

    before = read()
    return gains


def test_a_prompt_sent_cold_and_then_warm_counts_as_half_served(engine, token_gains):
    tokens = new_prompt(PREFIX + 3)
    for _ in range(2):
        engine.forget()
        engine.generate([tokens])
    assert token_gains() == {"new": PREFIX + 3, "served": PREFIX, "too_short": 3}


def test_hits_in_the_engines_own_cache_are_not_the_pools(engine, token_gains):
    tokens = new_prompt(PREFIX + 3)
    for _ in range(10):
        engine.generate([tokens], 1)
    assert token_gains() == {
        "new": PREFIX + 3,
        "served": 9 * 2,
        "too_short": 9,
    }  # Only the tail is.


def test_a_hit_adds_to_the_time_saved(engine, module_pool):
    engine.generate([tokens := new_prompt(PREFIX)])
    engine.forget()
    with shmcache.attach(module_pool) as cache:
        before = cache.stats().estimated_seconds_saved
        assert engine.generate([tokens])[0].cached
        assert cache.stats().estimated_seconds_saved > before
