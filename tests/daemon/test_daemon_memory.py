"""`--size` is the truth, and what will not fit is refused before anything is allocated."""

import errno
import json
import os
import re
from dataclasses import replace
from pathlib import Path

import pytest
from daemons import Daemon, run_cli
from mounts import mount_namespace
from support import MIB, eventually

import shmcache
from shmcache._daemon.progress import AllocationProgress
from shmcache._pool import limits, prefault
from shmcache._pool.creation import PoolConfig, create_pool
from shmcache._pool.location import Location
from shmcache._pool.native import ffi, lib
from shmcache._tiers import TierConfig
from shmcache._util import procfs


@pytest.fixture
def inside():
    with mount_namespace() as namespace:
        yield namespace


def test_small_tmpfs_is_refused_with_the_size_that_fits(inside, tmp_path):
    inside.mount(tmp_path, "size=65m")
    pool = tmp_path / "pool"
    done = run_cli("daemon", "--pool", pool, "--size", "32GiB", prefix=inside.prefix)
    assert done.returncode == 1
    for part in ("65 MiB free", "32 GiB", "--shm-size=32g", "medium: Memory", "fits now is 64MiB"):
        assert part in done.stderr
    assert not list(inside.path(tmp_path).iterdir())

    report = json.loads(run_cli("doctor", "--pool", pool, "--json", prefix=inside.prefix).stdout)
    (finding,) = (check for check in report["checks"] if check["check"] == "file system")
    assert finding["status"] == "warning"
    assert "--shm-size" in finding["fix"][0]

    for size, expected in (("auto", 64 * MIB), ("80%", 50 * MIB)):
        with Daemon(pool, "--rm", size=size, prefix=inside.prefix):
            file = inside.path(pool).stat()
            assert file.st_size == file.st_blocks * 512 == expected


def test_cgroup_limit_counts_the_tiers_but_not_an_adopted_pool(inside, pool_name, tmp_path):
    folders = list(procfs.cgroup_folders("memory"))
    if not folders:
        pytest.skip("this machine has no cgroup to stand in for")
    inside.mount(folders[-1], "size=1m")

    def start(used, *flags):
        inside.path(folders[-1] / "memory.max").write_text(str(128 * MIB))
        inside.path(folders[-1] / "memory.current").write_text(str(used * MIB))
        return Daemon(pool_name, *flags, prefix=inside.prefix, wait=False)

    disk = ("--disk", tmp_path, "--disk-size", "8MiB")
    with start(0, *disk) as daemon:
        assert daemon.process.wait(60) == 1
        assert "cgroup limit of 128 MiB" in daemon.log
    assert Location.of(pool_name).look() is None
    shmcache.create(pool_name, size="64MiB").close()
    with start(100) as daemon:
        daemon.wait_until_ready()
    with start(100, *disk) as daemon:
        assert daemon.process.wait(60) == 1
        assert "the tiers need" in daemon.log
    assert Location.of(pool_name).look()


@pytest.mark.parametrize("pool", ["adopted", "new"])
def test_records_on_a_tmpfs_are_not_counted_twice(inside, pool_name, tmp_path, pool):
    folders = list(procfs.cgroup_folders("memory"))
    if not folders:
        pytest.skip("this machine has no cgroup to stand in for")
    inside.mount(folders[-1], "size=1m")
    inside.mount(tmp_path, "size=64m")
    disk = ("--disk", tmp_path, "--disk-size", "64MiB")
    first = Daemon(pool_name, *disk, size="48MiB", prefix=inside.prefix)
    with first, shmcache.attach(pool_name) as cache:
        assert all(cache.put(str(key), os.urandom(MIB)) for key in range(32))
        eventually(lambda: cache.stats().tiers[0].stored_bytes >= 32 * MIB)
    needed = TierConfig("/dev/shm/not/made", 64 * MIB).memory_bytes - 32 * MIB
    if pool == "new":
        needed += limits.DAEMON_BYTES + 48 * MIB
        shmcache.destroy(pool_name)

    def start(shared):
        used = 1024 * MIB - needed - 4 * MIB
        files = {"max": 1024 * MIB, "current": used, "stat": f"shmem {shared * MIB}\n"}
        for name, text in files.items():
            inside.path(folders[-1] / f"memory.{name}").write_text(str(text))
        return Daemon(pool_name, *disk, size="48MiB", prefix=inside.prefix, wait=False)

    with start(shared=0) as daemon:  # Another cgroup has paid for the records.
        assert daemon.process.wait(60) == 1
        assert "cgroup limit" in daemon.log
    with start(shared=80) as daemon:
        daemon.wait_until_ready()


def test_hugetlbfs_without_pages_is_refused(inside, tmp_path):
    if procfs.free_huge_pages(2 * MIB) >= 8:
        pytest.skip("this machine has huge pages reserved")
    inside.mount(tmp_path, "pagesize=2M", kind="hugetlbfs")
    done = run_cli("daemon", "--pool", tmp_path / "pool", "--size", "16MiB", prefix=inside.prefix)
    assert done.returncode == 1
    assert "nr_hugepages" in done.stderr
    assert not list(inside.path(tmp_path).iterdir())


