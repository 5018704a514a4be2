"""The table of clears: for each namespace, a stamp that every clear raises.

A record is named after the stamp under which it was written, so raising the stamp puts all earlier
records out of reach at once. The pool, the disk and the server each keep a copy of the table, and
copies merge by taking the larger stamp. So whichever copy survives, or comes back from an old
snapshot, the newest clear wins.

A scope is a hash of a namespace's name, or `EVERYTHING`. A new stamp is the time in microseconds,
or just above the largest known if that is more, as in a hybrid logical clock. So a node that has
lost its table still exceeds old stamps, and a node with a slow clock exceeds those that it knows.

A clear that is made on a node with no remote tier is *local*. It names the disk's records, but it
is never sent to a server and does not name the server's records. The stamps up to `local_until`
that are not published are the local ones.

A clear belongs to the *fleet* in which it was made: the nodes that shared one server and prefix.
The table records that fleet. When a node leaves it, all the table's stamps become local, so they
still keep the disk's cleared records out of reach, but no other fleet hears of them.

A tenant has a scope too, and there may be far more of them than rows. So a tenant's row is
*retired* once nothing is left for it to void: see `tenant_rows`.
"""

from __future__ import annotations

import secrets
import time
from collections.abc import Collection, Mapping
from typing import NamedTuple

from shmcache._pool.tier.area import MAX_SCOPES, Stamp
from shmcache._pool.tier.requests import EVERYTHING, tenant_in
from shmcache._tiers.tenant_rows import (
    EVERY_TENANT_SCOPE,
    RETIRED_ROW,
    is_one_tenant,
    scopes_above,
    stamp_in,
)

# The row that stores `local_until` and the fleet. No namespace has this scope.
LOCAL_ROW = 1 << 63

