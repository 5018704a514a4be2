"""Weights that change in place never meet other weights' KV, and equal ones share.

A simulated layer fails if it reads KV of another `variant` than its request's.
"""

import pytest
import torch
from simulated_groups import Full, State, Window
from simulation import CHUNK, Shape, warning_in
from tiny_models import prompt, write_model

from shmcache.integrations._common.live_weights import LiveWeights
from shmcache.integrations.vllm import _internals
from shmcache.integrations.vllm._identity import scheduler as identity

TOKENS, OTHER = prompt(4 * CHUNK + 1, "weights"), prompt(4 * CHUNK + 1, "new weights")
ALL = 4 * CHUNK


def load_weights(model, value):
    model.load_weights(torch.tensor(float(value)))


def load_one_element(model, value):
    weights = torch.zeros_like(model.layer.weight)
    weights[12345] = value
    model.load_weights(weights)


def write(model, value):
    model.layer.weight.data.fill_(value)


def write_one_element(model, value):
    model.layer.weight[12345] = value


def replace(model, value):
    model.layer.weight = torch.nn.Parameter(torch.full_like(model.layer.weight, value))


ROUTES = [load_weights, load_one_element, write, write_one_element, replace]


def update(sim, value, route=write):
    for worker in sim.workers:
        route(worker.model, value)


def serve(sim, tokens, weights):
    """Like `run`, but with no reset. Returns how many tokens came from the pool."""
    before = sim.counts["hit_tokens"]
    sim.add(tokens, variant=weights)
    sim.drain()
    return sim.counts["hit_tokens"] - before


@pytest.mark.parametrize("reset", [None, "own cache", "connector"])
@pytest.mark.parametrize("route", ROUTES)
def test_after_any_update_only_engines_with_the_same_weights_share(simulate, route, reset):
    learner, follower, twin = simulate(), simulate(), simulate()
    assert (serve(twin, TOKENS, 0), serve(learner, TOKENS, 0)) == (0, ALL)
    for sim in (learner, follower):
        update(sim, 1, route)
        assert not reset or sim.scheduler.reset_prefix_cache(reset_connector=reset == "connector")
    assert (serve(learner, TOKENS, 1), serve(follower, TOKENS, 1)) == (0, ALL)
    assert (serve(learner, OTHER, 1), serve(twin, OTHER, 0)) == (0, 0)
    assert twin.run(TOKENS) == ALL

    update(learner, 0, route)
    assert (serve(learner, TOKENS, 0), serve(learner, OTHER, 0)) == (ALL, ALL)


@pytest.mark.parametrize("reset_connector", [False, True])
def test_a_reset_finds_a_write_that_no_sample_would(simulate, reset_connector):
    sim = simulate()
    sim.run(TOKENS)
    weight, live = sim.workers[0].model.layer.weight.data, sim.workers[0].side.identity._live
    for unsampled in range(len(weight)):
        weight[unsampled] = 1
        if live.sample().matches():
            break
        weight[unsampled] = 0
    assert sim.scheduler.reset_prefix_cache(reset_connector=reset_connector)
    assert serve(sim, TOKENS, 1) == 0


def test_engines_that_began_with_other_weights_share_after_the_same_update(simulate, tmp_path):
    def transfers(config):
        config.weight_transfer_config = object()

    first = simulate(change=transfers, load_format="dummy", seed=1)
    second = simulate(change=transfers, model=write_model(tmp_path, seed=2))
    for step in (1, 2):
        for sim in (first, second):
            update(sim, step, load_weights)
        assert (serve(first, TOKENS, step), serve(second, TOKENS, step)) == (0, ALL)
    assert sum(space.chunks > 0 for space in first.cache.stats().namespaces) == 1


def test_a_request_that_cannot_wait_for_a_check_saves_only_with_unchanged_weights(simulate):
    sim, twin, scoring = simulate(), simulate(), {"skip_reading_prefix_cache": True}
    for tokens, weights in ((TOKENS, 0), (OTHER, 1)):
        update(sim, weights)
        sim.add(tokens, variant=weights, sampling=scoring)
        sim.drain()
    assert (twin.run(TOKENS), twin.run(OTHER)) == (ALL, 0)


@pytest.mark.parametrize("route", [load_weights, write])
def test_an_update_during_a_sleep_before_the_first_step_is_noticed(simulate, route):
    learner, twin = simulate(), simulate()
    twin.run(TOKENS)
    learner.workers[0].connector.unregister_kv_caches()
    update(learner, 1, route)
    learner.workers[0].connector.restore_kv_caches()
    learner.handshake()
    assert serve(learner, TOKENS, 1) == 0


