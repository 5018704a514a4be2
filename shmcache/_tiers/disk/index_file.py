"""A copy of a drive's index, from which a daemon starts without looking at each record's file.

The file is made of pages of 4 KiB, each of which ends in the XXH3-64 of its number and its other
bytes. The first holds "shmkvi", the format version and the number of pages that follow. Each of
those holds 46 rows (see `shmc_disk_row`). The rest of a page is zeros.

The records' files are the truth, and this is only a hint. It is never synced, and a kill leaves it
a few seconds old. So the daemon also lists the directory, in the background, and corrects the
index. A file that is missing, damaged or of another version just makes the start slower.
"""

from __future__ import annotations

import errno
import os
import struct
import threading
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import numpy as np

from shmcache._pool.tier.disk_index import PAGE_ROWS, ROW, DiskIndex, Rows
from shmcache._tiers.counters import TierCounters
from shmcache._tiers.disk.folder import DiskFolder
from shmcache._tiers.record import BadRecord, checksum

PAGE_BYTES = 4096

_MAGIC, _VERSION = b"shmkvi", 2
_HEAD = struct.Struct("<6sHQ")
_SUM = struct.Struct("<Q")
_BODY_BYTES = PAGE_BYTES - _SUM.size
_PAGES_PER_READ = 64
# A file that is this much older than the directory may lack any number of records.
_STALE_SECONDS = 60.0
_FLAGS = os.O_NOFOLLOW | os.O_NONBLOCK  # The second keeps a pipe from blocking the open.


class IndexFile:
    """The file of one drive. `lock` guards the index that is saved."""

    def __init__(
        self,
        folder: DiskFolder,
        lock: threading.Lock,
        counters: TierCounters,
        note_progress: Callable[[], None],
    ) -> None:
        self._folder, self._lock, self._counters = folder, lock, counters
        self._note_progress = note_progress
        self._saved: DiskIndex | None = None  # The index whose rows the file has.

    def read(self, add: Callable[[Rows], None]) -> bool:
        """Whether the file was there, whole and recent. Version 0.2 does not update it."""
        try:
            for rows in read_rows(self._folder.index):
                add(rows)
                self._note_progress()
            lag = self._folder.records.stat().st_mtime - self._folder.index.stat().st_mtime
        except (OSError, BadRecord):
            return False
        return lag < _STALE_SECONDS

    def save(self, index: DiskIndex) -> None:
        with self._lock:
            changed, count = index.take_changed_pages(), -(-index.row_count // PAGE_ROWS)
        is_saved, self._saved = self._saved is index, None

        def rows_of(page: int) -> Rows:
            self._note_progress()
            with self._lock:
                return index.rows(page * PAGE_ROWS, PAGE_ROWS)

        try:
            if changed or not is_saved:
                write_pages(self._folder.index, count, changed if is_saved else None, rows_of)
            self._saved = index
        except OSError as error:
            # The next start does without it, and lists the directory before it writes.
            if error.errno not in (errno.ENOENT, errno.ENOSPC, errno.EDQUOT):
                self._counters.fail(f"cannot write {self._folder.index}: {error.strerror}")


def read_rows(path: Path) -> Iterator[Rows]:
    """Yields the rows, a few pages at a time. Raises `OSError` or `BadRecord`."""
    with open(os.open(path, os.O_RDONLY | _FLAGS), "rb") as file:
        magic, version, pages = _HEAD.unpack_from(_unsealed(0, file.read(PAGE_BYTES)))
        if (magic, version) != (_MAGIC, _VERSION):
            raise BadRecord("the index has another format")
        for first in range(1, pages + 1, _PAGES_PER_READ):
            raw = bytearray()
            for number in range(first, min(first + _PAGES_PER_READ, pages + 1)):
                raw += _unsealed(number, file.read(PAGE_BYTES))[: PAGE_ROWS * ROW.itemsize]
            yield np.frombuffer(raw, ROW)
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def write_pages(
    path: Path, count: int, changed: Iterable[int] | None, rows_of: Callable[[int], Rows]
) -> None:
    """Brings a file of `count` pages of rows up to date. If `changed` is None, all are written.

    The first page is written last, so a file that was never finished is not taken for an index.
    """
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | _FLAGS, 0o600), "wb") as file:
        if changed is None or not os.fstat(file.fileno()).st_size:
            changed = range(count)
            file.truncate(0)
        for page in changed:
            file.seek((1 + page) * PAGE_BYTES)
            file.write(_sealed(1 + page, rows_of(page).tobytes()))
        file.seek(0)
        file.write(_sealed(0, _HEAD.pack(_MAGIC, _VERSION, count)))


def _sealed(number: int, body: bytes) -> bytes:
    body = body.ljust(_BODY_BYTES, b"\0")
    return body + _SUM.pack(checksum(_SUM.pack(number) + body))


def _unsealed(number: int, page: bytes) -> bytes:
    if page != _sealed(number, page[:_BODY_BYTES]):
        raise BadRecord("a page of the index fails its checksum")
    return page
