"""The writer lock's holder stops, and then dies."""

import contextlib
import ctypes
import itertools
import os
import signal
import time

import pytest
from actors import PATIENCE, evict_everything, payload, store, turn_over
from support import eventually

import shmcache
from shmcache import PutResult

CLONE_VM = 0x100


def busy_writer(pool):
    cache = shmcache.attach(pool, namespace="busy")
    cache._pool.set_quotas({"busy": 1 << 20})
    values = [b"x"] * 64
    # A second process that shares this one's memory, and so keeps the kernel from freeing it.
    libc, stack = ctypes.CDLL(None), ctypes.create_string_buffer(1 << 16)
    top = ctypes.c_void_p(ctypes.addressof(stack) + len(stack) - 64 & ~15)
    yield libc.clone(libc.sleep, top, CLONE_VM | signal.SIGCHLD, ctypes.c_void_p(600))
    for prompt in itertools.count():
        cache.put_prefix([b"%d/%d" % (prompt, i) for i in range(64)], values)


@pytest.fixture
def cache(small_pool):
    cache = small_pool(pin_timeout=600, min_chunk="4KiB")
    store(cache, "old")
    return cache


@pytest.fixture
def holder(cache, pool_name, spawn):
    """A real writer, stopped again and again until it is caught with the lock."""
    if not hasattr(os, "pidfd_open"):
        pytest.skip("this Python was built without os.pidfd_open")
    client = spawn(busy_writer, pool_name)
    sharer = os.pidfd_open(client.step())
    client.free_its_memory = lambda: signal.pidfd_send_signal(sharer, signal.SIGKILL)
    client.begin_step()
    probes = (f"probe/{i}" for i in itertools.count())

    def caught():
        client.stop()
        if cache.put(next(probes), b"x") is PutResult.BUSY:
            return True
        client.resume()
        return False

    try:
        eventually(caught, PATIENCE)
        yield client
    finally:
        with contextlib.suppress(ProcessLookupError):
            client.free_its_memory()
        os.close(sharer)


def test_reads_and_stats_go_on_while_the_holder_is_stopped(cache, holder, pool_name):
    with shmcache.attach(pool_name) as newcomer:
        assert "old" in newcomer
        assert newcomer.lookup(["old", "new"], lease=0.001) == 1
        assert newcomer.get("old") == payload("old")
        assert newcomer.put("old", payload("old")) is PutResult.EXISTS
        assert len(newcomer.stats().clients) == 3


def test_stores_answer_busy_at_once_while_the_holder_is_stopped(cache, holder):
    before, began = cache.stats().refused.busy, time.monotonic()
    assert {cache.put("new", b"x") for _ in range(200)} == {PutResult.BUSY}
    assert time.monotonic() - began < 10, "each one waited its 100 ms"
    assert cache.put_prefix(["a", "b"], [b"x", b"y"]) == 0
    with pytest.raises(shmcache.PutRefused, match="BUSY"):
        cache.reserve("new", 1)
    assert cache.stats().refused.busy == before + 202

    holder.resume()
    assert store(cache, "new") is PutResult.STORED


def test_delete_and_clear_take_effect_while_the_holder_is_stopped(cache, holder, pool_name):
    with shmcache.attach(pool_name, namespace="busy") as other:
        other.clear()
    assert cache.delete("old")
    assert "old" not in cache
    assert {namespace.name: namespace.chunks for namespace in cache.stats().namespaces}["busy"] == 0


def test_first_store_after_the_holders_death_succeeds(cache, holder):
    """Also while its memory is still being freed, which takes seconds for an engine."""
    holder.kill()
    assert cache.put("new", payload("new")) is PutResult.STORED
    assert len(cache.stats().clients) == 2
    holder.free_its_memory()
    assert cache.get("old") == payload("old")
    cache._pool.check()
    turn_over(cache)
    eventually(lambda: evict_everything(cache))
