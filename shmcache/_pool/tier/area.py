"""The daemon's side of the tier area in the pool's file (see src_c/tier/area.h)."""

from __future__ import annotations

import contextlib
import enum
import os
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Literal, NamedTuple

from shmcache._pool import tenants
from shmcache._pool.mapping import Pool
from shmcache._pool.native import ffi, lib, require_ok, text_of
from shmcache._pool.tenants import EVERY_TENANT
from shmcache._pool.tier.chunks import key_of
from shmcache._pool.tier.requests import EVERYTHING, folders_of, scope_of, tenant_in, tenant_scope

DISK, REMOTE = 0, 1
MAX_FOLDERS_BYTES: int = lib.SHMC_TIER_PATH
MAX_SCOPES: int = lib.SHMC_TIER_STAMPS

Count = Literal["hits", "misses", "read_bytes", "written_bytes", "skipped", "errors"]

# The rows that can take the place of others.
_COVERING = EVERYTHING, tenant_scope(0), tenant_scope(EVERY_TENANT)
_IDLE_MS = 1000
_UNFILLED_SLOT_SECONDS = 0.1


class Stamp(NamedTuple):
    """One row of the table of clears."""

    value: int = 0
    published: int = 0  # The largest value that the server is known to have had.


class Outcome(enum.IntEnum):
    """Why the daemon stopped reading for a request."""

    EXHAUSTED = lib.SHMC_TIER_EXHAUSTED
    NO_ROOM = lib.SHMC_TIER_NO_ROOM
    DEFERRED = lib.SHMC_TIER_DEFERRED


class Request(NamedTuple):
    ticket: int
    is_delete: bool
    namespace: str
    keys: list[bytes]
    options: int

    def allows(self, tier: int) -> bool:
        return not self.options >> tier & 1

    @property
    def is_pinned(self) -> bool:
        """Whether the client pins the chunks as they arrive."""
        return not self.options & lib.SHMC_TIER_NOT_PINNED


class Commit(NamedTuple):
    handle: int
    fetched: bool  # Whether the chunk came from a tier.


