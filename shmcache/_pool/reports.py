"""What a client tells the pool about its device and its requests, for stats to show."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from shmcache._pool.keys import PACKED_KEY_BYTES, Key, pack_keys
from shmcache._pool.native import ffi, lib, require_count, require_ok

_METHOD_BYTES = 8


def note_device(client: Any, registered_bytes: int, failures: int, method: str) -> None:
    """Record how `client` copies KV: host, batch, kernel, torch, none, or "" for no copies.

    Any method but host also means that DMA may briefly outlive the client, so its reservations
    are kept for a moment after its death.
    """
    if method and not (method.isascii() and method.isalnum() and len(method) <= _METHOD_BYTES):
        raise ValueError(f"a copy method is 1 to {_METHOD_BYTES} ASCII letters, not {method!r}")
    require_ok(lib.shmc_note_device(client, registered_bytes, failures, method.encode()))


def add_tokens(client: Any, counts: Sequence[int]) -> None:
    """Add to the counters of `TokenStats`, in the order of its fields from `served` on."""
    require_ok(lib.shmc_report_tokens(client, ffi.new("shmc_tokens *", counts)))


def count_evicted(client: Any, keys: Sequence[Key]) -> int:
    packed = pack_keys(keys)
    return require_count(lib.shmc_count_evicted(client, packed, len(packed) // PACKED_KEY_BYTES))
