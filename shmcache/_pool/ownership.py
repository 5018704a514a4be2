"""Giving a resource an owner so that an interrupt, such as Ctrl-C, cannot leak it.

A signal handler can raise between any two bytecodes, and so also between `fd = os.open(...)` and
the `try` that follows it. So the owner comes first: it is an empty cell whose destructor is a C
function. C then fills the cell, with no bytecode in between. The resource is freed at the end of
a `with` block on the cell, or when the last reference to the cell goes.
"""

from __future__ import annotations

import functools
import operator
import os
from typing import Any

from shmcache._pool.native import ffi, lib, require_ok


def open_path(path: str | bytes, flags: int, mode: int = 0o600) -> Any:
    """Return a cell whose item 0 is the descriptor from `os.open`."""
    cell = ffi.gc(ffi.new("int *", -1), lib.shmc_drop_descriptor)
    # Both maps are lazy and call only C functions, so the file opens as the cell is filled.
    next(map(cell.__setitem__, [0], map(os.open, [path], [flags], [mode])))
    return cell


def pool_cell() -> Any:
    """Return an empty cell for `shmc_open` to fill."""
    return ffi.gc(ffi.new("shmc_pool **"), lib.shmc_drop_pool)


def client_cell() -> Any:
    """Return an empty cell for `shmc_attach` to fill."""
    return ffi.gc(ffi.new("shmc_client **"), lib.shmc_drop_client)


def keeping(pointer: Any, owner: object) -> Any:
    """Return a copy of a pointer that keeps `owner` alive."""
    # The destructor does nothing, and is written in C so that it cannot swallow an interrupt.
    return ffi.gc(pointer, functools.partial(operator.is_, owner))


class MappedFile:
    """A mapping of a whole file, for threads to share.

    A thread copies `cell` to a variable for as long as it uses the mapping or its descriptor.
    Closing only drops this object's reference, so it never takes them from beneath a thread.
    """

    def __init__(self, fd: int, size: int) -> None:
        self.size = size
        self.cell: Any = ffi.gc(ffi.new("shmc_mapped_file *"), lib.shmc_drop_mapped_file)
        require_ok(lib.shmc_map_file(fd, size, self.cell))

    def close(self) -> None:
        self.cell = None
