"""The connection for integrations that are called with keys: LMCache, SGLang and the like."""

from __future__ import annotations

import logging
import secrets
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent import futures
from pathlib import Path
from typing import Any, TypeVar

from shmcache import Cache, Key
from shmcache._engine.remarks import MODEL
from shmcache.integrations._common import description, hub
from shmcache.integrations._common.connection import ReconnectingCache, warn_once
from shmcache.integrations._common.files import UnknownWeights
from shmcache.integrations._common.namespaces import EngineNamespaces, Namespace
from shmcache.integrations._common.settings import digest, short
from shmcache.integrations._common.weights import Weights

T = TypeVar("T")

logger = logging.getLogger("shmcache")


class Connection:
    """A connection to the namespace that `identity` decides, on which any fault is a miss.

    `identity` holds all that decides the stored bytes, the format's version included.

    With `weights`, the namespace depends on their content and not on `model`, which `identity`
    must then not mention. `released` is the identity as shmcache 0.1 built it. That namespace is
    used as well, as `EngineNamespaces` describes, and is read unless `read_released` is false.
    """

    def __init__(
        self,
        engine: str,
        model: str,
        identity: Mapping[str, Any],
        pool: str | None,
        size: int | str | None,
        *,
        weights: Weights | None = None,
        released: Mapping[str, Any] | None = None,
        read_released: bool = True,
    ) -> None:
        self._engine, self._model, self._identity = engine, model, identity
        self._hashing, self._lock = weights, threading.Lock()
        self._warned: set[object] = set()
        self._namespaces = EngineNamespaces(
            pool,
            engine,
            released=self._named_by_model(released) if weights and released else None,
            read_released=read_released,
            size=size,
            logger=logger,
        )
        if weights is None:
            self._namespaces.use(self._named_by_model(identity))
        elif not self._finish_hashing(weights.start_up_wait()):
            self._namespaces.use(None, warning=description.HASHING)

    @property
    def namespace(self) -> str | None:
        """The namespace that is being written, if there is one yet."""
        return next((connection.namespace for connection in self._readable()), None)

    def attempt(self, work: Callable[[Cache], T], miss: T) -> T:
        """Return `work(cache)` for the namespace that is being written, or `miss` on a fault."""
        return next(self.attempt_each(work, miss), miss)

    def attempt_each(self, work: Callable[[Cache], T], miss: T) -> Iterator[T]:
        """Like `attempt`, for each namespace that may be read, the one being written first."""
        return (connection.attempt(work, miss) for connection in self._readable())

    def is_released(self, cache: Cache) -> bool:
        """Whether a `cache` that `work` was given is in the namespace of shmcache 0.1."""
        released = self._namespaces.released_connection
        return released is not None and released.cache() is cache

    def lookup(
        self,
        keys: Sequence[Key],
        *,
        wait: float,
        lease: float = 0.0,
        released_keys: Sequence[Key] | None = None,
    ) -> int:
        """How many leading keys are present, once the lower tiers have had up to `wait` seconds.

        What they bring later is there for the next request.
        """

        def keys_in(cache: Cache) -> Sequence[Key]:
            return released_keys if released_keys is not None and self.is_released(cache) else keys

        def lookup(cache: Cache) -> int:
            return cache.lookup(keys_in(cache)[found:], lease=lease)

        def holds_more(cache: Cache) -> bool:
            return found < len(keys) and keys_in(cache)[found] in cache

        connections = self._readable()
        fetches = [
            c.attempt(lambda cache: cache.prefetch(keys_in(cache)), None) for c in connections
        ]
        futures.wait([fetch for fetch in fetches if fetch], wait)
        found = 0
        # After an upgrade, a prompt's head may be in one namespace and its tail in the other.
        source = next(iter(connections), None)
        while source is not None:
            step = source.attempt(lookup, 0)
            found += step
            others = [c for c in connections if c is not source and (step or c is connections[-1])]
            source = next((c for c in others if c.attempt(holds_more, False)), None)
        return found

    def clear(self) -> bool:
        """Empty every namespace of this engine. Returns False if that has to be retried."""
        return self._namespaces.clear(f"{self._engine} cleared its cache")

    def warn_once(self, kind: object, message: str) -> None:
        warn_once(logger, self._warned, kind, message)

    def close(self) -> None:
        self._namespaces.close()

    def _readable(self) -> list[ReconnectingCache]:
        if self._hashing is not None and self._lock.acquire(blocking=False):
            try:
                self._finish_hashing(0.0)
            finally:
                self._lock.release()
        return self._namespaces.readable()

    def _finish_hashing(self, wait: float) -> bool:
        """Move to the namespace that the weights decide. Returns False if it is not known yet."""
        if (weights := self._hashing) is None:
            return True
        try:
            if (content := weights.content(wait)) is None:
                return False
        except UnknownWeights as reason:
            warning = description.private_warning(reason)
            logger.warning("shmcache: %s", warning)
            private = {**self._identity, "weights": f"private:{secrets.token_hex(16)}"}
            self._namespaces.use(self._named_by_model(private), warning=warning, alone=True)
        else:
            identity = {**self._identity, "weights": content}
            fields = description.copies_entry([(weights.copy, content)]) | self._fields(identity)
            self._namespaces.use(Namespace(f"{self._engine}/weights/{digest(identity)}", fields))
        self._hashing = None
        return True

    def _named_by_model(self, identity: Mapping[str, Any]) -> Namespace:
        label = Path(self._model).name.encode("ascii", "replace").decode()[:24] or "model"
        return Namespace(f"{self._engine}/{label}/{digest(identity)}", self._fields(identity))

    def _fields(self, identity: Mapping[str, Any]) -> dict[str, str]:
        fields = {MODEL: hub.display_name(self._model)}
        for name, value in identity.items():
            if isinstance(value, str | int | tuple):
                fields[name] = str(value)[:80]
            elif value is not None:
                fields[name] = short(value)
        return fields
