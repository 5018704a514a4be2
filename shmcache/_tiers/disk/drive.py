"""One drive of the disk tier: its directory, its records and its threads.

Only a drive's own threads do I/O on it. So a drive that hangs can be left behind, and holds up no
other drive.
"""

from __future__ import annotations

import contextlib
import errno
import math
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from shmcache._pool.tier.chunks import Outgoing
from shmcache._pool.tier.disk_index import Stored
from shmcache._tiers import codec
from shmcache._tiers.counters import TierCounters
from shmcache._tiers.disk.folder import DiskFolder
from shmcache._tiers.disk.record_file import RecordFile, scratch
from shmcache._tiers.disk.store import DiskStore
from shmcache._tiers.jobs import finishes
from shmcache._tiers.record import BadRecord, Header, Keyspace

T = TypeVar("T")

_STALL_SECONDS = 5.0  # A drive counts as hung while one call to it has taken this long.
_SUSPECT_SECONDS = 10.0  # After an error, other drives are preferred for this long.
# These errors show that the record's file is gone or is no file. Others may pass.
_NOT_A_RECORD = (errno.ENOENT, errno.ELOOP, errno.EISDIR, errno.ESPIPE, errno.ENXIO)


class Drive:
    """A directory on one drive, and `threads` threads each for reading and for writing it.

    Attributes:
        given_bytes: How much this daemon has sent here, by which the drives take turns.
    """

    def __init__(
        self, folder: DiskFolder, size: int, threads: int, counters: TierCounters, max_age: int
    ) -> None:
        self.folder, self.size = folder, size
        self.store = DiskStore(folder, size, counters, self.note_progress, max_age)
        self.given_bytes = 0
        self.writers = ThreadPoolExecutor(threads, "shmcache-disk-write")
        self.readers = ThreadPoolExecutor(threads, "shmcache-disk-read")
        self._errands = ThreadPoolExecutor(2, "shmcache-disk-errand")
        self._counters = counters
        self._waiting_since: dict[int, float] = {}  # By thread, for those that are doing I/O.
        self._failed_at = -math.inf

    def close(self) -> None:
        for threads in (self.writers, self.readers, self._errands):
            threads.shutdown()
        try:
            self.store.save_index()
        finally:
            self.folder.close()

    def is_hung(self) -> bool:
        since = min(self._waiting_since.copy().values(), default=math.inf)
        return time.monotonic() - since > _STALL_SECONDS

    def is_suspect(self) -> bool:
        return time.monotonic() - self._failed_at < _SUSPECT_SECONDS or self.is_hung()

    @contextlib.contextmanager
    def doing_io(self) -> Iterator[None]:
        """Watches the block for a hang or an error. A long one must call `note_progress`."""
        thread = threading.get_ident()
        try:
            self._waiting_since[thread] = time.monotonic()
            yield
        except OSError as error:
            if error.errno not in (*_NOT_A_RECORD, errno.ENOSPC, errno.EDQUOT):
                self._failed_at = time.monotonic()
            raise
        finally:
            if thread in self._waiting_since:
                del self._waiting_since[thread]

    def note_progress(self) -> None:
        if (thread := threading.get_ident()) in self._waiting_since:
            self._waiting_since[thread] = time.monotonic()

    def call(self, errand: Callable[[], T]) -> T:
        """Runs `errand` on one of the drive's threads. Raises `OSError` if the drive hangs."""

        def watched() -> T:
            with self.doing_io():
                return errand()

        if not self.is_hung() and finishes(job := self._errands.submit(watched), self.is_hung):
            return job.result()
        raise OSError(errno.ETIMEDOUT, "the drive does not answer", str(self.folder.path))

    def touch(self, names: Sequence[bytes]) -> list[bytes]:
        """Marks the records as used, and returns the names of those that exist."""
        return self.call(lambda: list(filter(self.store.touch, names)))

    def save(
        self,
        keyspace: Keyspace,
        chunk: Outgoing,
        record: Stored,
        victims: Sequence[Stored],
        compress: bool,
    ) -> None:
        """Writes a record that has been reserved, in place of the records that it evicted."""
        store, disk_is_full = self.store, False
        temporary = store.temporary_name()
        try:
            with self.doing_io():
                store.recycle(victims, temporary)
                method = scratch.codec.choose(chunk.data) if compress else codec.RAW
                with RecordFile(store.path_of(temporary), self.note_progress, create=True) as file:
                    file.write(Header.of(chunk, keyspace, method, 0), chunk.data)
                if chunk.validate() and store.publish(record, temporary, file.moved_bytes):
                    self._counters.add("written_bytes", file.moved_bytes)
                    chunk.stored = True
        except OSError as error:
            self._counters.fail(f"cannot write to {self.folder.path}: {error.strerror}")
            disk_is_full = error.errno in (errno.ENOSPC, errno.EDQUOT)
            if error.errno == errno.ENOENT:  # The directory has gone.
                self._failed_at = time.monotonic()
        finally:
            if not chunk.stored:
                chunk.abandon()
                store.release(record, disk_is_full=disk_is_full)
                with self.doing_io():
                    store.unlink(temporary)

    def note_failed_read(self, record: Stored, error: OSError | BadRecord) -> None:
        current, path = self.store.get(record.name), self.store.path_of(record.file_name)
        if current is None or current.parent != record.parent:
            return  # It was evicted or replaced meanwhile.
        if isinstance(error, OSError) and error.errno not in _NOT_A_RECORD:
            self._counters.fail(f"cannot read the record {path}: {error.strerror}")
            return
        with self.doing_io():
            self.store.drop(record)
        # After a kill, the index file still has the records that were evicted last.
        if self.store.listed.is_set() or not isinstance(error, FileNotFoundError):
            self._counters.fail(f"removed the record {path}: {error}")
