"""The pool's chunks as the tiers see them: pinned on the way out, reserved on the way in.

Keys are in the pool's form, a length byte and 32 bytes, since the pool holds no more of them.
"""

from __future__ import annotations

import mmap
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

from shmcache._pool.chunk import Pin, Reservation, adopt_pin, adopt_reservation, try_release
from shmcache._pool.mapping import Pool
from shmcache._pool.native import OK, ffi, lib, text_of
from shmcache._pool.ownership import keeping
from shmcache._pool.prefix_store import PrefixStore
from shmcache._pool.tenants import NO_ORIGIN, Origin
from shmcache.errors import PutRefused, PutResult, ShmCacheError

KEY_BYTES = 33
NO_PARENT = bytes(KEY_BYTES)

# Hits are found among this many of the pool's entries, at four bytes of memory for each.
_WATCHED_ENTRIES = 1 << 22
_LEASE_MS = 2000


def key_of(key: Any) -> bytes:
    """A shmc_key as the tiers keep it."""
    return bytes(ffi.buffer(ffi.addressof(key), KEY_BYTES))


def _pack(keys: Sequence[bytes]) -> bytes:
    return b"\0".join([*keys, b""])


class Chunk(NamedTuple):
    """One chunk in one generation. It holds nothing, so the chunk may have gone since."""

    handle: int
    namespace: str
    key: bytes
    parent_handle: int
    parent: bytes
    nbytes: int
    origin: Origin = NO_ORIGIN
    run_bytes: int = 0  # Set by a writer: the bytes of it, its first child, that one's, and so on.


class Outgoing:
    """A pinned chunk on its way to a tier. Threads may share it.

    Attributes:
        stored: Set by the tier once the record is published.
        refused: Set by the tier if it has no room, so that trying again would not help.
    """

    def __init__(self, pool: Pool, source: Chunk, pin: Pin) -> None:
        self.source = source
        self.data = pin.data
        self.label = pin._label
        self.stored = self.refused = False
        self._pool, self._pin = pool, pin
        self._mutex = threading.Lock()
        self._good: bool | None = None

    def validate(self) -> bool:
        """Releases the pin, and says whether all that was read is good and is still wanted.

        Call it only after the last read of `data`.
        """
        with self._mutex:
            if self._good is None:
                self._good = False
                wanted = lib.shmc_tier_is_current(self._pool.handle, self.source.handle)
                self._good = try_release(self._pin) and bool(wanted)
            return self._good

    def abandon(self) -> None:
        """Releases the pin. A thread that still reads the chunk then fails to validate it."""
        with self._mutex:
            self._good = bool(self._good)
            try_release(self._pin)


class Loader:
    """A client in one namespace, which reserves room for the records of one request.

    The client detaches when this object and every view of its reservations have gone.

    A chunk is safe from the loading of its descendants. But keys that were stored one by one, or as
    several prefixes, have no such link. With `lease`, a short lease keeps those chunks instead.
    """

    def __init__(self, pool: Pool, namespace: str, keys: Sequence[bytes], *, lease: bool) -> None:
        self._pool, self._keys, self._may_lease = pool, keys, lease
        self._has_leased = False
        self._client = pool.new_client(namespace, "prefetch")
        lib.shmc_tier_become_loader(self._client)
        self._store: PrefixStore | None = None
        self._chain: list[bytes] = []  # The keys of `_store`, and the position that comes next.
        self._position = 0
        self._largest = -1  # The largest chunk for which the prefix has been spared.

    def only_warm(self) -> None:
        """From now on it evicts nothing, and what it loads counts as the least recently used."""
        lib.shmc_tier_become_warmer(self._client)

    def delete(self, key: bytes) -> None:
        lib.shmc_delete(self._client, key[1:], key[0])

    def epoch(self) -> int:
        return int(lib.shmc_epoch(self._client))

    def present(self, keys: Sequence[bytes]) -> int:
        return max(0, int(lib.shmc_tier_present(self._client, _pack(keys), len(keys))))

    def reserve(
        self,
        key: bytes,
        parent: bytes,
        nbytes: int,
        label: bytes,
        epoch: int,
        origin: Origin = NO_ORIGIN,
    ) -> Reservation | None:
        """Room for one record, or None if its key is present or being written.

        Only one thread at a time may call this. Raises `PutRefused`.
        """
        position = self._position
        if not self._store or self._chain[position - 1 : position + 1] != [parent, key]:
            self._store = self._begin_store(key, parent, epoch)
            position = self._store.start
            index = self._keys.index(key)
            if self._may_lease and index and self._keys[index - 1] != parent:
                self._lease(self._keys[index - 1])
        if position and nbytes > self._largest:
            # A larger chunk takes its room from a run of smaller ones, which need not be leaves.
            lib.shmc_tier_spare_prefix(self._client, self._store._state, position - 1)
            self._largest = nbytes
        self._store.origin = origin
        batch = self._store.reserve(position, 1, nbytes, label)
        if batch.refusal is not None:
            raise PutRefused(batch.refusal)
        self._position = position + 1
        if self._has_leased and key == self._keys[-1]:
            self._lease(key)  # The client's next request may go on from here.
        if not batch.positions:
            return None
        # Dropping the batch gives the bytes back, so it must last as long as their last view.
        return adopt_reservation(self._pool, self._client, keeping(batch.holds + 0, batch))

    def _lease(self, key: bytes) -> None:
        self._has_leased = True
        lib.shmc_tier_lease(self._client, _pack([key]), _LEASE_MS)

    def _begin_store(self, key: bytes, parent: bytes, epoch: int) -> PrefixStore:
        """Begins a store of the keys from `key` on, below the parent that its record names."""
        self._store, self._position, self._largest = None, 0, -1
        rest = list(self._keys[self._keys.index(key) :])
        if parent != NO_PARENT:
            self._chain = [parent, *rest]
            store = PrefixStore(self._pool, self._client, _pack(self._chain), start=1, epoch=epoch)
            if store.present:
                return store
            if parent in self._keys:
                raise PutRefused(PutResult.NO_PARENT)
        # The chunk has no parent, or the client wants it without its head.
        self._chain = rest
        return PrefixStore(self._pool, self._client, _pack(rest), epoch=epoch)


