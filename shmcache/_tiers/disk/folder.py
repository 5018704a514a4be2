"""The disk tier's directory, and the part of it that makes a clear last.

    DIR/lock                         empty; locked by the daemon that owns the directory
    DIR/marks                        the table of clears, and a random ID for this table
    DIR/records-ID/                  one file for each record
    DIR/index-ID                     a copy of the index of those files (see `index_file`)
    DIR/models-ID                    the namespaces' models (see `namespaces`)
    DIR/cleared-SCOPE                empty; left by a client that cleared while no daemon ran
    DIR/stamp-SCOPE-VALUE-PUBLISHED  empty; a row of the table, while `marks` cannot be written
    DIR/deleted                      the names of records that a drive may still have to delete
    DIR/marks.base                   read if `marks` is empty, as version 0.2 left a full disk

Records are good only with the table that they are named after. If the table is lost or damaged,
nobody knows what was cleared, and all of them are given up. Other files in DIR are left alone.
"""

from __future__ import annotations

import contextlib
import errno
import logging
import os
import re
import secrets
import shutil
import stat
import struct
from collections.abc import Callable, Mapping
from pathlib import Path

from shmcache._pool.tier.area import MAX_SCOPES, Stamp
from shmcache._tiers.clear_table import ClearTable
from shmcache._tiers.disk.lock import DirectoryLock
from shmcache._tiers.record import checksum
from shmcache._util.sizes import format_size
from shmcache.errors import ShmCacheError

log = logging.getLogger(__name__)

_MAGIC, _VERSION = b"shmkvm", 1
_HEAD = struct.Struct("<6sHQ")  # The magic, the version and the ID. Rows and a checksum follow.
_ROW = struct.Struct("<QQQ")  # The scope, the stamp and the published stamp.
_SUM = struct.Struct("<Q")
MAX_TABLE_BYTES = _HEAD.size + MAX_SCOPES * _ROW.size + _SUM.size
MAX_DELETED_BYTES = 128 << 10


class FolderInUse(ShmCacheError):
    """Another daemon has locked the directory."""


