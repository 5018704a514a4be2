"""Carries a clear from a client to the disk, the server, and the pools of other nodes.

A client's clear raises the namespace's epoch, leaves a note in the pool, and raises the epoch
again. The daemon turns the note into a new mark. What keeps cleared KV out is the order of reading:

1. A writer takes the mark, then pins. A chunk from before the clear cannot be pinned once the
   note exists, so it never goes out under the new mark.
2. A reader takes the epoch, sees that no note is waiting, then takes the mark. If the mark is the
   old one, the second raise is still to come, and the pool refuses what the reader brings.
3. The daemon raises the epoch with every mark, under the lock that 1 and 2 take. That is how
   another node's clear arrives. For a local one, it drops what a reader brought between the
   client's first raise and its note, which a writer could otherwise send out under the new mark.
"""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from shmcache._pool.tier_requests import scope_of
from shmcache._tiers.channel import Channel
from shmcache._tiers.clear_table import ClearTable, Stamp
from shmcache._tiers.disk.folder import DiskFolder
from shmcache._tiers.disk.tier import DiskTier
from shmcache._tiers.record import Keyspace, TierError

if TYPE_CHECKING:
    from shmcache._tiers.remote.tier import RemoteTier

log = logging.getLogger(__name__)


class Clears:
    def __init__(
        self, channel: Channel, disk: tuple[DiskFolder, DiskTier] | None, remote: RemoteTier | None
    ) -> None:
        self._channel = channel
        self._disk = disk
        self._remote = remote
        self._lock = threading.Lock()  # For the marks; never held across I/O.
        self._round = threading.Lock()
        self._marks = ClearTable(channel.load_marks())
        self._saved: dict[int, Stamp] | None = None
        self._purged: dict[int, Stamp] | None = None
        self._agreed: tuple[dict[int, int], dict[int, Stamp]] | None = None
        self._lingering: set[int] = set()
        self._round_began = 0.0
        self._has_read = False  # Until then, rule 3 would only drop what was stored after a clear.
        if disk:
            self._change(lambda marks: marks.merge(disk[0].marks))
            self.check_disk()

    def current(self, namespace: str) -> Keyspace:
        """Where `namespace` is in the tiers now."""
        return self._current(namespace, lambda: 0)[0]

    def for_reading(self, namespace: str, epoch_of: Callable[[], int]) -> tuple[Keyspace, int]:
        """As `current`, and the epoch under which its records may enter the pool."""
        self._has_read = True
        return self._current(namespace, epoch_of)

    def _current(self, namespace: str, epoch_of: Callable[[], int]) -> tuple[Keyspace, int]:
        while True:
            with self._lock:
                epoch = epoch_of()
                if not self._channel.has_notes():
                    return Keyspace(namespace, self._marks.of(scope_of(namespace))), epoch
            self.refresh()

    def refresh(self) -> None:
        """Brings the pool, the disk and the server, as far as they answer, to the same marks."""
        called = time.monotonic()
        with self._round:
            if self._round_began > called:
                return  # Threads that wait together share a round, and so one trip to the server.
            began = time.monotonic()
            asked = self._channel.clears_asked()
            with self._channel.notes() as scopes:
                self._clear(scopes)
            # The disk first: it must not wait for a server that hangs.
            on_disk = self._save()
            on_server = self._exchange()
            self._channel.settle_clears(asked, everywhere=self._save() and on_disk and on_server)
            self._round_began = began

    def check_disk(self) -> None:
        """Takes in the clears that clients have left on the disk, and restores removed marks."""
        if self._disk is None:
            return
        folder, _ = self._disk
        with self._round:
            if not folder.is_whole():
                self._saved = None
            notes = folder.notes()
            # A note that cannot be removed yet must not clear again each time it is seen.
            self._clear(notes.keys() - self._lingering)
            self._lingering = set(notes)
            if self._save():
                for scope, path in notes.items():
                    path.unlink(missing_ok=True)
                    self._lingering.remove(scope)

    def _clear(self, scopes: set[int]) -> None:
        def clear(marks: ClearTable) -> set[int]:
            for scope in scopes:
                marks.clear(scope)
            return scopes if self._has_read else set()

        if scopes:
            self._change(clear)

    def _change(self, change: Callable[[ClearTable], set[int]]) -> None:
        with self._lock:
            before = dict(self._marks.table)
            # If the daemon dies between these steps, the next one just empties the scopes again.
            self._channel.empty(change(self._marks))
            self._marks.prune()
            if self._marks.table != before:
                self._channel.store_marks(self._marks.table)

    def _save(self) -> bool:
        if self._disk is None or self._saved == self._marks.table:
            return True
        folder, tier = self._disk
        table = dict(self._marks.table)
        if table != self._purged:
            tier.purge(ClearTable(table).of)
            self._purged = table
        try:
            folder.save(table)
        except OSError as error:
            self._saved = None
            tier.counters.fail(f"cannot save the clear marks in {folder.path}: {error.strerror}")
            return False
        self._saved = table
        return True

    def _exchange(self) -> bool:
        remote = self._remote
        if remote is None:
            return True
        if not remote.reachable:
            return False
        try:
            server = remote.read_marks()
            if (server, self._marks.table) != self._agreed:
                self._change(lambda marks: marks.merge_server(server))
                if news := self._marks.unknown_to(server):
                    remote.write_marks(news)
                    published = {scope: Stamp(value, value) for scope, value in news.items()}
                    self._change(lambda marks: marks.merge(published))
                else:
                    self._agreed = server, dict(self._marks.table)
        except TierError as error:
            remote.in_step = False
            remote.counters.fail(str(error))
            return False
        if not remote.in_step:
            log.info("the remote tier is in use")
        remote.in_step = True
        return True
