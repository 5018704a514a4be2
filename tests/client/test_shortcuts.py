"""The methods and objects that are written in C behave as Python's would."""

import gc
import inspect
import sys
import tracemalloc
import weakref

import numpy as np
import pytest
from support import MIB

import shmcache
from shmcache import Cache, PutResult

KEYS = [b"k", "tëxt", b"x" * 32, "x" * 33, bytearray(b"array")]


@pytest.mark.parametrize("key", KEYS)
def test_every_way_to_pass_the_arguments_means_the_same(cache, key):
    assert cache.put(key, b"ab", parent="absent") is PutResult.NO_PARENT
    assert cache.put(key, b"ab", parent=None) is PutResult.STORED
    assert cache.put(value=b"cd", key=key) is PutResult.EXISTS
    assert cache.put("child", b"cd", parent=key) is PutResult.STORED
    assert cache.get_into(key, out=(out := bytearray(2))) and out == b"ab"
    with cache.pin(key=key, timeout=None) as pin:
        assert pin.data == b"ab"
    assert key in cache
    assert cache.lookup([key, "child"]) == cache.lookup((key, "child")) == 2


@pytest.mark.parametrize(
    "call",
    [
        lambda cache: cache.pin(),
        lambda cache: cache.pin("key", 1),
        lambda cache: cache.put("key"),
        lambda cache: cache.put("key", b"x", "parent"),
        lambda cache: cache.put("key", b"x", parents="typo"),
        lambda cache: cache.put("key", b"x", parent=3),
        lambda cache: cache.get_into("key", bytearray(1), out=bytearray(1)),
        lambda cache: Cache.put(object(), "key", b"x"),
        lambda cache: shmcache.Pin(),
        lambda cache: shmcache.Reservation(),
    ],
)
def test_a_malformed_call_is_a_type_error(cache, call):
    with pytest.raises(TypeError):
        call(cache)
    assert "key" not in cache


def test_help_shows_the_signature_and_the_docstring(cache):
    assert str(inspect.signature(cache.put)) == "(key, value, *, parent=None, tenant=None)"
    assert cache.put.__doc__.startswith("Store a chunk.")


def test_arrays_that_follow_each_other_keep_their_own_dtype_and_shape(cache):
    shapes = [(2, 3), (3, 2), (3, 2), (6,), (1, 6), (), (0, 2)]
    arrays = [np.zeros(shape, dtype) for shape in shapes for dtype in ("i2", "i2", "f2")]
    arrays += [np.zeros(shape, "i2") for shape in shapes]
    for number, array in enumerate(arrays):
        assert cache.put(str(number), array)
        with cache.pin(str(number)) as pin:
            assert (pin.dtype, pin.shape) == (array.dtype.name, array.shape)


def test_a_dropped_pin_holds_its_chunk_for_the_views_that_are_left(cache):
    cache.put("key", bytes(MIB))
    views = [cache.pin("key").numpy(), cache.pin("key", timeout=30).data]
    assert [client.pins for client in cache.stats().clients] == [len(views)]


def test_a_late_write_through_a_committed_view_is_an_error(cache):
    with cache.reserve("key", 1) as reservation:
        data = reservation.data
        data[0] = 1
    with pytest.raises(ValueError, match="released"):
        data[0] = 2


def test_a_reservations_view_in_a_garbage_cycle_gives_its_room_back(cache):
    cycle = [cache.reserve("key", MIB).data]
    cycle.append(cycle)
    assert cache.stats().bytes.writing == MIB
    del cycle
    gc.collect()
    assert cache.stats().bytes.writing == 0


def test_no_call_leaks_memory_or_a_reference(cache):
    key, long_key, array, buffer = b"key", b"long" * 20, np.zeros(4, np.float32), bytearray(16)

    def work():
        for name in key, long_key:
            cache.put(name, array)
            cache.put(name, memoryview(buffer), parent=name)
            cache.put(name, value=buffer)
            assert name in cache and cache.lookup([key, name]) == 2
            assert cache.get_into(name, array) and cache.get_into(name, buffer)
            with cache.pin(name) as pin:
                assert pin.data == cache.get(name)
            with cache.reserve("reserved", 1) as reservation:
                reservation.data[0] = 1
            cache.delete("reserved")
        for failing in (
            lambda: cache.pin(b"absent"),
            lambda: cache.put(b"", buffer),
            lambda: cache.put(key, array, parent=b""),
            lambda: cache.get_into(key, array[:1]),
        ):
            with pytest.raises((KeyError, ValueError)):
                failing()

    def measure():
        for _ in range(100):
            work()
        gc.collect()
        watched = key, long_key, array, buffer, cache, cache._client, shmcache.Pin
        return list(map(sys.getrefcount, watched)), tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        before, after = measure(), measure()
    finally:
        tracemalloc.stop()
    assert after[0] == before[0]
    assert after[1] - before[1] < 100 * 32  # the smallest object, leaked once in each round
    buffer.extend(b"which fails while a view of it is held")


def test_a_closed_cache_lets_go_of_its_client(pool_name):
    cache = shmcache.create(pool_name, size="16MiB")
    cache.put("key", b"x")
    client, pin, reservation = weakref.ref(cache._client), cache.pin("key"), cache.reserve("new", 1)
    cache.close()
    assert client() is not None
    pin.release()
    assert client() is None
    assert not reservation.commit()
