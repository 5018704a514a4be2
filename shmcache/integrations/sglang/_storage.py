"""The storage backend, in which a chunk is one page of one of SGLang's host pools.

Besides the KV pool, a hybrid model has further host pools (a sliding window, Mamba state, an
indexer), which use the `_v2` calls.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from sglang.srt.mem_cache.hicache_storage import (
    HiCacheStorage,
    HiCacheStorageConfig,
    HiCacheStorageExtraInfo,
    PoolHitPolicy,
    PoolName,
    PoolTransfer,
    PoolTransferResult,
)

from shmcache import Cache
from shmcache.integrations.sglang._namespace import ServerNamespace
from shmcache.integrations.sglang._pages import Pages, key_prefix

_TIER_WAIT_SECONDS = 1.0  # Lookups run on a thread of their own, and not on the scheduler's.


class ShmCacheStorage(HiCacheStorage):
    """The class to name in `class_name` of the `dynamic` backend. SGLang creates and calls it.

    Its options are the keys `shmcache.pool`, `shmcache.size`, `shmcache.weights_id` and
    `shmcache.weights_version` in the backend's extra config. Any fault of the pool is a miss.
    Lookups take no lease, because SGLang drops many answers and copes with a short load.

    Args:
        storage_config: SGLang's description of this rank, with the extra config.

    Raises:
        ValueError: An option is unknown or invalid.
    """

    rank_keyed_mha_drafts = True

    def __init__(self, storage_config: HiCacheStorageConfig, _: object = None) -> None:
        self._config = storage_config
        self.registered_pools: dict[str, Any] = {}
        self._prefixes = {str(PoolName.KV): key_prefix(storage_config, PoolName.KV, None)}
        self._namespace = ServerNamespace(storage_config)

    def register_mem_pool_host(self, mem_pool_host: Any) -> None:
        """Learn the geometry of the host pool for KV."""
        super().register_mem_pool_host(mem_pool_host)
        self.register_mem_host_pool_v2(mem_pool_host, PoolName.KV)

    def register_mem_host_pool_v2(self, host_pool: Any, host_pool_name: str) -> None:
        """Learn the geometry of a host pool. Raises `ValueError` for a sharded one."""
        if hasattr(host_pool, "owned_storage_pages"):
            raise ValueError("shmcache does not work with --enable-kv-cache-sharding; drop it")
        self.registered_pools[str(host_pool_name)] = host_pool
        self._prefixes[str(host_pool_name)] = key_prefix(self._config, host_pool_name, host_pool)

    def clear(self) -> None:
        """Empty this model's namespace, for every server that shares it."""
        self._namespace.connection().clear("sglang cleared its cache")

    def close(self) -> None:
        """Detach from the pool. What was stored stays there."""
        self._namespace.close()

    def exists(self, key: str) -> bool:
        """Return whether one page of KV is present."""
        return self.batch_exists([key]) == 1

    def batch_exists(
        self, keys: list[str], extra_info: HiCacheStorageExtraInfo | None = None
    ) -> int:
        """Return how many leading pages of KV are present."""
        return self._count(PoolName.KV, keys)

    def batch_exists_v2(
        self,
        keys: list[str],
        pool_transfers: list[PoolTransfer] | None = None,
        extra_info: HiCacheStorageExtraInfo | None = None,
    ) -> PoolTransferResult:
        """Return the prefixes for which the KV and every pool in `pool_transfers` are present."""
        keys = keys[: self.batch_exists(keys)]
        hits = {PoolName.KV: len(keys)}
        restorable = set(range(1, len(keys) + 1))
        for transfer in pool_transfers or []:
            if transfer.hit_policy == PoolHitPolicy.ALL_PAGES:
                lengths = list(range(1, self._count(transfer.name, keys) + 1))
            elif transfer.hit_policy == PoolHitPolicy.TRAILING_PAGES:
                lengths = self._window_ends(transfer.name, keys, len(transfer.keys or ()) or 1)
            else:
                continue  # Block groups are an optional second form of the KV, so we report none.
            hits[transfer.name] = max(lengths, default=0)
            restorable.intersection_update(lengths)
        hits = {name: pages for name, pages in hits.items() if pages}
        return PoolTransferResult(max(restorable, default=0), hits, sorted(restorable))

    def batch_get_v1(
        self,
        keys: list[str],
        host_indices: torch.Tensor,
        extra_info: HiCacheStorageExtraInfo | None = None,
    ) -> list[bool]:
        """Load pages of KV to `host_indices`, up to the first miss. Return which were loaded."""
        return self._load_pages(PoolName.KV, keys, host_indices)

    def batch_set_v1(
        self,
        keys: list[str],
        host_indices: torch.Tensor,
        extra_info: HiCacheStorageExtraInfo | None = None,
    ) -> list[bool]:
        """Store consecutive pages of KV from `host_indices`. Return which the pool took."""
        pages = self._pages(PoolName.KV, keys, host_indices).values()
        return self._store(PoolName.KV, keys, pages, extra_info)

    def batch_get_v2(
        self, transfers: list[PoolTransfer], extra_info: HiCacheStorageExtraInfo | None = None
    ) -> dict[str, list[bool]]:
        """Like `batch_get_v1`, for any host pools. The results are by the name of the pool."""
        results: dict[str, list[bool]] = {}
        for transfer in transfers:
            loaded = self._load_pages(transfer.name, transfer.keys or [], transfer.host_indices)
            results.setdefault(transfer.name, []).extend(loaded)
        return results

    def batch_set_v2(
        self, transfers: list[PoolTransfer], extra_info: HiCacheStorageExtraInfo | None = None
    ) -> dict[str, list[bool]]:
        """Like `batch_set_v1`, for any host pools. The results are by the name of the pool."""
        results: dict[str, list[bool]] = {}
        for transfer in transfers:
            pool, keys = transfer.name, transfer.keys or []
            pages = self._pages(pool, keys, transfer.host_indices).values()
            done = results.setdefault(pool, [])
            if transfer.hit_policy == PoolHitPolicy.ALL_PAGES:
                done += self._store(pool, keys, pages, extra_info)
            else:  # Such a page is of use without those before it, so it has no parent.
                for key, page in zip(keys, pages, strict=True):
                    done += self._store(pool, [key], [page])
        return results

    # SGLang uses the next four calls without `interface_v1`, and then adds a copy of its own.

    def get(
        self, key: str, target_location: torch.Tensor | None = None, target_sizes: Any = None
    ) -> torch.Tensor | None:
        """Return one page, in `target_location` or else in a new tensor. None is a miss."""
        if target_location is not None:
            return self.batch_get([key], [target_location])[0]

        def copy(cache: Cache) -> torch.Tensor | None:
            try:
                with cache.pin(self._keys(PoolName.KV, [key])[0]) as pin:
                    return pin.tensor().clone()
            except KeyError:
                return None

        return self._namespace.connection().attempt(copy, None)

    def batch_get(
        self,
        keys: list[str],
        target_locations: list[torch.Tensor] | None = None,
        target_sizes: Any = None,
    ) -> list[torch.Tensor | None]:
        """Like `get`, for each key. With `target_locations`, it stops at the first miss."""
        if target_locations is None:
            return [self.get(key) for key in keys]
        loaded = self._load(PoolName.KV, keys, target_locations)
        return [page if index < loaded else None for index, page in enumerate(target_locations)]

    def set(
        self, key: str, value: Any = None, target_location: Any = None, target_sizes: Any = None
    ) -> bool:
        """Store one tensor, and return whether the pool took it."""
        return self.batch_set([key], [value])

    def batch_set(
        self,
        keys: list[str],
        values: Any = None,
        target_locations: Any = None,
        target_sizes: Any = None,
    ) -> bool:
        """Store the tensors of consecutive pages, and return whether the pool took them all."""
        return all(self._store(PoolName.KV, keys, values))

    def _count(self, pool: str, keys: Sequence[str]) -> int:
        return self._namespace.connection().lookup(self._keys(pool, keys), wait=_TIER_WAIT_SECONDS)

    def _window_ends(self, pool: str, keys: Sequence[str], window: int) -> list[int]:
        """Return the prefix lengths whose last `window` pages are all present."""
        self._count(pool, keys[-window:])  # The longest is worth bringing from a lower tier.
        chain = self._keys(pool, keys)
        present = self._namespace.connection().attempt(
            lambda cache: [key in cache for key in chain], [False] * len(chain)
        )
        ends, run = [], 0
        for length, here in enumerate(present, 1):
            run = run + 1 if here else 0
            if run >= min(window, length):
                ends.append(length)
        return ends

    def _load_pages(self, pool: str, keys: Sequence[str], host_indices: torch.Tensor) -> list[bool]:
        pages = self._pages(pool, keys, host_indices)
        destinations = pages.destinations()
        loaded = self._load(pool, keys, destinations)
        pages.finish_load(destinations[:loaded])
        return [index < loaded for index in range(len(keys))]

    def _load(self, pool: str, keys: Sequence[str], destinations: Sequence[Any]) -> int:
        """Return how many leading pages were loaded."""
        chain, connection = self._keys(pool, keys), self._namespace.connection()
        return connection.attempt(lambda cache: cache.get_prefix(chain, destinations), 0)

    def _store(
        self,
        pool: str,
        keys: Sequence[str],
        pages: Sequence[Any],
        extra_info: HiCacheStorageExtraInfo | None = None,
    ) -> list[bool]:
        before = extra_info.prefix_keys[-1:] if extra_info and extra_info.prefix_keys else []

        def store(cache: Cache) -> int:
            # A server that holds the head itself asks for the tail alone, so a tail whose head
            # was evicted is still worth keeping.
            head = [key for key in self._keys(pool, before) if key in cache]
            chain = head + self._keys(pool, keys)
            return cache.put_prefix(chain, pages, start=len(head)) - len(head)

        stored = self._namespace.connection().attempt(store, 0)
        return [index < stored for index in range(len(keys))]

    def _pages(self, pool: str, keys: Sequence[str], host_indices: torch.Tensor) -> Pages:
        return Pages(self.registered_pools[str(pool)], len(keys), host_indices)

    def _keys(self, pool: str, keys: Sequence[str]) -> list[str]:
        prefix = self._prefixes[str(pool)]
        return [prefix + key for key in keys]
