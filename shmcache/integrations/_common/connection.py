"""An engine's connection to a pool, which may be absent at first and be replaced later."""

from __future__ import annotations

import logging
import os
import threading
import time
import weakref
from collections.abc import Callable
from typing import TypeVar

import shmcache
from shmcache._engine.namespaces import attach_without_namespace
from shmcache._engine.pool import check_copy_threads, check_namespace, pool_name
from shmcache._util.sizes import parse_pool_size

T = TypeVar("T")

#: Everything that a call on the pool raises when the fault is not the caller's.
FAULTS = (shmcache.ShmCacheError, OSError)

_POLL_SECONDS = 0.25
_CREATE_RETRY_SECONDS = 30.0  # A failed creation may have touched gigabytes.
_CLOSE_SECONDS = 2.0  # The longest that `close` waits for an attempt to attach.
_LOGGER = logging.getLogger("shmcache")


class ReconnectingCache:
    """Gives an attached Cache, or None while there is none to be had.

    A thread follows the pool, so the engine never waits for one to be made, and an idle engine
    does not keep a destroyed pool's memory. With `size`, that thread creates the pool if there is
    none. So does the constructor, unless `serving` says that the engine can no longer wait.
    Bad settings raise at once; faults of the pool are logged once each, and never raised.
    With no `namespace`, the Cache only maps the pool, for `attach_beside` to use.
    """

    _cache: shmcache.Cache | None
    _refreshing: threading.Lock
    _pid: int

    def __init__(
        self,
        pool: str | None,
        namespace: str | None,
        name: str,
        size: int | str | None = None,
        logger: logging.Logger = _LOGGER,
        *,
        serving: bool = False,
    ) -> None:
        if namespace is not None:
            check_namespace(namespace)
        check_copy_threads()
        self.pool, self.namespace = pool_name(pool), namespace
        self._size = None if size is None else parse_pool_size(size)
        self._name, self._logger = name, logger
        self._warned: set[object] = set()
        self._last_fault = ""
        self._create_after = 0.0
        self._closed = False
        self._start(may_create=not serving)

    def cache(self) -> shmcache.Cache | None:
        if self._pid != os.getpid():  # A forked child has neither the client nor the thread.
            self._start(may_create=False)
        return self._cache

    def attempt(self, work: Callable[[shmcache.Cache], T], miss: T) -> T:
        """Return `work(cache)`, or `miss` if there is no pool or the pool fails."""
        try:
            cache = self.cache()
            return miss if cache is None else work(cache)
        # A ValueError is a chunk that is too large, or not of the size that the engine expects.
        except (*FAULTS, ValueError) as error:
            self.warn_once(type(error), f"treating this as a miss: {error}")
            return miss

    def warn_once(self, kind: object, message: str) -> None:
        warn_once(self._logger, self._warned, kind, message)

    def refresh(self, *, may_create: bool = False) -> None:
        """Catch up with the pool now, unless another thread is still at it a moment later.

        Creating a pool can take minutes, so a thread that serves requests must not allow it.
        """
        if not self._refreshing.acquire(timeout=_POLL_SECONDS):
            return
        try:
            if self._cache is not None and (self._cache.closed or self._cache.replaced()):
                # Other threads may still be using it. It detaches when the last of them is done.
                self._cache = None
            if self._cache is None and not self._closed:
                self._cache, self._last_fault = self._attach(may_create), ""
                self._logger.info(
                    "shmcache: %s uses %sthe pool '%s'",
                    self._name,
                    f"the namespace {self.namespace} in " if self.namespace else "",
                    self.pool,
                )
        except Exception as fault:  # Whatever it is, the engine and this thread must go on.
            if str(fault) != self._last_fault and not self._closed:
                self._logger.warning(
                    "shmcache: %s runs uncached for now: %s", self._name, str(fault)
                )
            self._last_fault = str(fault)
        finally:
            self._refreshing.release()
        if self._closed:
            self._detach()

    def close(self) -> None:
        """Detach, and wait a moment for a thread that is attaching, since it may make the pool."""
        self._closed = True
        if self._refreshing.acquire(timeout=_CLOSE_SECONDS):
            self._refreshing.release()
        self._detach()

    def _detach(self) -> None:
        cache, self._cache = self._cache, None
        if cache is not None:
            cache.close()

    def _start(self, *, may_create: bool) -> None:
        self._cache = None
        self._refreshing = threading.Lock()
        self._pid = os.getpid()
        self.refresh(may_create=may_create)
        threading.Thread(
            target=_follow, args=(weakref.ref(self),), name="shmcache-reconnect", daemon=True
        ).start()

    def _attach(self, may_create: bool) -> shmcache.Cache:
        try:
            return self._open()
        except shmcache.PoolNotFound:
            if self._size is None or self._closed or not may_create:
                raise
        if time.monotonic() < self._create_after:
            raise shmcache.PoolNotFound(self._last_fault)
        self._create_after = time.monotonic() + _CREATE_RETRY_SECONDS
        shmcache.create(self.pool, size=self._size, namespace=self.namespace or "default").close()
        self._create_after = 0.0
        return self._open()

    def _open(self) -> shmcache.Cache:
        if self.namespace is None:
            return attach_without_namespace(self.pool, self._name)
        return shmcache.attach(self.pool, namespace=self.namespace, name=self._name)


def warn_once(logger: logging.Logger, warned: set[object], kind: object, message: str) -> None:
    """Log the first warning of each `kind`. `warned` holds the kinds that have been logged."""
    if kind not in warned:
        warned.add(kind)
        logger.warning("shmcache: %s (repeats are not logged)", message)


def _follow(reference: weakref.ref[ReconnectingCache]) -> None:
    """Run until the connection is closed or no longer referenced."""
    while True:
        time.sleep(_POLL_SECONDS)
        if (connection := reference()) is None or connection._closed:
            return
        connection.refresh(may_create=True)
        del connection
