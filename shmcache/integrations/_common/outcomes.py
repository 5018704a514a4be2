"""Divides a prompt's tokens among the outcomes that `stats` shows."""

from __future__ import annotations

from collections import Counter

#: So many evenly spaced places in a chunk are noted as seen, for the prompts that branch inside it.
_MARKS_IN_CHUNK = 16


def mark_spacing(chunk_tokens: int) -> int:
    return max(1, chunk_tokens // _MARKS_IN_CHUNK)


class Outcomes:
    """The tokens from `position` to `end`, which take their outcomes from the front.

    Each token has the first outcome that reaches past it. Those that none reaches are new.
    """

    def __init__(self, position: int, end: int) -> None:
        self.position, self.end, self.missed = position, end, end - position
        #: The keys are fields of `TokenStats`.
        self.counts: Counter[str] = Counter()

    def until(self, position: int, outcome: str) -> None:
        if (tokens := min(position, self.end) - self.position) > 0:
            self.counts[outcome] += tokens
            self.position += tokens

    def beyond(self, position: int, outcome: str) -> None:
        """Give this outcome to the last tokens, from `position` on, if they have none yet."""
        if (tokens := self.end - max(position, self.position)) > 0:
            self.counts[outcome] += tokens
            self.end -= tokens
