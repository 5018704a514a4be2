"""An engine's tie to a pool that may not exist yet, and may be replaced."""

from __future__ import annotations

import logging
import os
import threading
import time
from collections.abc import Mapping

import shmcache
from shmcache.files import Location
from shmcache.pool import encode_namespace
from shmcache.sizes import parse_pool_size

log = logging.getLogger("shmcache")

_RECHECK_SECONDS = 1.0
_ATTACH_WAIT_SECONDS = 0.05


class Link:
    """Gives an attached Cache, or None while there is none to be had.

    With `size`, it creates the pool if there is none. Bad settings raise at once; faults of the
    pool are logged once each, and never raised.
    """

    def __init__(
        self,
        pool: str | None,
        namespace: str,
        name: str,
        size: int | str | None = None,
        fields: Mapping[str, str] | None = None,
    ) -> None:
        encode_namespace(namespace)
        self._pool = Location.of(pool).name
        self._size = None if size is None else parse_pool_size(size)
        self._namespace, self._name, self._fields = namespace, name, fields
        self._cache: shmcache.Cache | None = None
        self._complaint = ""
        self._closed = False
        self._pid = os.getpid()
        self._attaching = threading.Lock()
        self._attach()
        self._next_check = time.monotonic() + _RECHECK_SECONDS

    def cache(self) -> shmcache.Cache | None:
        if self._pid != os.getpid():
            self._pid, self._attaching = os.getpid(), threading.Lock()
            self._cache, self._next_check = None, 0.0
        if time.monotonic() >= self._next_check and not self._closed:
            self._next_check = time.monotonic() + _RECHECK_SECONDS
            self._recheck()
        return self._cache

    def close(self) -> None:
        self._closed = True
        cache, self._cache = self._cache, None
        if cache is not None:
            cache.close()

    def _recheck(self) -> None:
        cache = self._cache
        if cache is not None and not cache.closed and not cache.replaced():
            return
        # Not closed: other threads may be using it, and it detaches when they have done.
        self._cache = None
        if self._attaching.acquire(blocking=False):
            # Making a pool can take minutes, which the engine must not spend waiting.
            thread = threading.Thread(
                target=self._attach_and_unlock, name="shmcache-link", daemon=True
            )
            thread.start()
            thread.join(_ATTACH_WAIT_SECONDS)

    def _attach_and_unlock(self) -> None:
        try:
            self._attach()
        finally:
            self._attaching.release()

    def _attach(self) -> None:
        try:
            cache = self._open()
        except (shmcache.ShmCacheError, OSError) as error:
            if str(error) != self._complaint:
                self._complaint = str(error)
                log.warning("shmcache: every lookup will miss until this is mended: %s", error)
            return
        if self._fields:
            cache.describe(self._fields)
        log.info("shmcache: attached to pool '%s' in namespace %s", self._pool, self._namespace)
        self._complaint, self._cache = "", cache
        if self._closed:
            self.close()

    def _open(self) -> shmcache.Cache:
        try:
            return shmcache.attach(self._pool, namespace=self._namespace, name=self._name)
        except shmcache.PoolNotFound:
            if self._size is None:
                raise
        return shmcache.create(
            self._pool, size=self._size, namespace=self._namespace, name=self._name
        )
