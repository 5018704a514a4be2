"""How the daemon comes by its pool: it makes one, adopts one, or moves one to its new flags."""

from __future__ import annotations

import logging
from typing import NamedTuple

from shmcache._daemon.maintenance import stats_without_fields
from shmcache._daemon.progress import AllocationProgress
from shmcache._pool import creation, limits
from shmcache._pool.creation import PoolConfig
from shmcache._pool.location import Location
from shmcache._pool.mapping import Pool
from shmcache._pool.move.move import Move, NotMoved
from shmcache._util.sizes import format_size
from shmcache._util.text import counted
from shmcache.errors import NotEnoughMemory

log = logging.getLogger(__name__)


class Adoption(NamedTuple):
    pool: Pool
    is_new: bool
    summary: str  # Where the pool came from, for the line that says "ready".


def take_pool(location: Location, config: PoolConfig, progress: AllocationProgress) -> Adoption:
    """Become the daemon of a pool that follows `config`, or else of the pool that is there."""
    move = Move(location, config, progress)
    has_moved = move.resume()
    while move.pool is None:
        pool = creation.create_pool(location, config, progress, any_size=True)
        pool.claim_daemon()
        if not pool.replaced():  # The last daemon may just have resized it.
            move.adopt(pool)
        del pool
    if progress.began is not None and not has_moved:
        creation.record_settings(move.pool, config)
        return Adoption(move.pool, True, "new")
    # A move that was finished a moment ago may have been for other flags.
    changed = creation.changed_settings(move.pool, config)
    size = move.size_of(config.size) if "--size" in changed else move.pool.size
    if size == move.pool.size:
        creation.record_size(move.pool, config.size)
        changed = [flag for flag in changed if flag != "--size"]
    if changed:
        log.info("moving to a new pool of %s, for %s", format_size(size), " and ".join(changed))
        try:
            move.run(size)
            has_moved = True
        except NotMoved as error:
            log.warning(
                "the new %s cannot be applied, so the pool of %s goes on as it is: %s",
                " and ".join(changed),
                format_size(move.pool.size),
                str(error).replace("\n  ", " "),  # The log would show a line break as an escape.
            )
    elif not isinstance(config.size, int) and not has_moved:
        log.info(
            "the pool keeps its %s. To change that, give another --size",
            format_size(move.pool.size),
        )
    return Adoption(move.pool, False, _summary(move, has_moved))


def _summary(move: Move, has_moved: bool) -> str:
    assert move.pool
    stats, source = stats_without_fields(move.pool), move.source
    if not has_moved:
        return f"adopted with {counted(stats.chunks, 'chunk')}"
    held = format_size(sum(namespace.bytes for namespace in stats.namespaces))
    if source is None:
        return f"resized, kept {counted(stats.chunks, 'chunk')} ({held})"
    is_resized = source.size != stats.size_bytes
    what = f"resized from {format_size(source.size)}" if is_resized else "rebuilt"
    before = counted(max(source.chunks, stats.chunks), "chunk")
    return f"{what}, kept {stats.chunks:,} of {before} ({held})"


def require_room_for_tiers(pool: Pool, tier_bytes: int, in_files: int) -> None:
    """Creating a pool includes this check, so it is for one that was there."""
    for limit in limits.find(pool.location.directory, in_files=in_files):
        if limit.is_memory and (needed := limit.beside_pool(tier_bytes)) > limit.free:
            cause = f"{limit.describe()}, but the tiers need {format_size(needed)}."
            raise NotEnoughMemory("\n  ".join([cause, *limit.fix(needed)]))
