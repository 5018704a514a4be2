"""A client of a pool, in one namespace."""

from __future__ import annotations

import json
import operator
import os
import sys
import threading
import weakref
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Future
from typing import Any

from shmcache._pool import tier_requests as tiers
from shmcache._pool.chunk import Pin, Reservation
from shmcache._pool.keys import HELD, RECORD, Key, held_form, pack_keys
from shmcache._pool.mapping import Pool
from shmcache._pool.native import (
    ANY_EPOCH,
    MAX_CHUNK,
    MISS,
    NULL,
    OK,
    PUT_RESULTS,
    error_for,
    ffi,
    lib,
    milliseconds,
    require_ok,
)
from shmcache._pool.stats import Stats
from shmcache._pool.tensor_meta import label_for_bytes, read_label
from shmcache._pool.values import Batch, Value, plain_fields
from shmcache.errors import PinExpired, PutRefused, PutResult

# The calls that take about a microsecond cannot afford to look these up, nor to call held_form
# for a key that needs no change.
_contains, _pin, _get, _put = lib.shmc_contains, lib.shmc_pin, lib.shmc_get, lib.shmc_put
_new, _HOLD = ffi.new, ffi.typeof("shmc_hold *")

_CLEAR_SWEEP_SECONDS = 0.05  # what is not freed by then is freed by the daemon or later stores


