"""Each hazard by itself, on vLLM's real scheduler with simulated workers."""

import signal
import sys
import threading
import time
from concurrent.futures import Future
from pathlib import Path

import pytest
from daemons import Daemon
from simulation import CHUNK, Shape
from support import eventually
from tiny_models import prompt

import shmcache
from shmcache.integrations.vllm._keys import shard_group_keys
from shmcache.integrations.vllm._messages import ShardGroup
from shmcache.integrations.vllm._scheduler import scheduler
from shmcache.integrations.vllm._worker import worker

sys.path.insert(0, str(Path(__file__).parents[2] / "transfer"))
from fake_device import FakeDevice

TOKENS = prompt(4 * CHUNK + 1, "hazards")
ALL = 4 * CHUNK


def pool_of(sim):
    return sim.side._link.cache()


def stats(sim):
    return pool_of(sim).stats().as_dict()


def loads_of(sim, action=lambda load: None):
    """A list that will hold each load's length in chunks."""
    lengths = []

    def watch(plan):
        for load in plan.loads:
            lengths.append(len(load.digests))
            action(load)

    sim.after_schedule = watch
    return lengths


@pytest.mark.parametrize("shape", [Shape(tp=2), Shape(pp=2)], ids=["tensor", "pipeline"])
def test_a_chunk_that_one_rank_loses_is_recomputed_and_not_offered_again(simulate, shape):
    sim = simulate(shape)
    sim.run(TOKENS)
    copier = sim.workers[1].side.lanes[ShardGroup(1, 0)]._copier
    load = copier.load  # the chunk stays in the pool, so only the report can stop another offer
    copier.load = lambda cache, keys, table: min(2, load(cache, keys, table))
    lengths = loads_of(sim)
    assert sim.run(TOKENS) == 2 * CHUNK
    assert lengths == [4, 2]
    assert sim.counts["dropped_lost"] == 2


def test_a_failed_load_that_vllm_has_no_room_to_retry_is_recomputed(simulate):
    sim = simulate(Shape(blocks=12))
    sim.run(TOKENS)
    lengths = loads_of(
        sim, lambda job: pool_of(sim).delete(shard_group_keys(job.digests, ShardGroup(0, 0))[3])
    )
    assert sim.scheduler.reset_prefix_cache()
    sim.add(TOKENS)
    for _ in range(10):
        sim.step(release=9)
    assert (lengths, sim.counts["length"]) == ([4], 2)


def test_a_hit_needs_every_rank(simulate):
    sim = simulate(Shape(tp=2, pp=2))
    sim.run(TOKENS)
    digests = []
    loads_of(sim, lambda load: digests.extend(load.digests))
    assert sim.run(TOKENS) == ALL
    pool_of(sim).delete(shard_group_keys(digests, ShardGroup(3, 0))[3])
    assert sim.run(TOKENS) == 3 * CHUNK
    assert not sim.counts["failed_loads"]


def test_mla_is_stored_once_and_loaded_by_every_rank(simulate):
    sim = simulate(Shape(mla=True, tp=4))
    assert (sim.run(TOKENS), sim.run(TOKENS)) == (0, ALL)
    assert stats(sim)["chunks"] == 4
    assert sim.counts["loaded_bytes"] == 4 * sim.counts["saved_bytes"]


def test_a_worker_whose_copies_raise_gives_misses(simulate):
    sim = simulate(late=False)
    sim.run(TOKENS)
    copier = sim.workers[0].side.lanes[ShardGroup(0, 0)]._copier
    copier.load = copier.save = lambda *_, **__: 1 / 0
    assert sim.run(TOKENS) == 0
    assert sim.counts["length"] == 2
    assert sim.counts["dropped_error"]


@pytest.mark.parametrize("shape", [Shape(), Shape(async_scheduling=True)], ids=["sync", "async"])
def test_a_chunk_that_the_last_step_completes_is_saved(simulate, shape):
    sim = simulate(shape)
    chat = sim.add(TOKENS[:5], 2 * CHUNK - 4)
    sim.drain()
    assert sim.run(chat) == 2 * CHUNK


