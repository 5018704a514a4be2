"""What is deleted or cleared leaves the disk, whatever a drive is doing at the time."""

import errno
import os
import threading

import pytest
from tier_nodes import KIB, prefix, records
from tier_servers import eventually

from shmcache._pool.tier import requests
from shmcache._tiers import service
from shmcache._tiers.disk import folder, store

KEYS, VALUES = prefix(1, 4, KIB)


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    monkeypatch.setattr(store, "_RELIST_SECONDS", (0.02, 0.1))
    monkeypatch.setattr(service, "_SWEEP_SECONDS", 0.02)


@pytest.mark.parametrize("notes", ["fit", "do not fit"])
def test_delete_reaches_a_drive_that_was_left_out(boot, tmp_path, monkeypatch, notes):
    first, second, away = (tmp_path / name for name in ("first", "second", "away"))
    node = boot(disk=first)
    node.store(KEYS, VALUES)
    node.power_off()
    first.rename(away)
    first.touch()
    node = boot(disk=[first, second])
    if notes == "do not fit":
        monkeypatch.setattr(folder, "MAX_DELETED_BYTES", 0)
    node.cache.delete(KEYS[3])
    node.reboot().power_off()
    first.unlink()
    away.rename(first)
    left = 3 if notes == "fit" else 0
    assert node.boot().fetch(KEYS, VALUES) == left
    eventually(lambda: len(records(first)) == left)
    eventually(lambda: notes != "fit" or not (second / "deleted").exists())


def test_delete_of_a_file_that_is_not_listed_yet_outlasts_the_daemon(
    boot, tmp_path, failing, monkeypatch
):
    node = boot(disk=tmp_path)
    node.store(KEYS, VALUES)
    node.power_off()
    next(tmp_path.glob("index-*")).unlink()
    monkeypatch.setattr(service, "_LIST_SECONDS", 0)
    monkeypatch.setattr(service, "_LOAD_SECONDS", 0)
    with failing(os, "scandir", errno.EMFILE):
        node.boot().cache.delete(KEYS[3])
        node.power_off()
    node.boot()
    eventually(lambda: len(records(tmp_path)) == 3)
    assert node.fetch(KEYS, VALUES) == 3


@pytest.mark.parametrize("removal", [None, "delete", "clear"])
def test_unlisted_drive_has_something_to_erase_only_after_a_removal(
    boot, tmp_path, failing, monkeypatch, removal
):
    monkeypatch.setattr(service, "_LIST_SECONDS", 0)
    monkeypatch.setattr(service, "_LOAD_SECONDS", 0)
    with failing(os, "scandir", errno.EMFILE):
        node = boot(disk=tmp_path)
        if removal == "delete":
            node.cache.delete(KEYS[3])
        elif removal == "clear":
            node.cache.clear()
        node.stop()
        node.start()
        node.stop()  # The figure is now that of a daemon which has only ever been listing.
    assert node.tier("disk")["erase_backlog"] == bool(removal)


@pytest.mark.parametrize("drives", [1, 2])
def test_deletes_take_bounded_memory_while_a_drive_hangs(boot, tmp_path, monkeypatch, drives):
    node = boot(disk=tmp_path / "0")
    node.store(KEYS, VALUES)
    node.power_off()
    node = boot(disk=[tmp_path / str(number) for number in range(drives)])
    hung = node._running._disk.drives[0]
    assert hung.store.listed.wait(60)
    with monkeypatch.context() as patch:
        patch.setattr(folder, "MAX_DELETED_BYTES", 1)  # One note fits.
        patch.setattr(hung, "is_hung", lambda: True)
        patch.setattr(hung.store, "tend", hung.store.has_work.clear)
        for key in (*map(str, range(20)), KEYS[0]):
            node.cache.delete(key)
        eventually(lambda: len(hung.store.deleted) < drives)
    assert node.fetch(KEYS, VALUES) == 0
    assert node.reboot().fetch(KEYS, VALUES) == 0
    eventually(lambda: not records(tmp_path / "0"))


@pytest.mark.parametrize("restart", [False, True])
@pytest.mark.parametrize("removal", ["delete", "clear", "clear_tenant"])
def test_file_that_cannot_be_removed_goes_once_it_can(boot, tmp_path, failing, removal, restart):
    node = boot(disk=tmp_path)
    node.store(KEYS, VALUES, tenant=KEYS[3])
    with failing(os, "unlink", errno.EIO, lambda path: "records-" in str(path)):
        getattr(node.cache, removal)(*[KEYS[3]][: removal != "clear"])
        eventually(lambda: node.tier("disk")["errors"] > 4 and node.tier("disk")["erase_backlog"])
        if restart:
            node.power_off()
    left = 3 if removal == "delete" else 0
    assert (node.boot() if restart else node).fetch(KEYS, VALUES) == left
    eventually(lambda: len(records(tmp_path)) == left and not node.tier("disk")["erase_backlog"])


def test_clear_with_no_daemon_does_not_wait_for_a_hung_drive(boot, tmp_path, monkeypatch, cleanup):
    node = boot(disk=[tmp_path / "hung", tmp_path / "good"])
    node.stop()
    go, mknod = threading.Event(), os.mknod
    cleanup.callback(go.set)

    def hang(*arguments, dir_fd):
        if "hung" in os.readlink(f"/proc/self/fd/{dir_fd}").rpartition("/")[2]:
            go.wait()
        mknod(*arguments, dir_fd=dir_fd)

    monkeypatch.setattr(os, "mknod", hang)
    monkeypatch.setattr(requests, "_DRIVE_SECONDS", 0.5)
    assert "disk" in node.cache._pool.clear("model").missed
    eventually(lambda: [path.parent.name for path in tmp_path.glob("*/cleared-*")] == ["good"])
