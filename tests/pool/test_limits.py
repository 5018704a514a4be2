"""What fits is worked out from made-up /proc and cgroup trees."""

import os
import re
import subprocess
import sys
import time

import pytest

from shmcache._pool import limits
from shmcache._util import procfs
from shmcache._util.sizes import GIB, MIB, parse_size

V2 = "30 20 0:26 / /sys/fs/cgroup rw - cgroup2 cgroup2 rw\n"
V1 = "31 20 0:27 {} /sys/fs/cgroup/memory rw shared:9 - cgroup cgroup rw,memory\n"


@pytest.fixture
def machine(tmp_path):
    """Builds a machine of 1 TiB from files, and gives its limits other than the real disk's."""

    def build(files, **options):
        meminfo = f"MemTotal: {1 << 30} kB\nMemAvailable: {1000 << 20} kB\n"
        for name, text in {"proc/meminfo": meminfo, **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(str(text))
        found = limits.find(str(tmp_path), root=tmp_path, **options)
        return [limit for limit in found if limit.kind != "file system"]

    return build


def pod(limit, current=0, stat="", file="memory.max"):
    return {
        "proc/self/mountinfo": V2,
        "proc/self/cgroup": "0::/pod/box\n",
        "sys/fs/cgroup/pod/box/memory.max": "max\n",
        f"sys/fs/cgroup/pod/{file}": limit,
        "sys/fs/cgroup/pod/memory.current": current,
        "sys/fs/cgroup/pod/memory.stat": stat,
    }


@pytest.mark.parametrize("file", ["memory.max", "memory.high"])
def test_limit_of_an_ancestor_refuses_with_numbers_and_fixes(machine, file):
    found = machine(pod(960 * GIB, 100 * GIB, file=file))
    message = limits.shortage(found, 900 * GIB)
    for part in ("960 GiB", "860 GiB free", f"pod/{file}", "--memory", "limits.memory"):
        assert part in message
    largest = parse_size(re.search(r"fits now is (\w+)", message)[1])
    assert largest > 850 * GIB
    assert limits.shortage(found, largest) is None


def test_page_cache_is_not_use_but_shared_memory_is(machine):
    stat = f"file {9 * GIB}\nshmem {2 * GIB}\nactive_file {3 * GIB}\ninactive_file {4 * GIB}\n"
    found = machine(pod(10 * GIB, 10 * GIB, stat))
    assert [limit.free for limit in found if limit.kind == "cgroup"] == [7 * GIB]


def test_kernel_tables_and_private_memory_count(machine):
    found = machine(pod(100 * GIB))
    assert "kernel" in limits.shortage(found, 100 * GIB - 256 * MIB)
    assert limits.shortage(found, 99 * GIB) is None
    assert "this process" in limits.shortage(found, 99 * GIB, extra=GIB)


def test_allocated_pages_are_not_counted_twice(machine):
    found = machine(pod(10 * GIB, 8 * GIB))
    assert limits.shortage(found, 9 * GIB) is not None
    assert limits.shortage(found, 9 * GIB, held=8 * GIB) is None


@pytest.mark.parametrize(
    ("mounted", "folder"), [("/", "memory/docker/abc"), ("/docker/abc", "memory")]
)
def test_v1_limit_is_found_on_a_host_and_in_a_container(machine, mounted, folder):
    found = machine(
        {
            "proc/self/mountinfo": V1.format(mounted),
            "proc/self/cgroup": "5:cpu,cpuacct:/other\n4:memory:/docker/abc\n",
            f"sys/fs/cgroup/{folder}/memory.limit_in_bytes": 4 * GIB,
            f"sys/fs/cgroup/{folder}/memory.usage_in_bytes": 3 * GIB,
            f"sys/fs/cgroup/{folder}/memory.stat": f"inactive_file 0\ntotal_inactive_file {GIB}\n",
        }
    )
    assert [limit.free for limit in found if limit.kind == "cgroup"] == [2 * GIB]


def test_v1_ancestor_that_a_container_cannot_see_still_binds(machine):
    found = machine(
        {
            "proc/self/mountinfo": V1.format("/pod/box"),
            "proc/self/cgroup": "4:memory:/pod/box\n",
            "sys/fs/cgroup/memory/memory.limit_in_bytes": 9223372036854771712,
            "sys/fs/cgroup/memory/memory.stat": f"hierarchical_memory_limit {GIB}\n",
        }
    )
    assert [limit.total for limit in found if limit.kind == "cgroup"] == [GIB]


def test_machine_memory_binds_without_any_cgroup(machine):
    assert "this machine has 1000 GiB" in limits.shortage(machine({}), 1010 * GIB)


def test_bound_numa_node_limits_the_pool(machine):
    node = (
        f"Node 1 MemTotal: {8 << 20} kB\nNode 1 MemFree: {2 << 20} kB\nNode 1 HugePages_Free: 0\n"
    )
    found = machine({"sys/devices/system/node/node1/meminfo": node}, nodes=[1])
    assert "NUMA node 1 has 2 GiB of 8 GiB" in limits.shortage(found, 4 * GIB)


def test_hugetlbfs_is_limited_by_reserved_pages_and_not_by_memory(machine, tmp_path):
    kib = limits.os.statvfs(tmp_path).f_bsize // 1024
    pages = f"sys/kernel/mm/hugepages/hugepages-{kib}kB"
    found = machine(
        {
            **pod(MIB),
            "proc/self/mountinfo": V2 + f"40 20 0:99 / {tmp_path} rw - hugetlbfs none rw\n",
            f"{pages}/free_hugepages": 96 * 1024 // kib,
            f"{pages}/resv_hugepages": 32 * 1024 // kib,
        }
    )
    assert limits.largest_pool(found) == 64 * MIB
    assert "nr_hugepages" in limits.shortage(found, 66 * MIB)


def test_largest_pool_is_exactly_what_fits(machine):
    for limit in range(100 * MIB + 1, 900 * GIB, 37 * GIB + 12345):
        found = machine(pod(limit))
        largest = limits.largest_pool(found, extra=48 * MIB)
        assert limits.shortage(found, largest, extra=48 * MIB) is None
        assert limits.shortage(found, largest + 4 * MIB, extra=48 * MIB) is not None


def test_node_lists_are_read_as_numactl_reads_them():
    assert procfs.parse_nodes("0, 2-4") == [0, 2, 3, 4]
    for wrong in ("", "a", "3-1", "-1"):
        with pytest.raises(ValueError, match="NUMA"):
            procfs.parse_nodes(wrong)


def test_a_process_knows_when_it_began():
    before = time.time_ns()
    code = "from shmcache._util import procfs; print(procfs.process_start())"
    began = int(subprocess.check_output([sys.executable, "-c", code], timeout=60))
    assert before - 2 * 10**9 // os.sysconf("SC_CLK_TCK") <= began <= time.time_ns()
