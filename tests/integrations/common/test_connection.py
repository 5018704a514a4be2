"""An engine's connection follows a pool that comes and goes."""

import os
import threading
from pathlib import Path

import pytest
from support import eventually

import shmcache
from shmcache.integrations._common import connection as reconnecting
from shmcache.integrations._common.connection import ReconnectingCache


def is_mapped(pool_name):
    return pool_name in Path("/proc/self/maps").read_text()


def test_a_connection_attaches_when_the_pool_appears_and_complains_once_until_then(
    pool_name, caplog
):
    connection = ReconnectingCache(pool_name, "model", "engine")
    connection.refresh()
    assert connection.cache() is None
    assert caplog.text.count("runs uncached") == 1
    with shmcache.create(pool_name, size="16MiB", namespace="model") as other:
        assert eventually(connection.cache).put("key", b"value")
        assert other.get("key") == b"value"
    connection.close()
    connection.refresh()
    assert connection.cache() is None


def test_an_idle_connection_lets_go_of_a_destroyed_pool(pool_name):
    shmcache.create(pool_name, size="16MiB").close()
    connection = ReconnectingCache(pool_name, "model", "engine")
    assert is_mapped(pool_name)
    shmcache.destroy(pool_name)
    eventually(lambda: not is_mapped(pool_name))
    connection.close()


def test_a_connection_with_a_size_makes_the_pool_again(pool_name):
    connection = ReconnectingCache(pool_name, "model", "engine", size="16MiB")
    old = connection.cache()
    old.put("key", b"value")
    shmcache.destroy(pool_name)
    eventually(lambda: connection.cache() not in (old, None))
    assert connection.cache().get("key") is None
    assert old.get("key") == b"value"  # a thread that was using it finishes in peace
    connection.close()


def test_a_failed_creation_is_not_repeated_at_once(pool_name, monkeypatch):
    attempts = []

    def fail(*_, **__):
        attempts.append(1)
        raise shmcache.NotEnoughMemory("no room")

    monkeypatch.setattr(shmcache, "create", fail)
    connection = ReconnectingCache(pool_name, "model", "engine", size="16MiB")
    connection.refresh(may_create=True)
    assert (connection.cache(), attempts) == (None, [1])
    connection.close()


def test_a_connection_outlives_any_error_in_attaching(pool_name, monkeypatch, caplog):
    with monkeypatch.context() as patch:
        patch.setattr(shmcache, "attach", lambda *_, **__: 1 / 0)
        connection = ReconnectingCache(pool_name, "model", "engine", size="16MiB")
        assert connection.cache() is None and "division by zero" in caplog.text
    eventually(connection.cache)
    connection.close()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_attaches_for_itself(pool_name):
    connection = ReconnectingCache(pool_name, "model", "engine", size="16MiB")
    if not (child := os.fork()):
        try:
            connection.cache().put("key", b"from the child")
        finally:
            os._exit(0)
    os.waitpid(child, 0)
    assert connection.cache().get("key") == b"from the child"
    connection.close()


def test_a_forgotten_connection_ends_its_thread(pool_name):
    before = set(threading.enumerate())
    connection = ReconnectingCache(pool_name, "model", "engine")
    (thread,) = set(threading.enumerate()) - before
    del connection
    eventually(lambda: not thread.is_alive())


def close_during(call, pool_name, monkeypatch):
    """Destroys a connection's pool, and closes it when its thread has come to `shmcache.<call>`."""
    connection = ReconnectingCache(pool_name, "model", "engine", size="16MiB")
    original, reached = getattr(shmcache, call), threading.Event()

    def go_on_after_the_close(*arguments, **options):
        reached.set()
        eventually(lambda: connection._closed)
        return original(*arguments, **options)

    monkeypatch.setattr(reconnecting, "_CLOSE_SECONDS", 60)
    monkeypatch.setattr(shmcache, call, go_on_after_the_close)
    shmcache.destroy(pool_name)
    assert reached.wait(10)
    connection.close()
    assert not connection._refreshing.locked()


def test_a_connection_that_is_closed_while_it_attaches_makes_no_pool(pool_name, monkeypatch):
    close_during("attach", pool_name, monkeypatch)
    assert not Path(f"/dev/shm/shmcache.{pool_name}").exists()


def test_close_waits_for_a_pool_that_is_being_made(pool_name, monkeypatch):
    close_during("create", pool_name, monkeypatch)
    with shmcache.attach(pool_name) as other:
        eventually(lambda: len(other.stats().clients) == 1)
