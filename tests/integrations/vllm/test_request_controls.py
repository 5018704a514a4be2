"""What a request can ask for in `kv_transfer_params`, a hand-over to a decode engine included."""

import json

import pytest
from simulated_groups import Full, State, Window
from simulation import CHUNK, Shape
from tiny_models import prompt

from shmcache.integrations.vllm._scheduler import request as requests

TOKENS = prompt(4 * CHUNK + 1, "controls")
ALL = 4 * CHUNK
GROUPS = pytest.mark.parametrize(
    "groups", [(Full(),), (Full(), Window(12)), (Full(), State())], ids=["full", "window", "state"]
)


@pytest.mark.parametrize(
    ("most", "chunks", "hit"), [(0, 0, 0), (7, 1, 4), (2 * CHUNK + 3, 2, 2 * CHUNK)]
)
def test_max_offload_tokens_limits_what_is_saved(simulate, most, chunks, hit):
    sim = simulate()
    sim.run(TOKENS, 20, params={"max_offload_tokens": most})
    assert (sim.stats()["chunks"], sim.run(TOKENS)) == (chunks, hit)


def test_a_hybrid_leaves_its_checkpoint_within_max_offload_tokens(simulate):
    sim = simulate(Shape((Full(), State())))
    sim.run(TOKENS, params={"max_offload_tokens": 2 * CHUNK + 3})
    assert sim.run(TOKENS) == 2 * CHUNK


@pytest.mark.parametrize(("most", "hit"), [(0, 0), (2 * CHUNK + 3, 2 * CHUNK), (10**30, ALL)])
def test_max_load_tokens_limits_what_is_loaded(simulate, most, hit):
    sim = simulate(Shape((Full(), Window(12))))
    sim.run(TOKENS)
    assert sim.run(TOKENS, params={"max_load_tokens": most}) == hit


@pytest.mark.parametrize(
    "key",
    [
        *("max_offload_tokens", "max_load_tokens", "kv_load_tiers"),
        *("do_remote_decode", "finish_reason", "shmcache"),
    ],
)
def test_a_bad_value_is_logged_and_ignored(simulate, caplog, key):
    sim = simulate()
    values = [
        -1,
        1.5,
        float("nan"),
        "x" * 10**5,
        {"chunks": "9"},
        [[]],
        [{"medium": 3}],
        [{"locality": "far"}],
    ]
    for seed, value in enumerate(values):
        tokens, params = prompt(len(TOKENS), seed), {key: value}
        caplog.clear()
        assert (sim.run(tokens, params=params), sim.run(tokens, params=params)) == (0, ALL)
        assert f"ignoring {key}=" in caplog.text and len(caplog.text) < 2000


def prefill(sim):
    """Run the prefill engine until it has answered, with its saves held back."""
    sim.add(TOKENS, params={"do_remote_decode": True, "do_remote_prefill": False})
    while not sim.answers:
        sim.step(release=0)
    return json.loads(json.dumps(sim.answers["1"]))


@GROUPS
def test_a_decode_engine_waits_for_a_late_save(simulate, monkeypatch, groups):
    monkeypatch.setattr(requests, "HAND_OVER_SECONDS", 600)
    first, second = (simulate(Shape(groups, tp=2)) for _ in range(2))
    params = prefill(first)
    assert list(params) == ["shmcache"]
    second.add(TOKENS, 3, params=params)
    second.steps(5, release=9)
    first.workers[0].release(0, 9)
    second.steps(5, release=9)
    assert not second.counts["computed_tokens"]
    first.drain()
    second.drain()
    assert second.counts["hit_tokens"] == ALL


def test_a_save_that_never_comes_is_a_recomputation(simulate, monkeypatch):
    monkeypatch.setattr(requests, "HAND_OVER_SECONDS", 0.05)
    second = simulate()
    assert (second.run(TOKENS, params=prefill(simulate())), second.counts["length"]) == (0, 1)


@pytest.mark.parametrize(
    "change", [{"pool": "1"}, {"namespace": "other"}, {"chunks": -5, "tokens": -5}]
)
def test_a_hand_over_that_is_not_for_this_pool_and_namespace_is_not_waited_for(simulate, change):
    params, second = prefill(simulate()), simulate()
    second.add(TOKENS, params={"shmcache": params["shmcache"] | change})
    second.step()
    assert second.counts["length"] == 1


def test_an_ordinary_request_gets_no_parameters_back(simulate):
    sim = simulate()
    sim.run(TOKENS)
    assert not sim.answers
