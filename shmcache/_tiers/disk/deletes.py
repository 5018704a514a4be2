"""Deletes, and the notes that carry one to a drive which cannot do it at once.

A drive may be left out, hang, refuse to remove a file, or not have listed its files yet. The
record's name is then noted on every drive that works, and the next daemon applies those notes to
all its drives. They are dropped once every drive has caught up. A delete that no drive can note
becomes a clear of its namespace.
"""

from __future__ import annotations

import threading
from collections.abc import Sequence

from shmcache._pool.tier.disk_index import StampOf
from shmcache._pool.tier.requests import scope_of
from shmcache._tiers.counters import TierCounters
from shmcache._tiers.disk.drive import Drive
from shmcache._tiers.disk.folders import try_each
from shmcache._tiers.record import DeleteNotKept, Keyspace


class Deletes:
    """It must be made before the drives' stores start. Any thread may use it."""

    def __init__(self, drives: Sequence[Drive], counters: TierCounters, *, is_whole: bool) -> None:
        self._drives, self._counters, self._is_whole = drives, counters, is_whole
        self._lock = threading.Lock()
        # The scope and the stamp of each name that waits for such a clear.
        self._unnoted: dict[bytes, tuple[int, int]] = {}
        noted = {name for drive in drives for name in drive.folder.deleted}
        self._has_notes = bool(noted)
        for drive in drives:
            drive.store.deleted.update(noted)

    def delete(self, keyspace: Keyspace, key: bytes) -> None:
        """Raises `DeleteNotKept` if the record may be left, and no drive can note that."""
        name = keyspace.name(key)
        records = {drive: drive.store.condemn(name, is_deleted=True) for drive in self._drives}
        failures = try_each(self._drives, lambda drive: drive.store.remove(name, records[drive]))
        for error in failures:
            self._counters.fail(f"cannot delete in {error.filename}: {error.strerror}")
        if self._is_whole and not any(name in drive.store.deleted for drive in self._drives):
            return
        with self._lock:
            self._has_notes = True
            failures = try_each(self._drives, lambda drive: drive.folder.note_deleted(name))
        if len(failures) == len(self._drives):
            self._unnoted[name] = scope_of(keyspace.namespace), keyspace.stamp
            where, cause = failures[0].filename, failures[0].strerror
            raise DeleteNotKept(f"cannot note a delete in {where}: {cause}")

    def forget_cleared(self, stamp_of: StampOf) -> None:
        """Drops the names that have no note, once every store has a table that voids them.

        The notes are bounded, so this bounds the names that a hung drive collects.
        """
        for name, (scope, stamp) in self._unnoted.copy().items():
            if stamp_of(scope) > stamp:
                del self._unnoted[name]
                for drive in self._drives:
                    drive.store.forget_deleted(name)

    def forget_if_done(self) -> None:
        if self._has_notes and self._is_whole and self._lock.acquire(blocking=False):
            try:
                if not any(drive.store.deleted for drive in self._drives):
                    failures = try_each(self._drives, lambda drive: drive.folder.forget_deleted())
                    self._has_notes = bool(failures)
            finally:
                self._lock.release()
