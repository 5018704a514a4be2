"""Clients that do nothing for long, and clients that leave."""

import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
from actors import CHUNK, PATIENCE, evict_everything, payload, store, turn_over
from support import eventually

import shmcache
from shmcache import PutResult


def idler(pool):
    cache = shmcache.attach(pool, namespace="idle", name="idler")
    store(cache, "before")
    yield
    yield cache.get("before"), store(cache, "after"), cache.get("after")


def test_client_idle_for_many_timeouts_still_works(small_pool, pool_name, spawn):
    cache = small_pool()
    client = spawn(idler, pool_name)
    client.step()
    cache._pool.set_pin_timeout(0.01)
    for _ in range(30):
        time.sleep(0.01)
        cache._pool.sweep(1.0)
    cache._pool.set_pin_timeout(30)
    assert "idler" in [c.name for c in cache.stats().clients]
    assert client.step() == (payload("before"), PutResult.STORED, payload("after"))
    assert cache.stats().dead_clients == 0


def test_idle_client_keeps_its_namespace_while_the_table_turns_over(small_pool, pool_name, spawn):
    cache = small_pool()
    client = spawn(idler, pool_name)
    client.step()
    for i in range(300):
        with shmcache.attach(pool_name, namespace=f"passing/{i}") as passing:
            assert passing.get("before") is None
            assert passing.put("before", b"another model's") is PutResult.STORED
    assert len(cache.stats().namespaces) < 300
    before, *after = client.step()
    assert before in (payload("before"), None)
    assert after == [PutResult.STORED, payload("after")]


def quitter(pool):
    cache = shmcache.attach(pool, name="quitter")
    store(cache, "kept")
    held = [cache.pin("kept", timeout=0.2), cache.reserve("unfinished", CHUNK)]
    assert cache.lookup(["kept"], lease=0.2) == 1
    yield len(held)
    os._exit(0)


def test_client_that_leaves_through_os_exit_leaks_nothing(small_pool, pool_name, spawn):
    cache = small_pool(pin_timeout=600)
    client = spawn(quitter, pool_name)
    client.step()
    client.begin_step()
    assert client.wait_for_exit() == 0
    assert "quitter" not in [c.name for c in cache.stats().clients]
    assert cache.get("unfinished") is None

    eventually(lambda: evict_everything(cache))
    stats = cache.stats()
    assert stats.bytes.free == stats.capacity_bytes
    assert stats.dead_clients == 1
    turn_over(cache)


def closer_of_descriptors(pool):
    cache = shmcache.attach(pool)
    (fd,) = [
        int(link.name) for link in Path("/proc/self/fd").iterdir() if pool in str(link.resolve())
    ]
    os.dup2(os.memfd_create("another file"), fd)
    turn_over(cache)
    with pytest.raises(shmcache.ShmCacheError, match="Bad file descriptor"):
        cache._pool.check()
    yield


@pytest.mark.skipif(not hasattr(os, "memfd_create"), reason="this Python has no os.memfd_create")
def test_client_that_lost_its_descriptor_takes_nobody_for_dead(small_pool, pool_name, spawn):
    cache = small_pool(pin_timeout=600)
    reservation = cache.reserve("key", CHUNK)
    reservation.data[:] = payload("key")
    spawn(closer_of_descriptors, pool_name).step()
    assert reservation.data == payload("key")
    assert reservation.commit()


def hoarder(pool):
    mapping = shmcache.attach(pool)._pool
    clients = []
    with pytest.raises(shmcache.PoolBusy, match="1024 clients"):
        while True:
            clients.append(mapping.new_client("default", "hoarder"))
    yield len(clients)


def test_slots_of_the_dead_come_back_without_a_daemon(small_pool, pool_name, spawn):
    small_pool()
    client = spawn(hoarder, pool_name)
    assert client.step() >= 1022
    client.kill()
    with shmcache.attach(pool_name) as cache:
        assert len(cache.stats().clients) == 2


@pytest.mark.parametrize("ending", ["cache.close()", "pass", "raise SystemExit(3)", "os._exit(0)"])
def test_client_that_exits_never_removes_the_pool(pool_name, ending):
    """Not even the one that made it, and is its last."""
    program = f"""
import os, shmcache
cache = shmcache.create({pool_name!r}, size="16MiB")
cache.put("key", b"value")
{ending}
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=PATIENCE)
    assert done.stderr == b""
    with shmcache.attach(pool_name) as cache:
        assert cache.get("key") == b"value"
