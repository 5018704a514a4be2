"""A conversation resumes at the very token where it stopped, for every kind of group."""

import random
from dataclasses import replace

import numpy as np
import pytest
from simulated_groups import (
    SINCE_0_35,
    ChunkedLocal,
    Compressed,
    Full,
    PromptWindow,
    Ring,
    State,
    Window,
)
from simulated_traffic import assert_nothing_is_left
from simulation import CHUNK, Shape
from tiny_models import prompt
from vllm.config import VllmConfig
from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange
from vllm.v1.kv_hints import KvHintAction, KvHintsEnvelope
from vllm.v1.request import RequestStatus

from shmcache._pool.tenants import Tenancy
from shmcache.integrations.vllm._keys import Digests
from shmcache.integrations.vllm._scheduler import saves

HYBRID = Shape((Full(), State()), blocks=100)
ATTENTION = {
    "dense": Shape(blocks=100),
    "MLA": Shape(mla=True, tp=2, blocks=100),
    "context parallel": Shape(tp=2, dcp=2, blocks=100),
    "long window": Shape((Full(), Window(21)), blocks=100),
    "short window": Shape((Full(), Window(3)), blocks=100),
    "only windows": Shape((Window(6),), blocks=100),
    "chunked local": Shape((Full(), ChunkedLocal(16)), blocks=100),
}
SHAPES = ATTENTION | {
    "hybrid": HYBRID,
    "hybrid, window": Shape((Full(), Window(6), State()), tp=2, blocks=100),
    "only state": Shape((State(),), blocks=100),
}
every_shape = pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)


def turn(sim, tokens, new_tokens=5, **extras):
    """Returns the chat with its answer, and how many of the prompt's tokens were loaded."""
    before = sim.counts["hit_tokens"]
    assert sim.scheduler.reset_prefix_cache()
    chat = sim.add(tokens, new_tokens, **extras)
    sim.drain()
    return chat, sim.counts["hit_tokens"] - before


def converse(engines, **extras):
    """Yields, for each later turn, how many tokens it computed that an engine had seen before."""
    chat, _ = turn(engines[0], prompt(3, "hello"), 2, **extras)
    for number in range(1, 12):
        seen = len(chat)
        chat, hit = turn(engines[number % 2], chat + prompt(number % 4 + 1, number), 5, **extras)
        yield seen - hit


@every_shape
@pytest.mark.parametrize("async_scheduling", [False, True], ids=["sync", "async"])
@pytest.mark.parametrize("stops", [False, True], ids=["length", "stop token"])
def test_a_chat_over_two_engines_computes_at_most_one_token_twice(
    simulate, shape, async_scheduling, stops
):
    engines = [simulate(replace(shape, async_scheduling=async_scheduling)) for _ in range(2)]
    assert max(converse(engines, stops=stops)) <= 1
    for sim in engines:
        assert_nothing_is_left(sim)


@pytest.mark.parametrize("async_scheduling", [False, True], ids=["sync", "async"])
def test_with_drafts_attention_resumes_exactly_and_a_state_falls_back(simulate, async_scheduling):
    settings = {"drafts": 3, "async_scheduling": async_scheduling}
    dense = [simulate(Shape(blocks=100, **settings)) for _ in range(2)]
    assert max(converse(dense, stops=True)) <= 1
    hybrid = simulate(replace(HYBRID, **settings))
    chat, _ = turn(hybrid, prompt(2 * CHUNK + 2, "drafts"), 13, stops=True)
    assert turn(hybrid, [*chat, 1])[1] == 2 * CHUNK


@every_shape
@pytest.mark.parametrize("steps", [1, 2, 5])
def test_an_aborted_request_leaves_only_what_is_right(simulate, shape, steps):
    sim = simulate(replace(shape, async_scheduling=True))
    chat = sim.add(prompt(5 * CHUNK + 3, "abort"), 20)
    sim.steps(steps, release=9)
    sim.scheduler.finish_requests("1", RequestStatus.FINISHED_ABORTED)
    sim.drain()
    assert turn(sim, chat)[1] >= 4 * CHUNK


