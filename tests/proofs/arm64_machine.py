"""What only the machine of `make test-arm64-kernel` can show: 64 KiB pages and three NUMA nodes."""

import errno
import os
import re
import subprocess
from pathlib import Path

import pytest
from support import MIB

import shmcache
from shmcache._diagnostics.doctor import examine
from shmcache._pool import limits, prefault
from shmcache._pool.location import Location
from shmcache._pool.native import ffi
from shmcache._util import procfs

PAGE, HUGE_PAGE = 64 << 10, 512 * MIB


def allocated(cache):
    return cache._pool.location.look().st_blocks * 512


def touch_every_page(cache):
    bytes(cache._pool.readable[::PAGE])


def bytes_by_node(cache):
    touch_every_page(cache)
    maps = Path("/proc/self/numa_maps").read_text()
    line = re.search(rf"^{cache._pool.address:x} .*", maps, re.MULTILINE)[0]
    return {int(node): int(pages) * PAGE for node, pages in re.findall(r" N(\d+)=(\d+)", line)}


def test_machine_is_like_a_gb200():
    assert (os.uname().machine, os.sysconf("SC_PAGE_SIZE")) == ("aarch64", PAGE)
    assert prefault.huge_page_size() == HUGE_PAGE
    assert (procfs.memory_nodes(), procfs.default_nodes()) == ([0, 1, 2], [0, 1])


# Whether the larger pool gets a huge page depends on the kernel's version.
@pytest.mark.parametrize("size", [64 * MIB, HUGE_PAGE + 64 * MIB])
def test_pool_is_allocated_whole_and_its_huge_pages_are_real(pool_name, size):
    with shmcache.create(pool_name, size=size) as cache:
        assert allocated(cache) == size
        assert 2 not in bytes_by_node(cache)
        assert cache.stats().huge_page_bytes == procfs.huge_bytes_at(cache._pool.address)
        assert cache.put("key", b"value") and cache.get("key") == b"value"


@pytest.mark.parametrize("policy_is_allowed", [True, False])
def test_pool_is_spread_over_the_nodes_with_cpus(pool_name, monkeypatch, policy_is_allowed):
    class Refusing:
        def __getattr__(self, name, lib=prefault.lib):
            return getattr(lib, name)

        def shmc_interleave(self, *arguments):
            ffi.errno = errno.EPERM
            return -1

    if not policy_is_allowed:
        monkeypatch.setattr(prefault, "lib", Refusing())
    with shmcache.create(pool_name, size=64 * MIB) as cache:
        assert bytes_by_node(cache) == pytest.approx({0: 32 * MIB, 1: 32 * MIB}, abs=PAGE)


def test_node_without_a_cpu_is_not_counted_as_free():
    machine = next(limit for limit in limits.find("/dev/shm") if limit.kind == "machine")
    assert machine.free < machine.total <= 5 << 30


def test_doctor_says_that_a_small_pool_gets_no_huge_page(pool_name):
    findings = {it.check: it for it in examine(Location.of(pool_name), 64 * MIB)}
    assert "huge page is 512 MiB here. Use a hugetlbfs" in findings["huge pages"].fix[0]


def test_pool_works_on_hugetlbfs(tmp_path):
    Path("/sys/kernel/mm/hugepages/hugepages-2048kB/nr_hugepages").write_text("48")
    subprocess.run(["mount", "-t", "hugetlbfs", "-o", "pagesize=2M", "none", tmp_path], check=True)
    with shmcache.create(tmp_path / "pool", size=32 * MIB) as cache:
        assert allocated(cache) == cache.stats().huge_page_bytes == 32 * MIB
        assert cache.put("key", b"value")
        with shmcache.attach(tmp_path / "pool") as other:
            assert other.get("key") == b"value"
        assert cache._pool.check()
