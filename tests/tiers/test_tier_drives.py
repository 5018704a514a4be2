"""Several drives share the prompts, and one that fails costs only its own chunks."""

import errno
import functools
import os
import shutil
import signal
import threading

import pytest
from tier_nodes import KIB, MIB, DaemonNode, prefix, records
from tier_servers import eventually

import shmcache
from shmcache._tiers.disk import drive, first_calls

PROMPTS = [prefix(seed, 5, 8 * KIB) for seed in range(12)]
LATER = [prefix(seed, 5, 8 * KIB) for seed in range(12, 18)]


@pytest.fixture
def drives(tmp_path):
    return [tmp_path / name for name in ("first", "second", "third")]


@pytest.fixture
def node(boot, drives):
    node = boot(disk=drives)
    for prompt in PROMPTS:
        node.store(*prompt)
    return node


def found(node, prompts=PROMPTS):
    return sorted(node.fetch(*prompt) for prompt in prompts)


def on(folder):
    """Picks the calls whose first argument is a path or a file in `folder`."""

    def matches(file, *_):
        path = os.readlink(f"/proc/self/fd/{file}") if isinstance(file, int) else os.fsdecode(file)
        return path.startswith(str(folder))

    return matches


def test_daemon_takes_a_flag_for_each_drive_and_fills_them_by_their_sizes(boot, drives):
    node = boot(DaemonNode, disk=drives, disk_size=[8 * MIB, 8 * MIB, 16 * MIB])
    for prompt in PROMPTS[:2]:
        node.store(*prompt)
    node.process.send_signal(signal.SIGSTOP)  # So that the others are written in one batch.
    for prompt in PROMPTS[2:]:
        node.cache.put_prefix(*prompt)
    node.process.send_signal(signal.SIGCONT)
    node.drain()
    assert [len(records(folder)) for folder in drives] == [15, 15, 30]
    assert found(node.reboot()) == [5] * 12
    size = sum(path.stat().st_size for folder in drives for path in records(folder))
    assert node.tier("disk")["stored_bytes"] == size


def test_prompts_with_one_head_are_spread_and_each_grows_where_it_is(boot, drives):
    node, value = boot(disk=drives), bytes(KIB)
    prompts = [["system", *(f"{user}/{turn}" for turn in range(10))] for user in range(6)]
    for keys in prompts:
        node.store(keys[:4], [value] * 4)
    for keys in prompts:
        node.store(keys, [value] * 11)
    assert sorted(len(records(folder)) for folder in drives) == [20, 20, 21]
    node.reboot()
    assert [node.fetch(keys, [value] * 11) for keys in prompts] == [11] * 6


def test_prompt_larger_than_one_drive_goes_on_to_the_next(boot, drives):
    node, prompt = boot(disk=drives, disk_size=2 * MIB), prefix(0, 60)
    node.store(*prompt)
    assert node.reboot().fetch(*prompt) == 60


def test_order_of_the_drives_does_not_matter(node, boot, drives):
    node.power_off()
    assert found(boot(disk=drives[::-1])) == [5] * 12


@pytest.mark.parametrize("failed", [0, 2])
@pytest.mark.parametrize("fault", ["is empty", "is no directory", "has an unreadable table"])
def test_drive_that_has_failed_at_the_start_costs_only_its_prompts(
    node, drives, caplog, fault, failed
):
    node.power_off()
    shutil.rmtree(drives[failed])
    if fault == "is no directory":
        drives[failed].touch()
    if fault == "has an unreadable table":
        (drives[failed] / "marks").mkdir(parents=True)
    assert found(node.boot()) == [0] * 4 + [5] * 8
    assert (str(drives[failed]) in caplog.text) == (fault != "is empty")
    for prompt in LATER:
        node.store(*prompt)
    assert found(node.reboot(), LATER) == [5] * 6


@pytest.fixture
def hang(monkeypatch, cleanup):
    """Makes some functions of `os` wait for a folder, until the event that it returns is set."""
    monkeypatch.setattr(first_calls, "_STALL_SECONDS", 1.0)
    go = threading.Event()
    cleanup.callback(go.set)

    def hang(folder, *calls):
        def call(real, path, *rest, **options):
            if str(path).startswith(str(folder)):
                go.wait(60)
            return real(path, *rest, **options)

        for name in calls:
            monkeypatch.setattr(os, name, functools.partial(call, getattr(os, name)))
        return go

    return hang


