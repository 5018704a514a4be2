"""The deletes that wait for the server.

As many as fit, which is 256, are also kept in the pool, where the next daemon finds them. A slot
there holds a record's name, or zeros. A daemon that dies while it writes one leaves the name of no
record.
"""

from __future__ import annotations

import threading
from collections.abc import Iterable

from shmcache._tiers.record import TierError

_MAX_NAMES = 65536
_NAME_BYTES = 16
_VACANT = bytes(_NAME_BYTES)


class OwedRemovals:
    """A set of records' names, as `Keyspace.name` gives them. Any thread may use it."""

    def __init__(self, slots: memoryview) -> None:
        self._slots = slots
        self._lock = threading.Lock()
        offsets = range(0, len(slots), _NAME_BYTES)
        found = {bytes(slots[offset : offset + _NAME_BYTES]): offset for offset in offsets}
        found.pop(_VACANT, None)
        self._offsets: dict[bytes, int | None] = dict(found)  # None if it is not in the pool.
        self._vacant = set(offsets) - set(found.values())

    def __len__(self) -> int:
        return len(self._offsets)

    def __contains__(self, name: bytes) -> bool:
        return name in self._offsets

    def names(self) -> list[bytes]:
        with self._lock:
            return list(self._offsets)

    def only_in_memory(self) -> int:
        """How many end with this daemon."""
        with self._lock:
            return sum(offset is None for offset in self._offsets.values())

    def add(self, name: bytes) -> None:
        with self._lock:
            if name in self._offsets:
                return
            if len(self._offsets) >= _MAX_NAMES:
                raise TierError("too many deletes wait for the server, so this one is dropped")
            offset = self._offsets[name] = self._vacant.pop() if self._vacant else None
            if offset is not None:
                self._slots[offset : offset + _NAME_BYTES] = name

    def discard(self, names: Iterable[bytes]) -> None:
        with self._lock:
            for name in names:
                if (offset := self._offsets.pop(name, None)) is not None:
                    self._slots[offset : offset + _NAME_BYTES] = _VACANT
                    self._vacant.add(offset)
