"""The index of one drive of the disk tier, which is written in C (see src_c/tier/disk_index.c)."""

from __future__ import annotations

import os
import struct
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from shmcache._pool.native import ffi, lib
from shmcache._pool.tier.requests import tenant_scope

ROOT = bytes(16)
CONDEMNED: int = lib.SHMC_DISK_CONDEMNED
PAGE_ROWS: int = lib.SHMC_DISK_PAGE_ROWS

#: A `shmc_disk_row`. In an array of them, a row whose size is 0 is ignored.
ROW = np.dtype(
    [
        *[("name", "V16"), ("parent", "V16"), ("scope", "<u8"), ("stamp", "<u8")],
        *[("used", "<i8"), ("size", "<u4"), ("spare", "V4")],
        *[("tenant", "<u8"), ("computed_ms", "<u8"), ("tenant_stamp", "<u8")],
    ]
)
_ROW = struct.Struct("<16s16sQQqI4xQQQ")

Rows = npt.NDArray[np.void]
StampOf = Callable[[int], int]


class Stored(NamedTuple):
    """One record file. The first four fields are also its file name.

    The last three are from its header, and are 0 until that has been read.
    """

    name: bytes
    parent: bytes
    scope: int
    stamp: int
    used: int
    size: int
    tenant: int = 0
    computed_ms: int = 0
    tenant_stamp: int = 0

    def is_cleared(self, stamp_of: StampOf) -> bool:
        is_purged = self.tenant > 0 and self.tenant_stamp < stamp_of(tenant_scope(self.tenant))
        return is_purged or self.stamp < stamp_of(self.scope)

    @property
    def file_name(self) -> str:
        return f"{self.scope:016x}-{self.stamp:x}-{self.name.hex()}-{self.parent.hex()}"


def records_in(rows: Rows) -> list[Stored]:
    return list(map(Stored._make, _ROW.iter_unpack(rows[rows["size"] > 0].tobytes())))


def cleared_among(rows: Rows, stamp_of: StampOf) -> npt.NDArray[np.intp]:
    """The positions of the records whose namespace or tenant has a newer stamp than theirs."""

    def current(scopes: npt.NDArray[np.uint64]) -> npt.NDArray[np.uint64]:
        distinct, which = np.unique(scopes, return_inverse=True)
        return np.array([stamp_of(scope) for scope in distinct.tolist()], np.uint64)[which]

    cleared, owned = rows["stamp"] < current(rows["scope"]), rows["tenant"] > 0
    tenants = rows["tenant"][owned] + np.uint64(tenant_scope(0))
    cleared[owned] |= rows["tenant_stamp"][owned] < current(tenants)
    return np.flatnonzero(cleared & (rows["size"] > 0))


class FileNames:
    """Some names from a directory of records, with a row for each."""

    def __init__(self, names: Sequence[bytes]) -> None:
        self._names = b"\0".join(names)
        self.rows: Rows = np.empty(len(names), ROW)
        lib.shmc_disk_parse_names(self._names, _pointer_to(self.rows), len(names))
        #: The names that are not those of records.
        self.strays = [
            os.fsdecode(names[i]) for i in np.flatnonzero(self.rows["size"] == 0).tolist()
        ]

    def stat(self, folder: int) -> None:
        """Fills in the size and the time of each row that is not ignored. Raises `OSError`."""
        if code := lib.shmc_disk_stat(folder, self._names, _pointer_to(self.rows), len(self.rows)):
            raise OSError(code, os.strerror(code))


def allocate(fd: int, size: int) -> bool:
    """Allocates the first `size` bytes of a file. False if that failed, for whatever reason."""
    return not lib.shmc_disk_allocate(fd, size)


