"""The disk tier keeps to its size, spares heads, and turns every fault into a miss."""

import errno
import fcntl
import os
import shutil
import struct
import subprocess
from pathlib import Path

import numpy as np
import pytest
from tier_nodes import KIB, MIB, floats, noise, prefix, records
from tier_servers import eventually

import shmcache
from shmcache._tiers.disk import store as disk
from shmcache._tiers.disk.record_file import RecordFile
from shmcache._tiers.record import checksum


def used_bytes(folder):
    return sum(path.stat().st_blocks * 512 for path in [folder, *folder.rglob("*")])


def test_disk_stays_within_its_size_and_wears_prefixes_down_from_the_tail(boot, tmp_path):
    node = boot(disk=tmp_path, disk_size=4 * MIB)
    prompts = [prefix(seed, 10, 128 * KIB) for seed in range(6)]
    for keys, values in prompts:
        node.store(keys, values)
        assert used_bytes(tmp_path) <= 4 * MIB
    assert used_bytes(tmp_path) > 3 * MIB
    found = [node.reboot().fetch(*prompt) for prompt in prompts]
    assert found[0] == 0
    assert found[-1] == 10
    assert any(0 < count < 10 for count in found)
    assert sum(found) == len(records(tmp_path)), "no record is stranded without its head"


@pytest.mark.parametrize("kind", [noise, floats])
@pytest.mark.parametrize("nbytes", [100 * KIB + 2, 3 * MIB + 2])
def test_file_that_is_reused_keeps_nothing_of_the_evicted_chunk(boot, tmp_path, kind, nbytes):
    node, old = boot(disk=tmp_path, disk_size=8 * MIB), noise(0, 7 * MIB + 420 * KIB)
    node.store(["old"], [old])
    (inode,) = (path.stat().st_ino for path in records(tmp_path))
    node.store(["new"], [kind(1, nbytes)])
    (path,) = records(tmp_path)
    raw = path.read_bytes()
    assert path.stat().st_ino == inode
    assert len(raw) == node.tier("disk")["stored_bytes"] < nbytes + 8 * KIB
    assert not any(
        old[at - 16 : at] == raw[at + 4080 : at + 4096] for at in range(16, len(old), 512)
    )
    assert node.reboot().fetch(["new"], [kind(1, nbytes)]) == 1


def test_evicted_file_that_cannot_be_reused_is_removed(boot, tmp_path, failing):
    node = boot(disk=tmp_path, disk_size=8 * MIB)
    node.store(["old"], [noise(0, 7 * MIB)])
    with failing(os, "rename", errno.ENOSPC, lambda old, new: new.endswith(".new")):
        node.store(["new"], [noise(1, MIB)])
        assert [path.stat().st_size for path in records(tmp_path)] == [MIB + 4 * KIB]


def test_prefix_larger_than_the_disk_keeps_its_head(boot, tmp_path):
    node = boot(disk=tmp_path, disk_size=2 * MIB)
    keys, values = prefix(1, 100)
    node.store(keys, values)
    skipped = node.tier("disk")["skipped"]
    assert 20 < node.reboot().fetch(keys, values) == len(records(tmp_path)) >= 100 - skipped


def test_chunk_larger_than_the_disk_is_skipped_and_evicts_nothing(boot, tmp_path):
    node = boot(disk=tmp_path, disk_size=2 * MIB)
    node.store(*prefix(1))
    node.store(["huge"], [noise(0, 3 * MIB)])
    assert node.tier("disk")["skipped"] == 1
    assert len(records(tmp_path)) == 4


def test_smaller_size_after_a_restart_keeps_what_was_read_last(boot, tmp_path):
    node = boot(disk=tmp_path)
    prompts = [prefix(seed, 8, 128 * KIB) for seed in range(4)]
    for prompt in prompts:
        node.store(*prompt)
    node.reboot().fetch(*prompts[0])
    node.power_off()
    node = boot(disk=tmp_path, disk_size=2 * MIB)
    assert used_bytes(tmp_path) <= 2 * MIB
    assert node.fetch(*prompts[0]) == 8


