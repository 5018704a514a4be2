"""Turns clients' clears into stamps, and keeps the pool's and the disk's tables of them current.

A client's clear raises the namespace's epoch, records a pending clear in the pool, and raises the
epoch again. The daemon turns the pending clear into a new stamp. The order of reading keeps cleared
KV out:

1. A writer takes the stamp, and then pins. A chunk from before the clear cannot be pinned once the
   clear is pending, so it never goes out under the new stamp.
2. A reader takes the epoch, sees that no clear is pending, and then takes the stamp. If the stamp
   is the old one, the second raise is still to come, and the pool refuses what the reader brings.
3. The daemon raises the epoch with every stamp, under the lock that rules 1 and 2 take. That is how
   another node's clear arrives. For a local one, it drops what a reader brought between the
   client's first two steps, which a writer could otherwise send out under the new stamp.

`server_sync` does the same for the server's table.
"""

from __future__ import annotations

import contextlib
import logging
import threading
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import NamedTuple

from shmcache._pool.tier.area import MAX_SCOPES, REMOTE, Stamp, TierArea
from shmcache._pool.tier.requests import EVERYTHING, scope_of
from shmcache._tiers.clear_table import ClearTable
from shmcache._tiers.disk.tier import DiskTier
from shmcache._tiers.record import Keyspace
from shmcache._util.text import counted

log = logging.getLogger(__name__)

OVERFLOW = f"{MAX_SCOPES:,} different namespaces have been cleared, which fills the table of clears"


class Merged(NamedTuple):
    news: set[int]  # The scopes that other nodes have cleared.
    to_publish: dict[int, int]
    complete: bool  # False if a clear was made while the server's table was being read.


