"""A reader gets the right bytes or is told, and cannot take away another's pin."""

import time

import pytest
from actors import CHUNK, evict_everything, payload, store, turn_over
from support import eventually

import shmcache
from shmcache._pool.native import ffi, lib


def reader(pool, key, timeout):
    cache = shmcache.attach(pool)
    pin = cache.pin(key, timeout=timeout)
    yield
    data = bytes(pin.data)
    try:
        pin.release()
    except shmcache.PinExpired as error:
        data = error
    yield data


def test_double_release_leaves_the_other_pin(small_pool, pool_name, spawn):
    a = small_pool(pin_timeout=600)
    store(a, "shared")
    pin = a.pin("shared")
    b = spawn(reader, pool_name, "shared", None)
    b.step()

    pin.release()
    pin.release()
    assert lib.shmc_release(a._client, pin._hold) == lib.SHMC_OK
    turn_over(a)
    assert not evict_everything(a)
    assert b.step() == payload("shared")
    assert evict_everything(a)


def test_release_after_the_timeout_leaves_a_newer_pin(small_pool):
    cache = small_pool(pin_timeout=600)
    store(cache, "shared")
    late = cache.pin("shared", timeout=0.01)
    eventually(lambda: cache._pool.sweep(1.0) and cache.stats().expired_pins == 1)
    with cache.pin("shared") as newer:
        late.release()
        assert not evict_everything(cache)
        assert newer.data == payload("shared")


def test_release_replayed_from_a_copy_of_the_pin_gives_no_wrong_bytes(small_pool):
    """Python cannot do this. It defeats the count, and the generation still tells."""
    cache = small_pool()
    store(cache, "shared")
    a, b = cache.pin("shared"), cache.pin("shared")
    copy = ffi.new("shmc_hold *", a._hold[0])
    a.release()
    lib.shmc_release(cache._client, copy)
    assert evict_everything(cache)
    with pytest.raises(shmcache.PinExpired):
        b.release()


@pytest.mark.parametrize("successor", ["another key", "the same key"])
def test_stopped_reader_is_told_that_its_chunk_was_recycled(
    small_pool, pool_name, spawn, successor
):
    cache = small_pool()
    store(cache, "the same key")
    client = spawn(reader, pool_name, "the same key", 0.05)
    client.step()
    client.stop()
    eventually(lambda: evict_everything(cache))
    # This lands in the same entry and the same place.
    assert cache.put(successor, bytes(CHUNK)) is shmcache.PutResult.STORED
    client.resume()
    assert isinstance(client.step(), shmcache.PinExpired)


def test_stopped_reader_gets_its_bytes_if_nobody_needed_the_room(small_pool, pool_name, spawn):
    cache = small_pool()
    store(cache, "key")
    client = spawn(reader, pool_name, "key", 0.05)
    client.step()
    client.stop()
    eventually(lambda: cache._pool.sweep(1.0) and cache.stats().expired_pins == 1)
    client.resume()
    assert client.step() == payload("key")


def test_short_pin_does_not_shorten_a_long_one(small_pool):
    cache = small_pool(pin_timeout=600)
    store(cache, "key")
    with cache.pin("key"):
        cache.pin("key", timeout=0.001)
        time.sleep(0.02)
        assert not evict_everything(cache)


def test_renewal_after_the_timeout_holds_the_chunk_again(small_pool):
    cache = small_pool()
    store(cache, "key")
    cache._pool.set_pin_timeout(0.01)
    pin = cache.pin("key")
    eventually(lambda: cache._pool.sweep(1.0) and cache.stats().expired_pins == 1)
    cache._pool.set_pin_timeout(600)
    pin.renew()
    assert not evict_everything(cache)
    pin.release()
    assert evict_everything(cache)