class DiskFolder:
    """The directory of one drive, which is locked for as long as this is open.

    Attributes:
        stamps: The table of clears that the directory holds.
        was_damaged: Whether there were records at the start, but no table for them.
        is_new: Whether there was no table at the start, so that no record is in use.
        deleted: What the file of that name held at the start.
    """

    def __init__(self, path: Path) -> None:
        """Creates and locks the directory. Raises `ShmCacheError`."""
        self.path = path
        self.stamps: dict[int, Stamp] = {}
        self.was_damaged = self.is_new = False
        self.deleted: list[bytes] = []
        self._deleted_path = path / "deleted"
        self._table_path = path / "marks"
        self._base_path = path / "marks.base"
        self._needs_write = True
        try:
            self._lock = DirectoryLock(path)
        except BlockingIOError:
            raise FolderInUse(
                f"another daemon is using {path}. Give each daemon a --disk of its own."
            ) from None
        except OSError as error:
            raise ShmCacheError(
                f"cannot use {path} as the disk tier: {error.strerror}. "
                "Give --disk a directory that this user can write to."
            ) from None
        try:
            self._id = self._load()
        except BaseException:
            self.close()
            raise
        self.records = path / f"records-{self._id:016x}"
        self.index = path / f"index-{self._id:016x}"
        self.models = path / f"models-{self._id:016x}"

    def close(self) -> None:
        self._lock.close()

    def verify(self) -> None:
        """Has the next `save` write the table if a part of the directory is missing."""
        whole = self.records.is_dir() and self._table_path.exists()
        self._needs_write |= not whole or bool(self._named("stamp", 3))

    def has_saved(self, stamps: Mapping[int, Stamp]) -> bool:
        return stamps == self.stamps and not self._needs_write

    def save(self, stamps: Mapping[int, Stamp]) -> None:
        """Makes `stamps` durable, and restores whatever of the directory has been removed."""
        if self.has_saved(stamps):
            return
        self._lock.renew()
        try:
            self._write_table(stamps)
        except OSError:
            if not self._table_path.exists():
                raise
            self._write_row_files(stamps)
        else:
            for path in (self._base_path, *self._named("stamp", 3).values()):
                path.unlink(missing_ok=True)
        finally:
            self._lock.sync()
        self.stamps, self._needs_write = dict(stamps), False

    def _write_table(self, stamps: Mapping[int, Stamp]) -> None:
        body = _HEAD.pack(_MAGIC, _VERSION, self._id)
        body += b"".join(_ROW.pack(scope, *stamp) for scope, stamp in stamps.items())
        self.records.mkdir(mode=0o700, exist_ok=True)
        new = self.path / "marks.new"
        flags = os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_NOFOLLOW
        with open(os.open(new, flags, 0o600), "wb") as file:
            file.write(body + _SUM.pack(checksum(body)))
            file.flush()
            os.fsync(file.fileno())
        new.replace(self._table_path)

    def _write_row_files(self, stamps: Mapping[int, Stamp]) -> None:
        """Stores the changed rows in files' names, which takes no free block and no descriptor."""
        has_clear = any(s.value > self.stamps.get(k, Stamp()).value for k, s in stamps.items())
        try:
            for scope, stamp in stamps.items():
                old = self.stamps.get(scope, Stamp())
                if stamp != old:
                    with contextlib.suppress(FileExistsError):
                        os.mknod(self._row_file(scope, stamp), stat.S_IFREG | 0o600)
                    self._row_file(scope, old).unlink(missing_ok=True)
        except OSError:
            if has_clear:
                # A table that lacks a clear would bring cleared KV back after a reboot.
                self._table_path.unlink(missing_ok=True)
            raise

    def _row_file(self, scope: int, stamp: Stamp) -> Path:
        return self.path / f"stamp-{scope:016x}-{stamp.value:016x}-{stamp.published:016x}"

    def pending_clears(self) -> dict[int, Path]:
        """The scopes that clients cleared while no daemon ran, and the files that say so."""
        return {scope: path for (scope,), path in self._named("cleared").items()}

    def warn_of_shortage(self, wanted_bytes: int, held_bytes: int) -> None:
        with contextlib.suppress(OSError):
            if (room := shutil.disk_usage(self.path).free + held_bytes) < wanted_bytes:
                log.warning(
                    "--disk-size is more than the %s that %s has room for, so the tier may fill "
                    "that file system",
                    format_size(room),
                    self.path,
                )

    def note_deleted(self, name: bytes) -> None:
        flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_NOFOLLOW
        with open(os.open(self._deleted_path, flags, 0o600), "a") as file:
            if file.tell() >= MAX_DELETED_BYTES:
                raise OSError(errno.EFBIG, "too many deletes are waiting")
            file.write(f"\n{name.hex()}")  # A line that a crash cut short spoils no later one.
            file.flush()
            os.fsync(file.fileno())
        self._lock.sync()

    def forget_deleted(self) -> None:
        self._deleted_path.unlink(missing_ok=True)

    def remove_outdated(self, note_progress: Callable[[], None]) -> None:
        """Removes the records and the indexes that belong to a table that was lost."""
        hints = {*self._named("index").values(), *self._named("models").values()}
        for path in hints - {self.index, self.models}:
            with contextlib.suppress(OSError):
                path.unlink()
        for path in {*self._named("records").values()} - {self.records}:
            with contextlib.suppress(OSError), os.scandir(path) as files:
                for file in files if not path.is_symlink() else ():
                    os.unlink(file)
                    note_progress()
            shutil.rmtree(path, ignore_errors=True)

    def _named(self, kind: str, count: int = 1) -> dict[tuple[int, ...], Path]:
        """The files whose names are `kind` and `count` numbers, by those numbers."""
        try:
            names = os.listdir(self.path)
        except FileNotFoundError:
            return {}
        matches = filter(None, map(re.compile(kind + "-([0-9a-f]{16})" * count).fullmatch, names))
        return {tuple(int(n, 16) for n in m.groups()): self.path / m[0] for m in matches}

    def _load(self) -> int:
        """Reads the table, and returns its ID, which is a new one if there is no table."""
        try:
            raw = b""
            with contextlib.suppress(FileNotFoundError):
                raw = _read_table(self._table_path) or _read_table(self._base_path)
            with contextlib.suppress(FileNotFoundError), self._deleted_path.open("rb") as file:
                lines = file.read(2 * MAX_DELETED_BYTES).decode(errors="replace")
                self.deleted = list(map(bytes.fromhex, re.findall(r"\b[0-9a-f]{32}\b", lines)))
            row_files, has_records = self._named("stamp", 3), bool(self._named("records"))
        except OSError as error:
            # The table may be whole, so the records must not be given up.
            raise ShmCacheError(
                f"cannot read {error.filename or self._table_path}: {error.strerror}. "
                "Nothing was changed. Mend the cause, or give --disk another directory."
            ) from None
        body, rows = raw[: -_SUM.size], raw[_HEAD.size : -_SUM.size]
        if len(body) >= _HEAD.size and raw[-_SUM.size :] == _SUM.pack(checksum(body)):
            magic, version, table_id = _HEAD.unpack_from(body)
            if (magic, version, len(rows) % _ROW.size) == (_MAGIC, _VERSION, 0):
                table = ClearTable({})
                for scope, *stamp in (*_ROW.iter_unpack(rows), *row_files):
                    table.merge({scope: Stamp(*stamp)})
                self.stamps, self._needs_write = table.rows(), False
                return int(table_id)
            if magic == _MAGIC and version > _VERSION:
                raise ShmCacheError(
                    f"the disk tier in {self.path} has format version {version}, but this shmcache "
                    f"knows version {_VERSION}. Upgrade shmcache, or give --disk another directory."
                )
        self.was_damaged, self.is_new = has_records, True
        if raw and not raw.startswith(_MAGIC) and not has_records:
            raise ShmCacheError(
                f"{self._table_path} is not the disk tier's, and would be overwritten. "
                "Give --disk a directory of its own."
            )
        return secrets.randbits(64)


def _read_table(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(MAX_TABLE_BYTES)
