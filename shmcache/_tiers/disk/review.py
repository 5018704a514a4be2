"""Finds the records of one drive that are cleared or too old, and condemns them in its index.

A file's name tells its namespace, but only its header tells its tenant and its age. The index keeps
those. The headers of files that the index did not know are read once either comes to matter.
"""

from __future__ import annotations

import errno
import math
import threading
import time
from collections.abc import Callable, Iterator

from shmcache._pool.tier.disk_index import CONDEMNED, DiskIndex, StampOf, Stored, records_in
from shmcache._tiers.disk.record_file import RecordFile
from shmcache._tiers.record import BadRecord, Header

#: Work on the whole index is done in slices, so that no read or write waits long for its lock.
ROWS_PER_SLICE = 8192

_PAUSE_SECONDS = 0.001
_HEADERS_PER_STEP = 256
# Ages are checked this many times in each maximum age, and records go one such period early.
_CHECKS_PER_AGE, _LEAST_CHECK_SECONDS = 100, 0.5
# These say nothing against a file. After any other error, nobody can tell whose it is.
_PASSING = (errno.EMFILE, errno.ENFILE, errno.ENOMEM)


class Review:
    """One thread calls `step` and `begin_headers`. `lock` guards the index.

    Attributes:
        stamp_of: The table of clears that is to be applied.
        ages_due: When `step` must next be called, if nothing changes.
    """

    def __init__(
        self,
        index: Callable[[], DiskIndex],
        lock: threading.Lock,
        path_of: Callable[[str], str],
        note_progress: Callable[[], None],
        max_age: int,
    ) -> None:
        self.stamp_of: StampOf = lambda scope: 0
        self.ages_due = 0.0 if max_age else math.inf
        self._index, self._lock, self._max_age = index, lock, max_age
        self._path_of, self._note_progress = path_of, note_progress
        self._needs_headers = bool(max_age)
        self._applied: StampOf | None = None
        self._unread_from: int | None = None  # The first row that may lack its header's fields.

    def purge(self, stamp_of: StampOf, *, has_tenants: bool) -> None:
        self._needs_headers |= has_tenants
        self.stamp_of = stamp_of

    def begin_headers(self) -> None:
        """To be called when a listing has added files to the index."""
        self._unread_from = 0

    @property
    def applied(self) -> StampOf | None:
        """The last table whose cleared records are all condemned."""
        return None if self._has_unread() else self._applied

    def step(self) -> bool:
        """True if more is due at once."""
        if self._has_unread():
            self._read_headers()
        if (stamp_of := self.stamp_of) is not self._applied:
            for start in self._slices():
                with self._lock:
                    self._index().condemn_cleared(start, ROWS_PER_SLICE, stamp_of)
            self._applied = stamp_of
        if time.monotonic() >= self.ages_due:
            period = self._max_age / _CHECKS_PER_AGE
            self.ages_due = time.monotonic() + max(period, _LEAST_CHECK_SECONDS)
            oldest_ms = int((time.time() + period - self._max_age) * 1000)
            for start in self._slices():
                with self._lock:
                    newest_ms = int((time.time() + self._max_age) * 1000)  # As in `seconds_left`.
                    self._index().condemn_outside(start, ROWS_PER_SLICE, oldest_ms, newest_ms)
        return self._has_unread()

    def _has_unread(self) -> bool:
        return self._needs_headers and self._unread_from is not None

    def _slices(self) -> Iterator[int]:
        for start in range(0, self._index().row_count, ROWS_PER_SLICE):
            yield start
            self._note_progress()
            time.sleep(_PAUSE_SECONDS)  # The lock is not fair, so others would never get it.

    def _read_headers(self) -> None:
        start = self._unread_from or 0
        with self._lock:
            rows = self._index().rows(start, ROWS_PER_SLICE)
        is_unread = (rows["computed_ms"] == 0) & (rows["used"] != CONDEMNED) & (rows["size"] > 0)
        for record in records_in(rows[is_unread][:_HEADERS_PER_STEP]):
            self._learn(record, self._header_of(record))
        if len(rows) and not is_unread.any():
            self._unread_from = start + len(rows)
        elif not len(rows):
            self._unread_from = None
            self.ages_due = 0.0 if self._max_age else math.inf

    def _header_of(self, record: Stored) -> Header | None:
        try:
            with RecordFile(self._path_of(record.file_name), self._note_progress) as file:
                return file.read_any_header()
        except BadRecord:
            return None
        except OSError as error:
            if error.errno in _PASSING:
                raise
            return None

    def _learn(self, listed: Stored, header: Header | None) -> None:
        with self._lock:
            index = self._index()
            if (record := index.get(listed.name)) is None or record.computed_ms:
                return  # It was evicted or written anew meanwhile.
            if header is None or header.is_cleared(self.stamp_of):
                index.set_used(record.name, CONDEMNED)
                return
            index.pop(record.name)
            index.add(record._replace(**header.origin._asdict(), tenant_stamp=header.tenant_stamp))
