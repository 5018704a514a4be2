"""The disk tier: one file per record, within a fixed size.

A file is written under a temporary name and renamed once the chunk's read is proven good. Nothing
is synced: after a power cut the checksum tells what arrived. The index lives in memory, and is
rebuilt at start-up from the files' names, sizes and times.
"""

from __future__ import annotations

import contextlib
import errno
import logging
import os
import shutil
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait

from shmcache._pool.tier_requests import scope_of
from shmcache._tiers.base import Place
from shmcache._tiers.chunks import Chunk, Incoming, NoRoom, Outgoing
from shmcache._tiers.counters import TierCounters
from shmcache._tiers.disk.folder import MAX_MARKS_BYTES, DiskFolder
from shmcache._tiers.disk.index import ROOT, DiskIndex, Stored
from shmcache._tiers.disk.record_file import BLOCK, RecordFile, largest_file, scratch
from shmcache._tiers.record import NO_PARENT, BadRecord, Header, Keyspace, checksum
from shmcache._util.sizes import format_size

log = logging.getLogger(__name__)

# Several records are on the way at once, so that one's checksum and codec overlap the others' I/O.
DEPTH = 4
_DIRECTORY_ENTRY_BYTES = 256
_SQUEEZE_SECONDS = 2.0


def max_records(size: int) -> int:
    """What bounds the index's memory. Chunks of KV take megabytes, and never get this far."""
    return min(max(size >> 19, 1 << 16), size >> 13, 1 << 22)


