"""Copying between chunks and values of any kind: strided, in parts, on a GPU or from a generator.

`client` is always the cffi handle of a client of `pool`.
"""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Iterable
from typing import Any

import numpy as np

from shmcache._pool import calls
from shmcache._pool.chunk import Pin
from shmcache._pool.keys import Key, pack_keys
from shmcache._pool.mapping import Pool
from shmcache._pool.prefix_store import PrefixStore
from shmcache._pool.prefix_usage import Usage
from shmcache._pool.tenants import Origin, Owner, with_purges
from shmcache._pool.tensor_meta import read_label
from shmcache._pool.values import Batch, PreparedValue, Value, is_tensor, plain_fields
from shmcache.errors import PinExpired, PutRefused, PutResult


def get(pool: Pool, client: Any, key: Key, out: Value) -> bool:
    if fields := plain_fields(out, True):
        prepared = None
    else:
        prepared = PreparedValue(out, writable=True)
        if prepared.device_parts is not None:
            return _get_to_device(pool, client, key, prepared)
        fields = prepared.fields
    try:
        hit = calls.get(client, key, fields)
    except calls.Mismatch:
        _explain_mismatch(pool, client, key, out)
        return False
    if hit and prepared:
        prepared.finish()
    return hit


def get_prefix(pool: Pool, client: Any, keys: list[Key], outs: Iterable[Value]) -> int:
    packed = pack_keys(keys)
    if _exist_together(outs):
        batch = Batch(outs, writable=True)
        outs = batch.sources
        if len(outs) != len(keys):
            raise _wrong_count(keys, len(outs))
        if not batch.on_device:
            try:
                loaded = calls.get_prefix(client, packed, batch)
            except calls.Mismatch as mismatch:
                loaded = mismatch.position
                _explain_mismatch(pool, client, keys[loaded], outs[loaded])
            batch.finish(loaded)
            return loaded
    # A generator may use the last destination when it is resumed, so a miss must not resume it.
    loaded = 0
    for out in outs:
        if loaded == len(keys):
            raise _wrong_count(keys, "more")
        if not get(pool, client, keys[loaded], out):
            return loaded
        loaded += 1
    if loaded < len(keys):
        raise _wrong_count(keys, loaded)
    return loaded


def put(
    pool: Pool, client: Any, key: Key, parent: Key | None, value: Value, owner: Owner
) -> PutResult:
    # Gathering a value takes time, and a clear may come meanwhile.
    epoch, origin = with_purges(pool.id, calls.epoch(client), owner.purges), Origin(owner.tenant)
    if fields := plain_fields(value, False):
        return calls.put(client, key, parent, fields, epoch, origin)
    prepared = PreparedValue(value, writable=False)
    if prepared.device_parts is None:
        return calls.put(client, key, parent, prepared.fields, epoch, origin)
    try:
        with calls.reserve(
            pool, client, key, parent, prepared.nbytes, prepared.label_bytes, epoch, origin=origin
        ) as reservation:
            _copy_on_device(pool, client, reservation._address, prepared, to_pool=True)
    except PutRefused as refusal:
        return refusal.result
    return PutResult.STORED if reservation.commit() else PutResult.BUSY


def put_prefix(
    pool: Pool,
    client: Any,
    keys: list[Key],
    values: Iterable[Value],
    start: int,
    epoch: int,
    usage: Usage,
    origin: Origin,
) -> int:
    packed = pack_keys(keys)
    batch = Batch(values, writable=False) if _exist_together(values) else None
    _require_fit(keys, start, len(batch.sources) if batch else 0)
    if batch:
        calls.require_storable(max((fields[1] for fields in batch.fields), default=0))
    store = PrefixStore(pool, client, packed, start=start, epoch=epoch, usage=usage, origin=origin)
    if batch and not batch.on_device:
        return store.copy(batch)
    stored: list[Key] = []
    try:
        _put_one_by_one(pool, client, store, keys, values, stored)
    except Exception:
        # The call failed as a whole. With too many values, none may be under its own key.
        if calls.is_usable(client):
            calls.delete(pool, client, stored[::-1])
        raise
    return store.count()


def _put_one_by_one(
    pool: Pool,
    client: Any,
    store: PrefixStore,
    keys: list[Key],
    values: Iterable[Value],
    stored: list[Key],
) -> None:
    """Store each value before asking for the next one, and add its key to `stored`."""
    refused = False
    for position, value in enumerate(values, store.start):
        _require_fit(keys, store.start, position - store.start + 1)
        prepared = PreparedValue(value, writable=False)
        calls.require_storable(prepared.nbytes)
        if refused:
            continue  # the remaining values must still be counted
        with store.reserve(position, 1, prepared.nbytes, prepared.label_bytes) as reserved:
            for address in reserved.addresses:
                if prepared.device_parts is None:
                    calls.fill(address, prepared.fields)
                else:
                    _copy_on_device(pool, client, address, prepared, to_pool=True)
            refused = reserved.commit() == position
        if reserved.addresses and not refused:
            stored.append(keys[position])


def _exist_together(values: Iterable[Value]) -> bool:
    """Return whether the items are all valid at once. An iterator may reuse one buffer."""
    return type(values) in (list, tuple, np.ndarray) or is_tensor(values)


def _require_fit(keys: list[Key], start: int, count: int) -> None:
    if not 0 <= operator.index(start) <= len(keys) - count:
        raise ValueError(f"{count} values from position {start} do not fit {len(keys)} keys")


def _wrong_count(keys: list[Key], places: int | str) -> ValueError:
    return ValueError(f"there are {len(keys)} keys but {places} places for them")


def _get_to_device(pool: Pool, client: Any, key: Key, out: PreparedValue) -> bool:
    if (pin := calls.pin(pool, client, key)) is None:
        return False
    try:
        with pin:
            _require_match(pin, out)
            _copy_on_device(pool, client, pin._address, out, to_pool=False)
    except PinExpired:
        return False
    return True


def _copy_on_device(
    pool: Pool, client: Any, address: int, value: PreparedValue, *, to_pool: bool
) -> None:
    from shmcache._device.tensors import copy_parts  # it imports torch

    copy_parts(pool, client, address, value.nbytes, value.device_parts or [], to_pool=to_pool)


def _explain_mismatch(pool: Pool, client: Any, key: Key, out: Value) -> None:
    """Raise the error, unless the chunk has gone since, which makes it a miss."""
    if pin := calls.pin(pool, client, key):
        with contextlib.suppress(PinExpired), pin:
            _require_match(pin, PreparedValue(out, writable=True))


def _require_match(pin: Pin, out: PreparedValue) -> None:
    label = out.label_bytes
    wanted = label and read_label(label, out.nbytes)[0]
    if wanted and pin.dtype and wanted != pin.dtype:
        raise ValueError(f"the chunk's dtype is {pin.dtype}, but the destination's is {wanted}")
    if len(pin.data) != out.nbytes:
        raise ValueError(
            f"the chunk's size is {len(pin.data)} bytes, but the destination's is {out.nbytes}"
        )
