"""What routers are told of one place where chunks are: the pool, or the disk.

A chunk is *linked* if that place has its whole chain, from a stem that the engine knows. It is
an *end* if the place also has the windows and the state that a hit needs there. Routers are told of
each end and of the chunks before it. They hear of parents first, and lose children first.

Prompts that branch inside a chunk have a chunk each, but share its first blocks. Such a block is
announced with the first of those chunks, and withdrawn with the last.
"""

from __future__ import annotations

import bisect
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from shmcache._client.engine import CHAIN, STATES, WINDOWS, Catalog, Listing
from shmcache.integrations.vllm._internals.events import EventMaker, Stem, drop_blocks, join

#: vLLM keeps its last 10,000 batches for replay, so ours are no larger than those of its own steps.
_BATCH_TOKENS, _BATCH_REMOVALS = 4096, 1024


@dataclass(eq=False, slots=True)
class _Link:
    """A linked chunk, or a stem. `depth` counts the chunks up to its end."""

    number: int
    parent: _Link | None
    stem: Stem
    depth: int = 0
    #: The depth of the last chunk that a hit here would need the windows of, and lacks. Else 0.
    gap: int = 0
    is_end: bool = False
    #: Whether routers should know of it, and of how many of its children.
    is_wanted: bool = False
    wanted_children: int = 0
    children: dict[_Link, None] = field(default_factory=dict)
    #: If routers know of it, the hashes of its blocks, end to end.
    hashes: bytes = b""


class Medium:
    """`name` is vLLM's for it. `first_needed` gives the first chunk of the windows of a hit."""

    def __init__(self, name: str, maker: EventMaker, first_needed: Callable[[int], int]) -> None:
        self._name, self._maker = name, maker
        self._first_needed = functools.cache(first_needed)
        self._links: dict[int, _Link] = {}
        #: The links that routers may have to be told of, and to be told to forget.
        self._to_store: dict[_Link, None] = {}
        self._to_remove: dict[_Link, None] = {}
        #: The `hashes` of all that routers know. Those that share blocks sort side by side.
        self._told: list[bytes] = []
        self._hash_bytes = 0

    def update(
        self,
        catalog: Catalog,
        changed: Iterable[int],
        stems: Mapping[int, Stem],
        kinds_of: Callable[[Listing], int],
    ) -> None:
        """Take in changed chunks and stems. `kinds_of` says which parts of a chunk are here."""
        stack = list(changed)
        while stack:
            link = self._links.get(number := stack.pop())
            if (stem := stems.get(number)) is not None:
                if link is None or link.stem is not stem:
                    self._unlink(link)
                    self._links[number] = _Link(number, None, stem)
                    stack += catalog.children(number)
                continue
            chunk = catalog.chunks.get(number)
            kinds = kinds_of(chunk) if chunk else 0
            if not chunk or not kinds & CHAIN or not (parent := self._links.get(chunk.parent)):
                self._unlink(link)
                continue
            is_new = link is None
            if link is None:
                link = self._links[number] = _Link(number, parent, parent.stem, parent.depth + 1)
                parent.children[link] = None
            gap = parent.gap if kinds & WINDOWS else link.depth
            gap = gap if gap and gap > self._first_needed(link.depth) else 0
            if is_new or gap != link.gap:
                link.gap = gap
                stack += catalog.children(number)
            link.is_end = bool(kinds & STATES) and not gap
            self._settle(link)

    def withdraw_all(self) -> None:
        for stem in [link for link in self._links.values() if link.parent is None]:
            self._unlink(stem)

    def repeat_all(self) -> None:
        """Withdraw everything and tell it again, since some routers count what they hear."""
        for link in self._links.values():
            if link.hashes:
                told = _Link(link.number, None, link.stem, link.depth, hashes=link.hashes)
                self._to_remove[told], link.hashes = None, b""
                self._want(link, link.is_wanted)

    def forget_told(self) -> None:
        """Routers have dropped all that they knew of the engine."""
        self.repeat_all()
        self._to_remove.clear()
        self._told.clear()

    def removals(self) -> Iterator[list[Any]]:
        """The batches of events that withdraw chunks. Each that is taken counts as told."""
        hashes: list[bytes] = []
        size = self._hash_bytes
        for link in sorted(self._to_remove, key=lambda link: -link.depth):
            del self._to_remove[link]
            if not link.is_wanted and (own := link.hashes):
                link.hashes = b""
                del self._told[bisect.bisect_left(self._told, own)]
                shared = self._shared_blocks(own) * size
                hashes += (own[end - size : end] for end in range(len(own), shared, -size))
            if len(hashes) >= _BATCH_REMOVALS:
                yield [self._maker.removed(hashes, self._name)]
                hashes = []
        if hashes:
            yield [self._maker.removed(hashes, self._name)]

    def stores(self, catalog: Catalog) -> Iterator[list[Any]]:
        """The batches of events that announce chunks. Take all `removals` first."""
        batch: list[Any] = []
        tokens, last, unread = 0, None, set()
        for link in self._untold():
            parent = link.parent
            assert parent is not None
            if parent in unread or not (transcript := catalog.transcripts.get(link.number)):
                unread.add(link)  # It stays due, until the catalog says that it has gone.
                continue
            previous = parent.hashes[-self._hash_bytes :] or None
            event, hashes = self._maker.stored(transcript, link.stem, previous, self._name)
            link.hashes, self._hash_bytes = b"".join(hashes), len(hashes[0])
            self._to_store.pop(link, None)
            shared = self._shared_blocks(link.hashes)
            bisect.insort(self._told, link.hashes)
            if shared == len(hashes):
                continue
            if shared:
                drop_blocks(event, shared)
            tokens += len(event.token_ids)
            if batch and parent is last and not shared:
                join(batch[-1], event)
            else:
                batch.append(event)
            last = link
            if tokens >= _BATCH_TOKENS:
                yield batch
                batch, tokens = [], 0
        if batch:
            yield batch

    def _shared_blocks(self, hashes: bytes) -> int:
        """How many of a chunk's leading blocks are also in one of `_told`."""
        place, size, count = bisect.bisect_left(self._told, hashes), self._hash_bytes, 0
        for other in self._told[max(place - 1, 0) : place + 1]:
            while count * size < len(hashes) and other.startswith(hashes[: (count + 1) * size]):
                count += 1
        return count

    def _untold(self) -> Iterator[_Link]:
        """The wanted links that routers do not know of, each after its parent."""
        due = dict(self._to_store)
        for link in list(due):
            path = []
            while link in due and link.parent is not None:
                del due[link]
                path.append(link)
                link = link.parent
            yield from reversed(path)

    def _settle(self, link: _Link) -> None:
        """Decide again whether routers should know of a link, and then of its ancestors."""
        while link.parent and link.is_wanted != (link.is_end or link.wanted_children > 0):
            self._want(link, not link.is_wanted)
            link.parent.wanted_children += 1 if link.is_wanted else -1
            link = link.parent

    def _want(self, link: _Link, is_wanted: bool) -> None:
        link.is_wanted = is_wanted
        if is_wanted and not link.hashes:
            self._to_store[link] = None
        elif not is_wanted:
            self._to_store.pop(link, None)
            if link.hashes:
                self._to_remove[link] = None

    def _unlink(self, top: _Link | None) -> None:
        """Remove a link with all its descendants."""
        if top is None:
            return
        top.is_end, top.wanted_children = False, 0
        self._settle(top)
        if top.parent is not None:
            del top.parent.children[top]
        stack = [top]
        while stack:
            link = self._links.pop(stack.pop().number)
            self._want(link, False)
            stack += link.children
            link.children.clear()
