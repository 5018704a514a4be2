"""In a full pool, KV that is safe in the engine is saved when its request ends."""

import json
from types import SimpleNamespace

import pytest
from simulated_groups import Full, State, Window
from simulation import CHUNK, Shape
from tiny_models import prompt
from vllm.v1.request import RequestStatus

from shmcache._client.engine import EngineClient, Usage
from shmcache.integrations.vllm._scheduler import scheduler

TOKENS = prompt(4 * CHUNK + 1, "deferred")
ALL = 4 * CHUNK
SHAPE = Shape(blocks=100)


@pytest.fixture
def full(monkeypatch):
    monkeypatch.setattr(EngineClient, "has_room", lambda cache, nbytes, tenant: False)


def saves_of(sim):
    """Returns a list that will hold the groups and the usage of each save."""
    seen = []
    sim.after_schedule = lambda plan: seen.extend((list(j.rows), j.usage) for j in plan.saves)
    return seen


def test_while_the_pool_has_room_a_twin_hits_at_once(simulate):
    sim = simulate(SHAPE)
    sim.add(TOKENS, 50)
    sim.step(release=9)
    assert simulate(SHAPE).run(TOKENS) == ALL


def test_in_a_full_pool_a_running_request_evicts_nothing(simulate):
    sim = simulate(Shape(blocks=100, width=2048))
    for seed in range(20):
        sim.run(prompt(len(TOKENS), seed))
    before = sim.stats()
    chat = sim.add(TOKENS, 2 * CHUNK + 1)
    sim.steps(2 * CHUNK, release=9)
    assert (sim.stats()["stores"], sim.stats()["evictions"]) == (
        before["stores"],
        before["evictions"],
    )
    sim.drain()
    assert sim.run(chat) == 6 * CHUNK


@pytest.mark.parametrize("asynchronous", [False, True])
def test_an_aborted_request_is_saved_as_far_as_it_got(simulate, full, asynchronous):
    sim = simulate(Shape(blocks=100, async_scheduling=asynchronous))
    chat = sim.add(TOKENS, 50)
    sim.steps(CHUNK + 2, release=9)
    sim.scheduler.finish_requests("1", RequestStatus.FINISHED_ABORTED)
    sim.drain()
    assert sim.run(chat) == 5 * CHUNK


def test_what_was_evicted_while_a_request_ran_is_saved_again_at_its_end(simulate):
    sim = simulate(SHAPE)
    digests = []
    sim.after_schedule = lambda plan: digests.extend(d for job in plan.saves for d in job.digests)
    sim.add(TOKENS, 5)
    sim.steps(2, release=9)
    for key in min(sim.side.layout.chunk_bytes).keys(digests)[:1:-1]:
        assert sim.cache.delete(key)
    sim.drain()
    assert sim.run(TOKENS) == ALL


@pytest.mark.parametrize("kind", [Window(12), State()], ids=["window", "state"])
def test_windows_and_states_are_saved_before_vllm_frees_them(simulate, full, kind):
    sim = simulate(Shape((Full(), kind), blocks=100))
    seen = saves_of(sim)
    sim.run(TOKENS, 5)
    assert [groups for groups, _ in seen if groups] == [[1], [0]]
    assert sim.run(TOKENS) == ALL


@pytest.mark.parametrize("reason", ["hand-over", "kv_producer", "synchronous"])
def test_a_save_that_someone_waits_for_is_never_deferred(simulate, full, reason):
    def change(config):
        config.kv_transfer_config.kv_role = reason if reason == "kv_producer" else "kv_both"

    sim = simulate(SHAPE, {"synchronous": reason == "synchronous"}, change=change)
    seen = saves_of(sim)
    sim.add(TOKENS, 5, params={"do_remote_decode": reason == "hand-over"})
    sim.step(release=9)
    assert seen == [([0], Usage.PLAIN)]


@pytest.mark.parametrize(("grace", "finished"), [(600, 1), (0, 2)])
def test_a_request_keeps_its_place_for_a_moment_while_it_is_saved(
    simulate, full, monkeypatch, grace, finished
):
    monkeypatch.setattr(scheduler, "SAVE_GRACE_SECONDS", grace)
    sim = simulate(Shape(blocks=100, max_requests=1))
    for seed in range(2):
        sim.add(prompt(len(TOKENS), seed))
    sim.steps(3, release=0)
    assert sim.counts["length"] == finished
    sim.drain()
    assert sim.counts["length"] == 2


def test_a_request_is_saved_before_it_is_preempted(simulate, full):
    sim = simulate(Shape(blocks=50, prefix_caching=False))
    for seed in range(2):
        sim.add(prompt(len(TOKENS), seed), 90)
    sim.drain()
    assert sim.counts["preemptions"] == 1
    assert sim.counts["hit_tokens"] >= 11 * CHUNK


def test_a_tool_call_is_known_from_a_hint_or_from_the_last_tokens(simulate, full, monkeypatch):
    vocabulary = {}
    tokenizer = SimpleNamespace(get_added_vocab=lambda: vocabulary)
    monkeypatch.setattr("vllm.tokenizers.cached_tokenizer_from_config", lambda config: tokenizer)
    vocabulary["</tool_call>"], end_of_turn = simulate(SHAPE).add(TOKENS, 5)[-2:]
    sim = simulate(SHAPE)
    seen = saves_of(sim)
    sim.add(TOKENS, 50, sampling={"stop_token_ids": [end_of_turn]})
    sim.add(prompt(len(TOKENS), "hint"), 6, params={"finish_reason": "tool_calls"})
    sim.add(prompt(len(TOKENS), "plain"), 7)
    sim.drain()
    assert [usage for _, usage in seen] == [Usage.ENDED_IN_TOOL_CALL] * 2 + [Usage.ENDED]


@pytest.mark.parametrize("size", ["16MiB", None], ids=["with a pool", "with none"])
def test_a_trace_has_a_row_for_each_request(simulate, tmp_path, size):
    sim = simulate(SHAPE, {"trace_dir": str(tmp_path / "traces"), "size": size})
    sim.run(TOKENS, 3)
    sim.run(TOKENS[: 2 * CHUNK] + prompt(CHUNK, "other"), params={"finish_reason": "tool_calls"})
    sim.close()
    (path,) = (tmp_path / "traces").glob("*.jsonl")
    first, second = map(json.loads, path.read_text().splitlines())
    assert (first["finish_reason"], second["finish_reason"]) == ("length", "tool_calls")
    assert [a == b for a, b in zip(first["hash_ids"], second["hash_ids"], strict=False)] == [
        True,
        True,
        False,
    ]
