"""A child neither keeps a dead parent looking alive nor gives up what a live one holds."""

import gc
import os
import signal
import subprocess
import sys
import threading

import pytest
from actors import CHUNK, evict_everything, payload, process_state, store
from support import eventually

import shmcache
from shmcache import PutResult


def start_child(how):
    """A child that outlives its parent. It is past its exec, if it has one, on return."""
    if how == "subprocess":
        return subprocess.Popen(["sleep", "120"], close_fds=False).pid
    ready, done = os.pipe()
    if not (pid := os.fork()):
        if how == "fork and exec":
            os.execvp("sleep", ["sleep", "120"])
        os.close(done)
        signal.alarm(120)
        signal.pause()
    os.close(done)
    os.read(ready, 1)
    os.close(ready)
    return pid


def parent_of_a_sleeper(pool, how):
    cache = shmcache.attach(pool, name="parent")
    cache._pool.claim_daemon()
    with cache.reserve("key", CHUNK):
        yield start_child(how)


@pytest.mark.parametrize("how", ["fork", "fork and exec", "subprocess"])
def test_child_does_not_keep_a_dead_parent_looking_alive(small_pool, pool_name, spawn, how):
    cache = small_pool(pin_timeout=600)
    parent = spawn(parent_of_a_sleeper, pool_name, how)
    child = parent.step()
    try:
        assert cache.stats().daemon_alive
        assert "parent" in [c.name for c in cache.stats().clients]
        parent.kill()
        stats = cache.stats()
        assert not stats.daemon_alive
        assert "parent" not in [c.name for c in stats.clients]
        assert store(cache, "key") is PutResult.STORED
        eventually(lambda: evict_everything(cache))
        assert process_state(child) in "RSD"
    finally:
        os.kill(child, signal.SIGKILL)


def parent_that_forks_while_attaching(pool):
    kept, children = [], []
    mapping = shmcache.attach(pool)._pool
    thread = threading.Thread(
        target=lambda: kept.extend(mapping.new_client("default", "parent") for _ in range(1000))
    )
    thread.start()
    while len(children) < 20:
        children.append(start_child("fork"))
    thread.join()
    yield children


def test_fork_in_the_middle_of_an_attach_inherits_no_proof_of_life(small_pool, pool_name, spawn):
    cache = small_pool()
    parent = spawn(parent_that_forks_while_attaching, pool_name)
    children = parent.step()
    try:
        parent.kill()
        assert len(cache.stats().clients) == 1
    finally:
        for child in children:
            os.kill(child, signal.SIGKILL)


def misbehave(cache, pin, reservation):
    for call in (pin.renew, pin.release, reservation.commit, cache.clear, lambda: cache.get("x")):
        with pytest.raises(shmcache.CacheClosed, match="forked"):
            call()
    assert pin.data == payload("pinned")
    reservation.abort()
    cache.close()


def parent_of_a_meddler(pool):
    cache = shmcache.attach(pool, name="parent")
    pin, reservation = cache.pin("pinned"), cache.reserve("reserved", CHUNK)
    if not (pid := os.fork()):
        status = 1
        try:
            misbehave(cache, pin, reservation)
            del cache, pin, reservation
            gc.collect()
            with shmcache.attach(pool) as own:
                status = int(own.get("pinned") != payload("pinned"))
        finally:
            os._exit(status)
    yield os.waitpid(pid, 0)[1]
    pin.release()
    reservation.data[:] = payload("reserved")
    yield reservation.commit()


def test_child_releases_nothing_of_a_live_parents(small_pool, pool_name, spawn):
    cache = small_pool(pin_timeout=600)
    store(cache, "pinned")
    parent = spawn(parent_of_a_meddler, pool_name)
    assert parent.step() == 0
    cache._pool.sweep(1.0)
    stats = cache.stats()
    assert (stats.bytes.pinned, stats.bytes.writing) == (CHUNK, CHUNK)
    assert [(c.pins, c.writing_bytes) for c in stats.clients if c.name == "parent"] == [(1, CHUNK)]
    assert parent.step() is True
    assert cache.get("reserved") == payload("reserved")


def client_that_execs(pool):
    cache = shmcache.attach(pool, name="replaced")
    with cache.reserve("key", CHUNK):
        yield
        os.execv(sys.executable, [sys.executable, "-c", "import time; time.sleep(120)"])


def test_client_that_execs_is_gone_though_its_process_lives(small_pool, pool_name, spawn):
    cache = small_pool(pin_timeout=600)
    client = spawn(client_that_execs, pool_name)
    client.step()
    client.begin_step()
    eventually(lambda: evict_everything(cache))
    assert process_state(client.pid) in "RSD"
