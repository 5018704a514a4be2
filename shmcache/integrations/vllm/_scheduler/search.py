"""Finds how much of a request the pool can supply. A hit needs every lane."""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from typing import Any

from shmcache import Cache
from shmcache._pool.native import lib
from shmcache.integrations.vllm._groups.groups import Group
from shmcache.integrations.vllm._keys import Digests, shard_group_keys
from shmcache.integrations.vllm._messages import ShardGroup

#: The pool's eviction tells requests apart by their new chunks, up to this many. Keys further
#: ahead would teach it nothing, and would cost a long prompt milliseconds in one step.
AHEAD = 32
_LEASE = 2.0  # seconds from admission until the workers have surely pinned


def has_tiers(cache: Cache) -> bool:
    """Whether a daemon serves a disk or a remote tier for this pool right now."""
    return bool(lib.shmc_tier_is_served(cache._pool.handle))


class Search:
    def __init__(
        self,
        groups: Sequence[Group],
        lanes: Sequence[ShardGroup],
        managers: Sequence[Any],
        tokens: int,
    ) -> None:
        self._managers, self._chunk_tokens = managers, tokens
        self._chained = [lane for lane in lanes if groups[lane.group].chained]
        self._windowed = [lane for lane in lanes if not groups[lane.group].chained]

    def chain(self, cache: Cache, digests: Digests, known: int = 0) -> int:
        """How many leading chunks are in every chained lane. Changes nothing in the pool.

        `known` is an earlier answer. Chains lose their tails first, so it stands while its last
        chunk does, and a request that waits for blocks costs each step next to nothing.
        """
        found = known if known and self._present(cache, digests, known - 1, self._chained) else 0
        while found < digests.known() and self._present(cache, digests, found, self._chained):
            found += 1
        return found

    def usable(self, cache: Cache, digests: Digests, end: int) -> int:
        """The most chunks, up to `end`, after which every windowed lane has its window."""
        while end:
            gaps = (
                chunk
                for lane in self._windowed
                for chunk in range(self._window_start(lane, end), end)
                if not self._present(cache, digests, chunk, [lane])
            )
            # Every shorter hit that reaches past a gap has that gap in its window too.
            if (gap := next(gaps, None)) is None:
                break
            end = gap
        return end

    def mark(self, cache: Cache, digests: Digests, hit: int, *, loading: bool) -> None:
        """Tell the pool that the prefix is in use, even if the engine's own cache served it."""
        lease = _LEASE if loading else 0.0
        for lane in self._chained:
            cache.lookup(shard_group_keys(digests.get(0, hit + AHEAD), lane), lease=lease)
        for lane in self._windowed if hit else ():
            window = digests.get(self._window_start(lane, hit), hit)
            cache.lookup(shard_group_keys(window, lane), lease=lease)

    def prefetch(
        self, cache: Cache, digests: Digests, found: int, timeout: float
    ) -> Iterator[None]:
        """Bring what the lower tiers have into the pool. Yields while it is worth waiting."""
        deadline = time.monotonic() + timeout

        def fetch(chains: list[list[bytes]]) -> Iterator[None]:
            if (left := deadline - time.monotonic()) > 0:
                futures: list[Future[int]] = [cache.prefetch(c, timeout=left) for c in chains]
                while not all(f.done() for f in futures) and time.monotonic() < deadline:
                    yield

        # One chunk first: most prompts are in no tier, and then none of the rest is hashed.
        for end in (found + 1, digests.known()):
            if found < end <= digests.known():
                yield from fetch(
                    [shard_group_keys(digests.get(0, end), lane) for lane in self._chained]
                )
                if (found := self.chain(cache, digests, found)) < end:
                    break
        yield from fetch(
            [
                shard_group_keys(digests.get(self._window_start(lane, found), found), lane)
                for lane in (self._windowed if found else ())
            ]
        )

    def _window_start(self, lane: ShardGroup, hit: int) -> int:
        # Less one token, because a hit that covers a whole prompt gives its last token back.
        skipped = self._managers[lane.group].get_num_skipped_tokens(hit * self._chunk_tokens - 1)
        return int(skipped) // self._chunk_tokens

    def _present(
        self, cache: Cache, digests: Digests, chunk: int, lanes: Sequence[ShardGroup]
    ) -> bool:
        digest = digests.get(chunk, chunk + 1)
        return all(shard_group_keys(digest, lane)[0] in cache for lane in lanes)