def test_a_reset_also_removes_what_is_being_stored_or_still_computed(simulate):
    sim = simulate()
    chat = sim.add(TOKENS, 3 * CHUNK)
    sim.step(release=0)
    assert sim.workers[0].held
    assert sim.scheduler.reset_connector_cache()
    sim.drain()
    assert stats(sim)["chunks"] == 0
    assert sim.run(chat) == 0


def test_saves_in_flight_do_not_make_a_reset_of_the_local_cache_fail(simulate):
    sim = simulate()
    sim.add(TOKENS, 5)
    sim.step(release=0)
    assert sim.scheduler.reset_prefix_cache(reset_running_requests=True, reset_connector=True)


def test_after_a_reset_that_failed_nothing_is_read_until_one_works(simulate, monkeypatch):
    def busy(_):
        raise shmcache.PoolBusy("busy")

    sim = simulate()
    sim.run(TOKENS)
    with monkeypatch.context() as patch:
        patch.setattr(shmcache.Cache, "clear", busy)
        assert not sim.scheduler.reset_connector_cache()
        assert sim.run(TOKENS) == 0
    assert (sim.run(TOKENS), sim.run(TOKENS)) == (0, ALL)


def test_a_store_does_not_cross_into_a_pool_that_replaced_its_own(simulate, pool_name):
    sim = simulate()
    sim.add(TOKENS)
    sim.step(release=0)
    shmcache.destroy(pool_name)
    with shmcache.create(pool_name, size="16MiB") as successor:
        sim.drain()
        assert successor.stats().as_dict()["chunks"] == 0


def test_a_save_whose_parent_was_evicted_repairs_the_prefix(simulate):
    sim = simulate()
    keys = []
    sim.after_schedule = lambda plan: [keys.extend(job.digests) for job in plan.saves]
    chat = sim.add(TOKENS, 3 * CHUNK)
    sim.step(release=9)
    pool_of(sim).delete(shard_group_keys(keys, ShardGroup(0, 0))[3])
    sim.drain()
    assert sim.counts["dropped_no_parent"]
    assert sim.run(chat) == 7 * CHUNK


def test_repeated_lookups_change_nothing_in_the_pool(simulate):
    sim = simulate()
    sim.run(TOKENS)
    sim.add(TOKENS)
    (request,) = sim.scheduler.requests.values()
    before = stats(sim)
    for _ in range(20):
        assert sim.scheduler.connector.get_num_new_matched_tokens(request, 0) == (ALL, True)
    for name in ("hits", "misses", "bytes"):
        assert stats(sim)[name] == before[name]


def test_a_miss_hashes_one_chunk_however_long_the_prompt(simulate):
    sim = simulate()
    sim.add(prompt(200, "long"))
    (request,) = sim.scheduler.requests.values()
    assert sim.scheduler.connector.get_num_new_matched_tokens(request, 0) == (0, False)
    assert len(sim.side._tracked[request.request_id].digests._digests) == 1


def test_a_prefix_that_only_the_local_cache_serves_stays_in_the_pool(simulate):
    sim = simulate()
    sim.run(TOKENS)
    for turn in range(300):
        sim.add(TOKENS)
        sim.add(prompt(3 * CHUNK, turn))
        sim.drain()
    assert stats(sim)["evictions"] > 300
    assert sim.counts["hit_tokens"] == 0
    assert stats(sim)["stores"] == 4 + 3 * 300  # it never had to be stored again
    assert sim.run(TOKENS) == ALL


def test_a_full_pool_drops_stores(simulate, pool_name):
    sim = simulate()
    with shmcache.attach(pool_name, namespace="neighbour") as hog:
        pins = [hog.pin(str(key)) for key in range(999) if hog.put(str(key), b"x")]
        assert (sim.run(TOKENS), sim.run(TOKENS)) == (0, 0)
        assert sim.counts["dropped_refused"] == 8
        for pin in pins:
            pin.release()


def test_a_stalled_copy_delays_no_step_and_is_cut_short_when_its_blocks_are_reused(
    simulate, monkeypatch
):
    monkeypatch.setattr(worker, "_FENCE_SECONDS", 0.05)
    sim = simulate(Shape(prefix_caching=False), late=False)
    side, resume = sim.workers[0].side, threading.Event()
    run = side._run
    side._run = lambda *args: resume.wait(60) and run(*args)
    for tokens in (TOKENS, prompt(len(TOKENS), "overwrites")):
        sim.add(tokens)
        sim.step()
    assert sim.counts["length"] == 2
    resume.set()
    sim.drain()
    assert sim.counts["dropped_reused"] == 4
    assert sim.run(TOKENS) == 0


