"""The table of clears: for each namespace, a stamp that every clear raises.

A record is named after the stamp under which it was written, so raising the stamp puts all earlier
records out of reach at once. The pool, the disk and the server each keep a copy of the table, and
copies merge by taking the larger stamp. So whichever copy survives, or comes back from an old
snapshot, the newest clear wins.

A scope is a hash of a namespace's name, or `EVERYTHING`. A new stamp is the time in microseconds,
or one more than the largest known if that is more, as in a hybrid logical clock. So a node that has
lost its table still exceeds old stamps, and a node with a slow clock exceeds those that it knows.

A clear that is made on a node with no remote tier is *local*. It names the disk's records, but it
is never sent to a server and does not name the server's records. The stamps up to `local_until`
that are not published are the local ones.

A clear belongs to the *fleet* in which it was made: the nodes that shared one server and prefix.
The table records that fleet. When a node leaves it, all the table's stamps become local, so they
still keep the disk's cleared records out of reach, but no other fleet hears of them.
"""

from __future__ import annotations

import time
from collections.abc import Collection, Mapping
from typing import NamedTuple

from shmcache._pool.tier.area import MAX_SCOPES, Stamp
from shmcache._pool.tier.requests import EVERYTHING

# The row that stores `local_until` and the fleet. No namespace has this scope.
LOCAL_ROW = 1 << 63

ADDRESS_BITS, FLEET_BITS = 30, 32


class Fleet(NamedTuple):
    """The fleet that a table's shared stamps belong to."""

    address: int = 0  # A hash of the server's address and prefix, or 0 if there has been no server.
    id: int = 0  # What the server's table calls the fleet, or 0 until that has been read.
    is_attached: bool = False  # Whether the last daemon had that server as its remote tier.

    def pack(self) -> int:
        """The top bit tells this from the time that older releases store in its place."""
        return 1 << 63 | self.is_attached << 62 | self.address << FLEET_BITS | self.id

    @classmethod
    def unpack(cls, word: int) -> Fleet | None:
        address, number = divmod(word % (1 << 62), 1 << FLEET_BITS)
        return cls(address, number, bool(word >> 62 & 1)) if word >> 63 else None

    def is_same(self, other: Fleet | None) -> bool:
        if other is None or other.address != self.address:
            return False
        return other.id == self.id or not other.id or not self.id


