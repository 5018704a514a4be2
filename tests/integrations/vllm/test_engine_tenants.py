"""Tenants on real engines, on two machines that each have a disk and share a server."""

import contextlib
import itertools
import os
from pathlib import Path
from types import SimpleNamespace

import pytest
from daemons import Daemon, invoke
from engines import CHUNK, Engine, assert_same_output, finish_saves, greedy, result_of
from support import MIB, eventually
from tiers.tier_servers import NO_SERVER, PROGRAM, Server
from tiny_models import new_prompt

import shmcache

pytestmark = pytest.mark.skipif(not PROGRAM, reason=NO_SERVER)

PATIENT = {"prefetch_timeout": 60}
HIT, POOL_BYTES, QUOTA_BYTES = 5 * CHUNK, 16 * MIB, 4 * MIB
ONLY_THE_POOL = {"kv_load_tiers": [], "max_offload_tokens": 0}


@pytest.fixture(scope="module")
def fleet(llama, tmp_path_factory):
    folder = tmp_path_factory.mktemp("fleet")
    with contextlib.ExitStack() as stack:
        server = Server(folder / "server")
        stack.callback(server.kill)
        nodes = []
        for name in "ab":
            pool, disk = f"test-{os.getpid()}-tenants-{name}", folder / name
            flags = ["--rm", "--min-chunk", "16KiB", "--tenant-quota", QUOTA_BYTES]
            flags += ["--disk", disk, "--disk-size", "64MiB", "--disk-compression", "off"]
            flags += ["--remote", server.url, "--remote-compression", "off"]
            stack.enter_context(Daemon(pool, *flags, size=POOL_BYTES))
            cache = stack.enter_context(shmcache.attach(pool))
            nodes.append(SimpleNamespace(pool=pool, disk=disk, cache=cache))
        for node in nodes:
            node.engine = Engine(llama, node.pool, PATIENT)
            stack.callback(lambda node=node: node.engine.close())
        yield server, *nodes


def _ask(llm, prompts, salt, params):
    sampling = greedy(1, extra_args=params and {"kv_transfer_params": params})
    prompts = [{"prompt_token_ids": tokens, "cache_salt": salt} for tokens in prompts]
    assert llm.reset_prefix_cache()
    outputs = llm.generate(prompts, sampling, use_tqdm=False)
    finish_saves(llm)
    return list(map(result_of, outputs))


def ask(node, tokens, salt, params=None):
    return node.engine.call(_ask, [tokens], salt, params)[0]


def flood(node, salts, nbytes):
    """Sends new prompts until the pool has stored so many bytes."""
    before = node.cache.stats()
    (slab,) = before.slabs
    while (node.cache.stats().stores - before.stores) * slab.chunk_bytes < nbytes:
        node.engine.call(_ask, [new_prompt(HIT + 1) for _ in range(8)], next(salts), None)


def settle(*nodes):
    def is_done(stats):
        busy = (tier.backlog or tier.erase_backlog for tier in stats.tiers)
        return not stats.unerased_bytes and not any(busy)

    eventually(lambda: all(is_done(node.cache.stats()) for node in nodes), 60)


def test_a_purged_tenant_misses_on_both_machines_and_its_bytes_are_nowhere(fleet, uncached):
    server, *nodes = fleet
    first, second = nodes

    def values():
        return [server.client.hget(name, "0") for name in server.records()]

    def places():
        files = [path for node in nodes for path in node.disk.rglob("*") if path.is_file()]
        files += [Path(f"/dev/shm/shmcache.{node.pool}") for node in nodes]
        return [*(path.read_bytes() for path in files), *values()]

    secret, kept = new_prompt(HIT + 1), new_prompt(HIT + 1)
    assert ask(first, secret, "salt of acme").cached == 0
    settle(first)
    samples = [value[100:164] for value in values()]
    ask(first, kept, "salt of bob")
    settle(first)
    assert ask(second, secret, "salt of acme").cached == HIT
    settle(second)
    # Each chunk is in two pools, on two disks and on the server.
    assert [sum(sample in data for data in places()) for sample in samples] == [5] * 5
    assert not any(b"salt of acme" in data for data in places())

    done = invoke("clear", "--pool", first.pool, "--tenant", "salt of acme")
    assert (done.exit_code, "every machine" in done.output) == (0, True)
    assert [ask(node, secret, "salt of acme", {"retain_seconds": 0}).cached for node in nodes] == [
        0,
        0,
    ]
    settle(*nodes)
    assert not any(sample in data for data in places() for sample in samples)
    results = [ask(node, kept, "salt of bob") for node in nodes]
    assert [result.cached for result in results] == [HIT, HIT]
    assert_same_output(results, uncached.generate([kept], 1) * 2)


def test_a_flood_under_a_quota_spares_another_tenant(fleet):
    _, node, _ = fleet
    ask(node, tokens := new_prompt(HIT + 1), "quiet")
    flood(node, itertools.repeat("loud"), 2 * POOL_BYTES)
    largest = node.cache.stats().tenants[0]
    assert (largest.hash, largest.bytes) == (shmcache.tenant_hash("loud"), QUOTA_BYTES)
    assert ask(node, tokens, "quiet", ONLY_THE_POOL).cached == HIT


def test_a_retained_prompt_survives_a_restart_and_a_flood_of_ten_times_the_pool(fleet, llama):
    _, node, _ = fleet
    retained, plain = new_prompt(HIT + 1), new_prompt(HIT + 1)
    expected = ask(node, retained, "vip", {"retain_seconds": 3600})
    ask(node, plain, "vip")
    node.engine.close()
    node.engine = Engine(llama, node.pool, PATIENT)
    flood(node, map(str, itertools.count()), 10 * POOL_BYTES)
    results = [ask(node, tokens, "vip", ONLY_THE_POOL) for tokens in (retained, plain)]
    assert [result.cached for result in results] == [HIT, 0]
    assert_same_output(results[:1], [expected])