def test_nothing_is_saved_from_a_forward_pass_that_raised(simulate):
    sim = simulate()
    sim.add(TOKENS)
    plan = sim.scheduler.schedule().kv_connector_metadata
    connector = sim.workers[0].connector
    connector.handle_preemptions(plan)
    connector.bind_connector_metadata(plan)
    with pytest.raises(MemoryError):
        try:
            raise MemoryError
        finally:
            connector.wait_for_save()
    assert plan.saves and not sim.workers[0].held


@pytest.mark.parametrize(("role", "hits"), [("kv_producer", (0, ALL)), ("kv_consumer", (0, 0))])
def test_a_producer_only_saves_and_a_consumer_only_loads(simulate, role, hits):
    sim = simulate(change=lambda config: setattr(config.kv_transfer_config, "kv_role", role))
    sim.run(TOKENS)
    assert (sim.run(TOKENS), simulate().run(TOKENS)) == hits
    assert sim.run(TOKENS) == (ALL if role == "kv_consumer" else 0)


def test_kv_on_a_device_goes_through_one_staging_buffer(simulate, monkeypatch):
    monkeypatch.setattr(worker, "open_device", lambda _: device)
    device = FakeDevice()
    sim = simulate(Shape(windows=(None, 12), blocks=70), {"staging_size": "1MiB"})
    assert device.allocated == [1 << 20]  # at start-up
    assert (sim.run(TOKENS), sim.run(TOKENS)) == (0, ALL)
    assert device.allocated == [1 << 20]
    assert device.copies


def test_a_prefetch_lets_other_requests_pass_and_is_loaded_when_it_arrives(simulate, monkeypatch):
    fetch, twin = Future(), simulate()
    sim = simulate(options={"prefetch_timeout": 60})
    monkeypatch.setattr(scheduler, "has_tiers", lambda cache: cache is pool_of(sim))
    monkeypatch.setattr(pool_of(sim), "prefetch", lambda keys, timeout: fetch)
    sim.add(TOKENS)
    sim.add(TOKENS[:3])
    for _ in range(5):
        sim.step()
    assert sim.counts["length"] == 1
    twin.run(TOKENS)
    fetch.set_result(4)
    sim.drain()
    assert sim.counts["hit_tokens"] == ALL


def test_a_prefetch_that_never_ends_is_recomputed_at_its_deadline(simulate, monkeypatch):
    sim = simulate(options={"prefetch_timeout": 0.05})
    monkeypatch.setattr(scheduler, "has_tiers", lambda cache: cache is pool_of(sim))
    monkeypatch.setattr(pool_of(sim), "prefetch", lambda keys, timeout: Future())
    sim.add(TOKENS)
    sim.step()
    assert not sim.counts["length"]
    time.sleep(0.06)
    sim.step()
    assert sim.counts["length"] == 1


def test_every_lane_comes_back_from_disk_and_a_stopped_daemon_is_a_miss(
    simulate, pool_name, tmp_path
):
    shape = Shape(windows=(None, 12), tp=2, blocks=70)
    flags = ["--rm", "--disk", tmp_path, "--disk-size", "64MiB"]
    with Daemon(pool_name, *flags):
        sim = simulate(shape, {"size": None})
        sim.run(TOKENS)
        eventually(lambda: not pool_of(sim).stats().tiers[0].backlog, 60)
    with Daemon(pool_name, *flags) as daemon:
        hasty = simulate(shape, {"size": None, "prefetch_timeout": 0.05})
        patient = simulate(shape, {"size": None, "prefetch_timeout": 60})
        assert patient.run(TOKENS) == ALL
        assert stats(patient)["chunks"] == 2 * (4 + 2)  # of the windowed lanes, only the window
        daemon.process.send_signal(signal.SIGSTOP)
        assert hasty.run(prompt(len(TOKENS), "nowhere")) == 0
