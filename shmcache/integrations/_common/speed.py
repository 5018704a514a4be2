"""An engine's prefill speed, as its own steps show it."""

from __future__ import annotations

import itertools
import math
import time
from collections import deque
from typing import NamedTuple

#: The time of a shorter step is mostly that of reading the weights.
_LEAST_TOKENS = 128
#: For the same reason, a step is left out if a recent one had so many times its tokens, and took no
#: longer for each. One that did take longer may have been a warm-up, which must not last for ever.
_MOST_RATIO = 4
_SAMPLES = 32


class Step(NamedTuple):
    #: When it was handed to the model, as `time.monotonic` gives it.
    began: float
    tokens: int
    #: Those of its tokens that belong to prompts.
    prefill_tokens: int


class PrefillSpeed:
    """The median over recent steps, so that a warm-up or a stall does not count."""

    def __init__(self) -> None:
        #: The time for one token, or 0 until it has been measured.
        self.token_seconds = 0.0
        self._samples: deque[tuple[float, int]] = deque(maxlen=_SAMPLES)
        self._last_end = -math.inf

    def step_ended(self, step: Step) -> bool:
        """Call this for every step, in order. Returns whether the step was a measurement."""
        # A step that was queued behind another began to run when that one ended.
        began, self._last_end = max(step.began, self._last_end), time.monotonic()
        if step.prefill_tokens < max(_LEAST_TOKENS, step.tokens / 2):
            return False
        own = (self._last_end - began) / step.tokens
        if any(n > _MOST_RATIO * step.tokens and other <= own for other, n in self._samples):
            return False
        self._samples.append((own, step.tokens))
        times, lengths = zip(*sorted(self._samples), strict=True)
        half, totals = sum(lengths) / 2, itertools.accumulate(lengths)
        self.token_seconds = next(
            seconds for seconds, total in zip(times, totals, strict=True) if total >= half
        )
        return True
