"""`check` on a pool that is too large to verify in one hold of the writer lock."""

import struct
import threading
from dataclasses import replace

import pytest
from support import MIB, chain

import shmcache
from shmcache._client.cache import Cache
from shmcache._pool.creation import PoolConfig, create_pool
from shmcache._pool.location import Location

CHUNKS = 20_000
# Where these fields lie in an entry, counted from its key.
PAGE, CHILDREN = 36, 160


@pytest.fixture
def large(pool_name):
    config = replace(PoolConfig.of(96 * MIB, 30, 4096), huge_pages=False)
    with Cache(create_pool(Location.of(pool_name), config), "default") as cache:
        for prompt in range(CHUNKS // 10):
            cache.put_prefix(chain(f"prompt {prompt}", 10), [b"x"] * 10)
        yield cache


@pytest.fixture
def results(large):
    """What the stores of another thread have answered. They go on until the test ends."""
    answers, done = set(), threading.Event()

    def store():
        while not done.is_set():
            answers.add(large.put("churn", b"x"))
            large.delete("churn")

    writer = threading.Thread(target=store)
    writer.start()
    yield answers
    done.set()
    writer.join()


def damage(cache, key, field, change):
    metadata = cache._pool.writable[: cache.stats().metadata_bytes]
    at = bytes(metadata).index(key.ljust(32, b"\0")) + field
    struct.pack_into("I", metadata, at, struct.unpack_from("I", metadata, at)[0] + change)


def test_idle_pool_is_verified_in_full(large):
    assert large._pool.check()
    damage(large, b"prompt 1500/3", CHILDREN, +1)
    with pytest.raises(shmcache.PoolInvalid, match="wrong count of children"):
        large._pool.check()


def test_stores_get_the_lock_in_the_middle_of_a_check(large, results):
    # A check is incomplete only if a store got in, which may take many tries on a loaded machine.
    assert not all(large._pool.check() for _ in range(200))
    assert shmcache.PutResult.STORED in results


def test_overlap_is_found_while_stores_go_on(large, results):
    damage(large, b"prompt 1500/3", PAGE, -1)
    with pytest.raises(shmcache.PoolInvalid, match="overlap|gaps"):
        large._pool.check()
