"""Making a pool, adopting one that exists, and removing one."""

from __future__ import annotations

import contextlib
import fcntl
import os
import secrets
import time
from dataclasses import dataclass

from shmcache._pool import limits
from shmcache._pool.copy_threads import configure_copy_threads
from shmcache._pool.limits import SIZE_STEP
from shmcache._pool.location import Location
from shmcache._pool.mapping import Pool, is_pool_file
from shmcache._pool.native import MAX_CHUNK, ffi, lib, milliseconds, require_ok
from shmcache._pool.ownership import MappedFile
from shmcache._pool.prefault import Allocation, Progress, huge_page_size
from shmcache._util import procfs
from shmcache._util.sizes import (
    RelativeSize,
    format_size,
    parse_pool_request,
    parse_size,
    size_flag,
)
from shmcache.errors import NotEnoughMemory, PoolBusy, PoolInvalid, PoolNotFound

_OTHER_CREATOR_SECONDS = 600.0


@dataclass(frozen=True)
class PoolConfig:
    """A new pool's settings."""

    size: int | RelativeSize
    pin_timeout_ms: int
    min_chunk: int
    huge_pages: bool = True
    capacity_limit: int = 0
    require_huge_pages: bool = False
    group: int | None = None
    nodes: tuple[int, ...] = ()  # NUMA nodes; none means all
    private_bytes: int = 0  # what the creator will need beside the pool

    @classmethod
    def of(
        cls, size: int | str | RelativeSize, pin_timeout: float, min_chunk: int | str
    ) -> PoolConfig:
        if not 0 < pin_timeout <= 86400:
            raise ValueError(
                f"the pin timeout must be above 0 and at most 86400 s, not {pin_timeout}"
            )
        smallest = parse_size(min_chunk)
        if not lib.SHMC_PAGE <= smallest <= MAX_CHUNK:
            raise ValueError(f"min_chunk must be from 4 KiB to 1 GiB, not {format_size(smallest)}")
        request = parse_pool_request(size)
        if isinstance(request, int):
            request = request // SIZE_STEP * SIZE_STEP
        return cls(request, milliseconds(pin_timeout, "pin_timeout"), smallest)


def huge_page_fix(size: int) -> str:
    """How a pool of `size` can get huge pages."""
    # Current kernels refuse the 512 MiB pages of arm64 on a tmpfs, whatever the pool's size.
    if (page := huge_page_size()) > min(size, 256 << 20):
        return f"A transparent huge page is {format_size(page)} here. Use a hugetlbfs instead."
    return (
        "Use Linux 6.1 or later, a tmpfs mounted with huge=always, or a hugetlbfs. "
        "If memory is fragmented, create the pool sooner after boot."
    )


def create_pool(location: Location, config: PoolConfig, progress: Progress | None = None) -> Pool:
    """Make the pool, or open one of the same size. Of many that race, one makes it.

    `progress` is called only if this call makes it, and then at least once.
    """
    configure_copy_threads()  # a bad setting must not leave a pool behind
    # An empty file that is already there may be a mount point, or somebody else's.
    was_foreign = (file := location.look()) is not None and location.is_foreign_and_empty(file)
    while True:
        with location.open(create=True, group=config.group) as fd:
            # The pool's own descriptor shares the lock, so closing this one would not end it. An
            # interrupt can skip a `finally` block, but not both of these two unlocks.
            try:
                _lock(fd[0], location)
                # A creator that failed may have removed the file that this process waited for.
                pool = None
                if location.leads_to(os.fstat(fd[0])):
                    pool = _adopt_or_make(fd[0], location, config, progress, keep_file=was_foreign)
                fcntl.flock(fd[0], fcntl.LOCK_UN)
            except BaseException:
                fcntl.flock(fd[0], fcntl.LOCK_UN)
                raise
        if pool:
            return pool


def _lock(fd: int, location: Location) -> None:
    give_up = time.monotonic() + _OTHER_CREATOR_SECONDS
    while True:
        try:
            return fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            if time.monotonic() > give_up:
                raise PoolBusy(f"another process is still making {location.path}") from None
            time.sleep(0.01)