ADDRESS_BITS, FLEET_BITS = 30, 32
_STEP_BITS = 20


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
        retired_at: A stamp that rises whenever this machine retires rows.
        horizon: The fleet has retired the tenants' stamps below this one.
    """

    def __init__(self, rows: Mapping[int, Stamp]) -> None:
        self._stamps: dict[int, Stamp] = {}
        self._local_until = self.retired_at = self.horizon = 0
        self.fleet: Fleet | None = None
        self.merge(rows)

    def rows(self) -> dict[int, Stamp]:
        """A copy of the table as the pool and the disk store it."""
        until = self._local_until
        row = Stamp(until, until if self.fleet is None else self.fleet.pack())
        others = {LOCAL_ROW: row, RETIRED_ROW: Stamp(self.retired_at, self.horizon)}
        return self._stamps | {scope: stamp for scope, stamp in others.items() if any(stamp)}

    def of(self, scope: int) -> int:
        """The stamp of the disk's records that are current in `scope`."""
        return max(self._get(s).value for s in (scope, *scopes_above(scope)))

    def shared_of(self, scope: int) -> int:
        """The stamp of the server's records that are current in `scope`."""
        return max(self._shared(self._get(s)) for s in (scope, *scopes_above(scope)))

    def clear(self, scopes: Collection[int], *, shared: bool) -> None:
        if not scopes:
            return
        value = self._next_stamp()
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
        stamps = {s: stamp for s, stamp in rows.items() if s not in (LOCAL_ROW, RETIRED_ROW)}
        missed = {scope for scope, stamp in stamps.items() if stamp.value > self.of(scope)}
        for scope, stamp in stamps.items():
            self._stamps[scope] = Stamp(*map(max, stamp, self._get(scope)))
        ours = Stamp(self.retired_at, self.horizon)
        self.retired_at, self.horizon = map(max, ours, rows.get(RETIRED_ROW, Stamp()))
        return missed | ({EVERY_TENANT_SCOPE} if (self.retired_at, self.horizon) != ours else set())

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
        self.horizon = 0
        return owed

    def unpublished(self) -> set[int]:
        """The scopes whose clears are owed to the server."""
        stamps = self._stamps.items()
        return {scope for scope, stamp in stamps if self._shared(stamp) > stamp.published}

    def is_known_to(self, server: Mapping[int, int]) -> bool:
        """Whether the server has every stamp that this table takes to be published."""
        stamps = self._stamps.items()
        return all(stamp.published <= self._known_to(server, scope) for scope, stamp in stamps)

    def news_in(self, server: Mapping[int, int]) -> set[int]:
        """The scopes of the clears that only the server's copy has."""
        return {
            scope
            for scope, value in server.items()
            if value != self._get(scope).value
            and value > max(self._floor(scope), self._get(scope).published)
        }

    def merge_server(self, server: Mapping[int, int]) -> None:
        """Takes in the server's copy."""
        news = self.news_in(server)
        ours = {s for s in self.unpublished() if self._get(s).value != server.get(s)}
        # No clock can order two clears that did not know of each other, so a third covers both.
        # Tenants' stamps must also reach the server in order, since the oldest are retired.
        newest = max([self.horizon, *server.values()])
        tenants = {s for s in ours if tenant_in(s) and (news or self._get(s).value <= newest)}
        if EVERYTHING not in news:
            ours &= news | tenants | ({EVERYTHING} if news else set())
        # A stamp that is below a local one would leave the disk's records within reach.
        hidden = {scope for scope in news - ours if server[scope] <= self._local_until}
        self.merge({scope: Stamp(value, value) for scope, value in server.items()})
        self.clear(ours, shared=True)
        self.clear(hidden, shared=False)

    def unknown_to(self, server: Mapping[int, int]) -> dict[int, int]:
        """The stamps that the server has not been told, or has lost."""
        return {
            scope: self._shared(stamp)
            for scope, stamp in self._stamps.items()
            if self._shared(stamp) > self._known_to(server, scope)
        }

    def tenants(self) -> dict[int, Stamp]:
        """The rows of single tenants."""
        return {scope: stamp for scope, stamp in self._stamps.items() if is_one_tenant(scope)}

    def retirable(self) -> dict[int, Stamp]:
        """The rows of tenants that the server no longer needs, or never did."""
        rows = self.tenants().items()
        return {s: stamp for s, stamp in rows if self._shared(stamp) < max(self.horizon, 1)}

    def retire(self, scopes: Collection[int]) -> None:
        self.retired_at = self._next_stamp()
        for scope in scopes:
            del self._stamps[scope]

    def prune(self, *, shared: bool) -> int | None:
        """Forgets the stamps that a wider clear covers.

        A table that is still too large becomes one clear of every tenant, or else of everything,
        and that scope is returned.
        """
        stamps = self._stamps.items()
        self._stamps = {s: stamp for s, stamp in stamps if stamp.value > self._floor(s)}
        if len(self.rows()) < MAX_SCOPES - 2:  # A wider stamp is stored before those it covers go.
            return None
        wide = EVERY_TENANT_SCOPE if 4 * len(self.tenants()) >= MAX_SCOPES else EVERYTHING
        self.clear([wide], shared=shared or bool(self.unpublished()))
        stamps = self._stamps.items()
        self._stamps = {s: stamp for s, stamp in stamps if wide not in scopes_above(s)}
        return wide

    def _next_stamp(self) -> int:
        newest = max([self.horizon, *(stamp.value for stamp in self.rows().values())])
        now = time.time_ns() // 1000
        # Two nodes with slow clocks must not make one stamp, or the second clear would be lost.
        return now if now > newest else newest + 1 + secrets.randbits(_STEP_BITS)

    def _floor(self, scope: int) -> int:
        """The newest published stamp of a wider clear."""
        return max((self._get(s).published for s in scopes_above(scope)), default=0)

    def _known_to(self, server: Mapping[int, int], scope: int) -> int:
        retired = self.horizon - 1 if is_one_tenant(scope) else 0
        return max(retired, stamp_in(server, scope))

    def _get(self, scope: int) -> Stamp:
        return self._stamps.get(scope, Stamp())

    def _shared(self, stamp: Stamp) -> int:
        return stamp.value if stamp.value > self._local_until else stamp.published
