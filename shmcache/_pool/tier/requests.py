"""A client's side of the lower tiers: it asks the daemon through the pool's file, and waits."""

from __future__ import annotations

import contextlib
import logging
import os
import time
from concurrent.futures import Future
from typing import Any

from shmcache._pool.keys import PACKED_KEY_BYTES
from shmcache._pool.native import ffi, lib
from shmcache._pool.ownership import open_path
from shmcache._pool.tier.prefetch import POLL_MS, MappedPool, Prefetch

log = logging.getLogger(__name__)

EVERYTHING: int = lib.SHMC_TIER_EVERYTHING

_ANSWERED: int = lib.SHMC_TIER_ANSWERED
_CLEAR_SECONDS = 4.0  # This allows for a slow server, and for other nodes' leases to end.
_DELETE_SECONDS = 1.0


def scope_of(namespace: str | None) -> int:
    """The number by which a clear names a namespace, or all of them."""
    return EVERYTHING if namespace is None else int(lib.shmc_tier_scope(namespace.encode()))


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
    """Has the daemon remove deleted chunks' records, and gives it one moment for all of them."""
    handle, tickets = pool.handle, list[int]()
    deadline = time.monotonic() + _DELETE_SECONDS
    while lib.shmc_tier_is_served(handle) and time.monotonic() < deadline:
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
        lib.shmc_tier_wait(handle, _ANSWERED, doorbell, POLL_MS)


def follow_clear(pool: MappedPool, namespace: str | None) -> None:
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
        lib.shmc_tier_wait(handle, _ANSWERED, doorbell, POLL_MS)
    else:
        if _leave_clear_file(pool, namespace) and lib.shmc_tier_enabled(handle) == 1:
            return  # The disk is the only tier.
    if lib.shmc_tier_enabled(handle):
        log.warning(
            "the clear has emptied the pool '%s', but has not reached every tier yet: the daemon "
            "or a tier does not answer. It will when they do; until then, do not destroy the pool.",
            pool.name,
        )


def _leave_clear_file(pool: MappedPool, namespace: str | None) -> bool:
    """Tells the disk tier's directory, if this process can see it. That outlives a reboot."""
    name = ffi.new("char[]", lib.SHMC_TIER_PATH)
    lib.shmc_tier_folder(pool.handle, name)
    try:
        with open_path(ffi.string(name), os.O_RDONLY | os.O_DIRECTORY) as folder:
            # In another container the path may lead to something else.
            os.stat("marks", dir_fd=folder[0])
            with contextlib.suppress(FileExistsError):
                os.mknod(f"cleared-{scope_of(namespace):016x}", 0o600, dir_fd=folder[0])
            os.fsync(folder[0])
    except OSError:
        return False
    return True
