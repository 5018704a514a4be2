"""Tells engines which chunks the disk has, by a mark on each chunk's transcript."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import numpy as np

from shmcache._pool.catalog import Catalog, Listing
from shmcache._pool.tier.disk_index import ROOT
from shmcache._pool.transcripts import KINDS, Parts
from shmcache._tiers.disk.tier import DiskTier
from shmcache._tiers.record import Keyspace

_CHUNKS_PER_QUERY = 2048  # No read or write then waits long for an index's lock.


class Inventory:
    """For one namespace, whose place on the disk `keyspace` gives. This does no I/O."""

    def __init__(self, disk: DiskTier, keyspace: Callable[[], Keyspace]) -> None:
        self._disk, self._find_keyspace = disk, keyspace
        self._keyspace: Keyspace | None = None
        #: For each layout of parts, each chunk's names of records, end to end.
        self._names: dict[Parts, dict[int, bytes]] = {}
        self._last_seen: object = None

    def differences(self, catalog: Catalog, changed: set[int]) -> Iterator[tuple[int, int]]:
        """Each chunk whose mark is wrong, with the right one. `changed` is from the catalog."""
        if (keyspace := self._find_keyspace()) != self._keyspace:
            self._keyspace, self._names, changed = keyspace, {}, set(catalog.chunks)
        for number in changed:
            if chunk := catalog.chunks.get(number):
                names = self._names.setdefault(chunk.parts, {})
                names[number] = names.get(number) or _names_of(chunk, keyspace)
            else:
                for names in self._names.values():
                    names.pop(number, None)
        drives = [drive for drive in self._disk.drives if not drive.is_hung()]
        if not all(drive.store.loaded.is_set() or drive.is_suspect() for drive in drives):
            return
        state = [(drive, drive.store.changes) for drive in drives]
        if state == self._last_seen and not changed:
            return
        self._last_seen = None
        for parts, names in self._names.items():
            numbers, ends = list(names), np.cumsum([len(kind) for kind in parts])
            for start in range(0, len(numbers), _CHUNKS_PER_QUERY):
                some = numbers[start : start + _CHUNKS_PER_QUERY]
                query = b"".join(map(names.__getitem__, some))
                held = np.zeros(len(query) // len(ROOT), np.bool_)
                for drive in drives:
                    held |= np.frombuffer(drive.store.holds(query), np.bool_)
                by_kind = np.split(held.reshape(len(some), -1), ends[:-1], axis=1)
                marks = np.dot(KINDS, [columns.all(axis=1) for columns in by_kind])
                for number, mark in zip(some, marks.tolist(), strict=True):
                    if catalog.chunks[number].on_disk != mark:
                        yield number, mark
        self._last_seen = state


def _names_of(chunk: Listing, keyspace: Keyspace) -> bytes:
    keys = (chunk.digest + suffix for kind in chunk.parts for suffix in kind)
    return b"".join(keyspace.name(bytes([len(key)]) + key) for key in keys)
