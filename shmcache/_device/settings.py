"""The environment variables of the GPU path. This module needs no torch."""

from __future__ import annotations

import os

from shmcache._pool.copy_threads import BadEnvironment
from shmcache._util.sizes import MIB, parse_large_size, parse_size
from shmcache._util.text import normalize

#: From the fastest for large pages to the most widely available.
METHODS = ("batch", "kernel", "torch")
METHOD_VARIABLE = "SHMCACHE_COPY_METHOD"
MEMORY_VARIABLE = "SHMCACHE_REGISTRATION_MEMORY"


def forced_method() -> str | None:
    """The method that every copy to or from a GPU must use, if the user has chosen one."""
    typed = os.environ.get(METHOD_VARIABLE, "")
    if (method := normalize(typed)) not in ("", "auto", *METHODS):
        raise BadEnvironment(
            f"{METHOD_VARIABLE} must be one of auto, {', '.join(METHODS)}, not {typed!r}"
        )
    return method if method in METHODS else None


def registration_memory() -> int | None:
    """How much of a GPU's memory the user has set aside for registering pools, if any."""
    typed = os.environ.get(MEMORY_VARIABLE, "")
    if not normalize(typed):
        return None
    try:
        return parse_size(typed) and parse_large_size(typed, least=MIB, what="an amount above 0")
    except ValueError as error:
        raise BadEnvironment(f"{MEMORY_VARIABLE}: {error}") from None


def check_gpu_settings() -> None:
    """Raise `ValueError` for a bad variable now, and not at the first copy."""
    forced_method()
    registration_memory()
