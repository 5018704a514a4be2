"""One drive's record files and their index, kept within the drive's size."""

from __future__ import annotations

import contextlib
import errno
import itertools
import math
import os
import secrets
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from shmcache._pool.tier.disk_index import (
    CONDEMNED,
    DiskIndex,
    FileNames,
    Rows,
    StampOf,
    Stored,
    cleared_among,
    records_in,
)
from shmcache._tiers.counters import TierCounters
from shmcache._tiers.disk.folder import MAX_TABLE_BYTES, DiskFolder
from shmcache._tiers.disk.index_file import IndexFile
from shmcache._tiers.disk.record_file import BLOCK
from shmcache._tiers.disk.review import ROWS_PER_SLICE, Review

# A record's entry in the directory, its row in the index file, and a row for an absent parent.
_OVERHEAD_PER_RECORD = 384
_SHORTAGE_SECONDS = 2.0
_SAVE_SECONDS = 5.0
_RELIST_SECONDS = 1.0, 60.0  # The first and the longest pause after a file could not be removed.
_FILES_PER_STEP = 2048
_REMOVALS_PER_STEP = 256


def max_records(size: int) -> int:
    """This bounds the index's memory. Chunks of KV take megabytes, and never get this far."""
    return min(max(size >> 19, 1 << 16), size >> 13, 1 << 22)


