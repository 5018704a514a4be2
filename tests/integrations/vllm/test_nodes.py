"""An engine whose ranks are on two nodes, each with a pool of its own."""

import contextlib
import copy

import pytest
from simulated_groups import Full, Window
from simulated_traffic import assert_nothing_is_left, drive
from simulation import CHUNK, Shape, Worker
from tiny_models import prompt

import shmcache

TOKENS = prompt(4 * CHUNK + 1, "nodes")
ALL = 4 * CHUNK


@pytest.fixture
def far_pool(pool_name):
    with shmcache.create(f"{pool_name}-far", size="16MiB") as cache:
        yield cache
    with contextlib.suppress(shmcache.PoolNotFound):
        shmcache.destroy(f"{pool_name}-far")


@pytest.fixture
def spread(far_pool, simulate, pool_name):
    """Starts an engine with the second half of its ranks on the other pool."""

    def worker(config, shape, rank, late):
        if 2 * rank >= shape.tp * shape.pp:
            config = copy.copy(config)
            config.kv_transfer_config = copy.deepcopy(config.kv_transfer_config)
            config.kv_transfer_config.kv_connector_extra_config["pool"] = f"{pool_name}-far"
        return Worker(config, shape, rank, late)

    return lambda shape, **more: simulate(shape, worker=worker, **more)


def chunks_in(sim, far_pool):
    return sim.stats()["chunks"], far_pool.stats().as_dict()["chunks"]


@pytest.mark.parametrize(
    ("shape", "each"),
    [(Shape(tp=4), 10), (Shape(pp=2), 5), (Shape(mla=True, tp=4), 5)],
    ids=["tensor", "pipeline", "mla"],
)
def test_each_node_stores_what_its_own_ranks_need(spread, far_pool, shape, each):
    sim = spread(shape)
    assert (sim.run(TOKENS), spread(shape).run(TOKENS)) == (0, ALL)
    assert chunks_in(sim, far_pool) == (each, each)


def test_a_purge_on_the_far_node_stops_the_saves_of_earlier_requests_there(spread, far_pool):
    sim = spread(Shape(tp=2))
    sim.add(TOKENS, 12, cache_salt="a")
    sim.steps(2, release=0)
    far_pool.clear_tenant("a")
    sim.drain()
    assert far_pool.stats().chunks == 0
    assert [sim.run(TOKENS, cache_salt="a") for _ in range(2)] == [0, ALL]


def test_a_hit_needs_every_node_and_a_miss_on_one_is_repaired(spread, pool_name):
    sim = spread(Shape(tp=2))
    sim.run(TOKENS)
    with shmcache.attach(f"{pool_name}-far", namespace=sim.side.connection.namespace) as far:
        far.clear()
    assert (sim.run(TOKENS), sim.counts["failed_loads"], sim.run(TOKENS)) == (0, 1, ALL)


def test_a_reset_reaches_every_node_and_the_saves_in_flight(spread, far_pool):
    sim = spread(Shape(tp=2), options={"clear_on_reset": True})
    sim.run(TOKENS)
    sim.add(prompt(len(TOKENS), "in flight"))
    sim.step(release=0)
    assert sim.scheduler.reset_connector_cache()
    sim.drain()
    assert chunks_in(sim, far_pool) == (0, 0)
    assert (sim.run(TOKENS), sim.run(TOKENS)) == (0, ALL)


def test_a_reset_of_an_idle_engine_reaches_every_node(spread, far_pool):
    sim = spread(Shape(tp=2), options={"clear_on_reset": True})
    sim.run(TOKENS)
    assert sim.scheduler.reset_connector_cache()
    sim.drain()
    assert chunks_in(sim, far_pool) == (0, 0)


def test_random_traffic_reads_no_wrong_kv(spread):
    sim = spread(Shape((Full(), Window(12)), tp=2, blocks=60, async_scheduling=True))
    drive(sim, 150)
    assert_nothing_is_left(sim)
    assert sim.counts["hit_tokens"]
