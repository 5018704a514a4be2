"""One request's prefix in the pool: how much of it is there, and what eviction is told of it.

A hit needs every shard group. Positions count chunks unless their names say otherwise.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import TypeVar

from vllm.v1.request import Request

from shmcache._client.engine import EngineClient, PoolEpoch, Usage, with_purges
from shmcache.integrations._common.connection import Connection
from shmcache.integrations.vllm._groups import Layout, ShardGroup
from shmcache.integrations.vllm._keys import Digests, Tail, tenant_in
from shmcache.integrations.vllm._messages import Scope

T = TypeVar("T")

#: Eviction tells requests apart by their new chunks, up to this many. While the pool has room, more
#: keys would teach it little, and would cost a long prompt milliseconds in one step.
KEYS_AHEAD = 32
#: Chunks are kept for this long for a load to come, which then pins them itself.
LEASE_SECONDS = 2.0
#: A model with no attention has no chain that says where a tail is. It is sought for this far.
_TAIL_SEARCH_TOKENS = 4096


class Prefix:
    """A request's chunks under one scope. Any fault of the pool looks like their absence.

    Only `mark` and `end_lease` change the pool, so a request may search again while it waits.
    """

    def __init__(
        self, request: Request, scope: Scope, digests: Digests, layout: Layout, pool: Connection
    ) -> None:
        self.request, self.scope, self.digests, self.layout = request, scope, digests, layout
        self._connection, self._tenant = pool, tenant_in(request)
        #: The leading chunks that every chained group had at the last `search`.
        self.chain = 0
        #: The leading chunks that could be loaded then, which also needs the other groups' windows.
        self.hit = 0
        #: The longest tail beyond those that could be loaded at the last `search_tail`.
        self.tail: Tail | None = None
        #: By chunk, one shard group's keys for all lengths, which a waiting request tries often.
        self._tail_probes: dict[int, list[bytes]] = {}

    def attempt(self, work: Callable[[EngineClient], T], miss: T) -> T:
        """Return `work(client)`, or `miss` if the engine has left the scope's namespace."""
        if self._connection.namespace != self.scope.namespace:
            return miss
        return self._connection.attempt(work, miss)

    def pool_epoch(self, purges: int | None = None) -> PoolEpoch | None:
        """With `purges`, it is for saves that the tenant's purges since that mark must stop."""
        here = self.attempt(lambda client: client.pool_epoch, None)
        return here and here._replace(epoch=with_purges(*here, purges))

    def loadable_chunks(self) -> int:
        return min(self.layout.loadable_chunks(self.request), self.digests.known())

    def has_room(self, chunks: int) -> bool:
        """Whether so many more chunks of the chains would evict nothing."""
        nbytes = max(0, chunks) * self.layout.bytes_per_chunk(self.layout.chained)
        return self.attempt(lambda client: client.has_room(nbytes, self._tenant), True)

    # Keys

    def chains(self, end: int) -> dict[ShardGroup, list[bytes]]:
        """The keys of the first `end` chunks of each chained shard group."""
        digests = self.digests.get(0, end) if self.layout.chained else []
        return {part: part.keys(digests) for part in self.layout.chained}

    def windows(self, hit: int) -> dict[ShardGroup, list[bytes]]:
        """The keys that a hit of this length needs from each of the other shard groups."""
        groups, tokens = self.layout.groups, self.request.num_tokens
        return {
            part: part.keys(self.digests.get(first, hit))
            for part in (self.layout.windowed if hit else ())
            if (first := groups[part.group].first_needed(hit, tokens)) < hit
        }

    def tail_keys(self, tail: Tail) -> dict[ShardGroup, list[bytes]]:
        """What a hit that ends with this tail needs beyond the chains: its windows, and itself."""
        layout, keys = self.layout, {}
        chunk = tail.tokens // layout.chunk_tokens
        for part in layout.chunk_bytes:
            group = layout.groups[part.group]
            first = (
                group.first_block(min(tail.tokens, self.request.num_tokens - 1))
                // group.chunk_blocks
            )
            window = [] if group.chained or group.checkpointed else self.digests.get(first, chunk)
            keys[part] = part.keys([*window, tail.digest])
        return keys

    # Searching

    def search(self, end: int) -> None:
        """Set `chain` and `hit`, to at most `end`."""
        self.chain = self.find_chain(end, self.chain)
        self.hit = self.usable(self.chain)

    def search_tail(self, most_tokens: int) -> None:
        """Set `tail`, to one that serves at most so many tokens. Call `search` first."""
        request, layout, size = self.request, self.layout, self.layout.chunk_tokens
        if most_tokens >= request.num_tokens - 1:
            most_tokens = request.num_tokens - (not layout.can_give_back(request.num_tokens))
        # A tail follows the chain, or else a checkpoint beyond which only attention KV matched.
        most_tokens = min(most_tokens, layout.longest_tail(request))
        chunks = sorted({self.hit, self.chain}) if layout.checkpointed else [self.chain]
        if not layout.chained:
            chunks = list(
                range(self.hit, min(self.chain, self.hit + _TAIL_SEARCH_TOKENS // size) + 1)
            )
        tails = (self._find_tail(chunk, most_tokens) for chunk in reversed(chunks))
        self.tail = next(filter(None, tails), None)

    def find_chain(self, end: int, known: int = 0) -> int:
        """How many leading chunks, up to `end`, are in every chained shard group.

        `known` is an earlier answer. Chains lose their ends first, so that answer stands while its
        last chunk does, and a request that waits for blocks costs each step next to nothing.
        """
        if not self.layout.chained:
            return self.attempt(lambda client: end, 0)
        known = min(known, end)
        found = known if known and self._count(self.digests.get(known - 1, known)) else 0
        batch = 1  # It grows, so that a miss hashes few chunks and a long hit makes few calls.
        while found < end:
            found += (present := self._count(self.digests.get(found, min(found + batch, end))))
            if present < batch:
                break
            batch *= 2
        return found

    def usable(self, end: int) -> int:
        """The most chunks, up to `end`, after which every other shard group has its window."""
        while (gap := self.first_gap(end)) < end:
            end = gap  # Every shorter hit that reaches past a gap has that gap in its window too.
        return end

    def first_gap(self, hit: int) -> int:
        """The first chunk that is missing from the windows of this hit, or else `hit`."""
        windows = self.windows(hit).values()
        return min((hit - len(keys) + self.count_present(keys) for keys in windows), default=hit)

    def count_present(self, keys: list[bytes]) -> int:
        return self.attempt(lambda client: client.find(keys), 0)

    # Eviction

    def mark(self, end: int, hit: int, *, lease: bool = False, usage: Usage = Usage.PLAIN) -> int:
        """Mark the chains up to `end` and the windows of `hit`. Returns the shortest chain."""
        seconds = LEASE_SECONDS if lease else 0.0

        def work(client: EngineClient) -> int:
            for keys in self.windows(hit).values():
                client.mark(keys, lease=seconds)
            chains = self.chains(end).values()
            return min((client.mark(c, lease=seconds, usage=usage) for c in chains), default=0)

        return self.attempt(work, 0)

    def mark_tail(self, tail: Tail, *, lease: bool) -> None:
        def work(client: EngineClient) -> None:
            for keys in self.tail_keys(tail).values():
                client.mark(keys, lease=LEASE_SECONDS if lease else 0.0)

        self.attempt(work, None)

    def end_lease(self, age: float, tail: Tail | None) -> None:
        """End the leases that were taken on the hit so many seconds ago."""

        def work(client: EngineClient) -> None:
            leased = self.chains(self.chain) | self.windows(self.hit)
            for keys in (*leased.values(), *(self.tail_keys(tail).values() if tail else ())):
                client.end_lease(keys, within=LEASE_SECONDS - age + 0.01)  # The pool rounds times.

        if age < LEASE_SECONDS:
            self.attempt(work, None)

    def _find_tail(self, chunk: int, most_tokens: int) -> Tail | None:
        """One shard group is asked for every length, and the others only for what that one has."""
        digests, part = self.digests.tails(chunk, most_tokens), next(iter(self.layout.chunk_bytes))
        if len(keys := self._tail_probes.get(chunk, [])) != len(digests):
            keys = self._tail_probes[chunk] = part.keys(digests)
        while keys and (count := self.attempt(operator.methodcaller("find_last", keys), 0)):
            tail = Tail(chunk * self.layout.chunk_tokens + count, digests[count - 1])
            if all(self.count_present(some) == len(some) for some in self.tail_keys(tail).values()):
                return tail
            keys = keys[: count - 1]
        return None

    def _count(self, digests: list[bytes]) -> int:
        return min(self.count_present(part.keys(digests)) for part in self.layout.chained)
