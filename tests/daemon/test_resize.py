"""A daemon with other flags moves the pool's contents to a new pool, beside the old or in place."""

import contextlib
import gc
import os
import subprocess
import sys
import threading
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from compatibility import released
from daemons import Daemon, environment, invoke
from mounts import mount_namespace
from support import KIB, MIB, as_engine, chain, eventually

import shmcache
from shmcache._daemon.adoption import take_pool
from shmcache._daemon.progress import AllocationProgress
from shmcache._pool import creation, limits
from shmcache._pool.creation import PoolConfig
from shmcache._pool.location import Location
from shmcache._pool.move import move, plan
from shmcache._pool.native import lib
from shmcache._pool.tenants import Tenancy


def value(key, nbytes=256 * KIB):
    return key.ljust(16) * (nbytes // 16)


def fill(cache, prompts, length=4):
    """Stores prompts of 1 MiB each, and returns their keys."""
    chains = [chain(f"prompt {number}", length) for number in range(prompts)]
    for keys in chains:
        assert cache.put_prefix(keys, map(value, keys)) == length
    return chains


def present(cache, chains):
    """The numbers of the prompts that are whole. Whatever is there is right, and has its head."""
    whole = set()
    for number, keys in enumerate(chains):
        found = [key for key in keys if key in cache]
        assert found == keys[: len(found)]
        assert all(cache.get(key) == value(key) for key in found)
        whole |= {number} if found == keys else set()
    return whole


def resize(pool, size, min_chunk="64KiB", **settings):
    """Does what a daemon does first, in this process. Returns the end of its `ready` line."""
    config = replace(PoolConfig.of(size, 30, min_chunk), **settings)
    taken = take_pool(Location.of(pool), config, AllocationProgress("", None))
    assert taken.pool.check()
    return taken.summary


def wait_for_relay():
    eventually(lambda: all(it.name != "shmcache-relay" for it in threading.enumerate()), 60)


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    for name in ("LEAVE", "OBSTACLE", "STALL", "LATECOMER"):
        monkeypatch.setattr(move, f"_{name}_SECONDS", 0.02)
    monkeypatch.setattr(move, "_SHORTAGE_SECONDS", 1)


@pytest.fixture
def tight(tmp_path):
    """The path of a pool on a tmpfs of 40 MiB."""
    with mount_namespace() as inside:
        inside.mount(tmp_path, "size=40m")
        yield inside.path(tmp_path / "pool")


@pytest.fixture(params=["beside", "in place"])
def pool(request):
    return request.getfixturevalue("pool_name" if request.param == "beside" else "tight")


def test_daemon_with_a_new_size_keeps_the_chunks_and_all_that_is_known_of_them(pool_name, tmp_path):
    disk = ("--disk", tmp_path, "--disk-size", "64MiB", "--quota", "a*=8MiB", "--warm", "off")
    array = np.arange(24, dtype=np.float16).reshape(2, 3, 4)
    with Daemon(pool_name, *disk, size="32MiB"):
        old = shmcache.attach(pool_name, namespace="a")
        old.describe({"model": "tiny"})
        old.clear()
        assert old.put("a long key " * 9, array) and old.put("cleared", b"x")
    chains = fill(old, 4)  # The disk has yet to get these.
    old.lookup(chains[0]), old.get("absent")
    as_engine(old).report_speed(0.5)
    as_engine(old).report_request(missed=9, served=4, not_kept=2)
    pin, before, epoch = old.pin(chains[1][0]), old.stats(), old.epoch

    with Daemon(pool_name, *disk, size="48MiB") as daemon:
        assert "resized from 32 MiB, kept 18 of 18 chunks (4.0" in daemon.stdout
        new = shmcache.attach(pool_name, namespace="a")
        after = new.stats()
        for name in ("hits", "misses", "stores", "recent_clears", "quotas"):
            assert getattr(after, name) == getattr(before, name)
        assert replace(after.namespaces[0], disk_chunks=0, disk_bytes=0) == replace(
            before.namespaces[0], disk_chunks=0, disk_bytes=0
        )
        as_engine(new).report_request(missed=2, served=2)
        assert (after.tokens, new.stats().estimated_seconds_saved) == (before.tokens, 3)
        assert (after.size_bytes, new.epoch, old.replaced()) == (48 * MIB, epoch, True)
        assert present(new, chains) == {0, 1, 2, 3}
        with new.pin("a long key " * 9) as moved:
            np.testing.assert_array_equal(moved.numpy(), array, strict=True)
        eventually(lambda: len(list(tmp_path.glob("records-*/*"))) == 18, 60)

        new.clear()
        eventually(lambda: chains[0][0] not in old, 60)
        assert pin.data == value(chains[1][0])
        pin.release(), old.close()
        del pin
        maps = Path(f"/proc/{daemon.pid}/maps")
        eventually(lambda: f"{pool_name} (deleted)" not in maps.read_text(), 60)


def test_smaller_pool_gets_the_hottest_prompts_and_evicts_them_from_their_ends(pool):
    with shmcache.create(pool, size="36MiB") as cache:
        chains = fill(cache, 32)
        for keys in chains[:3]:
            cache.lookup(keys)
    del cache
    assert "resized from 36 MiB, kept 59 of 128 chunks" in resize(pool, "16MiB")
    with shmcache.attach(pool) as cache:
        assert cache.stats().evictions == 0
        assert all(cache.put(f"new {number}", bytes(256 * KIB)) for number in range(6))
        kept = present(cache, chains)
    assert kept >= {0, 1, 2, *range(24, 32)} and not kept & set(range(3, 20))


def test_chunks_keep_their_age(pool_name):
    with shmcache.create(pool_name, size="16MiB") as cache:
        cache.put("old", bytes(12 * MIB))
    time.sleep(2)
    resize(pool_name, "18MiB")
    with shmcache.attach(pool_name) as cache:
        assert cache.put("new", bytes(12 * MIB))
        assert cache.stats().eviction_ages[0].under_seconds > 2


@pytest.mark.parametrize("moment", ["copy", "hand_over", "give_back", "publish"])
def test_what_is_removed_during_the_move_stays_removed(pool, monkeypatch, moment):
    cache = shmcache.create(pool, size="24MiB")
    other = shmcache.attach(pool, namespace="other")
    chains, cleared = fill(cache, 4), fill(other, 2)
    assert cache.put("changed", b"first")
    removals = [
        threading.Thread(target=work)
        for work in (
            other.clear,
            lambda: cache.delete(chains[0][3]),
            lambda: cache.delete("changed") and cache.put("changed", b"second"),
        )
    ]
    owner = move.Successor if moment == "publish" else plan.Plan
    step = getattr(owner, moment)

    def step_and_remove(*arguments):
        result = step(*arguments)
        for removal in removals:
            if removal.ident is None:
                removal.start()
                removal.join(0.05)
        return result

    monkeypatch.setattr(owner, moment, step_and_remove)
    resize(pool, "32MiB")
    for removal in removals:  # A move beside the old pool gives nothing back.
        removal.join() if removal.ident else removal.run()
    with shmcache.attach(pool) as new, shmcache.attach(pool, namespace="other") as new_other:
        eventually(lambda: present(new, chains) == {1, 2, 3} and not present(new_other, cleared))
        eventually(lambda: new.get("changed") in (None, b"second"))
        assert new.stats().tiers == ()
    cache.close(), other.close()
    wait_for_relay()


def test_client_of_the_last_release_clears_and_deletes_in_the_new_pool(pool):
    code = """
        import sys, shmcache
        cache, other = (shmcache.attach(sys.argv[1], namespace=name) for name in "ab")
        print(cache.put("kept", b"1") and cache.put("deleted", b"2") and other.put("key", b"3"))
        input()
        cache.delete("deleted"), other.clear(), cache.put("late", b"4")
        print(cache.replaced(), cache.get("kept") in (None, b"1"))
    """
    shmcache.create(pool, size="24MiB").close()
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with released.start(code, pool, env={"PYTHONUNBUFFERED": "1"}, **pipes) as client:
        assert "STORED" in client.stdout.readline().upper()
        assert "kept 3 of 3" in resize(pool, "32MiB")
        assert client.communicate("\n", timeout=60)[0] == "True True\n"
    wait_for_relay()
    with shmcache.attach(pool, namespace="a") as cache:
        assert (cache.get("kept"), cache.stats().chunks) == (b"1", 1)


def test_tenants_keep_their_chunks_their_retention_and_their_purges(pool):
    with shmcache.create(pool, size="36MiB") as cache:
        cache._pool.set_tenancy(Tenancy(4 * MIB, 3600))
        kept, epoch = chain("kept", 4), cache.epoch
        cache.put_prefix(kept, map(value, kept), tenant="a")
        assert cache.lookup(kept, tenant="a") == cache.retain(kept, 600) == 4
        cache.clear_tenant("b")
        fill(cache, 30)
        before = cache.stats()
    del cache
    resize(pool, "16MiB")
    with shmcache.attach(pool) as cache:
        for name in ("tenants", "retained_bytes", "tenant_quota_bytes", "max_age_seconds"):
            assert getattr(cache.stats(), name) == getattr(before, name)
        assert [cache.put_prefix([it], [b"x"], epoch=epoch, tenant=it) for it in "bc"] == [0, 1]
        cache.clear_tenant("a")
        assert cache.lookup(kept) == 0


def test_client_of_the_old_pool_purges_a_tenant_in_the_new_one(pool_name):
    with shmcache.create(pool_name, size="16MiB") as old:
        assert old.put("gone", b"x", tenant="a") and old.put("kept", b"x", tenant="b")
        resize(pool_name, "18MiB")
        old.clear_tenant("a")
        with shmcache.attach(pool_name) as new:
            assert ("gone" in new, "kept" in new) == (False, True)
    wait_for_relay()


def test_retained_chunks_take_at_most_half_of_a_smaller_pool(pool_name):
    with shmcache.create(pool_name, size="36MiB") as cache:
        chains = fill(cache, 16)
        assert [cache.retain(keys, 600) for keys in chains] == [4] * 16
    resize(pool_name, "16MiB")
    with shmcache.attach(pool_name) as cache:
        stats = cache.stats()
        assert 0 <= stats.capacity_bytes // 2 - stats.retained_bytes < 256 * KIB
        heads = [keys[0] for keys in chains if keys[0] in cache]
        assert all(cache.put(f"new {number}", bytes(256 * KIB)) for number in range(64))
        assert len(heads) >= 14 and all(key in cache for key in heads)


def test_each_clear_of_the_new_pool_empties_the_old_one(pool_name):
    with shmcache.create(pool_name, size="16MiB") as old:
        resize(pool_name, "18MiB")
        with shmcache.attach(pool_name) as new:
            for key in ("first", "second"):
                assert old.put(key, b"value")
                new.clear()
                eventually(lambda key=key: key not in old)
    wait_for_relay()


def fill_for_removals(pool):
    cache, other = shmcache.create(pool, size="24MiB"), shmcache.attach(pool, namespace="other")
    assert cache.put("kept", b"1") and cache.put("deleted", b"2") and other.put("cleared", b"3")
    assert cache.put("purged", b"4", tenant="a")
    return cache, other


def remove_and_close(cache, other):
    with cache, other:
        assert cache.delete("deleted")
        cache.clear_tenant("a")
        other.clear()


def test_client_of_the_old_pool_removes_from_the_new_one_after_a_restart(pool_name, caplog):
    clients = fill_for_removals(pool_name)
    Daemon(pool_name, size="32MiB").stop()
    remove_and_close(*clients)
    with shmcache.attach(pool_name) as new:
        assert (new.get("kept"), new.stats().chunks, caplog.text) == (b"1", 1, "")


def test_client_of_the_old_pool_removes_from_a_new_one_that_has_no_name_yet(tight):
    clients = fill_for_removals(tight)
    code = """if True:
        import os, sys
        from shmcache._pool.move import move
        from shmcache.cli.daemon import daemon
        move._LEAVE_SECONDS, move.Successor.complete = 0, lambda *_: os._exit(7)
        daemon(["--pool", sys.argv[1], "--size", "32MiB"])
    """
    assert subprocess.run([sys.executable, "-c", code, tight], env=environment()).returncode == 7
    free = os.statvfs(tight).f_bfree
    remove_and_close(*clients)
    assert os.statvfs(tight).f_bfree >= free  # It has touched no page that the new pool lacks.
    assert resize(tight, "32MiB").startswith("resized, kept 1 chunk")


def test_clear_that_no_tier_has_heard_of_reaches_the_disk_after_a_resize(pool_name, tmp_path):
    disk = ("--disk", tmp_path / "disk", "--disk-size", "8MiB")
    with Daemon(pool_name, *disk, size="16MiB"), shmcache.attach(pool_name) as cache:
        assert cache.put("key", b"value")
    (tmp_path / "disk").rename(tmp_path / "away")  # Only the pool hears of the clear.
    assert invoke("clear", "--pool", pool_name).exit_code == 1
    (tmp_path / "away").rename(tmp_path / "disk")
    with Daemon(pool_name, *disk, size="18MiB"), shmcache.attach(pool_name) as cache:
        assert cache.prefetch(["key"], timeout=60).result() == 0


def test_full_pool_moves_on_a_full_file_system_and_loses_only_its_coldest(tight):
    with shmcache.create(tight, size="40MiB") as cache:
        chains = fill(cache, 38)
    del cache
    assert resize(tight, "40MiB", min_chunk="32KiB").startswith("rebuilt, kept")
    assert [file.name for file in tight.parent.iterdir()] == ["pool"]
    assert tight.stat().st_blocks * 512 == 40 * MIB
    with shmcache.attach(tight) as cache:
        assert present(cache, chains) >= set(range(12, 38))
        assert cache.stats().min_chunk_bytes == 32 * KIB


def test_client_that_stays_through_a_move_in_place_keeps_what_it_holds(tight):
    old = shmcache.create(tight, size="24MiB")
    chains = fill(old, 20)
    pin, reservation = old.pin(chains[7][1]), old.reserve("late", MIB)
    assert "kept 80 of 80" in resize(tight, "34MiB")
    used = os.statvfs(tight).f_bfree
    assert pin.data == value(chains[7][1])
    pin.release()
    reservation.data[:] = bytes(MIB)
    reservation.abort()
    assert not present(old, chains) and not old.put("new", b"value")
    old.clear()
    assert os.statvfs(tight).f_bfree == used  # It has touched no page that was given back.
    old.close()
    del pin, reservation
    wait_for_relay()


@pytest.mark.parametrize("cause", ["but the pool needs", "timed out", "with a GPU", "they keep"])
def test_move_that_cannot_be_made_leaves_the_old_pool_serving(tight, caplog, cause):
    old = shmcache.create(tight, size="24MiB")
    chains = fill(old, 2)
    pin = old.pin(chains[0][0], timeout=0.001 if cause == "timed out" else None)
    time.sleep(0.01)
    old._pool.sweep(60)
    lib.shmc_note_device(old._client, MIB * (cause == "with a GPU"), 0, b"host")
    del old._pool.admin_client
    size = {"but the pool needs": "42MiB", "they keep": "40MiB"}.get(cause, "32MiB")
    assert resize(tight, size) == "adopted with 8 chunks"
    assert "the pool of 24 MiB goes on as it is" in caplog.text and cause in caplog.text
    assert not any("\n" in message for message in caplog.messages)
    assert [file.name for file in tight.parent.iterdir()] == ["pool"]
    assert not old.replaced() and old.put("new", b"value") and present(old, chains) == {0, 1}
    assert old.stats().tiers == ()
    pin.release()


@pytest.mark.parametrize("size", ["40MiB", "100%"])
def test_memory_that_never_comes_back_gives_a_smaller_pool(tight, caplog, size):
    resize(tight, "24MiB")
    with shmcache.attach(tight) as cache:
        chains = fill(cache, 8)
    del cache
    with tight.open():  # This keeps the old pool's metadata, as a forked child would.
        assert "kept 32 of 32" in resize(tight, size)
    assert "the pool gets only 38 MiB" in caplog.text
    wait_for_relay()
    assert resize(tight, size).startswith("resized from 38 MiB")
    with shmcache.attach(tight) as cache:
        assert present(cache, chains) == set(range(8))


def test_only_memory_that_a_cgroup_paid_for_counts_as_freed():
    limit = limits.MemoryLimit("cgroup", "", total=100 * MIB, free=10 * MIB, shared=20 * MIB)
    assert [limit.after_freeing(n * MIB).free // MIB for n in (5, 64)] == [15, 30]


def test_each_flag_of_creation_is_followed_once(tight):
    assert resize(tight, "50%") == "new"
    with shmcache.attach(tight) as cache:
        cache.put("key", b"value")
    del cache
    node = limits.procfs.memory_nodes()[0]
    for size, settings, outcome in [
        ("45%", {}, "resized from 20 MiB"),
        ("16MiB", {}, "resized from 18 MiB"),
        ("45%", {}, "resized from 16 MiB"),
        ("45%", {"huge_pages": False}, "rebuilt"),
        ("16MiB", {"huge_pages": False}, "resized from 18 MiB"),
        ("16MiB", {"huge_pages": False, "nodes": (node,)}, "rebuilt"),
        ("16MiB", {}, "rebuilt"),
    ]:
        assert resize(tight, size, **settings) == f"{outcome}, kept 1 of 1 chunk (4 KiB)"
        wait_for_relay()
        assert resize(tight, size, **settings) == "adopted with 1 chunk"


def test_relative_size_keeps_a_pool_that_has_that_size_or_that_no_daemon_has_sized(tight):
    shmcache.create(tight, size="24MiB").close()
    for size in ("auto", "24MiB", "60%"):
        assert resize(tight, size) == "adopted with 0 chunks"
    assert resize(tight, "50%").startswith("resized from 24 MiB")


def test_default_flags_leave_a_pool_alone_that_a_program_made(pool_name):
    shmcache.create(pool_name, size="16MiB", min_chunk="4KiB").close()
    assert resize(pool_name, "16MiB") == "adopted with 0 chunks"


def test_pool_that_is_destroyed_during_its_move_stays_destroyed(pool, monkeypatch):
    shmcache.create(pool, size="24MiB").close()
    monkeypatch.setattr(plan.Plan, "hand_over", lambda self: shmcache.destroy(pool))
    with pytest.raises(shmcache.ShmCacheError):
        resize(pool, "32MiB")
    assert not Location.of(pool).look() and not Location.of(pool).has_companions()


@pytest.mark.parametrize(
    ("owner", "step", "size"), [(creation, "format_settings", 40), (plan.Plan, "hand_over", 36)]
)
def test_only_the_next_daemon_finishes_a_move_and_it_gets_its_own_size(
    tight, monkeypatch, owner, step, size
):
    with shmcache.create(tight, size="24MiB") as cache:
        chains = fill(cache, 2)
    del cache
    real = getattr(owner, step)

    def die_once_begun(*arguments):
        if (file := Location.of(tight).new.look()) and file.st_size:
            raise KeyboardInterrupt
        return real(*arguments)

    with monkeypatch.context() as patch, contextlib.suppress(KeyboardInterrupt):
        patch.setattr(owner, step, die_once_begun)
        resize(tight, "32MiB")
    gc.collect()
    with pytest.raises(shmcache.PoolNotFound, match="died while it resized"):
        shmcache.create(tight, size="16MiB")
    assert "kept 8 of 8" in resize(tight, size * MIB)
    assert tight.stat().st_size == size * MIB
    with shmcache.attach(tight) as cache:
        assert present(cache, chains) == {0, 1}


@pytest.mark.parametrize(
    ("room", "states"), [("64m", ["", ".new"]), ("24m", ["", ".new", ".new .old", ".old"])]
)
def test_daemon_killed_at_any_moment_of_a_resize_loses_nothing(tmp_path, room, states):
    script = Path(__file__).with_name("kill_while_resizing.py")
    env = environment({"PYTHONPATH": os.pathsep.join([str(script.parent.parent), *sys.path])})
    counts = map(str, [6, len(states)])
    with mount_namespace() as inside:
        inside.mount(tmp_path, f"size={room}")
        command = [*inside.prefix, sys.executable, script, tmp_path / "pool", "1", *counts]
        done = subprocess.run([*command, "24", "18"], capture_output=True, text=True, env=env)
    assert done.returncode == 0, done.stderr
    assert all(repr(state) in done.stdout for state in states)  # These files were left at times.
