"""Pins, leases and reservations."""

import gc

import numpy as np
import pytest
from support import MIB, chain, eventually

import shmcache
from shmcache import PutRefused, PutResult, ShmCacheError


def turn_over(cache):
    for key in chain("filler", 200):
        cache.put(key, bytes(MIB))


def test_pin_of_a_missing_key_is_a_key_error(cache):
    with pytest.raises(KeyError, match="absent"):
        cache.pin("absent")


def test_pinned_chunk_is_read_only_and_outlives_a_turnover_and_a_delete(cache):
    cache.put("key", b"x" * MIB)
    with cache.pin("key") as pin:
        assert pin.data.readonly
        assert cache.stats().bytes.pinned == MIB
        turn_over(cache)
        assert cache.delete("key")
        assert cache.put("key", b"y" * MIB) is PutResult.STORED
        assert pin.data == b"x" * MIB
    pin.release()
    assert cache.stats().bytes.pinned == 0
    with pytest.raises(ShmCacheError, match="released"):
        pin.renew()


def test_lease_keeps_a_prefix_and_then_ends_by_itself(cache):
    keys = chain("prompt", 3)
    cache.put_prefix(keys, [bytes(MIB)] * 3)
    assert cache.lookup(keys[:2], lease=30) == 2
    turn_over(cache)
    assert all(key in cache for key in keys[:2])
    cache.clear()
    cache.put_prefix(keys, [bytes(MIB)] * 3)
    cache.lookup(keys, lease=0.05)
    eventually(lambda: cache.stats().bytes.pinned == 0)


@pytest.mark.parametrize("seconds", [-1, float("nan"), "soon"])
def test_bad_duration_is_refused(cache, seconds):
    cache.put("key", b"x")
    with pytest.raises((ValueError, TypeError), match="lease"):
        cache.lookup(["key"], lease=seconds)
    with pytest.raises((ValueError, TypeError), match="timeout"):
        cache.pin("key", timeout=seconds)


def test_views_outlive_their_pin_their_cache_and_their_pool(pool_name):
    with shmcache.create(pool_name, size="16MiB") as cache:
        cache.put("key", np.arange(1000))
        with cache.pin("key") as pin:
            view = pin.numpy()
        written = np.frombuffer(cache.reserve("other", 8000).data, np.int64)
    shmcache.destroy(pool_name)
    del cache, pin
    gc.collect()
    written[:] = 1
    assert view.sum() == 999 * 500


def test_reservation_is_invisible_until_committed_and_keeps_rivals_away(cache):
    with cache.reserve("key", 8, dtype="int32", shape=(1, 2)) as reservation:
        reservation.data[:] = np.array([3, 4], np.int32).tobytes()
        assert "key" not in cache
        assert cache.put("key", b"rival") is PutResult.EXISTS
        assert cache.put("child", b"x", parent="key") is PutResult.STORED
        assert cache.stats().bytes.writing == 4096
    with cache.pin("key") as pin:
        assert pin.numpy().tolist() == [[3, 4]]
    with pytest.raises(ShmCacheError, match="ended"):
        reservation.data[0] = 1


def test_exception_aborts_a_reservation(cache):
    with pytest.raises(ZeroDivisionError), cache.reserve("key", MIB) as reservation:
        reservation.data[0] = 1 // 0
    assert not reservation.commit()
    assert "key" not in cache
    assert cache.stats().bytes.writing == 0


def test_dropped_reservation_gives_back_its_key_and_its_room(cache):
    cache.reserve("key", MIB)
    gc.collect()
    assert cache.stats().bytes.writing == 0
    assert cache.put("key", b"x") is PutResult.STORED


@pytest.mark.parametrize("library", ["numpy", "torch"])
def test_aborted_room_is_not_reused_while_a_view_could_write_to_it(cache, library):
    arrays = pytest.importorskip(library)
    reservation = cache.reserve("key", MIB)
    straggler = arrays.frombuffer(reservation.data, dtype=arrays.uint8)
    reservation.abort()
    turn_over(cache)
    straggler[:] = 255
    assert all(cache.get(key) in (None, bytes(MIB)) for key in chain("filler", 200))
    del straggler
    assert cache.stats().bytes.writing == 0


@pytest.mark.parametrize(
    ("key", "nbytes", "parent", "result"),
    [
        ("present", 1, None, PutResult.EXISTS),
        ("new", 100 * MIB, None, PutResult.FULL),
        ("new", 1, "absent", PutResult.NO_PARENT),
    ],
)
def test_refused_reservation_says_why_and_evicts_nothing(cache, key, nbytes, parent, result):
    cache.put("present", b"x")
    with pytest.raises(PutRefused, match=result.name) as refusal:
        cache.reserve(key, nbytes, parent=parent)
    assert refusal.value.result is result
    assert "present" in cache
