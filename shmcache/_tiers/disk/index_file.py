"""A copy of a drive's index, from which a daemon starts without looking at each record's file.

The file is made of pages of 4 KiB, each of which ends in the XXH3-64 of its number and its other
bytes. The first holds "shmkvi", the format version and the number of pages that follow. Each of
those holds 56 rows (see `shmc_disk_row`). The rest of a page is zeros.

The records' files are the truth, and this is only a hint. It is never synced, and a kill leaves it
a few seconds old. So the daemon also lists the directory, in the background, and corrects the
index. A file that is missing, damaged or of another version just makes the start slower.
"""

from __future__ import annotations

import os
import struct
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import numpy as np

from shmcache._pool.tier.disk_index import PAGE_ROWS, ROW, Rows
from shmcache._tiers.record import BadRecord, checksum

PAGE_BYTES = 4096

_MAGIC, _VERSION = b"shmkvi", 1
_HEAD = struct.Struct("<6sHQ")
_SUM = struct.Struct("<Q")
_BODY_BYTES = PAGE_BYTES - _SUM.size
_PAGES_PER_READ = 64
_FLAGS = os.O_NOFOLLOW | os.O_NONBLOCK  # The second keeps a pipe from blocking the open.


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
