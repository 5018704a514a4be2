"""Orders the saves of a worker on another node against the purges of tenants in its own pool."""

from __future__ import annotations

import bisect

from shmcache._client.engine import EngineClient, with_purges
from shmcache.integrations._common.connection import Connection

_REMEMBERED = 4096


class PurgeHistory:
    """The pool's mark of purges at each step. One thread notes it, and any may ask."""

    def __init__(self) -> None:
        self._changes: list[tuple[int, int]] = []

    def note(self, step: int, connection: Connection) -> None:
        purges, changes = connection.purges(), self._changes
        if not changes or changes[-1][1] != purges:
            self._changes = [*changes[-_REMEMBERED:], (step, purges)]

    def epoch(self, client: EngineClient, first_step: int) -> int:
        """The epoch for a save of a request that arrived just before this step."""
        changes = self._changes
        position = max(0, bisect.bisect(changes, first_step, key=lambda change: change[0]) - 1)
        return with_purges(*client.pool_epoch, changes[position][1] if changes else None)
