"""Running a trace through real pools, beside the simulated policies."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from shmcache._client.cache import Cache
from shmcache._pool.location import Location
from shmcache._pool.mapping import Pool
from shmcache._pool.native import NULL, error_for, ffi, lib
from shmcache._sizing.replay import baselines
from shmcache._sizing.replay.trace import Request, Trace

_PAGE = 4096  # the least that a chunk takes
_METADATA_PER_CHUNK = 320
_SPARE = 16 << 20
_SEED = 0x5851F42D4C957F2D
_MFD_CLOEXEC = 1


@dataclass(frozen=True)
class Outcome:
    """Hit ratios with room for `blocks` in all. `private` is None for one worker."""

    blocks: int
    shmcache: float
    lru: float
    arc: float
    optimum: float
    private: float | None


def _nameless_file() -> int:
    """conda's Pythons are built without `os.memfd_create`, though the C library has it."""
    fd: int = ctypes.CDLL(None, use_errno=True).memfd_create(b"shmcache-replay", _MFD_CLOEXEC)
    if fd < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return fd


def stand_in_pool(chunks: int) -> Cache:
    """A nameless pool with room for exactly this many chunks of one page.

    Its file is sparse, so empty values cost only their metadata. Its seed is fixed, so a replay
    gives the same figures each time.
    """
    size = chunks * (_PAGE + _METADATA_PER_CHUNK) + _SPARE
    config = {
        "size": size - size % _PAGE,
        "min_chunk": _PAGE,
        "capacity_limit": chunks * _PAGE,
        "seed": _SEED,
        "pin_timeout_ms": 30_000,
    }
    fd = _nameless_file()
    try:
        os.ftruncate(fd, config["size"])
        if (base := lib.shmc_map(fd, config["size"])) == NULL:
            raise error_for(lib.SHMC_SYSTEM)
        lib.shmc_format(base, ffi.new("shmc_config *", config))
        lib.shmc_unmap(base, config["size"])
        return Cache(Pool(Location.of("replay"), fd), "replay")
    finally:
        os.close(fd)


def pool_hits(requests: Sequence[Request], capacity: int) -> int:
    """Do as an engine does: look each prompt up, then store what was missing."""
    if not capacity:
        return 0
    hits = 0
    with stand_in_pool(capacity) as cache:
        for request in requests:
            keys = [block.to_bytes(8, "little") for block in request]
            found = cache.lookup(keys)
            hits += found
            if found < len(keys):
                cache.put_prefix(keys, [b""] * (len(keys) - found), start=found)
    return hits


def _private_hits(requests: Sequence[Request], capacity: int, workers: int) -> int:
    """The same room split evenly among workers, which take the requests in turn."""
    return sum(
        pool_hits(requests[worker::workers], (capacity + worker) // workers)
        for worker in range(workers)
    )


def passes_per_size(workers: int) -> int:
    return 4 + (workers > 1)


def replay(
    trace: Trace, capacities: Sequence[int], workers: int, after_pass: Callable[[], object]
) -> Iterator[Outcome]:
    total = trace.blocks

    def ratio(hits: int) -> float:
        after_pass()
        return hits / total

    for capacity in capacities:
        # More room than the trace can fill changes nothing, and need not be allocated.
        room = min(capacity, trace.unique_blocks)
        private_room = min(capacity, trace.unique_blocks * workers)
        private = None
        if workers > 1:
            private = ratio(_private_hits(trace.requests, private_room, workers))
        yield Outcome(
            blocks=capacity,
            shmcache=ratio(pool_hits(trace.requests, room)),
            lru=ratio(baselines.lru(trace.requests, room)),
            arc=ratio(baselines.arc(trace.requests, room)),
            optimum=ratio(baselines.optimum(trace.requests, room)),
            private=private,
        )