class Cache:
    """One attachment to a pool, from `attach` or `create`. Threads may share it."""

    def __init__(self, pool: Pool, namespace: str, name: str | None = None) -> None:
        if name is None:
            name = os.path.basename(sys.argv[0]).lstrip("-") if sys.argv else ""
            name = name if len(name) > 1 else "python"
        self._client = pool.new_client(namespace, name)
        self._mapping: Pool | None = pool
        self._namespace = namespace
        self._reservations: weakref.WeakSet[Reservation] = weakref.WeakSet()
        self._mutex = threading.Lock()

    # Reading

    def __contains__(self, key: Key) -> bool:
        if type(key) is not bytes or not 0 < (length := len(key)) <= HELD:
            key, length = held_form(key)
        found: int = _contains(self._client, key, length)
        if found < 0:
            raise error_for(found)
        return found == 1

    def lookup(self, keys: Sequence[Key], *, lease: float = 0.0) -> int:
        """How many leading keys are present. Marks them as used and keeps them for `lease` s."""
        packed = pack_keys(keys)
        lease_ms = milliseconds(lease, "lease")
        return _count(lib.shmc_lookup(self._client, packed, len(packed) // RECORD, lease_ms))

    def pin(self, key: Key, *, timeout: float | None = None) -> Pin:
        """Hold a chunk in place to read it with no copy. Raises `KeyError` on a miss."""
        held = key
        if type(key) is not bytes or not 0 < (length := len(key)) <= HELD:
            held, length = held_form(key)
        timeout_ms = 0 if timeout is None else max(milliseconds(timeout, "timeout"), 1)
        pin = Pin()
        pin._pool = pool = self._mapping or self._pool
        pin._client = client = self._client
        pin._hold = hold = _new(_HOLD)
        if status := _pin(client, held, length, timeout_ms, hold):
            raise KeyError(key) if status == MISS else error_for(status)
        start = hold.offset
        pin.data = pool.readable[start : start + hold.nbytes]
        return pin

    def get(self, key: Key) -> bytes | None:
        """A validated copy of the chunk, or None."""
        try:
            with self.pin(key) as pin:
                return bytes(pin.data)
        except (KeyError, PinExpired):
            return None

    def get_into(self, key: Key, out: Any) -> bool:
        """Copy the chunk into `out`. False is a miss, and `out` may then hold anything."""
        held = key
        if type(key) is not bytes or not 0 < (length := len(key)) <= HELD:
            held, length = held_form(key)
        if fields := plain_fields(out, True):
            data, nbytes, spans, label = fields
            status = _get(self._client, held, length, data, nbytes, spans, label)
        else:
            to = Value(out, writable=True)
            if to.device_parts is not None:
                return self._get_on_device(key, to)
            status = _get(self._client, held, length, *to.fields)
            if status == OK:
                to.finish()
        if status == OK:
            return True
        if status == lib.SHMC_MISMATCH:
            self._explain_mismatch(key, out)
        elif status < 0:
            raise error_for(status)
        return False

    def get_prefix(self, keys: Sequence[Key], outs: Iterable[Any]) -> int:
        """Copy each key's chunk into its out, in one call. Returns how many leading ones hit."""
        packed = pack_keys(keys := _as_list(keys))
        batch = Batch(outs, writable=True)
        if len(batch.sources) != len(keys):
            raise ValueError(f"there are {len(keys)} keys but {len(batch.sources)} places for them")
        if batch.on_device:
            hits = map(self.get_into, keys, batch.sources)
            return next((position for position, hit in enumerate(hits) if not hit), len(keys))
        culprit = ffi.new("size_t *")
        loaded = lib.shmc_get_prefix(self._client, packed, batch.array, len(keys), culprit)
        if loaded == lib.SHMC_MISMATCH:
            loaded = culprit[0]
            self._explain_mismatch(keys[loaded], batch.sources[loaded])
        batch.finish(_count(loaded))
        return int(loaded)

    def prefetch(self, keys: Sequence[Key], *, timeout: float = 5.0) -> Future[int]:
        """Bring a prefix up from the lower tiers, without waiting for them.

        Resolves within `timeout` seconds to how many leading keys are present.
        """
        return tiers.prefetch(self._pool, self._client, pack_keys(keys), timeout)

    # Writing

    def put(self, key: Key, value: Any, *, parent: Key | None = None) -> PutResult:
        """Store a chunk. Never overwrites, and never waits for space."""
        held = key
        if type(key) is not bytes or not 0 < (length := len(key)) <= HELD:
            held, length = held_form(key)
        above, above_length = (NULL, 0) if parent is None else held_form(parent)
        if not (fields := plain_fields(value, False)):
            since = self.epoch
            source = Value(value, writable=False)  # which copies a strided part, and takes time
            if source.device_parts is not None:
                return self._put_from_device(key, source, parent, since)
            if self.epoch != since:
                return PutResult.BUSY
            fields = source.fields
        data, nbytes, spans, label = fields
        if nbytes > MAX_CHUNK:
            raise _too_large(nbytes)
        status: int = _put(
            self._client, held, length, above, above_length, data, nbytes, spans, label
        )
        if status < 0:
            raise error_for(status)
        return PUT_RESULTS[status]

    def put_prefix(
        self,
        keys: Sequence[Key],
        values: Iterable[Any],
        *,
        start: int = 0,
        epoch: int | None = None,
    ) -> int:
        """Store `values[i]` under `keys[start + i]`, each as the child of the key before it.

        Stops at the first refusal. Returns how many leading keys are now present or being
        written. Give all the prompt's keys, also when storing a few: eviction learns from them.
        """
        since = self.epoch if epoch is None else _checked_epoch(epoch)
        packed = pack_keys(keys := _as_list(keys))
        batch = Batch(values, writable=False)
        count = len(batch.sources)
        if not 0 <= operator.index(start) <= len(keys) - count:
            raise ValueError(f"{count} values from position {start} do not fit {len(keys)} keys")
        if (largest := max([nbytes for _, nbytes, _, _ in batch.fields], default=0)) > MAX_CHUNK:
            raise _too_large(largest)

        def store(position: int, count: int) -> int:
            return _count(
                lib.shmc_put_prefix(
                    self._client, packed, len(keys), position, batch.array, count, since
                )
            )

        if not batch.on_device:
            return store(start, count)
        if store(start, 0) >= start:
            for position, value in enumerate(batch.sources, start):
                parent = keys[position - 1] if position else None
                source = Value(value, writable=False)
                if not self._put_from_device(keys[position], source, parent, since):
                    break
        return store(0, 0)

    def reserve(
        self,
        key: Key,
        nbytes: int,
        *,
        parent: Key | None = None,
        dtype: Any = None,
        shape: Sequence[int] | None = None,
        epoch: int | None = None,
    ) -> Reservation:
        """Take room for a chunk, to be written in place. Raises `PutRefused` if there is none."""
        if (nbytes := operator.index(nbytes)) < 0:
            raise ValueError(f"nbytes cannot be negative: {nbytes}")
        label = NULL if dtype is None and shape is None else label_for_bytes(nbytes, dtype, shape)
        since = ANY_EPOCH if epoch is None else _checked_epoch(epoch)
        return self._reserve(key, nbytes, parent, label, since)

    def delete(self, key: Key) -> bool:
        """Remove a chunk. Readers that have it pinned finish safely. False if it was absent."""
        pool, client = self._pool, self._client
        deleted = _count(lib.shmc_delete(client, *held_form(key))) == OK
        tiers.follow_delete(pool, client, pack_keys([key]))
        return deleted

    def clear(self) -> None:
        """Empty this namespace at once. A store begun before this never becomes visible."""
        pool, client = self._pool, self._client
        require_ok(lib.shmc_clear(client))
        tiers.follow_clear(pool, self._namespace)
        pool.sweep(_CLEAR_SWEEP_SECONDS, client)

    # The client itself

    @property
    def epoch(self) -> int:
        """A number that `clear` changes. A store given an older one never becomes visible."""
        return _count(lib.shmc_epoch(self._client))

    @property
    def closed(self) -> bool:
        return bool(lib.shmc_usable(self._client) != OK)

    def describe(self, fields: Mapping[str, str]) -> None:
        """Note what this namespace stands for, so that stats can show how two differ."""
        if not all(isinstance(text, str) for pair in fields.items() for text in pair):
            raise TypeError("the fields' names and values must be str")
        notes = json.dumps(dict(fields), separators=(",", ":")).encode()
        if len(notes) >= lib.SHMC_NAMESPACE_NOTES:
            raise ValueError(f"the fields take {len(notes)} bytes as JSON, but 2047 is the most")
        require_ok(lib.shmc_describe(self._client, notes))

    def replaced(self) -> bool:
        """Has the pool been destroyed or replaced? This client still works, but shares no more."""
        return self._pool.replaced()

    def stats(self) -> Stats:
        return self._pool.stats()

    def close(self) -> None:
        """Detach. Open reservations end; pins hold until they are released or time out."""
        client = self._client
        if lib.shmc_usable(client) == OK:
            lib.shmc_retire(client)
            with self._mutex:
                reservations = list(self._reservations)
            for reservation in reservations:
                reservation._orphan()
        # Calls under way hold their own references, so nothing is freed beneath them.
        self._client, self._mapping = NULL, None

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
        require_ok(lib.shmc_usable(self._client) if pool else lib.SHMC_CLOSED)
        assert pool
        return pool

    def _reserve(
        self, key: Key, nbytes: int, parent: Key | None, label: Any, epoch: int
    ) -> Reservation:
        if nbytes > MAX_CHUNK:
            raise _too_large(nbytes)
        pool, client, hold = self._pool, self._client, _new(_HOLD)
        above = (NULL, 0) if parent is None else held_form(parent)
        if status := _count(
            lib.shmc_reserve(client, *held_form(key), *above, nbytes, label, epoch, hold)
        ):
            raise PutRefused(PUT_RESULTS[status])
        reservation = Reservation(pool, client, hold)
        with self._mutex:
            self._reservations.add(reservation)
        return reservation

    def _note_device(self, registered_bytes: int, failures: int) -> None:
        require_ok(lib.shmc_note_device(self._client, registered_bytes, failures, b""))

    def _put_from_device(
        self, key: Key, source: Value, parent: Key | None, epoch: int
    ) -> PutResult:
        from shmcache._device import tensors

        try:
            reservation = self._reserve(key, source.nbytes, parent, source.label, epoch)
        except PutRefused as refusal:
            return refusal.result
        value = source.source
        with reservation:
            tensors.write(self, reservation, value if isinstance(value, list | tuple) else [value])
        return PutResult.STORED if reservation.commit() else PutResult.BUSY

    def _get_on_device(self, key: Key, out: Value) -> bool:
        from shmcache._device import tensors

        try:
            with self.pin(key) as pin:
                _require_match(pin, out)
                tensors.read(self, pin, out.device_parts or [out.source])
        except (KeyError, PinExpired):
            return False
        return True

    def _explain_mismatch(self, key: Key, out: Any) -> None:
        """Raise the error, unless the chunk has gone since, which makes it a miss."""
        try:
            with self.pin(key) as pin:
                _require_match(pin, Value(out, writable=True))
        except (KeyError, PinExpired):
            return


def _require_match(pin: Pin, out: Value) -> None:
    wanted = None if out.label is NULL else read_label(ffi.buffer(out.label)[:], out.nbytes)[0]
    if wanted and pin.dtype and wanted != pin.dtype:
        raise ValueError(f"the chunk's dtype is {pin.dtype}, but the destination's is {wanted}")
    if len(pin.data) != out.nbytes:
        raise ValueError(
            f"the chunk's size is {len(pin.data)} bytes, but the destination's is {out.nbytes}"
        )


def _as_list(keys: Sequence[Key]) -> Sequence[Key]:
    return keys if isinstance(keys, list | tuple | str | bytes) else list(keys)


def _count(result: int) -> int:
    if result < 0:
        raise error_for(result)
    return result


def _checked_epoch(epoch: int) -> int:
    if not 0 <= operator.index(epoch) < 2**32:
        raise ValueError(f"epoch must be a value of cache.epoch, not {epoch}")
    return int(epoch)


def _too_large(nbytes: int) -> ValueError:
    return ValueError(f"a chunk may be up to 1 GiB, not {nbytes} bytes; use fewer tokens a chunk")
