"""The storage plugin for LMCache's in-process mode.

LMCache moves KV between the GPU and its own page-locked staging buffer. The plugin makes one
copy between that buffer and the pool.

A chunk is the memory object's bytes, followed by its packed form. The form comes last so that the
KV keeps the pool's page alignment.
"""

from __future__ import annotations

import asyncio
import hashlib
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from lmcache.v1.memory_management import MemoryObj, TensorMemoryObj

from shmcache._client.engine import EngineClient
from shmcache.integrations._common.connection import logger
from shmcache.integrations._common.options import PREFIX, read_options
from shmcache.integrations._common.tenants import Owners
from shmcache.integrations.lmcache import _objects
from shmcache.integrations.lmcache._lookups import Leases, Parents
from shmcache.integrations.lmcache._namespace import DEFAULT_LEASE, PARSERS, connect
from shmcache.integrations.vllm._guests import tenant_in_tags

try:
    from lmcache.inprocess.v1.storage_backend.abstract_backend import StoragePluginInterface
except ModuleNotFoundError:  # LMCache 0.5.6 and earlier keep it here.
    from lmcache.v1.storage_backend.abstract_backend import StoragePluginInterface

if TYPE_CHECKING:
    from lmcache.utils import CacheEngineKey

# Seconds for the lower tiers. The engine's scheduler waits for a lookup unless it is asynchronous.
_TIER_WAIT, _ASYNC_TIER_WAIT = 0.1, 1.0


