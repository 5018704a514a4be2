"""Finds how much of a request the pool can supply. A hit needs every shard group.

No call here changes the pool, so an engine may repeat them while a request waits.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Protocol

from shmcache._client.cache import Cache
from shmcache._engine.groups import Group, ShardGroup
from shmcache._engine.prefixes import find
from shmcache._engine.reports import count_evicted


class Prompt(Protocol):
    """A request's tokens as one digest for each chunk. The digests may be made on demand."""

    @property
    def num_tokens(self) -> int: ...

    def get(self, first: int, end: int) -> list[bytes]: ...


class PrefixSearch:
    """Searches the pool for a prompt's chunks.

    `block_bytes` gives the size of one block in each of the shard groups that a hit needs.
    """

    def __init__(self, groups: Mapping[int, Group], block_bytes: Mapping[ShardGroup, int]) -> None:
        self._groups = groups
        self.chunk_bytes = {
            shard_group: nbytes * groups[shard_group.group].stored_blocks
            for shard_group, nbytes in sorted(block_bytes.items())
        }
        self.chained = [
            shard_group for shard_group in self.chunk_bytes if groups[shard_group.group].chained
        ]
        self.windowed = [
            shard_group for shard_group in self.chunk_bytes if not groups[shard_group.group].chained
        ]

    def bytes_per_chunk(self, shard_groups: Iterable[ShardGroup]) -> int:
        return sum(self.chunk_bytes[shard_group] for shard_group in shard_groups)

    def chain(self, cache: Cache, prompt: Prompt, end: int, known: int = 0) -> int:
        """How many leading chunks, up to `end`, are in every chained shard group.

        `known` is an earlier answer. Chains lose their tails first, so that answer stands while its
        last chunk does, and a request that waits for blocks costs each step next to nothing.
        """
        if not self.chained:
            return end
        known = min(known, end)
        found = known if known and self._count(cache, prompt.get(known - 1, known)) else 0
        batch = 1  # It grows, so that a miss hashes few chunks and a long hit makes few calls.
        while found < end:
            digests = prompt.get(found, min(found + batch, end))
            found += (present := self._count(cache, digests))
            if present < batch:
                break
            batch *= 2
        return found

    def usable(self, cache: Cache, prompt: Prompt, end: int) -> int:
        """The most chunks, up to `end`, after which every other shard group has its window."""
        while (gap := self.first_gap(cache, prompt, end)) < end:
            end = gap  # Every shorter hit that reaches past a gap has that gap in its window too.
        return end

    def first_gap(self, cache: Cache, prompt: Prompt, hit: int) -> int:
        """The first chunk that is missing from the windows of this hit, or else `hit`."""
        windows = self.windows(prompt, hit).values()
        return min((hit - len(keys) + find(cache, keys) for keys in windows), default=hit)

    def chains(self, prompt: Prompt, end: int) -> dict[ShardGroup, list[bytes]]:
        """The keys of the first `end` chunks of each chained shard group."""
        digests = prompt.get(0, end) if self.chained else []
        return {shard_group: shard_group.keys(digests) for shard_group in self.chained}

    def windows(self, prompt: Prompt, hit: int) -> dict[ShardGroup, list[bytes]]:
        """The keys that a hit of this length needs from each of the other shard groups."""
        return {
            shard_group: shard_group.keys(prompt.get(first, hit))
            for shard_group in (self.windowed if hit else ())
            if (first := self._groups[shard_group.group].first_needed(hit, prompt.num_tokens)) < hit
        }

    def reach_without_eviction(self, cache: Cache, prompt: Prompt, chain: int, end: int) -> int:
        """How long the hit would have been but for recent evictions, or 0 if they cost nothing."""
        # One key is tried first, so that a new prompt is not hashed to its end.
        for stop in (chain + 1, end) if chain < end else ():
            digests = prompt.get(chain, stop)
            reach = chain + min(
                _had(cache, shard_group.keys(digests)) for shard_group in self.chained
            )
            if reach < stop or stop == end:
                chain = reach
                break
        windows = self.windows(prompt, chain).values()
        whole = all(_had(cache, [key]) for keys in windows for key in keys)
        return chain if whole else 0

    def _count(self, cache: Cache, digests: list[bytes]) -> int:
        return min(find(cache, shard_group.keys(digests)) for shard_group in self.chained)


def _had(cache: Cache, keys: list[bytes]) -> int:
    """How many leading keys are present or were evicted recently."""
    present = find(cache, keys)
    return present + count_evicted(cache, keys[present:]) if present < len(keys) else present
