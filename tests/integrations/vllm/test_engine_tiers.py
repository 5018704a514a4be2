"""Real engines reuse KV through a real server, and from disk after their pool is gone."""

import contextlib
import random
import signal

import pytest
from daemons import Daemon
from engines import CHUNK, assert_same_output, greedy, result_of
from support import eventually
from tiers.tier_servers import NO_SERVER, PROGRAM, Server
from tiny_models import new_prompt

import shmcache

PROMPT = random.Random(8).choices(range(10, 200), k=5 * CHUNK + 9)
PATIENT = {"prefetch_timeout": 60}


@contextlib.contextmanager
def node(pool, *flags):
    """A daemon with a new pool, which goes with it. Yields a way to read its tiers' figures."""
    with Daemon(pool, "--rm", "--min-chunk", "16KiB", *flags), shmcache.attach(pool) as cache:
        yield lambda: {tier.name: tier for tier in cache.stats().tiers}


@pytest.mark.skipif(not PROGRAM, reason=NO_SERVER)
def test_kv_crosses_pools_through_a_server_and_outlives_its_pool_on_disk(
    llama, uncached, start_engine, pool_name, tmp_path
):
    here, there = f"{pool_name}-a", f"{pool_name}-b"
    disk = ["--disk", tmp_path / "disk", "--disk-size", "64MiB"]
    with contextlib.ExitStack() as stack:
        server = Server(tmp_path / "server")
        stack.callback(server.kill)
        tiers_here = stack.enter_context(node(here, "--remote", server.url, *disk))
        tiers_there = stack.enter_context(node(there, "--remote", server.url))
        first, second = (start_engine(llama, pool, PATIENT) for pool in (here, there))
        expected = uncached.generate([PROMPT])

        (computed,) = first.generate([PROMPT])
        assert computed.cached == 0
        eventually(lambda: not any(tier.backlog for tier in tiers_here().values()), 60)

        (reused,) = second.generate([PROMPT])
        assert reused.cached == 5 * CHUNK
        assert tiers_there()["remote"].hits == 5
        assert_same_output([reused], expected)
        first.close()
        second.close()

    with node(here, *disk) as tiers:
        eventually(lambda: not tiers()["disk"].warming_bytes, 60)
        (reused,) = start_engine(llama, here, PATIENT).generate([PROMPT])
        assert reused.cached == 5 * CHUNK
        assert tiers()["disk"].hits == 0  # Warming had brought it into the pool.
        assert_same_output([reused], expected)


def _submit_and_look_up(llm, tokens):
    llm.llm_engine.add_request("waiting", {"prompt_token_ids": tokens}, greedy(6))
    for _ in range(2):  # An idle engine first has its weights checked.
        assert not llm.llm_engine.step()


def _finish(llm):
    while not (finished := [output for output in llm.llm_engine.step() if output.finished]):
        pass
    return list(map(result_of, finished))


@pytest.fixture
def cold_disk(llama, start_engine, pool_name, tmp_path):
    """The flags of a disk tier that holds a long prompt, with that prompt and its output."""
    disk = ["--disk", tmp_path / "disk", "--disk-size", "64MiB", "--warm", "off"]
    with node(pool_name, *disk) as tiers, start_engine(llama, pool_name) as engine:
        expected = engine.generate([tokens := new_prompt(15 * CHUNK + 9)])
        eventually(lambda: not tiers()["disk"].backlog, 60)
    return disk, tokens, expected


def test_a_prompt_is_read_from_disk_in_full_while_the_engine_takes_no_step(
    llama, start_engine, pool_name, cold_disk
):
    disk, tokens, expected = cold_disk
    with node(pool_name, *disk) as tiers:
        engine = start_engine(llama, pool_name, PATIENT)
        engine.call(_submit_and_look_up, tokens)
        eventually(lambda: tiers()["disk"].hits == 15, 60)
        results = engine.call(_finish)
    assert results[0].cached == 15 * CHUNK
    assert_same_output(results, expected)


@pytest.mark.parametrize("timeout", [None, 0.1])
def test_a_tier_that_does_not_answer_is_a_miss_that_is_counted_as_too_late(
    llama, start_engine, pool_name, cold_disk, timeout
):
    disk, tokens, expected = cold_disk
    with Daemon(pool_name, "--rm", *disk) as daemon, shmcache.attach(pool_name) as cache:
        engine = start_engine(llama, pool_name, {"prefetch_timeout": timeout})
        engine.metrics()
        daemon.process.send_signal(signal.SIGSTOP)
        try:
            results = engine.generate([tokens])
        finally:
            daemon.process.send_signal(signal.SIGCONT)
        assert (results[0].cached, cache.stats().tokens.too_late) == (0, 15 * CHUNK)
    assert_same_output(results, expected)
