"""A trace: the requests of one or more files, in order of arrival, with their blocks numbered."""

from __future__ import annotations

import itertools
from array import array
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import IO

import numpy as np
import numpy.typing as npt

from shmcache._pool.prefix_usage import Usage
from shmcache._pool.replay import EVENT, TAIL, Traffic, number_blocks
from shmcache._sizing.replay.prompts import Conversation, Prompt, PromptBuilder, SessionRows
from shmcache._sizing.replay.rows import Row, TraceError, Warnings, read_rows

DEFAULT_BLOCK_TOKENS = 512


@dataclass(frozen=True)
class Trace:
    #: One event for each request, which is stored as it arrives.
    instant: Traffic
    #: The same, but a request with a duration has one event for its arrival and one for its end.
    timed: Traffic
    #: The request of each event in `timed`.
    timed_requests: npt.NDArray[np.intp]
    block_tokens: int = DEFAULT_BLOCK_TOKENS
    warnings: tuple[str, ...] = ()
    #: The tokens of the prompts, those after their last full blocks included.
    tokens: int = 0

    @classmethod
    def of(cls, prompts: Iterable[Iterable[Hashable]]) -> Trace:
        """A trace with no times, from each request's block ids."""
        numbers: dict[Hashable, int] = {}
        packed = ([numbers.setdefault(id_, len(numbers)) for id_ in ids] for ids in prompts)
        requests = [Prompt(Conversation({0: array("q", ids)}), len(ids)) for ids in packed if ids]
        return _build(requests, DEFAULT_BLOCK_TOKENS, ())

    @property
    def requests(self) -> int:
        return len(self.instant.events)

    @property
    def blocks(self) -> int:
        return int(self.instant.events["prompt"].sum())

    @property
    def unique_blocks(self) -> int:
        return self.instant.unique_blocks

    @property
    def tails(self) -> int:
        return len(self.instant.tails) - 1

    @property
    def has_durations(self) -> bool:
        return len(self.timed.events) > self.requests


def read_trace(file: IO[bytes], name: str, block_tokens: int | None = None) -> Trace:
    """As `read_traces`, for one file."""
    return read_traces([(file, name)], block_tokens)


def read_traces(
    files: Sequence[tuple[IO[bytes], str]],
    block_tokens: int | None = None,
    session_rows: SessionRows = "auto",
) -> Trace:
    """Read files, each given with its name, and merge them by their timestamps."""
    by_file = [Warnings(name) for _, name in files]
    tables = [
        (read_rows(file, warnings), warnings)
        for (file, _), warnings in zip(files, by_file, strict=True)
    ]
    size = _block_size(tables, block_tokens)
    builder, prompts = PromptBuilder(size, session_rows), list[Prompt]()
    for rows, warnings in tables:
        start = len(prompts)
        built = builder.prompts(rows, warnings)
        prompts += (p for p in built if p.blocks or p.output_blocks or p.tail_tokens)
        if len(files) > 1 and start < len(prompts) and prompts[-1].arrival_ms is None:
            warnings.add(
                rows[0].line, "with no timestamp to merge it by, it follows the file before"
            )
        rows.clear()
    if not any(prompt.blocks for prompt in prompts):
        names = ", ".join(name for _, name in files)
        raise TraceError(f"there is no request with a full block of {size} tokens in {names}")
    # A plain trace is in order of arrival already, whatever its timestamps say.
    if len(files) > 1 or any(p.duration_ms is not None or p.in_session for p in prompts):
        prompts = _by_arrival(prompts)
    return _build(prompts, size, tuple(text for warnings in by_file for text in warnings))


def _block_size(tables: Iterable[tuple[list[Row], Warnings]], given: int | None) -> int:
    size, source = given, "--block-tokens says"
    for rows, warnings in tables:
        for row in rows:
            if row.block_tokens is None or row.block_tokens == size:
                continue
            if size is not None:
                raise TraceError(
                    f"{warnings.name}, line {row.line}: block_tokens is {row.block_tokens}, but "
                    f"{source} {size}; a replay takes one block size"
                )
            size, source = row.block_tokens, f"line {row.line} of {warnings.name} has"
    return size or DEFAULT_BLOCK_TOKENS


def _by_arrival(prompts: list[Prompt]) -> list[Prompt]:
    """Sort the prompts. One with no time goes after all that are listed before it."""
    latest, timed = -float("inf"), []
    for prompt in prompts:
        if prompt.arrival_ms is None:
            timed.append(prompt._replace(arrival_ms=latest))
        else:
            latest = max(latest, prompt.arrival_ms)
            timed.append(prompt)
    return sorted(timed, key=lambda prompt: prompt.arrival_ms or 0)


