"""The pool's figures show what it served of the tokens that the engine's own cache missed."""

from simulated_groups import Full, State
from simulated_traffic import drive
from simulation import CHUNK, Shape
from tiny_models import prompt
from vllm.v1.metrics.stats import PrefixCacheStats

TOKENS = prompt(20 * CHUNK + 3, "ratio")
ALL = 20 * CHUNK
SHAPE = Shape(blocks=100)


def tokens_of(sim):
    return {name: count for name, count in sim.stats()["tokens"].items() if count}


def lookups_of(sim):
    return sim.stats()["lookup_hits"], sim.stats()["lookup_misses"]


def test_a_prompt_sent_cold_and_then_warm_is_half_served(simulate):
    sim = simulate(SHAPE)
    assert (sim.run(TOKENS), sim.run(TOKENS)) == (0, ALL + 2)
    missed = {"missed_by_engines": 2 * len(TOKENS)}
    assert tokens_of(sim) == missed | {"served": ALL + 2, "new": ALL, "too_short": 4}
    assert lookups_of(sim) == (21, 20)


def test_what_the_engines_own_cache_serves_is_no_hit(simulate):
    sim = simulate(SHAPE)
    for _ in range(10):
        sim.add(TOKENS)
        sim.drain()
    tails = {"served": 18, "too_short": 12}
    assert tokens_of(sim) == {"missed_by_engines": ALL + 30, "new": ALL} | tails
    assert lookups_of(sim) == (9, 20)


def test_what_a_request_does_not_load_is_skipped(simulate):
    sim = simulate(SHAPE)
    sim.run(TOKENS)
    sim.run(TOKENS, sampling={"skip_reading_prefix_cache": True})
    assert tokens_of(sim)["skipped"] == len(TOKENS)
    sim.run(TOKENS, params={"max_load_tokens": 5 * CHUNK})
    assert tokens_of(sim)["skipped"] == 2 * len(TOKENS) - 5 * CHUNK


def test_what_a_larger_pool_would_have_had_is_evicted(simulate):
    sim = simulate(Shape(blocks=100, width=2048))  # The pool holds about three such prompts.
    prompts = [prompt(len(TOKENS), seed) for seed in range(4)]
    for tokens in prompts:
        sim.run(tokens)
    assert "evicted" not in tokens_of(sim)
    hit = sum(min(ALL, sim.run(tokens)) for tokens in prompts)
    assert 0 < tokens_of(sim)["evicted"] == 4 * ALL - hit


def test_a_missing_checkpoint_is_new_although_its_attention_kv_is_there(simulate):
    sim = simulate(Shape((Full(), State()), blocks=100))
    assert (sim.run(TOKENS), sim.run(TOKENS[: 10 * CHUNK + 1])) == (0, 0)
    assert tokens_of(sim)["new"] == 30 * CHUNK


def test_the_figures_are_those_of_vllm_under_random_traffic(simulate):
    sim = simulate(options={"size": "64MiB"})
    theirs = sim.scheduler.connector_prefix_cache_stats = PrefixCacheStats()
    drive(sim, 150, faults=False)
    assert sim.counts["preemptions"]
    ours = tokens_of(sim)
    assert (ours["served"], ours["missed_by_engines"]) == (theirs.hits, theirs.queries)