class DiskIndex:
    """The records by name, and the leaves by their last use. It is not thread-safe."""

    def __init__(self) -> None:
        if not (index := lib.shmc_disk_index_new()):
            raise MemoryError
        self._index = ffi.gc(index, lib.shmc_disk_index_free)
        self._found = ffi.new("shmc_disk_row *")
        self._found_bytes = ffi.buffer(self._found)

    def __len__(self) -> int:
        return int(self._index.records)

    @property
    def total_bytes(self) -> int:
        return int(self._index.total_bytes)

    @property
    def changes(self) -> int:
        return int(self._index.changes)

    @property
    def row_count(self) -> int:
        return int(self._index.row_count)

    def rows(self, start: int, count: int) -> Rows:
        """A copy of up to `count` rows."""
        count = max(0, min(count, self.row_count - start))
        raw = bytearray(ffi.buffer(self._index.rows + start, count * ROW.itemsize))
        return np.frombuffer(raw, ROW)

    def compacted(self, step: int) -> DiskIndex:
        """A copy with no unused rows, which is made `step` rows at a time."""
        smaller = DiskIndex()
        for start in range(0, self.row_count, step):
            smaller.add_rows(self.rows(start, step))
        return smaller

    def take_changed_pages(self) -> list[int]:
        """The numbers of the pages of rows that have changed since the last call."""
        flags = ffi.buffer(self._index.changed, -(-self.row_count // PAGE_ROWS))
        changed = np.frombuffer(flags, np.bool_)
        pages: list[int] = np.flatnonzero(changed).tolist()
        changed[:] = False
        return pages

    def get(self, name: bytes) -> Stored | None:
        return self._record_if(lib.shmc_disk_get(self._index, name, self._found))

    def holds(self, names: bytes) -> bytearray:
        """Given names end to end, a 1 for each that has a record which is not condemned."""
        held = bytearray(len(names) // len(ROOT))
        lib.shmc_disk_holds(self._index, names, len(held), ffi.from_buffer("uint8_t[]", held))
        return held

    def add(self, record: Stored) -> None:
        """Adds a record that is not in the index."""
        _ROW.pack_into(self._found_bytes, 0, *record)
        self._add(self._found, 1, False)

    def add_rows(self, rows: Rows, *, unconfirmed: bool = False) -> None:
        """Adds the records whose names are new, and leaves only the others in `rows`."""
        self._add(_pointer_to(rows), len(rows), unconfirmed)

    def pop(self, name: bytes) -> Stored | None:
        record = self.get(name)
        lib.shmc_disk_remove(self._index, name)
        return record

    def set_used(self, name: bytes, used: int) -> bool:
        return bool(lib.shmc_disk_set_used(self._index, name, used))

    def is_leaf(self, name: bytes) -> bool:
        return bool(lib.shmc_disk_is_leaf(self._index, name))

    def victim(self, spare: Collection[bytes] = ()) -> Stored | None:
        """The record to evict next, which is none of `spare`."""
        found = lib.shmc_disk_victim(self._index, b"".join(spare), len(spare), self._found)
        return self._record_if(found)

    def condemn_cleared(self, start: int, count: int, stamp_of: StampOf) -> None:
        """Makes the cleared records among these rows the next victims."""
        self._condemn(start + cleared_among(self.rows(start, count), stamp_of))

    def condemn_outside(self, start: int, count: int, oldest_ms: int, newest_ms: int) -> None:
        """The same for the records that are known to be dated before or after these times."""
        rows = self.rows(start, count)
        dates = rows["computed_ms"]
        is_outside = (dates > 0) & ((dates < oldest_ms) | (dates > newest_ms))
        self._condemn(start + np.flatnonzero(is_outside & (rows["size"] > 0)))

    def _condemn(self, positions: npt.NDArray[np.intp]) -> None:
        numbers = positions.astype(np.uint32)
        lib.shmc_disk_condemn(self._index, ffi.from_buffer("uint32_t[]", numbers), len(numbers))

    def confirm(self, rows: Rows) -> None:
        """Notes that these files exist, and leaves in `rows` only those that the index lacks."""
        lib.shmc_disk_confirm(self._index, _pointer_to(rows), len(rows))

    def remove_unconfirmed(self) -> None:
        lib.shmc_disk_remove_unconfirmed(self._index)

    def _add(self, rows: Any, count: int, unconfirmed: bool) -> None:
        if not lib.shmc_disk_add(self._index, rows, count, unconfirmed):
            raise MemoryError

    def _record_if(self, found: int) -> Stored | None:
        return Stored._make(_ROW.unpack(self._found_bytes)) if found else None


def _pointer_to(rows: Rows) -> Any:
    return ffi.from_buffer("shmc_disk_row[]", rows.view(np.uint8), require_writable=True)
