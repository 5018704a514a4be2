"""The disk tier's directory, and the part of it that makes a clear last.

    DIR/marks              the table of clear marks, and a random name for this table
    DIR/records-BORN/      one file per record; BORN is that name
    DIR/cleared-SCOPE      empty; left by a client that cleared while no daemon ran

Records are good only with the table that they are named after. If the table is lost or damaged,
nobody knows what was cleared, and all of them are given up. Other files in DIR are left alone.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import secrets
import shutil
import struct
from collections.abc import Mapping
from pathlib import Path

from shmcache._tiers.clear_table import MAX_SCOPES, Stamp
from shmcache._tiers.record import checksum
from shmcache.errors import ShmCacheError

_MAGIC, _VERSION = b"shmkvm", 1
_HEAD = struct.Struct("<6sHQ")  # magic, version, born; then the rows, then a checksum
_ROW = struct.Struct("<QQQ")  # scope, mark, published mark
_SUM = struct.Struct("<Q")
MAX_MARKS_BYTES = _HEAD.size + MAX_SCOPES * _ROW.size + _SUM.size


class DiskFolder:
    def __init__(self, path: Path) -> None:
        """Creates and locks the directory. Raises `ShmCacheError`."""
        self.path = path
        self._marks_path = path / "marks"
        self._fd = -1
        self.was_damaged = False
        try:
            self._lock()
        except BlockingIOError:
            raise ShmCacheError(
                f"another daemon is using {path}. Give each daemon a --disk of its own."
            ) from None
        except OSError as error:
            raise ShmCacheError(
                f"cannot use {path} as the disk tier: {error.strerror}. "
                "Give --disk a directory that this user can write to."
            ) from None
        try:
            self._born, self.marks = self._load()
        except ShmCacheError:
            self.close()
            raise
        self.records = path / f"records-{self._born:016x}"

    def close(self) -> None:
        if self._fd >= 0:
            os.close(self._fd)
            self._fd = -1

    def is_whole(self) -> bool:
        return self.records.is_dir() and self._marks_path.exists()

    def save(self, marks: Mapping[int, Stamp]) -> None:
        """Makes `marks` durable, and restores whatever of the directory has been removed."""
        body = _HEAD.pack(_MAGIC, _VERSION, self._born)
        body += b"".join(_ROW.pack(scope, *mark) for scope, mark in marks.items())
        new = self.path / "marks.new"
        try:
            if not self.path.is_dir() or not os.path.samestat(self.path.stat(), os.fstat(self._fd)):
                self._lock()
            self.records.mkdir(mode=0o700, exist_ok=True)
            flags = os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_NOFOLLOW
            with open(os.open(new, flags, 0o600), "wb") as file:
                file.write(body + _SUM.pack(checksum(body)))
                file.flush()
                os.fsync(file.fileno())
            new.replace(self._marks_path)
        except BlockingIOError:
            raise  # The directory was made anew, and is another daemon's now.
        except OSError:
            # An outdated table would bring cleared KV back. Removing it needs no free space.
            self._marks_path.unlink(missing_ok=True)
            raise
        finally:
            os.fsync(self._fd)

    def notes(self) -> dict[int, Path]:
        """The scopes that clients cleared while no daemon ran, and the files that say so."""
        return {int(path.name[-16:], 16): path for path in self._named("cleared")}

    def remove_outdated(self) -> None:
        for path in self._named("records"):
            if path != self.records:
                shutil.rmtree(path, ignore_errors=True)

    def _named(self, kind: str) -> list[Path]:
        return list(self.path.glob(f"{kind}-" + "[0-9a-f]" * 16))

    def _lock(self) -> None:
        self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        fd = os.open(self.path, os.O_RDONLY | os.O_DIRECTORY)
        try:
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if not os.access(self.path, os.W_OK | os.X_OK):
                raise PermissionError(0, "it is not writable")
        except OSError:
            os.close(fd)
            raise
        self.close()
        self._fd = fd

    def _load(self) -> tuple[int, dict[int, Stamp]]:
        raw = b""
        with contextlib.suppress(OSError), self._marks_path.open("rb") as file:
            raw = file.read(MAX_MARKS_BYTES)
        body, rows = raw[: -_SUM.size], raw[_HEAD.size : -_SUM.size]
        if len(body) >= _HEAD.size and raw[-_SUM.size :] == _SUM.pack(checksum(body)):
            magic, version, born = _HEAD.unpack_from(body)
            if (magic, version, len(rows) % _ROW.size) == (_MAGIC, _VERSION, 0):
                return born, {scope: Stamp(*mark) for scope, *mark in _ROW.iter_unpack(rows)}
            if magic == _MAGIC and version > _VERSION:
                raise ShmCacheError(
                    f"the disk tier in {self.path} has format version {version}, but this shmcache "
                    f"knows version {_VERSION}. Upgrade shmcache, or give --disk another directory."
                )
        self.was_damaged = bool(self._named("records"))
        if raw and not raw.startswith(_MAGIC) and not self.was_damaged:
            raise ShmCacheError(
                f"{self._marks_path} is not the disk tier's, and would be overwritten. "
                "Give --disk a directory of its own."
            )
        return secrets.randbits(64), {}