@every_shape
def test_a_decode_engine_computes_only_the_last_token(simulate, shape):
    prefill, decode = (simulate(replace(shape, async_scheduling=True)) for _ in range(2))
    decode.add([1, 2], 200, params={"max_offload_tokens": 0})  # A busy engine loads it too.
    for length in range(2 * CHUNK - 1, 3 * CHUNK + 3):
        tokens, before = prompt(length, length), decode.counts["hit_tokens"]
        prefill.add(tokens, params={"do_remote_decode": True})
        while prefill.scheduler.requests:
            prefill.step(release=0)
        decode.add(tokens, 2, params=prefill.answers.popitem()[1])
        decode.steps(3, release=9)
        prefill.drain()
        while len(decode.scheduler.requests) > 1:
            decode.step(release=9)
        assert decode.counts["hit_tokens"] - before == length - 1
    assert_nothing_is_left(prefill)


@pytest.mark.parametrize("shape", ATTENTION.values(), ids=ATTENTION)
def test_a_repeated_prompt_gives_its_last_token_back_where_its_window_allows(simulate, shape):
    sim, lengths = simulate(shape), range(2, 2 * CHUNK + 1)
    tokens = [prompt(length, length) for length in lengths]
    assert not any(map(sim.run, tokens))
    missed = [len(one) - sim.run(one) for one in tokens]
    assert missed.count(1) >= len(lengths) - (
        0 if len(shape.groups) == 1 == shape.groups.count(Full()) else 3
    )


def test_a_state_near_the_prompts_end_serves_a_template_that_strips_the_answer(simulate):
    sim, tokens = simulate(replace(HYBRID, block=8, match_unit=2)), prompt(2 * CHUNK + 7, "strip")
    chat, _ = turn(sim, tokens, 12)
    assert turn(sim, [*tokens, 0, 0], params={"max_offload_tokens": 0})[1] == len(tokens) - 1
    assert turn(sim, [*chat, 0])[1] == len(chat) - 1


@pytest.mark.parametrize("shape", [Shape(blocks=100), HYBRID], ids=["dense", "hybrid"])
def test_answers_to_one_prompt_do_not_outgrow_its_tail(simulate, shape):
    sim, tokens = simulate(shape), prompt(CHUNK + 5, "samples")
    assert [sim.run(tokens, length) for length in (1, 9, 10)] == [0, CHUNK + 4, CHUNK + 4]


@pytest.mark.parametrize("shape", [Shape(blocks=100), HYBRID], ids=["dense", "hybrid"])
def test_an_outgrown_tail_gives_its_room_back(simulate, shape):
    sim, chat, stored = simulate(replace(shape, block=CHUNK)), prompt(2 * CHUNK + 1, "grows"), []
    for _ in range(3):
        chat, _ = turn(sim, [*chat, 7], 1)
        stored.append(sim.stats()["chunks"])
    assert stored == [stored[0]] * 3
    assert sim.stats()["stores"] == stored[0] + 2 * len(shape.groups)


@pytest.mark.skipif(not SINCE_0_35, reason="needs vLLM 0.35")
def test_a_regenerated_turn_hits_at_the_last_edge_that_an_answer_crossed(simulate):
    sim, chat = simulate(replace(HYBRID, block=CHUNK)), prompt(CHUNK + 3, "agent")
    for _ in range(5):
        chat, _ = turn(sim, last := [*chat, 7], CHUNK - 1)
    assert turn(sim, last)[1] >= (len(last) - 1) // CHUNK * CHUNK


def test_a_prompts_tail_is_found_when_only_the_attention_kv_of_an_answer_matches(simulate):
    sim, tokens = simulate(replace(HYBRID, block=8, match_unit=2)), prompt(2 * CHUNK + 7, "stop")
    chat, _ = turn(sim, tokens, 2 * CHUNK)
    assert turn(sim, [*chat[: 3 * CHUNK + 2], 0, 0])[1] == len(tokens) - 1


@pytest.mark.parametrize("shape", [Shape(blocks=100), HYBRID], ids=["dense", "hybrid"])
def test_a_decode_engine_leaves_the_hand_over_for_the_next(simulate, shape):
    prefill, decode, tokens = simulate(shape), simulate(shape), prompt(2 * CHUNK + 7, "rollouts")
    prefill.run(tokens, params={"do_remote_decode": True})
    params = prefill.answers.popitem()[1]
    assert [decode.run(tokens, n, params=params) for n in (3, 4)] == [len(tokens) - 1] * 2


