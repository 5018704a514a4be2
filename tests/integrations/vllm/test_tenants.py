"""A salt names a tenant, whose saves a purge stops, and a save never makes KV younger."""

import time

import pytest
from simulated_groups import Full, State, Window
from simulation import CHUNK, Shape
from tiny_models import prompt

from shmcache import tenant_hash
from shmcache._pool.tenants import Tenancy

TOKENS = prompt(4 * CHUNK + 1, "tenants")
ALL = 4 * CHUNK
GROUPS = [(Full(),), (Full(), Window(12)), (Full(), State())]


@pytest.mark.parametrize("groups", GROUPS, ids=["full", "window", "state"])
def test_a_purge_takes_all_of_one_tenant_and_nothing_else(simulate, groups):
    sim = simulate(Shape(groups, tp=2))
    for salt in ("a", "b", None, "a"):
        sim.run(TOKENS, 4, cache_salt=salt)  # Its tail ends with a block.
    stats = sim.cache.stats()
    ratios = {tenant.hash: tenant.hit_ratio for tenant in stats.tenants}
    assert ratios == {tenant_hash("a"): 0.5, tenant_hash("b"): 0}
    assert [3 * tenant.chunks for tenant in stats.tenants] == [stats.chunks] * 2
    sim.cache.clear_tenant("a")
    assert [sim.run(TOKENS, cache_salt=salt) for salt in ("a", "b", None, "a")] == [0, *[ALL] * 3]


@pytest.mark.parametrize("steps", range(4))
def test_a_request_from_before_a_purge_saves_nothing_after_it(simulate, steps):
    sim = simulate(Shape(max_requests=2))
    sim.run(prompt(9, "warm"), cache_salt="b")
    for salt in "aab":  # One of them has to wait, and all saves are held back.
        sim.add(TOKENS, 12, cache_salt=salt)
    sim.steps(steps, release=0)
    sim.cache.clear_tenant("a")
    sim.drain()
    assert [tenant.hash for tenant in sim.cache.stats().tenants] == [tenant_hash("b")]
    sim.add(TOKENS, cache_salt="a")  # The engine's own cache still has it.
    sim.drain()
    assert [sim.run(TOKENS, cache_salt=salt) for salt in "ab"] == [ALL, ALL]


@pytest.mark.parametrize("source", ["computed", "loaded"])
def test_kv_that_is_saved_again_from_the_engine_keeps_its_age(simulate, monkeypatch, source):
    sim, now = simulate(), time.time_ns
    sim.cache._pool.set_tenancy(Tenancy(max_age=1000))
    with monkeypatch.context() as earlier:
        earlier.setattr(time, "time_ns", lambda: now() - 900 * 10**9)
        sim.run(TOKENS)
    if source == "loaded":
        assert sim.run(TOKENS) == ALL
    sim.cache.clear()
    sim.add(TOKENS)
    sim.drain()
    assert sim.run(TOKENS) == ALL
    sim.cache._pool.set_tenancy(Tenancy(max_age=800))
    assert sim.run(TOKENS) == 0


def test_the_engine_computes_a_prefix_again_that_has_grown_too_old_in_its_own_cache(
    simulate, monkeypatch
):
    sim, now = simulate(), time.time_ns
    with monkeypatch.context() as earlier:
        earlier.setattr(time, "time_ns", lambda: now() - 900 * 10**9)
        sim.run(TOKENS)
    sim.cache._pool.set_tenancy(Tenancy(max_age=800))
    sim.add(TOKENS)
    sim.drain()
    assert (sim.counts["computed_tokens"], sim.run(TOKENS)) == (2 * len(TOKENS), ALL)
