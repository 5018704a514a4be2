"""Transcripts: the tokens of chunks, which engines need in order to tell routers of them.

A transcript is a small value in its chunk's namespace (see src_c/api/transcripts.c). It holds no
salt and no adapter. The first of a prompt names as its parent the id of the digest that those two
give, which only an engine that knows both can make. The format, little-endian:

    bytes
       28  the chunk's digest
        8  the parent's id
        4  the chunk's position in its prompt
        4  the number of tokens
    3 * 2  for each kind of part, how many the chunk has
    n * 4  the end of each part's key, which follows the digest
    n * 4  the tokens
     rest  the media among them, in JSON, or nothing
"""

from __future__ import annotations

import functools
import json
import struct
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shmcache._pool.mapping import Pool
from shmcache._pool.native import OK, ffi, lib, require_count, require_ok, text_of

#: The kinds of part that a chunk has, as bits: those that a hit needs of every chunk before its
#: end, those that it needs of its last few, and those that it needs of its last.
CHAIN, WINDOWS, STATES = KINDS = 1, 2, 4
#: For each of `KINDS`, the last bytes of its parts' keys.
Parts = tuple[tuple[bytes, ...], ...]

#: A namespace counts as announced for this long after its last engine has gone, so that an engine
#: which restarts finds its transcripts.
GRACE_SECONDS = 900

ID_SHIFT: int = lib.SHMC_ID_SHIFT
IS_TRANSCRIPT: int = lib.SHMC_SURVEY_TRANSCRIPT

_HEADER = struct.Struct("<28sQII3H")
_SUFFIX_BYTES = 4


def id_of(digest: bytes) -> int:
    """The number by which transcripts and surveys name a chunk."""
    return int.from_bytes(digest[:8], "little") >> ID_SHIFT


class Transcript(NamedTuple):
    digest: bytes
    parent: int
    position: int
    parts: Parts
    #: Those of the chunk, and any later ones that a drafter's KV depends on.
    tokens: Sequence[int]
    #: Each image or the like: its identifier, its offset from the chunk's start, and its length.
    media: Sequence[tuple[str, int, int]] = ()

    def pack(self) -> bytes:
        count = len(self.tokens)
        header = _HEADER.pack(self.digest, self.parent, self.position, count, *map(len, self.parts))
        suffixes = b"".join(suffix for kind in self.parts for suffix in kind)
        media = json.dumps(self.media).encode() if self.media else b""
        return header + suffixes + struct.pack(f"<{count}i", *self.tokens) + media

    @classmethod
    def parse(cls, raw: bytes) -> Transcript:
        digest, parent, position, count, *sizes = _HEADER.unpack_from(raw)
        start = _HEADER.size + _SUFFIX_BYTES * sum(sizes)
        end = start + 4 * count
        parts = _parts(raw[_HEADER.size : start], *sizes)
        media = json.loads(raw[end:]) if len(raw) > end else ()
        return cls(digest, parent, position, parts, memoryview(raw)[start:end].cast("i"), media)


@functools.lru_cache(maxsize=64)  # The transcripts of a namespace then share one object.
def _parts(raw: bytes, *sizes: int) -> Parts:
    suffixes = (raw[at : at + _SUFFIX_BYTES] for at in range(0, len(raw), _SUFFIX_BYTES))
    return tuple(tuple(next(suffixes) for _ in range(size)) for size in sizes)


class Transcripts:
    """One client's access to the transcripts of its namespace. For one thread at a time."""

    def __init__(self, client: Any) -> None:
        self.client = client
        self._buffer = ffi.new("char[]", 0)
        self._entries = 0

    @classmethod
    def unlisted(cls, pool: Pool, namespace: str) -> Transcripts:
        """With a client of its own, which `stats` does not show."""
        client = pool.new_client(namespace, "transcripts")
        lib.shmc_unlist(client)
        return cls(client)

    def announce(self, *, ends: bool = False) -> None:
        """Say that an engine announces the namespace, or that none does any more."""
        require_ok(lib.shmc_announce(self.client, 0 if ends else GRACE_SECONDS))

    def are_wanted(self) -> bool:
        """Whether an engine announces the namespace, or did so until a short while ago."""
        return bool(require_count(lib.shmc_is_announced(self.client)))

    def allowance(self) -> int:
        """How many transcripts may be kept for chunks that are only on the disk."""
        return require_count(lib.shmc_transcript_allowance(self.client))

    def count(self, digests: Sequence[bytes]) -> int:
        """How many leading chunks have a transcript."""
        numbers = list(map(id_of, digests))
        return require_count(lib.shmc_transcript_count(self.client, numbers, len(numbers)))

    def get(self, number: int) -> Transcript | None:
        while True:
            room = len(self._buffer)
            size = require_count(lib.shmc_transcript_get(self.client, number, self._buffer, room))
            if size <= room:
                return Transcript.parse(ffi.buffer(self._buffer)[:size]) if size else None
            self._buffer = ffi.new("char[]", size)

    def put(self, transcript: Transcript, chunk_key: bytes) -> bool:
        """Store it, if the pool has its parent and that chunk. Returns whether it is there now."""
        raw, parent = transcript.pack(), transcript.parent if transcript.position else 0
        number = id_of(transcript.digest)
        status = lib.shmc_transcript_put(self.client, number, parent, chunk_key, raw, len(raw))
        return require_count(status) in (OK, lib.SHMC_EXISTS)

    def drop(self, number: int) -> bool:
        """Remove and erase it. False if the writer lock is stuck."""
        return bool(require_count(lib.shmc_transcript_drop(self.client, number)) != lib.SHMC_BUSY)

    def set_on_disk(self, number: int, kinds: int) -> bool:
        """Record which kinds of part the disk has. False if the writer lock is stuck."""
        status = lib.shmc_transcript_set_on_disk(self.client, number, kinds)
        return bool(require_count(status) != lib.SHMC_BUSY)

    def survey(self) -> NDArray[np.uint64]:
        """A word for each entry, as `shmc_survey` describes. No survey is shorter than the last."""
        while True:
            words = np.zeros(self._entries, np.uint64)
            target = ffi.from_buffer("uint64_t[]", words)
            used = require_count(lib.shmc_survey(self.client, target, len(words)))
            if used <= len(words):
                return words
            self._entries = used + used // 8


def announced_namespaces(pool: Pool) -> Iterator[str]:
    """The namespaces that may have transcripts."""
    position, name = 0, ffi.new("char[]", lib.SHMC_NAMESPACE_NAME)
    while position := lib.shmc_next_announced(pool.handle, position, name):
        yield text_of(name, len(name))
