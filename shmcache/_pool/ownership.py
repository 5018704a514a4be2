"""Giving a resource an owner so that an interrupt, such as Ctrl-C, cannot leak it.

A signal handler can raise between any two bytecodes, and so also between `fd = os.open(...)` and
the `try` that follows it. So the owner comes first: it is an empty cell whose destructor is a C
function. C then fills the cell, with no bytecode in between. The resource is freed at the end of
a `with` block on the cell, or when the last reference to the cell goes.
"""

from __future__ import annotations

import errno
import functools
import operator
import os
import sys
from collections.abc import Iterator
from typing import Any

from shmcache._pool.native import ffi, lib, require_ok

#: Whether `open_shared_memory` may be called. Later versions of Python have no wheel of posix-ipc.
HAS_SHM_OPEN = sys.version_info < (3, 14)
if HAS_SHM_OPEN:
    import posix_ipc


def open_path(path: str | bytes, flags: int, mode: int = 0o600) -> Any:
    """Return a cell whose item 0 is the descriptor from `os.open`."""
    return _own_descriptor(map(os.open, [path], [flags], [mode]))


def open_shared_memory(name: str, flags: int, mode: int = 0o600) -> Any:
    """Return a cell whose item 0 is the descriptor from `shm_open`. Raises `OSError`."""
    opening = map(posix_ipc.SharedMemory, [name], [flags], [mode])
    try:
        return _own_descriptor(map(operator.attrgetter("fd"), opening))
    except posix_ipc.ExistentialError:
        code = errno.EEXIST if flags & os.O_EXCL else errno.ENOENT
    except posix_ipc.PermissionsError:
        code = errno.EACCES
    raise OSError(code, os.strerror(code))


def _own_descriptor(opening: Iterator[int]) -> Any:
    """`opening` is lazy and calls only C functions, so the file opens as the cell is filled."""
    cell = ffi.gc(ffi.new("int *", -1), lib.shmc_drop_descriptor)
    next(map(cell.__setitem__, [0], opening))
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
