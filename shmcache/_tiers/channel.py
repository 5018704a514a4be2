"""The daemon's side of the tier area in the pool's file (see src_c/tier/area.h)."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from shmcache._pool.mapping import Pool
from shmcache._pool.native import ffi, lib
from shmcache._pool.tier_requests import EVERYTHING
from shmcache._tiers.chunks import key_of
from shmcache._tiers.clear_table import MAX_SCOPES, Stamp

_IDLE_MS = 1000
_HOLE_SECONDS = 0.1


class Request(NamedTuple):
    ticket: int
    is_delete: bool
    namespace: str
    keys: list[bytes]


class Batch(NamedTuple):
    commits: list[tuple[int, bool]]  # a chunk's handle, and whether it came from a tier
    lost: int  # commits before these that can no longer be read


class Channel:
    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._rows: dict[int, tuple[int, Stamp]] = {}  # by scope: its position, and what is there
        self._clear_doorbell = 0

    def switch_on(self, tiers: Iterable[int], folder: Path | None) -> None:
        mask = sum(1 << tier for tier in tiers)
        lib.shmc_tier_switch(self._pool.handle, mask, os.fsencode(folder or ""))

    def switch_off(self) -> None:
        self.switch_on([], None)

    def wake(self) -> None:
        """Ends the waits of `next_request` and `wait_for_clear`."""
        for doorbell in (lib.SHMC_TIER_ASKED, lib.SHMC_TIER_CLEARED):
            lib.shmc_tier_ring_doorbell(self._pool.handle, doorbell)

    def next_batch(self, tier: int, room: int) -> Batch:
        handle = self._pool.handle
        notes, lost = ffi.new("shmc_tier_commit[]", room), ffi.new("uint64_t *")
        deadline = time.monotonic() + _HOLE_SECONDS
        while lib.shmc_tier_backlog(handle, tier):
            count = lib.shmc_tier_commits(handle, tier, notes, room, lost)
            if count or lost[0]:
                return Batch([(n.handle, bool(n.fetched)) for n in notes[0:count]], lost[0])
            if time.monotonic() >= deadline:
                return Batch([], 1)  # A client took this place, and died or stopped.
            time.sleep(0.001)
        return Batch([], 0)

    def advance(self, tier: int, count: int) -> None:
        lib.shmc_tier_advance(self._pool.handle, tier, count)

    def next_request(self, stopping: Callable[[], bool]) -> Request | None:
        """The oldest request, or None after a wait for one."""
        handle, body = self._pool.handle, ffi.new("shmc_tier_request *")
        doorbell = lib.shmc_tier_doorbell(handle, lib.SHMC_TIER_ASKED)
        if stopping():
            return None
        ticket = lib.shmc_tier_take(handle, body, ffi.new("unsigned *"))
        if not ticket:
            lib.shmc_tier_wait(handle, lib.SHMC_TIER_ASKED, doorbell, _IDLE_MS)
            return None
        namespace = ffi.string(body.namespace_name).decode(errors="replace")
        keys = [key_of(key) for key in body.keys[0 : body.count]]
        return Request(ticket, bool(body.is_delete), namespace, keys)

    def is_wanted(self, request: Request) -> bool:
        return bool(lib.shmc_tier_is_open(self._pool.handle, request.ticket))

    def answer(self, request: Request) -> None:
        lib.shmc_tier_finish(self._pool.handle, request.ticket)

    def sweep(self) -> None:
        lib.shmc_tier_sweep(self._pool.handle)

    def wait_for_clear(self, seconds: float) -> None:
        handle = self._pool.handle
        lib.shmc_tier_wait(handle, lib.SHMC_TIER_CLEARED, self._clear_doorbell, int(seconds * 1000))
        self._clear_doorbell = lib.shmc_tier_doorbell(handle, lib.SHMC_TIER_CLEARED)

    def has_notes(self) -> bool:
        return bool(lib.shmc_tier_has_pending_clears(self._pool.handle))

    @contextlib.contextmanager
    def notes(self) -> Iterator[set[int]]:
        """The scopes that clients have cleared. The notes go only if the block succeeds."""
        scopes = ffi.new("uint64_t[]", lib.SHMC_TIER_PENDING_CLEARS + 1)
        count = lib.shmc_tier_read_pending_clears(self._pool.handle, scopes)
        yield set(scopes[0:count])
        lib.shmc_tier_drop_read_clears(self._pool.handle)

    def clears_asked(self) -> int:
        return int(lib.shmc_tier_clears_asked(self._pool.handle))

    def settle_clears(self, count: int, *, everywhere: bool) -> None:
        lib.shmc_tier_settle_clears(self._pool.handle, count, everywhere)

    def empty(self, scopes: Iterable[int]) -> None:
        for scope in scopes:
            lib.shmc_tier_empty(self._pool.handle, scope)

    def load_marks(self) -> dict[int, Stamp]:
        row = ffi.new("uint64_t[3]")
        for position in range(MAX_SCOPES):
            lib.shmc_tier_load_stamp(self._pool.handle, position, row)
            if row[0]:
                self._rows[row[0]] = position, Stamp(row[1], row[2])
        return {scope: mark for scope, (_, mark) in self._rows.items()}

    def store_marks(self, marks: Mapping[int, Stamp]) -> None:
        """Rows never move, and none goes before the mark that covers it is there."""
        gone = self._rows.keys() - marks.keys()
        if gone:
            self._store({scope: mark for scope, mark in marks.items() if scope == EVERYTHING})
        for scope in gone:
            lib.shmc_tier_store_stamp(self._pool.handle, self._rows.pop(scope)[0], [0, 0, 0])
        self._store(marks)

    def _store(self, marks: Mapping[int, Stamp]) -> None:
        taken = {position for position, _ in self._rows.values()}
        vacant = (position for position in range(MAX_SCOPES) if position not in taken)
        for scope, mark in marks.items():
            position, stored = self._rows.get(scope) or (next(vacant), None)
            if mark != stored:
                lib.shmc_tier_store_stamp(self._pool.handle, position, [scope, *mark])
                self._rows[scope] = position, mark
