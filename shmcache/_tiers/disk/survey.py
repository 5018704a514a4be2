"""Looking over all that the drives hold, in bounded memory and without holding up their users."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import numpy.typing as npt

from shmcache._pool.tier.disk_index import CONDEMNED, ROW, Rows, Stored, records_in
from shmcache._tiers.disk.drive import Drive
from shmcache._tiers.disk.record_file import RecordFile
from shmcache._tiers.record import BadRecord, Header

_RECORDS_PER_PASS = 16384
_SAMPLES = 4


@dataclass
class Holding:
    """What the drives have of one namespace."""

    chunks: int = 0
    nbytes: int = 0
    samples: list[Stored] = field(default_factory=list)  # Any of these tells its name.


def is_listed(drives: Sequence[Drive]) -> bool:
    """Whether each drive that works knows what it holds."""
    return all(drive.store.listed.is_set() or drive.is_suspect() for drive in drives)


def _slices(drives: Sequence[Drive]) -> Iterator[Rows]:
    for drive in drives:
        for rows in drive.store.slices():
            yield rows[(rows["size"] > 0) & (rows["used"] != CONDEMNED)]


def holdings(drives: Sequence[Drive]) -> dict[int, Holding]:
    """By scope."""
    found: dict[int, Holding] = {}
    for rows in _slices(drives):
        scopes, which, counts = np.unique(rows["scope"], return_inverse=True, return_counts=True)
        sizes = np.bincount(which, rows["size"])
        for i, scope in enumerate(scopes.tolist()):
            holding = found.setdefault(scope, Holding())
            holding.chunks += int(counts[i])
            holding.nbytes += int(sizes[i])
            if missing := _SAMPLES - len(holding.samples):
                holding.samples += records_in(rows[np.flatnonzero(which == i)[:missing]])
    return found


def newest_first(drives: Sequence[Drive]) -> Iterator[Stored]:
    """The records by their last use. One that is used or written meanwhile may be left out."""
    last = None
    while True:
        best: Rows = np.empty(0, ROW)
        for rows in _slices(drives):
            if last is not None:
                rows = rows[_is_older(rows, last)]
            if len(best) == _RECORDS_PER_PASS:
                rows = rows[~_is_older(rows, best[-1:])]
            if len(rows):
                best = np.concatenate([best, rows])
                best = best[np.lexsort((_tie_break(best), best["used"]))[::-1][:_RECORDS_PER_PASS]]
        if not len(best):
            return
        for i in range(len(best)):
            yield from records_in(best[i : i + 1])
        last = best[-1:].copy()


def _tie_break(rows: Rows) -> npt.NDArray[np.uint64]:
    """Times that come from files can be as coarse as seconds, so names put equal ones in order."""
    return np.ascontiguousarray(rows["name"]).view(np.uint64)[::2]


def _is_older(rows: Rows, other: Rows) -> npt.NDArray[np.bool_]:
    is_tied = rows["used"] == other["used"]
    return np.where(is_tied, _tie_break(rows) < _tie_break(other), rows["used"] < other["used"])


def identify(drives: Sequence[Drive], name: bytes) -> tuple[Stored, Header] | None:
    """Reads whose record this is. None if that cannot be told, which a real read will report."""
    for drive in drives:
        if record := drive.store.get(name):
            try:
                header = drive.call(partial(_read_header, drive.store.path_of(record.file_name)))
            except (OSError, BadRecord):
                continue
            if header.keyspace.name(header.key) == name:
                return record, header
    return None


def _read_header(path: str) -> Header:
    with RecordFile(path) as file:
        return file.read_any_header()
