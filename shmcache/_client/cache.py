"""A client of a pool, in one namespace."""

from __future__ import annotations

import operator
import os
import sys
import weakref
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Future

from shmcache._client import copies
from shmcache._pool import calls, prefix_usage, tenants
from shmcache._pool.chunk import Pin, Reservation, attachment_of
from shmcache._pool.extension import ClientBase
from shmcache._pool.keys import PACKED_KEY_BYTES, Key, list_keys, pack_keys
from shmcache._pool.mapping import Pool
from shmcache._pool.prefix_usage import Usage
from shmcache._pool.stats import Stats
from shmcache._pool.tenants import NO_ORIGIN, Origin, Owner, tenant_of
from shmcache._pool.tensor_meta import DType, label_for_bytes
from shmcache._pool.tier import requests as tier_requests
from shmcache._pool.values import Value
from shmcache.errors import PinExpired, PutResult


@calls.with_shortcuts
class Cache(ClientBase):
    """One attachment to a pool, in one namespace. `attach` and `create` return one.

    Threads may share it, but it does not cross a fork or a pickle. `key in cache` says whether a
    key is present, and changes nothing. Every call raises `TypeError` or `ValueError` for a bad
    key, and `CacheClosed` after `close`. Leaving a `with` block closes the cache.

    An exception from a signal handler may end a call with all, some or none of its work done. What
    the call held is freed at the latest when the exception and its traceback are gone. A `Pin` that
    was returned, but whose `with` block had not begun, holds its chunk until it times out.
    """

    def __init__(self, pool: Pool, namespace: str, name: str | None = None) -> None:
        if name is None:
            name = os.path.basename(sys.argv[0]).lstrip("-") if sys.argv else ""
            name = name if len(name) > 1 else "python"
        self._mapping: Pool | None = pool
        self._namespace = namespace
        # Every operation on this set is atomic, so there is no lock for a signal handler to meet.
        self._reservations: set[weakref.ref[Reservation]] = set()
        self._set_attachment(attachment_of(pool, pool.new_client(namespace, name)))

    # Reading

    def lookup(
        self, keys: Sequence[Key], *, lease: float = 0.0, tenant: str | bytes | None = None
    ) -> int:
        """Return how many leading keys are present, and mark those chunks as used.

        A chunk that was found may be gone when it is read. Treat that as a miss.

        Args:
            keys: All the keys of one prompt, in order. Eviction learns from them.
            lease: Seconds for which to keep the chunks, up to the pool's pin timeout.
            tenant: The salt of the tenant towards whose hit ratio this lookup counts.
        """
        found = calls.lookup(self._client, packed := pack_keys(keys), lease)
        return found if tenant is None else self._count_for(tenant, packed, found)

    def pin(self, key: Key, *, timeout: float | None = None) -> Pin:
        """Hold a chunk in place, to read it with no copy.

        Args:
            key: The chunk's key.
            timeout: Seconds after which the chunk may be evicted even if it was not released.
                The default, and the most, is the pool's pin timeout.

        Raises:
            KeyError: The key is not present.

        Example:
            >>> with cache.pin(key) as pin:  # raises PinExpired if the read took too long
            ...     total = pin.numpy().sum()
        """
        return self._pin(key, calls.pin_timeout_ms(timeout))

    def get(self, key: Key) -> bytes | None:
        """Return a validated copy of the chunk, or None for a miss."""
        try:
            with self._pin(key) as pin:
                return pin._copy()
        except (KeyError, PinExpired):
            return None

    def get_into(self, key: Key, out: Value) -> bool:
        """Copy the chunk into `out`, which must have the chunk's size, and its dtype if any.

        Returns:
            True for a hit. After a miss, `out` may hold anything.

        Raises:
            TypeError: `out` is read-only, or is not a value.
            ValueError: The size or the dtype of `out` is not the chunk's.
        """
        return copies.get(self._pool, self._client, key, out)

    def get_prefix(self, keys: Sequence[Key], outs: Iterable[Value]) -> int:
        """Copy each key's chunk into its destination, as `get_into` does, up to the first miss.

        Args:
            keys: The keys to read.
            outs: One destination for each key. A list is filled in large batches. A generator is
                resumed only after its last destination was filled, so it may reuse one buffer.

        Returns:
            How many leading keys hit. The other destinations may hold anything.

        Raises:
            ValueError: The number of destinations is wrong, or one does not match its chunk.
        """
        return copies.get_prefix(self._pool, self._client, list_keys(keys), outs)

    def prefetch(self, keys: Sequence[Key], *, timeout: float = 5.0) -> Future[int]:
        """Bring a prefix up from the disk and remote tiers, without waiting for them.

        Returns:
            A future that resolves within `timeout` seconds to how many leading keys are present.
            It never raises. With no tier or no daemon it is resolved already, and `close` resolves
            it with 0. Cancelling it stops the loading. Its callbacks run on a shared thread, so
            they must not block.
        """
        return tier_requests.prefetch(self._pool, self._client, pack_keys(keys), timeout)

    # Writing

    def put(
        self,
        key: Key,
        value: Value,
        *,
        parent: Key | None = None,
        tenant: str | bytes | None = None,
    ) -> PutResult:
        """Store a chunk. This never overwrites one, and never waits for space.

        Args:
            key: The chunk's key.
            value: Up to 1 GiB. One array or tensor keeps its dtype and shape.
            parent: The key of the chunk before this one, which then is not evicted before it.
            tenant: The salt of the tenant that the chunk belongs to. It does not become part of the
                key, so give `prefix_keys` the salt too.

        Returns:
            How the store ended. The result is true if the key is present or being written.

        Raises:
            TypeError: `value` is not a value.
            ValueError: It is too large, or has more than 6 dimensions.
        """
        return copies.put(self._pool, self._client, key, parent, value, Owner(tenant_of(tenant)))

    def put_prefix(
        self,
        keys: Sequence[Key],
        values: Iterable[Value],
        *,
        start: int = 0,
        epoch: int | None = None,
        tenant: str | bytes | None = None,
    ) -> int:
        """Store `values[i]` under `keys[start + i]`, each as the child of the key before it.

        Args:
            keys: All the keys of one prompt, also when only a few are stored. Eviction learns
                from them.
            values: A list is stored in large batches. A generator is resumed only after its last
                value was copied, so it may refill one buffer.
            start: The position of the first value.
            epoch: The cache's `epoch` from before the values were computed. If the namespace or
                the tenant has been cleared since, nothing is stored.
            tenant: As for `put`.

        Returns:
            How many leading keys are now present or being written. The store stops at the first
            refusal, and the count is below `start` if an earlier chunk is gone.

        Raises:
            ValueError: There are more values than keys. As after any error, none is kept.

        Example:
            >>> found = cache.lookup(keys)
            >>> cache.put_prefix(keys, chunks[found:], start=found)
        """
        return self._put_prefix(keys, values, start, epoch, Usage.PLAIN, tenant)

    def reserve(
        self,
        key: Key,
        nbytes: int,
        *,
        parent: Key | None = None,
        dtype: DType | None = None,
        shape: Sequence[int] | None = None,
        epoch: int | None = None,
        tenant: str | bytes | None = None,
    ) -> Reservation:
        """Take room for a chunk, to write it in place and commit it within the pin timeout.

        Args:
            key: The chunk's key.
            nbytes: The chunk's size, up to 1 GiB.
            parent: As for `put`.
            dtype: What the bytes hold, which is stored with them.
            shape: The shape to store. By default, the chunk is flat.
            epoch: As for `put_prefix`.
            tenant: As for `put`.

        Raises:
            PutRefused: There is no room, or the key exists. Its `result` says which.
            ValueError: `nbytes` is out of range, or does not match the dtype and shape.

        Example:
            >>> with cache.reserve(key, 4096) as reservation:
            ...     file.readinto(reservation.data)
        """
        if (nbytes := operator.index(nbytes)) < 0:
            raise ValueError(f"nbytes cannot be negative: {nbytes}")
        label = None if dtype is None and shape is None else label_for_bytes(nbytes, dtype, shape)
        since = None if epoch is None else _checked_epoch(epoch)
        origin = Origin(tenant_of(tenant))
        return calls.reserve(
            self._pool, self._client, key, parent, nbytes, label, since, self._reservations, origin
        )

    def delete(self, key: Key) -> bool:
        """Remove a chunk from the pool and the tiers. Readers that have it pinned finish safely.

        Returns:
            False if the pool did not have it.

        Raises:
            PoolBusy: A process was stopped while it moved this chunk, which may therefore stay.
        """
        found = calls.delete(self._pool, self._client, [key])
        if successor := self._pool.unreached_successor():
            found += calls.delete(successor, successor.new_client(self._namespace, "delete"), [key])
        return found > 0

    def clear(self) -> None:
        """Empty this namespace, in every tier. A store begun before this never becomes visible."""
        self._pool.clear(self._namespace, client=self._client)

    def clear_tenant(self, tenant: str | bytes) -> None:
        """Like `clear`, for the chunks of the tenant that has this salt, in every namespace."""
        self._pool.clear_tenant(tenants.required_tenant(tenant), client=self._client)

    def retain(self, keys: Sequence[Key], seconds: float) -> int:
        """Make a prefix among the last to be evicted, for up to a day. 0 seconds ends that.

        Returns:
            How many leading chunks are retained. They may fill half of the pool or of a quota.
        """
        if seconds == 0:
            tenants.end_retention(self._client, pack_keys(keys), tenants.MAX_RETENTION)
        return tenants.retain(self._client, pack_keys(keys), seconds)

    # Requests that hold their own copy of a prefix

    def begin_prefix(
        self, keys: Sequence[Key], *, lease: float = 0.0, tenant: str | bytes | None = None
    ) -> int:
        """Do a `lookup`, and say that a running request now holds its own copy of this prefix.

        Once the lease is over, these chunks are evicted more readily. That lasts until
        `end_prefix` or a plain `lookup`, or for the pool's pin timeout. Call again to renew it.

        Returns:
            How many leading keys are present.
        """
        found = prefix_usage.begin(self._client, packed := pack_keys(keys), lease)
        return found if tenant is None else self._count_for(tenant, packed, found)

    def end_prefix(
        self,
        keys: Sequence[Key],
        values: Iterable[Value] = (),
        *,
        start: int = 0,
        finish_reason: str | None = None,
        epoch: int | None = None,
        tenant: str | bytes | None = None,
    ) -> int:
        """Say that a request has ended, and offer the chunks that the pool lacks.

        The arguments, the result and the errors are those of `put_prefix`. But a full pool may
        decline chunks that are worth less than those they would evict. Pass all the prompt's
        values, since chunks that hit may have been evicted while the request ran.

        Args:
            finish_reason: "stop", "tool_calls" or "length". Any other counts as unknown.
        """
        return self._put_prefix(keys, values, start, epoch, Usage.ended(finish_reason), tenant)

    # The client itself

    @property
    def epoch(self) -> int:
        """A number that every clear changes, by which a store is ordered against clears."""
        return calls.epoch(self._client)

    @property
    def closed(self) -> bool:
        """Whether the cache was closed, or belongs to the parent of this forked process."""
        return not calls.is_usable(self._client)

    def describe(self, fields: Mapping[str, str]) -> None:
        """Record what this namespace stands for, so that stats can show how two of them differ.

        Raises:
            TypeError: A name or a value is not a str.
            ValueError: The fields take 2 KiB or more as JSON.
        """
        if not all(isinstance(text, str) for pair in fields.items() for text in pair):
            raise TypeError("the fields' names and values must be str")
        calls.describe(self._client, self._namespace, fields)

    def replaced(self) -> bool:
        """Return whether the pool was destroyed, replaced or resized.

        If it was, this client still works, but shares with no new client. Attach again. Until then,
        the daemon passes this client's clears and deletes on to a resized pool.
        """
        return self._pool.replaced()

    def stats(self) -> Stats:
        """Return the state and the counters of the whole pool. This visits every chunk."""
        return self._pool.stats()

    def close(self) -> None:
        """Detach from the pool. This may be called again, and from a signal handler.

        Open reservations end. Pins hold until they are released or time out. A call that is under
        way finishes, or raises `ShmCacheError`.
        """
        calls.retire(self._client)
        for reference in self._reservations.copy():
            if reservation := reference():
                reservation._orphan()
        self._set_attachment(calls.DETACHED)
        self._mapping = None

    def __enter__(self) -> Cache:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        where = f"in pool {self._mapping.name!r}" if self._mapping else "closed"
        return f"<shmcache.Cache {self._namespace!r} {where}>"

    def __reduce__(self) -> str:
        raise TypeError("a Cache cannot be pickled; call shmcache.attach() in each process")

    @property
    def _pool(self) -> Pool:
        pool = self._mapping
        calls.require_usable(self._client)
        assert pool, "close() drops the client before the mapping"
        return pool

    def _put_prefix(
        self,
        keys: Sequence[Key],
        values: Iterable[Value],
        start: int,
        epoch: int | None,
        usage: Usage,
        tenant: str | bytes | None,
    ) -> int:
        since = self.epoch if epoch is None else _checked_epoch(epoch)
        origin = NO_ORIGIN if tenant is None else Origin(tenant_of(tenant))
        return copies.put_prefix(
            self._pool, self._client, list_keys(keys), values, start, since, usage, origin
        )

    def _count_for(self, tenant: str | bytes, keys: bytes, found: int) -> int:
        missed = len(keys) // PACKED_KEY_BYTES - found
        tenants.count_lookup(self._client, tenant_of(tenant), found, missed)
        return found


def _checked_epoch(epoch: int) -> int:
    if not 0 <= operator.index(epoch) < 2**63:
        raise ValueError(f"epoch must be a value of cache.epoch, not {epoch}")
    return int(epoch)
