"""Reading a trace file: JSON Lines, each a request whose `hash_ids` name its blocks in order."""

from __future__ import annotations

import codecs
import gzip
import io
import json
import zlib
from array import array
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO, Any

from shmcache._pool.prefix_usage import FINISH_REASONS
from shmcache.errors import ShmCacheError

EXAMPLE = 'each line is one request, like {"input_length": 1024, "hash_ids": [0, 1]}'
CONTEXT_MODES = (
    "deltas_without_responses",
    "deltas_with_responses",
    "message_array_with_responses",
)

_LONGEST_LINE = 32 << 20  # characters


class TraceError(ShmCacheError):
    """The trace cannot be read."""


@dataclass(slots=True)
class Row:
    """One line's fields. Those that it lacks, or whose values are not understood, are None."""

    line: int
    ids: array[int] | None
    output_ids: array[int] | None
    tail_tokens: int | None
    input_length: int | None
    output_length: float | None
    block_tokens: int | None
    timestamp: float | None
    duration_ms: float | None
    delay: float | None
    finish_reason: str | None
    session_id: str | int | None
    context_mode: str | None


class Warnings:
    """The warnings about one file. Each problem is reported once, with its first line."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._counts: Counter[str] = Counter()
        self._first: dict[str, str] = {}

    def add(self, line: int, problem: str, value: object = None) -> None:
        self._counts[problem] += 1
        if problem not in self._first:
            self._first[problem] = f"line {line}" + ("" if value is None else f" has {value!r:.40}")

    def __iter__(self) -> Iterator[str]:
        for problem, count in self._counts.items():
            others = f", and {count - 1:,} more" if count > 1 else ""
            yield f"{self.name}: {problem} ({self._first[problem]}{others})"


def read_rows(file: IO[bytes], warnings: Warnings) -> list[Row]:
    """Read a file, gzipped or not."""
    rows: list[Row] = []
    number = 0
    try:
        text = _as_text(file)
        while raw := text.readline(_LONGEST_LINE + 1):
            number += 1
            if len(raw) > _LONGEST_LINE:
                raise ValueError(f"longer than {_LONGEST_LINE:,} characters; {EXAMPLE}")
            # Files that were joined with cat have a byte-order mark at each seam.
            if not (line := raw.replace("\ufeff", "").strip()):
                continue
            try:
                rows.append(_parse(json.loads(line), number, warnings))
            except json.JSONDecodeError as error:
                if raw.endswith("\n") or not rows:
                    where = f"{error.msg}, column {error.colno}"
                    raise ValueError(f"not JSON ({where}); {EXAMPLE}") from None
                warnings.add(number, "the last line is cut short, and is left out")
    except (OSError, EOFError, zlib.error, UnicodeError) as error:
        raise TraceError(f"{warnings.name} cannot be read after line {number}: {error}") from None
    except (ValueError, RecursionError) as error:
        raise TraceError(f"{warnings.name}, line {number}: {error}") from None
    return rows


def _as_text(file: IO[bytes]) -> io.TextIOWrapper:
    stream: Any = io.BufferedReader(file)  # type: ignore[type-var,unused-ignore]
    if stream.peek(2).startswith(b"\x1f\x8b"):
        stream = gzip.GzipFile(fileobj=stream)
    head = stream.peek(4)[:4]
    encoding = "utf-8"
    if head.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        encoding = "utf-32"
    elif head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):  # as PowerShell writes
        encoding = "utf-16"
    # Bytes that are not text can only be in a field that is ignored, or in a line that fails.
    return io.TextIOWrapper(stream, encoding, errors="surrogateescape")


def _parse(fields: Any, line: int, warnings: Warnings) -> Row:
    if not isinstance(fields, dict):
        raise ValueError(f"no hash_ids; {EXAMPLE}")

    def number(name: str, lowest: float = 0) -> float | None:
        value = fields.get(name)
        if value is None or (type(value) in (int, float) and lowest <= value < 2**63):
            return value
        warnings.add(line, f"{name} is ignored where it is not a number of 0 or more", value)
        return None

    def word(name: str, known: tuple[str, ...]) -> str | None:
        value = fields.get(name)
        if value is None or value in known:
            return value
        warnings.add(line, f"{name} is ignored where it is not one of {', '.join(known)}", value)
        return None

    ids, session_id = fields.get("hash_ids"), fields.get("session_id")
    output_ids = fields.get("output_hash_ids")
    return Row(
        line=line,
        ids=None if ids is None else _pack_ids(ids, "hash_ids"),
        output_ids=None if output_ids is None else _pack_ids(output_ids, "output_hash_ids"),
        tail_tokens=_tokens(fields, "tail_tokens", 0),
        input_length=_tokens(fields, "input_length", 0),
        output_length=None if session_id is None else number("output_length"),
        block_tokens=_tokens(fields, "block_tokens", 1),
        timestamp=number("timestamp", -(2**63)),
        duration_ms=number("duration_ms"),
        delay=None if session_id is None else number("delay"),
        finish_reason=word("finish_reason", FINISH_REASONS),
        session_id=session_id if isinstance(session_id, str | int) and session_id != "" else None,
        context_mode=word("context_mode", CONTEXT_MODES),
    )


def _tokens(fields: dict[str, Any], name: str, lowest: int) -> int | None:
    if (value := fields.get(name)) is None:
        return None
    if type(value) not in (int, float) or not lowest <= value < 2**63 or value != int(value):
        raise ValueError(f"{name} must be a whole number of tokens, not {value!r:.40}")
    return int(value)


def _pack_ids(ids: object, name: str) -> array[int]:
    """Each id as 64 bits. Those that are not such an integer already are hashed."""
    if not isinstance(ids, list):
        raise ValueError(f"{name} must be a list of integers or strings")
    types = set(map(type, ids))
    if types == {str}:
        return array("q", map(hash, ids))
    try:
        return array("q", ids if types == {int} else (_pack_id(id_, name) for id_ in ids))
    except OverflowError:
        return array("q", (_pack_id(id_, name) for id_ in ids))


def _pack_id(id_: object, name: str) -> int:
    if type(id_) is int:
        return id_ if -(2**63) <= id_ < 2**63 else hash(hex(id_))
    if type(id_) is str:
        return hash(id_)
    # A data frame writes 7 as 7.0. Above 2**53 that has lost digits, and two ids may have merged.
    if type(id_) is float and id_.is_integer() and abs(id_) < 2**53:
        return int(id_)
    raise ValueError(f"{name} must be a list of integers or strings")
