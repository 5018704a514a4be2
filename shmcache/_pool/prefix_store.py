"""Storing a prefix whose bytes the caller writes in place, as a device or a lower tier does.

These are the steps that `Cache.put_prefix` takes in C, so eviction treats both alike.
"""

from __future__ import annotations

import functools
from types import TracebackType
from typing import Any

from shmcache._pool.keys import PACKED_KEY_BYTES
from shmcache._pool.mapping import Pool
from shmcache._pool.native import (
    ANY_EPOCH,
    NULL,
    OK,
    PUT_RESULTS,
    ffi,
    lib,
    require_count,
    require_ok,
)
from shmcache._pool.prefix_usage import Usage
from shmcache._pool.tenants import NO_ORIGIN, Origin
from shmcache._pool.values import Batch, Fields
from shmcache.errors import PutResult

#: The most chunks in one batch.
MAX_BATCH: int = lib.SHMC_STORE_BATCH

_REFUSALS = {**dict(enumerate(PUT_RESULTS)), OK: None, lib.SHMC_DECLINED: PutResult.FULL}
_HOLDS, _VALUES = ffi.typeof("shmc_hold[]"), ffi.typeof("shmc_value[]")


class PrefixStore:
    """One store of a prompt, from position `start` on. `keys` come from `pack_keys`.

    Making it marks the prompt as used and fixes the epoch. It holds nothing in the pool.
    """

    def __init__(
        self,
        pool: Pool,
        client: Any,
        keys: bytes,
        *,
        start: int = 0,
        epoch: int | None = None,
        usage: Usage = Usage.PLAIN,
        origin: Origin = NO_ORIGIN,
    ) -> None:
        self.length = len(keys) // PACKED_KEY_BYTES
        if not 0 <= start <= self.length:
            raise ValueError(f"position {start} is not within {self.length} keys")
        self.start = start
        self._pool, self._client, self._keys = pool, client, ffi.from_buffer(keys)
        self._state = ffi.new("shmc_prefix_store *")
        since = ANY_EPOCH if epoch is None else epoch
        require_ok(
            lib.shmc_store_begin(client, self._keys, self.length, start, since, usage, self._state)
        )
        #: How many leading keys were present or being written when the store began.
        self.present: int = self._state.present
        if origin != NO_ORIGIN:
            self.origin = origin

    @property
    def origin(self) -> Origin:
        """The tenant and the age of the chunks that are reserved from now on."""
        return Origin(self._state.origin.tenant, self._state.origin.computed_ms)

    @origin.setter
    def origin(self, origin: Origin) -> None:
        self._state.origin = origin

    def reserve(
        self, first: int, count: int, nbytes: int, label: bytes | None = None
    ) -> ReservedBatch:
        """Reserve one batch of up to `count` equal chunks, from position `first`."""
        kept = NULL if label is None else ffi.from_buffer(label)
        count = min(count, MAX_BATCH)
        self._require_within(first, count)
        values = [(NULL, nbytes, 0, kept)] * count
        return ReservedBatch(self._pool, self._client, self._state, first, values)

    def copy(self, values: Batch) -> int:
        """Store values in host memory from position `start` on, and return `count()`."""
        self._require_within(self.start, len(values.fields))
        return require_count(
            lib.shmc_store_values(self._client, self._state, values.array, len(values.fields))
        )

    def count(self) -> int:
        """How many leading keys are now present or being written. It is 0 after a clear."""
        return require_count(lib.shmc_store_count(self._client, self._state))

    def _require_within(self, first: int, count: int) -> None:
        if not self.start <= first <= self.length - count:
            raise ValueError(
                f"{count} chunks from position {first} are not within "
                f"positions {self.start} to {self.length}"
            )


class ReservedBatch:
    """Room for the chunks from position `first` up to `end` that the pool does not have yet.

    Aborting the batch, or dropping the last reference to it, gives its bytes back at once. So
    keep it until nothing, a device included, can still write to them. For one thread at a time.
    """

    def __init__(
        self, pool: Pool, client: Any, store: Any, first: int, values: list[Fields]
    ) -> None:
        self._client = client
        count, taken = len(values), ffi.new("size_t *")
        #: An array of shmc_hold, with the hold for position `first + i` at index `i`.
        self.holds = holds = ffi.new(_HOLDS, count)
        # The destructor is in place first, and is all C, so that no interrupt can leak the room.
        abort = functools.partial(lib.shmc_abort_batch, client, holds)
        self._abort_when_dropped = ffi.gc(ffi.cast("size_t", count), abort)
        status = require_count(
            lib.shmc_store_reserve(
                client, store, first, ffi.new(_VALUES, values), count, holds, taken
            )
        )
        self.first = first
        self.end: int = first + taken[0]
        #: Why the chunk at `end` was refused. None means that the next batch may start there.
        self.refusal: PutResult | None = _REFUSALS[status]
        #: Whether the refusal, which is then FULL, was the policy's choice and no lack of room.
        self.declined: bool = status == lib.SHMC_DECLINED
        base, offsets = pool.address, [holds[i].offset for i in range(taken[0])]
        #: The positions that must be written, and the address of each one's bytes.
        self.positions: list[int] = [first + i for i, offset in enumerate(offsets) if offset]
        self.addresses: list[int] = [base + offset for offset in offsets if offset]

    def commit(self, end: int | None = None) -> int:
        """Publish the chunks before position `end`, in order, and abort the others.

        Returns the position reached, which falls short if a clear, the pin timeout or the
        client's close overtook the batch.
        """
        end = self.end if end is None else max(self.first, min(end, self.end))
        done: int = lib.shmc_commit_batch(self._client, self.holds, end - self.first)
        self.abort()
        return self.first + done

    def abort(self) -> None:
        """Give back the room of every chunk that was not committed."""
        lib.shmc_abort_batch(self._client, self.holds, len(self.holds))

    def __enter__(self) -> ReservedBatch:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self.abort()