class Clears:
    """The table of clears. No method but `save` and `check_disk` does any I/O.

    Attributes:
        taken: How many of the clients' clears the table reflects.
        overflowed: Whether a full table has caused a clear of everything that is not published.
    """

    def __init__(self, area: TierArea, disk: DiskTier | None, *, has_remote: bool) -> None:
        """Must be made before the tiers are switched, while the pool still shows the last ones."""
        self.taken, self.overflowed = 0, False
        self._area, self._disk = area, disk
        self._lock = threading.Lock()
        self._table = ClearTable(area.load_stamps())
        self._purged: dict[int, Stamp] | None = None
        self._cleared_since_read: set[int] = set()
        self._has_read = False  # Until then, rule 3 would only drop what was stored after a clear.
        # A clear goes to the server only if the pool had a remote tier when it was made.
        self._shared = area.is_enabled(REMOTE)
        if disk:
            with self._lock, self._changing():
                area.empty(self._table.merge(disk.folder.stamps))
        pending = self.take_pending()
        # The client that left one of these in the pool may have left a file for it too, if the
        # pool knew the directory. Otherwise the file is another clear, from an earlier pool.
        self._applied_files = set(pending if disk and area.had_folder(disk.folder.path) else ())
        self._shared = has_remote
        self.check_disk()
        local = {s for s in pending if self._table.shared_of(s) < self._table.of(s)}
        if has_remote and local:
            log.warning(
                "a clear of %s was made before this pool had a remote tier, so it has not reached "
                "the server, and a prefetch can load that KV from there. To remove it from the "
                "server and from every node, clear again now.",
                self.describe(local),
            )

    def keyspace(self, namespace: str, tier: int) -> Keyspace:
        """Where `namespace` is in the tier now."""
        return self._keyspace(namespace, tier, lambda: 0)[0]

    def for_reading(
        self, namespace: str, tier: int, epoch_of: Callable[[], int]
    ) -> tuple[Keyspace, int]:
        """As `keyspace`, and the epoch under which its records may enter the pool."""
        self._has_read = True
        return self._keyspace(namespace, tier, epoch_of)

    def _keyspace(
        self, namespace: str, tier: int, epoch_of: Callable[[], int]
    ) -> tuple[Keyspace, int]:
        while True:
            with self._lock:
                epoch = epoch_of()
                if not self._area.has_pending_clears():
                    stamp_of = self._table.shared_of if tier == REMOTE else self._table.of
                    return Keyspace(namespace, stamp_of(scope_of(namespace))), epoch
            self.take_pending()

    def take_pending(self) -> set[int]:
        """Gives a new stamp to each scope that clients have cleared, and returns those scopes."""
        with self._lock:
            asked = self._area.clears_asked()
            with self._area.pending_clears() as scopes:
                self._clear(scopes)
            self.taken = asked
        return scopes

    def describe(self, scopes: Collection[int]) -> str:
        """The scopes in words, for the log."""
        if EVERYTHING in scopes:
            return "every namespace"
        if len(scopes) > 3:
            return counted(len(scopes), "namespace")
        names = ((self._area.namespace_of(scope), scope) for scope in sorted(scopes))
        return ", ".join(
            f"the namespace {name!r}"
            if name
            else f"a namespace that is not in this pool ({s:016x})"
            for name, s in names
        )

    # The disk's table. One thread makes these calls.

    def save(self) -> bool:
        """Brings the disk's table up to date, and says whether that worked."""
        if self._disk is None:
            return True
        with self._lock:
            rows = self._table.rows()
        if rows != self._purged:
            self._disk.purge(ClearTable(rows).of)
            self._purged = rows
        try:
            self._disk.folder.save(rows)
        except OSError as error:
            where = self._disk.folder.path
            self._disk.counters.fail(f"cannot save the clears in {where}: {error.strerror}")
            return False
        return True

    def check_disk(self) -> None:
        """Takes in the clears that clients have left on the disk, and restores a removed table."""
        if self._disk is None:
            return
        self._disk.folder.verify()
        files = self._disk.folder.pending_clears()
        with self._lock:
            # A file that cannot be removed yet must not clear again each time it is seen.
            self._clear(files.keys() - self._applied_files)
        self._applied_files = set(files)
        if self.save():
            for scope, path in files.items():
                path.unlink(missing_ok=True)
                self._applied_files.remove(scope)

    # The server's table. One thread makes these calls.

    def begin_exchange(self) -> int:
        """To be called before the server's table is read. Returns `taken`."""
        with self._lock:
            self._cleared_since_read = set()
            return self.taken

    def merge_server(self, server: Mapping[int, int]) -> Merged:
        with self._lock:
            with self._changing():
                news = self._table.news_in(server)
                self._area.empty(news)
                self._table.merge_server(server)
            unknown = self._table.unknown_to(server)
            # A stamp is published only against a table that was read after it was made. Otherwise
            # an earlier clear by a node whose clock is ahead could hide it.
            late = self._cleared_since_read
            return Merged(news, {s: v for s, v in unknown.items() if s not in late}, not late)

    def note_published(self, stamps: Mapping[int, int]) -> None:
        with self._lock, self._changing():
            self.overflowed &= EVERYTHING not in stamps
            self._table.merge({scope: Stamp(value, value) for scope, value in stamps.items()})

    # These need the lock.

    def _clear(self, scopes: set[int]) -> None:
        if scopes:
            with self._changing():
                self._area.empty(scopes if self._has_read else ())
                self._cleared_since_read |= scopes
                self._table.clear(scopes, shared=self._shared)

    @contextlib.contextmanager
    def _changing(self) -> Iterator[None]:
        """Stores the table in the pool after the block has emptied scopes and changed it.

        If the daemon dies in between, the next one just empties the scopes again.
        """
        yield
        if self._table.prune(shared=self._shared):
            self.overflowed = self._shared
            where = "the tiers and on every other node" if self._shared else "the disk tier"
            log.warning("%s, so every namespace is cleared in %s", OVERFLOW, where)
        self._area.store_stamps(self._table.rows())