class DiskTier:
    readable = True

    def __init__(self, folder: DiskFolder, size: int, counters: TierCounters) -> None:
        self.counters = counters
        self.loaded = threading.Event()
        self._folder = folder
        self._max_records = max_records(size)
        overhead = 2 * MAX_MARKS_BYTES + 4 * BLOCK + self._max_records * _DIRECTORY_ENTRY_BYTES
        self._limit = size - overhead
        self._squeezed_to, self._squeezed_until = 0, 0.0
        self._lock = threading.Lock()
        self._index = DiskIndex()
        self._writing: set[bytes] = set()
        self._stamp_of: Callable[[int], int] | None = None
        self._savers = ThreadPoolExecutor(DEPTH, "shmcache-disk-write")
        self._loaders = ThreadPoolExecutor(DEPTH, "shmcache-disk-read")

    def close(self) -> None:
        self._savers.shutdown()
        self._loaders.shutdown()
        self._folder.close()

    def purge(self, stamp_of: Callable[[int], int]) -> None:
        """Has the writer delete the files that a clear has put out of reach."""
        with self._lock:
            self._stamp_of = stamp_of

    def prepare(self) -> bool:
        if not self.loaded.is_set():
            self._scan()
        with self._lock:
            stamp_of, self._stamp_of = self._stamp_of, None
            records = list(self._index) if stamp_of else []
        for record in records:
            if stamp_of and record.stamp < stamp_of(record.scope):
                self._drop(record)
        return True

    def touch(self, keyspace: Keyspace, keys: Sequence[bytes]) -> list[bool]:
        return [self._touch(keyspace.name(key)) for key in keys]

    def remove(self, keyspace: Keyspace, key: bytes) -> None:
        if record := self._index.get(keyspace.name(key)):
            self._drop(record)

    def write(self, keyspace: Keyspace, chunks: Iterable[Outgoing]) -> None:
        pending: deque[Future[None]] = deque()
        refused: set[bytes] = set()
        try:
            for chunk in chunks:
                method, record = scratch.codec.choose(chunk.data), None
                if chunk.source.parent not in refused:  # Without its head nobody could use it.
                    record = self._admit(
                        keyspace, chunk.source, largest_file(len(chunk.data), method)
                    )
                if record is None:
                    refused.add(chunk.source.key)
                    chunk.release()
                    continue
                pending.append(self._savers.submit(self._save, keyspace, chunk, method, record))
                if len(pending) > DEPTH:
                    pending.popleft().result()
        finally:
            for job in pending:
                job.result()

    def read(self, keyspace: Keyspace, keys: Sequence[bytes], place: Place) -> int:
        pending: deque[Future[bool]] = deque()
        done: list[bool] = []
        try:
            for key in keys:
                try:
                    job = self._begin_load(keyspace, key, place)
                except NoRoom:
                    if not pending:
                        raise
                    wait(pending)  # One client may have only so much reserved at once.
                    job = self._begin_load(keyspace, key, place)
                if job is None:
                    break
                pending.append(job)
                if len(pending) > DEPTH:
                    done.append(pending.popleft().result())
                    if not done[-1]:
                        break
        finally:
            done.extend(job.result() for job in pending)
        return [*done, False].index(False)

    def _begin_load(self, keyspace: Keyspace, key: bytes, place: Place) -> Future[bool] | None:
        """Reserves here, in order, so that each chunk finds its parent; the rest is a loader's."""
        record = self._index.get(keyspace.name(key))
        if record is None or record.name in self._writing:
            return None
        with contextlib.ExitStack() as held:
            try:
                file = held.enter_context(RecordFile(self._folder.records / record.file_name))
                header = file.read_header(keyspace, key)
            except (OSError, BadRecord) as error:
                self._give_up(record, error)
                return None
            chunk = place(header)
            if chunk is not None:
                held.enter_context(chunk)
            return self._loaders.submit(self._load, record, file, header, chunk, held.pop_all())

    def _load(
        self,
        record: Stored,
        file: RecordFile,
        header: Header,
        chunk: Incoming | None,
        held: contextlib.ExitStack,
    ) -> bool:
        try:
            with held:
                if chunk is not None:
                    file.read_value(header, chunk.data)
                    self.counters.add("read_bytes", file.moved_bytes)
                    chunk.commit()
        except (OSError, BadRecord) as error:
            self._give_up(record, error)
            return False
        return True

    def _give_up(self, record: Stored, error: Exception) -> None:
        with self._lock:
            evicted = self._index.get(record.name) is None or record.name in self._writing
        if not evicted:
            self.counters.fail(f"removed the record {record.file_name}: {error}")
            self._drop(record)

    def _admit(self, keyspace: Keyspace, chunk: Chunk, size: int) -> Stored | None:
        """Makes room for `chunk` and enters it in the index, at the most that it can take."""
        name = keyspace.name(chunk.key)
        parent = ROOT if chunk.parent == NO_PARENT else keyspace.name(chunk.parent)
        if name in self._writing:
            return None
        if old := self._index.get(name):
            self._drop(old)
        if not self._make_room(size, parent):
            return None
        record = Stored(
            name, parent, scope_of(keyspace.namespace), keyspace.stamp, size, time.time_ns()
        )
        with self._lock:
            self._writing.add(name)
            self._index.add(record)
        return record

    def _make_room(self, size: int, parent: bytes) -> bool:
        limit = self._squeezed_to if time.monotonic() < self._squeezed_until else self._limit
        while size <= limit:
            with self._lock:
                crowded = len(self._index) >= self._max_records
                if self._index.total_bytes + size <= limit and not crowded:
                    return True
                victim = self._index.victim({parent, *self._writing})
            if victim is None:
                break
            self._drop(victim)
        return False

    def _save(self, keyspace: Keyspace, chunk: Outgoing, method: int, record: Stored) -> None:
        path = self._folder.records / record.file_name
        temporary = path.with_suffix(".new")
        size = 0
        try:
            with RecordFile(temporary, create=True) as file:
                file.write(chunk.header(keyspace, method, checksum(chunk.data)), chunk.data)
            if chunk.release():
                temporary.rename(path)
                chunk.stored, size = True, file.moved_bytes
                self.counters.add("written_bytes", size)
        except OSError as error:
            self.counters.fail(f"cannot write to {self._folder.path}: {error.strerror}")
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                # Others have taken the space. Turn over what we have, and try to grow again later.
                with self._lock:
                    unsaved = [self._index.get(name) for name in self._writing]
                    self._squeezed_to = self._index.total_bytes - sum(r.size for r in unsaved if r)
                    self._squeezed_until = time.monotonic() + _SQUEEZE_SECONDS
        finally:
            chunk.release()
            if not chunk.stored:
                self._unlink(temporary.name)
            with self._lock:
                self._writing.remove(record.name)
                wanted = self._index.pop(record.name) is not None
                if chunk.stored and wanted:
                    self._index.add(record._replace(size=size))
                self.counters.set_stored(self._index.total_bytes)
            if not wanted:
                self._unlink(record.file_name)

    def _touch(self, name: bytes) -> bool:
        record = self._index.get(name)
        if record is None:
            return False
        try:
            # The file's time carries the order of eviction over a restart.
            os.utime(self._folder.records / record.file_name)
        except FileNotFoundError:
            self._drop(record)
        except OSError as error:
            self.counters.fail(f"cannot touch {record.file_name}: {error.strerror}")
        with self._lock:
            return self._index.touch(name, time.time_ns())

    def _drop(self, record: Stored) -> None:
        with self._lock:
            # It may have been written anew since, under another parent and so another file name.
            record = self._index.pop(record.name) or record
            self.counters.set_stored(self._index.total_bytes)
        self._unlink(record.file_name)

    def _unlink(self, file_name: str) -> None:
        try:
            (self._folder.records / file_name).unlink(missing_ok=True)
        except OSError as error:
            self.counters.fail(f"cannot remove {file_name}: {error.strerror}")

    def _files(self) -> Iterator[os.DirEntry[str]]:
        self._folder.remove_outdated()
        with contextlib.suppress(FileNotFoundError), os.scandir(self._folder.records) as files:
            yield from files

    def _scan(self) -> None:
        """Indexes the files. Each can be read as soon as it is found."""
        with self._lock:
            self._index = DiskIndex()
        for file in self._files():
            try:
                status = file.stat(follow_symlinks=False)
                record = Stored.from_file(file.name, status.st_size, status.st_mtime_ns)
            except (OSError, ValueError):
                self._unlink(file.name)  # A write that was cut off.
                continue
            if self._index.get(record.name) or len(self._index) >= self._max_records:
                self._unlink(file.name)
                continue
            with self._lock:
                self._index.add(record)
        self._make_room(0, ROOT)  # The size may be smaller than last time.
        self.counters.set_stored(self._index.total_bytes)
        self._warn_of_shortage()
        self.loaded.set()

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
