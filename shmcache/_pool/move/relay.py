"""Passing on the clears and deletes of clients that are still attached to a pool after its move.

To those clients the relay looks like a tier. So they wait for it, whatever their release, and what
they removed has left the new pool by the time that their call returns.
"""

from __future__ import annotations

import logging
import threading
import time

from shmcache._pool import erasure
from shmcache._pool.mapping import Pool, retry_while_busy
from shmcache._pool.native import NULL, ffi, lib, require_ok
from shmcache._pool.tier.area import Outcome, Request, TierArea
from shmcache._pool.tier.requests import EVERYTHING, follow_delete, tenant_in
from shmcache.errors import ShmCacheError

log = logging.getLogger(__name__)

_POLL_MS = 20
_ERASE_SECONDS = 0.05
_QUEUE_SLOTS = 48
_REASON = b"asked of the pool before its resize"


def other_clients(pool: Pool) -> int:
    return int(lib.shmc_move_other_clients(pool.admin_client))


def is_sealed(pool: Pool) -> bool:
    return bool(lib.shmc_note(pool.handle, lib.SHMC_NOTE_STAGE) == lib.SHMC_STAGE_SEALED)


class Relay:
    """The way from `old` to `new`. It keeps the old pool mapped until that has no other client."""

    def __init__(self, old: Pool, new: Pool) -> None:
        self._old, self._new = old, new
        self._area = TierArea(old)
        self._unanswered: list[Request] = []
        # How many clears each pool had been asked for, when the last were passed on.
        self._asked = -1, 0
        self._demand = 0  # The new pool's demand for erasure, when the old was last emptied.
        self._erasure: erasure.ErasurePass | None = None

    def pass_on_deletes(self) -> None:
        """Their requests stay open, so the next daemon finds them if the new pool is lost."""
        while request := self._area.next_request(lambda: False, wait=False):
            self._unanswered.append(request)
            if request.is_delete:
                client = self._new.new_client(request.namespace, "resize")
                for key in request.keys:
                    lib.shmc_delete(client, key[1:], key[0])
                follow_delete(self._new, client, b"\0".join([*request.keys, b""]))
        # A delete finds nothing in a sealed pool, so one that met a full queue has left no trace.
        if is_sealed(self._old) and sum(it.is_delete for it in self._unanswered) >= _QUEUE_SLOTS:
            log.warning("more deletes came during the resize than were recorded; starting empty")
            lib.shmc_tier_empty(self._new.handle, EVERYTHING)

    def start(self, at_least: float) -> None:
        """Call it once the new pool can no longer be lost. It runs for `at_least` seconds."""
        lib.shmc_tier_drop_read_clears(self._old.handle)  # The new pool has these.
        self._demand = lib.shmc_erasure_demand(self._new.handle)
        self._step()
        until = time.monotonic() + at_least
        threading.Thread(
            target=self._run, args=(until,), name="shmcache-relay", daemon=True
        ).start()

    def _run(self, until: float) -> None:
        handle, is_needed = self._old.handle, True
        while is_needed:
            doorbell = lib.shmc_tier_doorbell(handle, lib.SHMC_TIER_ASKED)
            is_needed = bool(other_clients(self._old)) or time.monotonic() < until
            try:
                self._step()
                self._empty_old_pool()
            except ShmCacheError as error:
                log.warning("a delete in the pool from before the resize failed: %s", str(error))
            lib.shmc_tier_wait(handle, lib.SHMC_TIER_ASKED, doorbell, _POLL_MS * is_needed)

    def _step(self) -> None:
        self._pass_on_clears()
        self.pass_on_deletes()
        while self._unanswered:
            request = self._unanswered.pop()
            self._area.set_reply(request, 0, 0, Outcome.EXHAUSTED)
            self._area.answer(request)

    def _pass_on_clears(self) -> None:
        handle, asked = self._new.handle, self._area.clears_asked()
        with self._area.pending_clears() as scopes:
            for scope in scopes:
                self._clear(scope)
        if scopes or asked != self._asked[0]:
            self._asked = asked, lib.shmc_tier_clears_asked(handle)
        everywhere = ffi.new("int *")
        if not lib.shmc_tier_enabled(handle):
            self._area.settle_clears(asked, unreached=())
        elif lib.shmc_tier_clears_settled(handle, everywhere) >= self._asked[1]:
            missed = lib.shmc_tier_unreached(handle)
            tiers = [tier for tier in range(lib.SHMC_TIERS) if missed >> tier & 1]
            self._area.settle_clears(asked, unreached=tiers)

    def _clear(self, scope: int) -> None:
        name, handle = self._area.namespace_of(scope), self._new.handle
        if name or scope == EVERYTHING:
            encoded = name.encode() if name else NULL
            require_ok(lib.shmc_clear_for(self._new.admin_client, encoded, _REASON))
            return
        if tenant := tenant_in(scope):
            retry_while_busy(lib.shmc_clear_tenant, self._new.admin_client, tenant, _REASON)
            return
        # Only its scope is known. These are the steps of any clear.
        lib.shmc_tier_empty(handle, scope)
        lib.shmc_tier_note_clear(handle, scope)
        lib.shmc_tier_empty(handle, scope)

    def _empty_old_pool(self) -> None:
        """What is removed from the new pool must not live on in the old, so that loses all."""
        old = self._old
        if (demand := lib.shmc_erasure_demand(self._new.handle)) != self._demand:
            self._demand = demand
            lib.shmc_tier_empty(old.handle, EVERYTHING)
        if self._erasure is None and erasure.is_due(old.handle):
            self._erasure = erasure.ErasurePass(old.handle, old.admin_client)
        if self._erasure and self._erasure.run(_ERASE_SECONDS):
            self._erasure = None
