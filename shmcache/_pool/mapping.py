"""One mapping of a pool, and the maintenance that belongs to no namespace."""

from __future__ import annotations

import contextlib
import functools
import logging
import os
import time
from collections.abc import Mapping
from typing import Any

from shmcache._pool import erasure
from shmcache._pool.copy_threads import configure_copy_threads
from shmcache._pool.location import Location
from shmcache._pool.native import (
    NULL,
    OK,
    address_of,
    error_for,
    ffi,
    lib,
    milliseconds,
    require_count,
    require_ok,
    text_of,
)
from shmcache._pool.ownership import client_cell, keeping, pool_cell
from shmcache._pool.quotas import apply_by_model, names_by_model
from shmcache._pool.stats import Stats
from shmcache._pool.stats_reader import read_descriptions, read_stats
from shmcache._pool.tenants import Tenancy
from shmcache._pool.tier.requests import Reach, follow_clear, scope_of, tenant_scope
from shmcache.errors import PoolBusy, PoolInvalid, PoolNotFound, ShmCacheError

log = logging.getLogger(__name__)

MAX_QUOTAS: int = lib.SHMC_MAX_QUOTAS

_SWEEP_STRIDE = 4096  # entries between two looks at the time
_CLEAR_SECONDS = 0.05  # how long a client spends on freeing or erasing what it has cleared
_LOCK_WAIT_SECONDS = 2.0  # maintenance can wait for the writer lock longer than a store can
# A daemon that was killed keeps its claim on the pool until the kernel has unmapped its memory.
_PREDECESSOR_SECONDS = 1.0

_OTHER_KERNEL = (
    "this process cannot see the file locks of the pool's clients, so it would take live ones for "
    "dead.\n"
    "  Run them all on one kernel (under gVisor, in one sandbox), with the pool on a tmpfs.\n"
    "  If the others have gone, as after a reboot, remove the pool with `shmcache destroy`."
)


