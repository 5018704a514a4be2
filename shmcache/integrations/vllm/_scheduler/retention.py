"""Keeps the prefixes that requests ask to be kept, and frees those that they are done with.

The pool holds each retention, so that outlasts the engine. The names of leases are kept here, for
each tenant apart. A chunk has one deadline, so one that several leases share keeps the latest.
"""

from __future__ import annotations

import heapq
import time
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field

from shmcache._client.engine import MAX_RETENTION, EngineClient
from shmcache.integrations._common.connection import Connection
from shmcache.integrations.vllm._keys import Tail
from shmcache.integrations.vllm._scheduler.hints import Hints
from shmcache.integrations.vllm._scheduler.prefix import Prefix
from shmcache.integrations.vllm._scheduler.request import RequestState

#: Beyond so many leases, or keys in them, a retention can no longer be ended by its name.
MAX_LEASES, MAX_KEYS = 80_000, 1 << 20
#: A tenant may take this many times what is left of each, so that there is room for the others.
#: Alone, it gets the 64,000 leases that vLLM allows.
_SHARE = 4

#: Keys that are retained together: a chain, a window or a tail.
Run = tuple[bytes, ...]


@dataclass
class _Lease:
    ends: float = 0.0
    runs: list[Run] = field(default_factory=list)


class Retention:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._leases: dict[tuple[int, str], _Lease] = {}
        #: In how many of the leases' runs each key is, and the sum of that.
        self._holders: Counter[bytes] = Counter()
        self._held_keys = 0
        #: By tenant, how many leases it has, and how many keys they hold.
        self._taken: dict[int, tuple[int, int]] = {}
        #: The deadlines that released leases have left on keys which others still hold.
        self._inherited: dict[bytes, float] = {}
        #: By tenant, the requests whose hints will retain something when they end.
        self._pending: dict[int, dict[RequestState, Hints]] = {}
        #: A heap of the times at which leases end, or did before they were extended or released.
        self._ends: list[tuple[float, tuple[int, str]]] = []

    def begin(self, state: RequestState) -> None:
        """A request has arrived."""
        if (hints := state.controls.hints) is None:
            return
        self._forget_expired()
        for names, drop in (hints.invalidations, True), (hints.releases, False):
            for name in names:
                for other in self._pending.get(state.tenant, {}).values():
                    if other.message != hints.message:
                        other.retains.pop(name, None)
                self._release((state.tenant, name), drop=drop)
        if hints.retains:
            self._pending.setdefault(state.tenant, {})[state] = hints

    def end(self, state: RequestState) -> None:
        """A request has ended, and so have its saves."""
        pending = self._pending.get(state.tenant, {})
        retains = hints.retains if (hints := pending.pop(state, None)) else {}
        if not pending:
            self._pending.pop(state.tenant, None)
        seconds, prefix = state.controls.retain_seconds, state.prefix
        if prefix is None or not (retains or seconds or state.controls.is_last_turn):
            return
        tails = {prefix.tail, state.saves.tail if state.saves else None}
        prefix.search(prefix.digests.known())
        if state.controls.is_last_turn:
            prefix.attempt(lambda client: _free(client, prefix, tails), None)
        if longest := max([seconds or 0, *retains.values()]):
            runs = prefix.attempt(lambda c: _retain(c, _runs(prefix, tails), longest), list[Run]())
            for name, its_seconds in retains.items() if runs else ():
                self._grant((state.tenant, name), runs, its_seconds)

    def _grant(self, name: tuple[int, str], runs: list[Run], seconds: float) -> None:
        """A lease that is granted again covers its earlier requests too, and never gets shorter."""
        now = time.monotonic()
        lease = self._remove(name)
        if lease is None or lease.ends <= now:
            lease = _Lease()
        is_extended, lease.ends = now + seconds >= lease.ends, max(lease.ends, now + seconds)
        earlier = [old for old in lease.runs if not any(new[: len(old)] == old for new in runs)]
        again, left = earlier + ([] if is_extended else runs), lease.ends - now
        kept = self._connection.attempt(lambda client: _retain(client, again, left), list[Run]())
        lease.runs = kept + (runs if is_extended else [])
        count = sum(map(len, lease.runs))
        if not self._has_room(name[0], count):
            message = "a tenant has so many leases that hints cannot end its new ones early"
            self._connection.warn_once("leases", message)
            return
        self._leases[name] = lease
        self._count(name[0], 1, count)
        for run in lease.runs:
            self._holders.update(run)
        heapq.heappush(self._ends, (lease.ends, name))
        if len(self._ends) > 2 * MAX_LEASES:
            self._ends = sorted((it.ends, its_name) for its_name, it in self._leases.items())

    def _has_room(self, tenant: int, keys: int) -> bool:
        own_leases, own_keys = self._taken.get(tenant, (0, 0))
        free_leases, free_keys = MAX_LEASES - len(self._leases), MAX_KEYS - self._held_keys - keys
        return own_leases < _SHARE * free_leases and own_keys <= _SHARE * free_keys

    def _count(self, tenant: int, leases: int, keys: int) -> None:
        own_leases, own_keys = self._taken.pop(tenant, (0, 0))
        self._held_keys += keys
        if own_leases + leases:
            self._taken[tenant] = own_leases + leases, own_keys + keys

    def _release(self, name: tuple[int, str], *, drop: bool) -> None:
        if (lease := self._leases.get(name)) is None:
            return
        ends = {key: max(lease.ends, self._inherited.get(key, 0)) for r in lease.runs for key in r}
        self._remove(name)
        self._inherited |= {key: end for key, end in ends.items() if key in self._holders}
        keys = [key for key in ends if key not in self._holders]
        left = max((ends[key] for key in keys), default=lease.ends) - time.monotonic()
        self._connection.attempt(lambda c: c.end_retention(keys, within=left, drop=drop), None)

    def _remove(self, name: tuple[int, str]) -> _Lease | None:
        lease, holders = self._leases.pop(name, None), self._holders
        if lease is None:
            return None
        self._count(name[0], -1, -sum(map(len, lease.runs)))
        for run in lease.runs:
            for key in run:
                if (others := holders.pop(key) - 1) > 0:
                    holders[key] = others
                else:
                    self._inherited.pop(key, None)
        return lease

    def _forget_expired(self) -> None:
        now = time.monotonic()
        while self._ends and self._ends[0][0] <= now:
            _, name = heapq.heappop(self._ends)
            if (lease := self._leases.get(name)) and lease.ends <= now:
                self._remove(name)


