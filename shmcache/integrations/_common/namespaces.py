"""The namespaces of one engine: the one that it writes, and the one that shmcache 0.1 gave it.

Version 0.1 put the model's folder name and file times in a namespace, so identical weights did not
always share. The current namespace depends on the content of the weights alone. These rules keep
an upgrade from costing anything:

1. The released namespace is read as well.
2. It is the one written while the current one is not known yet, and while an engine of version 0.1
   is attached to it, so that a rolling upgrade shares in both directions.
3. The two name each other as aliases, and a clear of either one clears the other.
"""

from __future__ import annotations

import logging
import os
import threading
import time
import weakref
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from shmcache import Cache
from shmcache._engine import reports
from shmcache._engine.pool import pool_id, pool_name
from shmcache._engine.remarks import ALIASES, COPIES, SUPERSEDED, UPGRADED_CLIENT, WARNING
from shmcache.integrations._common import description
from shmcache.integrations._common.connection import FAULTS, ReconnectingCache

_WATCH_SECONDS = 0.5
_WATCH_SHARE = 0.002  # Reading a large pool's stats is slow, so it gets this share of a core.
# A clear of the released namespace so soon after one of the current namespace is not passed back.
_ECHO_SECONDS = 10.0
_LOCK_SECONDS = 0.05


class Namespace(NamedTuple):
    name: str
    fields: Mapping[str, str]


@dataclass(eq=False)
class _Member:
    namespace: Namespace
    connection: ReconnectingCache
    #: Why it has to be cleared before it is used again, or "" if it need not be.
    clear_reason: str = ""
    #: The pool and the epoch in which it was last seen.
    seen: tuple[int, int] | None = None
    #: The remarks that were last recorded on it.
    remarks: dict[str, str] | None = None