class Chunks:
    """The daemon's access to the pool. Clients see the tiers as served while it is open."""

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        # Pins keep their client attached, so the claim gets its own client, which `close` can end.
        self._claim = pool.new_client(None, "tiers")
        if lib.shmc_tier_claim(self._claim) != OK:
            self.close()
            raise ShmCacheError(f"another daemon already runs the tiers of the pool '{pool.name}'.")
        self._client = pool.new_client(None, "tiers")
        memory = mmap.mmap(-1, 4 * _WATCHED_ENTRIES, flags=mmap.MAP_PRIVATE)
        self._seen = ffi.from_buffer("uint32_t[]", memory)
        self._hit_cursors = ffi.new("uint32_t[]", lib.SHMC_TIERS)

    def close(self) -> None:
        ffi.release(self._claim)
        self._client = None

    def find(self, handle: int) -> Chunk | None:
        found = ffi.new("shmc_tier_chunk *")
        if not handle or lib.shmc_tier_find(self._pool.handle, handle, found) != OK:
            return None
        namespace = text_of(found.namespace_name, lib.SHMC_NAMESPACE_NAME)
        parent = key_of(found.parent) if found.parent_handle else NO_PARENT
        origin = Origin(found.origin.tenant, found.origin.computed_ms)
        names = handle, namespace, key_of(found.key), found.parent_handle, parent
        return Chunk(*names, found.nbytes, origin)

    def ancestor(self, handle: int, distance: int) -> int:
        """The handle of the chunk that lies `distance` nearer to the head of the prefix, or 0."""
        return int(lib.shmc_tier_ancestor(self._pool.handle, handle, distance))

    def pin(self, chunk: Chunk) -> Outgoing | None:
        """Pins the chunk without counting a hit. None if it has gone."""
        hold = ffi.new("shmc_hold *")
        pin = adopt_pin(self._pool, self._client, hold)
        if lib.shmc_tier_pin(self._client, chunk.handle, hold) != OK:
            return None
        return Outgoing(self._pool, chunk, pin)

    def activity(self) -> int:
        return self._pool.activity()

    def scan_hits(self) -> bool:
        """Notes the chunks that were hit since the last call. False if there were none."""
        return bool(lib.shmc_tier_scan_hits(self._pool.handle, self._seen, _WATCHED_ENTRIES))

    def take_hits(self, tier: int, most: int) -> list[int]:
        """Noted chunks that the tier has not taken. One thread at a time scans or takes."""
        handles, cursor = ffi.new("uint64_t[]", most), self._hit_cursors + tier
        seen = self._pool.handle, self._seen, _WATCHED_ENTRIES
        return list(handles[0 : lib.shmc_tier_take_hits(*seen, tier, cursor, handles, most)])

    def loader(self, namespace: str, keys: Sequence[bytes], *, lease: bool) -> Loader:
        return Loader(self._pool, namespace, keys, lease=lease)
