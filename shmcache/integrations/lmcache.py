"""An LMCache storage plugin: the workers on a node share one pool.

LMCache moves KV between the GPU and its own page-locked staging buffer. The plugin makes one
copy between that buffer and the pool, and holds nothing between calls.

A chunk is `the memory object's bytes | its form, as JSON | the length of that JSON`. The form
comes last so that the KV keeps the pool's page alignment.
"""

from __future__ import annotations

import asyncio
import hashlib
import json
import math
import struct
import threading
from collections import OrderedDict
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import lmcache
import torch
from lmcache.v1.memory_management import MemoryFormat, MemoryObj, TensorMemoryObj

from shmcache import Cache
from shmcache._util.procfs import process_start
from shmcache.integrations._common.backend import Connection, logger, read_options, weights_identity

try:
    from lmcache.inprocess.v1.storage_backend.abstract_backend import StoragePluginInterface
except ModuleNotFoundError:  # Where it was until LMCache 0.5.6.
    from lmcache.v1.storage_backend.abstract_backend import StoragePluginInterface

if TYPE_CHECKING:
    from lmcache.utils import CacheEngineKey

__all__ = ["ShmCacheBackend"]

_FORMAT_VERSION = 1
_FORM_LENGTH = struct.Struct("<I")
_OPTIONS = ("pool", "size", "lease", "weights_version")
_DEFAULT_LEASE = 2.0
_REMEMBERED_PARENTS = 1 << 16
# Seconds for the lower tiers. The engine's scheduler waits for a lookup unless it is asynchronous.
_TIER_WAIT, _ASYNC_TIER_WAIT = 0.1, 1.0


class ShmCacheBackend(StoragePluginInterface):
    """The class to name in `storage_plugin.NAME.class_name`."""

    def __init__(
        self,
        dst_device: str = "cpu",
        config: Any = None,
        metadata: Any = None,
        local_cpu_backend: Any = None,
        loop: asyncio.AbstractEventLoop | None = None,
    ) -> None:
        super().__init__(dst_device, config, metadata, local_cpu_backend, loop)
        if config.use_layerwise or config.enable_blending:
            raise ValueError(
                "shmcache does not work with use_layerwise or enable_blending: in those modes "
                "LMCache cannot be told of a miss during a load. Turn both off."
            )
        if local_cpu_backend is None and metadata.role != "scheduler":
            raise ValueError(
                "shmcache stages KV in LMCache's CPU buffer, and this worker has none. Set "
                "max_local_cpu_size above 0 and, with enable_pd, local_cpu to true."
            )
        options = read_options(config.extra_config, _OPTIONS)
        self._lease = _seconds(options.get("lease", _DEFAULT_LEASE))
        # LMCache's keys add the world size and the rank.
        identity = {
            "format": _FORMAT_VERSION,
            "lmcache": lmcache.__version__,
            "model": metadata.model_name,
            "weights": options.get("weights_version")
            or weights_identity(metadata.model_name, None, read_after=process_start()),
            "kv_dtype": str(metadata.kv_dtype),
            "kv_shape": tuple(metadata.kv_shape),
            "mla": metadata.use_mla,
            "layer_groups": config.use_gpu_connector_v3,
            "chunk_tokens": config.chunk_size,
            "hash": config.pre_caching_hash_algorithm,
        }
        self._connection = Connection(
            "lmcache", metadata.model_name, identity, options.get("pool"), options.get("size")
        )
        self._parents = _Parents()

    def __str__(self) -> str:
        return type(self).__name__

    def get_allocator_backend(self) -> Any:
        return self.local_cpu_backend

    def close(self) -> None:
        self._connection.close()

    # Lookups. A pin is a lease, which ends by itself, so there is nothing to leak.

    def batched_contains(self, keys: Sequence[CacheEngineKey], pin: bool = False) -> int:
        return self._lookup(keys, pin, _TIER_WAIT)

    async def batched_async_contains(
        self, lookup_id: str, keys: Sequence[CacheEngineKey], pin: bool = False
    ) -> int:
        return await asyncio.to_thread(self._lookup, keys, pin, _ASYNC_TIER_WAIT)

    def _lookup(self, keys: Sequence[CacheEngineKey], pin: bool, wait: float) -> int:
        chain = [_pool_key(key) for key in keys]
        found = self._connection.lookup(chain, wait=wait, lease=self._lease if pin else 0.0)
        self._parents.remember(chain[max(found - 1, 0) :])
        return found

    def contains(self, key: CacheEngineKey, pin: bool = False) -> bool:
        return self.batched_contains([key], pin) == 1

    def pin(self, key: CacheEngineKey) -> bool:
        return self.contains(key, pin=True)

    def unpin(self, key: CacheEngineKey) -> bool:
        return self._connection.attempt(lambda cache: _pool_key(key) in cache, False)

    def touch_cache(self) -> None:
        """Do nothing: a lookup has marked its chunks as used already."""

    # Stores, which are complete when they return.

    def exists_in_put_tasks(self, key: CacheEngineKey) -> bool:
        return False

    def batched_submit_put_task(
        self,
        keys: Sequence[CacheEngineKey],
        objs: Sequence[MemoryObj],
        transfer_spec: Any = None,
        on_complete_callback: Callable[[CacheEngineKey], None] | None = None,
    ) -> None:
        values = []
        for memory in objs:
            if not isinstance(memory, TensorMemoryObj):
                break  # Compressed by LMCache, and of no use to a plain load.
            values.append([_bytes_of(memory), _pack_form(memory)])
        if not values:
            return
        chain = [_pool_key(key) for key in keys[: len(values)]]
        head = self._parents.of(chain[0])

        def store(cache: Cache) -> int:
            start = [head] if head is not None and head in cache else []
            return max(cache.put_prefix(start + chain, values, start=len(start)) - len(start), 0)

        stored = self._connection.attempt(store, 0)
        if on_complete_callback is not None:
            for key in keys[:stored]:
                try:
                    on_complete_callback(key)
                except Exception:  # LMCache's contract: log it and go on.
                    logger.exception("shmcache: the completion callback failed for %s", key)

    # Loads. The caller owns one reference to each memory object.

    def get_blocking(self, key: CacheEngineKey) -> MemoryObj | None:
        return self._connection.attempt(lambda cache: self._load(cache, _pool_key(key)), None)

    def batched_get_blocking(self, keys: Sequence[CacheEngineKey]) -> list[MemoryObj | None]:
        return [self.get_blocking(key) for key in keys]

    async def batched_get_non_blocking(
        self, lookup_id: str, keys: Sequence[CacheEngineKey], transfer_spec: Any = None
    ) -> list[MemoryObj]:
        # The event loop also answers lookups, so it must not wait for the copies.
        return await asyncio.to_thread(self._load_leading, keys)

    def _load_leading(self, keys: Sequence[CacheEngineKey]) -> list[MemoryObj]:
        loaded = []
        for key in keys:
            memory = self.get_blocking(key)
            if memory is None:
                break
            loaded.append(memory)
        return loaded

    def _load(self, cache: Cache, key: bytes) -> MemoryObj | None:
        form = _stored_form(cache, key)
        if form is None:
            return None
        # LMCache's default is to wait, for ever, for room in the staging buffer.
        memory = self.local_cpu_backend.allocate(*_unpack_form(form), busy_loop=False)
        if memory is None:
            message = "a load was cut short for lack of staging room; raise max_local_cpu_size"
            self._connection.warn_once("staging", message)
            return None
        # The key may have been removed and stored anew since its form was read.
        form_now, loaded = bytearray(len(form)), False
        try:
            loaded = cache.get_into(key, [_bytes_of(memory), form_now]) and form_now == form
        finally:
            if not loaded:
                memory.ref_count_down()
        return memory if loaded else None

    # Removal, which every worker that shares the namespace sees.

    def remove(self, key: CacheEngineKey, force: bool = True) -> bool:
        return self._connection.attempt(lambda cache: cache.delete(_pool_key(key)), False)

    def clear(self) -> int:
        """Empty this model's namespace. Returns its tokens, taking each chunk to be full."""

        def clear(cache: Cache) -> int:
            spaces = cache.stats().namespaces
            chunks = sum(ns.chunks for ns in spaces if ns.name == self._connection.namespace)
            cache.clear()
            return chunks * int(self.config.chunk_size)

        return self._connection.attempt(clear, 0)


