"""Pins a pool's memory for DMA, in steps and in the background.

One huge registration holds locks in the driver for minutes, and fails outright on some kernels.
Copies work all along: from memory that is not yet pinned, or never will be, they are just slower.
"""

from __future__ import annotations

import atexit
import contextlib
import logging
import threading
import weakref
from collections.abc import Iterator

from shmcache import Cache, ShmCacheError
from shmcache._device.cuda import Device

STEP_BYTES = 1 << 30
_PAUSE = 0.01  # between steps, so that the engine's own calls get the driver's locks
_POLL = 0.25
_EXIT_SECONDS = 10.0  # for the one step that may be under way

logger = logging.getLogger(__name__)

_lock = threading.Lock()
_registrations: dict[int, Registration] = {}  # by the address of the mapping
_threads: weakref.WeakSet[threading.Thread] = weakref.WeakSet()
_exiting = threading.Event()


@atexit.register
def _end_threads() -> None:
    """A thread that returns from torch's C++ while Python finalises aborts the process."""
    _exiting.set()
    for thread in list(_threads):
        thread.join(_EXIT_SECONDS)


class Registration:
    """The pinned steps of one mapping. Its thread undoes them once every client has closed."""

    def __init__(self, cache: Cache, device: Device) -> None:
        # This reference keeps the pool mapped. Were it unmapped while registered, the driver
        # would serve the next mapping at this address from the old pages.
        self._pool = cache._pool
        self._device = device
        self._step = STEP_BYTES
        self._clients: weakref.WeakSet[Cache] = weakref.WeakSet()
        self._pinned: dict[int, int] = {}
        self._failures = 0
        self.settled = threading.Event()  # every step has been tried

    @classmethod
    def of(cls, cache: Cache, device: Device) -> Registration:
        """The registration of this client's mapping, begun now if there is none."""
        with _lock:
            self = _registrations.get(cache._pool.address) or cls(cache, device)
            if cache not in self._clients:
                # From here on the pool waits, after this client's death, for its DMA to end.
                cache._note_device(sum(self._pinned.values()), self._failures)
                self._clients.add(cache)
            if cache._pool.address not in _registrations:
                _registrations[cache._pool.address] = self
                thread = threading.Thread(target=self._run, name="shmcache-register", daemon=True)
                thread.start()
                _threads.add(thread)
            return self

    def split(self, address: int, nbytes: int) -> Iterator[tuple[int, int]]:
        """Cut a range of the pool at the steps' edges: no copy may span two registrations."""
        end = address + nbytes
        while address < end:
            length = min(end - address, self._step - (address - self._pool.address) % self._step)
            yield address, length
            address += length

    def _open_clients(self) -> list[Cache]:
        return [cache for cache in self._clients if not cache.closed]

    def _run(self) -> None:
        steps = list(self.split(self._pool.address, self._pool.size))
        while not _exiting.is_set():
            with _lock:
                if not self._open_clients():
                    del _registrations[self._pool.address]
                    break
            if steps:
                self._pin(*steps.pop(0))
            if not steps:
                self.settled.set()
            _exiting.wait(_PAUSE if steps else _POLL)
        for address in self._pinned:  # outside the lock, which copies to a successor pool need
            if not _exiting.wait(_PAUSE):
                self._device.unregister(address)

    def _pin(self, address: int, nbytes: int) -> None:
        pinned = self._device.register(address, nbytes)
        if not pinned and not self._failures:
            logger.warning("CUDA would not pin part of the pool; copies there will be slower")
        with _lock:
            if pinned:
                self._pinned[address] = nbytes
            else:
                self._failures += 1
            for cache in self._open_clients():
                with contextlib.suppress(ShmCacheError):  # it has closed meanwhile
                    cache._note_device(sum(self._pinned.values()), self._failures)
