"""Running a trace through real pools, beside the simulated policies.

Only the pools give room to tails. In a pool that is far too small, the vLLM connector hits slightly
less than a replay predicts.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from typing import Any

from shmcache._pool import replay as native
from shmcache._pool.replay import Traffic
from shmcache._sizing.replay.trace import Trace

_MOST_THREADS = 8  # each may hold a pool's metadata
_EVENTS_PER_CALL = 256  # so that an interrupt ends a long replay soon


@dataclass(frozen=True)
class Outcome:
    """Hit ratios with room for `blocks` in all. `private` is None for one worker.

    They count the prompts' full blocks, except that `with_tails` is the share of all their tokens
    that the pool has. It is None for a trace with no tails.
    """

    blocks: int
    shmcache: float
    lru: float
    lru_timed: float
    arc: float
    optimum: float
    private: float | None = None
    with_tails: float | None = None


def pool_hits(trace: Trace, capacity: int, stop: threading.Event | None = None) -> int:
    """How many blocks the pool has when their request arrives, if an engine sends the trace."""
    return _pool_hits(trace.timed, capacity, stop)[0]


def _pool_hits(traffic: Traffic, capacity: int, stop: threading.Event | None) -> tuple[int, int]:
    """The blocks that hit, and the tokens of the tails that did."""
    if not capacity:
        return 0, 0
    client = native.nameless_pool(capacity).new_client("replay", "replay")
    hits = tail_tokens = 0
    for first in range(0, len(traffic.events), _EVENTS_PER_CALL):
        if stop and stop.is_set():
            raise CancelledError
        events = traffic.events[first : first + _EVENTS_PER_CALL]
        blocks, tokens = native.pool_hits(traffic._replace(events=events), client)
        hits, tail_tokens = hits + blocks, tail_tokens + tokens
    return hits, tail_tokens


def _private_hits(trace: Trace, capacity: int, workers: int, stop: threading.Event) -> int:
    """The same room split evenly among workers, which take the requests in turn."""
    # More room than the trace can fill changes nothing, and need not be allocated.
    capacity = min(capacity, (trace.unique_blocks + trace.tails) * workers)
    timed, takers = trace.timed, trace.timed_requests % workers
    shares = (timed._replace(events=timed.events[takers == n]) for n in range(workers))
    hits = (_pool_hits(share, (capacity + n) // workers, stop) for n, share in enumerate(shares))
    return sum(blocks for blocks, _ in hits)


def replay(
    trace: Trace,
    capacities: Sequence[int],
    workers: int = 1,
    show_progress: Callable[[float], object] = lambda share_done: None,
) -> list[Outcome]:
    """Run every policy at every capacity, on as many processors as there are."""
    threads = ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), _MOST_THREADS))
    stop = threading.Event()

    def start(capacity: int) -> dict[str, Future[Any]]:
        room = min(capacity, trace.unique_blocks + trace.tails)
        passes: dict[str, Future[Any]] = {
            "shmcache": threads.submit(_pool_hits, trace.timed, room, stop)
        }
        if workers > 1:
            passes["private"] = threads.submit(_private_hits, trace, capacity, workers, stop)
        passes["lru"] = passes["lru_timed"] = threads.submit(native.lru_hits, trace.instant, room)
        if trace.has_durations:
            passes["lru_timed"] = threads.submit(native.lru_hits, trace.timed, room)
        passes["arc"] = threads.submit(native.arc_hits, trace.instant, room)
        passes["optimum"] = threads.submit(native.optimum_hits, trace.instant, room)
        return passes

    try:
        started = {capacity: start(capacity) for capacity in capacities}
        futures = {future for passes in started.values() for future in passes.values()}
        for done, future in enumerate(as_completed(futures), 1):
            future.result()
            show_progress(done / len(futures))
    finally:
        stop.set()
        threads.shutdown(cancel_futures=True)
    return [_outcome(trace, capacity, passes) for capacity, passes in started.items()]


def _outcome(trace: Trace, capacity: int, passes: dict[str, Future[Any]]) -> Outcome:
    hits = {name: future.result() for name, future in passes.items()}
    hits["shmcache"], tail_tokens = hits["shmcache"]
    ratios = {name: count / trace.blocks for name, count in hits.items()}
    if trace.tails:
        ratios["with_tails"] = (hits["shmcache"] * trace.block_tokens + tail_tokens) / trace.tokens
    return Outcome(capacity, **ratios)
