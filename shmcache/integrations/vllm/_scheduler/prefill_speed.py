"""Measures how fast the engine computes prompts, which decides how long a tier is worth waiting."""

from __future__ import annotations

import time
from collections import deque

_DECAY = 0.9


class PrefillSpeed:
    """A moving average of the tokens that the engine computes in a second.

    A step of fewer than `least_tokens` does not count. `depth` steps can be in flight.
    """

    def __init__(self, least_tokens: int, depth: int) -> None:
        self._least_tokens = least_tokens
        self._in_flight: deque[int] = deque(maxlen=depth)
        self._last_step = 0.0
        self._tokens = self._seconds = 0.0

    def step(self, tokens: int) -> float | None:
        """Note that a step is planned. Returns the tokens per second, if there is a new figure."""
        now, earlier = time.monotonic(), self._last_step
        # The scheduler plans a step when the oldest one in flight has ended.
        ended = self._in_flight[0] if len(self._in_flight) == self._in_flight.maxlen else 0
        self._in_flight.append(tokens)
        self._last_step = now
        if ended < self._least_tokens or now == earlier:
            return None
        self._tokens = self._tokens * _DECAY + ended
        self._seconds = self._seconds * _DECAY + now - earlier
        return self._tokens / self._seconds
