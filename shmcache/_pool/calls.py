"""The calls that a client makes on its pool through cffi, with C's codes turned into errors.

`client` is always a handle from `Pool.new_client`, and `keys` come from `pack_keys`.
"""

from __future__ import annotations

import inspect
import json
import weakref
from collections.abc import Mapping
from typing import Any, TypeVar

from shmcache._pool import quotas
from shmcache._pool.chunk import Pin, Reservation, adopt_pin, adopt_reservation
from shmcache._pool.extension import ClientBase, make_shortcut
from shmcache._pool.keys import PACKED_KEY_BYTES, Key, held_form, pack_keys
from shmcache._pool.mapping import Pool
from shmcache._pool.native import (
    ANY_EPOCH,
    MAX_CHUNK,
    NULL,
    OK,
    PUT_RESULTS,
    error_for,
    ffi,
    lib,
    milliseconds,
    require_count,
    require_ok,
)
from shmcache._pool.tenants import NO_ORIGIN, Origin
from shmcache._pool.tier.requests import follow_delete
from shmcache._pool.values import Batch, Fields
from shmcache.errors import PutRefused, PutResult

ClientType = TypeVar("ClientType", bound=type[ClientBase])

_ERASE_SECONDS = 0.005  # How long a delete spends on erasing, in a pool that has no daemon.

#: The attachment of a client that is closed.
DETACHED = (0, 0, NULL, None)


class Mismatch(Exception):
    """The destination at `position` does not have its chunk's size or dtype."""

    def __init__(self, position: int) -> None:
        self.position = position


def with_shortcuts(cls: ClientType) -> ClientType:
    """Put a shortcut in C in front of the class's hottest methods. See src_c/python/client.c."""
    for name in ("pin", "get_into", "put"):
        method = getattr(cls, name)
        _, *parameters = inspect.signature(method).parameters.values()
        plain = inspect.Signature([each.replace(annotation=each.empty) for each in parameters])
        # This first line is how a function in C declares its signature.
        docstring = f"{name}($self, {str(plain)[1:]}\n--\n\n{inspect.getdoc(method)}"
        setattr(cls, name, make_shortcut(cls, name, method, docstring))
    return cls


def is_usable(client: Any) -> bool:
    return bool(lib.shmc_usable(client) == OK)


def require_usable(client: Any) -> None:
    require_ok(lib.shmc_usable(client))


def retire(client: Any) -> None:
    """Refuse all new work. The client detaches when the last reference to it goes."""
    lib.shmc_retire(client)


def epoch(client: Any) -> int:
    return require_count(lib.shmc_epoch(client))


def describe(client: Any, namespace: str, fields: Mapping[str, str]) -> None:
    description = json.dumps(dict(fields), separators=(",", ":")).encode()
    if len(description) >= lib.SHMC_NAMESPACE_DESCRIPTION:
        raise ValueError(f"the fields take {len(description)} bytes as JSON, but 2047 is the most")
    require_ok(lib.shmc_describe(client, description))
    # The daemon does this too, but the quota must hold from the first store, and with no daemon.
    quotas.apply_by_model(client, namespace, fields)


def lookup(client: Any, keys: bytes, lease: float) -> int:
    lease_ms = milliseconds(lease, "lease")
    return require_count(lib.shmc_lookup(client, keys, len(keys) // PACKED_KEY_BYTES, lease_ms))


def pin_timeout_ms(timeout: float | None) -> int:
    """Return a pin's timeout for C, where 0 stands for the pool's own."""
    return 0 if timeout is None else max(milliseconds(timeout, "timeout"), 1)


def pin(pool: Pool, client: Any, key: Key) -> Pin | None:
    hold = ffi.new("shmc_hold *")
    pinned = adopt_pin(pool, client, hold)
    return pinned if require_count(lib.shmc_pin(client, *held_form(key), 0, hold)) == OK else None


def get(client: Any, key: Key, out: Fields) -> bool:
    status = lib.shmc_get(client, *held_form(key), *out)
    if status == lib.SHMC_MISMATCH:
        raise Mismatch(0)
    return require_count(status) == OK


def get_prefix(client: Any, keys: bytes, outs: Batch) -> int:
    culprit = ffi.new("size_t *")
    loaded = lib.shmc_get_prefix(client, keys, outs.array, len(outs.fields), culprit)
    if loaded == lib.SHMC_MISMATCH:
        raise Mismatch(culprit[0])
    return require_count(loaded)


def put(
    client: Any, key: Key, parent: Key | None, value: Fields, since: int, origin: Origin
) -> PutResult:
    require_storable(value[1])
    status = lib.shmc_put_in_epoch(
        client, *held_form(key), *_parent(parent), *value, since, [origin]
    )
    return PUT_RESULTS[require_count(status)]


def reserve(
    pool: Pool,
    client: Any,
    key: Key,
    parent: Key | None,
    nbytes: int,
    label: bytes | None,
    since: int | None,
    registry: set[weakref.ref[Reservation]] | None = None,
    origin: Origin = NO_ORIGIN,
) -> Reservation:
    """Return a new reservation. The registry refers to it for as long as it lives."""
    require_storable(nbytes)
    hold = ffi.new("shmc_hold *")
    reservation = adopt_reservation(pool, client, hold)
    chunk = nbytes, label or NULL, ANY_EPOCH if since is None else since, [origin]
    try:
        status = lib.shmc_reserve_for(client, *held_form(key), *_parent(parent), *chunk, hold)
        if require_count(status) != OK:
            raise PutRefused(PUT_RESULTS[status])
        if registry is not None:
            registry.add(weakref.ref(reservation, registry.discard))
        return reservation
    except BaseException:
        reservation.abort()  # A traceback can keep this frame, and so the room, for a long time.
        raise


def fill(address: int, value: Fields) -> None:
    """Copy a value in host memory into the reserved bytes at `address`."""
    lib.copy_batch([ffi.cast("uint8_t *", address)], [value], 1, lib.INTO_POOL)


def delete(pool: Pool, client: Any, keys: list[Key]) -> int:
    """Remove chunks from the pool and from the tiers. Return how many the pool had."""
    statuses = [require_count(lib.shmc_delete(client, *held_form(key))) for key in keys]
    pool.erase_unless_daemon_does(client, _ERASE_SECONDS)
    follow_delete(pool, client, pack_keys(keys))
    if lib.SHMC_BUSY in statuses:  # A stopped client is moving the chunk, which may come back.
        raise error_for(lib.SHMC_BUSY)
    return statuses.count(OK)


def require_storable(nbytes: int) -> None:
    if nbytes > MAX_CHUNK:
        raise ValueError(
            f"a chunk may be up to 1 GiB, not {nbytes} bytes; use fewer tokens a chunk"
        )


def _parent(parent: Key | None) -> tuple[Any, int]:
    return (NULL, 0) if parent is None else held_form(parent)
