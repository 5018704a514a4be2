"""What a load or a save is given and gives back, on the host and on a GPU alike."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

from shmcache._client.engine import NO_ORIGIN, EngineClient, Origin, Usage
from shmcache._pool.prefix_store import PrefixStore
from shmcache._transfer.pages import BlockTable

#: A job can be cancelled between batches of this size, and holds only a few of them in the pool.
BATCH_BYTES = 128 << 20


class Chain(NamedTuple):
    """Chunks to save, each the child of the key before it. Row `i` is for `keys[start + i]`."""

    keys: Sequence[bytes]
    start: int
    table: BlockTable
    epoch: int
    usage: Usage
    origin: Origin = NO_ORIGIN

    def begin(self, cache: EngineClient) -> PrefixStore:
        return cache.begin_store(self.keys, self.start, self.epoch, self.usage, self.origin)


class Control(NamedTuple):
    #: On a GPU, the event from `Copier.record_event` that the copy must follow.
    after: Any = None
    cancelled: threading.Event | None = None

    def stopped(self) -> bool:
        return self.cancelled is not None and self.cancelled.is_set()


class SaveResult(NamedTuple):
    #: How many leading keys are now present, or being written by another client.
    present: int
    #: How many chunks this save wrote.
    copied: int
    #: Whether it stopped at a chunk that has a NaN or an infinity.
    not_finite: bool = False


def chunks_per_batch(chunk_bytes: int) -> int:
    return max(1, BATCH_BYTES // max(1, chunk_bytes))
