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

A tenant's clear follows the same rules, with the pool's purge in the place of each raise.

`server_sync` does the same for the server's table.

Stamps go only to the fleet in which they were made. A server at another address is another fleet's.
So is one at the same address whose table does not know ours, unless it has just lost that table.
"""

from __future__ import annotations

import contextlib
import logging
import threading
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import NamedTuple

from shmcache._pool.tenants import name_of
from shmcache._pool.tier.area import MAX_SCOPES, REMOTE, Stamp, TierArea
from shmcache._pool.tier.requests import EVERYTHING, scope_of, tenant_in
from shmcache._tiers.clear_table import ADDRESS_BITS, LOCAL_ROW, ClearTable, Fleet
from shmcache._tiers.disk.tier import DiskTier
from shmcache._tiers.record import Keyspace
from shmcache._tiers.remote.server_table import Snapshot
from shmcache._tiers.remote.url import RemoteUrl
from shmcache._tiers.tenant_rows import (
    EVERY_TENANT_SCOPE,
    RETIRED_AT_ONCE,
    has_seen_all_below,
    is_one_tenant,
)
from shmcache._util.text import counted

log = logging.getLogger(__name__)

OVERFLOW = f"{MAX_SCOPES:,} different namespaces or tenants are in the table of clears"


class Merged(NamedTuple):
    news: set[int]  # The scopes of the clears that only the server's table had.
    to_publish: dict[int, int]
    complete: bool  # False if a clear was made while the server's table was being read.
    fleet: int
    horizon: int


class Clears:
    """The table of clears. No method but `save` and `check_disk` does any I/O.

    Attributes:
        taken: How many of the clients' clears the table reflects.
        unpublished: How many scopes have a clear that the server has yet to be sent.
        overflowed: Whether a full table has caused a clear of everything that is not published.
    """

    def __init__(self, area: TierArea, disk: DiskTier | None, server: RemoteUrl | None) -> None:
        """Must be made before the tiers are switched, while the pool still shows the last ones."""
        self.taken, self.unpublished, self.overflowed = 0, 0, False
        self._area, self._disk = area, disk
        self._lock = threading.Lock()
        self._table = ClearTable(area.load_stamps())
        self._rows = self._table.rows()  # Replaced, and never changed, when the table changes.
        self._frozen = ClearTable(self._rows)  # So is this.
        self._purged: dict[int, Stamp] | None = None
        self._saved: dict[int, Stamp] | None = None
        self._cleared_since_read: set[int] = set()
        self._has_read = False  # Until then, rule 3 would only drop what was stored after a clear.
        self._has_met_server = False
        self._server_table: int | None = None  # The ID of the last table that was read there.
        self._last_sent: Mapping[int, int] = {}
        # The shared clears since this daemon's start. They are for its server, whichever that is.
        self._cleared_here: set[int] = set()
        # The fleet that was left for a new address, and the clears that it was still owed.
        self._left: tuple[int, set[int]] = 0, set()
        area.note_past_tiers()
        # A clear goes to the server only if the pool had a remote tier when it was made.
        self._shared = area.is_enabled(REMOTE)
        on_disk = ClearTable(disk.folder.stamps if disk else {})
        with self._lock, self._changing():
            area.empty(self._table.merge_copy(on_disk.rows()))
            if disk and disk.folder.oldest_retirement() < self._table.retired_at:
                log.warning(
                    "a drive has missed clears of tenants, so the disk drops all tenants' KV"
                )
                self._table.clear([EVERY_TENANT_SCOPE], shared=False)
        pending = self.take_pending()
        # The client that left one of these in the pool may have left a file for it too, if the
        # pool knew the directory. Otherwise the file is another clear, from an earlier pool.
        self._applied_files = set(pending if disk and area.had_folder(disk.folder.path) else ())
        if (fleet := on_disk.fleet) is None:
            self._shared = server is not None
        else:
            self._shared = fleet.is_attached and fleet.is_same(self._table.fleet)
        self.check_disk()
        local = {s for s in pending if self._table.shared_of(s) < self._table.of(s)}
        if server and local:
            self._warn_of_local(local)
        with self._lock, self._changing():
            self._attach(server)

    def end_start_up(self) -> None:
        """Must be called just before the tiers are switched, and before any thread is started.

        Reaching the server can take seconds. A client that cleared meanwhile saw no remote tier if
        the pool had none, and was told that its clear is local.
        """
        if self._shared and not self._area.is_enabled(REMOTE):
            self._shared = False
            if local := self.take_pending():
                self._warn_of_local(local)
            self.check_disk()
            self._shared = True

    def _warn_of_local(self, scopes: Collection[int]) -> None:
        log.warning(
            "a clear of %s was made before this pool had a remote tier, so it has not reached "
            "the server, and a prefetch can load that KV from there. To remove it from the "
            "server and from every node, clear again now.",
            self.describe(scopes),
        )

    def _attach(self, server: RemoteUrl | None) -> None:
        fleet = self._table.fleet or Fleet()
        if server is not None:
            place = f"{server.host} {server.port} {server.db} {server.prefix}"
            address = scope_of(place) % (1 << ADDRESS_BITS) or 1
            if fleet.address not in (0, address):
                self._left = fleet.id, self._table.leave_fleet()
                fleet = Fleet()
            fleet = fleet._replace(address=address)
        self._shared, self._cleared_here = server is not None, set()
        self._table.fleet = fleet._replace(is_attached=self._shared)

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
                    stamp_of = self._frozen.shared_of if tier == REMOTE else self._frozen.of
                    return Keyspace(namespace, stamp_of(scope_of(namespace)), stamp_of), epoch
            self.take_pending()

    def take_pending(self) -> set[int]:
        """Gives a new stamp to each scope that clients have cleared, and returns those scopes."""
        with self._lock:
            asked = self._area.clears_asked()
            with self._area.pending_clears() as scopes:
                self._clear(scopes)
            self.taken = asked
        return scopes

    def has_any(self) -> bool:
        """Whether the table has ever had a clear."""
        return any(stamp.value for stamp in self._rows.values())

    def clear_on_disk(self, namespace: str) -> None:
        """Gives up the namespace's records on this machine's drives, and nowhere else."""
        with self._lock, self._changing():
            self._table.clear([scope_of(namespace)], shared=False)

    def retire_tenants(self) -> None:
        """Forgets the tenants' clears that have been erased from every tier, once they are many."""
        with self._lock:
            if len(self._rows) < RETIRED_AT_ONCE:
                return
            rows = self._table.retirable()
            if self._disk:
                rows = {s: it for s, it in rows.items() if self._disk.has_erased(s, it.value)}
            if len(rows) >= RETIRED_AT_ONCE:
                with self._changing():
                    self._table.retire(rows)

    def describe(self, scopes: Collection[int]) -> str:
        """The scopes in words, for the log."""
        if EVERYTHING in scopes:
            return "every namespace"
        if len(scopes) <= 3:
            return ", ".join(map(self._describe_one, sorted(scopes)))
        tenants = sum(map(is_one_tenant, scopes))
        counts = {"namespace": len(scopes) - tenants, "tenant": tenants}
        return " and ".join(counted(count, noun) for noun, count in counts.items() if count)

    def _describe_one(self, scope: int) -> str:
        if name := self._area.namespace_of(scope):
            return f"the namespace {name!r}"
        if is_one_tenant(scope):
            return f"the tenant {name_of(tenant_in(scope))}"
        if scope == EVERY_TENANT_SCOPE:
            return "every tenant"
        return f"a namespace that is not in this pool ({scope:016x})"

    # The disk's table. One thread makes these calls.

    def save(self) -> bool:
        """Brings the disk's table up to date, and says whether that worked."""
        with self._lock:
            rows, frozen = self._rows, self._frozen
        if self._disk is None or rows is self._saved:
            return True
        if rows is not self._purged:
            self._disk.purge(frozen.of, has_tenants=any(map(tenant_in, rows.keys() - {LOCAL_ROW})))
            self._purged = rows
        try:
            self._disk.folder.save(rows)
        except OSError as error:
            where = error.filename
            self._disk.counters.fail(f"cannot save the clears in {where}: {error.strerror}")
            return False
        self._saved = rows
        return True

    def check_disk(self) -> None:
        """Takes in the clears that clients have left on the disk, and restores a removed table."""
        if self._disk is None:
            return
        self._disk.folder.verify()
        self._saved = None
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

    def merge_server(self, snapshot: Snapshot) -> Merged:
        server = snapshot.stamps
        with self._lock:
            with self._changing():
                fleet = self._join(snapshot)
                self._follow_horizon(snapshot)
                news = self._table.news_in(server)
                self._area.empty(news)
                self._table.merge_server(server)
            unknown = self._table.unknown_to(server)
            # A stamp is published only against a table that was read after it was made. Otherwise
            # an earlier clear by a node whose clock is ahead could hide it.
            late = self._cleared_since_read
            to_publish = {s: v for s, v in unknown.items() if s not in late}
            return Merged(news, to_publish, not late, fleet, self._table.horizon)

    def note_published(self, stamps: Mapping[int, int]) -> None:
        with self._lock, self._changing():
            self.overflowed &= stamps.keys().isdisjoint((EVERYTHING, EVERY_TENANT_SCOPE))
            self._last_sent = stamps
            self._table.merge({scope: Stamp(value, value) for scope, value in stamps.items()})

    # These need the lock.

    def _join(self, snapshot: Snapshot) -> int:
        """Leaves the table's fleet if the server is another's. Returns the fleet's ID."""
        table, fleet = self._table, self._table.fleet or Fleet()
        left, owed = self._left
        if not fleet.id:
            is_ours = table.is_known_to(snapshot.stamps)
        else:
            is_ours = fleet.id in snapshot.fleets or snapshot.is_new or self._has_met_server
        if left in snapshot.fleets:  # The same server has a new address.
            table.clear(owed, shared=True)
            owed = set()
        if not is_ours:
            unsent = table.leave_fleet()
            table.clear(unsent & self._cleared_here, shared=True)
            owed |= unsent - self._cleared_here
        if owed:
            log.warning(
                "a clear of %s was made for another server, and had not reached it. It is not "
                "sent to this one. Clear again on a node that uses the other server.",
                self.describe(owed),
            )
        if not is_ours or not fleet.id:
            table.fleet = fleet = fleet._replace(id=snapshot.fleets[0])
        self._has_met_server, self._left, self._cleared_here = True, (0, set()), set()
        return fleet.id

    def _follow_horizon(self, snapshot: Snapshot) -> None:
        """See `tenant_rows` for the rules."""
        table, every = self._table, {EVERY_TENANT_SCOPE}
        if snapshot.horizon > table.horizon:
            if not has_seen_all_below(
                snapshot.horizon, (s.published for s in table.tenants().values())
            ):
                level = logging.WARNING if self._area.is_enabled(REMOTE) else logging.INFO
                log.log(
                    level, "this node has missed clears of tenants, so it drops all tenants' KV"
                )
                self._area.empty(every)
                table.clear(every, shared=False)
            table.horizon = snapshot.horizon
        elif snapshot.horizon < table.horizon and snapshot.is_primary:
            is_new = snapshot.is_new or self._server_table not in (None, snapshot.table_id)
            if not is_new and not every <= table.unpublished():
                log.warning("the server has gone back in time, so every tenant is cleared")
                self._area.empty(every)
                table.clear(every, shared=True)
        # A stamp that took so long to arrive that it was retired at once has told nobody.
        sent, self._last_sent = self._last_sent.items(), {}
        table.clear([s for s, v in sent if is_one_tenant(s) and v < table.horizon], shared=True)
        self._server_table = snapshot.table_id

    def _clear(self, scopes: set[int]) -> None:
        if scopes:
            with self._changing():
                self._area.empty(scopes if self._has_read else ())
                self._cleared_since_read |= scopes
                if self._shared and not self._has_met_server:
                    self._cleared_here |= scopes
                self._table.clear(scopes, shared=self._shared)

    @contextlib.contextmanager
    def _changing(self) -> Iterator[None]:
        """Stores the table in the pool after the block has emptied scopes and changed it.

        If the daemon dies in between, the next one just empties the scopes again.
        """
        yield
        if wide := self._table.prune(shared=self._shared):
            self.overflowed = self._shared
            where = "the tiers and on every other node" if self._shared else "the disk tier"
            log.warning("%s, so %s is cleared in %s", OVERFLOW, self.describe([wide]), where)
        if (rows := self._table.rows()) != self._rows:
            self._area.store_stamps(rows)
            self._rows, self._frozen = rows, ClearTable(rows)
        self.unpublished = len(self._table.unpublished())