@pytest.mark.parametrize("mode", ["always", "advise"])
def test_huge_tmpfs_gives_huge_pages(inside, tmp_path, mode):
    inside.mount(tmp_path, f"size=32m,huge={mode}")
    with Daemon(tmp_path / "pool", "--huge-pages", "on", size="32MiB", prefix=inside.prefix):
        assert shmcache.attach(inside.path(tmp_path / "pool")).stats().huge_page_bytes > 0


class Without:
    """The C library, on a kernel that refuses something."""

    def __init__(self, **calls):
        self.__dict__.update(calls)

    def __getattr__(self, name):
        return getattr(lib, name)


def failing(number):
    def call(*arguments):
        ffi.errno = number
        return -1

    return call


def test_reported_huge_pages_are_those_that_a_client_maps(cache, pool_name):
    pool = cache._pool
    bytes(pool.readable[:: 2 * MIB])  # touches each one
    assert procfs.huge_bytes_at(pool.address) == cache.stats().huge_page_bytes


def test_huge_pages_on_fails_where_there_are_none(pool_name):
    config = replace(PoolConfig.of("16MiB", 30, "64KiB"), huge_pages=False)
    if create_pool(Location.of(pool_name), config).stats().huge_page_bytes:
        pytest.skip("this machine has huge pages reserved, or forces them")
    shmcache.destroy(pool_name)
    with pytest.raises(shmcache.NotEnoughMemory, match="no huge pages"):
        create_pool(Location.of(pool_name), replace(config, require_huge_pages=True))
    assert Location.of(pool_name).look() is None


def test_memory_that_runs_out_meanwhile_leaves_no_file(pool_name, monkeypatch):
    monkeypatch.setattr(prefault, "lib", Without(shmc_populate=failing(errno.ENOSPC)))
    with pytest.raises(shmcache.NotEnoughMemory, match="ran out"):
        shmcache.create(pool_name, size="64MiB")
    assert Location.of(pool_name).look() is None


def test_interrupted_allocation_leaves_no_file(pool_name):
    def interrupt(done, total):
        if done:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        create_pool(Location.of(pool_name), PoolConfig.of("64MiB", 30, "64KiB"), interrupt)
    assert Location.of(pool_name).look() is None


def test_pool_is_interleaved_by_default_and_a_refusal_is_a_warning(pool_name, monkeypatch, caplog):
    monkeypatch.setattr(procfs, "default_nodes", lambda root=None: [0, 999])
    monkeypatch.setattr(prefault, "lib", Without(shmc_interleave=failing(errno.EPERM)))
    assert shmcache.create(pool_name, size="32MiB").put("key", b"value")
    assert "NUMA nodes 0,999 (Operation not permitted)" in caplog.text


def test_numa_policy_binds_the_allocating_threads_alone(pool_name, monkeypatch, caplog):
    maps = Path("/proc/thread-self/numa_maps")
    node, policies, before = procfs.memory_nodes()[0], set(), procfs.read_text(maps).split()[1:2]

    def populate(*arguments):
        policies.update(procfs.read_text(maps).split()[1:2])
        return lib.shmc_populate(*arguments)

    monkeypatch.setattr(prefault, "lib", Without(shmc_populate=populate))
    create_pool(Location.of(pool_name), replace(PoolConfig.of("32MiB", 30, "64KiB"), nodes=(node,)))
    if "NUMA" in caplog.text or not before:
        pytest.skip("this machine allows no NUMA policy")
    assert policies == {f"interleave:{node}"}
    assert procfs.read_text(maps).split()[1:2] == before


def test_long_allocation_shows_progress(monkeypatch, caplog):
    clock = iter([0, 0.1, 1, 1.5, 4])
    progress = AllocationProgress("/dev/shm/pool", bar=None, clock=lambda: next(clock))
    with caplog.at_level("INFO"):
        for done in (0, 1, 10, 15, 40):
            progress(done << 30, 100 << 30)
    assert caplog.messages == [
        "allocating 100 GiB at /dev/shm/pool",
        "allocated 10 GiB of 100 GiB (10%), 9 s left",
        "allocated 40 GiB of 100 GiB (40%), 6 s left",
    ]


def test_gigabyte_pool_is_98_percent_payload_and_its_daemon_stays_small(pool_name):
    with Daemon(pool_name, "--rm", "--metrics", "0", size="1GiB") as daemon:
        assert shmcache.attach(pool_name).stats().capacity_bytes >= 0.98 * 2**30
        file = Location.of(pool_name).look()
        assert file.st_size == file.st_blocks * 512 == 2**30
        crowd = [shmcache.attach(pool_name, namespace=f"{n:0255}") for n in range(1000)]
        for client in crowd:
            client.describe({f"field {n}": "x" * 48 for n in range(30)})
        for _ in range(3):
            assert daemon.get("/metrics")[1].count("\n") > 5 * len(crowd)
        status = procfs.read_table(Path(f"/proc/{daemon.pid}/status"))
        assert status["RssAnon"] <= limits.DAEMON_BYTES
        assert not re.search("torch", Path(f"/proc/{daemon.pid}/maps").read_text())
