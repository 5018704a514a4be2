"""How many threads share a large copy."""

from __future__ import annotations

import functools
import os

from shmcache._pool.native import lib
from shmcache._util import procfs

_MOST = 4  # a few threads fill the memory bus, and the engine needs the other CPUs


class BadEnvironment(ValueError):
    """An environment variable has a value that cannot be used."""


def usable_cpus() -> int:
    """The CPUs that this process may run on, or fewer if a cgroup rations its time."""
    cpus = len(os.sched_getaffinity(0))
    for folder in procfs.cgroup_folders("cpu"):
        ration = procfs.read_text(folder / "cpu.max").split() or [
            procfs.read_text(folder / name).strip()
            for name in ("cpu.cfs_quota_us", "cpu.cfs_period_us")
        ]
        if len(ration) == 2 and all(part.isdigit() and int(part) for part in ration):
            cpus = min(cpus, max(int(ration[0]) // int(ration[1]), 1))
    return cpus


def copy_threads() -> int:
    setting = os.environ.get("SHMCACHE_COPY_THREADS", "").strip()
    if setting and not (setting.isdecimal() and len(setting) < 20 and 1 <= int(setting) <= 64):
        raise BadEnvironment(
            f"SHMCACHE_COPY_THREADS must be a number from 1 to 64, not {setting!r}"
        )
    return int(setting) if setting else min(usable_cpus(), _MOST)


@functools.cache
def configure_copy_threads() -> None:
    lib.shmc_set_copy_threads(copy_threads())
