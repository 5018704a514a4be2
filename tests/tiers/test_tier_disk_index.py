"""The index evicts the oldest leaf, and its file makes a start quick without ever being trusted."""

import errno
import os
import random
import shutil
import subprocess
import sys
import threading

import pytest
from tier_nodes import KIB, MIB, prefix, records
from tier_servers import eventually

from shmcache._pool.tier.disk_index import CONDEMNED, ROOT, DiskIndex, FileNames, Stored, records_in
from shmcache._tiers import config, service
from shmcache._tiers.disk import index_file
from shmcache._tiers.disk.store import DiskStore


@pytest.mark.parametrize(("count", "steps"), [(30, 3000), (1500, 4000)])
def test_index_evicts_the_oldest_leaf_whatever_the_order_of_arrival(count, steps):
    rng, index, model = random.Random(0), DiskIndex(), {}
    names = [rng.randbytes(16) for _ in range(count)]
    for now in range(steps):
        number = rng.randrange(count)
        name, dice = names[number], rng.random()
        if name not in model:
            parent = rng.choice([ROOT, *names[max(0, number - 20) : number]])
            model[name] = Stored(name, parent, 2, 0, now, number + 1)
            index.add(model[name])
        elif dice < 0.5:
            assert index.pop(name) == model.pop(name)
        else:
            index.set_used(name, now)
            model[name] = model[name]._replace(used=now)
        parents = {record.parent for record in model.values()}
        leaves = sorted((r.used, r) for r in model.values() if r.name not in parents)
        spared = {record.name for _, record in leaves[: now % 4]}
        assert index.victim(spared) == next((r for _, r in leaves[now % 4 :]), None) or not leaves
    assert index.total_bytes == sum(record.size for record in model.values())
    assert sorted(records_in(index.rows(0, index.row_count))) == sorted(model.values())


def test_records_that_are_each_others_parents_are_evicted_too():
    index, (a, b, c) = DiskIndex(), (bytes([n]) * 16 for n in (1, 2, 3))
    for name, parent in ((a, b), (b, a), (c, c)):
        index.add(Stored(name, parent, 2, 0, 0, 1))
    assert {index.pop(index.victim().name).name for _ in range(3)} == {a, b, c}
    assert (len(index), index.victim()) == (0, None)


def test_cleared_records_go_before_older_ones_even_if_they_have_children():
    index, (old, head, tail) = DiskIndex(), (bytes([n]) * 16 for n in (1, 2, 3))
    for record in (old, ROOT, 2, 0, 1, 1), (head, ROOT, 3, 4, 2, 1), (tail, head, 3, 5, 3, 1):
        index.add(Stored(*record))
    index.condemn_cleared(0, 100, {0: 0, 2: 0, 3: 5}.get)
    assert index.victim() == Stored(head, ROOT, 3, 4, CONDEMNED, 1)
    assert [index.pop(index.victim().name).name for _ in range(3)] == [head, old, tail]


def test_only_names_that_the_tier_would_give_are_taken_for_records():
    rng = random.Random(0)
    stamps = 0, 9, 1 << 51, (1 << 64) - 1
    good = [Stored(rng.randbytes(16), rng.randbytes(16), 10 << 60, s, 0, 1) for s in stamps]
    name = good[1].file_name
    bad = [
        name[1:],
        name + "0",
        name.upper(),
        name.replace("-9-", "-09-"),
        name.replace("-9-", "--"),
    ]
    bad += [name.replace("-9-", f"-{'1' * 17}-"), name.replace("-", "0", 1), "7.new", "é" * 44]
    found = FileNames([os.fsencode(n) for n in (*bad, *(record.file_name for record in good))])
    assert (records_in(found.rows), found.strays) == (good, bad)


MEASURE = """
import re, numpy as np
from shmcache._pool.tier.disk_index import ROW, DiskIndex
def resident():
    return int(re.search(r"RssAnon:\\s*(\\d+)", open("/proc/self/status").read())[1]) << 10
rng, index = np.random.default_rng(0), DiskIndex()
before = resident()
while len(index) < 263_000:  # The tables have just doubled, and no parent is present.
    index.add_rows(np.frombuffer(bytearray(rng.bytes(1000 * ROW.itemsize)), ROW))
print((resident() - before) // len(index))
"""


def test_index_takes_no_more_memory_than_the_start_up_check_counts():
    per_record = int(subprocess.check_output([sys.executable, "-c", MEASURE]))
    assert 100 < per_record <= config.INDEX_BYTES_PER_RECORD


@pytest.fixture
def node(boot, tmp_path):
    """A node that is off, with four prompts on its disk and in its index file."""
    node = boot(disk=tmp_path)
    for seed in range(4):
        node.store(*prefix(seed, 30, KIB))
    node.power_off()
    return node


@pytest.fixture
def no_listing(failing, monkeypatch):
    monkeypatch.setattr(service, "_LIST_SECONDS", 0)
    monkeypatch.setattr(service, "_LOAD_SECONDS", 0.5)
    return lambda: failing(os, "scandir", errno.EMFILE)


def found(node, seeds):
    return [node.fetch(*prefix(seed, 30, KIB)) for seed in seeds]


def assert_size_is_right(node, folder):
    size = sum(path.stat().st_size for path in records(folder))
    eventually(lambda: node.tier("disk")["stored_bytes"] == size)


