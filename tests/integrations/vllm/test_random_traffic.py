"""Seeded random traffic through vLLM's real scheduler, with every fault at once.

SHMCACHE_TEST_REQUESTS sets the number of requests, which the shapes share equally.
"""

import gc
import itertools
import os
import sys

import pytest
from simulated_groups import (
    SINCE_0_35,
    ChunkedLocal,
    Compressed,
    DraftWindow,
    Full,
    PromptWindow,
    ReplayedWindow,
    Ring,
    Sink,
    State,
    Window,
)
from simulated_traffic import assert_nothing_is_left, drive
from simulation import Shape

from shmcache.integrations.vllm._groups import Layout

FULL, STATE = Full(), State()
SHAPES = {
    "dense": Shape(),
    "dense, async": Shape(async_scheduling=True),
    "no prefix cache, async": Shape(prefix_caching=False, async_scheduling=True),
    "tensor parallel": Shape(tp=2),
    "mla, async": Shape(mla=True, tp=2, async_scheduling=True),
    "pipeline": Shape(pp=2, tp=2),
    "long window": Shape((FULL, Window(21)), blocks=55),
    "short window, async": Shape(
        (FULL, Window(3), Window(8)), blocks=70, max_requests=8, async_scheduling=True
    ),
    "only windows": Shape((Window(13),), blocks=24, retention=None),
    "drafts, priorities": Shape(drafts=3, policy="priority"),
    "drafts, window, async": Shape((FULL, Window(12)), drafts=3, blocks=55, async_scheduling=True),
    "windows, pipeline": Shape((FULL, Window(12)), pp=2, blocks=55, retention=None),
    "chunked local": Shape((FULL, ChunkedLocal(16)), blocks=60),
    "prompt and window": Shape((PromptWindow(8),), prefix_caching=False),
    "compressed, ring": Shape((Compressed(), Window(4), Ring()), blocks=60),
    "replayed window": Shape((Compressed(), ReplayedWindow(8)), blocks=60),
    "decode context parallel": Shape(tp=2, dcp=2, blocks=20),
    "hybrid": Shape((FULL, STATE, STATE), blocks=50),
    "hybrid, window, async": Shape((FULL, Window(8), STATE), blocks=60, async_scheduling=True),
    "hybrid, drafts, every state": Shape((FULL, STATE), drafts=2, blocks=50, retention=None),
    "hybrid, drafts, async": Shape((FULL, STATE), drafts=2, blocks=50, async_scheduling=True),
    "hybrid, pipeline, priorities": Shape((FULL, STATE), pp=2, policy="priority"),
    "hybrid, partial matches, async": Shape(
        (FULL, STATE), block=8, match_unit=2, blocks=30, async_scheduling=True
    ),
    "only state": Shape((STATE,), blocks=7),
}
if SINCE_0_35:  # vLLM 0.33 lacks the first of these, and cannot make its manager for the second.
    SHAPES["drafter's window"] = Shape((FULL, DraftWindow(6)), blocks=50, retention=None)
    SHAPES["sinks"] = Shape((Sink(),))
