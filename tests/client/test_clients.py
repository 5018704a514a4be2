"""Attaching, sharing, counting and closing."""

import os
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import KIB, MIB, chain

import shmcache
from shmcache import CacheClosed, PoolInvalid, PoolNotFound


def test_missing_pool_says_how_to_make_one(pool_name):
    with pytest.raises(PoolNotFound, match="shmcache daemon"):
        shmcache.attach(pool_name, timeout=0.05)


def test_attach_waits_for_the_pool(pool_name):
    with ThreadPoolExecutor(1) as threads:
        waiting = threads.submit(shmcache.attach, pool_name, timeout=60)
        with shmcache.create(pool_name, size="16MiB") as creator, waiting.result() as waiter:
            creator.put("key", b"value")
            assert waiter.get("key") == b"value"


def test_racing_creators_share_one_pool(pool_name):
    def create_and_put(number):
        with shmcache.create(pool_name, size="32MiB") as cache:
            cache.put(f"{number}", b"x")

    with ThreadPoolExecutor(8) as threads:
        list(threads.map(create_and_put, range(8)))
    with shmcache.attach(pool_name) as cache:
        assert cache.stats().chunks == 8


def test_create_with_another_size_loses_nothing(cache, pool_name):
    cache.put("key", b"value")
    with pytest.raises(PoolInvalid, match="64 MiB"):
        shmcache.create(pool_name, size="32MiB")
    assert not cache.replaced()
    assert cache.get("key") == b"value"


@pytest.mark.parametrize(
    "bad", [{"size": "1MiB"}, {"namespace": ""}, {"pin_timeout": 0}, {"min_chunk": 1}, {"name": 3}]
)
def test_bad_argument_leaves_no_pool(pool_name, bad):
    with pytest.raises((ValueError, TypeError)):
        shmcache.create(pool_name, **{"size": "16MiB"} | bad)
    assert not os.path.exists(f"/dev/shm/shmcache.{pool_name}")


def test_pool_is_named_by_the_environment_or_by_its_path(cache, pool_name, monkeypatch):
    cache.put("key", b"value")
    monkeypatch.setenv("SHMCACHE_POOL", pool_name)
    for pool in (None, f"/dev/shm/shmcache.{pool_name}"):
        with shmcache.attach(pool) as other:
            assert "key" in other


def test_namespaces_keep_keys_and_clears_apart(cache, pool_name):
    with shmcache.attach(pool_name, namespace="other") as other:
        cache.put("key", b"mine")
        other.put("key", b"theirs")
        assert (cache.get("key"), other.get("key")) == (b"mine", b"theirs")
        cache.clear()
        assert (cache.get("key"), other.get("key")) == (None, b"theirs")


def test_put_prefix_counts_from_the_head(cache):
    keys = chain("prompt", 6)
    assert cache.put_prefix(keys, [b"a", b"b"]) == 2
    assert cache.put_prefix(keys, [b"e"], start=4) == 2
    assert cache.put_prefix(keys, [b"B", b"c", b"d"], start=1) == 4
    outs = [bytearray(1) for _ in keys]
    assert cache.get_prefix(keys, outs) == 4
    assert b"".join(outs[:4]) == b"abcd"
    assert cache.prefetch(keys).result(0) == 4
    with pytest.raises(ValueError, match="do not fit"):
        cache.put_prefix(keys, [b"x"] * 3, start=4)


def test_stats_count_each_key_and_outlast_their_client(cache, pool_name):
    with shmcache.attach(pool_name, name="worker") as worker:
        keys = chain("prompt", 5)
        worker.put_prefix(keys, [bytes(5 * KIB)] * 2)
        worker.put("orphan", b"x", parent="absent")
        worker.lookup(keys)
        worker.get(keys[0])
        worker.get_into(keys[4], bytearray(1))
        assert keys[0] in worker
        assert "worker" in [client.name for client in cache.stats().clients]
    stats = cache.stats()
    assert (stats.lookup_hits, stats.lookup_misses, stats.hits, stats.misses) == (2, 3, 3, 4)
    assert (stats.stores, stats.refused.no_parent, stats.bytes.evictable) == (2, 1, 16 * KIB)
    assert sum(stats.as_dict()["bytes"].values()) == stats.capacity_bytes
    assert stats.capacity_bytes + stats.metadata_bytes == stats.size_bytes == 64 * MIB
    assert len(stats.clients) == 1


def test_closed_cache_refuses_every_call(cache):
    cache.close()
    cache.close()
    calls = [
        lambda: "key" in cache,
        lambda: cache.lookup(["key"]),
        lambda: cache.get("key"),
        lambda: cache.get_into("key", bytearray(1)),
        lambda: cache.put("key", b"x"),
        lambda: cache.put_prefix(["key"], [b"x"]),
        lambda: cache.reserve("key", 1),
        lambda: cache.delete("key"),
        lambda: cache.prefetch(["key"]),
        cache.clear,
        cache.stats,
    ]
    for call in calls:
        with pytest.raises(CacheClosed):
            call()


def test_threads_share_a_cache_that_is_closed_beneath_them(cache):
    def churn(thread):
        out, turn = bytearray(300 * KIB), 0
        with pytest.raises(CacheClosed):
            while True:
                number = (turn := turn + 1) * (2 * thread + 1) % 256
                value = bytes([number]) * len(out)
                cache.put(f"{number}", value)
                assert not cache.get_into(f"{number}", out) or out == value
                if (thread, turn) == (0, 500):
                    cache.close()

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(churn, range(4)))


def test_cache_cannot_be_sent_to_another_process(cache):
    with pytest.raises(TypeError, match="attach"):
        pickle.dumps(cache)


def test_core_imports_no_engine_and_no_torch(pool_name):
    code = (
        "import sys, numpy, shmcache, shmcache.cli.daemon\n"
        f"shmcache.create({pool_name!r}, size='16MiB').put('key', numpy.ones(3)[::2])\n"
        "assert not {'torch', 'vllm', 'lmcache', 'sglang', 'transformers'} & set(sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code], timeout=120).returncode == 0
