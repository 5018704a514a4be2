"""Clear marks: for each namespace, a number that every clear raises.

A record is named after the mark under which it was written, so raising the mark puts all earlier
records out of reach at once. The pool, the disk and the server each keep a copy of the table, and
copies merge by taking the larger mark. So whichever copy survives, or comes back from an old
snapshot, the newest clear wins.

A scope is a hash of a namespace's name, or `EVERYTHING`. A new mark is the time in microseconds,
or one more than the largest known if that is more: a node that has lost its table still outbids
old marks, and a node with a slow clock still outbids those that it knows.
"""

from __future__ import annotations

import time
from collections.abc import Mapping
from typing import NamedTuple

from shmcache._pool.native import lib
from shmcache._pool.tier_requests import EVERYTHING

MAX_SCOPES: int = lib.SHMC_TIER_MARKS


class Mark(NamedTuple):
    value: int = 0
    published: int = 0  # The largest value that the server is known to have had.


class Marks:
    """Not thread-safe. Methods that learn of others' clears return the scopes to empty."""

    def __init__(self, table: Mapping[int, Mark]) -> None:
        self.table = dict(table)

    def of(self, scope: int) -> int:
        """The mark of the records that are current in `scope`."""
        return max(self._get(scope).value, self._get(EVERYTHING).value)

    def clear(self, scope: int) -> None:
        newest = max((mark.value for mark in self.table.values()), default=0)
        value = max(newest + 1, time.time_ns() // 1000)
        self.table[scope] = Mark(value, self._get(scope).published)

    def merge(self, other: Mapping[int, Mark]) -> set[int]:
        """Takes in another local copy."""
        missed = {scope for scope, mark in other.items() if mark.value > self.of(scope)}
        for scope, mark in other.items():
            self.table[scope] = Mark(*map(max, mark, self._get(scope)))
        return missed

    def merge_server(self, server: Mapping[int, int]) -> set[int]:
        """Takes in the server's copy, which was read after our own latest clear."""
        ours = [
            scope
            for scope, mark in self.table.items()
            if mark.value > mark.published and mark.value != server.get(scope)
        ]
        floor = self._get(EVERYTHING).published
        news = {
            scope
            for scope, value in server.items()
            if value > max(floor, self._get(scope).published) and value != self._get(scope).value
        }
        self.merge({scope: Mark(value, value) for scope, value in server.items()})
        for scope in ours:
            # Two clears that did not know of each other: no clock can say which came last, so a
            # third one covers both.
            if scope in news or EVERYTHING in news or (scope == EVERYTHING and news):
                self.clear(scope)
        return news

    def unknown_to(self, server: Mapping[int, int]) -> dict[int, int]:
        """The marks that the server has not been told, or has lost."""
        floor = server.get(EVERYTHING, 0)
        return {
            scope: mark.value
            for scope, mark in self.table.items()
            if mark.value > max(floor, server.get(scope, 0))
        }

    def prune(self) -> None:
        """Forgets marks that `EVERYTHING` covers. A table still too big becomes one clear."""
        floor = self._get(EVERYTHING).published
        self.table = {
            scope: mark
            for scope, mark in self.table.items()
            if scope == EVERYTHING or mark.value > floor
        }
        if len(self.table) >= MAX_SCOPES:
            self.clear(EVERYTHING)
            self.table = {EVERYTHING: self.table[EVERYTHING]}

    def _get(self, scope: int) -> Mark:
        return self.table.get(scope, Mark())
