"""Carries a clear from a client to the disk, the server, and the pools of other nodes.

A client's clear raises the namespace's epoch, leaves a note in the pool, and raises the epoch
again. The daemon turns the note into a new mark. What keeps cleared KV out is the order of reading:

1. A writer takes the mark, then pins. A chunk from before the clear cannot be pinned once the
   note exists, so it never goes out under the new mark.
2. A reader takes the epoch, sees that no note is waiting, then takes the mark. If the mark is the
   old one, the second raise is still to come, and the pool refuses what the reader brings.
3. Another node's clear raises the epoch and the mark together, under the lock that 1 and 2 take.
"""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING

from shmcache.prefetch import scope_of
from shmcache.tiers.disk import DiskTier
from shmcache.tiers.disk_folder import DiskFolder
from shmcache.tiers.marks import Mark, Marks
from shmcache.tiers.port import Port
from shmcache.tiers.record import Space, TierError

if TYPE_CHECKING:
    from shmcache.tiers.remote import RemoteTier

log = logging.getLogger(__name__)


class Clears:
    def __init__(
        self, port: Port, disk: tuple[DiskFolder, DiskTier] | None, remote: RemoteTier | None
    ) -> None:
        self._port = port
        self._disk = disk
        self._remote = remote
        self._lock = threading.Lock()  # For the marks; never held across I/O.
        self._round = threading.Lock()
        self._marks = Marks(port.load_marks())
        self._saved: dict[int, Mark] | None = None
        if disk:
            folder, _ = disk
            self._change(lambda marks: marks.merge(folder.marks))
            notes = folder.notes()
            self._clear(set(notes))
            if self._save():
                for path in notes.values():
                    path.unlink(missing_ok=True)

    def current(self, namespace: str, epoch_of: Callable[[], int] = int) -> tuple[Space, int]:
        """Where `namespace` is in the tiers now, and the epoch that goes with that."""
        while True:
            with self._lock:
                epoch = epoch_of()
                if not self._port.has_notes():
                    return Space(namespace, self._marks.of(scope_of(namespace))), epoch
            self.refresh()

    def refresh(self) -> None:
        """Brings the pool, the disk and the server, as far as they answer, to the same marks."""
        with self._round:
            asked = self._port.clears_asked()
            with self._port.notes() as scopes:
                self._clear(scopes)
            # The disk first: it must not wait for a server that hangs.
            on_disk = self._save()
            on_server = self._exchange()
            self._port.settle_clears(asked, everywhere=self._save() and on_disk and on_server)

    def check_disk(self) -> None:
        """Has the next round save the marks again if someone has removed them."""
        if self._disk and not self._disk[0].is_whole():
            self._saved = None

    def _clear(self, scopes: set[int]) -> None:
        def clear(marks: Marks) -> set[int]:
            for scope in scopes:
                marks.clear(scope)
            return set()

        if scopes:
            self._change(clear)

    def _change(self, change: Callable[[Marks], set[int]]) -> None:
        with self._lock:
            before = dict(self._marks.table)
            # If the daemon dies between these steps, the next one just empties the scopes again.
            self._port.empty(change(self._marks))
            self._marks.prune()
            if self._marks.table != before:
                self._port.store_marks(self._marks.table)

    def _save(self) -> bool:
        if self._disk is None or self._saved == self._marks.table:
            return True
        folder, tier = self._disk
        table = dict(self._marks.table)
        tier.purge(Marks(table).of)
        try:
            folder.save(table)
        except OSError as error:
            self._saved = None
            tier.tally.fail(f"cannot save the clear marks in {folder.path}: {error.strerror}")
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
            self._change(lambda marks: marks.merge_server(server))
            if news := self._marks.unknown_to(server):
                remote.write_marks(news)
                published = {scope: Mark(value, value) for scope, value in news.items()}
                self._change(lambda marks: marks.merge(published))
        except TierError as error:
            remote.in_step = False
            remote.tally.fail(str(error))
            return False
        if not remote.in_step:
            log.info("the remote tier is in use")
        remote.in_step = True
        return True
