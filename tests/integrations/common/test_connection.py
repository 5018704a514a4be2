"""An engine's connection follows a pool that comes and goes."""

import contextlib
import os
import threading
from concurrent.futures import Future
from pathlib import Path

import pytest
from daemons import invoke
from support import chain, eventually

import shmcache
from shmcache._client.engine import EngineClient, Owner, tenant_of
from shmcache.integrations._common import connection as connections
from shmcache.integrations._common import plugin
from shmcache.integrations._common.connection import Connection, Namespace, known_copies
from shmcache.integrations._common.weights import Weights, named_weights

MODEL = Namespace("model")
KEYS = chain("prompt", 3)


def is_mapped(pool_name):
    return pool_name in Path("/proc/self/maps").read_text()


def test_a_connection_attaches_when_the_pool_appears_and_complains_once_until_then(
    pool_name, caplog
):
    connection = Connection(pool_name, "engine", MODEL)
    connection.refresh()
    assert connection.client() is None
    assert caplog.text.count("runs uncached") == 1
    with shmcache.create(pool_name, size="16MiB", namespace="model") as other:
        assert eventually(connection.client).put("key", b"value")
        assert other.get("key") == b"value"
    connection.close()
    connection.refresh()
    assert connection.client() is None


def test_a_purge_stops_a_request_that_arrived_while_there_was_no_pool(pool_name):
    with contextlib.closing(Connection(pool_name, "engine", MODEL)) as connection:
        owners = [Owner(tenant_of(salt), connection.purges()) for salt in "ab"]
        with shmcache.create(pool_name, size="16MiB") as other:
            other.clear_tenant("a")
            client = eventually(connection.client)
            stored = [client.put_prefix_as(it, [f"key {it.tenant}"], [b"x"], 0) for it in owners]
    assert stored == [0, 1]


def test_an_idle_connection_lets_go_of_a_destroyed_pool(pool_name):
    shmcache.create(pool_name, size="16MiB").close()
    connection = Connection(pool_name, "engine", MODEL)
    assert is_mapped(pool_name)
    shmcache.destroy(pool_name)
    eventually(lambda: not is_mapped(pool_name))
    connection.close()


def test_a_connection_with_a_size_makes_the_pool_again(pool_name):
    connection = Connection(pool_name, "engine", MODEL, size="16MiB")
    old = connection.client()
    old.put("key", b"value")
    shmcache.destroy(pool_name)
    eventually(lambda: connection.client() not in (old, None))
    assert connection.client().get("key") is None
    assert old.get("key") == b"value"  # a thread that was using it finishes in peace
    connection.close()


def test_a_failed_creation_is_not_repeated_at_once(pool_name, monkeypatch):
    attempts = []

    def fail(*_, **__):
        attempts.append(1)
        raise shmcache.NotEnoughMemory("no room")

    monkeypatch.setattr(shmcache, "create", fail)
    connection = Connection(pool_name, "engine", MODEL, size="16MiB")
    connection.refresh(may_create=True)
    assert (connection.client(), attempts) == (None, [1])
    connection.close()


def test_a_connection_outlives_any_error_in_attaching(pool_name, monkeypatch, caplog):
    with monkeypatch.context() as patch:
        patch.setattr(EngineClient, "open", lambda *_, **__: 1 / 0)
        connection = Connection(pool_name, "engine", MODEL, size="16MiB")
        assert connection.client() is None and "division by zero" in caplog.text
    eventually(connection.client)
    connection.close()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_attaches_for_itself(pool_name):
    connection = Connection(pool_name, "engine", MODEL, size="16MiB")
    if not (child := os.fork()):
        try:
            connection.client().put("key", b"from the child")
        finally:
            os._exit(0)
    os.waitpid(child, 0)
    assert connection.client().get("key") == b"from the child"
    connection.close()


def test_a_forgotten_connection_ends_its_thread(pool_name):
    before = set(threading.enumerate())
    connection = Connection(pool_name, "engine", MODEL)
    (thread,) = set(threading.enumerate()) - before
    del connection
    eventually(lambda: not thread.is_alive())


def close_during(owner, call, pool_name, monkeypatch):
    """Destroys a connection's pool, and closes it when its thread has come to the call."""
    connection = Connection(pool_name, "engine", MODEL, size="16MiB")
    original, reached = getattr(owner, call), threading.Event()

    def go_on_after_the_close(*arguments, **options):
        reached.set()
        eventually(lambda: connection._closed)
        return original(*arguments, **options)

    monkeypatch.setattr(connections, "_CLOSE_SECONDS", 60)
    monkeypatch.setattr(owner, call, go_on_after_the_close)
    shmcache.destroy(pool_name)
    assert reached.wait(10)
    connection.close()
    assert not connection._refreshing.locked()


def test_a_connection_that_is_closed_while_it_attaches_makes_no_pool(pool_name, monkeypatch):
    close_during(EngineClient, "open", pool_name, monkeypatch)
    assert not Path(f"/dev/shm/shmcache.{pool_name}").exists()


