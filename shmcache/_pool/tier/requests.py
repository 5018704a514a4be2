"""A client's side of the lower tiers: it asks the daemon through the pool's file, and waits."""

from __future__ import annotations

import contextlib
import logging
import os
import threading
import time
from concurrent.futures import Future
from typing import Any, NamedTuple

from shmcache._pool.keys import PACKED_KEY_BYTES
from shmcache._pool.native import ffi, lib
from shmcache._pool.ownership import open_path
from shmcache._pool.tier.prefetch import POLL_MS, TIER_NAMES, MappedPool, Prefetch

log = logging.getLogger(__name__)

EVERYTHING: int = lib.SHMC_TIER_EVERYTHING

_TENANT_SCOPES: int = lib.shmc_tier_tenant_scope(0)
_ANSWERED: int = lib.SHMC_TIER_ANSWERED
_CLEAR_SECONDS = 4.0  # This allows for a slow server, and for other nodes' leases to end.
_DELETE_SECONDS = 1.0
_DRIVE_SECONDS = 3.0

_KEEP_POOL = "Until then, do not destroy the pool or reboot, or the clear may be lost."
_NO_DAEMON = f"no daemon answers. The clear gets there once one runs with that tier. {_KEEP_POOL}"
_NO_ANSWER = f"it does not answer, or refuses the clear. The daemon keeps trying. {_KEEP_POOL}"
_NOTE_LEFT = "no daemon answers. The next one to use that disk erases the chunks, and serves none."
_SWITCHED_OFF = "the daemon no longer has that tier. Start it with that tier, and clear again."


class Reach(NamedTuple):
    """Where a clear has got to, by the tiers' names."""

    reached: list[str]
    missed: dict[str, str]  # Why it has not reached a tier that the pool has or had.

    def remains(self) -> list[str]:
        """A few sentences for each tier that still has the chunks."""
        return [f"The {tier} tier still has its chunks: {why}" for tier, why in self.missed.items()]


def scope_of(namespace: str | None) -> int:
    """The number by which a clear names a namespace, or all of them."""
    return EVERYTHING if namespace is None else int(lib.shmc_tier_scope(namespace.encode()))


def tenant_scope(tenant: int) -> int:
    """The number by which a clear names a tenant."""
    return _TENANT_SCOPES + tenant


def tenant_in(scope: int) -> int:
    """The tenant that a scope names, or 0 if it names namespaces."""
    return max(0, scope - _TENANT_SCOPES)


def prefetch(pool: MappedPool, client: Any, packed_keys: bytes, timeout: float) -> Future[int]:
    """Starts a prefetch that pins nothing. The future gives the number of leading keys present."""
    future: Future[int] = Future()

    def resolve(present: int) -> None:
        if future.set_running_or_notify_cancel():
            future.set_result(present)

    Prefetch(
        pool, client, packed_keys, timeout, cancelled=future.cancelled, on_done=resolve
    ).start()
    return future


