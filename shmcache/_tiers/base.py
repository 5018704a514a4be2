"""What the writer and the readers need of a tier."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Protocol

from shmcache._pool.chunk import Reservation
from shmcache._pool.tier.chunks import Outgoing
from shmcache._tiers.counters import TierCounters
from shmcache._tiers.record import Header, Keyspace

# Reserves room in the pool for a record. It gives None if the chunk is there already, and raises
# `PutRefused` if there is no room. Calls must come one at a time, in the order of the keys.
Reserve = Callable[[Header], "Reservation | None"]


class Tier(Protocol):
    """A store of records. Keys are in the pool's form. Any call may raise `TierError`.

    One thread writes (`touch`, `write`), and any number read.
    """

    counters: TierCounters
    #: How many devices work side by side, each on prompts of its own.
    lanes: int
    #: How long after a prefix was renewed its distant ancestors need not be renewed again.
    renew_seconds: float
    #: How long after a prefix was renewed a hit on it need not be passed on.
    hit_seconds: float

    @property
    def available(self) -> bool:
        """False while a call could only fail or time out."""

    @property
    def writable(self) -> bool:
        """Whether `touch` and `write` may be called now."""

    def touch(self, keyspace: Keyspace, keys: Sequence[bytes]) -> list[bool | None]:
        """Marks records as just used, and says which exist. None means that it cannot tell."""

    def write(self, keyspace: Keyspace, chunks: Iterable[Outgoing], compress: bool) -> None:
        """Stores each chunk that `validate` proves good, and then sets its `stored`."""

    def may_have(self, keyspace: Keyspace, key: bytes) -> bool:
        """False only if the record is known to be absent. This does no I/O."""

    def read(self, keyspace: Keyspace, keys: Sequence[bytes], reserve: Reserve) -> None:
        """Loads leading records into the pool until one is missing.

        A chunk is committed only once its checksum holds. A damaged record is removed.
        """

    def remove(self, keyspace: Keyspace, key: bytes) -> None:
        """Removes the record, if there is one."""
