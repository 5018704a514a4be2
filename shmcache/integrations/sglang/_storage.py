"""The storage backend, in which a chunk is one page of one of SGLang's host pools.

Besides the KV pool, a hybrid model has further host pools (a sliding window, Mamba state, an
indexer), which use the `_v2` calls.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Sequence
from concurrent import futures
from typing import Any, TypeVar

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

from shmcache import Key
from shmcache._client.engine import EngineClient
from shmcache._transfer.finite import is_finite
from shmcache.integrations._common.connection import logger
from shmcache.integrations._common.options import PREFIX, read_options
from shmcache.integrations.sglang import _internals, _tenants
from shmcache.integrations.sglang._namespace import PARSERS, ServerNamespace
from shmcache.integrations.sglang._pages import Pages, key_prefix

T = TypeVar("T")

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
        extra, where = storage_config.extra_config or {}, "--hicache-storage-backend-extra-config"

        def pages(served_name: str) -> dict[str, Any]:
            return {
                # The pointer and the tensor calls order a page's bytes differently.
                "pointers": bool(extra.get("interface_v1")),
                # SGLang appends the page format and the logical KV dtype to the served name.
                "pages": (storage_config.model_name or "").removeprefix(served_name),
            }

        options = read_options(extra, PARSERS, where=where, prefix=PREFIX)
        self._namespace = ServerNamespace(options, pages)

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
        self._namespace.kv_prefix = self._prefixes[str(PoolName.KV)]

    def on_host_pools_registered(self) -> None:
        """Warn if the buffer is too small, since SGLang drops a hit that does not fit in it."""
        if (followed := self._namespace.followed) is None:
            return
        with contextlib.suppress(AttributeError):  # Another version may not say.
            host, longest = self.mem_pool_host, _internals.longest_prompt(followed.scheduler)
            if _internals.has_only_a_buffer() and host.size < longest:
                logger.warning(
                    "shmcache: HiCache's buffer holds %d tokens, so a longer hit is lost whole. "
                    "For prompts of up to %d tokens, set --hicache-size %d.",
                    *(host.size, longest, math.ceil(longest * host.size_per_token / 1e9)),
                )

    def clear(self) -> None:
        """Empty this model's namespace, for every server that shares it."""
        self._namespace.connection.clear("sglang cleared its cache")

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
        pages = self._finite_pages(PoolName.KV, keys, host_indices)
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
            pages = self._finite_pages(pool, keys, transfer.host_indices)
            done = results.setdefault(pool, [])
            if transfer.hit_policy == PoolHitPolicy.ALL_PAGES:
                done += self._store(pool, keys, pages, extra_info)
            else:  # Such a page is of use without those before it, so it has no parent.
                for index, key in enumerate(keys):
                    done += self._store(pool, [key], pages[index : index + 1])
        return results

    # SGLang uses the next four calls without `interface_v1`, and then adds a copy of its own.

    def get(
        self, key: str, target_location: torch.Tensor | None = None, target_sizes: Any = None
    ) -> torch.Tensor | None:
        """Return one page, in `target_location` or else in a new tensor. None is a miss."""
        if target_location is not None:
            return self.batch_get([key], [target_location])[0]

        def copy(cache: EngineClient, keys: list[bytes]) -> torch.Tensor | None:
            try:
                with cache.pin(keys[0]) as pin:
                    return pin.tensor().clone()
            except KeyError:
                return None

        return self._attempt(PoolName.KV, [key], copy, None)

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
        pages = [page.contiguous() for page in values]
        finite = [is_finite(page.data_ptr(), page.nbytes, page.dtype) for page in pages]
        return all(self._store(PoolName.KV, keys, pages[: [*finite, False].index(False)]))

    def _count(self, pool: str, keys: Sequence[str]) -> int:
        def count(cache: EngineClient, chain: list[bytes]) -> int:
            futures.wait([cache.prefetch(chain)], _TIER_WAIT_SECONDS)
            return cache.mark(chain)  # A request is counted once, when its hit is final.

        return self._attempt(pool, keys, count, 0)

    def _window_ends(self, pool: str, keys: Sequence[str], window: int) -> list[int]:
        """Return the prefix lengths whose last `window` pages are all present."""
        self._count(pool, keys[-window:])  # The longest is worth bringing from a lower tier.
        present = self._attempt(
            pool, keys, lambda cache, chain: [key in cache for key in chain], list[bool]()
        )
        ends, run = [], 0
        for length, here in enumerate(present, 1):
            run = run + 1 if here else 0
            if run >= min(window, length):
                ends.append(length)
        return ends

    def _load_pages(self, pool: str, keys: Sequence[str], host_indices: torch.Tensor) -> list[bool]:
        if not self._namespace.is_sharing:
            return [False] * len(keys)
        pages = Pages(self.registered_pools[str(pool)], len(keys), host_indices)
        destinations = pages.destinations()
        loaded = self._load(pool, keys, destinations)
        pages.finish_load(destinations[:loaded])
        return [index < loaded for index in range(len(keys))]

    def _load(self, pool: str, keys: Sequence[str], destinations: Sequence[Any]) -> int:
        """Return how many leading pages were loaded."""
        return self._attempt(pool, keys, lambda c, chain: c.get_prefix(chain, destinations), 0)

    def _store(
        self,
        pool: str,
        keys: Sequence[str],
        pages: Sequence[Any],
        extra_info: HiCacheStorageExtraInfo | None = None,
    ) -> list[bool]:
        """Store the pages, of which there are fewer than keys if one was not finite."""
        before = extra_info.prefix_keys[-1:] if extra_info and extra_info.prefix_keys else []

        def store(cache: EngineClient, chain: list[bytes]) -> int:
            if len(pages) < len(keys):
                self._namespace.connection.warn_not_finite()
            # A server that holds the head itself asks for the tail alone, so a tail whose head
            # was evicted is still worth keeping.
            head = [key for key in chain[: len(before)] if key in cache]
            if not keys or (owner := _tenants.of_page(keys[0])) is None:
                return 0
            whole: list[Key] = [*head, *chain[len(before) :]]
            return cache.put_prefix_as(owner, whole, pages, len(head)) - len(head)

        stored = self._attempt(pool, [*before, *keys[: len(pages)]], store, 0)
        return [index < stored for index in range(len(keys))]

    def _finite_pages(self, pool: str, keys: Sequence[str], indices: torch.Tensor) -> list[Any]:
        if not self._namespace.is_sharing:
            return []
        pages = Pages(self.registered_pools[str(pool)], len(keys), indices)
        return pages.values()[: pages.count_finite()]

    def _attempt(
        self,
        pool: str,
        keys: Sequence[str],
        work: Callable[[EngineClient, list[bytes]], T],
        miss: T,
    ) -> T:
        return self._namespace.attempt(self._prefixes[str(pool)], keys, work, miss)
