"""Which tiers a daemon runs, and how many threads and how much memory that takes."""

from __future__ import annotations

import contextlib
import itertools
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from shmcache._pool.copy_threads import usable_cpus
from shmcache._pool.tier.area import MAX_FOLDERS_BYTES
from shmcache._tiers.compression import Mode
from shmcache._tiers.disk.first_calls import ask_each, has_worked, no_answer_from
from shmcache._tiers.disk.store import max_records
from shmcache._tiers.remote.url import RemoteUrl
from shmcache._util.procfs import mount_of
from shmcache._util.sizes import MIB
from shmcache.errors import ShmCacheError

MIN_DISK_BYTES = MIB

# A drive needs several records under way, so that one's checksum and codec overlap the others' I/O.
_DRIVE_THREADS = 8, 32
# While one sender waits for its replies, another packs and sends, so the server is never idle.
_SENDERS = 3, 16

# The writer's tables and each thread's fixed buffers, with room to spare.
_DISK_BYTES, _DRIVE_THREAD_BYTES = 16 * MIB, 3 * MIB
_REMOTE_BYTES, _SENDER_BYTES = 110 * MIB, 6 * MIB
INDEX_BYTES_PER_RECORD = 224  # A row for the record, and one for its parent if that is absent.


class _Place(NamedTuple):
    real_path: str
    is_in_memory: bool


@dataclass(frozen=True)
class TierConfig:
    """The daemon's settings for its tiers. Raises `ValueError` if they are bad.

    Attributes:
        disk: A directory, or one for each drive.
        disk_size: The size of every drive, or one for each.
        warm: Whether to refill a new pool from the disk.
        drives: Each directory, with its size.
    """

    disk: str | Sequence[str] | None = None
    disk_size: int | Sequence[int] | None = None
    remote: str | None = field(default=None, repr=False)  # It may hold a password.
    disk_compression: Mode = "auto"
    remote_compression: Mode = "auto"
    cores: int = field(default_factory=usable_cpus)
    warm: bool = True
    url: RemoteUrl | None = field(default=None, init=False)
    drives: dict[Path, int] = field(default_factory=dict, init=False)
    # This lacks the drives that did not answer.
    _places: dict[Path, _Place] = field(default_factory=dict, init=False, repr=False)

    def __post_init__(self) -> None:
        names = [self.disk] if isinstance(self.disk, str) else list(self.disk or ())
        sizes = [self.disk_size] if isinstance(self.disk_size, int) else list(self.disk_size or ())
        if bool(names) != bool(sizes):
            raise ValueError("--disk and --disk-size go together. Give both, or neither.")
        if len(sizes) > 1 and len(sizes) != len(names):
            raise ValueError(
                f"there are {len(sizes)} of --disk-size, but {len(names)} of --disk. "
                "Give one size for each directory, or one that holds for each of them."
            )
        if min(sizes, default=MIN_DISK_BYTES) < MIN_DISK_BYTES:
            raise ValueError(
                f"--disk-size is {min(sizes)} bytes, but must be at least 1 MiB. "
                "Give it a unit, as in 500GiB."
            )
        self.drives.update(zip(_folders(names), itertools.cycle(sizes)))
        self._places.update(_places_of(list(self.drives)))
        if self.remote is not None:
            object.__setattr__(self, "url", RemoteUrl.parse(self.remote))

    def check(self) -> None:
        """Raises `ShmCacheError` if no drive can be used. Changes nothing."""
        answers = ask_each(self._places, self.check_drive)
        if self.drives and not any(map(has_worked, answers.values())):
            first = next(iter(self.drives))
            if first in answers and answers[first].done():
                answers[first].result()
            raise ShmCacheError(no_answer_from(first))

    def check_drive(self, folder: Path) -> None:
        """Raises `ShmCacheError` if a quick look shows that `folder` cannot be used."""
        if folder not in self._places:
            raise ShmCacheError(no_answer_from(folder))
        existing = _nearest(folder)
        if not (os.path.isdir(existing) and os.access(existing, os.W_OK | os.X_OK)):
            cause = "writable" if os.path.isdir(existing) else "a directory"
            raise ShmCacheError(
                f"cannot use {folder} as the disk tier: {existing} is not {cause}. "
                "Give --disk a directory that this user can write to."
            )

    @property
    def drive_threads(self) -> int:
        """How many threads write to each drive. As many read from it."""
        return _within(_DRIVE_THREADS, self.cores // max(1, len(self.drives)))

    @property
    def senders(self) -> int:
        return _within(_SENDERS, self.cores)

    @property
    def memory_bytes(self) -> int:
        """The most memory that these tiers add to the daemon, whatever the traffic."""
        total = _REMOTE_BYTES + self.senders * _SENDER_BYTES if self.url else 0
        total += _DISK_BYTES if self.drives else 0
        for folder, size in self.drives.items():
            total += 2 * self.drive_threads * _DRIVE_THREAD_BYTES
            total += max_records(size) * INDEX_BYTES_PER_RECORD
            total += size if folder in self._places and self._places[folder].is_in_memory else 0
        return total

    def memory_in_files(self) -> int:
        """The part of `memory_bytes` that an earlier daemon's records on a tmpfs hold already."""
        folders = (folder for folder, place in self._places.items() if place.is_in_memory)
        return sum(min(_record_bytes(folder), self.drives[folder]) for folder in folders)


def _record_bytes(folder: Path) -> int:
    total = 0
    with contextlib.suppress(OSError):
        for records in folder.glob("records-*"):
            with os.scandir(records) as files:
                total += sum(file.stat(follow_symlinks=False).st_blocks for file in files) * 512
    return total


def _folders(names: Sequence[str]) -> list[Path]:
    if any(not name.strip() or "\0" in name or "\n" in name for name in names):
        raise ValueError("--disk must name a directory.")
    folders = [Path(os.path.expanduser(name)).absolute() for name in names]
    _refuse_repeats(folders)
    if sum(len(os.fsencode(folder)) + 1 for folder in folders) > MAX_FOLDERS_BYTES:
        raise ValueError(f"the paths of --disk must have under {MAX_FOLDERS_BYTES} bytes in all.")
    return folders


def _within(limits: tuple[int, int], number: int) -> int:
    return min(max(limits[0], number), limits[1])


def _nearest(folder: Path) -> Path:
    """`folder`, or the last part of the way to it that exists."""
    return next(path for path in (folder, *folder.parents) if os.path.exists(path))


def _places_of(folders: Sequence[Path]) -> dict[Path, _Place]:
    answers = ask_each(folders, _place_of).items()
    places = {folder: answer.result() for folder, answer in answers if has_worked(answer)}
    _refuse_repeats([Path(place.real_path) for place in places.values()])
    return places


def _place_of(folder: Path) -> _Place:
    mount = mount_of(str(_nearest(folder)))
    return _Place(os.path.realpath(folder), mount is not None and mount.kind in ("tmpfs", "ramfs"))


def _refuse_repeats(folders: Sequence[Path]) -> None:
    for one, other in itertools.combinations(folders, 2):
        if one == other:
            raise ValueError(f"--disk names the directory {other} twice. Give each drive once.")
