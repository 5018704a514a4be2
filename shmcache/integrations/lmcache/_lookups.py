"""What a lookup leaves behind for the calls that follow it. Threads may share both classes."""

from __future__ import annotations

import threading
import time
from collections import OrderedDict
from collections.abc import Sequence
from itertools import pairwise

_REMEMBERED_PARENTS = 1 << 16
_CLOCK_SLACK = 0.02  # The pool reads a coarser clock, in whole milliseconds.


class Parents:
    """The key before each key that a recent lookup missed.

    A store that starts in the middle of a prompt does not say what came before, and the pool
    needs that to evict a prefix from its end. The lookup for the same prompt did say.
    """

    def __init__(self) -> None:
        self._parents: OrderedDict[bytes, bytes] = OrderedDict()
        self._lock = threading.Lock()

    def remember(self, chain: Sequence[bytes]) -> None:
        with self._lock:
            for parent, child in pairwise(chain):
                self._parents[child] = parent
            while len(self._parents) > _REMEMBERED_PARENTS:
                self._parents.popitem(last=False)

    def of(self, key: bytes) -> bytes | None:
        with self._lock:
            return self._parents.get(key)


class Leases:
    """Counts the lookups that hold each chunk, so that the last to finish can end its lease.

    A lease that lasted its full time after every hit would crowd new chunks out of a busy pool.
    A lookup that never finishes is forgotten when the lease runs out.
    """

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        #: For each key, its holders and the end of its lease. The earliest end comes first.
        self._held: OrderedDict[bytes, tuple[int, float]] = OrderedDict()
        self._lock = threading.Lock()

    def add(self, keys: Sequence[bytes]) -> None:
        """Note that a lookup has just leased these chunks."""
        with self._lock:
            now = time.monotonic()
            while self._held and next(iter(self._held.values()))[1] <= now:
                self._held.popitem(last=False)
            for key in keys:
                holders, _ = self._held.pop(key, (0, 0.0))
                self._held[key] = holders + 1, now + self.seconds

    def release(self, key: bytes) -> float:
        """Drop one holder. If it was the last, return the seconds left of the lease, else 0."""
        with self._lock:
            holders, end = self._held.get(key, (0, 0.0))
            if holders > 1:
                self._held[key] = holders - 1, end
                return 0.0
            self._held.pop(key, None)
        left = end - time.monotonic()
        return left + _CLOCK_SLACK if holders and left > 0 else 0.0
