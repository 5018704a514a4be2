"""An engine's tie to a pool that may be absent at first, and be destroyed or replaced later."""

from __future__ import annotations

import logging
import os
import threading
import time
import weakref
from collections.abc import Mapping

import shmcache
from shmcache._pool.copy_threads import configure_copy_threads
from shmcache._pool.location import Location
from shmcache._pool.mapping import encode_namespace
from shmcache._util.sizes import parse_pool_size

#: All that a call on the pool raises when the fault is not the caller's.
FAULTS = (shmcache.ShmCacheError, OSError)

_POLL_SECONDS = 0.25
_CREATE_RETRY_SECONDS = 30.0  # a failed creation may have touched gigabytes
_LOGGER = logging.getLogger("shmcache")


class ReconnectingCache:
    """Gives an attached Cache, or None while there is none to be had.

    A thread follows the pool, so the engine never waits for one to be made, and an idle engine
    does not keep a destroyed pool's memory. With `size`, it creates the pool if there is none.
    Bad settings raise at once; faults of the pool are logged once each, and never raised.
    """

    _cache: shmcache.Cache | None
    _refreshing: threading.Lock
    _pid: int

    def __init__(
        self,
        pool: str | None,
        namespace: str,
        name: str,
        size: int | str | None = None,
        fields: Mapping[str, str] | None = None,
        logger: logging.Logger = _LOGGER,
    ) -> None:
        encode_namespace(namespace)
        configure_copy_threads()  # a bad setting is an error now, not when a pool appears
        self.pool = Location.of(pool).name
        self._size = None if size is None else parse_pool_size(size)
        self._namespace, self._name, self._fields, self._logger = namespace, name, fields, logger
        self._complaint = ""
        self._create_after = 0.0
        self._closed = False
        self._start()

    def cache(self) -> shmcache.Cache | None:
        if self._pid != os.getpid():  # a forked child has neither the client nor the thread
            self._start()
        return self._cache

    def refresh(self) -> None:
        """Catch up with the pool now, unless another thread is still at it a moment later."""
        if not self._refreshing.acquire(timeout=_POLL_SECONDS):
            return
        try:
            if self._cache is not None and (self._cache.closed or self._cache.replaced()):
                self._cache = None  # other threads may be using it; it detaches when they have done
            if self._cache is None and not self._closed:
                self._cache, self._complaint = self._attach(), ""
                self._logger.info(
                    "shmcache: %s uses the namespace %s in the pool '%s'",
                    *(self._name, self._namespace, self.pool),
                )
        except Exception as fault:  # whatever it is, the engine and the follower must go on
            if str(fault) != self._complaint:
                self._logger.warning(
                    "shmcache: %s runs uncached for now: %s", self._name, str(fault)
                )
            self._complaint = str(fault)
        finally:
            self._refreshing.release()
        if self._closed:
            self.close()

    def close(self) -> None:
        self._closed = True
        cache, self._cache = self._cache, None
        if cache is not None:
            cache.close()

    def _start(self) -> None:
        self._cache = None
        self._refreshing = threading.Lock()
        self._pid = os.getpid()
        self.refresh()
        threading.Thread(
            target=_follow, args=(weakref.ref(self),), name="shmcache-link", daemon=True
        ).start()

    def _attach(self) -> shmcache.Cache:
        try:
            cache = shmcache.attach(self.pool, namespace=self._namespace, name=self._name)
        except shmcache.PoolNotFound:
            if self._size is None:
                raise
            cache = self._create(self._size)
        if self._fields:
            cache.describe(self._fields)
        return cache

    def _create(self, size: int) -> shmcache.Cache:
        if time.monotonic() < self._create_after:
            raise shmcache.PoolNotFound(self._complaint)
        self._create_after = time.monotonic() + _CREATE_RETRY_SECONDS
        cache = shmcache.create(self.pool, size=size, namespace=self._namespace, name=self._name)
        self._create_after = 0.0
        return cache


def _follow(reference: weakref.ref[ReconnectingCache]) -> None:
    """Runs until the link is closed or forgotten."""
    while True:
        time.sleep(_POLL_SECONDS)
        if (link := reference()) is None or link._closed:
            return
        link.refresh()
        del link
