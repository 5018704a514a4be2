"""From a file's rows to whole prompts.

A row need not name all of its prompt. In AIPerf's traces its ids may cover only the start, and a
row with a `session_id` holds only what its turn adds to the conversation. The answers in such a
session come from `output_length`, so `output_hash_ids` and `tail_tokens` are ignored there.
"""

from __future__ import annotations

from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from shmcache._pool.replay import MAX_BLOCKS
from shmcache._sizing.replay.rows import EXAMPLE, Row, TraceError, Warnings

SessionRows = Literal["auto", "deltas", "whole"]

# A length takes a few bytes of a file, so without limits a wrong one would use up time and memory.
_MOST_TOKENS = 1 << 24  # in one row's input or output; no model's context is as long
_MOST_UNNAMED_BLOCKS = 1 << 24  # in a whole trace


@dataclass(slots=True, eq=False)
class Conversation:
    """The turns of one session, or a request that stands alone."""

    #: Runs of ids, by the position of the first. Any other block is one that nothing shares.
    named: dict[int, array[int]] = field(default_factory=dict)
    tokens: int = 0
    end_ms: float | None = None


class Prompt(NamedTuple):
    """What an engine stores of a request: its full blocks, and perhaps a tail."""

    conversation: Conversation
    #: The prompt has this many of the conversation's first blocks.
    blocks: int
    arrival_ms: float | None = None
    duration_ms: float | None = None
    finish_reason: str | None = None
    #: Whether it was put together from a session's rows, which files often list session by session.
    in_session: bool = False
    #: The prompt's length.
    tokens: int = 0
    #: The blocks after the prompt's that its answer filled, and the tokens computed after those.
    output_blocks: int = 0
    tail_tokens: int = 0


class PromptBuilder:
    """Use one for all the files of a trace, since the limits hold for all together."""

    def __init__(self, block_tokens: int, session_rows: SessionRows) -> None:
        self._block_tokens, self._session_rows = block_tokens, session_rows
        self._blocks = self._unnamed_blocks = 0

    def prompts(self, rows: Sequence[Row], warnings: Warnings) -> Iterator[Prompt]:
        if rows and all(row.ids is None and row.session_id is None for row in rows):
            raise TraceError(f"{warnings.name}, line {rows[0].line}: no hash_ids; {EXAMPLE}")
        default_is_delta = self._session_rows == "deltas" or (
            self._session_rows == "auto" and not _repeat_their_history(rows)
        )
        sessions: dict[object, Conversation] = {}
        last_timestamp = None
        for row in rows:
            is_delta = row.session_id is not None and (
                row.context_mode.startswith("deltas") if row.context_mode else default_is_delta
            )
            conversation = Conversation()
            if is_delta:
                conversation = sessions.setdefault(row.session_id, conversation)
            if (arrival := row.timestamp) is not None:
                last_timestamp = arrival
            elif conversation.end_ms is not None:
                arrival = conversation.end_ms + (row.delay or 0)
            else:
                arrival = last_timestamp
            if arrival is None and row.duration_ms is not None:
                warnings.add(row.line, "duration_ms is ignored without a timestamp")
            try:
                self._add_input(conversation, row, warnings)
                blocks = (tokens := conversation.tokens) // self._block_tokens
                output = (0, 0) if is_delta else self._add_output(conversation, blocks, row)
                self._count(blocks + output[0])
                if is_delta and row.context_mode != "deltas_with_responses":
                    self._add(
                        conversation, int(row.output_length or 0), array("q"), "output_length"
                    )
            except ValueError as error:
                raise TraceError(f"{warnings.name}, line {row.line}: {error}") from None
            duration = None if arrival is None else row.duration_ms
            conversation.end_ms = None if arrival is None else arrival + (duration or 0)
            reason = row.finish_reason
            yield Prompt(conversation, blocks, arrival, duration, reason, is_delta, tokens, *output)

    def _add_input(self, conversation: Conversation, row: Row, warnings: Warnings) -> None:
        size, ids = self._block_tokens, row.ids or array("q")
        if row.ids is None and row.input_length is None:
            warnings.add(row.line, "a row with neither hash_ids nor input_length adds no blocks")
        tokens = len(ids) * size if row.input_length is None else row.input_length
        # Some exporters write one id more than the length needs.
        if len(ids) > -(-tokens // size) + 1:
            raise ValueError(
                f"{len(ids)} hash_ids do not fit {tokens} tokens in blocks of {size}; "
                "give the trace's block size with --block-tokens"
            )
        if 0 < len(ids) < tokens // size:
            warnings.add(
                row.line,
                f"hash_ids cover only the start of a prompt, so its other blocks count as new; "
                f"if a block is not {size} tokens, give its size with --block-tokens",
            )
        self._add(conversation, tokens, ids[: tokens // size], "input_length")

    def _add_output(self, conversation: Conversation, blocks: int, row: Row) -> tuple[int, int]:
        """Name the answer's blocks. Returns their number, and the tokens of the tail."""
        if (tail := row.tail_tokens or 0) >= (limit := min(self._block_tokens, _MOST_TOKENS)):
            raise ValueError(
                f"tail_tokens is {tail:,}, but must be less than {limit:,}; "
                "give the trace's block size with --block-tokens"
            )
        if row.output_ids:
            conversation.named[blocks] = row.output_ids
        return len(row.output_ids or ()), tail

    def _add(self, conversation: Conversation, tokens: int, ids: array[int], source: str) -> None:
        """Add tokens, whose first blocks have these ids. `source` is the field that counts them."""
        if tokens > _MOST_TOKENS and len(ids) < tokens // self._block_tokens:
            raise ValueError(
                f"{source} is {tokens:,} tokens, which are too many for one request; "
                f"the limit is {_MOST_TOKENS:,}"
            )
        first, offset = divmod(conversation.tokens, self._block_tokens)
        conversation.tokens += tokens
        self._unnamed_blocks += conversation.tokens // self._block_tokens - first
        # Ids say nothing about blocks that begin at another offset than theirs.
        if ids and not offset:
            conversation.named[first] = ids
            self._unnamed_blocks -= len(ids)
        if self._unnamed_blocks > _MOST_UNNAMED_BLOCKS:
            raise ValueError(
                f"with this {source}, the trace has {self._unnamed_blocks:,} blocks that no "
                f"hash_ids name; the limit is {_MOST_UNNAMED_BLOCKS:,}, so use part of the trace"
            )

    def _count(self, blocks: int) -> None:
        self._blocks += blocks
        if self._blocks >= MAX_BLOCKS:
            raise ValueError(
                f"the prompts up to here have {self._blocks:,} blocks; the limit is "
                f"{MAX_BLOCKS - 1:,}, so use part of the trace"
            )


def _repeat_their_history(rows: Sequence[Row]) -> bool:
    """Whether most later turns start as the turn before did, and so hold their whole prompt."""
    first_ids: dict[object, int] = {}
    balance = 0
    for row in rows:
        if row.session_id is not None and row.ids and not row.context_mode:
            if row.session_id in first_ids:
                balance += 1 if first_ids[row.session_id] == row.ids[0] else -1
            first_ids[row.session_id] = row.ids[0]
    return balance > 0
