"""Follows a pool that may be absent at first, and be destroyed or replaced at any time."""

from __future__ import annotations

import logging
import time
from collections.abc import Mapping

import shmcache
from shmcache import Cache, PoolNotFound, ShmCacheError

#: All that a call on the pool raises when the fault is not the caller's.
FAULTS = (ShmCacheError, OSError)
#: Seconds between calls of `refresh`.
POLL = 0.25
_CREATE_RETRY = 30.0  # a failed creation may have touched gigabytes

logger = logging.getLogger(f"vllm.{__name__}")


class Link:
    """One thread calls `refresh`, which may be slow. Any thread may read `cache`."""

    def __init__(
        self,
        pool: str | None,
        namespace: str,
        name: str,
        *,
        size: int | None = None,
        fields: Mapping[str, str] | None = None,
    ) -> None:
        self.cache: Cache | None = None
        self._pool, self._namespace, self._name = pool, namespace, name
        self._size, self._fields = size, fields
        self._create_after = 0.0
        self._complaint = ""

    def refresh(self) -> None:
        try:
            if self.cache is not None and self.cache.replaced():
                self.close()
            if self.cache is None:
                self.cache = self._attach()
                self._complaint = ""
                logger.info("shmcache: %s is attached, namespace %s", self._name, self._namespace)
        except FAULTS as fault:
            if str(fault) != self._complaint:
                logger.warning("shmcache: %s runs uncached for now: %s", self._name, fault)
            self._complaint = str(fault)

    def close(self) -> None:
        cache, self.cache = self.cache, None
        if cache is not None:
            cache.close()

    def _attach(self) -> Cache:
        try:
            cache = shmcache.attach(self._pool, namespace=self._namespace, name=self._name)
        except PoolNotFound:
            if self._size is None or time.monotonic() < self._create_after:
                raise
            self._create_after = time.monotonic() + _CREATE_RETRY
            shmcache.create(self._pool, size=self._size, namespace=self._namespace).close()
            self._create_after = 0.0
            cache = shmcache.attach(self._pool, namespace=self._namespace, name=self._name)
        try:
            if self._fields:
                cache.describe(dict(self._fields))
        except FAULTS:
            cache.close()
            raise
        return cache