def _adopt_or_make(
    fd: int, location: Location, config: PoolConfig, progress: Progress | None, *, keep_file: bool
) -> Pool:
    try:
        pool = Pool(location, fd)
    except PoolNotFound:
        pass
    else:
        _require_size(pool, config, fd)
        return pool
    try:
        _make(fd, location, config, progress)
    except BaseException:
        if keep_file:
            os.ftruncate(fd, 0)
        else:
            location.remove(os.fstat(fd))
        raise
    return Pool(location, fd)


def _whole_pages(size: int, fd: int) -> int:
    page = max(SIZE_STEP, os.fstat(fd).st_blksize)  # a hugetlbfs may have larger ones
    if size < page:
        raise PoolInvalid(f"a pool on this file system is at least one page of {format_size(page)}")
    return size // page * page


def _require_size(pool: Pool, config: PoolConfig, fd: int) -> None:
    """Refuse a pool of another size. A relative size accepts any, since what fits changes."""
    if isinstance(config.size, int) and pool.size != _whole_pages(config.size, fd):
        raise PoolInvalid(
            f"the pool '{pool.name}' exists with a size of {format_size(pool.size)}, "
            f"not {format_size(config.size)}. It was left as it is.\n"
            f"  To keep what it holds, ask for its size: {size_flag(pool.size)}\n"
            f"  To resize it, which empties it, first run: shmcache destroy {pool.location.flag}"
        )


def _size_that_fits(fd: int, location: Location, config: PoolConfig) -> int:
    found = limits.find(location.directory, nodes=config.nodes)
    held, size = os.fstat(fd).st_blocks * 512, config.size
    if isinstance(size, RelativeSize):
        size = limits.size_of(size, found, held=held, extra=config.private_bytes)
    size = _whole_pages(size, fd)
    if problem := limits.shortage(found, size, held=held, extra=config.private_bytes):
        raise NotEnoughMemory(problem)
    return size


def _make(fd: int, location: Location, config: PoolConfig, progress: Progress | None) -> None:
    """Allocate and format the file.

    A half-made pool is rebuilt in place, because a file that is still mapped somewhere would keep
    its memory if it were removed.
    """
    size = _size_that_fits(fd, location, config)
    location.share(fd, config.group)
    if progress:
        progress(0, size)
    require_ok(lib.shmc_begin(fd))
    os.ftruncate(fd, size)
    with contextlib.closing(MappedFile(fd, size)) as mapped:
        huge = Allocation(mapped, huge=config.huge_pages, nodes=config.nodes).run(progress)
        mount = procfs.mount_of(location.directory)
        if mount and mount.kind == "hugetlbfs":
            huge = size
        # A disk's file system may count blocks late, or compress them.
        if not mount or mount.kind in ("tmpfs", "hugetlbfs"):
            _require_allocated(fd, location, size)
        if config.require_huge_pages and not huge:
            raise NotEnoughMemory(
                f"the kernel gave {location.path} no huge pages.\n  {huge_page_fix(size)}"
            )
        fields = {
            "size": size,
            "min_chunk": config.min_chunk,
            "capacity_limit": config.capacity_limit,
            "huge_page_bytes": huge,
            "seed": secrets.randbits(64),
            "pin_timeout_ms": config.pin_timeout_ms,
        }
        lib.shmc_format(mapped.cell.base, ffi.new("shmc_config *", fields))


def _require_allocated(fd: int, location: Location, size: int) -> None:
    """A missing page would kill a client with SIGBUS later, so the kernel's success is verified."""
    if (allocated := os.fstat(fd).st_blocks * 512) < size:
        raise NotEnoughMemory(
            f"the kernel reported success, but only {format_size(allocated)} of the "
            f"{format_size(size)} at {location.path} is allocated.\n"
            "  Try --huge-pages off, or put the pool on another tmpfs or on a hugetlbfs."
        )


def destroy_pool(location: Location) -> bool:
    """Remove the pool's name, even if the pool is damaged. False if there was none."""
    try:
        fd = location.open()
    except PoolNotFound:
        return False
    with fd:
        if location.is_foreign_and_empty(os.fstat(fd[0])):
            raise PoolInvalid(
                f"{location.path} is an empty file, not a pool, so it was left alone.\n"
                "  If it is yours to remove, use rm."
            )
        if not is_pool_file(fd[0]):
            raise PoolInvalid(f"{location.path} is not a pool, so it was left alone")
        location.remove(os.fstat(fd[0]))
        return True