def test_reads_and_writes_work_before_the_directory_is_listed(node, tmp_path, no_listing):
    with no_listing():
        assert found(node.boot(), range(4)) == [30] * 4
        node.store(*prefix(4, 30, KIB))
        assert found(node.reboot(), [4]) == [30]
    assert_size_is_right(node, tmp_path)


def test_index_file_that_a_kill_left_behind_is_corrected(node, tmp_path):
    (path,) = tmp_path.glob("index-*")
    stale = path.read_bytes()
    node.boot().store(*prefix(4, 30, KIB))
    for key in prefix(0, 30, KIB)[0]:
        node.cache.delete(key)
    node.power_off()
    path.write_bytes(stale)
    assert found(node.boot(), range(5)) == [0, 30, 30, 30, 30]
    assert_size_is_right(node, tmp_path)
    assert node.tier("disk")["errors"] == 0


def test_writes_wait_for_the_listing_if_the_index_file_is_far_behind(node, tmp_path, no_listing):
    """The release leaves the file as it is, however much it writes, so the size is not known."""
    (path,) = tmp_path.glob("index-*")
    an_hour_ago = path.stat().st_mtime - 3600
    os.utime(path, (an_hour_ago, an_hour_ago))
    with no_listing():
        assert found(node.boot(), range(4)) == [30] * 4
        node.cache.put_prefix(*prefix(4, 30, KIB))
        assert not node._running._disk.writable
    node.drain()
    assert found(node.reboot(), [4]) == [30]


def swap_pages(path):
    raw = path.read_bytes()
    path.write_bytes(raw[:4096] + raw[8192:12288] + raw[4096:8192] + raw[12288:])


DAMAGE = {
    "missing, as in a released folder": lambda path: path.unlink(),
    "empty": lambda path: os.truncate(path, 0),
    "cut": lambda path: os.truncate(path, 9000),
    "unfinished": lambda path: path.write_bytes(bytes(4096) + path.read_bytes()[4096:]),
    "noise": lambda path: path.write_bytes(path.read_bytes()[:8300] + b"\xff" * 9000),
    "pages swapped": swap_pages,
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_damaged_index_file_loses_nothing_and_is_written_again(node, tmp_path, no_listing, damage):
    DAMAGE[damage](*tmp_path.glob("index-*"))
    assert found(node.boot(), range(4)) == [30] * 4
    assert_size_is_right(node, tmp_path)
    node.power_off()
    with no_listing():
        assert found(node.boot(), range(4)) == [30] * 4


def test_index_is_saved_while_the_daemon_runs(node, tmp_path, monkeypatch):
    monkeypatch.setattr("shmcache._tiers.disk.store._SAVE_SECONDS", 0)
    node.boot().store(*prefix(4, 30, KIB))
    (path,) = tmp_path.glob("index-*")

    def saved():
        copy = shutil.copy(path, tmp_path / "copy")
        try:
            return {r.file_name for rows in index_file.read_rows(copy) for r in records_in(rows)}
        except index_file.BadRecord:
            return None

    eventually(lambda: saved() == {record.name for record in records(tmp_path)})


def test_chunk_that_is_deleted_before_its_file_is_found_stays_deleted(node, tmp_path, no_listing):
    next(tmp_path.glob("index-*")).unlink()
    keys, _ = prefix(0, 30, KIB)
    with no_listing():
        node.boot().cache.delete(keys[10])
    eventually(lambda: len(records(tmp_path)) == 119)
    assert found(node.reboot(), range(2)) == [10, 30]


def test_writes_go_on_while_cleared_files_are_removed(node, tmp_path, monkeypatch, cleanup):
    go, unlink = threading.Event(), DiskStore.unlink
    node.boot()
    cleanup.callback(go.set)
    monkeypatch.setattr(DiskStore, "unlink", lambda *arguments: go.wait() and unlink(*arguments))
    node.cache.clear()
    node.store(*prefix(4, 30, KIB))
    assert len(records(tmp_path)) == 150
    go.set()
    eventually(lambda: len(records(tmp_path)) == 30)
    assert found(node.reboot(), range(5)) == [0, 0, 0, 0, 30]


def test_stop_removes_the_files_of_a_clear_that_came_just_before(node, tmp_path, monkeypatch):
    monkeypatch.setattr(service, "_KEEPER_SECONDS", 60)
    (drive,) = node.boot()._running._disk.drives
    assert drive.store.listed.wait(60)
    # As on a busy machine, the thread that removes files gets to run only once the stop has begun.
    stopping, is_waiting = node._running._stopping, threading.Event()
    monkeypatch.setattr(drive.store.has_work, "wait", lambda _: is_waiting.set() or stopping.wait())
    eventually(lambda: drive.store.has_work.set() or is_waiting.is_set())
    node.cache.clear()
    node.stop()
    assert not records(tmp_path)


def test_index_shrinks_with_a_size_that_allows_far_fewer_records(node, boot, tmp_path):
    (folder,), rng = tmp_path.glob("records-*"), random.Random(0)
    for _ in range(9000):
        path = folder / Stored(rng.randbytes(16), ROOT, 2, 0, 0, 0).file_name
        os.mknod(path)
        os.utime(path, (0, 0))
    node = boot(disk=tmp_path, disk_size=2 * MIB)
    (drive,) = node._running._reader._tiers[0].drives
    assert drive.store.listed.wait(60)
    assert drive.store._index.row_count < 600
    assert found(node, range(4)) == [30] * 4
