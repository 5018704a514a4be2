"""The C behind `shmcache replay`: a pool for empty chunks, and the simulated caches."""

from __future__ import annotations

import ctypes
import os
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from shmcache._pool.location import Location
from shmcache._pool.mapping import Pool
from shmcache._pool.native import NULL, error_for, ffi, lib, require_count

#: A shmc_replay_event.
EVENT = np.dtype(
    [("start", np.uint64)]
    + [(name, np.uint32) for name in ("length", "usage", "prompt", "tail", "resumed")],
    align=True,
)
#: A shmc_replay_tail.
TAIL = np.dtype([("depth", np.uint32), ("tokens", np.uint32)])
#: The requests of a trace must have fewer blocks than this in all.
MAX_BLOCKS = 2**31

_PAGE: int = lib.SHMC_PAGE  # the least that a chunk takes
_METADATA_PER_CHUNK = 320
_SPARE = 16 << 20
_SEED = 0x5851F42D4C957F2D
_MFD_CLOEXEC = 1
_PIN_TIMEOUT_MS = 86_400_000  # so long that the speed of a replay cannot change its result


class Traffic(NamedTuple):
    """A shmc_trace: the numbers of all requests' blocks, and the events that refer to them."""

    blocks: npt.NDArray[np.uint32]
    unique_blocks: int
    events: npt.NDArray[np.void]
    #: The first is not used.
    tails: npt.NDArray[np.void]


def number_blocks(
    ids: npt.NDArray[np.int64], requests: npt.NDArray[np.void]
) -> tuple[npt.NDArray[np.uint32], int]:
    """Each block's number, and how many unique ones there are. Each request is an `EVENT`."""
    blocks = np.empty(len(ids), np.uint32)
    unique = lib.shmc_replay_number(
        ffi.from_buffer("int64_t[]", ids),
        len(ids),
        ffi.from_buffer("shmc_replay_event[]", requests),
        len(requests),
        ffi.from_buffer("uint32_t[]", blocks),
    )
    return blocks, _result(unique)


def pool_hits(traffic: Traffic, client: Any) -> tuple[int, int]:
    """The blocks that hit, and the tokens of the tails that did."""
    tail_tokens = ffi.new("uint64_t *")
    return _run(lib.shmc_replay_pool, traffic, client, tail_tokens), tail_tokens[0]


def lru_hits(traffic: Traffic, capacity: int) -> int:
    return _run(lib.shmc_replay_lru, traffic, capacity)


def arc_hits(traffic: Traffic, capacity: int) -> int:
    return _run(lib.shmc_replay_arc, traffic, capacity)


def optimum_hits(traffic: Traffic, capacity: int) -> int:
    return _run(lib.shmc_replay_optimum, traffic, capacity)


def _run(function: Any, traffic: Traffic, *cache: Any) -> int:
    blocks = ffi.from_buffer("uint32_t[]", traffic.blocks)
    events = ffi.from_buffer("shmc_replay_event[]", np.ascontiguousarray(traffic.events))
    tails = ffi.from_buffer("shmc_replay_tail[]", traffic.tails)
    trace = ffi.new("shmc_trace *", (blocks, traffic.unique_blocks, events, len(events), tails))
    return _result(function(trace, *cache))


def _result(count: int) -> int:
    if count == lib.SHMC_SYSTEM:
        raise MemoryError
    return require_count(count)


def _nameless_file() -> int:
    """conda's Pythons are built without `os.memfd_create`, though the C library has it."""
    fd: int = ctypes.CDLL(None, use_errno=True).memfd_create(b"shmcache-replay", _MFD_CLOEXEC)
    if fd < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return fd


def nameless_pool(chunks: int) -> Pool:
    """A private pool with room for exactly this many chunks of one page.

    Its file is sparse, so empty values cost only their metadata. Its seed is fixed, so a replay
    gives the same figures each time.
    """
    size = chunks * (_PAGE + _METADATA_PER_CHUNK) + _SPARE
    config = {
        "size": size - size % _PAGE,
        "min_chunk": _PAGE,
        "capacity_limit": chunks * _PAGE,
        "seed": _SEED,
        "pin_timeout_ms": _PIN_TIMEOUT_MS,
    }
    fd = _nameless_file()
    try:
        os.ftruncate(fd, config["size"])
        if (base := lib.shmc_map(fd, config["size"])) == NULL:
            raise error_for(lib.SHMC_SYSTEM)
        lib.shmc_format(base, ffi.new("shmc_config *", config))
        lib.shmc_unmap(base, config["size"])
        return Pool(Location.of("replay"), fd)
    finally:
        os.close(fd)
