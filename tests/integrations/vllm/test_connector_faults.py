"""Each hazard by itself, on vLLM's real scheduler with simulated workers."""

import pytest
from simulation import CHUNK, Shape
from support import eventually
from tiny_models import prompt
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorTransferResults

import shmcache
from shmcache._client.engine import EngineClient
from shmcache.integrations.vllm._groups import ShardGroup
from shmcache.integrations.vllm._scheduler import prefix

TOKENS = prompt(4 * CHUNK + 1, "hazards")
ALL = 4 * CHUNK


@pytest.mark.parametrize("shape", [Shape(tp=2), Shape(pp=2)], ids=["tensor", "pipeline"])
def test_a_chunk_that_one_rank_loses_is_recomputed_and_not_offered_again(simulate, shape):
    sim = simulate(shape)
    sim.run(TOKENS)
    copier = sim.workers[1].side.copier
    load = copier.load  # The chunk stays in the pool, so only the report can stop another offer.
    copier.load = lambda *args, **kwargs: min(2, load(*args, **kwargs))
    lengths = sim.watch_loads()
    assert sim.run(TOKENS) == 2 * CHUNK
    assert lengths == [4, 2]
    assert sim.counts["dropped_lost"] == 2


def test_a_failed_load_that_vllm_has_no_room_to_retry_is_recomputed(simulate):
    sim = simulate(Shape(blocks=12))
    sim.run(TOKENS)
    lengths = sim.watch_loads(lambda job: sim.cache.delete(ShardGroup(0, 0).keys(job.digests)[3]))
    assert sim.scheduler.reset_prefix_cache()
    sim.add(TOKENS)
    for _ in range(10):
        sim.step(release=9)
    assert (lengths, sim.counts["length"]) == ([4], 2)


def test_a_hit_needs_every_rank(simulate):
    sim = simulate(Shape(tp=2, pp=2))
    sim.run(TOKENS)
    digests = []
    sim.watch_loads(lambda load: digests.extend(load.digests))
    assert sim.run(TOKENS) == ALL
    sim.cache.delete(ShardGroup(3, 0).keys(digests)[3])
    assert sim.run(TOKENS) == 3 * CHUNK
    assert not sim.counts["failed_loads"]


def test_a_worker_whose_copies_raise_gives_misses(simulate):
    sim = simulate(late=False)
    sim.run(TOKENS)
    copier = sim.workers[0].side.copier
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


def test_a_reset_that_clears_also_removes_what_is_being_stored_or_still_computed(simulate):
    sim = simulate(options={"clear_on_reset": True})
    chat = sim.add(TOKENS, 3 * CHUNK)
    sim.step(release=0)
    assert sim.workers[0].held
    assert sim.scheduler.reset_connector_cache()
    sim.drain()
    assert sim.stats()["chunks"] == 0
    assert sim.run(chat) == 0


def test_after_a_reset_that_failed_nothing_is_read_until_one_works(simulate, monkeypatch):
    def busy(*_, **__):
        raise shmcache.PoolBusy("busy")

    sim = simulate(options={"clear_on_reset": True})
    sim.run(TOKENS)
    with monkeypatch.context() as patch:
        patch.setattr(EngineClient, "clear_because", busy)
        assert not sim.scheduler.reset_connector_cache()
        assert sim.run(TOKENS) == 0
    eventually(lambda: sim.cache)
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
    sim.cache.delete(ShardGroup(0, 0).keys(keys)[3])
    sim.drain()
    assert sim.counts["dropped_no_parent"]
    assert sim.run(chat) == 7 * CHUNK


def looked_up(sim, tokens):
    """A new request that has waited for the check of the weights, and is not admitted yet."""
    sim.add(tokens)
    sim._step(0)
    (request,) = sim.scheduler.requests.values()
    return request


def test_repeated_lookups_change_nothing_in_the_pool(simulate):
    sim = simulate()
    sim.run(TOKENS)
    request = looked_up(sim, TOKENS)
    before = sim.stats()
    for _ in range(20):
        assert sim.scheduler.connector.get_num_new_matched_tokens(request, 0) == (ALL, True)
    for name in ("hits", "misses", "bytes"):
        assert sim.stats()[name] == before[name]


def test_a_miss_hashes_one_chunk_however_long_the_prompt(simulate):
    sim = simulate()
    request = looked_up(sim, prompt(200, "long"))
    assert sim.scheduler.connector.get_num_new_matched_tokens(request, 0) == (0, False)
    assert len(sim.side.requests.of(request).prefix.digests._digests) == 1


def test_a_prefix_that_only_the_local_cache_serves_stays_in_the_pool(simulate):
    sim = simulate()
    sim.run(TOKENS)
    for turn in range(300):
        sim.add(TOKENS)
        sim.add(prompt(3 * CHUNK, turn))
        sim.drain()
    assert sim.stats()["evictions"] > 300
    assert sim.counts["hit_tokens"] == 0
    assert sim.stats()["stores"] == 5 + 3 * 300  # It never had to be stored again.
    assert sim.run(TOKENS) == ALL


def test_a_prefix_is_leased_until_its_load_has_ended_and_no_longer(simulate, monkeypatch):
    def fill_the_pool():
        with shmcache.attach(sim.side.connection.pool, namespace="neighbour") as hog:
            pins = [hog.pin(str(key)) for key in range(999) if hog.put(str(key), b"x")]
            left = sim.stats()["chunks"] - len(pins)
            for pin in pins:
                pin.release()
            hog.clear()
        return left

    monkeypatch.setattr(prefix, "LEASE_SECONDS", 25)
    sim = simulate()
    for _ in range(8):  # A mistake in rounding the lease's time would show in every other round.
        sim.run(TOKENS)
        assert sim.scheduler.reset_prefix_cache()
        sim.add(TOKENS)
        sim.step(release=0)
        assert fill_the_pool() == 4
        sim.drain()
        assert fill_the_pool() == 0


def test_a_full_pool_drops_stores(simulate, pool_name):
    sim = simulate()
    with shmcache.attach(pool_name, namespace="neighbour") as hog:
        pins = [hog.pin(str(key)) for key in range(999) if hog.put(str(key), b"x")]
        assert (sim.run(TOKENS), sim.run(TOKENS)) == (0, 0)
        assert sim.counts["dropped_refused"] == 8
        for pin in pins:
            pin.release()


def test_nothing_is_saved_from_a_forward_pass_that_raised(simulate):
    sim = simulate()
    looked_up(sim, TOKENS)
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


def test_a_load_that_the_workers_have_not_vouched_for_is_not_computed_on(simulate):
    sim = simulate()
    sim.run(TOKENS)
    assert sim.scheduler.reset_prefix_cache()
    sim.add(TOKENS)
    sim.step(release=0)
    connector = sim.workers[0].connector  # It says that the load is over, which has yet to begin.
    results = connector.get_transfer_results
    connector.get_transfer_results = lambda _: KVConnectorTransferResults(finished_recving={"2"})
    sim.step(release=0)
    connector.get_transfer_results = results
    sim.step(release=0)
    assert (sim.counts["length"], sim.counts["hit_tokens"]) == (2, 0)
