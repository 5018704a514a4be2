"""A live client that never releases costs the others a timeout, and nothing after it."""

import random
import statistics
import time

import pytest
from actors import CHUNK, evict_everything, payload, store, turn_over
from support import KIB, eventually

import shmcache
from shmcache import PutResult

LEAKS = 10_000


def leaker(pool, keys):
    cache = shmcache.attach(pool, name="leaker")
    yield
    pins = []
    for i in range(LEAKS):
        key = keys[i % len(keys)]
        assert cache.lookup([key], lease=3600) == 1
        pins.append(cache.pin(key, timeout=3600))
    yield


def test_leaks_refuse_stores_quickly_and_only_until_the_timeout(small_pool, pool_name, spawn):
    cache = small_pool(pin_timeout=3.0)
    keys = [key for key in turn_over(cache) if key in cache]
    client = spawn(leaker, pool_name, keys)
    client.step()
    client.step()

    value, began = payload("new"), time.thread_time()
    results = [cache.put("new", value) for _ in range(100)]
    seconds_each = (time.thread_time() - began) / 100
    stats = cache.stats()
    assert set(results) == {PutResult.FULL}
    assert seconds_each < 0.005
    assert stats.refused.full == 100
    assert stats.bytes.pinned == len(keys) * CHUNK
    assert [(c.name, c.pid, c.pins) for c in stats.clients if c.pins] == [
        ("leaker", client.pid, LEAKS)
    ]

    eventually(lambda: cache.stats().bytes.pinned == 0)
    turn_over(cache, "later")
    assert evict_everything(cache)
    stats = cache.stats()
    assert stats.expired_pins == LEAKS
    assert [c.name for c in stats.clients if c.pins] == ["leaker"]


def hundred_turnovers(cache, leaking):
    """The hit ratio and the median CPU time of a store, for each ten turnovers."""
    rng, value = random.Random(1), bytes(16 * KIB)
    room = cache.stats().capacity_bytes // len(value)
    tenths = []
    for _ in range(10):
        hits, times = 0, []
        while len(times) < 10 * room:
            key = b"%d" % rng.randrange(room // 2 if rng.random() < 0.5 else 1000 * room)
            try:
                pin = cache.pin(key, timeout=0.02)
                hits += 1
                if rng.random() >= leaking:
                    pin.release()
            except KeyError:
                began = time.thread_time_ns()
                assert cache.put(key, value) is PutResult.STORED
                times.append(time.thread_time_ns() - began)
        tenths.append((hits / (hits + len(times)), statistics.median(times)))
    return tenths


def test_steady_leak_leaves_hit_ratio_and_store_time_flat(small_pool):
    cache = small_pool(min_chunk="16KiB")
    ratios, times = zip(*hundred_turnovers(cache, leaking=0.01), strict=True)
    stats = cache.stats()
    # Pins that never expired would by now hold most of the pool.
    assert stats.clients[0].pins * 16 * KIB > stats.capacity_bytes / 2
    assert min(ratios[1:]) > max(ratios[0] - 0.02, 0.4)
    assert min(times[-3:]) < 2 * max(times[:3])
    eventually(lambda: cache.stats().bytes.pinned == 0)
    assert evict_everything(cache)


@pytest.mark.parametrize("leaks", [2**16 - 2, 2**16 - 1, 2**16, 2**17 + 1])
def test_count_saturates_and_the_chunk_goes_once_cold(small_pool, leaks):
    cache = small_pool()
    store(cache, "hot")
    for _ in range(leaks):
        cache.pin("hot", timeout=0.05)
    with cache.pin("hot", timeout=0.05) as pin:
        assert pin.data == payload("hot")
    cache._pool.check()
    assert cache.stats().clients[0].pins == leaks

    eventually(lambda: evict_everything(cache))
    assert "hot" not in cache
    assert store(cache, "hot") is PutResult.STORED
    assert cache.stats().bytes.pinned == 0


def test_releases_of_a_full_count_do_not_free_the_pins_that_remain(small_pool):
    cache = small_pool(pin_timeout=600)
    store(cache, "hot")
    pins = [cache.pin("hot") for _ in range(2**16 + 10)]
    last = pins.pop()
    for pin in pins:
        pin.release()
    assert not evict_everything(cache)
    assert last.data == payload("hot")
    last.release()


def test_read_does_not_revive_a_leak_that_has_timed_out(small_pool):
    cache = small_pool(pin_timeout=600)
    store(cache, "key")
    cache.pin("key", timeout=0.01)
    eventually(lambda: cache.stats().bytes.pinned == 0)
    assert cache.get("key") == payload("key")
    stats = cache.stats()
    assert (stats.bytes.pinned, stats.expired_pins) == (0, 1)
