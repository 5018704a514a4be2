"""Reading a trace: JSON Lines, each a request whose `hash_ids` name its blocks in order."""

from __future__ import annotations

import codecs
import gzip
import io
import json
import zlib
from collections.abc import Iterable
from dataclasses import dataclass
from typing import IO, Any

from shmcache.errors import ShmCacheError

Request = list[int]


class TraceError(ShmCacheError):
    """The trace cannot be read."""


@dataclass(frozen=True)
class Trace:
    """Blocks are numbered from 0. Equal numbers mean equal prefixes, whatever the file's ids."""

    requests: list[Request]
    unique_blocks: int

    @classmethod
    def of(cls, prompts: Iterable[Iterable[object]]) -> Trace:
        numbers: dict[tuple[int, object], int] = {}
        requests = []
        for prompt in prompts:
            block = -1
            request = [block := numbers.setdefault((block, id_), len(numbers)) for id_ in prompt]
            if request:
                requests.append(request)
        return cls(requests, len(numbers))

    @property
    def blocks(self) -> int:
        return sum(map(len, self.requests))


def read_trace(file: IO[bytes], name: str, block_tokens: int) -> Trace:
    """Read a trace, gzipped or not. Only full blocks count, as an engine stores no others."""
    number = 0

    def prompts() -> Iterable[list[Any]]:
        nonlocal number
        for number, line in enumerate(_as_text(file), 1):  # noqa: B007
            # Files that were joined with cat have a byte-order mark at each seam.
            if line := line.replace("\ufeff", "").strip():
                yield _full_blocks(line, block_tokens)

    try:
        trace = Trace.of(prompts())
    except (OSError, EOFError, zlib.error, UnicodeError) as error:
        raise TraceError(f"{name} cannot be read after line {number}: {error}") from None
    except (ValueError, RecursionError) as error:
        raise TraceError(f"{name}, line {number}: {error}") from None
    if not trace.requests:
        raise TraceError(f"{name} holds no request with a full block of {block_tokens} tokens")
    return trace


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


def _is_id(id_: object) -> bool:
    # A data frame writes 7 as 7.0. Above 2**53 that has lost digits, and two ids may have merged.
    return type(id_) in (int, str) or (type(id_) is float and id_.is_integer() and abs(id_) < 2**53)


def _full_blocks(line: str, block_tokens: int) -> list[Any]:
    example = 'each line is one request, like {"input_length": 1024, "hash_ids": [0, 1]}'
    try:
        request = json.loads(line)
    except json.JSONDecodeError as error:
        raise ValueError(f"not JSON ({error.msg}, column {error.colno}); {example}") from None
    if not isinstance(request, dict) or "hash_ids" not in request:
        raise ValueError(f"no hash_ids; {example}")
    ids = request["hash_ids"]
    if not isinstance(ids, list) or not all(map(_is_id, ids)):
        raise ValueError("hash_ids must be a list of integers or strings")
    length = request.get("input_length")
    if length is None:
        return ids
    if type(length) not in (int, float) or not 0 <= length < 2**63 or length != int(length):
        raise ValueError(f"input_length must be a whole number of tokens, not {length!r}")
    full = int(length) // block_tokens
    if len(ids) not in (full, -(-int(length) // block_tokens)):
        raise ValueError(
            f"{len(ids)} hash_ids do not fit {length} tokens in blocks of {block_tokens}; "
            "give the trace's block size with --block-tokens"
        )
    return ids[:full]
