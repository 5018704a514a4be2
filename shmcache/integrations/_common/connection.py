"""An engine's connection to a pool, which may be absent at first and be replaced later."""

from __future__ import annotations

import json
import logging
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent import futures
from typing import NamedTuple, TypeVar

import shmcache
from shmcache._client.engine import EngineClient, checked_pool_name
from shmcache._pool.remarks import COPIES, WARNING
from shmcache._util.sizes import parse_pool_size

T = TypeVar("T")

#: Everything that a call on the pool raises when the fault is not the caller's.
FAULTS = (shmcache.ShmCacheError, OSError)

_POLL_SECONDS = 0.25
_CREATE_RETRY_SECONDS = 30.0  # A failed creation may have touched gigabytes.
_CLOSE_SECONDS = 2.0  # The longest that `close` waits for an attempt to attach.
_DESCRIPTION_BYTES = 2047
_WARNING_CHARACTERS = 400
_MOST_COPIES = 4

logger = logging.getLogger("shmcache")


class Namespace(NamedTuple):
    name: str
    #: What the name is a digest of, and remarks, for `stats`, `doctor` and other engines to read.
    fields: Mapping[str, str] = {}


class Connection:
    """One engine's access to one pool, in one namespace or in none yet. Threads may share it.

    A thread follows the pool, so the engine never waits for one to be made, and an idle engine
    does not keep a destroyed pool's memory. With `size`, the constructor and that thread create
    the pool if there is none. Bad settings raise at once. Faults of the pool are logged once each,
    and never raised. `on_attach` is called with each new client, before anything else uses it.
    """

    _attached: EngineClient | None
    _refreshing: threading.Lock
    _pid: int

    def __init__(
        self,
        pool: str | None,
        name: str,
        namespace: Namespace | None = None,
        *,
        size: int | str | None = None,
        logger: logging.Logger = logger,
        on_attach: Callable[[EngineClient], None] = lambda client: None,
    ) -> None:
        self.pool = checked_pool_name(pool)
        self._size = None if size is None else parse_pool_size(size)
        self._name, self._logger, self._on_attach = name, logger, on_attach
        self._namespace = namespace
        #: Why the namespace has to be cleared before it is used again, or "" if it need not be.
        self._clear_reason = ""
        #: The description that the present client has recorded.
        self._described: Namespace | None = None
        self._warned: set[object] = set()
        self._last_fault = ""
        self._create_after = 0.0
        self._closed = False
        self._start(may_create=True)

    @property
    def namespace(self) -> str | None:
        namespace = self._namespace
        return namespace.name if namespace else None

    @property
    def attached(self) -> EngineClient | None:
        """The client that maps the pool, whether or not it can be used for chunks."""
        if self._pid != os.getpid():  # A forked child has neither the client nor the thread.
            self._start(may_create=False)
        return self._attached

    def client(self) -> EngineClient | None:
        """Return the client in the namespace, or None if there is none that may be used now."""
        client, namespace = self.attached, self._namespace
        if client is None or namespace is None or self._clear_reason:
            return None
        return client if client.namespace == namespace.name else None

    def attempt(self, work: Callable[[EngineClient], T], miss: T) -> T:
        """Return `work(client)`, or `miss` if there is no client or the pool fails."""
        try:
            client = self.client()
            return miss if client is None else work(client)
        # A ValueError is a chunk that is too large, or not of the size that the engine expects.
        except (*FAULTS, ValueError) as error:
            self.warn_once(type(error), f"treating this as a miss: {error}")
            return miss

    def lookup(
        self, keys: Sequence[shmcache.Key], *, wait: float, lease: float = 0.0, tenant: int = 0
    ) -> int:
        """How many leading keys are present, once the lower tiers have had up to `wait` seconds.

        What they bring later is there for the next request.
        """

        def look_up(client: EngineClient) -> int:
            futures.wait([client.prefetch(keys)], wait)
            found = client.lookup(keys, lease=lease)
            client.report_tenant_lookup(tenant, hits=found, misses=len(keys) - found)
            return found

        return self.attempt(look_up, 0)

    def purges(self) -> int:
        """The pool's mark of purges, which needs no namespace. 0 if there is no pool."""
        return client.purges() if (client := self.attached) else 0

    def use(self, namespace: Namespace | None) -> None:
        """Move to another namespace, or change this one's description."""
        if namespace != self._namespace:
            self._namespace = namespace
            self.refresh()

    def clear(self, reason: str) -> bool:
        """Empty the namespace. If that cannot be done now, it is not used until it has been.

        Returns False if a pool that is still there could not be cleared.
        """
        self._clear_reason = reason
        self.refresh()
        return not self._clear_reason or self._attached is None or self._namespace is None

    def warn_once(self, kind: object, message: str) -> None:
        """Log the first warning of each `kind`."""
        if kind not in self._warned:
            self._warned.add(kind)
            self._logger.warning("shmcache: %s (repeats are not logged)", message)

    def warn_not_finite(self) -> None:
        self.warn_once("not finite", "KV with a NaN or an infinity was dropped, and not shared")

    def refresh(self, *, may_create: bool = False) -> None:
        """Catch up with the pool now, unless another thread is still at it a moment later.

        Creating a pool can take minutes, so a thread that serves requests must not allow it.
        """
        if not self._refreshing.acquire(timeout=_POLL_SECONDS):
            return
        try:
            if not self._closed:
                self._catch_up(may_create)
                self._last_fault = ""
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

    def _start(self, *, may_create: bool) -> None:
        self._attached = None
        self._refreshing = threading.Lock()
        self._pid = os.getpid()
        self.refresh(may_create=may_create)
        threading.Thread(
            target=_follow, args=(weakref.ref(self),), name="shmcache-connection", daemon=True
        ).start()

    def _catch_up(self, may_create: bool) -> None:
        namespace, client = self._namespace, self._attached
        name = namespace.name if namespace else None
        if client is not None and (client.closed or client.replaced()):
            # Other threads may still be using it. It detaches when the last of them is done.
            self._attached = client = None
        if client is None or client.namespace != name:
            client = client.beside(name, self._name) if client else self._open(name, may_create)
            if name is None:
                client.report_copy_method("")  # Only then does `stats` list the client.
            self._on_attach(client)
            self._attached, self._described = client, None
            where = f"the namespace {name} in " if name else ""
            self._logger.info("shmcache: %s uses %sthe pool '%s'", self._name, where, self.pool)
        if namespace is None:
            return
        if namespace.fields and namespace != self._described:
            _describe(client, namespace)
            self._described = namespace
        if reason := self._clear_reason:
            client.clear_because(reason)
            self._clear_reason = ""
            self._logger.warning("shmcache: cleared '%s' for every engine: %s", name, reason)

    def _open(self, namespace: str | None, may_create: bool) -> EngineClient:
        try:
            return EngineClient.open(self.pool, namespace, self._name)
        except shmcache.PoolNotFound:
            if self._size is None or self._closed or not may_create:
                raise
        if time.monotonic() < self._create_after:
            raise shmcache.PoolNotFound(self._last_fault)
        self._create_after = time.monotonic() + _CREATE_RETRY_SECONDS
        shmcache.create(self.pool, size=self._size, namespace=namespace or "default").close()
        self._create_after = 0.0
        return EngineClient.open(self.pool, namespace, self._name)

    def _detach(self) -> None:
        client, self._attached = self._attached, None
        if client is not None:
            client.close()