class TierArea:
    def __init__(self, pool: Pool) -> None:
        self._pool, self._handle = pool, pool.handle
        self._rows: dict[int, tuple[int, Stamp]] = {}  # By scope: its position, and what is there.
        self._clear_doorbell = 0

    def switch_on(self, destinations: Mapping[int, str], folders: Collection[Path] = ()) -> None:
        """Enables the tiers in `destinations`, and disables all others.

        A destination says where a tier's records go. A new one is owed the pool's chunks.
        """
        hashes = {tier: scope_of(destination) for tier, destination in destinations.items()}
        new = {tier for tier in hashes if not self._has_written_to(tier, hashes[tier])}
        if DISK in hashes and not all(map(self.had_folder, folders)):
            new.add(DISK)
        mask = sum(1 << tier for tier in hashes)
        lib.shmc_tier_switch(self._handle, mask, b"\n".join(map(os.fsencode, folders)))
        for tier, destination in hashes.items():
            if tier in new:
                lib.shmc_tier_begin_backfill(self._handle, tier)
            lib.shmc_tier_set_destination(self._handle, tier, destination)

    def _has_written_to(self, tier: int, destination: int) -> bool:
        last = lib.shmc_tier_destination(self._handle, tier)
        # A pool that only daemons before version 0.3 have served holds 0, which counts as a match.
        return self.is_enabled(tier) and last in (destination, 0)

    def is_enabled(self, tier: int) -> bool:
        """Whether the last daemon to start had this tier, even if it has stopped since."""
        return bool(lib.shmc_tier_enabled(self._handle) >> tier & 1)

    def had_folder(self, folder: Path) -> bool:
        """Whether `folder` is a drive of the last disk tier that a daemon of this pool had."""
        return os.fsencode(folder) in folders_of(self._handle)

    def wake(self) -> None:
        """Ends the waits of `next_request`, `wait_for_commits` and `wait_for_clear`."""
        for doorbell in (lib.SHMC_TIER_ASKED, lib.SHMC_TIER_CLEARED):
            lib.shmc_tier_ring_doorbell(self._handle, doorbell)

    def add_count(self, tier: int, count: Count, amount: int) -> None:
        lib.shmc_tier_add(self._handle, tier, getattr(lib, f"SHMC_TIER_{count.upper()}"), amount)

    def set_stored_bytes(self, tier: int, nbytes: int) -> None:
        lib.shmc_tier_set(self._handle, tier, lib.SHMC_TIER_STORED_BYTES, nbytes)

    # The ring of commits

    def next_commits(self, tier: int, most: int) -> tuple[int, list[Commit]]:
        """How many of the tier's oldest commits can no longer be read, and those that follow."""
        deadline = time.monotonic() + _UNFILLED_SLOT_SECONDS
        while lib.shmc_tier_backlog(self._handle, tier):
            commits, lost = ffi.new("shmc_tier_commit[]", most), ffi.new("uint64_t *")
            count = lib.shmc_tier_commits(self._handle, tier, commits, most, lost)
            if count or lost[0]:
                return lost[0], [Commit(c.handle, bool(c.fetched)) for c in commits[0:count]]
            if time.monotonic() >= deadline:
                return 1, []  # A client took this slot, and died or stopped before it filled it.
            time.sleep(0.001)
        return 0, []

    def advance(self, tier: int, count: int) -> None:
        lib.shmc_tier_advance(self._handle, tier, count)

    def wait_for_commits(self, tier: int, seconds: float) -> None:
        lib.shmc_tier_wait_for_commits(self._handle, tier, int(seconds * 1000))

    def backlog(self, tier: int) -> int:
        """How many chunks wait for the tier, in the ring and in the backfill."""
        older = lib.shmc_tier_backfill_left(self._handle, tier)
        return int(lib.shmc_tier_backlog(self._handle, tier) + older)

    # The backfill of chunks that are older than a tier

    def next_older_chunks(self, tier: int, most: int) -> list[int]:
        handles = ffi.new("uint64_t[]", most)
        return list(handles[0 : lib.shmc_tier_backfill_next(self._handle, tier, handles, most)])

    def pass_older_chunks(self, tier: int, handles: list[int]) -> None:
        """Moves past these handles, which must be the leading ones of `next_older_chunks`."""
        if handles:
            lib.shmc_tier_backfill_advance(self._handle, tier, handles, len(handles))

    # The queue of requests

    def next_request(self, stopping: Callable[[], bool], *, wait: bool = True) -> Request | None:
        """The oldest request, or None after a wait for one."""
        body, options = ffi.new("shmc_tier_request *"), ffi.new("unsigned *")
        doorbell = lib.shmc_tier_doorbell(self._handle, lib.SHMC_TIER_ASKED)
        if stopping():
            return None
        ticket = lib.shmc_tier_take(self._handle, body, options)
        if not ticket:
            lib.shmc_tier_wait(self._handle, lib.SHMC_TIER_ASKED, doorbell, _IDLE_MS * wait)
            return None
        try:
            namespace = text_of(body.namespace_name, lib.SHMC_NAMESPACE_NAME)
            keys = [key_of(key) for key in body.keys[0 : body.count]]
            return Request(ticket, bool(body.is_delete), namespace, keys, options[0])
        except BaseException:
            lib.shmc_tier_finish(self._handle, ticket)
            raise

    def has_requests(self) -> bool:
        return bool(lib.shmc_tier_has_requests(self._handle))

    def is_wanted(self, request: Request) -> bool:
        return bool(lib.shmc_tier_is_open(self._handle, request.ticket))

    def set_reply(
        self, request: Request, before_remote: int, reached: int, outcome: Outcome
    ) -> None:
        reply = ffi.new("shmc_tier_reply *", (before_remote, reached, outcome))
        lib.shmc_tier_set_reply(self._handle, request.ticket, reply)

    def answer(self, request: Request) -> None:
        lib.shmc_tier_finish(self._handle, request.ticket)

    def free_dead_clients_slots(self) -> None:
        lib.shmc_tier_sweep(self._handle)

    def owed_removals(self) -> memoryview:
        """The part of the pool's file in which deletes wait for the server."""
        start = lib.shmc_tier_owed_removals(self._handle)
        return memoryview(ffi.buffer(start, lib.SHMC_TIER_OWED_BYTES))

    # Clears

    def wait_for_clear(self, seconds: float) -> None:
        doorbell, ms = lib.SHMC_TIER_CLEARED, int(seconds * 1000)
        lib.shmc_tier_wait(self._handle, doorbell, self._clear_doorbell, ms)
        self._clear_doorbell = lib.shmc_tier_doorbell(self._handle, doorbell)

    def has_pending_clears(self) -> bool:
        return bool(lib.shmc_tier_has_pending_clears(self._handle))

    @contextlib.contextmanager
    def pending_clears(self) -> Iterator[set[int]]:
        """The scopes that clients have cleared. They stay pending unless the block succeeds."""
        scopes = ffi.new("uint64_t[]", lib.SHMC_TIER_PENDING_CLEARS + 1)
        count = lib.shmc_tier_read_pending_clears(self._handle, scopes)
        yield set(scopes[0:count])
        lib.shmc_tier_drop_read_clears(self._handle)

    def clears_asked(self) -> int:
        return int(lib.shmc_tier_clears_asked(self._handle))

    def settle_clears(self, count: int, *, unreached: Iterable[int]) -> None:
        """Lets the clients that made the first `count` clears return."""
        mask = sum(1 << tier for tier in unreached)
        lib.shmc_tier_set_unreached(self._handle, mask)
        lib.shmc_tier_settle_clears(self._handle, count, not mask)

    def note_past_tiers(self) -> None:
        """Has the pool remember its tiers, so that a clear can tell if it misses one later."""
        lib.shmc_tier_note_past(self._handle)

    def set_erase_backlog(self, tier: int, count: int) -> None:
        lib.shmc_tier_set_erase_backlog(self._handle, tier, count)

    def empty(self, scopes: Collection[int]) -> None:
        """Raises `PoolBusy` if a stopped client keeps a tenant's chunk from being dropped."""
        for scope in scopes:
            lib.shmc_tier_empty(self._handle, scope)
        if purged := sorted(filter(None, map(tenant_in, scopes))):
            require_ok(lib.shmc_purge_all(self._pool.admin_client, purged, len(purged)))

    def max_age(self) -> int:
        """The age in seconds at which chunks expire, or 0."""
        return tenants.max_age(self._handle)

    def namespace_of(self, scope: int) -> str | None:
        """The name that `scope` stands for, if this pool knows it."""
        name = ffi.new("char[]", lib.SHMC_NAMESPACE_NAME)
        found = lib.shmc_tier_scope_name(self._handle, scope, name)
        return text_of(name, len(name)) if found else None

    def load_stamps(self) -> dict[int, Stamp]:
        row = ffi.new("uint64_t[3]")
        for position in range(MAX_SCOPES):
            lib.shmc_tier_load_stamp(self._handle, position, row)
            if row[0]:
                self._rows[row[0]] = position, Stamp(row[1], row[2])
        return {scope: stamp for scope, (_, stamp) in self._rows.items()}

    def store_stamps(self, stamps: Mapping[int, Stamp]) -> None:
        """Rows never move, and none is removed before the stamp that covers it is stored."""
        gone = self._rows.keys() - stamps.keys()
        if gone:
            self._store({scope: stamps[scope] for scope in _COVERING if scope in stamps})
        for scope in gone:
            lib.shmc_tier_store_stamp(self._handle, self._rows[scope][0], [0, 0, 0])
            del self._rows[scope]
        self._store(stamps)

    def _store(self, stamps: Mapping[int, Stamp]) -> None:
        taken = {position for position, _ in self._rows.values()}
        vacant = (position for position in range(MAX_SCOPES) if position not in taken)
        for scope, stamp in stamps.items():
            position, stored = self._rows.get(scope) or (next(vacant), None)
            if stamp != stored:
                lib.shmc_tier_store_stamp(self._handle, position, [scope, *stamp])
                self._rows[scope] = position, stamp
