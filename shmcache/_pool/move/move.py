"""The steps of a move, in an order that a kill at any moment cannot harm.

If there is memory for both pools, the new one is made and filled **beside** the old, which serves
until one rename replaces it. A kill before that rename loses only the new file.

Otherwise the move is made **in place**, and the old pool gives its pages back as the new one takes
them. The files then show the next daemon how far the move had got:

    NAME       .NAME.old    .NAME.new    what the next daemon does
    a pool     anything     anything     It adopts the pool, and removes the other two.
    empty      whole        anything     It gives the old pool its name back, and starts again.
    empty      sealed       anything     It goes on copying.
    empty      none         filled       It allocates the rest of the new pool, and renames it.

The empty file makes engines let go of the old pool, and its lock keeps them from creating another.
"""

from __future__ import annotations

import contextlib
import logging
import os
import time
from dataclasses import dataclass, replace
from typing import Any

from shmcache._pool import creation, limits
from shmcache._pool.creation import PoolConfig
from shmcache._pool.limits import SIZE_STEP
from shmcache._pool.location import Location, user_name
from shmcache._pool.mapping import Pool, retry_while_busy
from shmcache._pool.move.plan import STEP_BYTES, Plan, memory_for
from shmcache._pool.move.relay import Relay, is_sealed, other_clients
from shmcache._pool.move.successor import Successor, metadata_bytes
from shmcache._pool.native import lib
from shmcache._pool.prefault import Progress, gives_huge_pages, huge_page_size
from shmcache._pool.stats_reader import read_stats
from shmcache._util.sizes import MIB, MIN_POOL_BYTES, RelativeSize, format_size
from shmcache.errors import NotEnoughMemory, PoolBusy, ShmCacheError

log = logging.getLogger(__name__)

# Engines let go within a quarter of a second. A client that stays is waited for only this long,
# or for the second time if it stands in the way.
_LEAVE_SECONDS, _OBSTACLE_SECONDS = 2.0, 15.0
# Memory that a GPU had registered comes back slowly. These say how long it may stand still before
# chunks are given up for room, and before the new pool is made smaller.
_STALL_SECONDS, _SHORTAGE_SECONDS = 1.0, 10.0
# A process that opened the old pool just before the rename may attach to it a moment later.
_LATECOMER_SECONDS = 1.0
_POLL_SECONDS = 0.02
_SLACK_BYTES = 8 * MIB  # The kernel's count of a cgroup's memory lags a little.


class NotMoved(ShmCacheError):
    """The move could not be made, and the old pool is as it was."""


@dataclass(frozen=True)
class Source:
    """The pool that a move began with."""

    size: int
    chunks: int


