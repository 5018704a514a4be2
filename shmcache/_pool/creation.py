"""Making a pool, adopting one that exists, and removing one."""

from __future__ import annotations

import contextlib
import fcntl
import os
import secrets
import time
import zlib
from dataclasses import dataclass
from typing import Any

from shmcache._pool import limits
from shmcache._pool.copy_threads import configure_copy_threads
from shmcache._pool.limits import SIZE_STEP
from shmcache._pool.location import Location
from shmcache._pool.mapping import Pool, is_pool_file
from shmcache._pool.native import MAX_CHUNK, ffi, lib, milliseconds, require_ok
from shmcache._pool.ownership import MappedFile
from shmcache._pool.prefault import Allocation, Progress, huge_page_size
from shmcache._pool.stats_reader import read_stats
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
_DEFAULT_MIN_CHUNK = 64 << 10
_IN_BYTES = 1 << 63  # The note of a size that was not relative.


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
    private_in_files: int = 0  # the part of that which its files on a tmpfs hold already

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


def create_pool(
    location: Location,
    config: PoolConfig,
    progress: Progress | None = None,
    *,
    any_size: bool = False,
) -> Pool:
    """Make the pool, or open one of the same size or `any_size`. Of many that race, one makes it.

    Only a daemon passes `any_size`, and only it may give up what an unfinished resize has left.
    `progress` is called only if this call makes it, and then at least once.
    """
    configure_copy_threads()  # a bad setting must not leave a pool behind
    # An empty file that is already there may be a mount point, or somebody else's.
    was_foreign = (file := location.look()) is not None and location.is_foreign_and_empty(file)
    was_empty = file is not None and not file.st_size
    while True:
        with location.open(create=True, group=config.group) as fd:
            # The pool's own descriptor shares the lock, so closing this one would not end it. An
            # interrupt can skip a `finally` block, but not both of these two unlocks.
            try:
                lock(fd[0], location)
                # A creator that failed may have removed the file that this process waited for.
                pool = None
                if location.leads_to(file := os.fstat(fd[0])):
                    if was_empty and not (file.st_size or any_size) and location.has_companions():
                        raise PoolNotFound(
                            f"the daemon of the pool '{location.name}' died while it resized it.\n"
                            f"  Start the daemon again, or run: shmcache destroy {location.flag}"
                        )
                    pool = _adopt_or_make(fd[0], location, config, progress, keep_file=was_foreign)
                fcntl.flock(fd[0], fcntl.LOCK_UN)
            except BaseException:
                fcntl.flock(fd[0], fcntl.LOCK_UN)
                raise
        if pool:
            if not any_size:
                _require_size(pool, config)
            return pool


def lock(fd: int, location: Location) -> None:
    """Wait to be the only process that makes a pool in this file."""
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
    with contextlib.suppress(PoolNotFound):
        return Pool(location, fd)
    try:
        make_pool(fd, location, config, progress)
    except BaseException:
        if keep_file:
            os.ftruncate(fd, 0)
        else:
            location.remove(os.fstat(fd))
        raise
    return Pool(location, fd)


def _placement(huge_pages: bool, nodes: tuple[int, ...]) -> int:
    return zlib.crc32(",".join(map(str, nodes)).encode()) << 2 | 1 + huge_pages


def _size_request(size: int | RelativeSize) -> int:
    if isinstance(size, int):
        return _IN_BYTES
    return 1 if size.percent is None else 2 + int(size.percent * 1000)


def record_settings(pool: Pool, config: PoolConfig) -> None:
    """Note the settings that a pool does not show by itself, for `changed_settings`."""
    placement = _placement(config.huge_pages, config.nodes)
    lib.shmc_set_note(pool.handle, lib.SHMC_NOTE_PLACEMENT, placement)
    record_size(pool, config.size)


def record_size(pool: Pool, size: int | RelativeSize) -> None:
    """Note the request that the pool's size now stands for."""
    lib.shmc_set_note(pool.handle, lib.SHMC_NOTE_SIZE_REQUEST, _size_request(size))