class DiskStore:
    """Adds, finds and evicts record files.

    It is thread-safe, but only the writer calls `reserve` and `drop_reservations`, and only one
    thread calls `tend`. The queries, `reserve` and `condemn` do no I/O.

    A write first reserves its bytes, and enters the index only when its file is in place. So the
    record that it replaces stays readable until then, and stays for good if the write fails.

    Attributes:
        loaded: Set once the size of the files is known, so that writes may begin.
        listed: Set once the index has been compared with the directory.
        bytes_at_start: The size of the files at the time of `loaded`.
        has_work: Set when `tend` should be called soon.
        deleted: The names of deleted records whose files may still be there.
        erased: The last table of clears whose records' files are all gone.
    """

    def __init__(
        self,
        folder: DiskFolder,
        size: int,
        counters: TierCounters,
        note_progress: Callable[[], None],
        max_age: int,
    ) -> None:
        """`note_progress` is called during long work, so that it is not taken for a hang."""
        self._note_progress = note_progress
        self.loaded, self.listed = threading.Event(), threading.Event()
        self.has_work = threading.Event()
        self.bytes_at_start = 0
        self._folder, self._counters = folder, counters
        self._max_records = max_records(size)
        overhead = 2 * MAX_TABLE_BYTES + 6 * BLOCK + self._max_records * _OVERHEAD_PER_RECORD
        self._limit = size - overhead
        self._lock = threading.Lock()
        self._index = DiskIndex()
        self._reserved: dict[bytes, Stored] = {}
        self.deleted: set[bytes] = set()
        self.erased: StampOf = lambda scope: 0
        self._review = Review(lambda: self._index, self._lock, self.path_of, note_progress, max_age)
        self._index_file = IndexFile(folder, self._lock, counters, note_progress)
        # The directory is listed at the start, and again to find a file that could not be removed.
        self._listing: Iterator[bool] | None = None
        self._listing_due, self._listing_pause = 0.0, _RELIST_SECONDS[0]
        self._is_listing = False
        self._next_save = 0.0
        self._suffix, self._serial = ".new", itertools.count()
        # When the file system is full, the tier keeps to the bytes that it has for a while.
        self._shortage_limit, self._shortage_until = 0, 0.0
        self._evicted_in_shortage: set[bytes] = set()  # The reservations that did so.
        self._eviction_helps = True

    @property
    def total_bytes(self) -> int:
        return self._index.total_bytes

    @property
    def changes(self) -> int:
        """A number that differs after any change to the index."""
        return self._index.changes

    def get(self, name: bytes) -> Stored | None:
        with self._lock:
            record = self._index.get(name)
        return record if record and record.used != CONDEMNED else None

    def holds(self, names: bytes) -> bytearray:
        with self._lock:
            return self._index.holds(names)

    def is_leaf(self, name: bytes) -> bool:
        with self._lock:
            return self._index.is_leaf(name)

    def has_reserved_child(self, name: bytes) -> bool:
        with self._lock:
            return any(record.parent == name for record in self._reserved.values())

    def is_erasing(self) -> bool:
        """Whether files of cleared or deleted records may be left."""
        is_reviewed = self._review.applied is self._review.stamp_of
        return not is_reviewed or self._has_condemned() or not self._knows_all_files()

    def seconds_until_due(self) -> float:
        """How soon `tend` must be called, even if `has_work` is not set."""
        return min(self._review.ages_due, self._listing_due) - time.monotonic()

    def _has_condemned(self) -> bool:
        with self._lock:
            oldest = self._index.victim()
        return oldest is not None and oldest.used == CONDEMNED

    def _knows_all_files(self) -> bool:
        return self._listing_due == math.inf and not self._is_listing

    def slices(self) -> Iterator[Rows]:
        """Copies of the index's rows, a part at a time."""
        for start in range(0, self._index.row_count, ROWS_PER_SLICE):
            with self._lock:
                rows = self._index.rows(start, ROWS_PER_SLICE)
            yield rows

    def path_of(self, file_name: str) -> str:
        return f"{self._folder.records}/{file_name}"

    def touch(self, name: bytes) -> bool:
        if (record := self.get(name)) is None:
            return False
        try:
            # This finds a lost file, and keeps the order of eviction if the index file is lost.
            os.utime(self.path_of(record.file_name))
        except FileNotFoundError:
            self.drop(record)
        self._note_progress()
        with self._lock:
            current = self._index.get(name)
            if current is None or current.used == CONDEMNED:
                return False
            return self._index.set_used(name, time.time_ns())

    # Removing

    def purge(self, stamp_of: StampOf, *, has_tenants: bool) -> None:
        """Has `tend` delete the files that a clear has put out of reach."""
        self._review.purge(stamp_of, has_tenants=has_tenants)
        self.has_work.set()

    def condemn(self, name: bytes, *, is_deleted: bool = False) -> Stored | None:
        """Has `tend` delete the record, and returns it. A write under way comes to nothing."""
        with self._lock:
            self._reserved.pop(name, None)
            if is_deleted:
                self.deleted.add(name)
            if self._index.set_used(name, CONDEMNED):
                self.has_work.set()
            return self._index.get(name)

    def remove(self, name: bytes, record: Stored | None) -> None:
        """Deletes a condemned record's file now. It stays in `deleted` unless that is sure."""
        if record:
            self.drop(record)
        with self._lock:
            (self.deleted.discard if self._knows_all_files() else self.deleted.add)(name)

    def forget_deleted(self, name: bytes) -> None:
        """For a name that a table given to `purge` has put out of reach."""
        with self._lock:
            self.deleted.discard(name)

    def drop(self, record: Stored) -> None:
        with self._lock:
            # It may have been written anew since, under another parent and so another file name.
            record = self._index.pop(record.name) or record
            self._reserved.pop(record.name, None)
        self.unlink(record.file_name)

    def unlink(self, file_name: str) -> None:
        try:
            os.unlink(self.path_of(file_name))
        except FileNotFoundError:
            pass
        except OSError as error:
            self._counters.fail(f"cannot remove {self.path_of(file_name)}: {error.strerror}")
            if self._listing_due == math.inf and error.errno != errno.EISDIR:
                self._listing_due = time.monotonic() + self._listing_pause
                self._listing_pause = min(2 * self._listing_pause, _RELIST_SECONDS[1])
                self.has_work.set()
        self._note_progress()

    # Writing

    @property
    def in_shortage(self) -> bool:
        """Whether the file system was full a moment ago."""
        return time.monotonic() < self._shortage_until

    def temporary_name(self) -> str:
        return f"{next(self._serial)}{self._suffix}"

    def reserve(self, record: Stored) -> list[Stored] | None:
        """Makes room for a record of at most `record.size` bytes, or gives None if there is none.

        Returns the records that it has evicted, which the caller must pass to `recycle`.
        """
        in_shortage = self.in_shortage
        limit = self._shortage_limit if in_shortage else self._limit
        with self._lock:
            hopeless = record.size > limit or (in_shortage and not self._eviction_helps)
            if hopeless or record.name in self._reserved:
                return None
            coming = [*self._reserved.values(), record]
            nbytes = limit - sum(other.size for other in coming)
            spare = {name for other in coming for name in (other.name, other.parent)}
            victims: list[Stored] = []
            while self._exceeds(nbytes, self._max_records - len(coming)):
                if (victim := self._index.victim(spare)) is None:
                    for victim in victims:
                        self._index.add(victim)
                    return None
                self._index.pop(victim.name)
                victims.append(victim)
            self._reserved[record.name] = record
            if in_shortage:
                self._evicted_in_shortage.add(record.name)
            return victims

    def recycle(self, victims: Sequence[Stored], temporary: str) -> None:
        """Removes the victims' files, but keeps one under the name `temporary`, to be overwritten.

        Freeing a file's blocks can take as long as writing them. Whoever still reads the victim
        finds that it fails its checksum.
        """
        for victim in victims[1:]:
            self.unlink(victim.file_name)
        for victim in victims[:1]:
            try:
                os.rename(self.path_of(victim.file_name), self.path_of(temporary))
            except OSError:  # A full file system may have no room for the new name.
                self.unlink(victim.file_name)

    def publish(self, record: Stored, temporary: str, size: int) -> bool:
        """Gives a reserved record's file its name. False if the record was cancelled meanwhile."""
        os.rename(self.path_of(temporary), self.path_of(record.file_name))
        with self._lock:
            wanted = self._reserved.pop(record.name, None) is not None
            wanted &= not record.is_cleared(self._review.stamp_of)
            old = self._index.pop(record.name)
            if wanted:
                self._index.add(record._replace(size=size))
            self._eviction_helps |= record.name not in self._evicted_in_shortage
        if old and old.parent != record.parent:
            self.unlink(old.file_name)
        if not wanted:
            self.unlink(record.file_name)
        return wanted

    def release(self, record: Stored, *, disk_is_full: bool) -> None:
        """Gives back the reservation of a write that failed."""
        with self._lock:
            self._reserved.pop(record.name, None)
            if disk_is_full:
                self._shortage_limit = self._index.total_bytes
                self._shortage_until = time.monotonic() + _SHORTAGE_SECONDS
                # If another program takes all that we free, evicting would only empty the tier.
                self._eviction_helps &= record.name not in self._evicted_in_shortage

    def drop_reservations(self) -> None:
        """For the end of a batch, when no write is under way."""
        with self._lock:
            self._reserved.clear()
            self._evicted_in_shortage.clear()

    def _exceeds(self, nbytes: int, records: int) -> bool:
        return self._index.total_bytes > nbytes or len(self._index) > records

    # Work in the background

    def tend(self) -> bool:
        """Does a slice of the start-up and of the removals, and saves. True if more is due."""
        self.has_work.clear()
        if self._is_listing or time.monotonic() >= self._listing_due:
            # A generator that has raised is over, so the listing then begins again.
            listing, self._listing = self._listing or self._start(), None
            if next(listing, False):
                self._listing = listing
        with self._lock:
            deleted = set() if self._is_listing else self.deleted.copy()
        has_more = self._review.step() | self._remove_some() | self._is_listing
        if not self._has_condemned() and self._knows_all_files():
            self._listing_pause, self.erased = (
                _RELIST_SECONDS[0],
                self._review.applied or self.erased,
            )
            with self._lock:
                self.deleted -= deleted
        if time.monotonic() >= self._next_save:
            self.save_index()
        return has_more

    def save_index(self) -> None:
        if self.loaded.is_set():
            self._next_save = time.monotonic() + _SAVE_SECONDS
            self._index_file.save(self._index)

    def _remove_some(self, *, to_fit: bool = False) -> bool:
        """Removes condemned records, and others `to_fit` the size. True if more may be left."""
        for _ in range(_REMOVALS_PER_STEP):
            with self._lock:
                victim = self._index.victim()
                too_full = to_fit and self._exceeds(self._limit, self._max_records)
                if victim is None or not (too_full or victim.used == CONDEMNED):
                    return False
                self._index.pop(victim.name)
            self.unlink(victim.file_name)
        return True

    def _start(self) -> Iterator[bool]:
        """Loads the index file, and then corrects the index from the directory.

        With no usable index file, chunks become readable as they are found, and writing starts when
        the listing ends. Each file beyond `max_records` briefly takes about 100 bytes of memory.
        """
        self._is_listing, self._listing_due = True, math.inf
        self._suffix = f"-{secrets.token_hex(4)}.new"  # Earlier unfinished files become strays.
        add = partial(self._add_found, unconfirmed=True)
        if not self.loaded.is_set() and self._index_file.read(add):
            if not self._exceeds(self._limit, self._max_records):
                self._finish_loading()
            yield True
        self._folder.remove_outdated(self._note_progress)
        yield from self._list()
        with self._lock:
            self._index.remove_unconfirmed()
        while self._exceeds(self._limit, self._max_records) and self._remove_some(to_fit=True):
            yield True
        if self._index.row_count > 2 * self._max_records + ROWS_PER_SLICE:
            with self._lock:  # The files took this memory before the drive's size was lowered.
                self._index = self._index.compacted(ROWS_PER_SLICE)
        if not self.listed.is_set():
            self._folder.warn_of_shortage(self._limit, self._index.total_bytes)
        if not self.loaded.is_set():
            self._finish_loading()
        self._review.begin_headers()
        self._is_listing = False
        self.listed.set()

    def _finish_loading(self) -> None:
        self.bytes_at_start = self.total_bytes
        self._next_save = time.monotonic() + _SAVE_SECONDS
        self.loaded.set()

    def _list(self) -> Iterator[bool]:
        """Any error but a missing file is raised, since it says nothing against the record."""
        with contextlib.ExitStack() as held:
            try:
                files = held.enter_context(os.scandir(os.fsencode(self._folder.records)))
                folder = os.open(self._folder.records, os.O_RDONLY | os.O_DIRECTORY)
            except FileNotFoundError:
                return
            held.callback(os.close, folder)
            while names := [file.name for file in itertools.islice(files, _FILES_PER_STEP)]:
                self._take_in(FileNames(names), folder)
                yield True

    def _take_in(self, found: FileNames, folder: int) -> None:
        for file_name in found.strays:
            if not file_name.endswith(self._suffix):  # An earlier daemon never finished it.
                self.unlink(file_name)
        with self._lock:
            self._index.confirm(found.rows)
        found.stat(folder)
        self._add_found(found.rows)
        # A crash can leave one key under two parents. The newer file is the right one.
        for record in records_in(found.rows):
            with self._lock:
                twin = self._index.get(record.name)
                if twin is None or twin.parent == record.parent:
                    continue
                if record.used > twin.used != CONDEMNED:
                    self._index.pop(twin.name)
                    self._index.add(record)
                    record = twin
            self.unlink(record.file_name)

    def _add_found(self, rows: Rows, *, unconfirmed: bool = False) -> None:
        with self._lock:
            rows["used"][cleared_among(rows, self._review.stamp_of)] = CONDEMNED
            if self.deleted:
                names = rows["name"].tolist()
                rows["used"][[name in self.deleted for name in names]] = CONDEMNED
            self._index.add_rows(rows, unconfirmed=unconfirmed)
