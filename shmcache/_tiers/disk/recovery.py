"""Lists the record files at start-up, and chooses among them if the index cannot hold them all."""

from __future__ import annotations

import array
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import numpy as np

from shmcache._tiers.disk.index import Stored


def list_records(folder: Path, remove: Callable[[str], None]) -> Iterator[Stored]:
    """Yields each record in `folder`, and has the files of unfinished writes removed.

    Any error but a missing file is raised, since it says nothing against the record.
    """
    try:
        files = os.scandir(folder)
    except FileNotFoundError:
        return
    with files:
        for file in files:
            try:
                status = file.stat(follow_symlinks=False)
                record = Stored.from_file(file.name, status.st_size, status.st_mtime_ns)
            except FileNotFoundError:
                continue
            except ValueError:
                remove(file.name)
                continue
            yield record


def short_name(name: bytes) -> int:
    return int.from_bytes(name[:8], "little")


def choose_survivors(records: Iterable[Stored], most: int) -> set[int]:
    """The short names of the `most` records that evicting the oldest leaves would keep.

    A record is as recent as the most recent of its descendants, and of equally recent ones the
    nearest to the root is kept. So no record is kept without its parent. The work is done on
    arrays, which take about 80 bytes for each record.
    """
    columns = array.array("Q"), array.array("Q"), array.array("q")
    for record in records:
        row = short_name(record.name), short_name(record.parent), record.used
        for column, value in zip(columns, row, strict=True):
            column.append(value)
    if not (count := len(columns[0])):
        return set()
    order = np.argsort(columns[0])
    names, parents, used = (np.asarray(column)[order] for column in columns)
    del columns, order
    # A record with no parent on the disk is its own ancestor, at a distance of zero.
    found = np.minimum(np.searchsorted(names, parents), count - 1)
    has_parent = names[found] == parents
    ancestor = np.where(has_parent, found, np.arange(count))
    depth = has_parent.astype(np.int64)
    del found, parents
    # Each round doubles the distance to the ancestor, so few rounds cover the longest prefix.
    for _ in range(count.bit_length()):
        np.maximum.at(used, ancestor, used.copy())
        if not depth[ancestor].any():
            break
        depth += depth[ancestor]
        ancestor = ancestor[ancestor]
    return set(names[np.lexsort((depth, -used))[:most]].tolist())