def changed_settings(pool: Pool, config: PoolConfig) -> list[str]:
    """The flags of `config` that only a new pool could follow."""
    stats = read_stats(pool.handle, pool.name, with_fields=False)
    # A pool that a program or an older release made has no notes. It is taken to have what it seems
    # to have, and a flag that is left at its default does not change it.
    placement = lib.shmc_note(pool.handle, lib.SHMC_NOTE_PLACEMENT)
    had = placement or _placement(bool(stats.huge_page_bytes) or config.huge_pages, ())
    may_set_min_chunk = placement or config.min_chunk != _DEFAULT_MIN_CHUNK
    difference = had ^ _placement(config.huge_pages, config.nodes)
    if isinstance(config.size, int):
        has_other_size = pool.size != config.size // _page(pool.file) * _page(pool.file)
    else:  # What fits changes all the time, so only another request counts.
        last = lib.shmc_note(pool.handle, lib.SHMC_NOTE_SIZE_REQUEST)
        has_other_size = last not in (0, _size_request(config.size))
    changed = {
        "--size": has_other_size,
        "--min-chunk": may_set_min_chunk and stats.min_chunk_bytes != config.min_chunk,
        "--huge-pages": difference & 3 or (config.require_huge_pages and not stats.huge_page_bytes),
        "--numa": difference >> 2,
    }
    return [flag for flag in changed if changed[flag]]


def _page(file: os.stat_result) -> int:
    return max(SIZE_STEP, file.st_blksize)  # a hugetlbfs may have larger ones


def whole_pages(size: int, file: os.stat_result) -> int:
    if size < (page := _page(file)):
        raise PoolInvalid(f"a pool on this file system is at least one page of {format_size(page)}")
    return size // page * page


def _require_size(pool: Pool, config: PoolConfig) -> None:
    """Refuse a pool of another size. A relative size accepts any, since what fits changes."""
    if isinstance(config.size, int) and pool.size != whole_pages(config.size, pool.file):
        raise PoolInvalid(
            f"the pool '{pool.name}' exists with a size of {format_size(pool.size)}, "
            f"not {format_size(config.size)}. It was left as it is.\n"
            f"  To keep what it holds, ask for its size: {size_flag(pool.size)}\n"
            f"  To resize it: shmcache daemon {pool.location.flag} --size {size_flag(config.size)}"
        )


def _size_that_fits(fd: int, location: Location, config: PoolConfig) -> int:
    found = limits.find(location.directory, nodes=config.nodes, in_files=config.private_in_files)
    held, size = os.fstat(fd).st_blocks * 512, config.size
    if isinstance(size, RelativeSize):
        size = limits.size_of(size, found, held=held, extra=config.private_bytes)
    size = whole_pages(size, os.fstat(fd))
    if problem := limits.shortage(found, size, held=held, extra=config.private_bytes):
        raise NotEnoughMemory(problem)
    return size


def make_pool(fd: int, location: Location, config: PoolConfig, progress: Progress | None) -> None:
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
        require_allocated(fd, location, size)
        if config.require_huge_pages and not huge:
            raise NotEnoughMemory(
                f"the kernel gave {location.path} no huge pages.\n  {huge_page_fix(size)}"
            )
        lib.shmc_format(mapped.cell.base, format_settings(config, size, huge))


def format_settings(config: PoolConfig, size: int, huge_page_bytes: int) -> Any:
    """A shmc_config for a new pool."""
    fields = {
        "size": size,
        "min_chunk": config.min_chunk,
        "capacity_limit": config.capacity_limit,
        "huge_page_bytes": huge_page_bytes,
        "seed": secrets.randbits(64),
        "pin_timeout_ms": config.pin_timeout_ms,
    }
    return ffi.new("shmc_config *", fields)


def require_allocated(fd: int, location: Location, size: int) -> None:
    """A missing page would kill a client with SIGBUS later, so the kernel's success is verified."""
    mount = procfs.mount_of(location.directory)
    if mount and mount.kind not in ("tmpfs", "hugetlbfs"):
        return  # A disk's file system may count blocks late, or compress them.
    if (allocated := os.fstat(fd).st_blocks * 512) < size:
        raise NotEnoughMemory(
            f"the kernel reported success, but only {format_size(allocated)} of the "
            f"{format_size(size)} at {location.path} is allocated.\n"
            "  Try --huge-pages off, or put the pool on another tmpfs or on a hugetlbfs."
        )


def destroy_pool(location: Location) -> bool:
    """Remove the pool's name, even if the pool is damaged. False if there was none."""
    was_moving = location.has_companions()
    try:
        fd = location.open()
    except PoolNotFound:
        location.remove_companions()
        return was_moving
    with fd:
        if location.is_foreign_and_empty(os.fstat(fd[0])) and not was_moving:
            raise PoolInvalid(
                f"{location.path} is an empty file, not a pool, so it was left alone.\n"
                "  If it is yours to remove, use rm."
            )
        if not is_pool_file(fd[0]):
            raise PoolInvalid(f"{location.path} is not a pool, so it was left alone")
        location.remove(os.fstat(fd[0]))
        location.remove_companions()
        return True
