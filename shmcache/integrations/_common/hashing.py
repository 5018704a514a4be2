"""Hashes the whole content of files, and remembers each result for the processes that follow."""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import os
import re
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import IO, Any

import xxhash

from shmcache.integrations._common.files import File, UnknownWeights

#: The operator chooses a model's files, so its hash only has to be fast. An adapter may come from
#: a tenant, who must not be able to make one that collides with another tenant's.
FAST, SECURE = "xxh3_128", "sha256"
_ALGORITHMS: dict[str, Callable[[], Any]] = {FAST: xxhash.xxh3_128, SECURE: hashlib.sha256}

_READ_BYTES = 1 << 20  # This fits the processor's cache, so each byte leaves memory only once.
_SAMPLE_BYTES = 1 << 16
_LEAST_REMEMBERED_BYTES = 16 << 20
_MOST_RECORDS = 16384
_LEAST_LOCK_SECONDS = 5.0
_SLOWEST_BYTES_A_SECOND = 20e6
_RECORD = re.compile(r"([0-9a-f]+)\n")


def hash_files(files: Sequence[File], algorithm: str) -> str:
    """Return a digest of the files' names and contents.

    Raises `UnknownWeights` if any of them is no longer in the state that was listed.
    """
    # The ranks of an engine begin at different files, and so divide the work between them.
    first = os.getpid() % len(files)
    digests = {file: _hash_file(file, algorithm) for file in [*files[first:], *files[:first]]}
    require_same(files)
    return _digest([(file.name, digests[file]) for file in files])[:32]


def stamp_of(files: Sequence[File]) -> str:
    """Return a name for this state of this copy of the files, wherever it is mounted."""
    # A FUSE mount makes up its inode numbers and may have coarse times, so a sample is added.
    return _digest([(*file._replace(path=Path()), _sample(file)) for file in files])[:32]


def require_same(files: Sequence[File]) -> None:
    for file in files:
        if not file.is_unchanged():
            raise UnknownWeights(f"{file.path} changed after it was loaded; restart the engine")


def remembered(kind: str, files: Sequence[File], compute: Callable[[], str]) -> str:
    """Return `compute()`, a hexadecimal digest of `files`, or what it gave for them before."""

    def checked() -> str:
        # Until then a write could leave the ctime as it is, and so go unnoticed.
        settled_at = max(file.settled_at() for file in files)
        time.sleep(min(max(settled_at - time.time_ns(), 0) / 1e9, 2))
        digest = compute()
        require_same(files)
        return digest

    size = sum(file.size for file in files)
    record = _open_record(f"{kind}-{stamp_of(files)}") if size >= _LEAST_REMEMBERED_BYTES else None
    if record is None:
        return checked()
    with record:
        _lock(record, _LEAST_LOCK_SECONDS + size / _SLOWEST_BYTES_A_SECOND)
        if found := _RECORD.fullmatch(record.read(100).decode(errors="replace")):
            return found[1]
        digest = checked()
        with contextlib.suppress(OSError):  # A full disk only costs the next process its time.
            record.truncate(0)
            os.pwrite(record.fileno(), f"{digest}\n".encode(), 0)
        return digest


def _hash_file(file: File, algorithm: str) -> str:
    def compute() -> str:
        digest, buffer = _ALGORITHMS[algorithm](), memoryview(bytearray(_READ_BYTES))
        with file.path.open("rb", buffering=0) as stream:
            if os.fstat(stream.fileno()).st_ino != file.inode:
                raise UnknownWeights(f"{file.path} was replaced after it was loaded")
            while count := stream.readinto(buffer):
                digest.update(buffer[:count])
        return str(digest.hexdigest())

    return remembered(algorithm, [file], compute)


def _sample(file: File) -> str:
    with file.path.open("rb", buffering=0) as stream:
        return xxhash.xxh3_64_hexdigest(os.pread(stream.fileno(), _SAMPLE_BYTES, file.size // 2))


def _open_record(name: str) -> IO[bytes] | None:
    """Open the file that remembers one digest. Returns None if there is nowhere to keep it."""
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    folder = Path(home, "shmcache", "digests")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if not (folder / name).exists() and len(os.listdir(folder)) >= _MOST_RECORDS:
            for old in sorted(folder.iterdir(), key=os.path.getmtime)[: _MOST_RECORDS // 2]:
                old.unlink(missing_ok=True)
        return open(os.open(folder / name, os.O_RDWR | os.O_CREAT, 0o644), "r+b", buffering=0)
    except OSError:
        return None


def _lock(record: IO[bytes], seconds: float) -> None:
    """Wait for a process that is computing the same digest, but not for one that is stuck."""
    give_up = time.monotonic() + seconds
    while time.monotonic() < give_up:
        try:
            return fcntl.flock(record, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            time.sleep(0.02)
        except OSError:  # This file system has no locks.
            return


def _digest(facts: object) -> str:
    return hashlib.sha256(repr(facts).encode()).hexdigest()
