"""Making a pool, adopting one that exists, and removing one."""

from __future__ import annotations

import errno
import fcntl
import os
import secrets
import time
from dataclasses import dataclass

from shmcache import limits
from shmcache.errors import NotEnoughMemory, PoolBusy, PoolInvalid, PoolNotFound
from shmcache.files import Location
from shmcache.native import MAX_CHUNK, NULL, error_for, ffi, lib, milliseconds, require_ok
from shmcache.pool import Pool, is_pool_file
from shmcache.sizes import format_size, parse_pool_size, parse_size

HUGE_PAGE = 2 << 20
_STRIDE = 64 << 20  # allocated between two looks at signals
_RIVAL_PATIENCE = 600.0


@dataclass(frozen=True)
class Plan:
    """A new pool's settings."""

    size: int
    pin_timeout_ms: int
    min_chunk: int
    huge_pages: bool = True
    capacity_limit: int = 0

    @classmethod
    def of(cls, size: int | str, pin_timeout: float, min_chunk: int | str) -> Plan:
        if not 0 < pin_timeout <= 86400:
            raise ValueError(
                f"the pin timeout must be above 0 and at most 86400 s, not {pin_timeout}"
            )
        smallest = parse_size(min_chunk)
        if not lib.SHMC_PAGE <= smallest <= MAX_CHUNK:
            raise ValueError(f"min_chunk must be from 4 KiB to 1 GiB, not {format_size(smallest)}")
        rounded = parse_pool_size(size) // HUGE_PAGE * HUGE_PAGE
        return cls(rounded, milliseconds(pin_timeout, "pin_timeout"), smallest)


def create_pool(location: Location, plan: Plan) -> Pool:
    """Make the pool, or open one of the same size. Of many that race, one makes it."""
    while True:
        fd = location.open(create=True)
        try:
            _lock(fd, location)
            # A rival that failed has removed the file that this process was waiting for.
            if location.leads_to(os.fstat(fd)):
                return _adopt_or_make(fd, location, plan)
        finally:
            fcntl.flock(fd, fcntl.LOCK_UN)
            os.close(fd)


def _lock(fd: int, location: Location) -> None:
    give_up = time.monotonic() + _RIVAL_PATIENCE
    while True:
        try:
            return fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            if time.monotonic() > give_up:
                raise PoolBusy(f"another process is still making {location.path}") from None
            time.sleep(0.01)


def _adopt_or_make(fd: int, location: Location, plan: Plan) -> Pool:
    try:
        pool = Pool(location, fd)
    except PoolNotFound:
        try:
            _make(fd, location, plan)
        except BaseException:
            location.remove(os.fstat(fd))
            raise
        return Pool(location, fd)
    if pool.size != plan.size:
        raise PoolInvalid(
            f"the pool '{location.name}' exists with a size of {format_size(pool.size)}, "
            f"not {format_size(plan.size)}.\n"
            f"  Ask for its size, or remove it: shmcache destroy --pool {location.name}"
        )
    return pool


def _make(fd: int, location: Location, plan: Plan) -> None:
    """A half-made pool is rebuilt in place, as a mapped file would keep its space if removed."""
    file = os.fstat(fd)
    limits.require_room(os.path.dirname(location.path), plan.size, held=file.st_blocks * 512)
    require_ok(lib.shmc_begin(fd))
    os.ftruncate(fd, plan.size)
    base = lib.shmc_map(fd, plan.size)
    if base == NULL:
        raise error_for(lib.SHMC_SYSTEM)
    try:
        huge = 0
        for offset in range(0, plan.size, _STRIDE):
            length = min(_STRIDE, plan.size - offset)
            got = lib.shmc_populate(fd, base, offset, length, plan.huge_pages)
            if got < 0 and ffi.errno in (errno.ENOSPC, errno.ENOMEM):
                raise NotEnoughMemory(f"memory ran out {format_size(offset)} into {location.path}")
            if got < 0:
                raise error_for(lib.SHMC_SYSTEM)
            huge += got
        config = {
            "size": plan.size,
            "min_chunk": plan.min_chunk,
            "capacity_limit": plan.capacity_limit,
            "huge_page_bytes": huge,
            "seed": secrets.randbits(64),
            "pin_timeout_ms": plan.pin_timeout_ms,
        }
        lib.shmc_format(base, ffi.new("shmc_config *", config))
    finally:
        lib.shmc_unmap(base, plan.size)


def destroy_pool(location: Location) -> bool:
    """Remove the pool's name, even if the pool is damaged. False if there was none."""
    try:
        fd = location.open()
    except PoolNotFound:
        return False
    try:
        if not is_pool_file(fd):
            raise PoolInvalid(f"{location.path} is not a pool, so it was left alone")
        location.remove(os.fstat(fd))
        return True
    finally:
        os.close(fd)
