"""Kernels and machines unlike this one, as a preloaded library or a made-up /proc shows them.

`make test-arm64-kernel` runs the pool on a real kernel with 64 KiB pages and a node with no CPU.
"""

import errno
import os
import resource
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from daemons import Daemon, run_cli
from mounts import mount_namespace
from support import MIB

import shmcache
from shmcache._pool import limits, prefault
from shmcache._pool.location import Location
from shmcache._pool.native import ffi, lib
from shmcache._util import procfs
from shmcache._util.sizes import GIB

NODES = "sys/devices/system/node"


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    """Gives the environment in which a process sees a kernel with these traits."""
    if not shutil.which("gcc"):
        pytest.skip("needs gcc")
    library = tmp_path_factory.mktemp("kernel") / "other_kernel.so"
    source = Path(__file__).with_name("other_kernel.c")
    subprocess.run(["gcc", "-shared", "-fPIC", source, "-o", library, "-ldl"], check=True)
    return lambda traits: {"LD_PRELOAD": str(library), "OTHER_KERNEL": traits}


def make_tree(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


def test_allocation_that_only_claims_to_succeed_is_refused(kernel, pool_name):
    with Daemon(pool_name, env=kernel("hollow"), wait=False) as daemon:
        assert daemon.process.wait(60) == 1
        assert "the kernel reported success, but only" in daemon.log
    assert Location.of(pool_name).look() is None


@pytest.mark.parametrize("mode", ["always", "advise"])
def test_huge_tmpfs_gives_huge_pages_before_linux_5_14(kernel, tmp_path, mode):
    with mount_namespace() as inside:
        inside.mount(tmp_path, f"size=32m,huge={mode}")
        with (
            Daemon(tmp_path / "pool", size="32MiB", prefix=inside.prefix, env=kernel("old")),
            shmcache.attach(inside.path(tmp_path / "pool")) as cache,
        ):
            bytes(cache._pool.readable[:: 2 * MIB])  # touches each huge page
            mapped = procfs.huge_bytes_at(cache._pool.address)
            assert cache.stats().huge_page_bytes == mapped > 0


@pytest.mark.parametrize("size", ["24MiB", "32MiB"])
def test_pool_serves_on_if_huge_pages_are_demanded_and_there_are_none(kernel, tmp_path, size):
    with mount_namespace() as inside:
        inside.mount(tmp_path, "size=40m")
        settings = {"prefix": inside.prefix, "env": kernel("old")}
        Daemon(tmp_path / "pool", size="24MiB", **settings).stop()
        with (
            shmcache.attach(inside.path(tmp_path / "pool")) as cache,
            Daemon(tmp_path / "pool", "--huge-pages", "on", size=size, **settings) as daemon,
        ):
            if cache.stats().huge_page_bytes:
                pytest.skip("this machine has huge pages reserved, or forces them")
            daemon.wait_for_log("the pool of 24 MiB goes on as it is: there are no huge pages")
            assert not cache.replaced()


def clear_from(environment, pool_name):
    return run_cli("clear", "--pool", pool_name, env=environment)


def test_client_that_cannot_see_the_locks_of_the_others_is_refused(kernel, cache, pool_name):
    with cache.reserve("key", MIB) as reservation:
        done = clear_from(kernel("boot blind"), pool_name)
        assert done.returncode == 1
        assert "cannot see the file locks" in done.stderr
        assert reservation.commit()
    assert cache.stats().dead_clients == 0


def test_client_whose_own_lock_has_no_effect_is_refused(kernel, pool_name):
    shmcache.create(pool_name, size="16MiB").close()
    assert "cannot see the file locks" in clear_from(kernel("blind lockless"), pool_name).stderr


def test_container_with_a_boot_id_of_its_own_shares_the_pool(kernel, cache, pool_name):
    assert clear_from(kernel("boot"), pool_name).returncode == 0


def test_kill_in_a_container_with_a_boot_id_of_its_own_locks_nobody_out(kernel, pool_name):
    Daemon(pool_name, env=kernel("boot")).kill()
    with (
        Location.of(pool_name).open(),  # as by an engine that tries to attach
        Daemon(pool_name) as daemon,
        shmcache.attach(pool_name) as cache,
    ):
        assert cache.put("key", b"value")
        daemon.kill()
    assert clear_from(kernel("boot"), pool_name).returncode == 0


@pytest.mark.parametrize(("first", "second"), [("boot guest", ""), ("", "boot guest")])
def test_client_on_another_kernel_is_never_taken_for_dead(kernel, pool_name, first, second):
    """From another kernel, a live client shows only as an open file."""
    code = f"import os, shmcache; cache = shmcache.create({pool_name!r}, size='16Mi'); os._exit(0)"
    subprocess.run([sys.executable, "-c", code], env=os.environ | kernel(first), check=True)
    with Location.of(pool_name).open():
        assert "cannot see the file locks" in clear_from(kernel(second), pool_name).stderr
    assert clear_from(kernel(""), pool_name).returncode == 0


def test_pool_with_no_client_may_pass_to_another_kernel(kernel, pool_name):
    shmcache.create(pool_name, size="16MiB").close()
    assert clear_from(kernel("boot blind"), pool_name).returncode == 0
    shmcache.attach(pool_name).close()


def test_memory_of_a_gpu_is_neither_used_nor_counted_unless_it_is_named(tmp_path):
    files = {
        "proc/meminfo": f"MemTotal: {576 << 20} kB\nMemAvailable: {496 << 20} kB\n",
        f"{NODES}/has_memory": "0-1,9\n",
        f"{NODES}/has_cpu": "0-1\n",
        f"{NODES}/node9/meminfo": f"Node 9 MemTotal: {96 << 20} kB\nNode 9 MemFree: {96 << 20} kB",
    }
    make_tree(tmp_path, files)

    def machine(**options):
        found = limits.find(str(tmp_path), root=tmp_path, **options)
        return next((it.total, it.free) for it in found if it.kind == "machine")

    assert procfs.default_nodes(tmp_path) == [0, 1]
    assert machine() == (480 * GIB, 400 * GIB)
    assert machine(nodes=[0, 9]) == (576 * GIB, 496 * GIB)


def test_without_a_numa_policy_the_threads_visit_each_node(pool_name, monkeypatch, caplog):
    mine, visits = os.sched_getaffinity(0), {}
    cpus = [{min(mine)}, {max(mine)}]

    class Refusing:
        def __getattr__(self, name):
            return getattr(lib, name)

        def shmc_interleave(self, *arguments):
            ffi.errno = errno.EPERM
            return -1

        def shmc_populate(self, fd, base, offset, *rest):
            visits[offset] = os.sched_getaffinity(0)
            return lib.shmc_populate(fd, base, offset, *rest)

    monkeypatch.setattr(prefault, "lib", Refusing())
    monkeypatch.setattr(procfs, "default_nodes", lambda root=None: [0, 1])
    monkeypatch.setattr(procfs, "node_cpus", cpus.__getitem__)
    shmcache.create(pool_name, size="64MiB").close()
    assert [visits[offset] for offset in sorted(visits)] == cpus * 2
    assert os.sched_getaffinity(0) == mine
    assert "NUMA" not in caplog.text


@pytest.mark.parametrize(
    ("swap", "options", "limit", "may_swap"),
    [
        (8, "rw", "max", True),
        (0, "rw", "max", False),
        (8, "rw,noswap", "max", False),
        (8, "rw", "0", False),
    ],
)
def test_swap_is_noticed_unless_something_forbids_it(tmp_path, swap, options, limit, may_swap):
    files = {
        "proc/meminfo": f"SwapTotal: {swap << 20} kB\n",
        "proc/self/cgroup": "0::/box\n",
        "proc/self/mountinfo": "30 20 0:26 / /sys/fs/cgroup rw - cgroup2 cgroup2 rw\n"
        f"40 20 0:99 / {tmp_path} rw - tmpfs none {options}\n",
        "sys/fs/cgroup/box/memory.swap.max": limit,
    }
    make_tree(tmp_path, files)
    assert procfs.may_swap(str(tmp_path), tmp_path) == may_swap


SHM_OPEN = r"""
#include <fcntl.h>
#include <stdio.h>
#include <sys/mman.h>

int main(int count, char **arguments) {
    char *pool = mmap(0, 4096, PROT_READ, MAP_SHARED, shm_open(arguments[1], O_RDONLY, 0), 0);
    return pool == MAP_FAILED || printf("%.8s", pool) < 0;
}
"""


def test_any_program_can_open_a_named_pool_with_shm_open(cache, pool_name, tmp_path):
    program = tmp_path / "open"
    subprocess.run(["cc", "-xc", "-", "-o", program, "-lrt"], input=SHM_OPEN, text=True, check=True)
    assert subprocess.check_output([program, f"/shmcache.{pool_name}"]) == b"shmcache"


def test_machine_with_no_folder_for_shared_memory_is_told_so(pool_name):
    command = [sys.executable, "-c", f"import shmcache; shmcache.create({pool_name!r}, size='1Gi')"]
    with mount_namespace() as inside:
        inside.mount("/dev", "size=1m")
        done = subprocess.run([*inside.prefix, *command], capture_output=True, text=True)
    assert "there is no folder /dev/shm" in done.stderr


def test_read_only_shared_memory_is_named_with_the_way_out(pool_name):
    with mount_namespace() as inside:
        inside.mount("/dev/shm", "ro")
        done = run_cli("daemon", "--pool", pool_name, "--size", "16MiB", prefix=inside.prefix)
    assert "Read-only file system" in done.stderr and "on a writable mount" in done.stderr


@pytest.mark.parametrize("folder", ["", "/dev/shm/shmcache."], ids=["by name", "by path"])
def test_process_with_no_descriptor_left_is_told_so(cache, pool_name, folder):
    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    with pytest.raises(shmcache.PoolInvalid, match=r"(files open|open files)\.$"):
        try:
            resource.setrlimit(resource.RLIMIT_NOFILE, (0, before[1]))
            shmcache.attach(folder + pool_name)
        finally:
            resource.setrlimit(resource.RLIMIT_NOFILE, before)
