"""Under a burst of requests, a hit costs the engine no more than a miss."""

import pytest
from simulated_groups import Full, State, Window
from simulation import CHUNK, BareWorker, Shape
from tiny_models import prompt
from vllm.v1.request import RequestStatus

PREFIX = prompt(6 * CHUNK, "shared")
ROOMY = {"blocks": 600, "max_requests": 16, "step_tokens": 256}


def warm(simulate, shape, prompts):
    writer = simulate(shape)
    for tokens in prompts:
        writer.run(tokens)
    return simulate(shape)


def burst(sim):
    for seed in range(16):
        sim.add(PREFIX + prompt(6, seed), 4)


@pytest.mark.parametrize("groups", [(), (Window(12),), (State(),)], ids=["full", "window", "state"])
@pytest.mark.parametrize("asynchronous", [False, True])
def test_sixteen_requests_with_one_prefix_load_it_once(simulate, groups, asynchronous):
    shape = Shape((Full(), *groups), async_scheduling=asynchronous, **ROOMY)
    sim = warm(simulate, shape, [[*PREFIX, 1]])
    loads = sim.watch_loads()
    burst(sim)
    sim.drain()
    assert loads == [6]
    assert sim.counts["computed_tokens"] == 16 * (6 + 3)


def test_sixteen_equal_prompts_that_end_on_a_chunk_load_it_once(simulate):
    sim = warm(simulate, Shape(**ROOMY | {"max_requests": 4}), [PREFIX])
    loads = sim.watch_loads()
    for seed in range(16):
        sim.add(PREFIX, 4 + seed)
    sim.drain()
    assert loads == [6]


def test_without_prefix_caching_no_request_waits_for_another(simulate):
    sim = warm(simulate, Shape(prefix_caching=False, **ROOMY), [PREFIX])
    loads = sim.watch_loads()
    burst(sim)
    sim.step(release=0)
    assert len(loads) > 1
    sim.drain()
    assert sim.counts["hit_tokens"] == 16 * len(PREFIX)


def test_another_request_loads_if_the_first_is_aborted(simulate):
    sim = warm(simulate, Shape(**ROOMY), [PREFIX])
    loads = sim.watch_loads()
    burst(sim)
    sim.step(release=0)
    sim.scheduler.finish_requests("1", RequestStatus.FINISHED_ABORTED)
    sim.drain()
    assert (loads, sim.counts["hit_tokens"], sim.counts["length"]) == ([6, 6], len(PREFIX), 15)


def test_the_others_go_on_if_the_first_load_fails(simulate):
    sim = warm(simulate, Shape(**ROOMY), [PREFIX])
    (part,) = sim.side.layout.chunk_bytes
    loads = sim.watch_loads(lambda job: [sim.cache.delete(k) for k in part.keys(job.digests)[4:]])
    burst(sim)
    sim.drain()
    assert (loads, sim.counts["length"]) == ([6, 4], 16)


@pytest.mark.parametrize(
    "limits",
    [{"max_requests": 3}, {"step_tokens": 16}, {"blocks": 80}],
    ids=["few slots", "small steps", "tight KV"],
)
def test_hits_take_no_more_room_and_preempt_no_more_than_misses(simulate, limits):
    shape, prompts = Shape(**ROOMY | limits), [prompt(50, seed) for seed in range(20)]
    hits = warm(simulate, shape, prompts)
    misses = simulate(shape, kv_transfer_config=None, worker=BareWorker)
    for sim in (hits, misses):
        for tokens in prompts:
            sim.add(tokens, 40)
        sim.drain()
    assert hits.counts["hit_tokens"] >= 20 * 48
    for name in ("steps", "preemptions", "peak_blocks"):
        assert hits.counts[name] <= 1.1 * misses.counts[name], name


def test_a_load_does_not_take_the_blocks_that_a_running_request_needs_next(simulate):
    sim = warm(simulate, Shape(blocks=15), [PREFIX])
    sim.add(prompt(7, "runs"), 5)
    sim.step(release=9)
    sim.add(PREFIX)  # Its twelve blocks are all that is free.
    sim.steps(4, release=0)
    assert (sim.counts["length"], sim.counts["preemptions"]) == (1, 0)
    sim.drain()
    assert sim.counts["hit_tokens"] == len(PREFIX) - 1