class ClearTable:
    """One copy of the table of clears. It is not thread-safe.

    Methods that learn of others' clears return the scopes to empty.

    Attributes:
        fleet: None in a new table, and in one that an older release wrote.
    """

    def __init__(self, rows: Mapping[int, Stamp]) -> None:
        self._stamps: dict[int, Stamp] = {}
        self._local_until = 0
        self.fleet: Fleet | None = None
        self.merge(rows)

    def rows(self) -> dict[int, Stamp]:
        """A copy of the table as the pool and the disk store it."""
        until = self._local_until
        row = Stamp(until, until if self.fleet is None else self.fleet.pack())
        return self._stamps | ({LOCAL_ROW: row} if any(row) else {})

    def of(self, scope: int) -> int:
        """The stamp of the disk's records that are current in `scope`."""
        return max(self._get(scope).value, self._get(EVERYTHING).value)

    def shared_of(self, scope: int) -> int:
        """The stamp of the server's records that are current in `scope`."""
        return max(self._shared(self._get(scope)), self._shared(self._get(EVERYTHING)))

    def clear(self, scopes: Collection[int], *, shared: bool) -> None:
        if not scopes:
            return
        newest = max((stamp.value for stamp in self.rows().values()), default=0)
        value = max(newest + 1, time.time_ns() // 1000)
        # A local stamp makes all earlier ones look local, so those that are owed are made anew.
        owed = set() if shared else self.unpublished()
        if not shared:
            self._local_until = value
        for scope in scopes:
            self._stamps[scope] = Stamp(value, self._get(scope).published)
        self.clear(owed, shared=True)

    def merge(self, rows: Mapping[int, Stamp]) -> set[int]:
        """Takes in rows of the same fleet."""
        local = rows.get(LOCAL_ROW, Stamp())
        self._local_until = max(self._local_until, local.value)
        self.fleet = Fleet.unpack(local.published) or self.fleet
        stamps = {scope: stamp for scope, stamp in rows.items() if scope != LOCAL_ROW}
        missed = {scope for scope, stamp in stamps.items() if stamp.value > self.of(scope)}
        for scope, stamp in stamps.items():
            self._stamps[scope] = Stamp(*map(max, stamp, self._get(scope)))
        return missed

    def merge_copy(self, rows: Mapping[int, Stamp]) -> set[int]:
        """Takes in a drive's copy, which may have come from another machine and another fleet."""
        copy, ours = ClearTable(rows), self.fleet
        if ours is None or not ours.address:
            return self.merge(rows)
        if ours.is_same(copy.fleet):
            copy.fleet = ours
            return self.merge(copy.rows())
        was_elsewhere = copy.fleet is not None and copy.fleet.address
        copy.leave_fleet()
        copy.fleet, owed = ours, self.unpublished()
        missed = self.merge(copy.rows())
        self.clear(owed - self.unpublished(), shared=True)
        return set() if was_elsewhere else missed

    def leave_fleet(self) -> set[int]:
        """Makes every stamp local. Returns the scopes whose clears the fleet had not been sent."""
        owed = self.unpublished()
        self._local_until = max((stamp.value for stamp in self.rows().values()), default=0)
        self._stamps = {scope: Stamp(stamp.value) for scope, stamp in self._stamps.items()}
        return owed

    def unpublished(self) -> set[int]:
        """The scopes whose clears are owed to the server."""
        stamps = self._stamps.items()
        return {scope for scope, stamp in stamps if self._shared(stamp) > stamp.published}

    def is_known_to(self, server: Mapping[int, int]) -> bool:
        """Whether the server has every stamp that this table takes to be published."""
        floor = server.get(EVERYTHING, 0)
        return all(
            stamp.published <= max(floor, server.get(scope, 0))
            for scope, stamp in self._stamps.items()
        )

    def news_in(self, server: Mapping[int, int]) -> set[int]:
        """The scopes of the clears that only the server's copy has."""
        floor = self._get(EVERYTHING).published
        return {
            scope
            for scope, value in server.items()
            if value > max(floor, self._get(scope).published) and value != self._get(scope).value
        }

    def merge_server(self, server: Mapping[int, int]) -> None:
        """Takes in the server's copy."""
        news = self.news_in(server)
        ours = {s for s in self.unpublished() if self._get(s).value != server.get(s)}
        # No clock can order two clears that did not know of each other, so a third covers both.
        if EVERYTHING not in news:
            ours &= news | ({EVERYTHING} if news else set())
        # A stamp that is below a local one would leave the disk's records within reach.
        hidden = {scope for scope in news - ours if server[scope] <= self._local_until}
        self.merge({scope: Stamp(value, value) for scope, value in server.items()})
        self.clear(ours, shared=True)
        self.clear(hidden, shared=False)

    def unknown_to(self, server: Mapping[int, int]) -> dict[int, int]:
        """The stamps that the server has not been told, or has lost."""
        floor = server.get(EVERYTHING, 0)
        return {
            scope: self._shared(stamp)
            for scope, stamp in self._stamps.items()
            if self._shared(stamp) > max(floor, server.get(scope, 0))
        }

    def prune(self, *, shared: bool) -> bool:
        """Forgets the stamps that `EVERYTHING` covers.

        A table that is still too large becomes one clear of everything, and True is returned.
        """
        floor = self._get(EVERYTHING).published
        self._stamps = {
            scope: stamp
            for scope, stamp in self._stamps.items()
            if scope == EVERYTHING or stamp.value > floor
        }
        if len(self.rows()) < MAX_SCOPES:
            return False
        self.clear([EVERYTHING], shared=shared or bool(self.unpublished()))
        self._stamps = {EVERYTHING: self._stamps[EVERYTHING]}
        return True

    def _get(self, scope: int) -> Stamp:
        return self._stamps.get(scope, Stamp())

    def _shared(self, stamp: Stamp) -> int:
        return stamp.value if stamp.value > self._local_until else stamp.published
