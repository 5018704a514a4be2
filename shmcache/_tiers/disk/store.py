"""The record files and their index, kept within the disk tier's size."""

from __future__ import annotations

import contextlib
import logging
import os
import shutil
import threading
import time
from collections.abc import Callable, Iterable, Iterator

from shmcache._tiers.counters import TierCounters
from shmcache._tiers.disk.folder import MAX_TABLE_BYTES, DiskFolder
from shmcache._tiers.disk.index import DiskIndex, Stored
from shmcache._tiers.disk.record_file import BLOCK
from shmcache._tiers.disk.recovery import choose_survivors, list_records, short_name
from shmcache._util.sizes import format_size

log = logging.getLogger(__name__)

_DIRECTORY_ENTRY_BYTES = 256
_SHORTAGE_SECONDS = 2.0


def max_records(size: int) -> int:
    """This bounds the index's memory. Chunks of KV take megabytes, and never get this far."""
    return min(max(size >> 19, 1 << 16), size >> 13, 1 << 22)


class DiskStore:
    """Adds, finds and evicts record files.

    It is thread-safe, but only the writer calls `prepare`, `reserve` and `drop_reservations`.

    A write first reserves its bytes, and enters the index only when its file is in place. So the
    record that it replaces stays readable until then, and stays for good if the write fails.
    """

    def __init__(self, folder: DiskFolder, size: int, counters: TierCounters) -> None:
        self.loaded = threading.Event()
        self._folder, self._counters = folder, counters
        self._max_records = max_records(size)
        overhead = 2 * MAX_TABLE_BYTES + 4 * BLOCK + self._max_records * _DIRECTORY_ENTRY_BYTES
        self._limit = size - overhead
        self._lock = threading.Lock()
        self._index = DiskIndex()
        self._reserved: dict[bytes, Stored] = {}
        self._stamp_of: Callable[[int], int] = lambda scope: 0
        self._needs_purge = False
        # When the file system is full, the tier keeps to the bytes that it has for a while.
        self._shortage_limit, self._shortage_until = 0, 0.0
        self._evicted_in_shortage: set[bytes] = set()  # The reservations that did so.
        self._eviction_helps = True

    def get(self, name: bytes) -> Stored | None:
        return self._index.get(name)

    def path_of(self, file_name: str) -> str:
        return f"{self._folder.records}/{file_name}"

    def purge(self, stamp_of: Callable[[int], int]) -> None:
        """Has `prepare` delete the files that a clear has put out of reach."""
        self._stamp_of, self._needs_purge = stamp_of, True

    def prepare(self) -> None:
        if not self.loaded.is_set():
            self._load()
        if self._needs_purge:
            with self._locked():
                self._needs_purge = False
                records = list(self._index)
            for record in filter(self._is_cleared, records):
                self.drop(record)

    def touch(self, name: bytes) -> bool:
        record = self._index.get(name)
        if record is None:
            return False
        try:
            # The file's time carries the order of eviction over a restart.
            os.utime(self.path_of(record.file_name))
        except FileNotFoundError:
            self.drop(record)
        except OSError as error:
            self._counters.fail(f"cannot touch {record.file_name}: {error.strerror}")
        with self._locked():
            return self._index.touch(name, time.time_ns())

    def drop(self, record: Stored) -> None:
        with self._locked():
            # It may have been written anew since, under another parent and so another file name.
            record = self._index.pop(record.name) or record
            self._reserved.pop(record.name, None)
        self.unlink(record.file_name)

    def cancel(self, name: bytes) -> None:
        """Removes the record, and makes a write of it that is under way come to nothing."""
        with self._locked():
            self._reserved.pop(name, None)
        if record := self._index.get(name):
            self.drop(record)

    def unlink(self, file_name: str) -> None:
        try:
            os.unlink(self.path_of(file_name))
        except FileNotFoundError:
            pass
        except OSError as error:
            self._counters.fail(f"cannot remove {file_name}: {error.strerror}")

    # Writing

    @property
    def in_shortage(self) -> bool:
        """Whether the file system was full a moment ago."""
        return time.monotonic() < self._shortage_until

    def reserve(self, record: Stored) -> bool:
        """Makes room for a record of at most `record.size` bytes. False if there is none."""
        if record.name in self._reserved:
            return False
        if self.in_shortage:
            if not self._eviction_helps or not self._make_room(self._shortage_limit, record):
                return False
            self._evicted_in_shortage.add(record.name)
        elif not self._make_room(self._limit, record):
            return False
        with self._locked():
            self._reserved[record.name] = record
        return True

    def publish(self, record: Stored, temporary: str, size: int) -> bool:
        """Gives a reserved record's file its name. False if the record was cancelled meanwhile."""
        os.rename(self.path_of(temporary), self.path_of(record.file_name))
        with self._locked():
            wanted = self._reserved.pop(record.name, None) is not None
            old = self._index.pop(record.name)
            if wanted:
                self._index.add(record._replace(size=size))
            self._eviction_helps |= record.name not in self._evicted_in_shortage
        if old and old.file_name != record.file_name:
            self.unlink(old.file_name)
        if not wanted:
            self.unlink(record.file_name)
        return wanted

    def release(self, record: Stored, *, disk_is_full: bool) -> None:
        """Gives back the reservation of a write that failed."""
        with self._locked():
            self._reserved.pop(record.name, None)
            if disk_is_full:
                self._shortage_limit = self._index.total_bytes
                self._shortage_until = time.monotonic() + _SHORTAGE_SECONDS
                # If another program takes all that we free, evicting would only empty the tier.
                self._eviction_helps &= record.name not in self._evicted_in_shortage

    def drop_reservations(self) -> None:
        """For the end of a batch, when no write is under way."""
        with self._locked():
            self._reserved.clear()
            self._evicted_in_shortage.clear()

    def _make_room(self, limit: int, newcomer: Stored | None) -> bool:
        while not newcomer or newcomer.size <= limit:
            with self._locked():
                coming = [*self._reserved.values(), *filter(None, [newcomer])]
                nbytes = self._index.total_bytes + sum(record.size for record in coming)
                if nbytes <= limit and len(self._index) + len(coming) <= self._max_records:
                    return True
                victim = self._index.victim({key for r in coming for key in (r.name, r.parent)})
            if victim is None:
                break
            self.drop(victim)
        return False

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        with self._lock:
            before = self._index.total_bytes
            try:
                yield
            except Exception:
                self.loaded.clear()  # The index may be half changed, so it is built again.
                raise
            if self._index.total_bytes != before:
                self._counters.set_stored(self._index.total_bytes)

    # Starting

    def _is_cleared(self, record: Stored) -> bool:
        return record.stamp < self._stamp_of(record.scope)

    def _load(self) -> None:
        self._folder.remove_outdated()
        if not self._index_all(self._files()):
            # The size is much smaller than last time.
            self._index = DiskIndex()
            kept = choose_survivors(self._files(), self._max_records)
            self._index_all(self._files(lambda record: short_name(record.name) in kept))
        self._make_room(self._limit, None)
        self._counters.set_stored(self._index.total_bytes)
        self._warn_of_shortage()
        self.loaded.set()

    def _files(self, keep: Callable[[Stored], bool] = lambda record: True) -> Iterator[Stored]:
        for record in list_records(self._folder.records, self.unlink):
            if self._is_cleared(record) or not keep(record):
                self.unlink(record.file_name)
            else:
                yield record

    def _index_all(self, records: Iterable[Stored]) -> bool:
        """Each record can be read as soon as it is found. False if there are too many."""
        self._index = index = DiskIndex()
        for record in records:
            with self._lock:
                # A crash can leave one key under two parents. The newer file is the right one.
                twin = index.pop(record.name)
                if len(index) >= self._max_records:
                    return False
                if twin and twin.used > record.used:
                    record, twin = twin, record
                index.add(record)
            if twin:
                self.unlink(twin.file_name)
        return True

    def _warn_of_shortage(self) -> None:
        with contextlib.suppress(OSError):
            room = shutil.disk_usage(self._folder.path).free + self._index.total_bytes
            if room < self._limit:
                log.warning(
                    "--disk-size is more than the %s that %s has room for, so the tier may fill "
                    "that file system",
                    format_size(room),
                    self._folder.path,
                )
