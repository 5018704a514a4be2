"""Which records the disk holds, and which goes next: the least recently used leaf.

A record with a child on the disk is never evicted, so a prefix is worn down from its tail.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator
from typing import NamedTuple

from sortedcontainers import SortedList

ROOT = bytes(16)


class Stored(NamedTuple):
    """One record file. All but `size` and `used` is also its file name."""

    name: bytes
    parent: bytes
    scope: int
    stamp: int
    size: int
    used: int

    @property
    def file_name(self) -> str:
        return f"{self.scope:016x}-{self.stamp:x}-{self.name.hex()}-{self.parent.hex()}"

    @classmethod
    def from_file(cls, file_name: str, size: int, used: int) -> Stored:
        """Raises `ValueError` unless `file_name` is that of a record."""
        scope, stamp, name, parent = file_name.split("-")
        stored = cls(
            bytes.fromhex(name), bytes.fromhex(parent), int(scope, 16), int(stamp, 16), size, used
        )
        if stored.file_name != file_name:
            raise ValueError(file_name)
        return stored


class DiskIndex:
    """The records by name, and the leaves by their last use. It is not thread-safe."""

    def __init__(self) -> None:
        self.total_bytes = 0
        self._records: dict[bytes, Stored] = {}
        # Counted by name, so a parent that arrives after its children finds them.
        self._children: dict[bytes, int] = {}
        self._leaves = SortedList()

    def __len__(self) -> int:
        return len(self._records)

    def __iter__(self) -> Iterator[Stored]:
        return iter(self._records.values())

    def get(self, name: bytes) -> Stored | None:
        return self._records.get(name)

    def add(self, record: Stored) -> None:
        """Adds a record that is not in the index."""
        self._records[record.name] = record
        self.total_bytes += record.size
        if record.name not in self._children:
            self._leaves.add((record.used, record.name))
        self._children[record.parent] = self._children.get(record.parent, 0) + 1
        if parent := self._records.get(record.parent):
            self._leaves.discard((parent.used, parent.name))

    def pop(self, name: bytes) -> Stored | None:
        record = self._records.pop(name, None)
        if record is None:
            return None
        self.total_bytes -= record.size
        self._leaves.discard((record.used, name))
        self._children[record.parent] -= 1
        if not self._children[record.parent]:
            del self._children[record.parent]
            if parent := self._records.get(record.parent):
                self._leaves.add((parent.used, parent.name))
        return record

    def touch(self, name: bytes, now: int) -> bool:
        record = self._records.get(name)
        if record is None:
            return False
        if name not in self._children:
            self._leaves.discard((record.used, name))
            self._leaves.add((now, name))
        self._records[name] = record._replace(used=now)
        return True

    def victim(self, spare: Collection[bytes]) -> Stored | None:
        """The record to evict next, which is none of `spare`."""
        names = (name for _, name in self._leaves)
        if not self._leaves:
            # Keys stored again under other parents can form a loop, which has no leaf.
            names = (name for name in self._records)
        return next((self._records[name] for name in names if name not in spare), None)
