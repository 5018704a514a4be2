"""What shmcache must reach, each against something measured in the same run."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from bench.client.parts.paged import MODELS
from bench.client.parts.readers import OPERATIONS
from bench.client.peers import PEERS
from bench.client.results import Results
from bench.client.timing import Figure

_US = "shmcache"
_ALL = [peer.name for peer in PEERS.values()]
_REQUESTERS = [peer.name for peer in PEERS.values() if peer.makes_requests]
_ATTACH_LIMIT = Figure("attach", "20 ms", 20, "ms")


@dataclass(frozen=True)
class Verdict:
    operation: str
    against: str
    wanted: float
    reached: float  # times as fast

    @property
    def met(self) -> bool:
        return self.reached >= self.wanted


def _targets() -> Iterator[tuple[str, str, list[str], float]]:
    """An operation, who is judged, the rivals of whom the best counts, and the factor."""
    yield "key in cache", _US, ["LMDB"], 5
    yield "key in cache", _US, _REQUESTERS, 20
    yield "lookup, 512 keys", _US, ["LMDB"], 20
    yield "lookup, 512 keys", _US, [name for name in _ALL if name != "LMDB"], 3
    yield "pin, view and release, 64 KiB", _US, ["LMDB"], 1.8
    for size in "64 KiB", "2 MiB":
        yield f"pin, view and release, {size}", _US, ["LMCache server", "Mooncake"], 50
    for operation, factor in ("put", 1.5), ("get_into", 2):
        yield f"{operation}, 64 KiB", _US, _ALL, factor
        yield f"{operation}, 64 KiB, batches of 16", _US, _ALL, 1
        yield f"{operation}, 2 MiB, batches of 16", _US, _ALL, 1.2
        for size in "2 MiB", "32 MiB":
            yield f"{operation}, {size}", _US, _ALL, 1.2
            yield f"{operation}, {size}", _US, ["memcpy"], 1
            yield f"{operation}, {size}", _US, ["bare loop"], 0.9
    yield "get_into, 64 KiB, one buffer", _US, _ALL, 1
    yield "get_into, 2 MiB, one buffer", _US, _ALL, 1.2
    yield "get_into, 2 MiB, one buffer", _US, ["bare loop"], 0.9
    yield "put, 2 MiB, full pool", _US, _ALL, 2
    for model in MODELS:
        for operation in "save", "load":
            yield f"{operation}, {model}", "scattered", ["contiguous"], 0.9
    for label in OPERATIONS.values():
        yield f"readers: {label}", "two, different keys", ["one"], 1.8


def _speed(figure: Figure) -> float:
    return figure.median if figure.unit.endswith("/s") else 1 / figure.median


def _verdict(ours: Figure, rival: Figure, against: str, wanted: float) -> Verdict:
    return Verdict(ours.operation, against, wanted, _speed(ours) / max(_speed(rival), 1e-9))


def judge(results: Results) -> Iterator[Verdict]:
    """A target whose figures were not measured is left out."""
    for operation, subject, rivals, wanted in _targets():
        row = results.row(operation)
        if present := [row[name] for name in rivals if name in row]:
            best = max(present, key=_speed)
            yield _verdict(row[subject], best, best.subject, wanted)
    for empty in results.row("put, 2 MiB, empty pool beside it").values():
        yield _verdict(results.row("put, 2 MiB, full pool")[_US], empty, "an empty pool", 0.9)
    for subject, attach in results.row("attach").items():
        yield _verdict(attach, _ATTACH_LIMIT, _ATTACH_LIMIT.subject, 1)
        if results.row("in huge pages")[subject].median > 99:
            first, second = (results.row(f"{name} pass")[subject] for name in ("first", "second"))
            yield _verdict(first, second, "the second pass", 0.9)
