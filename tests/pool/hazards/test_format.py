"""A pool outlives an upgrade of the package, so every release must use the pools of the first.

format-1.xz is a pool made by `python tests/pool/hazards/test_format.py`. If this test fails, the
format has changed: keep the file, and undo the change or raise the format's version.
"""

import lzma
import os
from pathlib import Path

import numpy as np

import shmcache

SAMPLE = Path(__file__).with_name("format-1.xz")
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


def test_pool_of_the_first_release_can_be_read_checked_and_written(pool_name):
    Path(f"/dev/shm/shmcache.{pool_name}").write_bytes(lzma.decompress(SAMPLE.read_bytes()))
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


if __name__ == "__main__":
    make_sample()