def _runs(prefix: Prefix, tails: Collection[Tail | None]) -> list[Run]:
    """All that a hit needs, on the prompt alone or on the prompt and its answer."""
    size, prompt = prefix.layout.chunk_tokens, prefix.request.num_prompt_tokens
    ends = {min(end, prefix.chain) for end in ((prompt - 1) // size, prompt // size, prefix.chain)}
    parts = [prefix.chains(prefix.chain), *(prefix.windows(prefix.usable(end)) for end in ends)]
    parts += [prefix.tail_keys(tail) for tail in tails if tail]
    return list(dict.fromkeys(tuple(keys) for part in parts for keys in part.values()))


def _retain(client: EngineClient, runs: list[Run], seconds: float) -> list[Run]:
    """Returns as much of the runs as is retained."""
    return [kept for run in runs if (kept := run[: client.retain(run, seconds)])]


def _free(client: EngineClient, prefix: Prefix, tails: Collection[Tail | None]) -> None:
    """Free the tails, the chains back to a branch, and the windows and states beyond it."""
    for tail in filter(None, tails):
        for keys in prefix.tail_keys(tail).values():
            client.free_unshared(keys[-1:])
    chains = prefix.chains(prefix.chain).values()
    freed = prefix.digests.get(
        prefix.chain - min(map(client.free_unshared, chains), default=0), prefix.chain
    )
    for part in prefix.layout.windowed:
        client.end_retention(part.keys(freed), within=MAX_RETENTION, drop=True)
