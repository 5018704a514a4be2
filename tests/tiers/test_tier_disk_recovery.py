"""Neither a restart nor a passing error makes the disk tier remove a good record."""

import errno
import fcntl
import os
import stat
from pathlib import Path

import pytest
from tier_nodes import KIB, MIB, prefix, records
from tier_servers import eventually

import shmcache
from shmcache._tiers.disk.record_file import RecordFile


def named(part):
    return lambda path, *rest: part in str(path)


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EMFILE])
def test_restarts_and_a_clear_lose_nothing_while_the_table_cannot_be_written(
    boot, tmp_path, failing, code
):
    node, kept, cleared = boot(disk=tmp_path), prefix(1), prefix(2)
    node.store(*kept)
    with node.attach("other") as other:
        node.store(*cleared, other)
    saved = {path: path.read_bytes() for path in records(tmp_path)}
    with failing(os, "open", code, named("marks.new")):
        with node.reboot().attach("other") as other:
            other.clear()
        node.power_off()
        for path, raw in saved.items():  # As if the power had failed before they were deleted.
            path.write_bytes(raw)
        node.boot().reboot()
        assert node.fetch(*kept) == 4
        with node.attach("other") as other:
            assert node.fetch(cleared[0], [None] * 4, other) == 0
    eventually(lambda: not list(tmp_path.glob("stamp-*")))
    with node.reboot().attach("other") as other:
        assert (node.fetch(*kept), node.fetch(cleared[0], [None] * 4, other)) == (4, 0)


def test_clear_that_cannot_be_stored_at_all_still_holds(boot, tmp_path, failing, caplog):
    node = boot(disk=tmp_path)
    node.store(*prefix(1))
    saved = {path: path.read_bytes() for path in records(tmp_path)}
    with failing(os, "open", errno.ENOSPC, named("marks.new")), failing(os, "mknod", errno.ENOSPC):
        node.cache.clear()
        node.power_off()
    assert "has not reached every tier" in caplog.text
    for path, raw in saved.items():
        path.write_bytes(raw)
    assert node.boot().fetch(prefix(1)[0], [None] * 4) == 0


@pytest.mark.parametrize("code", [errno.EMFILE, errno.ENOMEM, errno.EIO, errno.EACCES])
@pytest.mark.parametrize("call", ["open", "preadv"])
def test_read_error_is_a_miss_that_keeps_the_record(boot, tmp_path, failing, call, code):
    node, prompt = boot(disk=tmp_path), prefix(1)
    node.store(*prompt)
    node.reboot()
    with failing(os, call, code, lambda first, *_: call != "open" or "records-" in str(first)):
        assert node.fetch(*prompt) == 0
    assert node.tier("disk")["errors"] > 0
    assert node.fetch(*prompt) == 4


def test_write_error_keeps_the_older_record_and_the_chunk_is_written_later(boot, tmp_path, failing):
    node, old, new = boot(disk=tmp_path), prefix(1), prefix(2)
    node.store(*old)
    node.reboot()
    with failing(os, "pwritev", errno.EIO):
        node.store(*old)
        node.store(*new)
        assert len([path for path in records(tmp_path) if not path.suffix]) == 4
    eventually(lambda: len([path for path in records(tmp_path) if not path.suffix]) == 8)
    assert [node.reboot().fetch(*prompt) for prompt in (old, new)] == [4, 4]


@pytest.mark.parametrize("what", ["the table", "the directory"])
def test_start_that_cannot_read_is_refused_and_changes_nothing(boot, tmp_path, failing, what):
    node = boot(disk=tmp_path)
    node.store(*prefix(1))
    node.power_off()
    call = (Path, "open") if what == "the table" else (os, "listdir")
    with (
        failing(*call, errno.EIO, named(str(tmp_path))),
        pytest.raises(shmcache.ShmCacheError, match=r"cannot read .*Input/output error"),
    ):
        boot(disk=tmp_path)
    assert node.boot().fetch(*prefix(1)) == 4


def test_listing_that_fails_at_start_is_tried_again(boot, tmp_path, failing):
    node = boot(disk=tmp_path)
    node.store(*prefix(1))
    failures = iter([True])
    with failing(os, "scandir", errno.EMFILE, lambda *_: next(failures, False)):
        assert node.reboot().fetch(*prefix(1)) == 4


def test_program_that_takes_every_freed_block_does_not_empty_the_tier(boot, tmp_path, failing):
    node = boot(disk=tmp_path)
    for seed in range(10):
        node.store(*prefix(seed, 4, 8 * KIB))
    with failing(RecordFile, "write", errno.ENOSPC):
        for seed in range(10, 30):
            node.store(*prefix(seed, 4, 8 * KIB))
        assert len(records(tmp_path)) >= 30


def test_every_record_that_a_much_smaller_size_keeps_can_be_reached(boot, tmp_path):
    node = boot(disk=tmp_path)
    prompts = [prefix(seed, 40, KIB) for seed in range(8)]
    for prompt in prompts:
        node.store(*prompt)
    node.power_off()
    node = boot(disk=tmp_path, disk_size=MIB)
    found = [node.fetch(*prompt) for prompt in prompts]
    assert sum(found) == len(records(tmp_path)) > 100
    assert (found[0], found[-1]) == (0, 40)


def test_directory_has_one_owner_where_its_own_lock_is_local_as_on_nfs(boot, tmp_path, monkeypatch):
    flock = fcntl.flock
    monkeypatch.setattr(
        fcntl, "flock", lambda fd, how: stat.S_ISDIR(os.fstat(fd).st_mode) or flock(fd, how)
    )
    boot(disk=tmp_path)
    with pytest.raises(shmcache.ShmCacheError, match="another daemon is using"):
        boot(disk=tmp_path)


def test_writes_do_not_use_posix_fallocate_which_glibc_may_emulate(boot, tmp_path, monkeypatch):
    node, calls = boot(disk=tmp_path), []
    monkeypatch.setattr(os, "posix_fallocate", lambda *arguments: calls.append(arguments))
    node.store(*prefix(1))
    assert (len(records(tmp_path)), calls) == (4, [])
