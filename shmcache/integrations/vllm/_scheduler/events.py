"""Tells cache-aware routers what the pool holds, through vLLM's own stream of KV events.

A chunk is announced as the `CPU` medium, under the engine's own block hashes and block size, once
a request of this engine has found or saved it. It is withdrawn once the pool has lost it.

The pool does not say what it evicts, so this polls. The announced chunks form a tree, and the pool
evicts a prefix from its end, so only the tree's leaves need polling.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

from vllm.distributed.kv_events import MEDIUM_CPU, BlockRemoved, BlockStored, KVCacheEvent

from shmcache._client.engine import EngineClient, PoolEpoch
from shmcache.integrations._common.connection import Connection
from shmcache.integrations.vllm import _internals
from shmcache.integrations.vllm._groups import Layout
from shmcache.integrations.vllm._internals.blocks import EngineBlocks
from shmcache.integrations.vllm._scheduler.prefix import Prefix

#: With 256 tokens in a chunk this covers eight million tokens, in about 40 MiB.
MAX_CHUNKS = 32768
_POLLS_PER_STEP = 32
_REMOVALS_PER_STEP = 512
_CHUNKS_PER_REMOVAL = 256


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
    """The chunks that routers have been told of."""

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


class KVEvents:
    """Makes the events for the chunks that the pool has gained and lost.

    With the engine's events off, this does nothing.
    """

    def __init__(
        self, blocks: EngineBlocks, connection: Connection, layout: Layout, *, loads: bool
    ) -> None:
        self._blocks, self._connection, self._layout = blocks, connection, layout
        # What an engine will not load is no reason to send it a prompt.
        self._enabled = loads and blocks.publishes_events
        # Routers match prompts in one group of full attention, and would count a second twice.
        self._group = (layout.chained or layout.windowed)[0].group
        self._announced = Announcements()
        self._changed: dict[Prefix, None] = {}
        self._source: tuple[str | None, PoolEpoch] | None = None

    def notice(self, prefix: Prefix) -> None:
        """The pool may have more of this prefix than was announced: it hit, or a save ended."""
        if self._enabled:
            self._changed[prefix] = None

    def forget_all(self) -> None:
        """Routers have dropped all that they knew of this engine."""
        self._announced.remove_all()

    def withdraw_all(self) -> None:
        """What was announced is KV of other weights."""
        self._source, self._changed = None, {}

    def take(self) -> list[KVCacheEvent]:
        """This step's events."""
        if not self._enabled:
            return []
        changed, self._changed = self._changed, {}
        events: list[KVCacheEvent] = []
        source = self._connection.attempt(lambda it: (it.namespace, it.pool_epoch), None)
        if source != self._source:
            self._source = source
            events += self._removals(self._announced.remove_all())
        for prefix in changed:
            events += self._announce(prefix)
        return events + self._removals(self._connection.attempt(self._remove_lost, []))

    def _announce(self, prefix: Prefix) -> list[BlockStored]:
        request, layout = prefix.request, self._layout
        size, per_chunk = (group := layout.groups[self._group]).block_tokens, group.chunk_blocks
        hashes = self._blocks.block_hashes(request, size)
        convert = _internals.get("maybe_convert_block_hash")
        end = min(
            layout.shareable_chunks(request), prefix.digests.known(), len(hashes) // per_chunk
        )
        # Beyond the deepest window or checkpoint, a prompt would not hit.
        if not (end := prefix.usable(prefix.find_chain(end))):
            return []
        first, parent = end, None
        while first and not parent:
            parent = self._announced.get(convert(hashes[first * per_chunk - 1]))
            first -= not parent
        blocks = range(first * per_chunk, end * per_chunk)
        new = [convert(hashes[block]) for block in blocks]
        event = BlockStored(
            block_hashes=new,
            parent_block_hash=parent.hashes[-1] if parent else None,
            medium=MEDIUM_CPU,
            **self._blocks.event_fields(request, self._group, blocks, size),
        )
        for position, digest in enumerate(prefix.digests.get(first, end)):
            own = new[position * per_chunk : (position + 1) * per_chunk]
            parent = Announced(own, digest, parent, None if layout.windowed else ())
            self._announced.add(parent)
        assert parent is not None
        parent.end_keys = [key for keys in prefix.windows(end).values() for key in keys]
        self._announced.refresh(parent)
        return [event] if new else []

    def _remove_lost(self, client: EngineClient) -> list[Announced]:
        def is_held(chunk: Announced) -> bool:
            if chunk.end_keys is None:
                return False
            chained = (part.keys([chunk.digest])[0] for part in self._layout.chained)
            return all(key in client for key in (*chained, *chunk.end_keys))

        return self._announced.remove_lost(is_held)

    def _removals(self, chunks: list[Announced]) -> list[BlockRemoved]:
        return [
            BlockRemoved(
                [
                    block
                    for chunk in chunks[first:][:_CHUNKS_PER_REMOVAL]
                    for block in chunk.hashes[::-1]
                ],
                MEDIUM_CPU,
                self._group,
            )
            for first in range(0, len(chunks), _CHUNKS_PER_REMOVAL)
        ]