def test_the_copy_of_a_hand_overs_state_takes_no_block_that_its_step_uses(simulate):
    shape, rng = replace(HYBRID, block=CHUNK, match_unit=2), random.Random(1)
    sim, reader = simulate(replace(shape, blocks=9, max_tokens=40)), simulate(shape)
    for number in range(60):
        prompts = [prompt(rng.randrange(3, 20), f"{number}.{i}") for i in range(4)]
        for i, tokens in enumerate(prompts):
            sim.add(tokens, params={"do_remote_decode": i % 2 == 0})
        sim.drain()
        for tokens in prompts:
            reader.run(tokens)  # A layer fails if it reads another request's state.
    assert reader.counts["hit_tokens"]


def test_a_hand_over_announces_no_checkpoint_that_never_comes(simulate):
    prefill = simulate(HYBRID)
    prefill.run(prompt(3 * CHUNK, "edge"), params={"do_remote_decode": True})
    assert prefill.answers.popitem()[1]["shmcache"]["chunks"] == 2


def test_a_hybrid_whose_steps_cannot_end_near_its_prompts_end_has_no_tails(simulate, monkeypatch):
    for name in ("num_prefill_lookahead_tokens", "num_hash_lookahead_tokens"):
        monkeypatch.setattr(VllmConfig, name, property(lambda _: 3, lambda *_: None))
    sim = simulate(HYBRID)
    sim.run(prompt(3 * CHUNK + 1, "mtp"), params={"do_remote_decode": True})
    assert (sim.counts["length"], sim.answers.popitem()[1]["shmcache"]["tokens"]) == (1, 0)


INVALIDATE = KvHintAction("1", "cpu.invalidate", "1.0", {"scope": "request"})
SECRETS = {
    "max_offload_tokens": {"params": {"max_offload_tokens": 0}},
    "last turn": {"params": {"retain_seconds": 0}},
    "invalidated": {"kv_hints": KvHintsEnvelope("0.1", "1", [INVALIDATE])},
    "another tenant": {"cache_salt": "a"},
    "maximum age": {},
}


@pytest.mark.parametrize("case", SECRETS)
def test_no_tail_carries_kv_that_was_kept_out_of_the_pool_or_is_erased_apart(simulate, case):
    sim, saved = simulate(Shape(blocks=4, max_tokens=12)), []
    if case == "maximum age":
        sim.cache._pool.set_tenancy(Tenancy(max_age=1000))
    sim.run(prompt(11, "secret"), **SECRETS[case])
    secret = set(sim.workers[0].memory.flatten().tolist()) - {0}
    sim.after_schedule = lambda plan: saved.extend(job.digests[-1] for job in plan.saves)
    assert [sim.run(range(6)) for _ in range(2)] == [0, sim.shape.block]
    (key,) = next(iter(sim.side.layout.chunk_bytes)).keys(saved)
    assert secret.isdisjoint(np.frombuffer(sim.cache.get(key), np.int64).tolist())


def test_a_hand_over_ends_with_a_block_if_a_second_tenant_comes_during_its_prefill(simulate):
    prefill, decode = simulate(Shape(step_tokens=2 * CHUNK)), simulate(Shape())
    tokens = prompt(3 * CHUNK - 1, "under way")
    prefill.add(tokens, params={"do_remote_decode": True})
    prefill.step()
    prefill.add(prompt(3, "secret"), cache_salt="a")
    prefill.drain()
    assert decode.run(tokens, params=prefill.answers["1"]) == 3 * CHUNK - prefill.shape.block


@pytest.mark.parametrize("hands_over", [False, True])
def test_a_hybrids_tail_carries_none_of_its_own_kv_beyond_its_limit(simulate, hands_over):
    sim, tokens = simulate(replace(HYBRID, block=8, match_unit=2)), prompt(2 * CHUNK + 5, "limit")
    saved, params = [], {"max_offload_tokens": len(tokens), "do_remote_decode": hands_over}
    sim.after_schedule = lambda plan: saved.extend(d for job in plan.saves for d in job.digests)
    sim.add(tokens, 9, params=params)
    answer = set(sim.live["1"][1][len(tokens) :].tolist())
    sim.steps(8, release=0)
    sim.drain()
    values = list(filter(None, map(sim.cache.get, sim.side.layout.chained[0].keys(saved))))
    assert values and answer.isdisjoint(np.frombuffer(b"".join(values), np.int64).tolist())


