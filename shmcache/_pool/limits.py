"""Whether a pool fits, decided before a page is allocated.

Too large a pool does not fail politely: a full tmpfs answers with SIGBUS and a full cgroup with the
OOM killer. So each limit becomes a `MemoryLimit`, and the tightest one decides.
"""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from shmcache._util import procfs
from shmcache._util.sizes import (
    GIB,
    MAX_POOL_BYTES,
    MIB,
    MIN_POOL_BYTES,
    RelativeSize,
    format_size,
    size_flag,
)

# For each 4 KiB page the kernel keeps 8 bytes of page table in the creator and 9 bytes of page
# cache index: 0.42%. Huge pages need less, but nobody knows in advance whether there will be any.
_KERNEL_SHARE = 200

SIZE_STEP = 2 * MIB  # a pool's size is a multiple of this
# The most private memory that a daemon without tiers takes. 32 MiB of it are for KV events, which
# an engine may turn on at any time.
DAEMON_BYTES = 80 * MIB


SWAP_FIX = (
    "Mount the tmpfs with noswap (Linux 6.4), or forbid the daemon to swap: systemd's "
    "MemorySwapMax=0, or Docker's --memory-swap equal to --memory."
)


def kernel_cost(size: int) -> int:
    """The most memory that the kernel itself spends on a pool of `size` and one mapping of it."""
    return size // _KERNEL_SHARE


def page_tables(size: int) -> int:
    """What each process pays for having touched `size` bytes of ordinary pages."""
    return size // os.sysconf("SC_PAGE_SIZE") * 8


