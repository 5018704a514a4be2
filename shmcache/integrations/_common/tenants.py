"""Whose the KV is that a backend is asked to store, if the engine does not say in that call."""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Hashable, Iterable

from shmcache._client.engine import Owner


class Owners:
    """The last `capacity` owners that were noted, under any names. Threads may share it."""

    def __init__(self, capacity: int = 1 << 16) -> None:
        self._capacity = capacity
        self._owners: OrderedDict[Hashable, Owner] = OrderedDict()
        self._lock = threading.Lock()

    def __bool__(self) -> bool:
        return bool(self._owners)

    def note(self, names: Iterable[Hashable], owner: Owner) -> None:
        with self._lock:
            for name in names:
                self._owners[name] = owner
                self._owners.move_to_end(name)
            while len(self._owners) > self._capacity:
                self._owners.popitem(last=False)

    def get(self, name: Hashable) -> Owner | None:
        with self._lock:
            return self._owners.get(name)

    def note_request(self, tenant: int, purges: int | None) -> None:
        """After a purge, a tenant's KV is stored again only once it has sent another request."""
        if tenant:
            self.note([tenant], Owner(tenant, purges))

    def of_tenant(self, tenant: int) -> Owner:
        return self.get(tenant) or Owner(tenant)
