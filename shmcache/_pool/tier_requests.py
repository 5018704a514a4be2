"""A client's side of the lower tiers: it asks the daemon through the pool's file, and waits.

The daemon sends no reply. When it closes a request, the client looks in the pool.
"""

from __future__ import annotations

import logging
import math
import os
import threading
import time
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from shmcache._pool.keys import RECORD
from shmcache._pool.native import error_for, ffi, lib

if TYPE_CHECKING:
    from shmcache._pool.mapping import Pool

log = logging.getLogger(__name__)

EVERYTHING: int = lib.SHMC_TIER_EVERYTHING

_ANSWERED: int = lib.SHMC_TIER_ANSWERED
_LOOK_MS = 10  # Deadlines, cancellations and the daemon's death ring no doorbell.
_CLEAR_SECONDS = 2.0
_DELETE_SECONDS = 1.0


def scope_of(namespace: str | None) -> int:
    """The number by which a clear names a namespace, or all of them."""
    return EVERYTHING if namespace is None else int(lib.shmc_tier_scope(namespace.encode()))


@dataclass(eq=False)
class _Prefetch:
    handle: Any
    client: Any
    keys: bytes
    deadline: float
    future: Future[int] = field(default_factory=Future)
    ticket: int = 0  # of the request that is out, for the keys up to `asked`
    asked: int = 0

    def advance(self) -> bool:
        """Asks for the next keys if it is time to. False once the future is done."""
        wanted = (
            not self.future.cancelled()
            and time.monotonic() < self.deadline
            and lib.shmc_usable(self.client) == lib.SHMC_OK
            and lib.shmc_tier_is_served(self.handle)
        )
        if self.ticket:
            if wanted and lib.shmc_tier_is_open(self.handle, self.ticket):
                return True
            lib.shmc_tier_finish(self.handle, self.ticket)
            self.ticket = 0
        total = len(self.keys) // RECORD
        present = max(0, lib.shmc_tier_present(self.client, self.keys, total))
        if wanted and self.asked <= present < total:
            end = min(total, present + lib.SHMC_TIER_WINDOW)
            window = self.keys[present * RECORD : end * RECORD]
            self.ticket = max(0, lib.shmc_tier_ask(self.client, window, end - present, False))
            self.asked = end if self.ticket else self.asked
            return True
        if self.future.set_running_or_notify_cancel():
            self.future.set_result(present)
        return False


class _Waiting:
    """This process's open prefetches. Each pool that has some has one thread to watch them."""

    def __init__(self) -> None:
        self.reset()
        os.register_at_fork(after_in_child=self.reset)

    def reset(self) -> None:
        self._lock = threading.Lock()
        self._arrivals: dict[Pool, list[_Prefetch]] = {}

    def add(self, pool: Pool, prefetch: _Prefetch) -> None:
        with self._lock:
            if pool not in self._arrivals:
                name = "shmcache-prefetch"
                threading.Thread(target=self._watch, args=(pool,), name=name, daemon=True).start()
            self._arrivals.setdefault(pool, []).append(prefetch)
        # The answer may have come, and the doorbell rung, before the watcher knew of this one.
        if not lib.shmc_tier_is_open(pool.handle, prefetch.ticket):
            lib.shmc_tier_ring_doorbell(pool.handle, _ANSWERED)

    def _watch(self, pool: Pool) -> None:
        watched: list[_Prefetch] = []
        while True:
            doorbell = lib.shmc_tier_doorbell(pool.handle, _ANSWERED)
            with self._lock:
                watched += self._arrivals.pop(pool)
                if not watched:
                    return
                self._arrivals[pool] = []
            watched = [prefetch for prefetch in watched if prefetch.advance()]
            if watched:
                lib.shmc_tier_wait(pool.handle, _ANSWERED, doorbell, _LOOK_MS)


_waiting = _Waiting()


def prefetch(pool: Pool, client: Any, packed_keys: bytes, timeout: float) -> Future[int]:
    if not 0 <= timeout < math.inf:
        raise ValueError(f"timeout must be a finite number of seconds, zero or more: {timeout!r}")
    if (status := lib.shmc_usable(client)) < 0:
        raise error_for(status)
    started = _Prefetch(pool.handle, client, packed_keys, time.monotonic() + timeout)
    if started.advance():
        _waiting.add(pool, started)
    return started.future


def follow_delete(pool: Pool, client: Any, packed_key: bytes) -> None:
    """Has the daemon remove a deleted chunk's records, and gives it a moment to."""
    handle, ticket = pool.handle, 0
    deadline = time.monotonic() + _DELETE_SECONDS
    while lib.shmc_tier_is_served(handle) and time.monotonic() < deadline:
        doorbell = lib.shmc_tier_doorbell(handle, _ANSWERED)
        ticket = ticket or lib.shmc_tier_ask(client, packed_key, 1, True)
        if ticket < 0 or (ticket and not lib.shmc_tier_is_open(handle, ticket)):
            return
        lib.shmc_tier_wait(handle, _ANSWERED, doorbell, _LOOK_MS)


def follow_clear(pool: Pool, namespace: str | None) -> None:
    """Waits for the daemon to carry a clear to the tiers. Until then only the pool knows of it."""
    handle, everywhere = pool.handle, ffi.new("int *")
    asked = lib.shmc_tier_clears_asked(handle)
    deadline = time.monotonic() + _CLEAR_SECONDS
    while lib.shmc_tier_is_served(handle) and time.monotonic() < deadline:
        doorbell = lib.shmc_tier_doorbell(handle, _ANSWERED)
        if lib.shmc_tier_clears_settled(handle, everywhere) >= asked:
            if everywhere[0]:
                return
            break
        lib.shmc_tier_wait(handle, _ANSWERED, doorbell, _LOOK_MS)
    else:
        if _leave_note(pool, namespace) and lib.shmc_tier_enabled(handle) == 1:
            return  # The disk is the only tier.
    if lib.shmc_tier_enabled(handle):
        log.warning(
            "the clear has emptied the pool '%s', but has not reached every tier yet: the daemon "
            "or a tier does not answer. It will when they do; until then, do not destroy the pool.",
            pool.name,
        )


def _leave_note(pool: Pool, namespace: str | None) -> bool:
    """Tells the disk tier's directory, if this process can see it. That outlives a reboot."""
    name = ffi.new("char[]", lib.SHMC_TIER_PATH)
    lib.shmc_tier_folder(pool.handle, name)
    try:
        folder = os.open(ffi.string(name), os.O_RDONLY | os.O_DIRECTORY)
    except OSError:
        return False
    try:
        os.stat("marks", dir_fd=folder)  # In another container the path may be something else.
        flags = os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW
        os.close(os.open(f"cleared-{scope_of(namespace):016x}", flags, 0o600, dir_fd=folder))
        os.fsync(folder)
    except OSError:
        return False
    finally:
        os.close(folder)
    return True
