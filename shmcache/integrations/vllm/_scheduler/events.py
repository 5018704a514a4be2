"""Tells cache-aware routers what the pool holds, through vLLM's own stream of KV events.

A chunk is announced as the `CPU` medium, under the engine's own block hashes and block size, once
a request of this engine has found or saved it. It is withdrawn once the pool has lost it.
"""

from __future__ import annotations

import logging
from typing import Any

from vllm.distributed.kv_events import (
    MEDIUM_CPU,
    AllBlocksCleared,
    BlockRemoved,
    BlockStored,
    KVCacheEvent,
)
from vllm.v1.core.kv_cache_utils import maybe_convert_block_hash, resolve_block_hashes
from vllm.v1.request import Request

from shmcache import Cache
from shmcache._engine.announcements import Announced, Announcements
from shmcache._engine.pool import pool_id
from shmcache._engine.search import PrefixSearch
from shmcache.integrations._common.connection import FAULTS
from shmcache.integrations.vllm._groups.layout import Layout
from shmcache.integrations.vllm._identity import SchedulerIdentity, Scope
from shmcache.integrations.vllm._keys import Digests
from shmcache.integrations.vllm._scheduler.state import Match

_CHUNKS_PER_REMOVAL = 256

logger = logging.getLogger(f"vllm.{__name__}")


class KVEvents:
    """Makes the events for the chunks that the pool has gained and lost.

    `manager` is vLLM's `KVCacheManager`. With the engine's events off, this does nothing.
    """

    def __init__(
        self,
        manager: Any,
        identity: SchedulerIdentity,
        layout: Layout,
        search: PrefixSearch,
        *,
        loads: bool,
    ) -> None:
        self._manager, self._blocks, self._identity = manager, manager.block_pool, identity
        # What an engine will not load is no reason to send it a prompt.
        self._enabled = loads and self._blocks.enable_kv_cache_events
        self._layout, self._search = layout, search
        # Routers match prompts in one group of full attention, and would count a second twice.
        self._group = (search.chained or search.windowed)[0].group
        self._announced = Announcements()
        self._changed: dict[str, tuple[Request, Match]] = {}
        self._source: tuple[str, int, int] | None = None

    def notice(self, request: Request, match: Match | None) -> None:
        """The pool may have more of this request than was announced: it hit, or a save ended."""
        if self._enabled and match:
            self._changed[request.request_id] = request, match

    def watch_for_reset(self) -> None:
        """Call this before vLLM takes its events. Its reset erases our medium in routers too."""
        if any(isinstance(event, AllBlocksCleared) for event in self._blocks.kv_event_queue):
            self._announced.remove_all()

    def take(self) -> list[KVCacheEvent]:
        """This step's events."""
        if not self._enabled:
            return []
        changed, self._changed = self._changed, {}
        events: list[KVCacheEvent] = []
        try:
            namespace = self._identity.namespace or ""
            cache = self._identity.cache(Scope(namespace))
            source = None if cache is None else (namespace, pool_id(cache), cache.epoch)
            if source != self._source:
                self._source = source
                events += self._removals(self._announced.remove_all())
            if cache is not None:
                for request, match in changed.values():
                    if match.scope.namespace == namespace:
                        events += self._announce(cache, request, match.digests)
                lost = self._announced.remove_lost(lambda chunk: self._is_held(cache, chunk))
                events += self._removals(lost)
        except FAULTS as fault:
            logger.debug("shmcache: no KV events in this step: %s", fault)
        return events

    def _announce(self, cache: Cache, request: Request, digests: Digests) -> list[BlockStored]:
        group, search = self._layout.groups[self._group], self._search
        hashes = resolve_block_hashes(
            request.block_hashes, self._blocks.hash_block_size, group.block_tokens
        )
        end = min(
            self._layout.shareable_chunks(request),
            digests.known(),
            len(hashes) // group.chunk_blocks,
        )
        # Beyond the deepest window or checkpoint, a prompt would not hit.
        if not (end := search.usable(cache, digests, search.chain(cache, digests, end))):
            return []
        end_keys = [key for keys in search.windows(digests, end).values() for key in keys]

        first, parent = end, None
        while first and not parent:
            parent = self._announced.get(
                maybe_convert_block_hash(hashes[first * group.chunk_blocks - 1])
            )
            first -= not parent
        parent_hash = parent.hashes[-1] if parent else None
        blocks = range(first * group.chunk_blocks, end * group.chunk_blocks)
        new = [maybe_convert_block_hash(hashes[block]) for block in blocks]
        event = self._stored(request, blocks, new, parent_hash)
        for position, digest in enumerate(digests.get(first, end)):
            own = new[position * group.chunk_blocks : (position + 1) * group.chunk_blocks]
            parent = Announced(own, digest, parent, None if search.windowed else ())
            self._announced.add(parent)
        assert parent is not None
        parent.end_keys = end_keys
        self._announced.refresh(parent)
        return [event] if new else []

    def _stored(
        self, request: Request, blocks: range, hashes: list[Any], parent_hash: Any
    ) -> BlockStored:
        """The event that vLLM would make for these blocks, but for its medium."""
        pool, size = self._blocks, self._layout.groups[self._group].block_tokens
        # vLLM 0.35 made this method public.
        keys_of = (
            getattr(pool, "generate_event_extra_keys", None) or pool._generate_event_extra_keys
        )
        extra_keys, media_index = [], 0
        for block in blocks:
            keys, media_index = keys_of(request, block * size, (block + 1) * size, media_index)
            extra_keys.append(keys)
        lookahead = None
        if ahead := pool.num_hash_lookahead_tokens:
            ends = ((block + 1) * size for block in blocks)
            lookahead = [request.all_token_ids[end : end + ahead] for end in ends]
        tokens = blocks.start * size, blocks.stop * size
        event = pool._build_block_stored_event(
            request, hashes, parent_hash, *tokens, size, self._group, extra_keys, lookahead
        )
        event.medium = MEDIUM_CPU
        kind, window = self._manager.kv_cache_event_metadata[self._group]
        event.kv_cache_spec_kind, event.kv_cache_spec_sliding_window = kind, window
        return event

    def _is_held(self, cache: Cache, chunk: Announced) -> bool:
        if chunk.end_keys is None:
            return False
        chained = (shard_group.keys([chunk.digest])[0] for shard_group in self._search.chained)
        return all(key in cache for key in (*chained, *chunk.end_keys))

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
