"""The disk tier: one file for each record, within a fixed size.

A file is written under a temporary name and renamed once the chunk's read is proven good. Nothing
is synced, because after a power cut the checksum tells what arrived. The index lives in memory, and
is rebuilt at start-up from the files' names, sizes and times.
"""

from __future__ import annotations

import errno
import itertools
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait

from shmcache._pool.chunk import Reservation
from shmcache._pool.tier.chunks import NO_PARENT, Outgoing
from shmcache._pool.tier.requests import scope_of
from shmcache._tiers.base import Reserve
from shmcache._tiers.counters import TierCounters
from shmcache._tiers.disk.folder import DiskFolder
from shmcache._tiers.disk.index import ROOT, Stored
from shmcache._tiers.disk.record_file import RecordFile, largest_file, scratch
from shmcache._tiers.disk.store import DiskStore
from shmcache._tiers.jobs import Jobs
from shmcache._tiers.record import BadRecord, Header, Keyspace, checksum
from shmcache.errors import PutRefused

# Several records are on the way at once, so that one's checksum and codec overlap the others' I/O.
_WRITERS, _READERS = 4, 6
_TURN_SECONDS = 5.0
# These errors show that the record's file is gone or is no file. Others may pass.
_NOT_A_RECORD = (errno.ENOENT, errno.ELOOP, errno.EISDIR, errno.ESPIPE, errno.ENXIO)


class _Turn:
    """Lets the loads of one prefix reserve in order, so that each chunk finds its parent."""

    def __init__(self, earlier: Iterable[Future[None]] = ()) -> None:
        self.earlier = list(earlier)  # The loads that were unfinished when this one began.
        self.over = threading.Event()
        self.reserved = False


class DiskTier:
    available = True
    renew_seconds = 10.0
    hit_seconds = 0.0

    def __init__(self, folder: DiskFolder, size: int, counters: TierCounters) -> None:
        self.folder, self.counters = folder, counters
        self.store = DiskStore(folder, size, counters)
        self._serial = itertools.count()
        self._writers = ThreadPoolExecutor(_WRITERS, "shmcache-disk-write")
        self._readers = ThreadPoolExecutor(_READERS, "shmcache-disk-read")

    def close(self) -> None:
        self._writers.shutdown()
        self._readers.shutdown()
        self.folder.close()

    def purge(self, stamp_of: Callable[[int], int]) -> None:
        self.store.purge(stamp_of)

    def prepare(self) -> None:
        self.store.prepare()

    def touch(self, keyspace: Keyspace, keys: Sequence[bytes]) -> list[bool | None]:
        return [self.store.touch(keyspace.name(key)) for key in keys]

    def may_have(self, keyspace: Keyspace, key: bytes) -> bool:
        return self.store.get(keyspace.name(key)) is not None

    def remove(self, keyspace: Keyspace, key: bytes) -> None:
        self.store.cancel(keyspace.name(key))

    def write(self, keyspace: Keyspace, chunks: Iterable[Outgoing]) -> None:
        scope, left_out = scope_of(keyspace.namespace), set()
        try:
            with Jobs(self._writers, _WRITERS + 1) as jobs:
                for chunk in chunks:
                    key, parent = chunk.source.key, chunk.source.parent
                    above = ROOT if parent == NO_PARENT else keyspace.name(parent)
                    size, now = largest_file(len(chunk.data)), time.time_ns()
                    record = Stored(keyspace.name(key), above, scope, keyspace.stamp, size, now)
                    # Nobody could use a chunk whose parent was left out.
                    if parent not in left_out and self._reserve(record, jobs):
                        jobs.submit(self._save, keyspace, chunk, record)
                        continue
                    left_out.add(key)
                    chunk.refused = not self.store.in_shortage
                    chunk.abandon()
        finally:
            self.store.drop_reservations()

    def _reserve(self, record: Stored, jobs: Jobs) -> bool:
        if self.store.reserve(record):
            return True
        # A write that is under way has reserved more than its compressed record will take.
        wait(jobs.unfinished)
        return self.store.reserve(record)

    def _save(self, keyspace: Keyspace, chunk: Outgoing, record: Stored) -> None:
        temporary, disk_is_full = f"{next(self._serial)}.new", False
        try:
            method = scratch.codec.choose(chunk.data)
            header = Header.of(chunk, keyspace, method, checksum(chunk.data))
            with RecordFile(self.store.path_of(temporary), create=True) as file:
                file.write(header, chunk.data)
            if chunk.validate() and self.store.publish(record, temporary, file.moved_bytes):
                self.counters.add("written_bytes", file.moved_bytes)
                chunk.stored = True
        except OSError as error:
            self.counters.fail(f"cannot write to {self.folder.path}: {error.strerror}")
            disk_is_full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        finally:
            if not chunk.stored:
                chunk.abandon()
                self.store.unlink(temporary)
                self.store.release(record, disk_is_full=disk_is_full)

    def read(self, keyspace: Keyspace, keys: Sequence[bytes], reserve: Reserve) -> None:
        failed = threading.Event()
        previous = _Turn()
        previous.reserved = True
        previous.over.set()
        with Jobs(self._readers, _READERS) as jobs:
            for key in keys:
                record = self.store.get(keyspace.name(key))
                if record is None or failed.is_set():
                    break
                turn = _Turn(jobs.unfinished)
                jobs.submit(self._load, record, keyspace, key, reserve, previous, turn, failed)
                previous = turn

    def _load(
        self,
        record: Stored,
        keyspace: Keyspace,
        key: bytes,
        reserve: Reserve,
        previous: _Turn,
        turn: _Turn,
        failed: threading.Event,
    ) -> None:
        reservation = None
        try:
            with RecordFile(self.store.path_of(record.file_name)) as file:
                header = file.read_header(keyspace, key)
                if not (previous.over.wait(_TURN_SECONDS) and previous.reserved):
                    failed.set()
                    return
                reservation = _reserve_in_pool(reserve, header, turn)
                turn.reserved = True
                turn.over.set()
                if reservation is not None:
                    file.read_value(header, reservation.data)
                    self.counters.add("read_bytes", file.moved_bytes)
                    self.counters.add("hits", reservation.commit())
        except (OSError, BadRecord) as error:
            failed.set()
            self._note_failure(record, error)
        finally:
            turn.earlier.clear()
            turn.over.set()
            if reservation is not None:
                reservation.abort()

    def _note_failure(self, record: Stored, error: OSError | BadRecord) -> None:
        current = self.store.get(record.name)
        if current is None or current.file_name != record.file_name:
            return  # It was evicted or replaced meanwhile.
        if isinstance(error, BadRecord) or error.errno in _NOT_A_RECORD:
            self.store.drop(record)
            self.counters.fail(f"removed the record {record.file_name}: {error}")
        else:
            self.counters.fail(f"cannot read the record {record.file_name}: {error.strerror}")


def _reserve_in_pool(reserve: Reserve, header: Header, turn: _Turn) -> Reservation | None:
    try:
        return reserve(header)
    except PutRefused:
        wait(turn.earlier)  # One client may have only so much reserved at once.
        return reserve(header)