def _follow(reference: weakref.ref[Connection]) -> None:
    """Run until the connection is closed or no longer referenced."""
    while True:
        time.sleep(_POLL_SECONDS)
        if (connection := reference()) is None or connection._closed:
            return
        connection.refresh(may_create=True)
        del connection


def _describe(client: EngineClient, namespace: Namespace) -> None:
    """Record the fields, as far as there is room. Other engines' copies of the weights stay."""
    remarks = {}
    if warning := namespace.fields.get(WARNING):
        remarks[WARNING] = warning[:_WARNING_CHARACTERS]
    if own := _copies_in(namespace.fields):
        present = (it.fields for it in client.stats().namespaces if it.name == namespace.name)
        copies = dict.fromkeys(own + _copies_in(next(present, {})))
        remarks[COPIES] = ",".join(list(copies)[:_MOST_COPIES])
    fields = {**remarks, **namespace.fields} | remarks
    while len(json.dumps(fields, separators=(",", ":"))) > _DESCRIPTION_BYTES:
        fields.popitem()
    client.describe(fields)


def copies_remark(digests: Iterable[tuple[str, str]]) -> dict[str, str]:
    """Return the field that records the digest of each copy of some weights."""
    text = ",".join(dict.fromkeys(f"{copy}={digest}" for copy, digest in digests if copy))
    return {COPIES: text} if text else {}


def known_copies(pool: str | None) -> dict[str, str]:
    """Return the digests that engines have recorded in this pool, by `Weights.copy`."""
    try:
        with EngineClient.open(pool, None, "shmcache") as client:
            namespaces = client.stats().namespaces
    except (*FAULTS, ValueError):
        return {}
    pairs = (entry.partition("=") for it in namespaces for entry in _copies_in(it.fields))
    return {copy: digest for copy, _, digest in pairs if digest}


def _copies_in(fields: Mapping[str, str]) -> list[str]:
    return [entry for entry in fields.get(COPIES, "").split(",") if entry]
