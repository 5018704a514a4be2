"""Loads one prefix from the drives into the pool, several records at a time.

Room can be reserved only once a record's header is known, and reading the header by itself costs
about a tenth of a drive's time. But a prompt's chunks are mostly alike. So if a file is as large as
its parent's, its header is guessed from the parent's, and then read in one call with the value. A
wrong guess commits nothing, and the prefix is loaded again without guesses.
"""

from __future__ import annotations

import threading
from collections.abc import Iterable
from concurrent.futures import Future, wait
from dataclasses import replace

from shmcache._pool.chunk import Reservation
from shmcache._pool.tenants import Origin
from shmcache._pool.tier.disk_index import Stored
from shmcache._tiers import codec
from shmcache._tiers.base import Reserve
from shmcache._tiers.counters import TierCounters
from shmcache._tiers.disk.drive import Drive
from shmcache._tiers.disk.record_file import RecordFile, WrongGuess
from shmcache._tiers.jobs import Jobs
from shmcache._tiers.record import BadRecord, Header, Keyspace
from shmcache.errors import PutRefused

_TURN_SECONDS = 5.0
_LEAST_GUESSED_BYTES = 64 << 10  # Smaller files are often of one size by their padding alone.


class _Turn:
    """Lets the records reserve in order, so that each chunk finds its parent in the pool."""

    def __init__(self, record: Stored, key: bytes, earlier: Iterable[Future[None]]) -> None:
        self.record, self.key = record, key
        self.earlier = list(earlier)  # The loads that were unfinished when this one began.
        self.over = threading.Event()
        self.header: Header | None = None  # Set once its room is reserved.


class PrefixLoad:
    """One pass over a prefix's records.

    Attributes:
        guessed_wrong: Whether the pass ended early for that reason.
    """

    def __init__(
        self, keyspace: Keyspace, reserve: Reserve, counters: TierCounters, *, guess: bool
    ) -> None:
        self.guessed_wrong = False
        self._keyspace, self._reserve, self._counters = keyspace, reserve, counters
        self._may_guess = guess
        self._failed = False

    def run(self, records: Iterable[tuple[bytes, Drive, Stored]], depth: int) -> None:
        """Takes each record with its key and its drive, and has `depth` of them under way."""
        previous = None
        with Jobs(depth) as jobs:
            for key, drive, record in records:
                turn = _Turn(record, key, jobs.unfinished)
                jobs.add(drive.readers.submit(self._load, drive, turn, previous), drive.is_hung)
                previous = turn
                jobs.wait_for_room()
                if self._failed:
                    break

    def _load(self, drive: Drive, turn: _Turn, previous: _Turn | None) -> None:
        reservation = file = None
        try:
            with drive.doing_io():
                file = RecordFile(drive.store.path_of(turn.record.file_name), drive.note_progress)
            guess = self._guess(turn, previous) if previous else None
            with drive.doing_io():
                header = guess or file.read_header(self._keyspace, turn.key)
            self._may_guess &= header.method == codec.RAW
            if previous and not (previous.over.wait(_TURN_SECONDS) and previous.header):
                self._failed = True
                return
            reservation = self._reserve_in_pool(header, turn)
            turn.header = header
            turn.over.set()
            if reservation is not None:
                with drive.doing_io():
                    (file.read_guessed if guess else file.read_value)(header, reservation.data)
                self._counters.add("read_bytes", file.moved_bytes)
                self._counters.add("hits", reservation.commit())
        except WrongGuess:
            self._failed = self.guessed_wrong = True
        except (OSError, BadRecord) as error:
            self._failed = True
            drive.note_failed_read(turn.record, error)
        finally:
            turn.earlier.clear()
            turn.over.set()
            if reservation is not None:
                reservation.abort()
            if file is not None:
                file.close()

    def _guess(self, turn: _Turn, previous: _Turn) -> Header | None:
        record, above = turn.record, previous.record
        is_alike = record.parent == above.name and record.size == above.size >= _LEAST_GUESSED_BYTES
        if not (self._may_guess and is_alike and previous.over.wait(_TURN_SECONDS)):
            return None
        if previous.header is None or previous.header.method != codec.RAW:
            return None
        guess = replace(previous.header, key=turn.key, parent=previous.key)
        if not record.computed_ms:
            return guess
        origin = Origin(record.tenant, record.computed_ms)
        return replace(guess, origin=origin, tenant_stamp=record.tenant_stamp)

    def _reserve_in_pool(self, header: Header, turn: _Turn) -> Reservation | None:
        try:
            return self._reserve(header)
        except PutRefused:
            wait(turn.earlier, _TURN_SECONDS)  # One client may have only so much reserved at once.
            if self.guessed_wrong:  # That took away the chunk's parent.
                raise WrongGuess from None
            return self._reserve(header)
