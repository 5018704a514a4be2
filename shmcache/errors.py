"""The package's errors, and the results of a store. A miss or a full pool is not an error."""

from __future__ import annotations

import enum


class PutResult(enum.Enum):
    """How a store ended. The result is true if the key is now present or being written."""

    STORED = "stored"
    """The chunk was stored."""
    EXISTS = "exists"
    """The key is present already, or another client is writing it."""
    FULL = "full"
    """Nothing may be evicted, the value is too large, or this client has half the pool reserved."""
    BUSY = "busy"
    """The writer lock stayed held, or a clear or the pin timeout overtook the copy."""
    QUOTA = "quota"
    """The namespace or the tenant is at its quota, and none of its own chunks may be evicted."""
    NO_PARENT = "no_parent"
    """The parent is neither present nor being written."""

    def __bool__(self) -> bool:
        return self._value_ in ("stored", "exists")


class ShmCacheError(Exception):
    """The base of this package's errors."""


class PoolNotFound(ShmCacheError):
    """There is no such pool, or it is still being made."""


class PoolInvalid(ShmCacheError):
    """The file is not a pool, is damaged, or is not one that this process may use as asked."""


class PoolBusy(ShmCacheError):
    """Another process holds what is needed: the writer lock, a slot or the daemon's role."""


class NotEnoughMemory(ShmCacheError):
    """A pool of this size does not fit."""


class CacheClosed(ShmCacheError):
    """The client was closed, or belongs to the parent of this forked process."""


class PinExpired(ShmCacheError):
    """The pin timed out and its chunk was recycled, so what was read may be wrong."""


_REASONS = {
    PutResult.EXISTS: "the key is present, or being written",
    PutResult.FULL: "the pool has no room that may be evicted",
    PutResult.BUSY: "another process holds the writer lock",
    PutResult.QUOTA: "the namespace or the tenant has no room within its quota",
    PutResult.NO_PARENT: "the parent is not in the pool",
}


class PutRefused(ShmCacheError):
    """A reservation was not made. `result` says why."""

    def __init__(self, result: PutResult) -> None:
        super().__init__(result)
        self.result = result
        """The reason. It is true if the key exists, and so needs no store."""

    def __str__(self) -> str:
        return f"{self.result.name}: {_REASONS.get(self.result, 'refused')}"