@pytest.mark.parametrize("calls", [["stat", "lstat", "open"], ["listdir"]])
def test_drive_that_hangs_at_the_start_costs_only_its_prompts(
    node, boot, drives, hang, caplog, calls
):
    node.power_off()
    go = hang(drives[0], *calls)
    without = boot(disk=drives)
    assert without.config.memory_bytes
    assert found(without) == [0] * 4 + [5] * 8
    assert f"{drives[0]} as the disk tier: the drive does not answer" in caplog.text
    go.set()
    eventually(lambda: all(t.name != "shmcache-disk-open" for t in threading.enumerate()))
    assert found(boot(disk=drives[0])) == [0] * 8 + [5] * 4


def test_only_drive_is_given_longer_to_open(boot, drives, hang):
    threading.Timer(1.5, hang(drives[0], "listdir").set).start()
    node = boot(disk=drives[0])
    node.store(*PROMPTS[0])
    assert len(records(drives[0])) == 5


@pytest.mark.parametrize("call", ["stat", "listdir"])
def test_start_is_refused_if_the_only_drive_hangs(boot, drives, hang, monkeypatch, call):
    monkeypatch.setattr(first_calls, "_LONGEST_SECONDS", 0.5)
    hang(drives[0], call)
    with pytest.raises(shmcache.ShmCacheError, match="the drive does not answer"):
        boot(disk=drives[0])


def test_start_is_refused_if_no_drive_works_or_another_daemon_has_one(node, boot, drives, tmp_path):
    with pytest.raises(shmcache.ShmCacheError, match="another daemon is using"):
        boot(disk=[tmp_path / "free", drives[1]])
    with pytest.raises(shmcache.ShmCacheError, match="is not a directory"):
        boot(disk=[folder / "marks" for folder in drives])


def test_drive_that_gives_errors_costs_only_its_prompts(node, drives, failing):
    node.reboot()
    broken = errno.EIO, on(drives[0])
    with failing(os, "preadv", *broken), failing(os, "pwritev", *broken):
        for prompt in LATER:
            node.store(*prompt)
        eventually(lambda: sum(len(records(folder)) for folder in drives[1:]) == 40 + 30)
        assert found(node.reboot()) == [0] * 4 + [5] * 8
        assert found(node, LATER) == [5] * 6
    assert found(node) == [5] * 12


@pytest.mark.parametrize("call", ["preadv", "pwritev"])
def test_drive_that_hangs_holds_up_no_other(node, drives, monkeypatch, cleanup, call):
    go, real, hangs = threading.Event(), getattr(os, call), on(drives[0])
    node.reboot()
    cleanup.callback(go.set)
    monkeypatch.setattr(drive, "_STALL_SECONDS", 1.0)
    monkeypatch.setattr(os, call, lambda *rest: (not hangs(*rest) or go.wait()) and real(*rest))
    for prompt in LATER:
        node.store(*prompt)
    assert found(node) == [0] * 4 + [5] * 8
    if call == "pwritev":
        eventually(lambda: sum(len(records(folder)) for folder in drives[1:]) == 40 + 30)
    go.set()
    eventually(lambda: found(node) == [5] * 12)
    assert found(node.reboot(), LATER) == [5] * 6


@pytest.mark.parametrize("daemon", ["runs", "is stopped"])
def test_each_drive_knows_of_a_clear_by_itself(node, boot, drives, daemon):
    saved = {path: path.read_bytes() for folder in drives for path in records(folder)}
    if daemon == "is stopped":
        node.stop()
    node.cache.clear()
    node.power_off()
    for path, raw in saved.items():  # As if the power had failed before they were deleted.
        path.write_bytes(raw)
    for folder in drives:
        assert found(boot(disk=folder)) == [0] * 12
        eventually(lambda: not records(folder))  # noqa: B023


def test_drive_that_missed_a_clear_learns_of_it_from_the_others(node, boot, drives):
    node.power_off()
    without = boot(disk=drives[1:])
    without.cache.clear()
    without.power_off()
    assert found(node.boot()) == [0] * 12
    eventually(lambda: not records(drives[0]))


def test_key_that_is_deleted_or_stored_again_has_no_second_copy(node, drives):
    for key in PROMPTS[0][0]:
        node.cache.delete(key)
    node.reboot()
    for prompt in PROMPTS[:0:-1]:
        node.store(*prompt)
    assert sum(len(records(folder)) for folder in drives) == 55
