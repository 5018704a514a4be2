"""The pool's chunks as the tiers see them: pinned on the way out, reserved on the way in.

Keys are in the pool's form, a length byte and 32 bytes, since the pool holds no more of them.
"""

from __future__ import annotations

from collections.abc import Sequence
from types import TracebackType
from typing import Any, NamedTuple

from shmcache._pool.mapping import Pool
from shmcache._pool.native import NULL, OK, error_for, ffi, lib
from shmcache._tiers.counters import TierCounters
from shmcache._tiers.record import KEY_BYTES, NO_PARENT, Header, Keyspace
from shmcache.errors import ShmCacheError


class NoRoom(Exception):
    """The pool refused a chunk, so the prefix ends here."""


def key_of(key: Any) -> bytes:
    """A shmc_key as the tiers keep it."""
    return bytes(ffi.buffer(ffi.addressof(key), KEY_BYTES))


class Chunk(NamedTuple):
    """One chunk in one generation. It holds nothing: the chunk may have gone since."""

    handle: int
    namespace: str
    key: bytes
    parent_handle: int
    parent: bytes


class Outgoing:
    """A pinned chunk."""

    def __init__(self, pool: Pool, client: Any, source: Chunk, hold: Any) -> None:
        self.source = source
        self.data = pool.readable[hold.offset : hold.offset + hold.nbytes]
        self.stored = False
        self._pool = pool
        self._client = client
        self._hold = hold
        self._good: bool | None = None

    def header(self, keyspace: Keyspace, method: int, checksum: int) -> Header:
        chunk, label = self.source, bytes(ffi.buffer(self._hold.label))
        return Header(keyspace, chunk.key, chunk.parent, label, len(self.data), method, checksum)

    def release(self) -> bool:
        """Whether all that was read was good, and the chunk is still wanted. May be repeated."""
        if self._good is None:
            wanted = lib.shmc_tier_is_current(self._pool.handle, self.source.handle)
            self._good = lib.shmc_release(self._client, self._hold) == OK and bool(wanted)
        return bool(self._good)


class Incoming:
    """A reservation. Leaving its `with` block gives it up, unless it was committed."""

    def __init__(self, pool: Pool, client: Any, hold: Any, counters: TierCounters) -> None:
        self.data = pool.writable[hold.offset : hold.offset + hold.nbytes]
        self._client = client
        self._hold = hold
        self._counters = counters

    def commit(self) -> None:
        """Publishes the chunk, unless a clear or the pin timeout has overtaken it."""
        if lib.shmc_commit(self._client, self._hold) == OK:
            self._counters.add("hits", 1)

    def __enter__(self) -> Incoming:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: object, trace: TracebackType | None
    ) -> None:
        lib.shmc_abort(self._client, self._hold)


class Loader:
    """A client in one namespace, for the time of one prefetch."""

    def __init__(self, pool: Pool, namespace: str) -> None:
        self._pool = pool
        self._client = pool.new_client(namespace, "prefetch")
        lib.shmc_tier_become_loader(self._client)

    def close(self) -> None:
        ffi.release(self._client)

    def epoch(self) -> int:
        return int(lib.shmc_epoch(self._client))

    def present(self, keys: Sequence[bytes]) -> int:
        packed = b"".join(key + b"\0" for key in keys)
        return max(0, int(lib.shmc_tier_present(self._client, packed, len(keys))))

    def reserve(
        self, header: Header, epoch: int, keys: Sequence[bytes], counters: TierCounters
    ) -> Incoming | None:
        """Room for a record of the prefix `keys`. None if its key is present or being written."""
        hold = ffi.new("shmc_hold *")
        key, parent = header.key, header.parent

        def attempt(*parent: Any) -> int:
            shape = header.nbytes, header.label, epoch, hold
            return int(lib.shmc_reserve(self._client, key[1:], key[0], *parent, *shape))

        status = attempt(parent[1:], parent[0])
        if status == lib.SHMC_NO_PARENT and parent not in keys:
            status = attempt(NULL, 0)  # The client wants this chunk without its head.
        if status == lib.SHMC_EXISTS:
            return None
        if status != OK:
            raise error_for(status) if status < 0 else NoRoom()
        return Incoming(self._pool, self._client, hold, counters)


class Chunks:
    """The client that runs the tiers. Clients see them as served for as long as it is open."""

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._client = pool.new_client(None, "tiers")
        if lib.shmc_tier_claim(self._client) != OK:
            self.close()
            raise ShmCacheError(f"another daemon already runs the tiers of the pool '{pool.name}'.")

    def close(self) -> None:
        ffi.release(self._client)

    def find(self, handle: int) -> Chunk | None:
        found = ffi.new("shmc_tier_chunk *")
        if not handle or lib.shmc_tier_find(self._pool.handle, handle, found) != OK:
            return None
        namespace = ffi.string(found.namespace_name).decode(errors="replace")
        parent = key_of(found.parent) if found.parent_handle else NO_PARENT
        return Chunk(handle, namespace, key_of(found.key), found.parent_handle, parent)

    def pin(self, chunk: Chunk) -> Outgoing | None:
        hold = ffi.new("shmc_hold *")
        if lib.shmc_tier_pin(self._client, chunk.handle, hold) != OK:
            return None
        return Outgoing(self._pool, self._client, chunk, hold)

    def loader(self, namespace: str) -> Loader:
        return Loader(self._pool, namespace)
