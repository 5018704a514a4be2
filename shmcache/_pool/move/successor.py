"""A new pool that is not yet under its name, and may still lack pages."""

from __future__ import annotations

import contextlib
import os
from dataclasses import replace

from shmcache._pool import creation
from shmcache._pool.creation import PoolConfig
from shmcache._pool.limits import SIZE_STEP
from shmcache._pool.location import Location
from shmcache._pool.mapping import Pool
from shmcache._pool.native import lib, require_ok
from shmcache._pool.ownership import MappedFile
from shmcache._pool.prefault import Allocation, Progress
from shmcache.errors import PoolNotFound


def metadata_bytes(config: PoolConfig, size: int) -> int:
    """How much of a pool's file must be allocated before it can be formatted."""
    exact = lib.shmc_metadata_bytes(creation.format_settings(config, size, 0))
    return int(-(-exact // SIZE_STEP) * SIZE_STEP)


class Successor:
    """The file `location.new`, which this opens or creates.

    Attributes:
        pool: The pool in it, once it is formatted. This process is its daemon.
        usable: How many of its leading bytes are known to be allocated.
    """

    def __init__(self, location: Location, config: PoolConfig) -> None:
        self._location, self._config = location, config
        self._fd = location.new.open(create=True, group=config.group)
        self.pool: Pool | None = None
        self.usable = 0
        with contextlib.suppress(PoolNotFound):
            self._open()

    @property
    def allocated(self) -> int:
        return os.fstat(self._fd[0]).st_blocks * 512

    def make_whole(self, size: int, progress: Progress) -> Pool:
        config = replace(self._config, size=size)
        creation.make_pool(self._fd[0], self._location.new, config, progress)
        self.usable = size
        return self._record(self._open())

    def make_bare(self, size: int) -> Pool:
        """Make a pool of which only the metadata is allocated."""
        os.ftruncate(self._fd[0], 0)
        require_ok(lib.shmc_begin(self._fd[0]))
        os.ftruncate(self._fd[0], size)
        self.extend(metadata_bytes(self._config, size))
        with contextlib.closing(MappedFile(self._fd[0], size)) as mapped:
            lib.shmc_format(mapped.cell.base, creation.format_settings(self._config, size, 0))
        return self._record(self._open())

    def extend(self, end: int, progress: Progress | None = None) -> int:
        """Allocate from `usable` to `end`, and return how much of that is in huge pages."""
        fd, config = self._fd[0], self._config
        with contextlib.closing(MappedFile(fd, os.fstat(fd).st_size)) as mapped:
            part = range(self.usable, min(end, mapped.size))
            allocation = Allocation(mapped, huge=config.huge_pages, nodes=config.nodes, part=part)
            huge = allocation.run(progress)
        self.usable = part.stop
        return huge

    def complete(self, progress: Progress) -> None:
        """Allocate every page. Visiting those that are there changes no byte, and counts them."""
        assert self.pool
        self.usable = 0
        progress(0, self.pool.size)
        lib.shmc_set_huge_page_bytes(self.pool.handle, self.extend(self.pool.size, progress))
        creation.require_allocated(self._fd[0], self._location.new, self.pool.size)

    def publish(self, in_place_of: os.stat_result) -> None:
        """Give it the pool's name, which engines then follow."""
        assert self.pool
        if not self._location.leads_to(in_place_of):
            self._location.new.remove(self.pool.file)
            raise PoolNotFound(f"the pool '{self.pool.name}' was destroyed during its resize")
        os.rename(self._location.new.path, self._location.path)
        lib.shmc_set_note(self.pool.handle, lib.SHMC_NOTE_STAGE, lib.SHMC_STAGE_WHOLE)

    def _open(self) -> Pool:
        self.pool = Pool(self._location, self._fd[0])
        self.pool.claim_daemon()
        return self.pool

    def _record(self, pool: Pool) -> Pool:
        creation.record_settings(pool, self._config)
        return pool
