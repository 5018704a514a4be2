"""What a release stored stays readable. Never write `formats/` again: add to it."""

import hashlib
import json
import shutil
from pathlib import Path

import numpy as np
from tier_nodes import records

FORMATS = Path(__file__).parent / "formats"


def masked(dtype, mask, ones=0):
    """4 KiB in which only the bits of `mask` vary."""
    varied = np.frombuffer(hashlib.shake_128(dtype.encode()).digest(4096), dtype)
    return (varied & np.array(mask, dtype) | np.array(ones, dtype)).reshape(2, -1)


# One prefix in the namespace `model`, stored after a clear of it, with each compression method.
CHUNKS = {
    "a key that is too long for the pool to keep whole": np.frombuffer(b"plain", np.uint8),
    "bytes": masked("u1", 0x0F),
    "like float16": masked("<u2", 0x07FF, 0x3800),
    "like bfloat16": masked("<u2", 0x81FF, 0x3E00),
    "like float32": masked("<u4", 0x81FFFFFF, 0x3E000000),
}


def assert_served(node):
    assert node.cache.prefetch(list(CHUNKS), timeout=30).result() == len(CHUNKS)
    for key, array in CHUNKS.items():
        with node.cache.pin(key) as pin:
            assert pin.numpy().dtype == array.dtype
            assert np.array_equal(pin.numpy(), array)
    assert node.fetch(["cleared"], [None]) == 0


def test_disk_written_by_version_1_is_served(boot, tmp_path):
    disk = shutil.copytree(FORMATS / "disk-v1", tmp_path / "disk")
    assert len(records(disk)) == len(CHUNKS) + 1, "it still has the record that was cleared"
    assert {path.read_bytes()[138] for path in records(disk)} == {0, 1, 2, 3, 4}
    assert_served(boot(disk=disk))


def test_disk_that_version_0_2_cleared_while_it_was_full_is_served(boot, tmp_path):
    """`marks` is empty, and the table is in `marks.base` and in the names of two files."""
    disk = shutil.copytree(FORMATS / "disk-0.2-cleared-while-full", tmp_path / "disk")
    assert len(records(disk)) == len(CHUNKS) + 1, "it still has the record that was cleared"
    node = boot(disk=disk)
    for _ in range(2):
        assert_served(node)
        assert_other_namespace_is_cleared(node)
        node.reboot()


def assert_other_namespace_is_cleared(node):
    with node.attach("other") as other:
        assert node.fetch(["forgotten"], [None], other) == 0


def restore(server, name):
    saved = json.loads((FORMATS / name).read_text())
    server.client.zadd("shmcache:clears", saved["clears"])
    for key, fields in saved["records"].items():
        server.client.hset(key, mapping={name: bytes.fromhex(raw) for name, raw in fields.items()})
    return server


def test_server_written_by_version_1_is_served(boot, serve):
    server = restore(serve(), "remote-v1.json")
    assert len(server.records()) == len(CHUNKS) + 1, "it still has the record that was cleared"
    assert_served(boot(remote=server.url))


def test_server_written_by_version_0_2_is_served(boot, serve):
    server = restore(serve(), "remote-0.2.json")
    assert len(server.records()) == len(CHUNKS) + 3, "it still has two records that were cleared"
    node = boot(remote=server.url)
    assert_served(node)
    assert node.fetch(["two frames"], [bytes(600 << 10)]) == 1
    assert_other_namespace_is_cleared(node)