class Pool:
    """A mapped pool. It stays mapped until this object, its clients and all views have gone."""

    def __init__(self, location: Location, fd: int) -> None:
        configure_copy_threads()
        opened, found = pool_cell(), ffi.new("uint64_t *")
        self.file = os.fstat(fd)
        if status := lib.shmc_open(fd, opened, found):
            raise _open_error(status, location, found[0], self.file.st_size)
        self.handle = handle = keeping(opened[0], opened)
        self.location = location
        self.name = location.name
        #: The owner of a file that root has opened but does not trust.
        self.foreign_owner = self.file.st_uid if location.objection_of_engines(self.file) else None
        self.id: int = lib.shmc_id(handle)
        self.size: int = lib.shmc_size(handle)
        base = keeping(ffi.cast("char *", lib.shmc_base(handle)), handle)
        self.address = address_of(base)
        self.writable = memoryview(ffi.buffer(base, self.size))
        self.readable = self.writable.toreadonly()
        self._cursor = ffi.new("uint32_t *")
        self._eraser = erasure.ClientEraser(handle)

    @classmethod
    def open(cls, location: Location, timeout: float = 0.0) -> Pool:
        """Map an existing pool, waiting up to `timeout` seconds for it to appear."""
        give_up = time.monotonic() + milliseconds(timeout, "timeout") / 1000
        while True:
            try:
                with location.open() as fd:
                    return cls(location, fd[0])
            except PoolNotFound:
                if time.monotonic() >= give_up:
                    raise
                time.sleep(0.02)

    def new_client(self, namespace: str | None, name: str) -> Any:
        """A shmc_client, which detaches when the last reference to it goes."""
        encoded = NULL if namespace is None else encode_namespace(namespace)
        label = name.encode(errors="replace")[: lib.SHMC_CLIENT_NAME - 1]
        client = client_cell()
        retry_while_busy(
            lib.shmc_attach, self.handle, encoded, label.decode(errors="ignore").encode(), client
        )
        return keeping(client[0], client)

    @functools.cached_property
    def admin_client(self) -> Any:
        """The client that does this mapping's maintenance. Stats do not list it."""
        return self.new_client(None, "shmcache")

    def replaced(self) -> bool:
        """Has the pool's name been removed, or passed to another file?"""
        return not self.location.leads_to(self.file)

    def unreached_successor(self) -> Pool | None:
        """The pool that took this one's contents, if no daemon passes clears and deletes on to it.

        A move leaves a tier switched on in the old pool, which only the daemon that made it serves.
        """
        handle = self.handle
        if not lib.shmc_tier_enabled(handle) or lib.shmc_tier_is_served(handle):
            return None
        if not self.replaced():
            return None
        with contextlib.suppress(PoolNotFound, PoolInvalid):
            unnamed = Pool.open(self.location.new)  # Its daemon was killed before the rename.
            if lib.shmc_note(unnamed.handle, lib.SHMC_NOTE_STAGE) == lib.SHMC_STAGE_FILLED:
                return unnamed
        with contextlib.suppress(PoolNotFound, PoolInvalid):
            return Pool.open(self.location)
        return None

    def remove(self) -> None:
        """Remove the pool's name, but never a successor's."""
        self.location.remove(self.file)

    def stats(self) -> Stats:
        return read_stats(self.handle, self.name)

    def check(self) -> bool:
        """Verify every invariant, or raise `PoolInvalid`. Stores go on meanwhile.

        Returns False if they changed the pool during the check, so that its totals were left out.
        """
        problem = ffi.new("char[]", 200)
        outcomes = lib.SHMC_DAMAGED, lib.SHMC_PARTLY_CHECKED
        status = retry_while_busy(
            lib.shmc_check, self.admin_client, problem, len(problem), allow=outcomes
        )
        if status == lib.SHMC_DAMAGED:
            raise _damaged(self.location, text_of(problem, len(problem)))
        return status == OK

    def clear(self, namespace: str | None = None, *, client: Any = None, reason: str = "") -> Reach:
        """Empty one namespace, or all of them, in every tier. The pool records who asked.

        A namespace that the pool does not know is cleared in the tiers, and gets no slot. If a
        tier is not reached, a `client` gets a warning in its log.
        """
        name = NULL if namespace is None else encode_namespace(namespace)
        requester = self.admin_client if client is None else client
        require_ok(lib.shmc_clear_for(requester, name, reason.encode(errors="replace")))
        self._erase_cleared(requester)
        if successor := self.unreached_successor():
            return successor.clear(namespace, client=successor.admin_client, reason=reason)
        return self._follow_clear(scope_of(namespace), client)

    def clear_tenant(self, tenant: int, *, client: Any = None, reason: str = "") -> Reach:
        """As `clear`, for one tenant's chunks in every namespace."""
        requester = self.admin_client if client is None else client
        retry_while_busy(lib.shmc_clear_tenant, requester, tenant, reason.encode(errors="replace"))
        self._erase_cleared(requester)
        if successor := self.unreached_successor():
            return successor.clear_tenant(tenant, client=successor.admin_client, reason=reason)
        return self._follow_clear(tenant_scope(tenant), client)

    def _erase_cleared(self, client: Any) -> None:
        if not self.erase_unless_daemon_does(client, _CLEAR_SECONDS):
            self.sweep(_CLEAR_SECONDS, client)

    def _follow_clear(self, scope: int, client: Any) -> Reach:
        reach = follow_clear(self, scope)
        if reach.missed and client is not None:
            log.warning(
                "the clear has emptied the pool '%s', but has not reached every tier. %s",
                self.name,
                " ".join(reach.remains()),
            )
        return reach

    def erase_unless_daemon_does(self, client: Any, seconds: float) -> bool:
        """Erase what was cleared or deleted: for `seconds` here, and then in the background."""
        if erasure.is_left_to_daemon(self.handle):
            return False
        self._eraser.start(client, seconds, lambda: self.admin_client, self.replaced)
        return True

    def sweep(self, seconds: float, client: Any = None) -> bool:
        """Expire leaked pins and free what dead clients left, for one pass or `seconds` at most.

        The next call goes on where an unfinished pass stopped. False if the writer lock is stuck.
        """
        give_up = time.monotonic() + seconds
        cursor = self._cursor if client is None else ffi.new("uint32_t *")
        while True:
            status = require_count(
                lib.shmc_sweep(client or self.admin_client, cursor, _SWEEP_STRIDE)
            )
            if status != OK or not cursor[0] or time.monotonic() > give_up:
                return status == OK

    def activity(self) -> int:
        """A number that changes when a client comes, goes, dies or does anything."""
        # A sweep of no entries only looks for dead clients.
        require_count(lib.shmc_sweep(self.admin_client, ffi.new("uint32_t *"), 0))
        return int(lib.shmc_activity(self.handle))

    def claim_daemon(self) -> None:
        """Be the pool's daemon for as long as this object lives, or raise `PoolBusy`."""
        give_up = time.monotonic() + _PREDECESSOR_SECONDS
        while (status := lib.shmc_claim_daemon(self.admin_client)) == lib.SHMC_EXISTS:
            if time.monotonic() > give_up:
                raise PoolBusy(
                    f"the pool '{self.name}' already has a daemon.\n"
                    "  Stop that one, or choose another --pool."
                )
            time.sleep(0.05)
        require_ok(status)

    def set_pin_timeout(self, seconds: float) -> None:
        lib.shmc_set_pin_timeout(self.handle, max(milliseconds(seconds, "the pin timeout"), 1))

    def set_tenancy(self, tenancy: Tenancy) -> None:
        lib.shmc_set_tenancy(self.handle, min(tenancy.quota_bytes, self.size), tenancy.max_age)

    def set_quotas(self, quotas: Mapping[str, int]) -> None:
        """Replace the quotas: bytes by glob. Each namespace gets the first that matches it."""
        if len(quotas) > MAX_QUOTAS:
            raise ValueError(f"a pool takes up to {MAX_QUOTAS} quotas, not {len(quotas)}")
        rows = [(min(size, self.size), encode_namespace(glob)) for glob, size in quotas.items()]
        retry_while_busy(
            lib.shmc_set_quotas, self.admin_client, ffi.new("shmc_quota[]", rows), len(rows)
        )
        if quotas:
            self.apply_quotas()

    def apply_quotas(self) -> None:
        """Give each namespace its quota again, going by its model as well as by its name."""
        for namespace, fields in read_descriptions(self.handle):
            if names_by_model(namespace, fields):
                apply_by_model(self.admin_client, namespace, fields)


