"""Remembers which chunks a router has been told of, and finds those that the pool has lost.

The pool does not say what it evicts, so this polls. The announced chunks form a tree, and the pool
evicts a prefix from its end, so only the tree's leaves need polling.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

#: With 256 tokens in a chunk this covers eight million tokens, in about 40 MiB.
MAX_CHUNKS = 32768
_POLLS_PER_STEP = 32
_REMOVALS_PER_STEP = 512


@dataclass(eq=False, slots=True)
class Announced:
    #: The engine's own hashes of the chunk's blocks. The last one names the chunk.
    hashes: Sequence[Hashable]
    digest: bytes
    parent: Announced | None
    #: What else a hit that ends here needs, such as a state checkpoint. None if no hit ends here.
    end_keys: Sequence[bytes] | None
    children: int = 0


class Announcements:
    def __init__(self) -> None:
        self._chunks: dict[Hashable, Announced] = {}  # A parent comes before its children.
        self._to_poll: OrderedDict[Announced, None] = OrderedDict()
        self._by_age: OrderedDict[Announced, None] = OrderedDict()  # Both hold just the leaves.

    def get(self, last_hash: Hashable) -> Announced | None:
        return self._chunks.get(last_hash)

    def add(self, chunk: Announced) -> None:
        self._chunks[chunk.hashes[-1]] = chunk
        self._to_poll[chunk] = self._by_age[chunk] = None
        if parent := chunk.parent:
            parent.children += 1
            self._to_poll.pop(parent, None)
            self._by_age.pop(parent, None)

    def refresh(self, chunk: Announced) -> None:
        """The chunk was used, so it is the last to go when the table is full."""
        if chunk in self._by_age:
            self._by_age.move_to_end(chunk)

    def remove_lost(self, is_held: Callable[[Announced], bool]) -> list[Announced]:
        """Poll some leaves, and remove those that are gone or overflow the table."""
        removed = []
        while len(self._chunks) > MAX_CHUNKS:
            removed.append(self._remove(next(iter(self._by_age))))
        polls = min(_POLLS_PER_STEP, len(self._to_poll))
        while polls and self._to_poll and len(removed) < _REMOVALS_PER_STEP:
            if is_held(leaf := next(iter(self._to_poll))):
                self._to_poll.move_to_end(leaf)
                polls -= 1
            else:
                removed.append(self._remove(leaf))
        return removed

    def remove_all(self) -> list[Announced]:
        """Empty the table. Like `remove_lost`, it returns children before their parents."""
        removed = list(reversed(self._chunks.values()))
        self._chunks.clear()
        self._to_poll.clear()
        self._by_age.clear()
        return removed

    def _remove(self, leaf: Announced) -> Announced:
        del self._chunks[leaf.hashes[-1]], self._to_poll[leaf], self._by_age[leaf]
        if parent := leaf.parent:
            parent.children -= 1
            if not parent.children:
                for leaves in (self._to_poll, self._by_age):
                    leaves[parent] = None
                    leaves.move_to_end(parent, last=False)
        return leaf
