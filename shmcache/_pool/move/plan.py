"""Which of a pool's chunks its successor gets. src_c/move does the work."""

from __future__ import annotations

from shmcache._pool.mapping import Pool
from shmcache._pool.native import ffi, lib, require_ok
from shmcache._util.sizes import MAX_POOL_BYTES, MIB

#: The most that is copied between two chances to give pages back, or to stop.
STEP_BYTES = 64 * MIB


def memory_for(pool: Pool) -> int:
    """The private memory that a plan of this pool takes. Sorting its rows doubles it."""
    return int(2 * ffi.sizeof("shmc_move_row") * lib.shmc_move_row_count(pool.handle))


class Plan:
    """The chunks that `old` has now, and the hottest of them that `new` lacks and has room for."""

    def __init__(self, old: Pool, new: Pool | None) -> None:
        self._pools = old, new  # The C does not keep them mapped.
        self._move = move = ffi.new("shmc_move *", {"from": old.handle})
        if new:
            move.to = new.admin_client
            self.settle()
        move.row_count = lib.shmc_move_row_count(old.handle)
        move.rows = self._rows = ffi.new("shmc_move_row[]", move.row_count)
        lib.shmc_move_plan(move)

    def copy(self, limit: int) -> bool | None:
        """Copy a step's worth into the first `limit` bytes of the new file.

        Returns whether there was room for any chunk, or None once all are copied.
        """
        status = lib.shmc_move_copy(self._move, STEP_BYTES, limit)
        if status in (lib.SHMC_MORE, lib.SHMC_FULL):
            return bool(status == lib.SHMC_MORE)
        require_ok(status)
        return None

    def copy_all(self) -> None:
        """Copy into a new file that has all its pages."""
        while self.copy(MAX_POOL_BYTES):
            pass

    def want_less(self, nbytes: int) -> None:
        """Leave about this much of the coldest chunks behind."""
        lib.shmc_move_want_less(self._move, nbytes)

    def give_back(self) -> None:
        """Free the pages of the old pool that nobody needs any more. It must be sealed."""
        require_ok(lib.shmc_move_give_back(self._move))

    def settle(self) -> None:
        """Remove the copies of the chunks that the old pool has lost since."""
        lib.shmc_move_namespaces(self._move)
        require_ok(lib.shmc_move_settle(self._move))

    def hand_over(self) -> None:
        """Give the new pool all that the old one knows, as of now.

        A clear empties the pool before it becomes pending. So the pending clears are copied first,
        and settling then finds the effect of each.
        """
        lib.shmc_move_tier_state(self._move)
        self.settle()
        lib.shmc_move_counters(self._move)