def test_close_waits_for_a_pool_that_is_being_made(pool_name, monkeypatch):
    close_during(shmcache, "create", pool_name, monkeypatch)
    with shmcache.attach(pool_name) as other:
        eventually(lambda: len(other.stats().clients) == 1)


@pytest.fixture
def connect(cache, pool_name, monkeypatch):
    monkeypatch.setattr(Weights, "start_up_wait", lambda _: 0)

    def connect(model="/models/tiny", weights=None, **settings):
        identity, weights = {"format": 1, **settings}, weights or named_weights("one")
        connection = plugin.connect("engine", model, identity, weights, {"pool": pool_name})
        return stack.enter_context(contextlib.closing(connection))

    with contextlib.ExitStack() as stack:
        yield connect


def store(connection):
    return connection.attempt(lambda cache: cache.put_prefix(KEYS, [b"new"] * 3), 0)


def hits(connection):
    return connection.lookup(KEYS, wait=0)


def fields_of(cache, connection):
    return next(it.fields for it in cache.stats().namespaces if it.name == connection.namespace)


def test_the_same_weights_share_under_any_name(connect):
    store(connect("/models/tiny"))
    assert hits(connect("/mnt/copy")) == 3
    assert hits(connect("/mnt/other", named_weights("two"))) == 0


def test_unknown_weights_share_with_nobody_and_say_why(connect, cache):
    first, second = (connect(weights=Weights.unknown("it is so")) for _ in range(2))
    assert (hits(first), store(first), hits(first), hits(second)) == (0, 3, 3, 0)
    assert first.namespace.startswith("engine/tiny/")
    assert fields_of(cache, first)["_warning"].endswith("because it is so")


def test_an_engine_misses_until_its_weights_are_hashed_and_stats_say_so(connect, pool_name):
    store(connect())
    content = Future()
    connection = connect(weights=Weights(content, copy="c0"))
    assert (hits(connection), store(connection)) == (0, 0)
    assert "still hashing" in " ".join(invoke("stats", "--pool", pool_name).output.split())
    content.set_result("named:one")
    assert hits(connection) == 3
    assert "hashing" not in invoke("stats", "--pool", pool_name).output
    assert known_copies(pool_name) == {"c0": "named:one"}


def test_an_engine_is_one_client_in_one_namespace(connect, cache):
    connection = connect()
    assert (hits(connection), store(connection)) == (0, 3)
    stats = cache.stats()
    assert [it.name for it in stats.namespaces] == ["default", connection.namespace]
    assert [it.name for it in stats.clients if it.namespace != "default"] == ["engine"]
    assert stats.lookup_misses == 3


def test_a_clear_spares_an_engine_of_the_same_model_with_other_settings(connect):
    first, second = connect(), connect(precision="medium")
    assert (store(first), store(second)) == (3, 3)
    assert second.clear("a test")
    first.refresh()
    assert (hits(first), hits(second)) == (3, 0)


def test_a_lookup_never_waits_for_a_clear(connect, monkeypatch):
    first, twin, done = connect(), connect(), threading.Event()
    clearing, clear = threading.Event(), EngineClient.clear_because

    def slowly(client, reason):  # A clear waits like this for a remote tier.
        clear(client, reason)
        clearing.set()
        assert done.wait(60)

    monkeypatch.setattr(EngineClient, "clear_because", slowly)
    (thread := threading.Thread(target=twin.clear, args=["a test"])).start()
    assert clearing.wait(60)
    assert (hits(twin), store(first), hits(first)) == (0, 3, 3)
    done.set()
    thread.join()


def test_a_clear_while_hashing_reaches_the_namespace_that_follows(connect):
    store(connect("/mnt/copy"))
    content = Future()
    connection = connect(weights=Weights(content))
    assert connection.clear("a test")
    content.set_result("named:one")
    assert hits(connection) == 0


def test_a_description_always_fits_and_keeps_its_warning_and_the_copies(cache, pool_name):
    many = {f"setting{n}": "é" * 40 for n in range(40)} | {"_warning": "Mind."}
    for copy in "abcde":
        connection = Connection(pool_name, "engine", Namespace("model", many | {"_copies": copy}))
        connection.close()
    fields = fields_of(cache, connection)
    assert (fields["_warning"], fields["_copies"]) == ("Mind.", "e,d,c,b")


def test_after_start_up_the_engines_thread_never_creates_the_pool(pool_name, monkeypatch):
    creators, create = [], shmcache.create

    def note_and_create(*arguments, **options):
        creators.append(threading.current_thread())
        return create(*arguments, **options)

    monkeypatch.setattr(shmcache, "create", note_and_create)
    with contextlib.closing(Connection(pool_name, "engine", MODEL, size="16MiB")) as connection:
        assert creators == [threading.current_thread()]
        shmcache.destroy(pool_name)
        connection.use(Namespace("second"))
        assert eventually(connection.client).namespace == "second"
    assert len(creators) > 1
    assert threading.current_thread() not in creators[1:]
