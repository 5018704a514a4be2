"""What the kernel says about this process's surroundings: mounts, memory and cgroups.

Every reader takes `root`, the folder that holds `proc` and `sys`. A file that is missing or
unreadable, as in many sandboxes, means that there is no such limit to know of.
"""

from __future__ import annotations

import os
import re
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

ROOT = Path("/")

# cgroup v1 spells "no limit" as the largest multiple of the page size.
_UNLIMITED = 1 << 62


@dataclass(frozen=True)
class Mount:
    """One line of `/proc/self/mountinfo`."""

    point: str
    source_root: str
    kind: str
    options: tuple[str, ...]
    device: str


@dataclass(frozen=True)
class CgroupLimit:
    """A memory limit on this process, and how much of it is taken by what cannot be reclaimed."""

    path: Path
    limit: int
    used: int
    shared: int = 0  # the part of `used` that is shared memory


def read_text(path: Path) -> str:
    """The text of a kernel file, or nothing if it cannot be read."""
    try:
        return path.read_text(errors="surrogateescape")
    except OSError:
        return ""


def read_number(path: Path) -> int | None:
    """The number in a kernel file, or None for `max` and for no file."""
    text = read_text(path).strip()
    return int(text) if text.isdigit() and int(text) < _UNLIMITED else None


def read_table(path: Path) -> dict[str, int]:
    """The `name value` or `Name: value kB` lines of a kernel file, with sizes in bytes."""
    rows = re.findall(r"^(\S+?):?[ \t]+(\d+)( kB)?$", read_text(path), re.MULTILINE)
    return {name: int(value) * (1024 if unit else 1) for name, value, unit in rows}


def _unescape(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), field)


def mounts(root: Path = ROOT) -> list[Mount]:
    """Every mount that this process sees, the oldest first."""
    found = []
    for line in read_text(root / "proc/self/mountinfo").split("\n"):
        before, _, after = line.partition(" - ")
        head, tail = before.split(" "), after.split(" ")
        if len(head) >= 6 and len(tail) >= 3:
            options = (*head[5].split(","), *tail[2].split(","))
            found.append(Mount(_unescape(head[4]), _unescape(head[3]), tail[0], options, head[2]))
    return found


def mount_of(directory: str, root: Path = ROOT) -> Mount | None:
    """The mount that holds `directory`."""
    path = PurePosixPath(os.path.realpath(directory))
    above = [mount for mount in reversed(mounts(root)) if path.is_relative_to(mount.point)]
    # A later mount can hide a deeper one, and then only the device number tells them apart.
    number = os.stat(directory).st_dev
    same = [mount for mount in above if mount.device == f"{os.major(number)}:{os.minor(number)}"]
    return max(same or above, key=lambda mount: len(mount.point), default=None)


def cgroup_folders(controller: str, root: Path = ROOT) -> Iterator[Path]:
    """This process's cgroup and each visible ancestor, in v2 and in `controller`'s v1 tree."""
    for line in read_text(root / "proc/self/cgroup").splitlines():
        _, controllers, own = [*line.split(":", 2), "", ""][:3]
        if controllers and controller not in controllers.split(","):
            continue
        for mount in mounts(root):
            is_v1 = mount.kind == "cgroup" and controller in mount.options
            if is_v1 if controllers else mount.kind == "cgroup2":
                # A container may see only its own cgroup, mounted at the top under another name.
                path = PurePosixPath(own)
                inside = path.is_relative_to(mount.source_root) and ".." not in path.parts
                relative = path.relative_to(mount.source_root) if inside else PurePosixPath()
                for step in (relative, *relative.parents):
                    yield root / mount.point.lstrip("/") / step


def cgroup_limits(root: Path = ROOT) -> list[CgroupLimit]:
    """Every memory limit that binds this process."""
    found = []
    for folder in cgroup_folders("memory", root):
        stat = read_table(folder / "memory.stat")
        usage = read_number(folder / "memory.current") or read_number(
            folder / "memory.usage_in_bytes"
        )
        # Shared memory counts as "file" and "cache" but sits on the anonymous lists, so the two
        # file lists are exactly the page cache that the kernel can drop.
        reclaimable = sum(
            stat.get(f"total_{name}", stat.get(name, 0))
            for name in ("active_file", "inactive_file")
        )
        used = max(0, (usage or 0) - reclaimable)
        # Above memory.high the kernel throttles until it has reclaimed, and a pool never yields.
        limits = {
            name: read_number(folder / name)
            for name in ("memory.max", "memory.high", "memory.limit_in_bytes")
        }
        limits["memory.stat"] = stat.get("hierarchical_memory_limit")  # hidden v1 ancestors
        found += [
            CgroupLimit(folder / name, limit, used, stat.get("total_shmem", stat.get("shmem", 0)))
            for name, limit in limits.items()
            if limit is not None and limit < _UNLIMITED
        ]
    return found


