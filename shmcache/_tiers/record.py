"""The record: one chunk as a tier stores it. A header, then the value in frames (see `codec`).

The header, little-endian:

    offset  bytes
         0      6  magic, "shmkvr"
         6      2  format version
         8      8  bytes in the value
        16      8  XXH3-64 of the value as the pool holds it, so it covers the codec too
        24      8  the namespace's clear stamp when the chunk was written
        32     33  key, in the pool's form: a length byte and 32 bytes
        65     33  the parent's key, or zeros
        98     40  dtype and shape, in the pool's form
       138      1  compression method
       139      2  bytes in the namespace
       141      n  namespace, UTF-8
     141+n      8  XXH3-64 of all the above
"""

from __future__ import annotations

import hashlib
import struct
from dataclasses import dataclass
from typing import NamedTuple

import xxhash

from shmcache._pool.tier.chunks import Outgoing

VERSION = 1
MAX_VALUE_BYTES = 1 << 30

_MAGIC = b"shmkvr"
_FIXED = struct.Struct("<6sHQQQ33s33s40sBH")
_SUM = struct.Struct("<Q")

checksum = xxhash.xxh3_64_intdigest


class TierError(Exception):
    """A tier failed. To a client that is only ever a miss."""


class BadRecord(TierError):
    """What was read is not the record that was asked for, whole and unchanged."""


@dataclass(frozen=True)
class Keyspace:
    """A namespace between two clears. Records are named by this and their key, never by pool."""

    namespace: str
    stamp: int

    def name(self, key: bytes) -> bytes:
        """The 16 bytes under which a tier files the record of `key`."""
        identity = struct.pack("<HQ", VERSION, self.stamp) + key + self.namespace.encode()
        return hashlib.blake2b(identity, digest_size=16).digest()


def keyspace_in(raw: bytes) -> Keyspace | None:
    """Whose record the header at the start of `raw` is. None if it cannot be told."""
    if len(raw) < _FIXED.size or not raw.startswith(_MAGIC):
        return None
    _, version, _, _, stamp, *_, length = _FIXED.unpack_from(raw)
    namespace = raw[_FIXED.size : _FIXED.size + length].decode(errors="replace")
    return Keyspace(namespace, stamp) if version == VERSION else None


class Identity(NamedTuple):
    keyspace: Keyspace
    key: bytes
    parent: bytes


def identity_in(raw: bytes) -> Identity | None:
    """As `keyspace_in`, with the record's keys. Nothing is verified."""
    if (keyspace := keyspace_in(raw)) is None:
        return None
    return Identity(keyspace, *_FIXED.unpack_from(raw)[5:7])


@dataclass(frozen=True)
class Header:
    keyspace: Keyspace
    key: bytes
    parent: bytes
    label: bytes
    nbytes: int
    method: int
    checksum: int

    @classmethod
    def of(cls, chunk: Outgoing, keyspace: Keyspace, method: int, value_sum: int) -> Header:
        key, parent = chunk.source.key, chunk.source.parent
        return cls(keyspace, key, parent, chunk.label, len(chunk.data), method, value_sum)

    def pack(self) -> bytes:
        namespace = self.keyspace.namespace.encode()
        fixed = _FIXED.pack(
            _MAGIC,
            VERSION,
            self.nbytes,
            self.checksum,
            self.keyspace.stamp,
            self.key,
            self.parent,
            self.label,
            self.method,
            len(namespace),
        )
        return fixed + namespace + _SUM.pack(checksum(fixed + namespace))

    @classmethod
    def parse(cls, raw: bytes | memoryview, keyspace: Keyspace, key: bytes) -> Header:
        """The header at the start of `raw`. Raises `BadRecord` unless it is that of `key`."""
        if len(raw) < _FIXED.size:
            raise BadRecord("its header is cut short")
        fields = _FIXED.unpack_from(raw)
        magic, version, nbytes, value_sum, stamp, its_key, parent, label, method, length = fields
        if magic != _MAGIC:
            raise BadRecord("it is no record")
        if version != VERSION:
            raise BadRecord(f"it has format version {version}, not {VERSION}")
        end = _FIXED.size + length
        if raw[end : end + _SUM.size] != _SUM.pack(checksum(raw[:end])):
            raise BadRecord("its header fails the checksum")
        if (its_key, stamp, raw[_FIXED.size : end]) != (
            key,
            keyspace.stamp,
            keyspace.namespace.encode(),
        ):
            raise BadRecord("it belongs to another key or namespace")
        if nbytes > MAX_VALUE_BYTES:
            raise BadRecord(f"it claims {nbytes} bytes, more than any chunk has")
        return cls(keyspace, key, parent, label, nbytes, method, value_sum)

    def verify(self, value_sum: int) -> None:
        """Raises `BadRecord` unless `value_sum` is the checksum of this record's value."""
        if value_sum != self.checksum:
            raise BadRecord("its value fails the checksum")
