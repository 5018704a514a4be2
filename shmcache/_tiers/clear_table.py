"""Clear stamps: for each namespace, a number that every clear raises.

A record is named after the stamp under which it was written, so raising the stamp puts all earlier
records out of reach at once. The pool, the disk and the server each keep a copy of the table, and
copies merge by taking the larger stamp. So whichever copy survives, or comes back from an old
snapshot, the newest clear wins.

A scope is a hash of a namespace's name, or `EVERYTHING`. A new stamp is the time in microseconds,
or one more than the largest known if that is more: a node that has lost its table still outbids
old stamps, and a node with a slow clock still outbids those that it knows.
"""

from __future__ import annotations

import time
from collections.abc import Mapping
from typing import NamedTuple

from shmcache._pool.native import lib
from shmcache._pool.tier_requests import EVERYTHING

MAX_SCOPES: int = lib.SHMC_TIER_STAMPS


class Stamp(NamedTuple):
    value: int = 0
    published: int = 0  # The largest value that the server is known to have had.


class ClearTable:
    """Not thread-safe. Methods that learn of others' clears return the scopes to empty."""

    def __init__(self, table: Mapping[int, Stamp]) -> None:
        self.table = dict(table)

    def of(self, scope: int) -> int:
        """The stamp of the records that are current in `scope`."""
        return max(self._get(scope).value, self._get(EVERYTHING).value)

    def clear(self, scope: int) -> None:
        newest = max((stamp.value for stamp in self.table.values()), default=0)
        value = max(newest + 1, time.time_ns() // 1000)
        self.table[scope] = Stamp(value, self._get(scope).published)

    def merge(self, other: Mapping[int, Stamp]) -> set[int]:
        """Takes in another local copy."""
        missed = {scope for scope, stamp in other.items() if stamp.value > self.of(scope)}
        for scope, stamp in other.items():
            self.table[scope] = Stamp(*map(max, stamp, self._get(scope)))
        return missed

    def merge_server(self, server: Mapping[int, int]) -> set[int]:
        """Takes in the server's copy, which was read after our own latest clear."""
        ours = [
            scope
            for scope, stamp in self.table.items()
            if stamp.value > stamp.published and stamp.value != server.get(scope)
        ]
        floor = self._get(EVERYTHING).published
        news = {
            scope
            for scope, value in server.items()
            if value > max(floor, self._get(scope).published) and value != self._get(scope).value
        }
        self.merge({scope: Stamp(value, value) for scope, value in server.items()})
        for scope in ours:
            # Two clears that did not know of each other: no clock can say which came last, so a
            # third one covers both.
            if scope in news or EVERYTHING in news or (scope == EVERYTHING and news):
                self.clear(scope)
        return news

    def unknown_to(self, server: Mapping[int, int]) -> dict[int, int]:
        """The stamps that the server has not been told, or has lost."""
        floor = server.get(EVERYTHING, 0)
        return {
            scope: stamp.value
            for scope, stamp in self.table.items()
            if stamp.value > max(floor, server.get(scope, 0))
        }

    def prune(self) -> None:
        """Forgets stamps that `EVERYTHING` covers. A table still too big becomes one clear."""
        floor = self._get(EVERYTHING).published
        self.table = {
            scope: stamp
            for scope, stamp in self.table.items()
            if scope == EVERYTHING or stamp.value > floor
        }
        if len(self.table) >= MAX_SCOPES:
            self.clear(EVERYTHING)
            self.table = {EVERYTHING: self.table[EVERYTHING]}

    def _get(self, scope: int) -> Stamp:
        return self.table.get(scope, Stamp())