def test_a_checksum_that_fails_holds_up_no_request_and_is_retried_later(simulate, monkeypatch):
    sim, attempts = simulate(), []
    sim.run(TOKENS)
    with monkeypatch.context() as patch:
        patch.setattr(LiveWeights, "checksum", lambda it: attempts.append(1) / 0)
        assert [sim.run(TOKENS) for _ in range(3)] == [0, 0, 0]
    assert (len(attempts), sim.counts["empty_steps"] < 20) == (1, True)
    sim.side.identity._next_checksum_at -= identity._RETRY_SECONDS
    assert sim.run(TOKENS) == ALL


def test_by_default_a_reset_clears_nothing(simulate):
    sleeper, twin = simulate(), simulate()
    twin.run(TOKENS)
    assert sleeper.scheduler.reset_prefix_cache(reset_running_requests=True, reset_connector=True)
    assert (twin.run(TOKENS), sleeper.run(TOKENS)) == (ALL, ALL)
    assert not twin.cache.stats().recent_clears


@pytest.mark.parametrize("route", [write, load_weights])
@pytest.mark.parametrize(
    "shape",
    [Shape(blocks=200), Shape((Full(), Window(12), State()), blocks=300, async_scheduling=True)],
    ids=["dense", "hybrid"],
)
def test_a_request_that_runs_through_an_update_leaves_nothing_for_either_weights(
    simulate, shape, route
):
    sim, follower, twin = simulate(shape), simulate(shape), simulate(shape)
    chat = sim.add(TOKENS, 12 * CHUNK)
    sim.steps(3, release=9)
    for engine in (sim, follower):
        update(engine, 1, route)
    sim.add(OTHER[:3], variant=1)  # The step that admits a request samples the weights.
    sim.steps(2 * CHUNK, release=9)
    for length in (5 * CHUNK, 6 * CHUNK):  # These must not build on its blocks in vLLM's cache.
        sim.add([*chat[:length], 1], variant=1)
        sim.steps(CHUNK, release=9)
    sim.drain()
    serve(sim, chat, 1)
    assert (twin.run(chat), follower.run(chat, variant=1)) == (ALL, 16 * CHUNK)


def test_a_load_that_an_update_overtakes_is_looked_up_again(simulate):
    sim, follower = simulate(Shape(blocks=100)), simulate(Shape(blocks=100))
    update(follower, 1)
    assert (sim.run(TOKENS), follower.run(TOKENS, variant=1)) == (0, 0)
    assert sim.scheduler.reset_prefix_cache()
    sim.add(OTHER[:3], 50)
    sim.steps(2, release=9)
    update(sim, 1)
    assert (serve(sim, TOKENS, 1), sim.counts["failed_loads"]) == (ALL, 1)


@pytest.mark.parametrize("shape", [Shape(tp=2, mla=True), Shape(pp=2)], ids=["replicas", "stages"])
def test_no_rank_saves_what_another_computed_with_changed_weights(simulate, shape):
    sim = simulate(shape)
    sim.add(TOKENS[:3], 3 * CHUNK)
    sim.steps(3, release=9)
    write(sim.workers[1].model, 1)
    sim.drain()
    assert sim.stats()["chunks"] == 0


def test_an_update_that_may_have_changed_another_engines_experts_ends_sharing(simulate):
    class SharingExperts(type(simulate().workers[0])):
        def connect(self, config, kv_config):
            config.parallel_config.is_moe_model, config.parallel_config.data_parallel_size = True, 2
            return super().connect(config, kv_config)

    sim = simulate(worker=SharingExperts)
    assert (sim.run(TOKENS), sim.run(TOKENS)) == (0, ALL)
    update(sim, 0, load_weights)
    assert (serve(sim, TOKENS, 1), sim.run(TOKENS, variant=1)) == (0, ALL)


def test_weights_that_change_all_the_time_cost_few_checksums(simulate, monkeypatch):
    sim, checksums, checksum = simulate(), [], LiveWeights.checksum
    monkeypatch.setattr(identity, "_CHECKSUM_SHARE", 1e-12)
    monkeypatch.setattr(LiveWeights, "checksum", lambda it: checksums.append(1) or checksum(it))
    for step in range(1, 6):
        update(sim, step)
        assert sim.run(TOKENS, variant=step) == 0
    assert (len(checksums), sim.counts["length"], sim.stats()["chunks"]) == (1, 5, 5)


@pytest.mark.parametrize(
    ("owner", "name", "broken", "cause"),
    [
        (_internals, "layers_of", lambda config: {}, "its model cannot be found"),
        (LiveWeights, "checksum", lambda it: 1 / 0, "its weights cannot be checked"),
    ],
)
def test_an_engine_whose_weights_cannot_be_watched_runs_uncached(
    simulate, pool_name, monkeypatch, owner, name, broken, cause
):
    simulate().run(TOKENS)
    monkeypatch.setattr(owner, name, broken)
    assert simulate().run(TOKENS) == 0
    assert cause in warning_in(pool_name)