class _Parents:
    """The key before each key that a recent lookup missed.

    A store that starts in the middle of a prompt does not say what came before, and the pool
    needs that to evict a prefix from its end. The lookup for the same prompt did say.
    """

    def __init__(self) -> None:
        self._parents: OrderedDict[bytes, bytes] = OrderedDict()
        self._lock = threading.Lock()

    def remember(self, chain: Sequence[bytes]) -> None:
        with self._lock:
            for parent, child in pairwise(chain):
                self._parents[child] = parent
            while len(self._parents) > _REMEMBERED_PARENTS:
                self._parents.popitem(last=False)

    def of(self, key: bytes) -> bytes | None:
        with self._lock:
            return self._parents.get(key)


def _seconds(lease: object) -> float:
    if isinstance(lease, bool) or not isinstance(lease, int | float) or not 0 <= lease < math.inf:
        raise ValueError(f"shmcache.lease must be a number of seconds, 0 or more, not {lease!r}")
    return float(lease)


def _pool_key(key: CacheEngineKey) -> bytes:
    # Not `to_string`, in which different tags can read the same and have no limit on length.
    layer = getattr(key, "layer_id", None)
    parts = (key.model_name, key.world_size, key.worker_id, key.chunk_hash, key.dtype, key.tags)
    return hashlib.blake2b(repr((parts, layer)).encode(), digest_size=32).digest()


def _bytes_of(memory: MemoryObj) -> torch.Tensor:
    whole: torch.Tensor = memory.raw_tensor.view(-1).view(torch.uint8)
    return whole[: memory.meta.get_size()]


def _pack_form(memory: MemoryObj) -> bytes:
    meta = memory.meta
    shapes = meta.shapes or [meta.shape]
    dtypes = [str(dtype).removeprefix("torch.") for dtype in meta.dtypes or [meta.dtype]]
    form = json.dumps([shapes, dtypes, meta.fmt.name]).encode()
    return form + _FORM_LENGTH.pack(len(form))


def _stored_form(cache: Cache, key: bytes) -> bytes | None:
    try:
        with cache.pin(key) as pin:
            (length,) = _FORM_LENGTH.unpack(pin.data[-_FORM_LENGTH.size :])
            return bytes(pin.data[-_FORM_LENGTH.size - length :])
    except KeyError:
        return None


def _unpack_form(form: bytes) -> tuple[list[torch.Size], list[torch.dtype], MemoryFormat]:
    shapes, dtypes, name = json.loads(form[: -_FORM_LENGTH.size])
    return [torch.Size(s) for s in shapes], [getattr(torch, d) for d in dtypes], MemoryFormat[name]