def follow_delete(pool: MappedPool, client: Any, packed_keys: bytes) -> None:
    """Has the daemon remove deleted chunks' records, and gives it one moment for all of them.

    While no daemon runs, up to 48 requests can wait in the pool's queue.
    """
    handle, tickets = pool.handle, list[int]()
    deadline = time.monotonic() + _DELETE_SECONDS
    while lib.shmc_tier_enabled(handle):
        doorbell = lib.shmc_tier_doorbell(handle, _ANSWERED)
        while packed_keys:
            count = min(len(packed_keys) // PACKED_KEY_BYTES, lib.SHMC_TIER_WINDOW)
            ticket = lib.shmc_tier_ask(client, packed_keys, count, lib.SHMC_TIER_DELETE)
            if ticket < 0:
                return
            if not ticket:
                break  # The queue is full.
            tickets.append(ticket)
            packed_keys = packed_keys[count * PACKED_KEY_BYTES :]
        tickets = [ticket for ticket in tickets if lib.shmc_tier_is_open(handle, ticket)]
        if not tickets and not packed_keys:
            return
        if not lib.shmc_tier_is_served(handle) or time.monotonic() >= deadline:
            # What is in the queue stays there, for this daemon or the next.
            if packed_keys:
                log.warning(
                    "a delete has not reached the tiers of the pool '%s': no daemon answers, and "
                    "its queue is full. Clear the namespace, or the chunk can come back.",
                    pool.name,
                )
            return
        lib.shmc_tier_wait(handle, _ANSWERED, doorbell, POLL_MS)


def has_remote_tier(pool: MappedPool) -> bool:
    """Whether a clear of this pool goes to other machines too, now or once a daemon runs."""
    return bool(lib.shmc_tier_enabled(pool.handle) >> TIER_NAMES.index("remote") & 1)


def follow_clear(pool: MappedPool, scope: int) -> Reach:
    """Waits for the daemon to carry a clear to the tiers. Until then only the pool knows of it."""
    handle, everywhere = pool.handle, ffi.new("int *")
    asked, enabled = lib.shmc_tier_clears_asked(handle), lib.shmc_tier_enabled(handle)
    deadline = time.monotonic() + _CLEAR_SECONDS
    unreached, causes = enabled, dict.fromkeys(TIER_NAMES, _NO_DAEMON)
    while lib.shmc_tier_is_served(handle) and time.monotonic() < deadline:
        doorbell = lib.shmc_tier_doorbell(handle, _ANSWERED)
        if lib.shmc_tier_clears_settled(handle, everywhere) >= asked:
            unreached = 0 if everywhere[0] else lib.shmc_tier_unreached(handle) or enabled
            causes = dict.fromkeys(TIER_NAMES, _NO_ANSWER)
            break
        lib.shmc_tier_wait(handle, _ANSWERED, doorbell, POLL_MS)
    else:
        if _leave_clear_files(pool, scope):
            causes["disk"] = _NOTE_LEFT
    reach = Reach([], {})
    for tier, name in enumerate(TIER_NAMES):
        if unreached >> tier & 1:
            reach.missed[name] = causes[name]
        elif enabled >> tier & 1:
            reach.reached.append(name)
        elif lib.shmc_tier_past(handle) >> tier & 1:
            reach.missed[name] = _SWITCHED_OFF
    return reach


def folders_of(handle: Any) -> list[bytes]:
    """The directories of the last disk tier that a daemon of this pool had."""
    lines = ffi.new("char[]", lib.SHMC_TIER_PATH)
    lib.shmc_tier_folder(handle, lines)
    return bytes(ffi.string(lines)).split(b"\n")


def _leave_clear_files(pool: MappedPool, scope: int) -> bool:
    """Tells each drive's directory that this process can see, which outlives a reboot.

    A call to a hung mount never returns, so each drive gets a thread that can be left behind.
    """
    told = dict.fromkeys(folders_of(pool.handle), False)

    def tell(path: bytes) -> None:
        told[path] = _leave_clear_file(path, scope, pool.foreign_owner)

    deadline, threads = time.monotonic() + _DRIVE_SECONDS, []
    for path in filter(None, list(told)):
        thread = threading.Thread(target=tell, args=(path,), name="shmcache-clear", daemon=True)
        with contextlib.suppress(RuntimeError):  # Python is exiting, or is out of threads.
            thread.start()
            threads.append(thread)
    for thread in threads:
        thread.join(max(0.0, deadline - time.monotonic()))
    return all(told.values())


def _leave_clear_file(path: bytes, scope: int, owner: int | None) -> bool:
    try:
        with open_path(path, os.O_RDONLY | os.O_DIRECTORY) as folder:
            # In another container the path may lead to something else.
            table = os.stat("marks", dir_fd=folder[0])
            if owner not in (None, table.st_uid):
                return False  # A planted pool must not make root write in another user's folder.
            with contextlib.suppress(FileExistsError):
                os.mknod(f"cleared-{scope:016x}", 0o600, dir_fd=folder[0])
            os.fsync(folder[0])
    except OSError:
        return False
    return True
