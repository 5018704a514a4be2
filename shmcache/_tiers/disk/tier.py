"""The disk tier: one file for each record, on one or more drives of a fixed size.

A file is written under a temporary name and renamed once the chunk's read is proven good. Nothing
is synced, because after a power cut the checksum tells what arrived.

A chunk goes to the drive of its parent, so that a failed drive leaves the other drives' prompts
whole. A chunk that begins a prompt, or branches off one, goes to the drive whose turn it is.
"""

from __future__ import annotations

import copy
import time
from collections.abc import Iterable, Iterator, Sequence
from functools import partial

from shmcache._pool.tier.chunks import NO_PARENT, Outgoing
from shmcache._pool.tier.disk_index import ROOT, StampOf, Stored
from shmcache._pool.tier.requests import scope_of
from shmcache._tiers.base import Reserve
from shmcache._tiers.counters import TierCounters
from shmcache._tiers.disk.deletes import Deletes
from shmcache._tiers.disk.drive import Drive
from shmcache._tiers.disk.folders import Folders
from shmcache._tiers.disk.load import PrefixLoad
from shmcache._tiers.disk.record_file import largest_file
from shmcache._tiers.jobs import Jobs
from shmcache._tiers.record import Keyspace


class DiskTier:
    renew_seconds = 10.0
    hit_seconds = 0.0

    def __init__(
        self, drives: Sequence[Drive], threads: int, counters: TierCounters, *, is_whole: bool
    ) -> None:
        """Each drive has `threads` threads for reading, and as many for writing.

        `is_whole` is false if a drive has been left out.
        """
        self.drives, self.counters = drives, counters
        self.folder = Folders(drives)
        self.deletes = Deletes(drives, counters, is_whole=is_whole)
        self.lanes = len(drives)
        self._threads = threads

    @property
    def available(self) -> bool:
        return not all(drive.is_hung() for drive in self.drives)

    @property
    def writable(self) -> bool:
        """Writing waits until each drive that works knows what it holds."""
        loading = [drive for drive in self.drives if not drive.store.loaded.is_set()]
        return bool(self._writable_drives()) and all(drive.is_suspect() for drive in loading)

    def tend(self, drive: Drive) -> bool:
        """One step of a drive's work in the background. True if more is due."""
        try:
            with drive.doing_io():
                return drive.store.tend()
        finally:
            self.publish_size()

    def purge(self, stamp_of: StampOf, *, has_tenants: bool) -> None:
        for drive in self.drives:
            drive.store.purge(stamp_of, has_tenants=has_tenants)
        self.deletes.forget_cleared(stamp_of)

    def has_erased(self, scope: int, stamp: int) -> bool:
        """Whether no drive has a file left that this clear has put out of reach."""
        return all(drive.store.erased(scope) >= stamp for drive in self.drives)

    def is_erasing(self, *, has_clears: bool) -> bool:
        """A drive that is being listed may hide files to erase only after a clear or a delete."""
        stores = (drive.store for drive in self.drives)
        return any(store.is_erasing() for store in stores if has_clears or store.deleted)

    def touch(self, keyspace: Keyspace, keys: Sequence[bytes]) -> list[bool | None]:
        names, existing = [keyspace.name(key) for key in keys], set()
        for drive in self.drives:
            if here := list(filter(drive.store.get, names)):
                try:
                    existing.update(drive.touch(here))
                except OSError as error:
                    self.counters.fail(f"cannot renew in {drive.folder.path}: {error.strerror}")
        return [name in existing for name in names]

    def may_have(self, keyspace: Keyspace, key: bytes) -> bool:
        return self._find(keyspace.name(key)) is not None

    def remove(self, keyspace: Keyspace, key: bytes) -> None:
        try:
            self.deletes.delete(keyspace, key)
        finally:
            self.publish_size()

    def _find(self, name: bytes) -> tuple[Drive, Stored] | None:
        for drive in self.drives:
            if (record := drive.store.get(name)) and not drive.is_hung():
                return drive, record
        return None

    def _writable_drives(self) -> list[Drive]:
        return [d for d in self.drives if d.store.loaded.is_set() and not d.is_hung()]

    def publish_size(self) -> None:
        self.counters.set_stored(sum(drive.store.total_bytes for drive in self.drives))

    # Writing

    def write(self, keyspace: Keyspace, chunks: Iterable[Outgoing], compress: bool) -> None:
        scope, left_out = scope_of(keyspace.namespace), set()
        ends: dict[bytes, Drive] = {}  # The records of this call that have no child yet.
        try:
            with Jobs(self.lanes * (self._threads + 2)) as jobs:
                for chunk in chunks:
                    key, parent, origin = chunk.source.key, chunk.source.parent, chunk.source.origin
                    above = ROOT if parent == NO_PARENT else keyspace.name(parent)
                    size, now = largest_file(len(chunk.data), packed=compress), time.time_ns()
                    record = Stored(
                        keyspace.name(key),
                        above,
                        scope,
                        keyspace.stamp,
                        now,
                        size,
                        *origin,
                        keyspace.tenant_stamp(origin.tenant),
                    )
                    jobs.wait_for_room()
                    home = ends.pop(above, None)
                    # Nobody could use a chunk whose parent was left out.
                    if parent not in left_out and (place := self._place(record, home, jobs)):
                        drive, victims = place
                        ends[record.name] = drive
                        if drive is not home:  # The rest of the prompt will follow.
                            drive.given_bytes += chunk.source.run_bytes
                        save = partial(drive.save, keyspace, chunk, record, victims, compress)
                        jobs.add(drive.writers.submit(save), drive.is_hung)
                        continue
                    left_out.add(key)
                    chunk.refused = not any(
                        drive.store.in_shortage or drive.is_hung() for drive in self.drives
                    )
                    chunk.abandon()
        finally:
            for drive in self.drives:
                drive.store.drop_reservations()
            self.publish_size()

    def _place(
        self, record: Stored, parents_drive: Drive | None, jobs: Jobs
    ) -> tuple[Drive, list[Stored]] | None:
        """Reserves room on the best drive that has any. Gives the drive, and what it evicted."""
        for drive in self._ranked(record, parents_drive):
            if (victims := drive.store.reserve(record)) is None:
                # A write that is under way has reserved more than its compressed record will take.
                jobs.wait_for_all()
                if (victims := drive.store.reserve(record)) is None:
                    continue
            for other in self.drives:
                if other is not drive:
                    other.store.condemn(record.name)
            return drive, victims
        return None

    def _ranked(self, record: Stored, parents_drive: Drive | None) -> list[Drive]:
        def rank(drive: Drive) -> tuple[bool, bool, bool, float]:
            store = drive.store
            continues = drive is parents_drive or (
                store.is_leaf(record.parent) and not store.has_reserved_child(record.parent)
            )
            turn = (store.bytes_at_start + drive.given_bytes) / drive.size
            return drive.is_suspect(), not store.get(record.name), not continues, turn

        drives = self._writable_drives()
        return sorted(drives, key=rank) if len(drives) > 1 else drives

    # Reading

    def for_background(self, threads: int, counters: TierCounters) -> DiskTier:
        """The same drives, for reads that take fewer threads and are counted apart."""
        other = copy.copy(self)
        other._threads, other.counters = threads, counters
        return other

    def read(self, keyspace: Keyspace, keys: Sequence[bytes], reserve: Reserve) -> None:
        for guess in (True, False):
            load = PrefixLoad(keyspace, reserve, self.counters, guess=guess)
            load.run(self._leading_records(keyspace, keys), self._threads + 2)
            if not load.guessed_wrong:
                return

    def _leading_records(
        self, keyspace: Keyspace, keys: Sequence[bytes]
    ) -> Iterator[tuple[bytes, Drive, Stored]]:
        for key in keys:
            if not (found := self._find(keyspace.name(key))):
                return
            yield key, *found
