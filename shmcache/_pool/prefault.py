"""Giving a new pool every one of its pages, so that no later write can fail or be charged."""

from __future__ import annotations

import _thread
import contextlib
import errno
import logging
import os
import queue
import tempfile
import threading
from collections.abc import Callable, Sequence
from typing import Any

from shmcache._pool.native import address_of, ffi, lib
from shmcache._pool.ownership import MappedFile
from shmcache._util import procfs
from shmcache._util.sizes import MIB, format_size
from shmcache.errors import NotEnoughMemory, ShmCacheError

log = logging.getLogger(__name__)

Progress = Callable[[int, int], None]  # bytes so far, and in all

_STRIDE = 16 * MIB  # allocated between two looks at whether to stop
_THREADS = 16
_REPORT_SECONDS = 0.1


def huge_page_size() -> int:
    """The size of a transparent huge page, which is 512 MiB on a kernel with 64 KiB pages."""
    return int(lib.shmc_huge_page_size())


def gives_huge_pages(directory: str) -> bool:
    """Whether a new pool in `directory` would get huge pages.

    This tries for one, in a file with no name. The kernel's settings cannot give the answer,
    because MADV_COLLAPSE ignores most of them.
    """
    size = huge_page_size()
    with tempfile.TemporaryFile(dir=directory) as file:
        file.truncate(size)
        try:
            mapped = MappedFile(file.fileno(), size)
        except ShmCacheError:
            return False
        with contextlib.closing(mapped):
            return Allocation(mapped, huge=True, nodes=()).run() > 0


class Allocation:
    """The pages of one mapped file, or of a `part` of its bytes, shared out among threads."""

    def __init__(
        self, mapped: MappedFile, *, huge: bool, nodes: Sequence[int], part: range | None = None
    ) -> None:
        part = range(mapped.size) if part is None else part
        self._mapped, self._size, self._end = mapped, len(part), part.stop
        self._huge_page = huge_page_size() if huge else 0
        self._stride = self._huge_page if _STRIDE < self._huge_page <= self._size else _STRIDE
        self._cpus = os.sched_getaffinity(0)
        everywhere = procfs.default_nodes()
        self._nodes = list(nodes or (everywhere if len(everywhere) > 1 else ()))
        self._offsets = iter(part[:: self._stride])
        self._lock = threading.Lock()
        self._stopped = False
        self._finished: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._done = self._huge_bytes = self._error = self._numa_error = 0

    def run(self, progress: Progress | None = None) -> int:
        """Allocate it all, and return how many bytes are in huge pages.

        The caller only waits, so a signal reaches it at once, and its NUMA policy is left alone.
        """
        lib.shmc_advise_huge(self._mapped.cell.base, self._mapped.size, self._huge_page > 0)
        running = min(_THREADS, len(self._cpus), -(-self._size // self._stride))
        # threading.Thread starts and joins in Python, and an interrupt there can leave it wrong
        # about whether the thread runs. Everything that this thread waits on is written in C.
        busy_locks = [threading.Lock() for _ in range(running)]
        try:
            for busy in busy_locks:
                _thread.start_new_thread(self._work, (busy,))
            while running:
                with contextlib.suppress(queue.Empty):
                    self._finished.get(timeout=_REPORT_SECONDS)
                    running -= 1
                if progress:
                    progress(self._done, self._size)
        finally:
            self._stopped = True
            for busy in busy_locks:
                busy.acquire()
        self._report_trouble()
        if self._huge_bytes < self._size:
            # A tmpfs with huge=always gives huge pages even where MADV_COLLAPSE is refused.
            return max(self._huge_bytes, procfs.huge_bytes_at(address_of(self._mapped.cell.base)))
        return self._huge_bytes

    def _work(self, busy: threading.Lock) -> None:
        if busy.acquire(blocking=False):  # or else the caller gave up before this thread began
            try:
                self._allocate(self._mapped.cell)
            finally:
                busy.release()
                self._finished.put(None)

    def _allocate(self, file: Any) -> None:
        refusal = 0
        if self._nodes and lib.shmc_interleave(self._nodes, len(self._nodes)):
            refusal = ffi.errno
        while file is not None and not self._stopped:
            with self._lock:
                offset = next(self._offsets, None)
            if offset is None:
                return
            if refusal and not self._move_to_node(offset // self._stride % len(self._nodes)):
                self._numa_error = refusal
            length = min(self._stride, self._end - offset)
            huge = lib.shmc_populate(file.fd, file.base, offset, length, self._huge_page)
            if huge < 0:
                self._error, self._stopped = ffi.errno, True
                return
            with self._lock:
                self._done += length
                self._huge_bytes += huge

    def _move_to_node(self, position: int) -> bool:
        """Run this thread on a node, whose memory it then gets without a NUMA policy."""
        try:
            os.sched_setaffinity(0, procfs.node_cpus(self._nodes[position]) & self._cpus)
        except OSError:  # this process may use none of the node's CPUs
            return False
        return True

    def _report_trouble(self) -> None:
        if self._error in (errno.ENOSPC, errno.ENOMEM):
            raise NotEnoughMemory(
                f"memory ran out after {format_size(self._done)} of {format_size(self._size)}: "
                "something else took it meanwhile.\n  Try again, or ask for less."
            )
        if self._done < self._size:
            raise ShmCacheError(
                f"cannot allocate the pool: {os.strerror(self._error)}.\n"
                "  Put it on a tmpfs or a hugetlbfs."
            )
        if self._numa_error:
            log.warning(
                "the pool could not be spread over NUMA nodes %s (%s), so it lies wherever the "
                "kernel put it. In a container, add the capability SYS_NICE.",
                ",".join(map(str, self._nodes)),
                os.strerror(self._numa_error),
            )
