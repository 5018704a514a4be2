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


def add_tokens(client: Any, counts: Sequence[int], seconds_saved: float) -> None:
    """Add to the counters of `TokenStats`, in the order of its fields from `served` on."""
    tokens = ffi.new("shmc_tokens *", [*counts, round(seconds_saved * 1e6)])
    require_ok(lib.shmc_report_tokens(client, tokens))


def share_speed(client: Any, token_seconds: float) -> float:
    """Record a prefill's seconds for each token, unless they are 0. Returns the last recorded."""
    nanoseconds = min(round(token_seconds * 1e9), 2**32 - 1)
    return require_count(lib.shmc_share_speed(client, nanoseconds)) / 1e9


def note_seen(client: Any, keys: Sequence[Key]) -> None:
    require_ok(lib.shmc_note_seen(client, pack_keys(keys), len(keys)))


def find_last_seen(client: Any, keys: Sequence[Key]) -> int:
    return require_count(lib.shmc_find_last_seen(client, pack_keys(keys), len(keys)))


def count_evicted(client: Any, keys: Sequence[Key]) -> int:
    packed = pack_keys(keys)
    return require_count(lib.shmc_count_evicted(client, packed, len(packed) // PACKED_KEY_BYTES))
