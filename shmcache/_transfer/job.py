"""What a load or a save is given and gives back, on the host and on a GPU alike."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

#: A job can be cancelled between batches of this size, and holds only a few of them in the pool.
BATCH_BYTES = 128 << 20


class Prefix(NamedTuple):
    """The arguments of `Cache.put_prefix`, but for the values."""

    keys: Sequence[bytes]
    start: int
    epoch: int | None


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


def chunks_per_batch(chunk_bytes: int) -> int:
    return max(1, BATCH_BYTES // max(1, chunk_bytes))
