"""The release and today's code share a live pool in both directions, as in a rolling upgrade."""

import sys
from subprocess import PIPE, check_output
from types import SimpleNamespace

import pytest
from compatibility import released
from daemons import Daemon

import shmcache

TODAY = SimpleNamespace(call=lambda function, *arguments: function(*arguments), prefix=list)
BOTH_WAYS = pytest.mark.parametrize(
    ("first", "second"), [(released, TODAY), (TODAY, released)], ids=["released", "today"]
)


def store(pool):
    """Store one chunk in each way and with each kind of key. Return the keys and the chunks."""
    import time

    import numpy as np

    random = np.random.default_rng(0)
    keys = shmcache.prefix_keys(range(1024), salt=b"tenant")
    pages = [random.standard_normal((2, 8, 512)).astype("float16") for _ in keys]
    chunks = {keys[i]: (page.tobytes(), "float16", page.shape) for i, page in enumerate(pages)}
    with shmcache.create(pool, size="16MiB", namespace="model") as cache:
        assert cache.put_prefix(keys, pages) == len(keys)
        for key in [b"k", "tëxt", b"x" * 32, b"x" * 33, "long" * 1024]:
            chunks[key] = random.bytes(5000), None, (5000,)
            assert cache.put(key, chunks[key][0])
        with cache.reserve(b"reserved", 8, parent=keys[-1], dtype="bfloat16", shape=(2, 2)) as room:
            room.data[:] = b"12345678"
        chunks[b"reserved"] = b"12345678", "bfloat16", (2, 2)
        give_up = time.monotonic() + 60
        while any(tier["backlog"] for tier in cache.stats().as_dict()["tiers"]):
            assert time.monotonic() < give_up
            time.sleep(0.01)
    return chunks


def load(pool, keys):
    """Return the chunks that the pool or its tiers have of these keys."""
    chunks = {}
    with shmcache.attach(pool, namespace="model") as cache:
        for key in keys:
            if cache.prefetch([key], timeout=60).result():
                with cache.pin(key) as pin:
                    chunks[key] = bytes(pin.data), pin.dtype, pin.shape
    return chunks


def clear(pool):
    with shmcache.attach(pool, namespace="model") as cache:
        cache.clear()


def flood(pool):
    """Turn the pool over a few times, and say what another client has of it."""
    with shmcache.attach(pool, namespace="model") as cache:
        assert all(cache.put(f"flood/{i}", bytes([i]) * 262144) for i in range(200))
        cache._pool.check()
        return cache.put("being written", b"second").name, len(cache.stats().clients)


def test_the_release_is_what_runs_even_in_a_checkout():
    command = [
        *released.prefix(),
        sys.executable,
        "-c",
        "import shmcache.cli as c; print(c.__file__)",
    ]
    assert check_output(command, text=True).startswith(str(released.folder()))


@BOTH_WAYS
def test_one_reads_and_clears_what_the_other_stored_in_its_pool(first, second, pool_name):
    chunks = first.call(store, pool_name)
    assert second.call(load, pool_name, list(chunks)) == chunks
    second.call(clear, pool_name)
    assert first.call(load, pool_name, list(chunks)) == {}


def test_the_release_respects_the_pins_and_reservations_of_todays_client(pool_name):
    with shmcache.create(pool_name, size="16MiB", namespace="model", pin_timeout=600) as cache:
        cache.put("pinned", b"p" * 262144)
        with cache.pin("pinned") as pin, cache.reserve("being written", 5) as reservation:
            assert released.call(flood, pool_name) == ("EXISTS", 2)
            assert pin.data == b"p" * 262144
            reservation.data[:] = b"first"
        assert cache.get("being written") == b"first"
        assert cache.get("flood/199") == bytes([199]) * 262144
        cache._pool.check()


def test_todays_client_respects_the_pins_and_reservations_of_the_release(pool_name):
    code = """
        import sys, shmcache
        cache = shmcache.create(sys.argv[1], size="16MiB", namespace="model", pin_timeout=600)
        cache.put("pinned", b"p" * 262144)
        with cache.pin("pinned") as pin, cache.reserve("being written", 5) as reservation:
            print("holding", flush=True)
            sys.stdin.read()
            assert pin.data == b"p" * 262144
            reservation.data[:] = b"first"
        assert cache.get("being written") == b"first"
        assert cache.get("flood/199") == bytes([199]) * 262144
        cache._pool.check()
    """
    with released.start(code, pool_name, stdin=PIPE, stdout=PIPE) as holder:
        assert holder.stdout.readline() == "holding\n"
        assert flood(pool_name) == ("EXISTS", 2)
    assert holder.returncode == 0


def describe_and_fill(pool):
    """Returns the namespace's quota, and the bytes that it holds after storing more than that."""
    with shmcache.attach(pool, namespace="vllm/qwen3/1") as cache:
        cache.describe({"_aliases": "Qwen3-8B/2", "_model": "Qwen/Qwen3-8B"})
        assert all(cache.put(f"{i}", bytes(262144)) for i in range(8))
        (namespace,) = [it for it in cache.stats().namespaces if it.name == "vllm/qwen3/1"]
        return namespace.quota_bytes, namespace.bytes


@BOTH_WAYS
def test_one_daemon_serves_the_other_versions_clients(first, second, pool_name, tmp_path):
    flags = ["--disk", tmp_path, "--disk-size", "64MiB", "--quota", "Qwen3-8B/*=1MiB", "--rm"]
    with Daemon(pool_name, *flags, size="16MiB", prefix=first.prefix()):
        assert second.call(describe_and_fill, pool_name) == (1 << 20, 1 << 20)
        chunks = second.call(store, pool_name)
    with Daemon(pool_name, *flags, size="16MiB", prefix=first.prefix()):
        assert second.call(load, pool_name, list(chunks)) == chunks
        second.call(clear, pool_name)
        assert first.call(load, pool_name, list(chunks)) == {}