def retry_while_busy(call: Any, *arguments: Any, allow: tuple[int, ...] = ()) -> int:
    give_up = time.monotonic() + _LOCK_WAIT_SECONDS
    while (status := call(*arguments)) == lib.SHMC_BUSY and time.monotonic() < give_up:
        time.sleep(0.01)
    if status == lib.SHMC_OTHER_KERNEL:
        raise PoolInvalid(_OTHER_KERNEL)
    if status not in (OK, *allow):
        raise error_for(status)
    return int(status)


def encode_namespace(namespace: str) -> bytes:
    if not isinstance(namespace, str):
        raise TypeError(f"a namespace must be a str, not {type(namespace).__name__}")
    encoded = namespace.encode()
    if not 0 < len(encoded) < lib.SHMC_NAMESPACE_NAME or b"\0" in encoded:
        raise ValueError(f"a namespace must be 1 to 255 bytes with no NUL, not {namespace!r}")
    return encoded


def is_pool_file(fd: int) -> bool:
    """Is it a pool of any version or health, or one in the making?"""
    with pool_cell() as opened:
        return bool(lib.shmc_open(fd, opened, ffi.new("uint64_t *")) != lib.SHMC_NOT_A_POOL)


def _damaged(location: Location, problem: str) -> PoolInvalid:
    return PoolInvalid(
        f"the pool '{location.name}' is damaged: {problem}.\n"
        f"  Remove it and start again: shmcache destroy {location.flag}"
    )


def _open_error(status: int, location: Location, found: int, size: int) -> ShmCacheError:
    if status == lib.SHMC_UNFINISHED:
        return PoolNotFound(
            f"the pool '{location.name}' is not ready: it is being made or resized, or its "
            "daemon died meanwhile.\n"
            "  Wait for the daemon to say that it is ready, or start it again."
        )
    if status == lib.SHMC_NOT_A_POOL:
        return PoolInvalid(f"{location.path} is not a pool. Move it away, or choose another pool.")
    if status == lib.SHMC_BAD_VERSION:
        return PoolInvalid(
            f"the pool '{location.name}' has format version {found}, but this shmcache knows "
            f"version {lib.SHMC_FORMAT_VERSION}. Upgrade shmcache, or choose another pool."
        )
    if status == lib.SHMC_BAD_SIZE:
        return _damaged(location, f"it was made with {found} bytes, but its file has {size}")
    if status == lib.SHMC_DAMAGED:
        return _damaged(location, "its header is cut short or does not match its checksum")
    return error_for(status)
