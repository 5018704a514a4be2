"""The boundary with C. This loads the cffi binding, and turns its codes into typed errors."""

from __future__ import annotations

import importlib
import os
from typing import Any

from shmcache.errors import CacheClosed, PinExpired, PoolBusy, PoolInvalid, PutResult, ShmCacheError

try:
    _native = importlib.import_module("shmcache._native")
except ModuleNotFoundError as error:
    if error.name != "shmcache._native":
        raise
    _package = os.path.dirname(os.path.dirname(__file__))
    raise ImportError(
        f"{_package} is a checkout whose C has not been built, and it hides any "
        "installed shmcache.\n  Run Python from another folder, or run `make build` there."
    ) from None

ffi: Any = _native.ffi
lib: Any = _native.lib
LIBRARY_PATH = str(_native.__file__)

NULL = ffi.NULL
OK: int = lib.SHMC_OK
MAX_CHUNK: int = lib.SHMC_MAX_CHUNK
ANY_EPOCH: int = lib.SHMC_ANY_EPOCH

# A store's result code is an index into this tuple.
PUT_RESULTS = tuple(sorted(PutResult, key=lambda result: getattr(lib, f"SHMC_{result.name}", OK)))

_ERRORS: dict[int, tuple[type[ShmCacheError], str]] = {
    lib.SHMC_CLOSED: (CacheClosed, "this cache is closed; call shmcache.attach() again"),
    lib.SHMC_FORKED: (
        CacheClosed,
        "this cache belongs to the process that forked this one; "
        "call shmcache.attach() again in the child",
    ),
    lib.SHMC_EXPIRED: (
        PinExpired,
        "the pin timed out and its chunk was recycled, so discard what was read; "
        "to hold a chunk for longer, call renew()",
    ),
    lib.SHMC_BUSY: (
        PoolBusy,
        "another process holds the pool's writer lock and is not letting go; "
        "look for a client that is stopped, and resume or kill it",
    ),
    lib.SHMC_DAMAGED: (PoolInvalid, "the pool is damaged; `shmcache check` says how"),
    lib.SHMC_NO_SLOT: (
        PoolBusy,
        f"the pool already has {lib.SHMC_MAX_CLIENTS} clients; close some, or share one Cache "
        "among the threads of a process",
    ),
    lib.SHMC_NO_NAMESPACE: (
        PoolBusy,
        "every namespace of the pool is in use; close the clients of one, or use a second pool",
    ),
}


def error_for(status: int) -> ShmCacheError:
    if status == lib.SHMC_SYSTEM:
        return ShmCacheError(f"the system refused a call on the pool: {os.strerror(ffi.errno)}")
    kind, message = _ERRORS.get(status, (ShmCacheError, f"the pool answered with code {status}"))
    return kind(message)


def require_ok(status: int) -> None:
    if status != OK:
        raise error_for(status)


def require_count(result: int) -> int:
    """Return the result of a call that answers with a count, or raise its error."""
    if result < 0:
        raise error_for(result)
    return result


def address_of(pointer: Any) -> int:
    return int(ffi.cast("uintptr_t", pointer))


def text_of(field: Any, size: int) -> str:
    """Decode text that another process wrote, which may hold any bytes."""
    raw: bytes = ffi.string(field, size)
    return raw.decode(errors="replace")


def milliseconds(seconds: float, what: str) -> int:
    """Convert a time for C, where 0 means none. Any time above zero becomes at least 1."""
    try:
        if not seconds >= 0:
            raise ValueError(f"{what} must be zero or more seconds, not {seconds!r}")
    except TypeError:
        raise TypeError(f"{what} must be a number of seconds, not {seconds!r}") from None
    return max(round(min(seconds * 1000, 2**32 - 1)), 1) if seconds else 0