class ShmCacheBackend(StoragePluginInterface):
    """The class to name in `storage_plugin.NAME.class_name`. LMCache creates and calls it.

    Its options are the keys `shmcache.pool`, `shmcache.size`, `shmcache.lease`,
    `shmcache.weights_id` and `shmcache.weights_version` in LMCache's `extra_config`. Any fault of
    the pool is a miss.

    Args:
        dst_device: The device that LMCache loads to. The plugin itself uses only host memory.
        config: LMCache's configuration.
        metadata: LMCache's description of the model and of this rank.
        local_cpu_backend: The staging buffer. Only a scheduler may have none.
        loop: LMCache's event loop.

    Raises:
        ValueError: An option is unknown or invalid, LMCache is in a mode that cannot miss, or the
            vLLM around it cannot be followed.
    """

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
        options = read_options(config.extra_config, PARSERS, where="extra_config", prefix=PREFIX)
        self._leases = Leases(options.get("lease", DEFAULT_LEASE))
        self._parents, self._owners = Parents(), Owners()
        self._connection = connect(config, metadata, options)

    def __str__(self) -> str:
        return type(self).__name__

    def get_allocator_backend(self) -> Any:
        """Return the staging buffer, from which LMCache allocates what it stores here."""
        return self.local_cpu_backend

    def close(self) -> None:
        """Detach from the pool. What was stored stays there."""
        self._connection.close()

    def batched_contains(self, keys: Sequence[CacheEngineKey], pin: bool = False) -> int:
        """Return how many leading keys are present. With `pin`, lease them until `unpin`.

        A lease also ends by itself, so a lookup that is never unpinned leaks nothing.
        """
        return self._lookup(keys, pin, _TIER_WAIT)

    async def batched_async_contains(
        self, lookup_id: str, keys: Sequence[CacheEngineKey], pin: bool = False
    ) -> int:
        """Like `batched_contains`, but off the event loop, and with longer for the lower tiers."""
        return await asyncio.to_thread(self._lookup, keys, pin, _ASYNC_TIER_WAIT)

    def contains(self, key: CacheEngineKey, pin: bool = False) -> bool:
        """Return whether one key is present. With `pin`, lease it until `unpin`."""
        return self.batched_contains([key], pin) == 1

    def pin(self, key: CacheEngineKey) -> bool:
        """Lease one chunk, and return whether it is present."""
        return self.contains(key, pin=True)

    def unpin(self, key: CacheEngineKey) -> bool:
        """End a chunk's lease unless another lookup holds it. Return whether it is present."""
        pool_key = _pool_key(key)
        left = self._leases.release(pool_key)

        def unpin(client: EngineClient) -> bool:
            if left:
                client.end_lease([pool_key], within=left)
            return pool_key in client

        return self._connection.attempt(unpin, False)

    def touch_cache(self) -> None:
        """Do nothing, because a lookup has marked its chunks as used already."""

    def exists_in_put_tasks(self, key: CacheEngineKey) -> bool:
        """Return False, because a store is complete when it returns."""
        return False

    def batched_submit_put_task(
        self,
        keys: Sequence[CacheEngineKey],
        objs: Sequence[MemoryObj],
        transfer_spec: Any = None,
        on_complete_callback: Callable[[CacheEngineKey], None] | None = None,
    ) -> None:
        """Store consecutive chunks of one prompt, and call back for each that the pool took."""
        values = []
        for memory in objs:
            if not isinstance(memory, TensorMemoryObj):
                break  # LMCache has compressed it, so it is of no use to a plain load.
            if not _objects.has_finite_kv(memory):
                self._connection.warn_not_finite()
                break
            values.append([_objects.bytes_of(memory), _objects.pack_form(memory)])
        if not values:
            return

        def store(cache: EngineClient) -> int:
            chain = [_pool_key(key) for key in keys[: len(values)]]
            parent = self._parents.of(chain[0])
            head = [parent] if parent is not None and parent in cache else []
            owner = self._owners.of_tenant(tenant_in_tags(keys[0].tags))
            return max(
                cache.put_prefix_as(owner, [*head, *chain], values, len(head)) - len(head), 0
            )

        stored = self._connection.attempt(store, 0)
        if on_complete_callback is not None:
            for key in keys[:stored]:
                try:
                    on_complete_callback(key)
                except Exception:  # LMCache's contract is to log it and go on.
                    logger.exception("shmcache: the completion callback failed for %s", key)

    def get_blocking(self, key: CacheEngineKey) -> MemoryObj | None:
        """Copy a chunk into a new memory object, which the caller owns. None is a miss."""
        return self._connection.attempt(lambda cache: self._load(cache, key), None)

    def batched_get_blocking(self, keys: Sequence[CacheEngineKey]) -> list[MemoryObj | None]:
        """Like `get_blocking`, for each key."""
        return [self.get_blocking(key) for key in keys]

    async def batched_get_non_blocking(
        self, lookup_id: str, keys: Sequence[CacheEngineKey], transfer_spec: Any = None
    ) -> list[MemoryObj]:
        """Load chunks up to the first miss, off the event loop, and end their leases."""
        return await asyncio.to_thread(self._load_leading, keys)

    def remove(self, key: CacheEngineKey, force: bool = True) -> bool:
        """Remove a chunk for every worker that shares it. Return whether it was present."""
        return self._connection.attempt(lambda cache: cache.delete(_pool_key(key)), False)

    def clear(self) -> int:
        """Empty this model's namespace. Return its tokens, taking each chunk to be full."""
        name, stats = self._connection.namespace, self._connection.attempt(EngineClient.stats, None)
        chunks = sum(ns.chunks for ns in stats.namespaces if ns.name == name) if stats else 0
        self._connection.clear("lmcache cleared its cache")
        return chunks * int(self.config.chunk_size)

    def _lookup(self, keys: Sequence[CacheEngineKey], pin: bool, wait: float) -> int:
        chain = [_pool_key(key) for key in keys]
        lease = self._leases.seconds if pin else 0.0
        tenant = tenant_in_tags(keys[0].tags) if keys else 0
        self._owners.note_request(tenant, self._connection.purges())
        found = self._connection.lookup(chain, wait=wait, lease=lease, tenant=tenant)
        if lease:
            self._leases.add(chain[:found])
        self._parents.remember(chain[max(found - 1, 0) :])
        return found

    def _load_leading(self, keys: Sequence[CacheEngineKey]) -> list[MemoryObj]:
        loaded = []
        for key in keys:
            if (memory := self.get_blocking(key)) is None:
                break
            loaded.append(memory)
        for key in keys:  # After an asynchronous load, LMCache unpins only its own copies.
            self.unpin(key)
        return loaded

    def _load(self, cache: EngineClient, key: CacheEngineKey) -> MemoryObj | None:
        pool_key = _pool_key(key)
        if (form := _objects.stored_form(cache, pool_key)) is None:
            return None
        # By default, LMCache would wait for ever for room in the staging buffer.
        memory = self.local_cpu_backend.allocate(*_objects.unpack_form(form), busy_loop=False)
        if memory is None:
            message = "a load was cut short for lack of staging room; raise max_local_cpu_size"
            self._connection.warn_once("staging", message)
            return None
        # The key may have been removed and stored anew since its form was read.
        form_now, loaded = bytearray(len(form)), False
        try:
            copied = cache.get_into(pool_key, [_objects.bytes_of(memory), form_now])
            loaded = copied and form_now == form
        finally:
            if not loaded:
                memory.ref_count_down()
        return memory if loaded else None


def _pool_key(key: CacheEngineKey) -> bytes:
    """Hash a key, but for the model's name, which differs between equal copies of a model."""
    # In LMCache's `to_string`, different tags can read the same and have no limit on length.
    # Stored keys depend on the None, which stands in the name's place.
    parts = (None, key.world_size, key.worker_id, key.chunk_hash, key.dtype, key.tags)
    layer = getattr(key, "layer_id", None)
    return hashlib.blake2b(repr((parts, layer)).encode(), digest_size=32).digest()
