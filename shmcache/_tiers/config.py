"""Which tiers a daemon runs, and how much memory that takes."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from pathlib import Path

from shmcache._tiers.disk.store import max_records
from shmcache._tiers.remote.url import RemoteUrl
from shmcache._util.procfs import mount_of
from shmcache.errors import ShmCacheError

MIN_DISK_BYTES = 1 << 20

# Each thread's fixed buffers and each pipeline's copies, with room to spare.
_DISK_BUFFER_BYTES = 64 << 20
_REMOTE_BUFFER_BYTES = 128 << 20
INDEX_BYTES_PER_RECORD = 768


@dataclass(frozen=True)
class TierConfig:
    """The daemon's `--disk`, `--disk-size` and `--remote`. Raises `ValueError` if they are bad."""

    disk: str | None = None
    disk_size: int | None = None
    remote: str | None = field(default=None, repr=False)  # It may hold a password.
    url: RemoteUrl | None = field(default=None, init=False)

    def __post_init__(self) -> None:
        if (self.disk is None) != (self.disk_size is None):
            raise ValueError("--disk and --disk-size go together. Give both, or neither.")
        if self.disk is not None and (not self.disk.strip() or "\0" in self.disk):
            raise ValueError("--disk must name a directory.")
        if self.disk_size is not None and self.disk_size < MIN_DISK_BYTES:
            raise ValueError(
                f"--disk-size is {self.disk_size} bytes, but must be at least 1 MiB. "
                "Give it a unit, as in 500GiB."
            )
        if self.remote is not None:
            object.__setattr__(self, "url", RemoteUrl.parse(self.remote))

    def check(self) -> None:
        """Raises `ShmCacheError` for what would stop a tier. Changes nothing, and is quick."""
        if self.folder is None:
            return
        existing = _nearest(self.folder)
        if not existing.is_dir() or not os.access(existing, os.W_OK | os.X_OK):
            cause = "writable" if existing.is_dir() else "a directory"
            raise ShmCacheError(
                f"cannot use {self.folder} as the disk tier: {existing} is not {cause}. "
                "Give --disk a directory that this user can write to."
            )

    @property
    def folder(self) -> Path | None:
        return None if self.disk is None else Path(os.path.expanduser(self.disk)).absolute()

    @property
    def memory_bytes(self) -> int:
        """The most memory that these tiers add to the daemon, whatever the traffic."""
        total = _REMOTE_BUFFER_BYTES if self.url else 0
        if self.folder is not None and self.disk_size is not None:
            total += _DISK_BUFFER_BYTES + max_records(self.disk_size) * INDEX_BYTES_PER_RECORD
            if _is_in_memory(self.folder):
                total += self.disk_size
        return total


def _nearest(folder: Path) -> Path:
    """`folder`, or the last part of the way to it that exists."""
    return next(path for path in (folder, *folder.parents) if os.path.exists(path))


def _is_in_memory(folder: Path) -> bool:
    mount = mount_of(str(_nearest(folder)))
    return mount is not None and mount.kind in ("tmpfs", "ramfs")
