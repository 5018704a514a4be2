"""Whatever happens to the pool and its daemon, no request fails and no output changes."""

import contextlib
import os
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from daemons import Daemon, run_cli
from engines import CHUNK, Engine, assert_same_output, lose_second_chunk_of_next_load
from tiny_models import prompt

import shmcache

POOL = f"test-{os.getpid()}-engine-faults"
PROMPTS = [prompt(length, f"faults {length % 3}") for length in (130, 200, 192, 255, 257, 290)]
NEW_TOKENS = 40


@pytest.fixture(scope="module")
def engine(llama):
    """Starts before there is a pool, and has so few blocks that it preempts."""
    with Engine(llama, POOL, num_gpu_blocks_override=20, max_model_len=400) as engine:
        engine.metrics()
        yield engine


@pytest.fixture(scope="module")
def expected(uncached):
    return uncached.generate(PROMPTS, NEW_TOKENS)


@pytest.fixture
def start_daemon():
    with contextlib.ExitStack() as daemons:
        yield lambda: daemons.enter_context(Daemon(POOL, size="16MiB"))
    with contextlib.suppress(shmcache.PoolNotFound):
        shmcache.destroy(POOL)


def traffic(engine, expected):
    """Returns how many tokens came from the pool."""
    before = engine.metrics()["hit_tokens"]
    engine.forget()
    assert_same_output(engine.generate(PROMPTS, NEW_TOKENS), expected)
    return engine.metrics()["hit_tokens"] - before


def hits_again(engine, expected):
    return any(traffic(engine, expected) for _ in range(50))


def clear():
    assert run_cli("clear", "--pool", POOL).returncode == 0


def fill():
    """Takes every byte that it can get, and holds it for a moment."""
    with shmcache.attach(POOL, namespace="neighbour") as cache, contextlib.ExitStack() as pins:
        for key in (os.urandom(8) for _ in range(200)):
            if cache.put(key, bytes(128 << 10)):
                with contextlib.suppress(KeyError):
                    pins.enter_context(cache.pin(key))
        time.sleep(0.3)


def test_an_engine_that_started_first_hits_once_the_pool_appears(engine, expected, start_daemon):
    assert traffic(engine, expected) == 0
    assert engine.metrics()["no_pool"]
    start_daemon()
    assert hits_again(engine, expected)


def test_the_pool_is_cleared_filled_and_destroyed_and_the_daemon_killed(
    engine, expected, start_daemon
):
    def havoc():
        for _ in range(2):
            daemon = start_daemon()
            for fault in (fill, clear, daemon.kill, fill, clear, lambda: shmcache.destroy(POOL)):
                time.sleep(0.6)
                fault()
            time.sleep(0.6)

    with ThreadPoolExecutor(1) as background:
        faults = background.submit(havoc)
        while not faults.done():
            traffic(engine, expected)
        faults.result()
    start_daemon()
    assert hits_again(engine, expected)
    assert engine.metrics()["preemptions"]


def test_a_chunk_lost_after_the_lookup_is_recomputed_and_stored_again(
    engine, expected, start_daemon
):
    start_daemon()
    assert hits_again(engine, expected)
    engine.call(lose_second_chunk_of_next_load)
    lost = engine.metrics()["lost"]
    for hit in (CHUNK, 3 * CHUNK):
        engine.forget()
        results = engine.generate(PROMPTS[1:2], NEW_TOKENS)
        assert_same_output(results, expected[1:2])
        assert results[0].cached == hit
    assert engine.metrics()["lost"] > lost
