"""Telling the eviction policy how a prefix is used. Keys come from `pack_keys`."""

from __future__ import annotations

import enum
from typing import Any

from shmcache._pool.keys import PACKED_KEY_BYTES, Key, held_form
from shmcache._pool.native import lib, milliseconds, require_count, require_ok

FINISH_REASONS = ("stop", "tool_calls", "length")


class Usage(enum.IntEnum):
    """What a client says about a prefix. Any store but a plain one may be declined."""

    PLAIN = lib.SHMC_PLAIN
    #: A running request holds its own copy, and will store what is missing when it ends.
    IN_USE = lib.SHMC_IN_USE
    ENDED = lib.SHMC_ENDED
    ENDED_IN_TOOL_CALL = lib.SHMC_ENDED_IN_TOOL_CALL

    @classmethod
    def ended(cls, finish_reason: str | None) -> Usage:
        """The usage after a request that finished for this reason. None is an unknown reason."""
        if finish_reason is not None and not isinstance(finish_reason, str):
            raise TypeError(f"finish_reason must be a str or None, not {finish_reason!r}")
        return cls.ENDED_IN_TOOL_CALL if finish_reason == "tool_calls" else cls.ENDED


def find(client: Any, keys: bytes) -> int:
    """How many leading keys are present. Nothing is marked or counted."""
    return require_count(lib.shmc_find_prefix(client, keys, len(keys) // PACKED_KEY_BYTES))


def find_last(client: Any, keys: bytes) -> int:
    """One more than the position of the last key that is present, or 0."""
    return require_count(lib.shmc_find_last(client, keys, len(keys) // PACKED_KEY_BYTES))


def discard(client: Any, key: Key) -> None:
    """Evict a chunk now, if the pool has it."""
    require_count(lib.shmc_discard(client, *held_form(key)))


def mark(client: Any, keys: bytes, usage: Usage, lease: float = 0.0) -> int:
    """Mark and lease the leading keys that are present, and return how many they are."""
    lease_ms = milliseconds(lease, "lease")
    return require_count(
        lib.shmc_mark_prefix(client, keys, len(keys) // PACKED_KEY_BYTES, lease_ms, usage)
    )


def begin(client: Any, keys: bytes, lease: float = 0.0) -> int:
    """A lookup, counted as any other, that marks the prefix as in use."""
    lease_ms = milliseconds(lease, "lease")
    return require_count(
        lib.shmc_begin_prefix(client, keys, len(keys) // PACKED_KEY_BYTES, lease_ms)
    )


def end_lease(client: Any, keys: bytes, within: float) -> None:
    """End the leases on these chunks that have at most `within` seconds left."""
    within_ms = milliseconds(within, "within")
    require_ok(lib.shmc_end_lease(client, keys, len(keys) // PACKED_KEY_BYTES, within_ms))


def count_lookup(client: Any, hits: int, misses: int, evicted: int = 0) -> None:
    """Add to the counters of lookups. `evicted` of the misses were of recently evicted chunks."""
    if hits < 0 or not 0 <= evicted <= misses:
        raise ValueError(f"cannot count {hits} hits and {misses} misses, {evicted} of them evicted")
    require_ok(lib.shmc_count_lookup(client, hits, misses, evicted))


def has_room(client: Any, nbytes: int, tenant: int) -> bool:
    """Whether the pool, the namespace's quota and the tenant's have this many bytes free."""
    return bool(require_count(lib.shmc_tenant_has_room(client, tenant, nbytes)))
