"""The pool's figures show what it served of the tokens that the engine's own cache missed."""

import time
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import pytest
from simulated_groups import Full, State, Window
from simulated_traffic import drive
from simulation import CHUNK, Shape
from tiny_models import prompt
from vllm.v1.metrics.stats import PrefixCacheStats

from shmcache._pool.tenants import Tenancy
from shmcache._transfer.host import HostTransfer
from shmcache.integrations._common import speed
from shmcache.integrations.vllm._scheduler import reports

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
    assert tokens_of(sim) == missed | {"served": ALL + 2, "new": ALL + 3, "too_short": 1}
    assert lookups_of(sim) == (21, 20)


def test_what_the_engines_own_cache_serves_is_no_hit(simulate):
    sim = simulate(SHAPE)
    for _ in range(10):
        sim.add(TOKENS)
        sim.drain()
    tails = {"served": 18, "too_short": 9}
    assert tokens_of(sim) == {"missed_by_engines": ALL + 30, "new": ALL + 3} | tails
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
    hit = sum(sim.run(tokens) for tokens in prompts)
    # The last three tokens are a tail, whose one ghost or sighting another ghost may overwrite.
    assert 0 < 4 * ALL - hit <= tokens_of(sim)["evicted"] <= 4 * len(TOKENS) - hit
    assert tokens_of(sim)["new"] <= 4 * (len(TOKENS) + 3)


def outcomes(sim, tokens, *args, **extras):
    """What one more request adds to the counts."""
    before = Counter(tokens_of(sim))
    sim.run(tokens, *args, **extras)
    gains = Counter(tokens_of(sim)) - before
    assert gains.pop("missed_by_engines") == len(tokens)
    return gains


def test_attention_kv_with_no_checkpoint_is_incomplete(simulate):
    sim = simulate(Shape((Full(), State()), blocks=100))
    sim.run(TOKENS)
    assert outcomes(sim, [*TOKENS[: 10 * CHUNK], 1]) == {"incomplete": 10 * CHUNK, "new": 1}


@pytest.mark.parametrize("shared", [5, CHUNK + 5, ALL + 1])
def test_only_tokens_that_were_seen_are_shorter_than_a_chunk(simulate, shared):
    sim = simulate(SHAPE)
    assert outcomes(sim, TOKENS[: shared + 2]) == {"new": shared + 2}
    expected = Counter(served=shared // CHUNK * CHUNK, too_short=shared % CHUNK, new=CHUNK + 2)
    assert outcomes(sim, TOKENS[:shared] + [1] * (CHUNK + 2)) == expected


@pytest.mark.parametrize("groups", [(Full(),), (Full(), Window(6)), (Full(), State())])
def test_the_new_tokens_of_a_chat_are_new(simulate, groups):
    sim = simulate(Shape(groups))
    chat = sim.add(prompt(CHUNK + 2, "chat"), 2)
    sim.drain()
    assert outcomes(sim, [*chat, 1, 1]) == {"served": len(chat) - 1, "new": 3}


@pytest.mark.parametrize("length", [5, len(TOKENS)])
def test_what_a_clear_took_was_seen_but_not_kept(simulate, length):
    sim = simulate(SHAPE)
    sim.run(TOKENS[:length])
    sim.cache.clear()
    assert outcomes(sim, [*TOKENS[:length], 1, 1]) == {"not_kept": length, "new": 2}


@pytest.mark.parametrize("length", [5, len(TOKENS)])
@pytest.mark.parametrize("groups", [(Full(),), (Full(), Window(6)), (Full(), State())])
def test_what_a_purge_took_was_seen_but_not_kept_by_that_tenant_alone(simulate, groups, length):
    sim, longer = simulate(Shape(groups, blocks=100)), [*TOKENS[:length], 1, 1]
    sim.run(TOKENS[:length], cache_salt="a")
    sim.cache.clear_tenant("a")
    assert outcomes(sim, longer, cache_salt="b") == {"new": length + 2}
    assert outcomes(sim, longer, cache_salt="a") == {"not_kept": length, "new": 2}


def test_what_has_expired_was_seen_but_not_kept(simulate):
    sim = simulate(SHAPE)
    sim.run(TOKENS)
    sim.cache._pool.set_tenancy(Tenancy(max_age=1))
    time.sleep(1.1)
    assert outcomes(sim, TOKENS) == {"not_kept": len(TOKENS)}


def test_a_request_that_opts_out_leaves_no_trace(simulate):
    sim = simulate(SHAPE)
    sim.run(TOKENS, params={"max_offload_tokens": 0})
    assert outcomes(sim, TOKENS) == {"new": len(TOKENS)}


@pytest.mark.parametrize("taken", [0, 5 * CHUNK])
def test_a_hit_that_vllm_cuts_short_is_declined(simulate, taken):
    """It does so under --enable-return-routed-experts, if it lacks the experts of those tokens."""
    sim = simulate(SHAPE)
    sim.run(TOKENS)
    ask = sim.scheduler.connector.get_num_new_matched_tokens

    def cut(*arguments):
        tokens, _ = ask(*arguments)
        return tokens and min(tokens, taken), bool(tokens and taken)

    sim.scheduler.connector.get_num_new_matched_tokens = cut
    assert outcomes(sim, TOKENS) == Counter(served=taken, declined=ALL + 2 - taken, too_short=1)


def test_a_load_that_fails_is_not_put_down_to_eviction(simulate, monkeypatch):
    sim = simulate(SHAPE)
    sim.run(TOKENS)
    monkeypatch.setattr(HostTransfer, "load", lambda *arguments: 0)
    assert outcomes(sim, TOKENS) == {"declined": ALL + 2, "too_short": 1}


def test_a_limit_that_falls_in_the_tail_is_skipped(simulate):
    sim = simulate(SHAPE)
    sim.run(TOKENS)
    assert outcomes(sim, TOKENS, params={"max_load_tokens": ALL + 1}) == {
        "served": ALL,
        "skipped": 3,
    }


def test_the_time_saved_is_at_the_engines_own_speed_or_else_at_its_twins(simulate, monkeypatch):
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    for module in (reports, speed):
        monkeypatch.setattr(module, "time", clock)

    def engine(token_seconds):
        def compute(plan):
            running = sim.scheduler.running
            clock.now += token_seconds * sum(it.num_in_flight_tokens for it in running)

        sim = simulate(replace(SHAPE, step_tokens=256))
        sim.after_schedule = compute
        return sim

    fast, slow = engine(0.01), engine(0.05)
    fast.run(TOKENS)
    assert fast.stats()["estimated_seconds_saved"] == 0
    clock.now += 1000
    served = slow.run(TOKENS)
    assert fast.stats()["estimated_seconds_saved"] == pytest.approx(served * 0.01)
    slow.run(prompt(ALL, "its own"))
    assert slow.run(TOKENS) == fast.run(TOKENS) == served
    assert fast.stats()["estimated_seconds_saved"] == pytest.approx(served * (0.01 + 0.05 + 0.01))


def test_the_figures_are_those_of_vllm_under_random_traffic(simulate):
    sim = simulate(options={"size": "64MiB"})
    theirs = sim.scheduler.connector_prefix_cache_stats = PrefixCacheStats()
    drive(sim, 150, faults=False)
    assert sim.counts["preemptions"]
    ours = tokens_of(sim)
    assert (ours["served"], ours["missed_by_engines"]) == (theirs.hits, theirs.queries)
