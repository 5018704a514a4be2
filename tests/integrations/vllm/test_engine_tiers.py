"""Real engines reuse KV through a real server, and from disk after their pool is gone."""

import contextlib
import random

import pytest
from daemons import Daemon
from engines import CHUNK, assert_same_output
from support import eventually
from tiers.tier_servers import NO_SERVER, PROGRAM, Server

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
        (reused,) = start_engine(llama, here, PATIENT).generate([PROMPT])
        assert reused.cached == 5 * CHUNK
        assert tiers()["disk"].hits == 5
        assert_same_output([reused], expected)
