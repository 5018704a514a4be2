"""Registers a pool's mapping for DMA, and undoes that once its clients have closed."""

from __future__ import annotations

import atexit
import contextlib
import logging
import threading
import time
import weakref
from collections.abc import Iterator
from typing import Any

from shmcache._device.budget import Budget, budget_of
from shmcache._device.driver import DeviceError
from shmcache._device.gpu import Gpu
from shmcache._device.host_range import HostRange
from shmcache._pool.calls import is_usable
from shmcache._pool.mapping import Pool
from shmcache._pool.reports import note_device
from shmcache._util.sizes import format_size
from shmcache.errors import ShmCacheError

#: How long an engine's start-up may spend on registration. The rest is paced.
START_UP_SECONDS = 20.0
_POLL_SECONDS = 0.25
_EXIT_SECONDS = 10.0  # This allows for the one step that may be under way.

logger = logging.getLogger(__name__)

_lock = threading.RLock()  # A signal handler may call `put` while its thread holds this.
_registrations: dict[int, Registration] = {}  # The key is the address of the mapping.
_ending: set[Registration] = set()  # These are giving their GPU memory back.
_threads: weakref.WeakSet[threading.Thread] = weakref.WeakSet()
_exiting = threading.Event()


@atexit.register
def _end_threads() -> None:
    """A thread that returns from torch's C++ while Python finalises aborts the process."""
    _exiting.set()
    for thread in list(_threads):
        thread.join(_EXIT_SECONDS)


@contextlib.contextmanager
def registered(
    pool: Pool, client: Any, gpu: Gpu, method: str, *, wait: bool = False
) -> Iterator[HostRange]:
    """The pool's memory, for copies by `client`. Nothing is unregistered within the block.

    Registration begins at the first call and goes on in the background, in small steps with
    pauses between them. With `wait` it is done now and at full speed, as far as time allows.
    It pauses while the GPU cannot spare the memory for another step.
    """
    user = _User()
    with _lock:
        registration = _registrations.get(pool.address) or Registration(pool, gpu)
        registration.add(client, method, user, budget_of(gpu))
    try:
        if wait:
            registration.hurry()
        registration.start()
        yield registration.memory
    finally:
        registration.users.discard(user)


class _User:
    """Stands for one copy. A weak set holds it, so that an interrupt cannot leave it there."""


class Registration:
    def __init__(self, pool: Pool, gpu: Gpu) -> None:
        # This reference keeps the pool mapped. Were it unmapped while registered, the driver
        # would serve the next mapping at this address from the old pages.
        self._pool = pool
        self.memory = HostRange(gpu, pool.address, pool.size)
        self.users: weakref.WeakSet[_User] = weakref.WeakSet()
        self._methods: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()
        # The memory is registered for every GPU of the process, and each keeps page tables.
        self._budgets: frozenset[Budget] = frozenset()
        self._short = False  # Whether registration has stopped for want of GPU memory.
        self._stepping = threading.Lock()
        self._thread: threading.Thread | None = None

    def add(self, client: Any, method: str, user: _User, budget: Budget) -> None:
        if client not in self._methods:
            # From here on the pool waits, after this client's death, for its DMA to end.
            self._report_to(client, method)
            self._methods[client] = method
        self.users.add(user)
        self._budgets |= {budget}
        _registrations[self._pool.address] = self

    def hurry(self) -> None:
        give_up = time.monotonic() + START_UP_SECONDS
        while time.monotonic() < give_up and self._step(large=True):
            pass

    def start(self) -> None:
        with _lock:
            if self._thread is None or self._thread.ident is None:
                self._thread = threading.Thread(target=self._run, name="shmcache-pin", daemon=True)
                _threads.add(self._thread)
                self._thread.start()

    def _run(self) -> None:
        while not _exiting.is_set() and self._in_use():
            began = time.monotonic()
            # A step holds locks in the driver, so the engine gets them for two thirds of the time.
            stepped = self._step()
            _exiting.wait(2 * (time.monotonic() - began) if stepped else _POLL_SECONDS)
        # This is outside the lock, which copies to a successor of the pool need.
        while not _exiting.is_set():
            began = time.monotonic()
            if not self.memory.unregister_step():
                for budget in self._budgets:
                    budget.refund(self)
                _ending.discard(self)
                return
            _exiting.wait(2 * (time.monotonic() - began))

    def _in_use(self) -> bool:
        with _lock:
            if self.users or any(map(is_usable, self._methods)):
                return True
            _registrations.pop(self._pool.address, None)
            _ending.add(self)
            return False

    def _step(self, *, large: bool = False) -> bool:
        """Register the next step and report it. Returns False if there is none to take now."""
        with self._stepping:
            if self.memory.complete:
                return False
            try:
                stepped = self._step_within_budgets(large)
            except (DeviceError, RuntimeError) as error:  # The engine reports a failed GPU.
                logger.debug("shmcache: %s", error)
                return False
        with _lock:
            for client, method in list(self._methods.items()):
                with contextlib.suppress(ShmCacheError):  # The client has closed.
                    self._report_to(client, method)
        return stepped

    def _step_within_budgets(self, large: bool) -> bool:
        nbytes = self.memory.next_step(large=large)
        before = {budget: budget.gpu.memory()[0] for budget in self._budgets}
        for budget, free in before.items():
            if not budget.affords(nbytes, free):
                if not (large or _ending):  # A small step may fit, or memory is on its way back.
                    self._note_shortage(budget, free)
                return False
        self.memory.register_step(large=large)
        for budget, free in before.items():
            budget.charge(self, nbytes, free - budget.gpu.memory()[0])
        if self._short and self.memory.complete:
            logger.info("shmcache: the rest of the pool is now registered with the GPU")
            self._short = False
        return True

    def _note_shortage(self, budget: Budget, free: int) -> None:
        if not self._short:
            registered, size = self.memory.registered_bytes, self._pool.size
            logger.warning(
                "shmcache: only %s of the pool's %s is registered with the GPU, so copies to the "
                "rest are slower. Registering takes GPU memory, and the engine may need the %s "
                "that is free. %s",
                *map(format_size, (registered, size, free)),
                budget.advice(self, registered, size),
            )
        self._short = True

    def _report_to(self, client: Any, method: str) -> None:
        failures = self.memory.failures + self._short
        note_device(client, self.memory.registered_bytes, failures, method)
