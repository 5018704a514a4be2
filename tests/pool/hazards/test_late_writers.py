"""A writer that stops keeps its bytes and loses its key. One that dies loses both."""

import time

import pytest
from actors import CHUNK, evict_everything, payload, store, turn_over
from daemons import Daemon
from support import chain, eventually

import shmcache
from shmcache import PutResult
from shmcache._pool.reports import note_device


def writer(pool, key, parent=None, uses_device=False):
    cache = shmcache.attach(pool, name="writer")
    if uses_device:
        note_device(cache._client, CHUNK, 0, "batch")
    reservation = cache.reserve(key, CHUNK, parent=parent)
    reservation.data[: CHUNK // 2] = payload(key, CHUNK // 2)
    yield
    reservation.data[:] = b"\xee" * CHUNK
    yield reservation.commit()


def stop_past_the_timeout(cache, client):
    cache._pool.set_pin_timeout(0.05)
    client.step()
    client.stop()
    cache._pool.set_pin_timeout(30)


def test_stopped_writer_harms_no_key_and_its_late_commit_fails(small_pool, pool_name, spawn):
    cache = small_pool()
    client = spawn(writer, pool_name, "key")
    stop_past_the_timeout(cache, client)
    eventually(lambda: store(cache, "key") is PutResult.STORED)
    with cache.pin("key"):
        cache._pool.sweep(1.0)
        present = [key for key in ["key", *turn_over(cache)] if key in cache]
    stats = cache.stats()
    assert stats.bytes.free < CHUNK
    assert stats.bytes.writing == CHUNK
    assert [c.name for c in stats.clients if c.writing_bytes] == ["writer"]

    client.resume()
    assert client.step() is False
    assert all(cache.get(key) == payload(key) for key in present)
    assert evict_everything(cache)


def test_stopped_writer_does_not_keep_its_prefix_in_the_pool(small_pool, pool_name, spawn):
    cache = small_pool()
    keys = chain("prompt", cache.stats().capacity_bytes // CHUNK - 1)
    assert cache.put_prefix(keys, [bytes(CHUNK)] * len(keys)) == len(keys)
    client = spawn(writer, pool_name, "tail", keys[-1])
    stop_past_the_timeout(cache, client)
    eventually(lambda: store(cache, "new") is PutResult.STORED)
    turn_over(cache)
    assert cache.lookup(keys) < len(keys) // 2


def test_writer_within_its_time_keeps_its_prefix(small_pool):
    cache = small_pool(pin_timeout=600)
    store(cache, "head")
    with cache.reserve("tail", CHUNK, parent="head"):
        turn_over(cache)
    assert cache.lookup(["head", "tail"]) == 2


def test_one_writer_cannot_reserve_more_than_half_the_pool(small_pool, pool_name):
    cache = small_pool()
    with shmcache.attach(pool_name) as greedy:
        held = []
        with pytest.raises(shmcache.PutRefused, match="FULL"):
            while True:
                held.append(greedy.reserve(f"held/{len(held)}", CHUNK))
        assert len(held) == cache.stats().capacity_bytes // 2 // CHUNK
        turn_over(cache)


def test_killed_writer_leaves_a_miss_and_its_key_is_free_at_once(small_pool, pool_name, spawn):
    cache = small_pool(pin_timeout=600)
    client = spawn(writer, pool_name, "key")
    client.step()
    assert cache.put("key", payload("key")) is PutResult.EXISTS
    client.kill()
    assert cache.get("key") is None
    assert cache.lookup(["key"]) == 0
    assert cache.put("key", payload("key")) is PutResult.STORED
    assert cache.get("key") == payload("key")


@pytest.mark.parametrize("uses_device", [False, True])
def test_stores_alone_bring_back_a_killed_writers_bytes(small_pool, pool_name, spawn, uses_device):
    cache = small_pool(pin_timeout=600)
    client = spawn(writer, pool_name, "key", None, uses_device)
    client.step()
    began = time.monotonic()
    client.kill()
    eventually(lambda: store(cache, "other") and cache.stats().bytes.writing == 0, seconds=5)
    assert not uses_device or time.monotonic() - began >= 1, "its device may still be writing"
    assert "key" not in cache
    assert evict_everything(cache)


def test_daemon_alone_brings_back_a_killed_writers_bytes(pool_name, spawn):
    with Daemon(pool_name, "--pin-timeout", "600"), shmcache.attach(pool_name) as cache:
        clients = [spawn(writer, pool_name, f"key/{device}", None, device) for device in (0, 1)]
        for client in clients:
            client.step()
        assert cache.stats().bytes.writing == 2 * CHUNK
        for client in clients:
            client.kill()
        eventually(lambda: cache.stats().bytes.free == cache.stats().capacity_bytes, seconds=5)


def test_store_begun_before_a_clear_never_becomes_visible(small_pool, pool_name, spawn):
    cache = small_pool()
    client = spawn(writer, pool_name, "key")
    client.step()
    cache.clear()
    assert client.step() is False
    assert "key" not in cache
    assert evict_everything(cache)