class Move:
    """A daemon's pool, on its way to `config`.

    Attributes:
        pool: The pool that this process is the daemon of. Keep no other reference to it during a
            move, since its memory may be needed.
        source: What was moved, if that is known.
    """

    def __init__(self, location: Location, config: PoolConfig, progress: Progress) -> None:
        self._location, self._config, self._progress = location, config, progress
        self._placeholder: Any = None
        self.pool: Pool | None = None
        self.source: Source | None = None

    @property
    def _old(self) -> Pool:
        assert self.pool
        return self.pool

    def adopt(self, pool: Pool) -> None:
        """Take a pool that this process has claimed, and undo what a killed move did to it."""
        self.pool = pool
        lib.shmc_move_end_relay(pool.admin_client)
        lib.shmc_set_note(pool.handle, lib.SHMC_NOTE_STAGE, lib.SHMC_STAGE_WHOLE)
        self._tidy()

    def size_of(self, size: int | RelativeSize) -> int:
        """The size in bytes, with the old pool's memory counted as free."""
        if isinstance(size, int):
            return size
        found = self._limits(freed=self._allocated())
        return limits.size_of(size, found, extra=self._config.private_bytes)

    def run(self, size: int) -> None:
        """Replace `pool` by one of `size`, or raise `NotMoved`."""
        extra = self._config.private_bytes + memory_for(self._old)
        if (owner := self._old.file.st_uid) != os.geteuid():
            raise NotMoved(f"only its owner, {user_name(owner)}, can replace it.")
        relay = None
        try:
            self._location.remove_companions()
            size = creation.whole_pages(size, self._old.file)
            if self._config.require_huge_pages:
                self._try_huge_pages(size)
            if limits.shortage(self._limits(), size, extra=extra):
                self._prepare_in_place(size)
            else:
                relay = self._move_beside(size)
        except BaseException as error:
            if is_sealed(self._old) or not self._undo():
                raise
            if isinstance(error, ShmCacheError | OSError):
                raise NotMoved(str(error)) from None
            raise
        if relay:
            relay.start(_LATECOMER_SECONDS)
        else:
            self._move_in_place(size)

    def resume(self) -> bool:
        """Finish a move in place that was interrupted. False if there is none to finish."""
        location = self._location
        if not location.has_companions():
            return False
        if not self._lock_placeholder():
            if not location.look():  # The pool was removed, so what was left of it must go too.
                self._tidy()
            return False
        if location.old.look():
            with location.old.open() as fd:
                self.pool = Pool(location, fd[0])
            self._old.claim_daemon()
            if not lib.shmc_note(self._old.handle, lib.SHMC_NOTE_STAGE):
                self._undo()
                self.pool = None
                return False
        elif not self._has_filled_successor():
            location.remove_companions()
            self._placeholder = None
            return False
        log.info("going on with the resize that the last daemon began")
        size = 0
        if self.pool:
            self._seal()
            fits = limits.largest_pool(self._limits(freed=self._allocated()))
            size = max(min(self.size_of(self._config.size), fits), MIN_POOL_BYTES)
        self._move_in_place(size)
        return True

    def _try_huge_pages(self, size: int) -> None:
        """Try for one first, since a move in place cannot be undone once it has found none."""
        if read_stats(self._old.handle, self._old.name, with_fields=False).huge_page_bytes:
            return
        directory = self._location.directory
        if self._room() < huge_page_size() or not gives_huge_pages(directory):
            fix = creation.huge_page_fix(size)
            raise NotEnoughMemory(f"there are no huge pages to be had in {directory}.\n  {fix}")

    # Beside the old pool

    def _move_beside(self, size: int) -> Relay:
        successor = Successor(self._location, self._config)
        new = successor.make_whole(size, self._progress)
        Plan(self._old, new).copy_all()
        plan = Plan(self._old, new)  # This has what was stored during the first pass.
        plan.copy_all()
        self._begin_relay()
        relay = self._hand_over(plan, new)
        successor.publish(self._old.file)
        self.pool = new
        return relay

    def _begin_relay(self) -> None:
        if lib.shmc_move_begin_relay(self._old.admin_client):
            raise PoolBusy(f"another process runs the tiers of the pool '{self._old.name}'")

    def _hand_over(self, plan: Plan, new: Pool) -> Relay:
        old = read_stats(self._old.handle, new.name, with_fields=False)
        self.source = self.source or Source(old.size_bytes, old.chunks)
        plan.hand_over()
        relay = Relay(self._old, new)
        relay.pass_on_deletes()
        return relay

    def _undo(self) -> bool:
        """Put the old pool back as it was. False if it has lost its name to somebody else."""
        location = self._location
        lib.shmc_move_end_relay(self._old.admin_client)
        if self._placeholder and location.leads_to(os.fstat(self._placeholder[0])):
            os.rename(location.old.path, location.path)
        self._placeholder = self.source = None
        self._tidy()
        return not self._old.replaced()

    def _tidy(self) -> None:
        with contextlib.suppress(ShmCacheError):  # Another user's file hinders only a move.
            self._location.remove_companions()

    # In place

    def _prepare_in_place(self, size: int) -> None:
        """All the steps that can be undone, and then the seal."""
        location, old = self._location, self._old
        if problem := self._shortage_in_place(size, kept=0):
            raise NotEnoughMemory(problem)
        log.info("there is no room for two pools, so engines miss until this one has moved")
        os.link(location.path, location.old.path)
        self._placeholder = location.new.open(create=True, group=self._config.group)
        creation.lock(self._placeholder[0], location)
        os.rename(location.new.path, location.path)
        began = time.monotonic()
        while other_clients(old):
            if (waited := time.monotonic() - began) > _LEAVE_SECONDS:
                if not (problem := self._obstacle(size)):
                    break
                if waited > _OBSTACLE_SECONDS:
                    raise NotEnoughMemory(problem)
            time.sleep(_POLL_SECONDS)
        self._seal()

    def _shortage_in_place(self, size: int, kept: int) -> str | None:
        """Why the move does not fit even in place, if the old pool must keep `kept` bytes."""
        old, extra, found = self._old, self._config.private_bytes, self._limits()
        # A hugetlbfs reserves all of a file's pages as soon as it is mapped.
        if any(limit.kind == "huge pages" for limit in found):
            return limits.shortage(found, size, extra=extra)
        for limit in found:
            if limit.is_memory and limit.free < memory_for(old):
                cause = f"{limit.describe()}, but the move needs {format_size(memory_for(old))}."
                return "\n  ".join([cause, *limit.fix(memory_for(old))])
        return limits.shortage(self._limits(freed=self._allocated() - kept), size, extra=extra)

    def _obstacle(self, size: int) -> str | None:
        """Why the clients that have stayed keep the old pool from giving its pages back."""
        stats = read_stats(self._old.handle, self._old.name, with_fields=False)
        kept = stats.metadata_bytes + stats.bytes.pinned + stats.bytes.writing
        if any(client.device_registered_bytes for client in stats.clients):
            cause = "one has it registered with a GPU"
        elif lib.shmc_move_has_late_reader(self._old.handle):
            cause = "one holds a pin that has timed out"
        elif self._shortage_in_place(size, kept):
            cause = f"they keep {format_size(kept)} of it"
        else:
            return None
        names = ", ".join(sorted({f"'{it.name}' (pid {it.pid})" for it in stats.clients})[:3])
        return (
            f"there is no room for two pools, and clients stay attached to the old one: {cause}.\n"
            f"  Stop them, and restart the daemon. {names}"
        )

    def _seal(self) -> None:
        self._begin_relay()
        retry_while_busy(lib.shmc_move_seal, self._old.admin_client)

    def _lock_placeholder(self) -> bool:
        location = self._location
        if not ((file := location.look()) and file.st_size == 0):
            return False
        placeholder = location.open()
        creation.lock(placeholder[0], location)
        if location.leads_to(file := os.fstat(placeholder[0])) and file.st_size == 0:
            self._placeholder = placeholder
        return self._placeholder is not None

    def _has_filled_successor(self) -> bool:
        pool = Successor(self._location, self._config).pool
        stage = pool and lib.shmc_note(pool.handle, lib.SHMC_NOTE_STAGE)
        return bool(stage == lib.SHMC_STAGE_FILLED)

    def _move_in_place(self, size: int) -> None:
        """`size` counts only if the new pool has not been begun."""
        location = self._location
        while True:
            successor = Successor(location, self._config)
            if self.pool:
                self._drain(successor, size)
            self.pool = successor.pool
            missing = (self._old.size - successor.allocated) // SIZE_STEP * SIZE_STEP
            if self._wait_for_room(missing, _SHORTAGE_SECONDS):
                break
            # Something has taken the memory, or has kept the old pool's. Move once more.
            size = successor.allocated // SIZE_STEP * SIZE_STEP + self._room()
            if size < MIN_POOL_BYTES:
                raise NotEnoughMemory(f"memory ran out during the resize of {location.path}")
            log.warning(
                "memory ran out during the resize, so the pool gets only %s. Restart the daemon "
                "once there is room",
                format_size(size),
            )
            self._config = replace(self._config, size=size)  # The next daemon must see it differ.
            os.rename(location.new.path, location.old.path)
            self._seal()
        successor.complete(self._progress)
        successor.publish(os.fstat(self._placeholder[0]))
        self._placeholder = None

    def _drain(self, successor: Successor, size: int) -> None:
        """Copy the sealed pool while it gives its pages back, and then let go of it."""
        if not (new := successor.pool):
            self._make_room(metadata_bytes(self._config, size) - successor.allocated)
            new = successor.make_bare(size)
        plan = Plan(self._old, new)
        while True:
            plan.give_back()
            if (copied := plan.copy(successor.usable)) is None:
                break
            if copied:
                continue
            ahead = max(successor.allocated - successor.usable, 0) // SIZE_STEP * SIZE_STEP
            if ahead or self._wait_for_room(SIZE_STEP, _STALL_SECONDS):
                successor.extend(successor.usable + min(ahead or self._room(), STEP_BYTES))
            else:
                plan.want_less(2 * SIZE_STEP)
        plan.give_back()
        relay = self._hand_over(plan, new)
        lib.shmc_set_note(new.handle, lib.SHMC_NOTE_STAGE, lib.SHMC_STAGE_FILLED)
        self._location.old.remove(self._old.file)
        relay.start(0)

    def _make_room(self, nbytes: int) -> None:
        """Free enough of the old pool for the new one's metadata, from its coldest chunks."""
        plan = Plan(self._old, None)
        plan.give_back()
        if self._wait_for_room(nbytes, _STALL_SECONDS):
            return
        for _ in range(self._old.size // SIZE_STEP):
            plan.want_less(max(nbytes - self._room(), SIZE_STEP))
            plan.give_back()
            if self._room() >= nbytes:
                return
        raise NotEnoughMemory(f"memory ran out during the resize of {self._location.path}")

    # Memory

    def _limits(self, freed: int = 0) -> list[limits.MemoryLimit]:
        nodes, in_files = self._config.nodes, self._config.private_in_files
        found = limits.find(self._location.directory, nodes=nodes, in_files=in_files)
        return [limit.after_freeing(freed) for limit in found]

    def _allocated(self) -> int:
        """The memory that the old pool has now, and any that a killed move took for the new."""
        location = self._location
        files = location.old.look() or location.look(), location.new.look()
        return sum(file.st_blocks * 512 for file in files if file)

    def _room(self) -> int:
        return limits.largest_pool(self._limits(), extra=_SLACK_BYTES)

    def _wait_for_room(self, nbytes: int, patience: float) -> bool:
        """Waits for as long as the room keeps growing."""
        most, give_up = -1, 0.0
        while (room := self._room()) < nbytes:
            if room > most:
                most, give_up = room, time.monotonic() + patience
            elif time.monotonic() > give_up:
                return False
            time.sleep(_POLL_SECONDS)
        return True