def _build(prompts: Sequence[Prompt], block_tokens: int, warnings: tuple[str, ...]) -> Trace:
    ids, starts = _list_ids(prompts)
    arrivals = np.zeros(len(prompts), EVENT)
    arrivals["start"] = [starts[prompt.conversation] for prompt in prompts]
    arrivals["prompt"] = [prompt.blocks for prompt in prompts]
    arrivals["length"] = [prompt.blocks + prompt.output_blocks for prompt in prompts]
    blocks, unique = number_blocks(ids, arrivals)
    tails = _link_tails(prompts, arrivals, blocks, block_tokens)

    requests, usages = _schedule(prompts)
    events = arrivals[requests]
    events["usage"] = usages
    running = events["usage"] == Usage.IN_USE
    events["length"][running] = events["prompt"][running]
    instant, timed = (Traffic(blocks, unique, some, tails) for some in (arrivals, events))
    tokens = sum(prompt.tokens for prompt in prompts)
    return Trace(instant, timed, requests, block_tokens, warnings, tokens)


def _link_tails(
    prompts: Sequence[Prompt],
    arrivals: npt.NDArray[np.void],
    blocks: npt.NDArray[np.uint32],
    block_tokens: int,
) -> npt.NDArray[np.void]:
    """List the tails, and write into `arrivals` which one each request leaves and resumes from.

    A trace cannot say which prompt holds a tail without an id for every token. So a tail goes to
    the first prompt that is long enough, and has no known block after the tail's parent. That is
    the next turn only if the parent is the conversation's own, so other tails never hit.
    """
    tails, seen = [(0, 0)], 0
    by_parent: dict[int, int] = {}
    if not any(prompt.tail_tokens for prompt in prompts):
        return np.array(tails, TAIL)
    for prompt, event in zip(prompts, arrivals, strict=True):
        numbers = blocks[event["start"] :][: event["length"]]
        # Blocks are numbered in order of first use, so the known ones are those below `seen`.
        known = int(np.searchsorted(numbers, seen))
        if (depth := min(known, prompt.blocks)) and (parent := numbers[depth - 1]) in by_parent:
            _, tail_tokens = tails[by_parent[parent]]
            if prompt.tokens > depth * block_tokens + tail_tokens:
                event["resumed"] = by_parent.pop(parent)
        if prompt.tail_tokens:
            event["tail"] = len(tails)
            if known < len(numbers) or event["resumed"]:
                by_parent[numbers[-1]] = len(tails)
            tails.append((len(numbers), prompt.tail_tokens))
        seen += len(numbers) - known
    return np.array(tails, TAIL)


def _list_ids(prompts: Sequence[Prompt]) -> tuple[npt.NDArray[np.int64], dict[Conversation, int]]:
    """The ids of every conversation's longest request, and where in that list each one starts."""
    lengths: dict[Conversation, int] = {}
    for prompt in prompts:
        length = prompt.blocks + prompt.output_blocks
        lengths[prompt.conversation] = max(length, lengths.get(prompt.conversation, 0))
    starts = dict(zip(lengths, itertools.accumulate(lengths.values(), initial=0), strict=False))
    ids = np.arange(sum(lengths.values()), dtype=np.int64)
    ids += -(2**63)  # A block that no row names keeps this id, which is its own.
    for conversation, start in starts.items():
        for first, named in conversation.named.items():
            ids[start + first :][: len(named)] = named
    return ids, starts


def _schedule(prompts: Sequence[Prompt]) -> tuple[npt.NDArray[np.intp], list[Usage]]:
    """The request and the usage of each event, in order of time."""
    if all(prompt.duration_ms is None for prompt in prompts):
        return np.arange(len(prompts)), [Usage.PLAIN] * len(prompts)
    # At equal times the earlier request goes first, and a request arrives before it ends.
    events: list[tuple[float, int, Usage]] = []
    for number, prompt in enumerate(prompts):
        arrival = prompt.arrival_ms or 0
        if prompt.duration_ms is None:
            events.append((arrival, number, Usage.PLAIN))
        else:
            events.append((arrival, number, Usage.IN_USE))
            events.append((arrival + prompt.duration_ms, number, Usage.ended(prompt.finish_reason)))
    events.sort()
    return np.array([number for _, number, _ in events], np.intp), [usage for *_, usage in events]
