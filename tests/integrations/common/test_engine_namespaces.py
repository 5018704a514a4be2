"""An upgraded engine writes a namespace named by content, and still uses the released one."""

import contextlib
import logging
import threading
from concurrent.futures import Future

import pytest
from support import MIB, chain, eventually

import shmcache
from shmcache.integrations._common import description
from shmcache.integrations._common.backend import Connection
from shmcache.integrations._common.namespaces import EngineNamespaces, Namespace
from shmcache.integrations._common.weights import Weights, named_weights

KEYS = chain("prompt", 3)
SETTINGS = {"format": 1, "dtype": "float16"}


def released_identity(model):
    return SETTINGS | {"model": model, "weights": "times of the files"}


@pytest.fixture
def connect(cache, pool_name, monkeypatch):
    monkeypatch.setattr(Weights, "start_up_wait", lambda _: 0)

    def connect(model="/models/tiny", weights=None, **options):
        options |= {
            "weights": weights or named_weights("one"),
            "released": released_identity(model),
        }
        connection = Connection("engine", model, SETTINGS, pool_name, None, **options)
        return stack.enter_context(contextlib.closing(connection))

    with contextlib.ExitStack() as stack:
        yield connect


@pytest.fixture
def old(cache, pool_name):
    """A client of the released namespace, which holds the first two chunks."""
    connection = Connection(
        "engine", "/models/tiny", released_identity("/models/tiny"), pool_name, None
    )
    with contextlib.closing(connection):
        name = connection.namespace
    del connection
    with shmcache.attach(pool_name, namespace=name, name="operator") as client:
        client.put_prefix(KEYS, [b"old"] * 2)
        client.name = name
        yield client


def store(connection):
    return connection.attempt(lambda cache: cache.put_prefix(KEYS, [b"new"] * 3), 0)


def hits(connection):
    return connection.lookup(KEYS, wait=0)


def space(cache, name):
    return next(one for one in cache.stats().namespaces if one.name == name)


def test_a_prefix_continues_from_one_namespace_into_the_other(connect, old):
    connection = connect()
    connection.attempt(lambda cache: cache.put(KEYS[2], b"new"), None)
    assert hits(connection) == 3


def test_the_same_weights_share_under_any_name(connect):
    store(connect("/models/tiny"))
    assert hits(connect("/mnt/copy")) == 3
    assert hits(connect("/mnt/other", named_weights("two"))) == 0


def test_unknown_weights_share_with_nobody_and_say_why(connect, old):
    first, second = (connect(weights=Weights.unknown("it is so")) for _ in range(2))
    assert (hits(first), store(first), hits(first), hits(second)) == (0, 3, 3, 0)
    assert first.namespace.startswith("engine/tiny/")
    assert space(old, first.namespace).fields["_warning"].endswith("because it is so")


def test_the_released_namespace_serves_until_the_hash_is_done(connect, old, pool_name):
    content = Future()
    connection = connect(weights=Weights(content, copy="c0"))
    assert (connection.namespace, hits(connection)) == (old.name, 2)
    assert "_warning" in space(old, old.name).fields
    content.set_result("d1")
    assert connection.namespace.startswith("engine/weights/") and hits(connection) == 2
    assert "_warning" not in space(old, old.name).fields
    assert description.known_copies(pool_name) == {"c0": "d1"}


def test_a_clear_while_hashing_reaches_the_namespace_that_follows(connect):
    store(connect("/mnt/copy"))
    content = Future()
    connection = connect(weights=Weights(content))
    assert connection.clear()
    content.set_result("named:one")
    assert hits(connection) == 0


def test_the_released_namespace_is_written_while_a_released_engine_uses_it(connect, old, pool_name):
    connection = connect()
    current = connection.namespace
    with shmcache.attach(pool_name, namespace=old.name, name="engine") as engine:
        engine.describe({"format": "1"})
        eventually(lambda: connection.namespace == old.name, 60)
        assert (store(connection), engine.lookup(KEYS)) == (3, 3)
        eventually(lambda: space(old, old.name).fields.get("_aliases") == current, 60)
    eventually(lambda: connection.namespace == current, 60)


def test_engines_do_not_pass_a_clear_back_and_forth(connect, old, pool_name):
    first, second = connect(), connect("/mnt/copy")
    old.clear()
    for _ in range(3):
        hits(first), hits(second)
    eventually(lambda: store(first))
    for _ in range(3):
        eventually(lambda: (hits(second), hits(first)) == (3, 3))


@pytest.mark.parametrize("read_released", [True, False])
def test_a_quota_on_the_released_name_binds_the_current_one(connect, cache, read_released):
    cache._pool.set_quotas({"engine/tiny/*": 2 * MIB})
    connection = connect(read_released=read_released)
    assert space(cache, connection.namespace).quota_bytes == 2 * MIB
    cache._pool.set_quotas({"engine/tiny/*": 4 * MIB, "*": MIB})
    assert space(cache, connection.namespace).quota_bytes == 4 * MIB


def test_a_description_always_fits_and_begins_with_the_aliases(cache):
    ours = {f"setting{n}": "é" * 40 for n in range(40)} | {"_aliases": "e"}
    fields = description.merged(ours, {"_aliases": "a,b,c,d"})
    cache.describe(fields)
    assert next(iter(fields.items())) == ("_aliases", "e,a,b,c")


def test_a_namespace_that_is_joined_during_the_close_is_left_again(cache, pool_name, monkeypatch):
    namespaces = EngineNamespaces(
        pool_name, "engine", released=None, read_released=False, size=None, logger=logging.root
    )
    connect = namespaces._connect

    def close_then_connect(*arguments):
        namespaces.close()
        return connect(*arguments)

    monkeypatch.setattr(namespaces, "_connect", close_then_connect)
    namespaces.use(Namespace("late", {}))
    assert "engine" not in [client.name for client in cache.stats().clients]


def test_after_start_up_the_engine_s_thread_never_creates_the_pool(pool_name, monkeypatch):
    creators, create = [], shmcache.create

    def note_and_create(*arguments, **options):
        creators.append(threading.current_thread())
        return create(*arguments, **options)

    monkeypatch.setattr(shmcache, "create", note_and_create)
    options = {"released": None, "read_released": False, "logger": logging.getLogger("engine")}
    with contextlib.closing(EngineNamespaces(pool_name, "engine", size="16MiB", **options)) as ours:
        ours.use(Namespace("first", {}))
        assert creators == [threading.current_thread()]
        shmcache.destroy(pool_name)
        ours.use(Namespace("second", {}))
        (connection,) = ours.readable()
        connection.refresh()
        eventually(connection.cache)
    assert len(creators) > 1
    assert threading.current_thread() not in creators[1:]
