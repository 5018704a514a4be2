"""Rounds, medians and percentiles."""

from __future__ import annotations

import gc
import statistics
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np

#: Makes one call of an operation for each item.
Loop = Callable[[Iterable[Any]], int]


@dataclass
class Round:
    """`calls` took `seconds`, and the loop that made them returned `result`."""

    seconds: float
    calls: int
    result: int = 0
    nbytes: int = 0
    latencies: Sequence[float] = field(default_factory=list)


@dataclass(frozen=True)
class Figure:
    operation: str
    subject: str
    median: float
    unit: str
    p99_us: float | None = None


@contextmanager
def _no_collection() -> Iterator[None]:
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def time_all(loop: Loop, items: Sequence[Any]) -> Round:
    """Read the clock only twice, for calls that take little longer than reading it does."""
    with _no_collection():
        start = time.perf_counter()
        result = loop(items)
        return Round(time.perf_counter() - start, len(items), result)


def time_each(loop: Loop, items: Iterable[Any], limit: float) -> Round:
    """Time every call, and make no more after `limit` seconds."""
    stamps: list[float] = []

    def stamped(clock: Callable[[], float] = time.perf_counter) -> Iterator[Any]:
        stamps.append(clock())
        end = stamps[0] + limit
        for item in items:
            yield item
            stamps.append(now := clock())
            if now > end:
                return

    with _no_collection():
        result = loop(stamped())
    return Round(stamps[-1] - stamps[0], len(stamps) - 1, result, latencies=np.diff(stamps))


def alternate(rivals: Mapping[str, Callable[[int], Round]], rounds: int) -> dict[str, list[Round]]:
    """Give each rival a turn in each round, so that a slow spell of the machine hits them all."""
    names = list(rivals)
    results: dict[str, list[Round]] = {name: [] for name in names}
    for number in range(rounds):
        first = number % len(names)
        for name in names[first:] + names[:first]:
            results[name].append(rivals[name](number))
    return results


def percentile_us(rounds: Sequence[Round], percent: float) -> float | None:
    latencies = np.concatenate([each.latencies for each in rounds])
    return float(np.percentile(latencies, percent)) * 1e6 if latencies.size else None


def latency(operation: str, subject: str, rounds: Sequence[Round]) -> Figure:
    median = statistics.median(each.seconds / each.calls for each in rounds)
    return Figure(operation, subject, median * 1e6, "µs", percentile_us(rounds, 99))


def throughput(operation: str, subject: str, rounds: Sequence[Round]) -> Figure:
    median = statistics.median(each.nbytes / each.seconds for each in rounds)
    return Figure(operation, subject, median / 1e9, "GB/s", percentile_us(rounds, 99))