def free_huge_pages(page_bytes: int, root: Path = ROOT) -> int:
    """How many more pages of that size the kernel would give to hugetlbfs."""
    folder = root / f"sys/kernel/mm/hugepages/hugepages-{page_bytes // 1024}kB"
    free, reserved, overcommit, surplus = (
        read_number(folder / f"{name}_hugepages") or 0
        for name in ("free", "resv", "nr_overcommit", "surplus")
    )
    return free - reserved + max(0, overcommit - surplus)


def huge_bytes_at(address: int, root: Path = ROOT) -> int:
    """How much of this process's mapping at `address` is in transparent huge pages."""
    _, _, rest = f"\n{read_text(root / 'proc/self/smaps')}".partition(f"\n{address:08x}-")
    found = re.search(r"^ShmemPmdMapped:\s+(\d+) kB", rest, re.MULTILINE)
    return int(found[1]) * 1024 if found else 0


def process_start(root: Path = ROOT) -> int | None:
    """When this process began, in the nanoseconds of `time.time_ns`."""
    fields = read_text(root / "proc/self/stat").rpartition(")")[2].split()
    if len(fields) < 20:
        return None
    since_boot = int(fields[19]) * 10**9 // os.sysconf("SC_CLK_TCK")
    return time.time_ns() - time.clock_gettime_ns(time.CLOCK_BOOTTIME) + since_boot


def parse_nodes(text: str) -> list[int]:
    """The NUMA nodes in a list written as the kernel and numactl write it: `0,2-3`."""
    nodes: set[int] = set()
    for part in "".join(text.split()).split(","):
        match = re.fullmatch(r"([0-9]{1,3})(?:-([0-9]{1,3}))?", part)
        if match is None or int(match[2] or match[1]) < int(match[1]):
            raise ValueError(f"{text!r} is not a list of NUMA nodes such as 0 or 0,2-3")
        nodes.update(range(int(match[1]), int(match[2] or match[1]) + 1))
    return sorted(nodes)


def memory_nodes(root: Path = ROOT) -> list[int]:
    """The NUMA nodes with memory that this process may use."""
    status = read_text(root / "proc/self/status")
    allowed = re.search(r"^Mems_allowed_list:\s*(\S+)", status, re.MULTILINE)
    present = read_text(root / "sys/devices/system/node/has_memory").strip()
    nodes = parse_nodes(present) if present else [0]
    return [node for node in nodes if allowed is None or node in parse_nodes(allowed[1])]


def node_cpus(node: int, root: Path = ROOT) -> set[int]:
    """The CPUs of a NUMA node. A node that is a GPU's memory or a CXL device has none."""
    text = read_text(root / f"sys/devices/system/node/node{node}/cpulist")
    ranges = re.findall(r"([0-9]+)(?:-([0-9]+))?", text)
    return {cpu for first, last in ranges for cpu in range(int(first), int(last or first) + 1)}


def nodes_without_cpus(root: Path = ROOT) -> list[int]:
    """The NUMA nodes that have memory but no CPU, such as the GPUs of a GH200 or a GB200."""
    with_memory, with_cpus = (
        read_text(root / "sys/devices/system/node" / name).strip()
        for name in ("has_memory", "has_cpu")
    )
    if not with_memory or not with_cpus:
        return []
    return sorted(set(parse_nodes(with_memory)) - set(parse_nodes(with_cpus)))


def default_nodes(root: Path = ROOT) -> list[int]:
    """The NUMA nodes that a pool uses unless told otherwise: those that have CPUs."""
    usable = memory_nodes(root)
    return sorted(set(usable) - set(nodes_without_cpus(root))) or usable


def may_swap(directory: str, root: Path = ROOT) -> bool:
    """Could the kernel swap out pages that this process allocates in `directory`?"""
    mount = mount_of(directory, root)
    if not mount or mount.kind != "tmpfs" or "noswap" in mount.options:
        return False
    if not read_table(root / "proc/meminfo").get("SwapTotal"):
        return False
    return not any(map(_forbids_swap, cgroup_folders("memory", root)))


def _forbids_swap(cgroup: Path) -> bool:
    # In cgroup v1, "memsw" limits memory and swap together.
    both = read_number(cgroup / "memory.memsw.limit_in_bytes")
    return read_number(cgroup / "memory.swap.max") == 0 or (
        both is not None and both == read_number(cgroup / "memory.limit_in_bytes")
    )
