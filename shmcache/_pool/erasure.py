"""Zeroing what clears and deletes leave in the pool. src_c/api/erase.c says how.

The daemon does this work. In a pool that has none, it falls to the client that cleared.
"""

from __future__ import annotations

import contextlib
import logging
import math
import threading
import time
from collections.abc import Callable
from typing import Any

from shmcache._pool.native import OK, ffi, lib, require_count
from shmcache.errors import ShmCacheError

log = logging.getLogger(__name__)

# Each of these strides takes a millisecond or less.
_SWEEP_STRIDE, _ERASE_STRIDE = 4096, 16
_RETRY_SECONDS = 0.25


def is_due(handle: Any) -> bool:
    """Whether the pool may hold bytes that were cleared or deleted."""
    return bool(lib.shmc_erasure_is_due(handle))


def request(handle: Any) -> None:
    """Has the bytes that evicted chunks have left erased too."""
    lib.shmc_request_erasure(handle)


def is_left_to_daemon(handle: Any) -> bool:
    return bool(lib.shmc_daemon_erases(handle))


class ErasurePass:
    """One pass, which erases all that was cleared or deleted before it and that nobody holds."""

    def __init__(self, handle: Any, client: Any) -> None:
        self._client = client
        self._demand = lib.shmc_erasure_demand(handle)
        self._position = ffi.new("uint32_t *")
        self._has_swept = False

    def run(self, seconds: float) -> bool:
        """Goes on for about `seconds`. True once the pass is over, or the writer lock is stuck."""
        give_up = time.monotonic() + seconds
        while self._stride():
            if time.monotonic() > give_up:
                return False
        return True

    def _stride(self) -> bool:
        client, position = self._client, self._position
        if self._has_swept:
            return bool(
                require_count(lib.shmc_erase(client, position, _ERASE_STRIDE)) == lib.SHMC_MORE
            )
        status = require_count(lib.shmc_sweep(client, position, _SWEEP_STRIDE))
        if status == OK and not position[0]:
            self._has_swept = True
            status = require_count(lib.shmc_erase_begin(client, self._demand))
        return status == OK


class ClientEraser:
    """Erases for the clients of one mapping, mostly on a thread of its own."""

    def __init__(self, handle: Any) -> None:
        self._handle = handle
        self._thread: threading.Thread | None = None

    def start(
        self, client: Any, seconds: float, own_client: Callable[[], Any], gone: Callable[[], bool]
    ) -> None:
        """Erases for `seconds` as `client`. A thread does the rest, until the pool is `gone`."""
        if self._thread is not None and self._thread.is_alive():
            return
        with contextlib.suppress(ShmCacheError):  # The thread meets the same fault, and logs it.
            ErasurePass(self._handle, client).run(seconds)
        if is_due(self._handle):
            self._thread = threading.Thread(
                target=self._finish, args=(own_client, gone), name="shmcache-erase", daemon=False
            )
            with contextlib.suppress(RuntimeError):  # Python is exiting, or is out of threads.
                self._thread.start()

    def _finish(self, own_client: Callable[[], Any], gone: Callable[[], bool]) -> None:
        """The process waits for this as it exits, but not for bytes that a reader holds."""
        try:
            while not gone() and not is_left_to_daemon(self._handle):
                is_last = not threading.main_thread().is_alive()
                if not is_due(self._handle):
                    self._thread = None
                    # A caller that still saw this thread has left its request to it.
                    if not is_due(self._handle):
                        return
                ErasurePass(self._handle, own_client()).run(math.inf)
                if is_last:
                    return
                time.sleep(_RETRY_SECONDS if is_due(self._handle) else 0)
        except ShmCacheError as error:
            log.warning("what was cleared or deleted is not erased from the pool: %s", error)