@dataclass(frozen=True)
class MemoryLimit:
    """One limit on the size of a pool."""

    kind: str  # "file system", "huge pages", "machine", "numa" or "cgroup"
    where: str
    total: int
    free: int
    step: int = SIZE_STEP
    shared: int = MAX_POOL_BYTES  # at most this much of what is taken is a pool's
    in_files: int = 0  # this much of what the process needs beside a pool is taken already

    @property
    def is_memory(self) -> bool:
        """Whether the kernel's cost and private memory count against it, besides the file."""
        return self.kind in ("machine", "numa", "cgroup")

    def after_freeing(self, nbytes: int) -> MemoryLimit:
        """This limit once a pool has given back `nbytes`, which may not have counted against it."""
        return replace(self, free=min(self.free + min(nbytes, self.shared), self.total))

    def beside_pool(self, extra: int) -> int:
        """How much more of this limit a process takes that needs `extra` in all."""
        return max(0, extra - self.in_files)

    def needed(self, size: int, held: int, extra: int) -> int:
        """How much more of this limit a pool of `size` takes, with `held` allocated already."""
        missing, extra = max(0, size - held), self.beside_pool(extra)
        return missing + kernel_cost(missing) + extra if self.is_memory else missing

    def largest(self, held: int, extra: int) -> int:
        """The largest pool that this limit allows."""
        free = self.free
        if self.is_memory:
            free = (free - self.beside_pool(extra)) * _KERNEL_SHARE // (_KERNEL_SHARE + 1)
        return max(0, held + free) // self.step * self.step

    def describe(self) -> str:
        """The limit and what is left of it, as the start of a sentence."""
        free, total = format_size(self.free), format_size(self.total)
        if self.kind == "cgroup":
            return f"the cgroup limit of {total} ({self.where}) has {free} free"
        if self.kind in ("machine", "numa"):
            return f"{self.where} has {free} of {total} available"
        return f"{self.where} has {free} free" + (f" of {total}" if total != free else "")

    def fix(self, needed: int) -> list[str]:
        """How to raise this limit so that `needed` more bytes fit."""
        gib = -(-(self.total - self.free + needed) // GIB)
        if self.kind == "file system":
            return [
                f"Docker: add --shm-size={gib}g.",
                f"Kubernetes: mount an emptyDir with medium: Memory and sizeLimit: {gib}Gi.",
                f"On a host: mount -o remount,size={gib}G {self.where}",
            ]
        if self.kind == "cgroup":
            return [
                f"Docker: raise --memory to {gib}g.",
                f"Kubernetes: raise resources.limits.memory to {gib}Gi.",
                f"systemd: raise MemoryMax (and MemoryHigh, if set) to {gib}G.",
            ]
        if self.kind == "huge pages":
            pages = -(-(needed - self.free) // self.step)
            count = f"/sys/kernel/mm/hugepages/hugepages-{self.step // 1024}kB/nr_hugepages"
            unit = size_flag(self.step).removesuffix("B")
            return [
                f"Reserve {pages} more huge pages in {count}, or put the pool on a tmpfs.",
                f"Kubernetes: raise resources.limits.hugepages-{unit} to {gib}Gi.",
            ]
        if self.kind == "numa":
            return ["Name more nodes in --numa, or leave it out to use them all."]
        return [
            "Stop other programs, or remove pools that nobody uses with `shmcache destroy`.",
            "Docker Desktop: raise its memory setting. Kubernetes: choose a larger node.",
        ]


def _huge_page_limits(page: int, root: Path) -> Iterator[MemoryLimit]:
    free = procfs.free_huge_pages(page, root) * page
    yield MemoryLimit("huge pages", "the kernel's reserve of huge pages", free, free, page)
    name = f"hugetlb.{size_flag(page).replace('iB', 'B')}"
    for folder in procfs.cgroup_folders("hugetlb", root):
        for limit_file, usage_file in (("max", "current"), ("limit_in_bytes", "usage_in_bytes")):
            path = folder / f"{name}.{limit_file}"
            if (limit := procfs.read_number(path)) is not None:
                used = procfs.read_number(folder / f"{name}.{usage_file}") or 0
                yield MemoryLimit("huge pages", str(path), limit, max(0, limit - used), page)


def _numa_limit(nodes: Sequence[int], root: Path) -> MemoryLimit:
    total = free = shared = 0
    for node in nodes:
        text = procfs.read_text(root / f"sys/devices/system/node/node{node}/meminfo")
        kib = {row[2]: int(row[3]) for row in map(str.split, text.splitlines()) if len(row) == 5}
        total += 1024 * kib.get("MemTotal:", 0)
        free += 1024 * sum(kib.get(k, 0) for k in ("MemFree:", "Active(file):", "Inactive(file):"))
        shared += 1024 * kib.get("Shmem:", 0)
    return MemoryLimit("numa", f"NUMA node {','.join(map(str, nodes))}", total, free, shared=shared)


def find(
    directory: str, *, nodes: Sequence[int] = (), in_files: int = 0, root: Path = procfs.ROOT
) -> list[MemoryLimit]:
    """Every limit on a pool in `directory`, bound to the NUMA `nodes` if any are given.

    Files on a tmpfs already hold `in_files` of what the process needs beside the pool. Another
    cgroup may have paid for them, so a limit allows for no more than its own shared memory.
    """
    found = []
    usage = os.statvfs(directory)
    mount = procfs.mount_of(directory, root)
    if usage.f_blocks:  # zero is a mount without a size limit
        total, free = usage.f_blocks * usage.f_frsize, usage.f_bavail * usage.f_frsize
        where = mount.point if mount else directory
        found.append(MemoryLimit("file system", where, total, free, max(SIZE_STEP, usage.f_bsize)))
    if mount and mount.kind == "hugetlbfs":  # its pages were set aside, and count nowhere else
        return [*found, *_huge_page_limits(usage.f_bsize, root)]
    memory = procfs.read_table(root / "proc/meminfo")
    if "MemAvailable" in memory:
        # The kernel's totals include nodes that the pool will not use, such as a GPU's memory.
        unused = set(procfs.nodes_without_cpus(root)) - {*nodes, *procfs.default_nodes(root)}
        apart = _numa_limit(sorted(unused), root)
        total, free = memory["MemTotal"] - apart.total, memory["MemAvailable"] - apart.free
        found.append(MemoryLimit("machine", "this machine", total, max(0, free)))
    if nodes and (bound := _numa_limit(nodes, root)).total:
        found.append(bound)
    found += [
        MemoryLimit(
            "cgroup",
            str(group.path),
            group.limit,
            max(0, group.limit - group.used),
            shared=group.shared,
        )
        for group in procfs.cgroup_limits(root)
    ]
    return [replace(limit, in_files=min(in_files, limit.shared)) for limit in found]


def largest_pool(limits: Sequence[MemoryLimit], *, held: int = 0, extra: int = 0) -> int:
    """The largest pool that all of `limits` allow."""
    return min([MAX_POOL_BYTES, *(limit.largest(held, extra) for limit in limits)])


def round_down(size: int) -> int:
    """`size` rounded down a little, to a short figure that is likely to fit a moment later too."""
    step = GIB if size >= 64 * GIB else 64 * MIB if size >= 4 * GIB else SIZE_STEP
    return size // step * step


def size_of(
    relative: RelativeSize, limits: Sequence[MemoryLimit], *, held: int = 0, extra: int = 0
) -> int:
    """A percentage of the largest pool. `auto` leaves a tenth of the free memory unused."""
    if relative.percent is None:
        spared = [replace(r, free=r.free * 9 // 10) if r.is_memory else r for r in limits]
        size = largest_pool(spared, held=held, extra=extra)
    else:
        size = int(largest_pool(limits, held=held, extra=extra) * relative.percent / 100)
    return max(round_down(size), MIN_POOL_BYTES)


def shortage(
    limits: Sequence[MemoryLimit], size: int, *, held: int = 0, extra: int = 0
) -> str | None:
    """Why a pool of `size` does not fit and what to do about it, or None if it fits."""
    tightest: dict[str, MemoryLimit] = {}
    for limit in sorted(limits, key=lambda limit: limit.largest(held, extra)):
        if size > held and limit.needed(size, held, extra) > limit.free:
            tightest.setdefault(limit.kind, limit)
    if not tightest:
        return None
    lines: list[str] = []
    for limit in tightest.values():
        needed = limit.needed(size, held, extra)
        parts = [f"{format_size(held)} is allocated already"] if held else []
        if limit.is_memory:
            parts.append(f"{format_size(size)} for the file")
            parts.append(f"{format_size(kernel_cost(size - held))} for the kernel's tables")
            if private := limit.beside_pool(extra):
                parts.append(f"{format_size(private)} for this process")
        cause = f"{limit.describe()}, but the pool needs {format_size(needed)}"
        lines.append(
            ("Also, " if lines else "") + cause + (f" ({', '.join(parts)})." if parts else ".")
        )
        lines += limit.fix(needed)
    fits = round_down(largest_pool(limits, held=held, extra=extra))
    if fits >= MIN_POOL_BYTES:
        lines.append(f"The largest size that fits now is {size_flag(fits)}.")
    else:
        lines.append(f"Not even the smallest pool, of {format_size(MIN_POOL_BYTES)}, fits now.")
    return "\n  ".join(lines)