class EngineNamespaces:
    """Connects an engine to its namespaces. Threads may share it.

    `released` is None if version 0.1 had no namespace for this engine. With `read_released` false,
    it serves only as a name for clears and quotas, because its KV may differ from this engine's.
    Call `use` with the current namespace or with None if that is not known yet.
    """

    def __init__(
        self,
        pool: str | None,
        client: str,
        *,
        released: Namespace | None,
        read_released: bool,
        size: int | str | None,
        logger: logging.Logger,
    ) -> None:
        self.pool = pool_name(pool)
        self._client, self._size, self._logger = client, size, logger
        self._read_released = read_released and released is not None
        self._lock = threading.RLock()
        self._serving = False  # The first call of `use` ends the engine's start-up.
        self._current: _Member | None = None
        # Our client has another name there, by which it is told from an engine of version 0.1.
        self._released = released and self._connect(released, client + UPGRADED_CLIENT)
        self._warning = ""
        self._pending_clear_reason = ""  # A clear that came while the current one was unknown.
        self._released_engine_attached = False
        self._current_cleared_at = -_ECHO_SECONDS
        self._closed = False
        self._watcher_pid = 0

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(member.namespace.name for member in self._members())

    def use(self, current: Namespace | None, *, warning: str = "", alone: bool = False) -> None:
        """Set the current namespace, or None while it is unknown, and say why it is not shared.

        With `alone`, the released namespace is dropped for good.
        """
        with self._lock:
            if self._closed:
                return
            if alone and self._released:
                self._released.connection.close()
                self._released, self._read_released = None, False
            if current != (self._current and self._current.namespace):
                if self._current:
                    self._current.connection.close()
                self._current = current and self._connect(current, self._client)
                if self._current:
                    self._current.clear_reason = self._pending_clear_reason
                    self._pending_clear_reason = ""
            self._warning, self._serving = warning, True
        if self._closed:  # Another thread has closed the members, and may have missed the new one.
            self.close()
            return
        self._inspect_pool()
        self._watch_in_this_process()

    def warn(self, warning: str) -> bool:
        """Have `stats` and `doctor` show this. Returns False if there is a warning already."""
        if self._warning:
            return False
        self._warning = warning
        return True

    def readable(self) -> list[ReconnectingCache]:
        """Return the namespaces to read now. The first is the one to write."""
        self._watch_in_this_process()
        if not self._propagate_clears():
            return []
        members = [self._current, self._released if self._read_released else None]
        if self._released_engine_attached:
            members.reverse()
        return [member.connection for member in members if member and not member.clear_reason]

    def connection(self, name: str) -> ReconnectingCache | None:
        """Return the connection to a namespace, unless it is no longer ours or awaits a clear."""
        for member in self._members():
            if member.namespace.name == name and not member.clear_reason:
                return member.connection
        return None

    @property
    def released_connection(self) -> ReconnectingCache | None:
        return self._released.connection if self._released else None

    def clear(self, reason: str) -> bool:
        """Empty the namespaces. One that cannot be emptied now is not used until it has been.

        Returns False if a pool that is still there could not be cleared.
        """
        with self._lock:
            self._pending_clear_reason = "" if self._current else reason
            for member in self._members():
                member.clear_reason = reason
            results = [self._clear_if_pending(member) for member in self._members()]
        return all(results)

    def close(self) -> None:
        self._closed = True
        for member in self._members():
            member.connection.close()

    def _members(self) -> list[_Member]:
        return [member for member in (self._current, self._released) if member]

    def _connect(self, namespace: Namespace, client: str) -> _Member:
        connection = ReconnectingCache(
            self.pool, namespace.name, client, self._size, self._logger, serving=self._serving
        )
        member = _Member(namespace, connection)
        _was_cleared(member)
        return member

    def _propagate_clears(self) -> bool:
        """Carry a clear that someone made of one namespace to the other. False if that is busy."""
        if not self._lock.acquire(timeout=_LOCK_SECONDS):
            return False
        try:
            current, released = self._current, self._released
            if current and released:
                self._follow_clear(current, released)
            for member in self._members():
                self._clear_if_pending(member)
            return True
        finally:
            self._lock.release()

    def _follow_clear(self, current: _Member, released: _Member) -> None:
        current_cleared, released_cleared = _was_cleared(current), _was_cleared(released)
        if current_cleared:
            self._current_cleared_at = time.monotonic()
            if not released_cleared:
                released.clear_reason = "the namespace that replaces it was cleared"
        # Soon after a clear of the current one, this is just another engine carrying that over.
        elif released_cleared and time.monotonic() > self._current_cleared_at + _ECHO_SECONDS:
            current.clear_reason = "the namespace that it replaces was cleared"

    def _clear_if_pending(self, member: _Member) -> bool:
        cache = member.connection.cache() if member.clear_reason else None
        try:
            # If the pool was replaced, the clear waits for the new one.
            if cache is not None and not cache.replaced():
                reports.clear(cache, member.clear_reason)
                member.clear_reason = ""
                _was_cleared(member)
                if member is self._current:
                    self._current_cleared_at = time.monotonic()
        except FAULTS as fault:
            self._logger.debug("shmcache: the namespace is not cleared yet: %s", fault)
            return False
        return True

    def _inspect_pool(self) -> None:
        """Look for engines of version 0.1, and restore descriptions that others have replaced."""
        members = self._members()
        stats = members[0].connection.attempt(Cache.stats, None) if members else None
        if stats is None:
            return
        released = self._released
        self._released_engine_attached = released is not None and any(
            (client.name, client.namespace) == (self._client, released.namespace.name)
            for client in stats.clients
        )
        present = {namespace.name: namespace.fields for namespace in stats.namespaces}
        for member in members:
            self._describe(member, members, present.get(member.namespace.name, {}))

    def _describe(self, member: _Member, members: list[_Member], present: dict[str, str]) -> None:
        remarks = {}
        if others := [other.namespace.name for other in members if other is not member]:
            remarks[ALIASES] = others[0]
        if member is not members[0]:
            remarks[SUPERSEDED] = "yes"
        elif self._warning:
            remarks[WARNING] = self._warning
        ours = {**remarks, **member.namespace.fields}
        fields = description.merged(ours, present)
        lists = (ALIASES, COPIES)
        # Other remarks differ between engines, which must not take turns at overwriting them.
        if (
            remarks != member.remarks
            or not present
            or any(fields.get(name) != present.get(name) for name in lists)
        ):
            member.connection.attempt(lambda cache: cache.describe(fields), None)
            member.remarks = remarks

    def _watch_in_this_process(self) -> None:
        if self._watcher_pid != os.getpid():
            if self._watcher_pid:  # A forked child has no thread, and may find the lock held.
                self._lock = threading.RLock()
            self._watcher_pid = os.getpid()
            threading.Thread(
                target=_watch, args=(weakref.ref(self),), name="shmcache-namespaces", daemon=True
            ).start()


def _was_cleared(member: _Member) -> bool:
    """Whether the namespace has been cleared since the last call."""
    before = member.seen
    member.seen = now = member.connection.attempt(lambda c: (pool_id(c), c.epoch), None)
    return before is not None and now is not None and before[0] == now[0] and before != now


def _watch(reference: weakref.ref[EngineNamespaces]) -> None:
    """Run until the namespaces are closed or no longer referenced."""
    inspect_after = 0.0
    while True:
        time.sleep(_WATCH_SECONDS)
        if (namespaces := reference()) is None or namespaces._closed:
            return
        namespaces._propagate_clears()
        if time.monotonic() >= inspect_after:
            began = time.thread_time()
            namespaces._inspect_pool()
            inspect_after = time.monotonic() + (time.thread_time() - began) / _WATCH_SHARE
        del namespaces
