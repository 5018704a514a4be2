"""A worker's clients: one for each namespace, all on one mapping, which a GPU pins once."""

from __future__ import annotations

import contextlib
import logging
import threading
import weakref
from collections.abc import Callable, Iterable

from shmcache import Cache
from shmcache._engine import reports
from shmcache._engine.namespaces import attach_beside
from shmcache._engine.pool import pool_id
from shmcache.integrations._common.connection import FAULTS, ReconnectingCache

#: An engine whose weights change moves on to new namespaces, so only the latest few are kept.
_MAX_NAMESPACES = 4

logger = logging.getLogger(f"vllm.{__name__}")


class Clients:
    """Threads may share it. `prepare` readies a client for copying, at once if told to wait."""

    def __init__(
        self, pool: str | None, size: int | None, name: str, prepare: Callable[[Cache, bool], None]
    ) -> None:
        self._name, self._prepare = name, prepare
        self._connection = ReconnectingCache(pool, None, name, size, logger=logger)
        self.pool = self._connection.pool
        self._lock = threading.Lock()
        # The entries go when the connection drops a destroyed pool, which frees its memory.
        self._by_mapping: weakref.WeakKeyDictionary[Cache, dict[str, Cache]]
        self._by_mapping = weakref.WeakKeyDictionary()
        self._uncleared: set[str] = set()

    def prepare(self, *, wait: bool) -> None:
        self._connection.attempt(lambda cache: self._prepare(cache, wait), None)

    def get(self, namespace: str, wanted_pool: int | None) -> Cache | None:
        """None if there is no pool, or if `wanted_pool` is the id of another."""
        if self._mapping(wanted_pool) is None:
            self._connection.refresh()  # The scheduler may have seen a new pool first.
        if (mapping := self._mapping(wanted_pool)) is None:
            return None
        with self._lock:
            clients = self._by_mapping.setdefault(mapping, {})
            if (cache := clients.pop(namespace, None)) is None:
                self._prepare(mapping, False)
                cache = attach_beside(mapping, namespace, self._name)
                self._prepare(cache, False)
            clients[namespace] = cache
            if len(clients) > _MAX_NAMESPACES:
                del clients[next(iter(clients))]  # It detaches once no copy is using it.
            if namespace in self._uncleared:
                reports.clear(cache, "vLLM reset its connector, on another node")
                self._uncleared.remove(namespace)
        return cache

    def clear(self, namespaces: Iterable[str]) -> None:
        """Empty these namespaces. If that fails, `get` tries again before it gives a client."""
        for namespace in namespaces:
            with self._lock:
                self._uncleared.add(namespace)
            with contextlib.suppress(*FAULTS):
                self.get(namespace, None)

    def close(self) -> None:
        with self._lock:
            for clients in self._by_mapping.values():
                for cache in clients.values():
                    cache.close()
            self._by_mapping.clear()
        self._connection.close()

    def _mapping(self, wanted_pool: int | None) -> Cache | None:
        cache = self._connection.cache()
        if cache is None or (wanted_pool is None and cache.replaced()):
            return None
        return cache if wanted_pool in (None, pool_id(cache)) else None