def test_many_small_chunks_do_not_outgrow_the_index(boot, tmp_path):
    node = boot(disk=tmp_path, disk_size=2 * MIB, size=64 * MIB)
    for i in range(400):
        node.cache.put(str(i), b"x")
    node.drain()
    assert 100 < len(records(tmp_path)) <= disk.max_records(2 * MIB)
    assert used_bytes(tmp_path) <= 2 * MIB


@pytest.mark.parametrize("direct", ["works", "is refused", "needs larger blocks"])
def test_records_stay_out_of_the_page_cache(boot, tmp_path, monkeypatch, direct):
    kind = subprocess.check_output(["stat", "-f", "-c", "%T", tmp_path], text=True)
    if kind.strip() == "tmpfs" or not shutil.which("fincore"):
        pytest.skip("needs fincore, and a temporary directory on a disk")

    def refuse(module, name, is_direct):
        real = getattr(module, name)

        def call(fd, *rest):
            if is_direct(fd, *rest):
                raise OSError(errno.EINVAL, "not on this file system")
            return real(fd, *rest)

        monkeypatch.setattr(module, name, call)

    if direct == "is refused":
        refuse(fcntl, "fcntl", lambda _, *rest: rest == (fcntl.F_SETFL, os.O_DIRECT))
    if direct == "needs larger blocks":
        for name in ("preadv", "pwritev"):
            refuse(os, name, lambda fd, *_: fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_DIRECT)
    node = boot(disk=tmp_path)
    keys, values = prefix(1, 4, MIB + 2)
    node.store(keys, values)
    assert node.reboot().fetch(keys, values) == 4
    cached = subprocess.check_output(["fincore", "-nb", "-o", "RES", *records(tmp_path)])
    assert cached.split() == [b"0"] * 4


def flip(path, offset):
    raw = bytearray(path.read_bytes())
    raw[offset] ^= 0x10
    path.write_bytes(raw)


