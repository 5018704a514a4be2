"""What the writer and the readers need of a tier."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Protocol

from shmcache._tiers.chunks import Incoming, Outgoing
from shmcache._tiers.counters import TierCounters
from shmcache._tiers.record import Header, Keyspace

# Reserves a record's place in the pool. None: the chunk is there already.
Place = Callable[[Header], "Incoming | None"]


class Tier(Protocol):
    """Keys are in the pool's form. Any call may raise `TierError`.

    One thread writes (`prepare`, `touch`, `write`); any number read.
    """

    counters: TierCounters

    @property
    def readable(self) -> bool:
        """False while asking would only cost a timeout."""

    def prepare(self) -> bool:
        """Does some housekeeping, and says whether the tier can be written to now."""

    def touch(self, keyspace: Keyspace, keys: Sequence[bytes]) -> list[bool]:
        """Marks records as just used, and says which of them exist."""

    def write(self, keyspace: Keyspace, chunks: Iterable[Outgoing]) -> None:
        """Stores each chunk whose `release` proves it good, and then sets its `stored`."""

    def read(self, keyspace: Keyspace, keys: Sequence[bytes], place: Place) -> int:
        """Loads leading records until one is missing, and returns how many.

        A chunk is committed only once its checksum holds. A bad record is removed.
        """

    def remove(self, keyspace: Keyspace, key: bytes) -> None:
        """Removes the record, if there is one."""

    def close(self) -> None:
        """Frees what the tier holds, once no thread uses it."""
