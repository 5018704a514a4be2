"""Seeded random traffic for the simulation, with every fault at once."""

from collections import deque

from tiny_models import VOCABULARY
from vllm.v1.request import RequestStatus

from shmcache._client.engine import TAIL_MARK


def drive(sim, requests, *, scale=1, losses=0.15, faults=True, params=lambda: None):
    """Prompts grow with `scale`, and a share `losses` of the loads lose a chunk."""
    rng, scheduler = sim.rng, sim.scheduler
    chats = deque([[1, 2, 3] * 6 * scale], maxlen=40)

    def lose_a_chunk(plan):
        for load in getattr(plan, "loads", ()):
            sim.counts["loaded_tails"] += bool(load.tail)
            loses_tail = load.tail and sim.counts["loaded_tails"] % 4 == 2
            if faults and (loses_tail or rng.random() < losses):
                part = rng.choice(list(sim.side.layout.chunk_bytes))
                key = rng.choice(part.keys(load.digests[-1 if loses_tail else -6 :]))
                sim.counts["lost_tails"] += sim.cache.delete(key) and key.startswith(TAIL_MARK)

    sim.after_schedule = lose_a_chunk
    longest = 70 if scale == 1 else 40 * scale
    for _ in range(requests):
        history = rng.choice(chats)
        kept = rng.choice([len(history), len(history), rng.randrange(len(history)), 0]) % longest
        fresh = rng.choices(range(VOCABULARY), k=rng.randrange(0 if kept else 1, 20 * scale))
        salt = rng.choice([0] * 9 + [1])
        chats.append(
            sim.add(
                history[:kept] + fresh,
                rng.choice([1, 2, 5, 12, 30]),
                variant=salt,
                params=params() or ({"do_remote_decode": True} if rng.random() < 0.05 else None),
                stops=rng.random() < 0.5,
                priority=rng.randrange(3),
                cache_salt="salt" if salt else None,
                sampling={"skip_reading_prefix_cache": rng.random() < 0.03},
            )
        )
        if faults and rng.random() < 0.01:
            _reset(sim)
        for _ in range(5_000 if sim.late else 100_000):
            if len(scheduler.requests) < 8 and rng.random() < 0.7:
                break
            sim.step()
            if faults and scheduler.requests and rng.random() < 0.02:
                victim = rng.choice(list(scheduler.requests))
                aborted = scheduler.finish_requests(victim, RequestStatus.FINISHED_ABORTED)
                sim.counts["aborted"] += len(aborted)
        else:
            raise AssertionError("the engine is stuck")
    sim.drain()


def _reset(sim):
    choice = sim.rng.random()
    if choice < 0.15:
        sim.cache.clear()
    elif choice < 0.3:  # This clears nothing, but has the weights checked.
        sim.scheduler.reset_connector_cache()
    elif sim.shape.pp == 1 and not sim.shape.async_scheduling:
        # vLLM itself cannot reset while it has a step in flight.
        assert sim.scheduler.reset_prefix_cache(reset_running_requests=True)


def assert_nothing_is_left(sim):
    counts, scheduler = sim.counts, sim.scheduler
    assert counts["length"] + counts["stop"] + counts["aborted"] == counts["requests"]
    assert not counts["dropped_error"]
    assert not scheduler.requests
    assert not scheduler.finished_recving_kv_req_ids | scheduler.failed_recving_kv_req_ids
    assert sim.free_blocks == sim.shape.blocks - 1
    assert sim.is_idle()
    clients = sim.stats()["clients"]
    assert not any(client["pins"] or client["writing_bytes"] for client in clients)
