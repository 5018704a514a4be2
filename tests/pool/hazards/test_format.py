"""A pool outlives an upgrade of the package, so every release must use the pools of the first.

Each sample is what a release wrote when it ran one of the `make_` functions here. If a test fails,
the format has changed: keep the file, and undo the change or raise the format's version.
"""

import lzma
import os
from pathlib import Path

import numpy as np

import shmcache

SAMPLE = Path(__file__).with_name("format-1.xz")
EXTENDED_SAMPLE = Path(__file__).with_name("format-1-extended.xz")
ENGINE, ALIAS = "vllm/qwen3/" + "a" * 24, "Qwen3-8B/" + "b" * 24
FIELDS = {"_aliases": ALIAS, "_model": "/models/Qwen3-8B", "weights": "c" * 16}
RUNNING = shmcache.prefix_keys(range(768), chunk_tokens=256)
PROMPT = shmcache.prefix_keys(range(1024), chunk_tokens=256, salt=b"salt")
VALUES = {b"k": b"", "k" * 32: b"x" * 5000, "a long key " * 20: b"y" * 70_000}
ARRAY = np.arange(24, dtype=np.float16).reshape(2, 3, 4)


def make_sample():
    name = f"format-sample-{os.getpid()}"
    with shmcache.create(name, size="16MiB", namespace="first", pin_timeout=12) as first:
        first._pool.set_quotas({"sec*": 1 << 20})
        first.describe({"model": "tiny"})
        first.put("cleared", b"z")
        first.clear()
        for key, value in VALUES.items():
            first.put(key, value)
        first.get(b"k"), first.get("absent")
        with shmcache.attach(name, namespace="second") as second:
            second.put_prefix(PROMPT, [ARRAY + i for i in range(len(PROMPT))])
            with second.reserve("unfinished", 10_000):
                SAMPLE.write_bytes(lzma.compress(first._pool.readable))
    shmcache.destroy(name)


def make_extended_sample():
    """A pool with the extensions of commit ee226ea, caught while a request runs."""
    from shmcache._pool.native import lib

    name = f"format-sample-{os.getpid()}"
    with (
        shmcache.create(name, size="16MiB", namespace=ENGINE, name="engine") as engine,
        shmcache.attach(name, namespace=ALIAS, name="engine (upgraded)") as alias,
    ):
        engine._pool.set_quotas({"Qwen3-8B/*": 2 << 20, "unused/*": 1 << 20})
        engine.describe(FIELDS)
        alias.describe({"_superseded": "yes"})
        engine.put("cleared", b"cleared bytes" * 1000)
        engine._pool.clear(ENGINE, client=engine._client, reason="a reset")
        for key, value in VALUES.items():
            alias.put(key, value)
        engine.end_prefix(PROMPT, [ARRAY + i for i in range(4)], finish_reason="tool_calls")
        engine.put_prefix(RUNNING, [ARRAY - i for i in range(3)])
        engine.begin_prefix(RUNNING, lease=5)
        lib.shmc_report_tokens(engine._client, [[768, 256, 0, 10, 0, 0]])
        with engine.pin(RUNNING[0]):
            EXTENDED_SAMPLE.write_bytes(lzma.compress(engine._pool.readable))
    shmcache.destroy(name)


def unpack(sample, pool_name):
    Path(f"/dev/shm/shmcache.{pool_name}").write_bytes(lzma.decompress(sample.read_bytes()))


def test_pool_of_the_first_release_can_be_read_checked_and_written(pool_name):
    unpack(SAMPLE, pool_name)
    with (
        shmcache.attach(pool_name, namespace="first") as first,
        shmcache.attach(pool_name, namespace="second") as second,
    ):
        first._pool.check()
        stats = first.stats()
        assert (stats.format_version, stats.pin_timeout_seconds) == (1, 12)
        assert (stats.chunks, stats.stores, stats.hits, stats.misses) == (7, 8, 1, 1)
        assert [
            (namespace.name, namespace.fields, namespace.quota_bytes)
            for namespace in stats.namespaces
        ] == [
            ("first", {"model": "tiny"}, None),
            ("second", {}, 1 << 20),
        ]
        assert {key: first.get(key) for key in VALUES} == VALUES
        assert "cleared" not in first
        assert second.lookup(PROMPT) == len(PROMPT)
        with second.pin(PROMPT[3]) as pin:
            np.testing.assert_array_equal(pin.numpy(), ARRAY + 3, strict=True)

        assert second.put("unfinished", b"done") is shmcache.PutResult.STORED
        first.reserve("everything", stats.capacity_bytes).abort()
        first._pool.check()


def test_pool_with_aliases_quotas_a_running_request_and_a_clear_opens_whole(pool_name):
    unpack(EXTENDED_SAMPLE, pool_name)
    with (
        shmcache.attach(pool_name, namespace=ENGINE) as engine,
        shmcache.attach(pool_name, namespace=ALIAS) as alias,
    ):
        assert engine._pool.check()
        stats = engine.stats()
        assert [(it.name, it.chunks, it.fields, it.quota_bytes) for it in stats.namespaces] == [
            (ENGINE, 7, FIELDS, 2 << 20),
            (ALIAS, 3, {"_superseded": "yes"}, 2 << 20),
        ]
        assert [(it.pattern, it.namespaces) for it in stats.quotas] == [
            ("Qwen3-8B/*", 2),
            ("unused/*", 0),
        ]
        assert [(it.client, it.namespace, it.reason) for it in stats.recent_clears] == [
            ("engine", ENGINE, "a reset")
        ]
        assert (stats.tokens.served, stats.namespaces[0].tokens.new) == (768, 256)
        assert "cleared" not in engine
        assert {key: alias.get(key) for key in VALUES} == VALUES
        assert [engine.get(key) for key in PROMPT] == [(ARRAY + i).tobytes() for i in range(4)]
        assert [engine.get(key) for key in RUNNING] == [(ARRAY - i).tobytes() for i in range(3)]

        assert all(engine.put(f"new/{i}", bytes(256 << 10)) for i in range(20))
        assert engine.stats().namespaces[0].bytes <= 2 << 20
        assert engine._pool.check()
