"""What each kind of cache group stores, and what then hits."""

import pytest
import torch
from simulated_groups import (
    SINCE_0_35,
    Compressed,
    DraftWindow,
    Full,
    PromptWindow,
    Ring,
    State,
    Window,
)
from simulation import BLOCK, CHUNK, Shape
from tiny_models import prompt
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.linear import QKVParallelLinear
from vllm.model_executor.model_loader.reload import record_metadata_for_reloading
from vllm.platforms.cpu import CpuPlatform

TOKENS = prompt(4 * CHUNK + 1, "groups")
ALL = 4 * CHUNK
HYBRID = Shape((Full(), State()), blocks=100)
#: A chunk is one block, as by default in a real hybrid, or two, as `chunk_tokens` can make it.
CHUNKS = pytest.mark.parametrize("chunk", [BLOCK, 2 * BLOCK])


def checkpoints_of(sim):
    """Returns a list that will hold the position of each saved state, in tokens."""
    positions, chunk = [], sim.side.layout.chunk_tokens
    sim.after_schedule = lambda plan: positions.extend(
        job.rows[1].end * chunk for job in plan.saves if 1 in job.rows
    )
    return positions


@CHUNKS
def test_a_repeated_prompt_hits_at_a_hybrids_last_edge_before_its_last_token(simulate, chunk):
    writer, reader = (simulate(HYBRID, {"chunk_tokens": chunk}) for _ in range(2))
    for length in range(4 * chunk - 1, 5 * chunk + 2):
        tokens = prompt(length, length)
        # A state at a block's edge inside the chunk is one that vLLM offers near the prompt's end.
        assert (writer.run(tokens), reader.run(tokens)) == (0, (length - 1) // BLOCK * BLOCK)


@CHUNKS
def test_a_chat_whose_answers_are_rewritten_hits_at_each_prompts_last_edge(simulate, chunk):
    engines = [simulate(HYBRID, {"chunk_tokens": chunk}) for _ in range(2)]
    chat, expected = TOKENS, [0]
    for turn in range(4):
        sim = engines[turn % 2]
        before = sim.counts["hit_tokens"]
        assert sim.scheduler.reset_prefix_cache()
        expected.append((len(chat) - 1) // BLOCK * BLOCK)
        sim.add(chat, 11)
        chat = chat + prompt(17, turn)
        sim.drain()
        assert sim.counts["hit_tokens"] - before == expected[-2]


@CHUNKS
def test_a_system_prompt_that_two_engines_have_seen_gets_a_checkpoint(simulate, chunk):
    engines = [simulate(HYBRID, {"chunk_tokens": chunk}) for _ in range(3)]
    hits = [sim.run(TOKENS + prompt(30, seed)) for seed, sim in enumerate(engines)]
    assert hits == [0, 0, ALL]


def test_a_checkpoint_that_only_the_engine_has_is_saved_again(simulate):
    sim = simulate(HYBRID)
    sim.run(TOKENS)
    sim.cache.clear()
    sim.add(TOKENS)
    sim.drain()
    assert sim.run(TOKENS) == ALL


def test_periodic_checkpoints_add_at_most_a_quarter_to_the_attention_kv(simulate):
    shape = Shape((Full(), State(), State()), blocks=100, retention=None, step_tokens=BLOCK)
    sim = simulate(shape, {"chunk_tokens": BLOCK})
    saved = checkpoints_of(sim)
    tokens = sim.add(prompt(71, "periodic"), 70)
    sim.drain()
    # A checkpoint has two blocks, so one is due after every eight blocks of attention.
    assert saved == [32, 64, 68, 100, 132, 140]
    assert sim.run(tokens) == 140
    assert sim.run(tokens[:60]) == 32


def test_a_lost_checkpoint_falls_back_to_an_earlier_one(simulate):
    sim = simulate(HYBRID)
    longer = TOKENS + prompt(2 * CHUNK, "more")
    assert (sim.run(TOKENS), sim.run(longer)) == (0, len(TOKENS))
    state = max(sim.side.layout.chunk_bytes)
    sim.watch_loads(
        lambda job: len(job.digests) == 6 and sim.cache.delete(state.keys(job.digests)[5])
    )
    assert sim.run(longer) == ALL


@pytest.mark.parametrize("extra", [Window(4), Ring()], ids=["window", "ring"])
def test_a_hit_on_compressed_kv_ends_on_a_whole_chunk(simulate, extra):
    sim = simulate(Shape((Compressed(), extra)))
    assert [sim.run(TOKENS), sim.run(TOKENS), sim.run(TOKENS[:ALL])] == [0, ALL, ALL - CHUNK]
    assert sim.stats()["chunks"] == (4 if extra == Ring() else 8)


def test_kv_that_depends_on_where_the_prompt_ended_is_not_saved(simulate):
    sim = simulate(Shape((PromptWindow(64),), prefix_caching=False))
    chat = sim.add(TOKENS, 3 * CHUNK)
    sim.drain()
    assert sim.run(chat) == len(TOKENS)


@pytest.mark.skipif(not SINCE_0_35, reason="needs vLLM 0.35")
def test_a_drafters_window_does_not_keep_the_rest_from_hitting(simulate):
    sim = simulate(Shape((Full(), DraftWindow(6)), blocks=60))
    sim.run(TOKENS)
    assert sim.run(TOKENS + prompt(20, "more")) == ALL
    assert sim.run(TOKENS) >= ALL - CHUNK


def test_decode_context_parallelism_keeps_a_chunk_for_each_rank(simulate):
    sim = simulate(Shape(mla=True, tp=2, dcp=2))
    assert (sim.run(TOKENS), sim.run(TOKENS), sim.stats()["chunks"]) == (0, ALL, 10)
    assert simulate(Shape(mla=True, tp=2)).run(TOKENS) == 0
    with pytest.raises(ValueError, match="multiple of the block size, 8"):
        simulate(Shape(tp=2, dcp=2), {"chunk_tokens": BLOCK})


def test_mla_is_stored_once_and_shared_between_tensor_parallel_sizes(simulate):
    sim = simulate(Shape(mla=True, tp=4))
    assert (sim.run(TOKENS), sim.run(TOKENS), sim.stats()["chunks"]) == (0, ALL, 5)
    assert sim.counts["loaded_bytes"] / 4 == 4 * sim.counts["saved_bytes"] / 5  # No tail is loaded.
    assert [simulate(Shape(mla=True, tp=tp)).run(TOKENS) for tp in (1, 2)] == [ALL, ALL]


def projection(replicas):
    """vLLM's own layer, as one of eight ranks would make it."""
    linear, parameter = "vllm.model_executor.layers.linear", "vllm.model_executor.parameter"
    with pytest.MonkeyPatch.context() as patch:
        for module in (linear, parameter):
            patch.setattr(f"{module}.get_tensor_model_parallel_world_size", lambda: 8)
            patch.setattr(f"{module}.get_tensor_model_parallel_rank", lambda: 0)
        patch.setattr(CpuPlatform, "check_and_update_config", lambda *_, **__: None)
        with set_current_vllm_config(VllmConfig()):
            return QKVParallelLinear(16, 2, total_num_heads=8, total_num_kv_heads=8 // replicas)


class Layer(Attention):
    def __init__(self):
        torch.nn.Module.__init__(self)

    def get_attn_backend(self):
        return type("Backend", (), {"get_name": staticmethod(lambda: "SIMULATED")})


def with_projections(*replicas):
    """Gives the engine a model, in which the KV heads of each layer are repeated so many times."""
    blocks = [torch.nn.Sequential(projection(count), Layer()) for count in replicas]
    model = torch.nn.Sequential(*blocks)
    record_metadata_for_reloading(model)

    def change(config):
        layers = {f"0.0.{index}": block[1] for index, block in enumerate(model)}
        config.compilation_config.static_forward_context = layers

    return change


@pytest.mark.parametrize(("replicas", "copies"), [((4, 4), 2), ((4, 2), 4), ((4, 1), 8)])
def test_kv_heads_that_several_ranks_repeat_are_stored_once(simulate, replicas, copies):
    model = with_projections(*replicas)
    sim = simulate(Shape(tp=8, replicas=min(replicas)), change=model)
    assert (sim.run(TOKENS), sim.run(TOKENS), sim.stats()["chunks"]) == (0, ALL, 5 * copies)
