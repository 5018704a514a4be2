"""The engine's stream of KV events, and its own hashes of blocks that it has never seen."""

from __future__ import annotations

import threading
import time
import uuid
import weakref
from collections.abc import Callable, Iterable, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import zmq
from vllm.config import VllmConfig
from vllm.distributed.kv_events import BlockRemoved, BlockStored, KVEventBatch

from shmcache._client.engine import Transcript
from shmcache.integrations.vllm._internals import get, version

#: Nothing is published while more batches than this wait, so vLLM's own never find the queue full.
_MAX_QUEUED = 32


class Stem(NamedTuple):
    """What a prompt's block hashes depend on besides its transcripts: its salt and its adapter."""

    salt: str | None = None
    lora: Any = None


class EventMaker:
    """Makes the events that vLLM would, for the blocks of one cache group. Any thread may call it.

    `manager` is vLLM's `KVCacheManager`.
    """

    def __init__(
        self, config: VllmConfig, manager: Any, group: int, block_tokens: int, chunk_tokens: int
    ) -> None:
        pool, prefix = manager.block_pool, "_" if version() < (0, 34) else ""
        self._group, self._block, self._chunk = group, block_tokens, chunk_tokens
        self._unit, self._lookahead = pool.hash_block_size, pool.num_hash_lookahead_tokens
        function = get("get_hash_fn_by_name")(config.cache_config.prefix_caching_hash_algo)
        self._hasher = get("get_request_block_hasher")(self._unit, function, self._lookahead)
        self._extra_keys = getattr(pool, f"{prefix}generate_event_extra_keys")
        self._kind, self._window = manager.kv_cache_event_metadata[group]
        self._resolve, self._convert = get("resolve_block_hashes"), get("maybe_convert_block_hash")
        self._untag, self._hashing = get("to_event_extra_keys"), get("kv_cache_utils")

    def seed(self) -> bytes | None:
        """What the first hash of a prompt follows. vLLM chooses it after the connector starts."""
        return getattr(self._hashing, "NONE_HASH", None)

    def stored(
        self, chunk: Transcript, stem: Stem, parent: bytes | None, medium: str
    ) -> tuple[BlockStored, list[bytes]]:
        """The event for a chunk that follows the hash `parent`, and the chunk's whole hashes."""
        # vLLM's hasher is given the chunk as a request in which one hashed block comes before it.
        start = self._unit if parent else 0
        tokens = [0] * start + list(chunk.tokens[: self._chunk + self._lookahead])
        places = (
            (name, SimpleNamespace(offset=start + offset, length=length))
            for name, offset, length in chunk.media
        )
        request = SimpleNamespace(
            all_token_ids=tokens,
            _all_token_ids=tokens,
            num_tokens=len(tokens),
            block_hashes=[parent] if parent else [],
            cache_salt=stem.salt,
            lora_request=stem.lora,
            mm_features=[SimpleNamespace(identifier=name, mm_position=at) for name, at in places],
            prompt_embeds=None,
        )
        resolved = self._resolve(self._hasher(request), self._unit, self._block)
        hashes = [resolved[block] for block in range(self._chunk // self._block)]
        ends = range(start + self._block, start + self._chunk + 1, self._block)
        extra_keys, item = [], 0
        ahead = self._lookahead
        # In plain text, only the first block of a prompt has keys that differ from the others'.
        for end in ends if chunk.media or ahead else ends[:2]:
            keys, item = self._extra_keys(request, end - self._block, end, item)
            extra_keys.append(keys)
        extra_keys += extra_keys[-1:] * (len(ends) - len(extra_keys))
        event = BlockStored(
            block_hashes=list(map(self._convert, hashes)),
            parent_block_hash=self._convert(parent) if parent else None,
            token_ids=tokens[start : start + self._chunk],
            block_size=self._block,
            lora_id=stem.lora and stem.lora.adapter_id,
            lora_name=stem.lora and stem.lora.name,
            medium=medium,
            extra_keys=self._untag(extra_keys),
            lookahead_token_ids=[tokens[end : end + ahead] for end in ends] if ahead else None,
            group_idx=self._group,
            kv_cache_spec_kind=self._kind,
            kv_cache_spec_sliding_window=self._window,
        )
        return event, hashes

    def removed(self, hashes: Iterable[bytes], medium: str) -> BlockRemoved:
        return BlockRemoved(list(map(self._convert, hashes)), medium, self._group)


def join(event: BlockStored, following: BlockStored) -> None:
    """Extend an event by one whose parent is its last block."""
    event.block_hashes += following.block_hashes
    event.token_ids += following.token_ids
    event.extra_keys += following.extra_keys
    if following.lookahead_token_ids:
        event.lookahead_token_ids += following.lookahead_token_ids


def drop_blocks(event: BlockStored, count: int) -> None:
    """Leave out an event's first blocks, the last of which becomes its parent."""
    event.parent_block_hash = event.block_hashes[count - 1]
    del event.block_hashes[:count], event.token_ids[: count * event.block_size]
    del event.extra_keys[:count]
    if event.lookahead_token_ids:
        del event.lookahead_token_ids[:count]


class EventStream:
    """The publisher of vLLM's `scheduler`, which one more thread may use through this.

    Attributes:
        resets: How often routers have been told to forget all that they knew of the engine.
    """

    def __init__(self, scheduler: Any) -> None:
        self._publisher = scheduler.kv_event_publisher
        self._take_own_events: Callable[[], list[Any]] = scheduler.kv_cache_manager.take_events
        self._lock = threading.Lock()
        self.resets = 0
        self._monitor: Any = None
        self.close: Callable[[], object] = lambda: None
        # ZeroMQ drops what is published before a subscriber comes, so arrivals are watched for.
        if (socket := getattr(self._publisher, "_pub", None)) is not None:
            address = f"inproc://shmcache-{uuid.uuid4().hex}"
            self._monitor = socket.context.socket(zmq.PAIR)
            self._monitor.rcvhwm = 0  # A monitor that is full or closed would block the publisher.
            self._monitor.connect(address)
            socket.monitor(address, zmq.EVENT_HANDSHAKE_SUCCEEDED)
            self.close = weakref.finalize(self, _stop_monitor, socket, self._monitor)

    def after_reset(self) -> None:
        """Publish vLLM's `AllBlocksCleared` now, since it would wait for the engine's next step."""
        with self._lock:
            self.resets += 1
            if events := self._take_own_events():
                self._publisher.publish(KVEventBatch(ts=time.time(), events=events))

    def has_room(self) -> bool:
        queue = getattr(self._publisher, "_event_queue", None)
        return queue is None or bool(queue.qsize() < min(_MAX_QUEUED, queue.maxsize or _MAX_QUEUED))

    def publish(self, events: Sequence[Any], resets: int) -> None:
        """Publish events that were made after so many resets, unless there has been another."""
        with self._lock:
            if resets == self.resets and getattr(self._publisher, "_running", True):
                self._publisher.publish(KVEventBatch(ts=time.time(), events=list(events)))

    def has_new_subscriber(self) -> bool:
        """Whether one has connected since the last call."""
        found = False
        while self._monitor is not None and self._monitor.poll(0):
            found = bool(self._monitor.recv_multipart())
        return found


def _stop_monitor(socket: Any, monitor: Any) -> None:
    if not socket.closed:
        socket.monitor(None, 0)
    monitor.close(linger=0)
