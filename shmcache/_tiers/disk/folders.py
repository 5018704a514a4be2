"""The drives' directories as the clears see them: one table, of which each drive has a copy.

A drive may be missing at any start, so each must know by itself what was cleared. A call goes to
every drive even if one of them fails.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path

from shmcache._pool.tier.area import Stamp
from shmcache._tiers.clear_table import ClearTable
from shmcache._tiers.disk.drive import Drive


class ClearFiles:
    """The files that a client has left on the drives for one clear."""

    def __init__(self) -> None:
        self.paths: dict[Drive, Path] = {}

    def unlink(self, *, missing_ok: bool) -> None:
        _on_each(self.paths, lambda drive: self.paths[drive].unlink(missing_ok=missing_ok))


class Folders:
    """The methods are those of `DiskFolder`, and only one thread calls them."""

    def __init__(self, drives: Sequence[Drive]) -> None:
        self._drives = drives
        self.path = drives[0].folder.path

    @property
    def stamps(self) -> dict[int, Stamp]:
        table = ClearTable({})
        for drive in self._drives:
            table.merge_copy(drive.folder.stamps)
        return table.rows()

    def oldest_retirement(self) -> float:
        """The least `retired_at` that the table of any drive with records had at the start."""
        folders = (drive.folder for drive in self._drives if not drive.folder.is_new)
        return min((ClearTable(folder.stamps).retired_at for folder in folders), default=math.inf)

    def save(self, stamps: Mapping[int, Stamp]) -> None:
        """Raises `OSError`, with the directory as its file name, if any drive lacks the table."""
        behind = [drive for drive in self._drives if not drive.folder.has_saved(stamps)]
        _on_each(behind, lambda drive: drive.folder.save(stamps))

    def verify(self) -> None:
        self._look(lambda drive: drive.folder.verify())

    def pending_clears(self) -> dict[int, ClearFiles]:
        found: dict[int, ClearFiles] = {}

        def collect(drive: Drive) -> None:
            for scope, path in drive.folder.pending_clears().items():
                found.setdefault(scope, ClearFiles()).paths[drive] = path

        self._look(collect)
        return dict(found)

    def _look(self, errand: Callable[[Drive], object]) -> None:
        """Raises `OSError` only if no drive can be read. The others have what one of them has."""
        failures = try_each(self._drives, errand)
        if len(failures) == len(self._drives):
            raise failures[0]


def _on_each(drives: Iterable[Drive], errand: Callable[[Drive], object]) -> None:
    if failures := try_each(drives, errand):
        raise failures[0]


def try_each(drives: Iterable[Drive], errand: Callable[[Drive], object]) -> list[OSError]:
    failures = []
    for drive in drives:
        try:
            drive.call(partial(errand, drive))
        except OSError as error:
            failures.append(OSError(error.errno, error.strerror, str(drive.folder.path)))
    return failures