def test_a_tail_holds_only_its_own_blocks(simulate):
    sim = simulate(Shape(blocks=100, width=64), {"chunk_tokens": 4 * CHUNK})
    (nbytes,) = sim.side.layout.chunk_bytes.values()
    for key in range(sim.stats()["capacity_bytes"] // nbytes):
        sim.cache.put(str(key), b"\xee" * nbytes)
    for key in range(4):
        sim.cache.discard(str(key))
    loads = []
    sim.after_schedule = lambda plan: loads.extend(plan.loads)
    assert [sim.run([1, 2, 3]) for _ in range(2)] == [0, 2]
    (key,) = next(iter(sim.side.layout.chunk_bytes)).keys(loads[0].digests)
    assert len(value := sim.cache.get(key)) == nbytes
    assert b"\xee" * 8 not in value


def test_a_full_pool_keeps_a_tail_only_for_a_long_chain(simulate, monkeypatch):
    monkeypatch.setattr(saves, "_CHAIN_FOR_TAIL_IN_FULL_POOL", 3)
    sim = simulate(Shape(blocks=100, width=2048))
    (nbytes,) = sim.side.layout.chunk_bytes.values()
    for key in range(2 * sim.stats()["capacity_bytes"] // nbytes):
        sim.cache.put(str(key), np.zeros(nbytes, np.uint8))
    for chunks, tail in ((2, 0), (3, 4)):
        chat, _ = turn(sim, prompt(chunks * CHUNK + 3, chunks), 2)
        assert turn(sim, [*chat, 1])[1] == chunks * CHUNK + tail


def test_a_busy_engine_does_not_sit_out_a_step_for_a_tail_alone(simulate):
    sim = simulate(Shape(blocks=100))
    short, long = (turn(sim, prompt(length, length), 2)[0] for length in (6, CHUNK + 6))
    assert sim.scheduler.reset_prefix_cache()
    sim.add([1], 100)
    sim.steps(2, release=9)
    for chat in (short, long):
        sim.add([*chat, 1])
    sim.drain()
    assert sim.counts["hit_tokens"] == len(long) - 1


def image(name, offset):
    place = PlaceholderRange(offset=offset, length=2)
    return {"mm_features": [MultiModalFeatureSpec(None, "image", name, place)]}


def test_a_tail_is_keyed_by_its_salt_and_by_the_media_within_it(simulate):
    sim, tokens = simulate(Shape(blocks=100)), prompt(CHUNK + 6, "keys")

    def digest(position, **extras):
        sim.add(tokens, **extras)
        (request,) = sim.scheduler.requests.values()
        digests = Digests(request, CHUNK, 0, "")
        sim.scheduler.finish_requests(request.request_id, RequestStatus.FINISHED_ABORTED)
        assert digests.tails(1, position)[-1] == digests.tail(position).digest
        return digests.tail(position).digest

    variants = [{}, {"cache_salt": "a"}, image("cat", CHUNK + 2), image("dog", CHUNK + 2)]
    assert len({digest(CHUNK + 3, **extras) for extras in variants}) == 4
    assert len({digest(CHUNK + 2, **extras) for extras in variants}) == 2


def test_a_request_limits_its_tail_like_its_chunks(simulate):
    sim, tokens = simulate(Shape(blocks=100)), prompt(2 * CHUNK + 5, "limits")
    sim.run(tokens, params={"max_offload_tokens": CHUNK + 7})
    limited = {"max_offload_tokens": 0, "max_load_tokens": CHUNK + 2}
    assert (sim.run(tokens, params=limited), sim.run(tokens)) == (CHUNK, CHUNK + 4)


def test_only_the_prompt_has_a_tail_where_an_answers_kv_depends_on_its_start(simulate):
    sim, tokens = simulate(Shape((PromptWindow(8),), prefix_caching=False)), prompt(CHUNK + 3, 1)
    chat, _ = turn(sim, tokens)
    assert turn(sim, [*chat, 1])[1] == len(tokens)


def test_compressed_kv_has_no_tails(simulate):
    sim = simulate(Shape((Compressed(), Ring())))
    chat, _ = turn(sim, prompt(CHUNK + 1, "compressed"))
    assert (turn(sim, [*chat, 1])[1], sim.stats()["chunks"]) == (CHUNK, 2)


@pytest.mark.parametrize("shape", [Shape(), HYBRID], ids=["dense", "hybrid"])
def test_the_simulation_notices_a_tail_that_is_not_loaded(simulate, shape):
    sim = simulate(shape)
    chat, _ = turn(sim, prompt(CHUNK + 1, "control"))
    sim.workers[0].memory.zero_()
    sim.after_schedule = lambda plan: [load.tail.popitem() for load in plan.loads]
    with pytest.raises(AssertionError, match="wrong KV"):
        turn(sim, [*chat, 1])
