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
     149+n      8  the tenant, or 0
     157+n      8  when the value was computed, in milliseconds since 1970
     165+n      8  the tenant's clear stamp when the chunk was written
     173+n      8  XXH3-64 of all the above

The last four fields are an extension, which older releases neither write nor read. A record in
which they are zeros or absent has no tenant, and its age is not known.
"""

from __future__ import annotations

import hashlib
import math
import struct
import time
from dataclasses import dataclass, field

import xxhash

from shmcache._pool.tenants import UNKNOWN_AGE, Origin
from shmcache._pool.tier.chunks import Outgoing
from shmcache._pool.tier.disk_index import StampOf
from shmcache._pool.tier.requests import scope_of, tenant_scope

VERSION = 1
MAX_VALUE_BYTES = 1 << 30

_MAGIC = b"shmkvr"
_FIXED = struct.Struct("<6sHQQQ33s33s40sBH")
_SUM = struct.Struct("<Q")
_EXTENSION = struct.Struct("<QQQ")
_UNKNOWN_ORIGIN = Origin(0, UNKNOWN_AGE)

checksum = xxhash.xxh3_64_intdigest


class TierError(Exception):
    """A tier failed. To a client that is only ever a miss."""


class BadRecord(TierError):
    """What was read is not the record that was asked for, whole and unchanged."""


class DeleteNotKept(TierError):
    """A deleted record may come back, and the disk cannot remember that it must not."""


@dataclass(frozen=True)
class Keyspace:
    """A namespace between two clears. Records are named by this and their key, never by pool.

    A prefetch does not say whose chunks it wants, so a name cannot depend on the tenant. A record
    holds its tenant's stamp instead, which `stamp_of` gives as it stood at the same moment.
    """

    namespace: str
    stamp: int
    stamp_of: StampOf = field(default=lambda scope: 0, compare=False)

    def tenant_stamp(self, tenant: int) -> int:
        return self.stamp_of(tenant_scope(tenant)) if tenant else 0

    def name(self, key: bytes) -> bytes:
        """The 16 bytes under which a tier files the record of `key`."""
        identity = struct.pack("<HQ", VERSION, self.stamp) + key + self.namespace.encode()
        return hashlib.blake2b(identity, digest_size=16).digest()


def seconds_left(origin: Origin, max_age: int) -> float:
    """For how long a chunk may still be kept. A `max_age` of 0 is no limit.

    A date that is further ahead than `max_age` is from a wrong clock, and tells nothing of the age.
    """
    if not max_age:
        return math.inf
    age = time.time() - origin.computed_ms / 1000
    return 0 if age < -max_age else max_age - max(age, 0)


def is_of_later_format(raw: bytes) -> bool:
    return raw.startswith(_MAGIC) and int.from_bytes(raw[6:8], "little") > VERSION


@dataclass(frozen=True)
class Header:
    keyspace: Keyspace
    key: bytes
    parent: bytes
    label: bytes
    nbytes: int
    method: int
    checksum: int
    origin: Origin = _UNKNOWN_ORIGIN
    tenant_stamp: int = 0

    @classmethod
    def of(cls, chunk: Outgoing, keyspace: Keyspace, method: int, value_sum: int) -> Header:
        source = chunk.source
        value = chunk.label, len(chunk.data), method, value_sum
        tenant_stamp = keyspace.tenant_stamp(source.origin.tenant)
        return cls(keyspace, source.key, source.parent, *value, source.origin, tenant_stamp)

    def is_cleared(self, stamp_of: StampOf) -> bool:
        """Whether its namespace or its tenant has been cleared since it was written."""
        if self.origin.tenant and self.tenant_stamp < stamp_of(tenant_scope(self.origin.tenant)):
            return True
        return self.keyspace.stamp < stamp_of(scope_of(self.keyspace.namespace))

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
        return _sealed(
            _sealed(fixed + namespace) + _EXTENSION.pack(*self.origin, self.tenant_stamp)
        )

    @classmethod
    def parse(cls, raw: bytes | memoryview, keyspace: Keyspace, key: bytes) -> Header:
        """The header at the start of `raw`. Raises `BadRecord` unless it is that of `key`."""
        header = cls.unpack(raw)
        if (header.keyspace, header.key) != (keyspace, key):
            raise BadRecord("it belongs to another key or namespace")
        return header

    @classmethod
    def unpack(cls, raw: bytes | memoryview) -> Header:
        """The header at the start of `raw`, whosever it is. Raises `BadRecord`."""
        if len(raw) < _FIXED.size:
            raise BadRecord("its header is cut short")
        fields = _FIXED.unpack_from(raw)
        magic, version, nbytes, value_sum, stamp, key, parent, label, method, length = fields
        if magic != _MAGIC:
            raise BadRecord("it is no record")
        if version != VERSION:
            raise BadRecord(f"it has format version {version}, not {VERSION}")
        end = _FIXED.size + length
        _check_seal(raw, end)
        if nbytes > MAX_VALUE_BYTES:
            raise BadRecord(f"it claims {nbytes} bytes, more than any chunk has")
        keyspace = Keyspace(bytes(raw[_FIXED.size : end]).decode(errors="replace"), stamp)
        extension = _extension_in(raw, end + _SUM.size)
        return cls(keyspace, key, parent, label, nbytes, method, value_sum, *extension)

    def verify(self, value_sum: int) -> None:
        """Raises `BadRecord` unless `value_sum` is the checksum of this record's value."""
        if value_sum != self.checksum:
            raise BadRecord("its value fails the checksum")


def _sealed(raw: bytes) -> bytes:
    return raw + _SUM.pack(checksum(raw))


def _check_seal(raw: bytes | memoryview, end: int) -> None:
    if raw[end : end + _SUM.size] != _SUM.pack(checksum(raw[:end])):
        raise BadRecord("its header fails the checksum")


def _extension_in(raw: bytes | memoryview, start: int) -> tuple[Origin, int]:
    size = _EXTENSION.size + _SUM.size
    if raw[start : start + size] in (b"", bytes(size)):
        return _UNKNOWN_ORIGIN, 0
    _check_seal(raw, start + _EXTENSION.size)
    tenant, computed_ms, tenant_stamp = _EXTENSION.unpack_from(raw, start)
    return Origin(tenant, max(computed_ms, UNKNOWN_AGE)), tenant_stamp