REQUESTS = -(-int(os.environ.get("SHMCACHE_TEST_REQUESTS", 6000)) // len(SHAPES))


def real_size(block, *groups, **more):
    """The longest prompt has 12 chunks, and the KV cache holds about two of them."""
    chunk = max(256, block)
    blocks = (20 + 6 * len(groups)) * chunk // block
    sizes = {"step_tokens": 3 * chunk + 100, "max_tokens": 16 * chunk, "blocks": blocks}
    return Shape(groups, block=block, **sizes | more)


#: The block sizes that vLLM gives these models on one GPU.
MODELS = {
    "Qwen3-Next-80B": real_size(544, FULL, STATE, STATE, STATE, async_scheduling=True),
    "Qwen3.5-27B": real_size(784, FULL, STATE, STATE, STATE, drafts=2),
    "Qwen3.5-35B-A3B": real_size(1056, FULL, STATE, drafts=1, async_scheduling=True),
    "Nemotron-3-Nano-30B": real_size(2096, FULL, STATE, STATE, step_tokens=2048),
    "DeepSeek-V3.2": real_size(64, FULL, mla=True, tp=2, drafts=1, async_scheduling=True),
    "DeepSeek-V4": real_size(256, Compressed(), Window(128), Window(8), async_scheduling=True),
    "Llama 4": real_size(16, FULL, ChunkedLocal(512), drafts=2),
}


@pytest.fixture
def tails_end_anywhere(monkeypatch):
    """The traffic has two tenants, which would leave tails inside a block untested."""
    monkeypatch.setattr(Layout, "keep_old_kv_out_of_tails", lambda layout: None)


def live_allocations():
    gc.collect()
    return sys.getallocatedblocks()


@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
@pytest.mark.usefixtures("tails_end_anywhere")
def test_no_wrong_kv_no_stuck_request_and_no_leak(simulate, shape):
    sim = simulate(shape, {"size": "64MiB"})
    allocations = []
    for third in range(3):
        drive(sim, (REQUESTS + third) // 3)
        assert_nothing_is_left(sim)
        allocations.append(live_allocations())

    # A leak grows in every stretch; a table that is filled on first use grows in one.
    growth = [after - before for before, after in itertools.pairwise(allocations)]
    assert min(growth) < 300 and max(growth) < 1000, "memory is not flat"
    for event in ("hit_tokens", "failed_loads", "preemptions", "aborted"):
        assert sim.counts[event], f"the traffic had no {event}"
    has_tails = {type(kind) for kind in shape.groups}.isdisjoint({Compressed, DraftWindow})
    assert bool(sim.counts["loaded_tails"]) == bool(sim.counts["lost_tails"]) == has_tails
    assert bool(sim.counts["rejected_drafts"]) == bool(shape.drafts)
    print(dict(sim.counts), growth)


@pytest.mark.parametrize("synchronous", [False, True])
def test_the_same_holds_on_the_real_threads(simulate, synchronous):
    shape = Shape((FULL, Window(12)), tp=2, blocks=70, async_scheduling=True, prefix_caching=False)
    sim = simulate(shape, {"size": "64MiB", "synchronous": synchronous}, late=False)
    drive(sim, 150)
    assert_nothing_is_left(sim)
    assert sim.counts["hit_tokens"]


@pytest.mark.parametrize("shape", MODELS.values(), ids=MODELS)
@pytest.mark.usefixtures("tails_end_anywhere")
def test_the_same_holds_with_the_block_sizes_of_real_models(simulate, shape):
    sim = simulate(shape, {"size": "64MiB", "chunk_tokens": None})
    assert sim.side.layout.chunk_tokens == max(256, shape.block)
    drive(sim, 60, scale=sim.side.layout.chunk_tokens // 5, losses=0.4)
    assert_nothing_is_left(sim)
    for event in ("hit_tokens", "failed_loads"):
        assert sim.counts[event], f"the traffic had no {event}"
    print(dict(sim.counts))


def test_the_same_holds_in_a_full_pool(simulate):
    sim = simulate(Shape(async_scheduling=True, width=2048))
    drive(sim, 150)
    assert_nothing_is_left(sim)
    assert sim.counts["hit_tokens"] and sim.stats()["evictions"]


@pytest.mark.usefixtures("tails_end_anywhere")
def test_the_simulation_notices_saves_that_do_not_hold_their_blocks(simulate):
    sim = simulate(Shape(prefix_caching=False), {"size": "64MiB"})
    sim.side._jobs._hold = lambda transfer: None
    with pytest.raises(AssertionError, match="wrong KV"):
        drive(sim, 2000)


@pytest.mark.usefixtures("tails_end_anywhere")
def test_the_simulation_notices_a_state_that_is_not_loaded(simulate):
    sim = simulate(Shape((FULL, STATE)), {"size": "64MiB"})
    group = sim.side.layout.groups[1]
    rows_to_load = group.rows_to_load
    group.rows_to_load = lambda ids, local, end: rows_to_load(lambda *_: [], local, end)
    with pytest.raises(AssertionError, match="wrong KV"):
        drive(sim, 2000)


@pytest.mark.parametrize("groups", [(FULL, STATE), (Compressed(), Ring())], ids=["state", "ring"])
@pytest.mark.usefixtures("tails_end_anywhere")
def test_the_simulation_notices_a_hit_that_ends_inside_a_chunk(simulate, groups):
    sim = simulate(Shape(groups), {"size": "64MiB"})
    tokens = sim.add(range(17))
    sim.drain()
    assert sim.run(tokens[:16]) < 16 - 1
    sim.side.layout.whole_chunks = False
    with pytest.raises(AssertionError, match="wrong KV"):
        sim.run(tokens[:16])
