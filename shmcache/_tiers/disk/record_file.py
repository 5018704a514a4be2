"""One record as one file, read and written around the page cache.

    the header, padded to 4 KiB | the body, padded to 4 KiB

An uncompressed body is the value itself, and moves between the disk and the pool with no copy.
A compressed one is its frames, each behind its length as four bytes, little-endian.
"""

from __future__ import annotations

import errno
import fcntl
import mmap
import os
import struct
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from types import TracebackType

import xxhash

from shmcache._pool.tier.disk_index import allocate
from shmcache._pool.tier.planes import buffer_address
from shmcache._tiers import codec
from shmcache._tiers.record import BadRecord, Header, Keyspace

BLOCK = 4096
STAGING_BYTES = 2 << 20
# A large value moves in pieces, so that one's checksum overlaps the I/O of other records.
_PIECE_BYTES = 4 << 20
_LENGTH = struct.Struct("<I")


def padded(nbytes: int) -> int:
    return -(-nbytes // BLOCK) * BLOCK


def largest_file(nbytes: int, *, packed: bool = True) -> int:
    """The most that the record of a value of `nbytes` can take."""
    slack = codec.MAX_PACKED_BYTES - codec.FRAME_BYTES + _LENGTH.size
    return BLOCK + padded(nbytes + (slack * codec.frame_count(nbytes) if packed else 0))


class WrongGuess(Exception):
    """A record is whole, but its header is not the one that its room was reserved for."""


class _Scratch(threading.local):
    def __init__(self) -> None:
        # Mapped, because direct I/O needs whole pages.
        self.staging = memoryview(mmap.mmap(-1, STAGING_BYTES, flags=mmap.MAP_PRIVATE))
        self.header = memoryview(mmap.mmap(-1, BLOCK, flags=mmap.MAP_PRIVATE))
        self.codec = codec.Codec()


scratch = _Scratch()


def _staged(filled: int) -> memoryview:
    """The first `filled` staged bytes, padded with zeros and not with an earlier chunk's bytes."""
    scratch.staging[filled : padded(filled)] = bytes(padded(filled) - filled)
    return scratch.staging[: padded(filled)]


def _staged_header(header: Header, value_sum: int) -> memoryview:
    scratch.header[:] = replace(header, checksum=value_sum).pack().ljust(BLOCK, b"\0")
    return scratch.header


def _aligned_part(value: memoryview) -> int:
    """How many leading bytes of `value` the disk can reach where they lie."""
    return 0 if buffer_address(value) % BLOCK else len(value) // BLOCK * BLOCK


def _pieces(value: memoryview, start: int, end: int, step: int) -> Iterator[tuple[int, memoryview]]:
    for at in range(start, end, step):
        yield at, value[at : min(at + step, end)]


class RecordFile:
    """An open record. Calls raise `OSError` or `BadRecord`."""

    def __init__(
        self,
        path: str | Path,
        note_progress: Callable[[], None] = lambda: None,
        *,
        create: bool = False,
    ) -> None:
        """`note_progress` is called before each read or write."""
        mode = os.O_WRONLY | os.O_CREAT if create else os.O_RDONLY
        self._note_progress = note_progress
        self.moved_bytes = 0
        # O_NONBLOCK only keeps a pipe in a record's place from blocking the open.
        self._fd = os.open(path, mode | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600)
        self._direct = True
        try:
            fcntl.fcntl(self._fd, fcntl.F_SETFL, os.O_DIRECT)
        except OSError:
            self._direct = False

    def __enter__(self) -> RecordFile:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: object, trace: TracebackType | None
    ) -> None:
        self.close()

    def close(self) -> None:
        os.close(self._fd)

    def write(self, header: Header, value: memoryview) -> None:
        """Replaces what the file holds. The header's checksum is replaced by that of `value`."""
        if header.method == codec.RAW:
            self._set_size(largest_file(len(value), packed=False))
            self._write_raw(header, value)
        else:
            self._write_packed(header, value)

    def _set_size(self, size: int) -> None:
        # A direct write is slower if it must allocate, and slower still if it grows its file.
        if not allocate(self._fd, size) or os.fstat(self._fd).st_size > size:
            os.ftruncate(self._fd, size)

    def _write_raw(self, header: Header, value: memoryview) -> None:
        """The first piece goes last, in one call with the header that needs the checksum."""
        aligned = _aligned_part(value)
        first = value[: min(aligned, _PIECE_BYTES)]
        value_sum = xxhash.xxh3_64()
        value_sum.update(first)
        for start, piece in _pieces(value, len(first), aligned, _PIECE_BYTES):
            value_sum.update(piece)
            self._write(BLOCK + start, piece)
        for start, piece in _pieces(value, aligned, len(value), STAGING_BYTES):
            value_sum.update(piece)
            scratch.staging[: len(piece)] = piece
            self._write(BLOCK + start, _staged(len(piece)))
        self._write(0, _staged_header(header, value_sum.intdigest()), first)

    def _write_packed(self, header: Header, value: memoryview) -> None:
        staging, value_sum = scratch.staging, xxhash.xxh3_64()
        offset = filled = 0  # The body is written up to `offset`, and staging[:filled] comes next.
        for frame in codec.frames(value):
            if filled + _LENGTH.size + codec.MAX_PACKED_BYTES > STAGING_BYTES:
                whole, rest = filled - filled % BLOCK, filled % BLOCK
                self._write(BLOCK + offset, staging[:whole])
                staging[:rest] = staging[whole:filled]
                offset, filled = offset + whole, rest
            value_sum.update(frame)
            length = scratch.codec.pack(header.method, frame, staging[filled + _LENGTH.size :])
            _LENGTH.pack_into(staging, filled, length)
            filled += _LENGTH.size + length
        self._set_size(BLOCK + offset + padded(filled))
        head = _staged_header(header, value_sum.intdigest())
        if offset:
            self._write(BLOCK + offset, _staged(filled))
            self._write(0, head)
        else:
            self._write(0, head, _staged(filled))

    def _write(self, offset: int, *buffers: memoryview) -> None:
        wanted = sum(map(len, buffers))
        if self._move(os.pwritev, buffers, offset) != wanted:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        self.moved_bytes += wanted

    def read_header(self, keyspace: Keyspace, key: bytes) -> Header:
        block = scratch.header
        header = Header.parse(block[: self._read(block, 0)], keyspace, key)
        size = os.fstat(self._fd).st_size
        largest = largest_file(header.nbytes, packed=header.method != codec.RAW)
        if size > largest or (header.method == codec.RAW and size < largest):
            raise BadRecord(f"a file of {size} bytes cannot hold a value of {header.nbytes}")
        return header

    def read_any_header(self) -> Header:
        return Header.unpack(scratch.header[: self._read(scratch.header, 0)])

    def read_value(self, header: Header, value: memoryview) -> None:
        """Fills `value`, and returns only if it is what was written."""
        if header.method == codec.RAW:
            header.verify(self._read_raw(value, 0))
        else:
            header.verify(self._read_packed(header.method, value))

    def read_guessed(self, guess: Header, value: memoryview) -> None:
        """As `read_value`, if the header is `guess` but for its checksum. Raises `WrongGuess`."""
        first = value[: min(_aligned_part(value), _PIECE_BYTES)]
        got = self._move(os.preadv, [scratch.header, first], 0)
        self.moved_bytes += got
        header = Header.parse(scratch.header[:got], guess.keyspace, guess.key)
        if header != replace(guess, checksum=header.checksum):
            raise WrongGuess
        header.verify(self._read_raw(value, len(first)))

    def _read_raw(self, value: memoryview, done: int) -> int:
        """Reads all but the first `done` bytes, and returns the checksum of all."""
        aligned, value_sum = _aligned_part(value), xxhash.xxh3_64()
        value_sum.update(value[:done])
        # A short read leaves old bytes behind, which the checksum finds.
        for start, piece in _pieces(value, done, aligned, _PIECE_BYTES):
            self._read(piece, BLOCK + start)
            value_sum.update(piece)
        for start, piece in _pieces(value, aligned, len(value), STAGING_BYTES):
            self._read(scratch.staging[: padded(len(piece))], BLOCK + start)
            piece[:] = scratch.staging[: len(piece)]
            value_sum.update(piece)
        return value_sum.intdigest()

    def _read_packed(self, method: int, value: memoryview) -> int:
        staging, value_sum = scratch.staging, xxhash.xxh3_64()
        offset = BLOCK  # The file is read up to here; staging[at:end] is not yet unpacked.
        at = end = 0
        ended = False
        for frame in codec.frames(value):
            if not ended and end - at < _LENGTH.size + codec.MAX_PACKED_BYTES:
                kept = end - at
                start = padded(kept)
                staging[start - kept : start] = staging[at:end]
                got = self._read(staging[start:], offset)
                at, end, offset = start - kept, start + got, offset + got
                ended = end < STAGING_BYTES
            if end - at < _LENGTH.size:
                raise BadRecord("it is cut short")
            (length,) = _LENGTH.unpack_from(staging, at)
            at += _LENGTH.size
            if length > end - at:
                raise BadRecord("it is cut short")
            scratch.codec.unpack(method, staging[at : at + length], frame)
            value_sum.update(frame)
            at += length
        return value_sum.intdigest()

    def _read(self, into: memoryview, offset: int) -> int:
        got = self._move(os.preadv, [into], offset)
        self.moved_bytes += got
        return got

    def _move(self, call: Callable[..., int], buffers: Sequence[memoryview], offset: int) -> int:
        self._note_progress()
        if self._direct:
            try:
                return call(self._fd, buffers, offset)
            except OSError as error:
                if error.errno != errno.EINVAL:
                    raise
            # This file system's blocks are larger than ours.
            fcntl.fcntl(self._fd, fcntl.F_SETFL, 0)
            self._direct = False
        # The next best is to hand each piece's pages back at once. Only clean ones go.
        os.posix_fadvise(self._fd, 0, 0, os.POSIX_FADV_RANDOM)
        moved = call(self._fd, buffers, offset)
        os.fdatasync(self._fd)
        os.posix_fadvise(self._fd, 0, 0, os.POSIX_FADV_DONTNEED)
        return moved