DAMAGE = {
    "empty": lambda path: os.truncate(path, 0),
    "cut-in-header": lambda path: os.truncate(path, 100),
    "cut-in-body": lambda path: os.truncate(path, path.stat().st_size // 2),
    "bit-in-size": lambda path: flip(path, 11),
    "bit-in-frame-length": lambda path: flip(path, 4098),
    "bit-in-body": lambda path: flip(path, 20_000),
    "bit-near-end": lambda path: flip(path, -4100),
    "removed": Path.unlink,
    "a-pipe-instead": lambda path: (path.unlink(), os.mkfifo(path)),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_damaged_file_is_a_counted_miss_and_is_written_again(boot, tmp_path, damage):
    node = boot(disk=tmp_path)
    keys, values = prefix(1, 2)
    for key, value in zip(keys, values, strict=True):
        node.store([key], [value])
    node.reboot()
    for path in records(tmp_path):
        DAMAGE[damage](path)
    assert [node.fetch([key], [None]) for key in keys] == [0, 0]
    figures = node.tier("disk")
    assert (figures["hits"], figures["misses"], figures["errors"]) == (0, 2, 2)
    assert not records(tmp_path)
    assert node.cache.stats().as_dict()["bytes"]["writing"] == 0
    node.store(keys, values)
    assert node.reboot().fetch(keys, values) == 2


def test_files_of_one_size_keep_their_own_lengths_and_dtypes(boot, tmp_path):
    node, keys = boot(disk=tmp_path), [str(i) for i in range(30)]
    values = [np.frombuffer(noise(i, 128 * KIB), np.uint8) for i in range(30)]
    values[5], values[6], values[20] = values[5][:-1], values[6].view(np.int32), values[20][:-9]
    node.store(keys, values)
    assert len({path.stat().st_size for path in records(tmp_path)}) == 1
    assert node.reboot().cache.prefetch(keys, timeout=30).result() == 30
    for key, value in zip(keys, values, strict=True):
        with node.cache.pin(key) as pin:
            assert (pin.numpy().dtype, pin.data.tobytes()) == (value.dtype, value.tobytes())
    eventually(lambda: node.tier("disk")["hits"] == 30)
    assert node.tier("disk")["errors"] == 0


@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_is_found_in_a_file_whose_header_was_guessed(boot, tmp_path, damage):
    node, keys, values = boot(disk=tmp_path), ["a", "b"], [noise(0), noise(1)]
    node.store(keys, values)
    node.reboot()
    (second,) = (path for path in records(tmp_path) if not path.name.endswith("0" * 32))
    DAMAGE[damage](second)
    assert node.fetch(keys, [values[0], None]) == 1
    assert (node.tier("disk")["errors"], len(records(tmp_path))) == (1, 1)


def test_files_that_swapped_names_are_misses(boot, tmp_path):
    node = boot(disk=tmp_path)
    node.store(["a"], [b"first"])
    node.store(["b"], [b"other"])
    one, two = records(tmp_path)
    raw = one.read_bytes()
    one.write_bytes(two.read_bytes())
    two.write_bytes(raw)
    node.reboot()
    assert [node.fetch([key], [None]) for key in "ab"] == [0, 0]


def test_directory_removed_under_the_daemon_comes_back_with_the_heads(boot, tmp_path):
    node = boot(disk=tmp_path / "disk")
    keys, values = prefix(1)
    node.store(keys[:3], values[:3])
    shutil.rmtree(tmp_path / "disk")
    eventually((tmp_path / "disk/marks").exists)
    node.store(keys, values)
    assert node.reboot().fetch(keys, values) == 4


def test_other_files_in_the_directory_are_left_alone(boot, tmp_path):
    (tmp_path / "records-2024").mkdir()
    (tmp_path / "records-2024/thesis.tex").write_text("mine")
    node = boot(disk=tmp_path)
    node.store(*prefix(1))
    node.cache.clear()
    node.reboot()
    assert (tmp_path / "records-2024/thesis.tex").read_text() == "mine"


@pytest.mark.parametrize("whose", ["is not the disk tier's", "has format version 2"])
def test_marks_of_another_program_or_a_later_version_are_refused_and_kept(boot, tmp_path, whose):
    later = struct.pack("<6sHQ", b"shmkvm", 2, 7)
    raw = later + struct.pack("<Q", checksum(later)) if "version" in whose else b"Ann: 9/10\n"
    (tmp_path / "marks").write_bytes(raw)
    with pytest.raises(shmcache.ShmCacheError, match=whose):
        boot(disk=tmp_path)
    assert (tmp_path / "marks").read_bytes() == raw


def test_size_beyond_the_free_space_is_warned_of(boot, tmp_path, caplog):
    boot(disk=tmp_path / "fits", disk_size=2 * MIB)
    assert not caplog.records
    boot(disk=tmp_path / "does-not", disk_size=1 << 60)
    eventually(lambda: "may fill that file system" in caplog.text)


def test_directory_in_use_or_unusable_is_refused_by_name(boot, tmp_path):
    boot(disk=tmp_path)
    with pytest.raises(shmcache.ShmCacheError, match="another daemon is using"):
        boot(disk=tmp_path)
    with pytest.raises(
        shmcache.ShmCacheError, match=r"cannot use .*marks/sub .*/marks is not a directory"
    ):
        boot(disk=tmp_path / "marks/sub")


def test_chunk_recycled_while_it_is_written_never_reaches_the_disk(boot, tmp_path, monkeypatch):
    node = boot(disk=tmp_path, size=16 * MIB, pin_timeout=0.1)
    write = RecordFile.write

    def write_after_the_pin_has_run_out(file, header, value):
        monkeypatch.undo()
        eventually(lambda: node.cache.put("usurper", noise(2, 10 * MIB)))
        write(file, header, value)

    monkeypatch.setattr(RecordFile, "write", write_after_the_pin_has_run_out)
    node.store(["victim"], [noise(1, 10 * MIB)])
    assert node.tier("disk")["skipped"] >= 1
    assert node.reboot().fetch(["victim"], [None]) == 0
    assert node.tier("disk")["errors"] == 0
