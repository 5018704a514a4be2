"""Seeded random traffic through vLLM's real scheduler, with every fault at once.

SHMCACHE_TEST_REQUESTS sets the number of requests, which the shapes share equally.
"""

import gc
import itertools
import os
import sys
from collections import deque

import pytest
from simulation import Shape
from tiny_models import VOCABULARY
from vllm.v1.request import RequestStatus

from shmcache.integrations.vllm._keys import shard_group_keys

SHAPES = {
    "dense": Shape(),
    "dense, async": Shape(async_scheduling=True),
    "no prefix cache, async": Shape(prefix_caching=False, async_scheduling=True),
    "tensor parallel": Shape(tp=2),
    "mla, async": Shape(mla=True, tp=2, async_scheduling=True),
    "pipeline": Shape(pp=2, tp=2),
    "long window": Shape(windows=(None, 21), blocks=70),
    "short window, async": Shape(windows=(None, 3, 8), blocks=90, async_scheduling=True),
    "only windows": Shape(windows=(13,), blocks=24),
    "drafts, priorities": Shape(drafts=3, policy="priority"),
    "drafts, window, async": Shape(drafts=3, windows=(None, 12), blocks=70, async_scheduling=True),
    "windows, pipeline": Shape(windows=(None, 12), pp=2, blocks=70),
}
REQUESTS = -(-int(os.environ.get("SHMCACHE_TEST_REQUESTS", 4800)) // len(SHAPES))


def drive(sim, requests):
    rng, scheduler, cache = sim.rng, sim.scheduler, sim.side._link.cache()
    chats = deque([[1, 2, 3] * 6], maxlen=40)
    lanes = sorted({lane for worker in sim.workers for lane in worker.side.lanes})

    def lose_a_chunk(plan):
        for load in plan.loads:
            if rng.random() < 0.15:
                cache.delete(rng.choice(shard_group_keys(load.digests, rng.choice(lanes))))

    sim.after_schedule = lose_a_chunk
    for _ in range(requests):
        history = rng.choice(chats)
        kept = rng.choice([len(history), len(history), rng.randrange(len(history)), 0]) % 70
        fresh = rng.choices(range(VOCABULARY), k=rng.randrange(0 if kept else 1, 20))
        salt = rng.choice([0] * 9 + [1])
        chats.append(
            sim.add(
                history[:kept] + fresh,
                rng.choice([1, 2, 5, 12, 30]),
                variant=salt,
                priority=rng.randrange(3),
                cache_salt="salt" if salt else None,
                sampling={"skip_reading_prefix_cache": rng.random() < 0.03},
            )
        )
        if rng.random() < 0.003:
            cache.clear() if rng.random() < 0.5 else scheduler.reset_connector_cache()
        for _ in range(100_000):
            if len(scheduler.requests) < 8 and rng.random() < 0.7:
                break
            sim.step()
            if scheduler.requests and rng.random() < 0.02:
                victim = rng.choice(list(scheduler.requests))
                aborted = scheduler.finish_requests(victim, RequestStatus.FINISHED_ABORTED)
                sim.counts["aborted"] += len(aborted)
        else:
            raise AssertionError("the engine is stuck")
    sim.drain()


def assert_nothing_is_left(sim):
    counts, scheduler = sim.counts, sim.scheduler
    assert counts["length"] + counts["aborted"] == counts["requests"]
    assert not counts["dropped_error"]
    assert not scheduler.requests
    assert not scheduler.finished_recving_kv_req_ids | scheduler.failed_recving_kv_req_ids
    assert scheduler.kv_cache_manager.block_pool.get_num_free_blocks() == sim.shape.blocks - 1
    assert not sim.side._tracked
    assert not sim.side._plan.loads + sim.side._plan.saves
    assert not any(worker.side._tasks for worker in sim.workers)
    clients = sim.side._link.cache().stats().as_dict()["clients"]
    assert not any(client["pins"] or client["writing_bytes"] for client in clients)


def live_allocations():
    gc.collect()
    return sys.getallocatedblocks()


@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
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
    assert bool(sim.counts["rejected_drafts"]) == bool(shape.drafts)
    print(dict(sim.counts), growth)


@pytest.mark.parametrize("synchronous", [False, True])
def test_the_same_holds_on_the_real_threads(simulate, synchronous):
    shape = Shape(windows=(None, 12), tp=2, blocks=70, async_scheduling=True, prefix_caching=False)
    sim = simulate(shape, {"size": "64MiB", "synchronous": synchronous}, late=False)
    drive(sim, 150)
    assert_nothing_is_left(sim)
    assert sim.counts["hit_tokens"]


def test_the_simulation_notices_a_missing_fence(simulate):
    sim = simulate(Shape(prefix_caching=False), {"size": "64MiB"})
    sim.side._reused_blocks = lambda output: set()
    with pytest.raises(AssertionError, match="wrong KV"):
        drive(sim, 2000)
