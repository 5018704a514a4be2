"""When the KV in each of vLLM's blocks was computed, so that a save never makes it younger.

A request may save blocks that vLLM's own prefix cache has held for days, or that were loaded from
the pool. Under a maximum age, that cache also drops such blocks in time. Otherwise a prefix that
stays there could never be saved again, and nor could anything that follows it.
"""

from __future__ import annotations

import math
import operator
import time
from collections.abc import Iterable
from typing import Any

from shmcache._client.engine import UNKNOWN_AGE, EngineClient
from shmcache._transfer import SKIP
from shmcache.integrations._common.connection import Connection
from shmcache.integrations.vllm._internals.blocks import EngineBlocks
from shmcache.integrations.vllm._messages import Job
from shmcache.integrations.vllm._scheduler.prefix import Prefix

# Ages are checked this many times in each maximum age, and blocks go one such period early. They
# go a second earlier still, since the pool counts whole seconds.
_CHECKS_PER_AGE, _LEAST_PERIOD, _ROUNDING_SECONDS = 100, 0.5, 1.0


class BlockAges:
    """Times are in milliseconds since 1970. A block that has none is too old."""

    def __init__(self, blocks: EngineBlocks) -> None:
        self._blocks = blocks
        self._computed: dict[int, int] = {}
        self._checked_at = -math.inf
        #: The pool's limit in seconds at the last `expire`, or 0.
        self.max_age = 0
        blocks.watch_allocations(self._note_new)

    def oldest(self, ids: Iterable[int]) -> int:
        return min((self._computed.get(block, UNKNOWN_AGE) for block in ids), default=0)

    def note_load(self, prefix: Prefix, job: Job) -> None:
        """The blocks that a load will fill are as old as the oldest of its chunks."""
        for group, rows in job.all_rows:
            digests = job.digests[rows.first : rows.end]
            parts = (part for part in prefix.layout.chunk_bytes if part.group == group)
            keys = [key for part in parts for key in part.keys(digests)]
            computed = prefix.attempt(operator.methodcaller("computed_ms", keys), UNKNOWN_AGE)
            self._computed.update(dict.fromkeys(rows.blocks, computed))
        self._computed.pop(SKIP, None)

    def expire(self, connection: Connection) -> None:
        """Call this before vLLM looks a request up in its own cache."""
        self.max_age = max_age = connection.attempt(EngineClient.max_age, 0)
        period = max(max_age / _CHECKS_PER_AGE, _LEAST_PERIOD)
        if not max_age or time.monotonic() < self._checked_at + period:
            return
        self._checked_at = time.monotonic()
        expired = (time.time() - max_age) * 1000
        limit = expired + (period + _ROUNDING_SECONDS) * 1000
        if old := {block for block, computed in self._computed.items() if computed < limit}:
            self._blocks.uncache(old)
            for block in old:
                if self._computed[block] < expired:
                    del self._computed[block]

    def _note_new(self, blocks: Iterable[Any]) -> None:
        now = time.time_ns() // 1_000_000
        for block in blocks:
            self._computed[block.block_id] = now
