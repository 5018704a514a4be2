"""An SGLang HiCache storage backend: the servers on a node share one pool.

A chunk is one page of one host pool. SGLang gives the addresses of a page's runs, and the
pool gathers or scatters them in one copy. Besides the KV pool, a hybrid model has further
host pools (a sliding window, Mamba state, an indexer), which use the `_v2` calls.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
import sglang
import torch
from sglang.srt import runtime_context
from sglang.srt.mem_cache.hicache_storage import (
    HiCacheStorage,
    HiCacheStorageConfig,
    HiCacheStorageExtraInfo,
    PoolHitPolicy,
    PoolName,
    PoolTransfer,
    PoolTransferResult,
    l3_page_span,
)
from sglang.srt.mem_cache.pool_host.mha import MHATokenToKVPoolHost

from shmcache import Cache, Spans
from shmcache._util.procfs import process_start
from shmcache.integrations._common.backend import Connection, digest, read_options, weights_identity

__all__ = ["ShmCacheStorage"]

_OPTIONS = ("pool", "size", "weights_version")
T = TypeVar("T")

_FORMAT_VERSION = 1
_TIER_WAIT = 1.0  # seconds; lookups run on a thread of their own, not the scheduler's

# The server arguments that change the KV of a given prompt.
_MODEL_ARGUMENTS = (
    "model_path",
    "revision",
    "load_format",
    "model_impl",
    "json_model_override_args",
    "context_length",
    "dtype",
    "quantization",
    "quantization_param_path",
    "modelopt_quant",
    "kv_cache_dtype",
    "indexer_kv_cache_dtype",
    "training_free_loop",
)
# The attributes of a host pool that decide what a page's bytes mean. Each kind has some of them.
_PAGE_GEOMETRY = (
    "layout",
    "storage_format_tag",
    "page_size",
    "size_per_token",
    "dtype",
    "conv_dtype",
    "temporal_dtype",
    "layer_num",
    "start_layer",
    "end_layer",
    "head_num",
    "head_dim",
    "v_head_dim",
    "kv_cache_dim",
)


class ShmCacheStorage(HiCacheStorage):
    """The class to name in `class_name` of the `dynamic` backend."""

    rank_keyed_mha_drafts = True

    def __init__(self, storage_config: HiCacheStorageConfig, _: object = None) -> None:
        self._config = storage_config
        self._options = read_options(storage_config.extra_config, _OPTIONS)
        self.registered_pools: dict[str, Any] = {}
        self._prefixes = {str(PoolName.KV): self._prefix(PoolName.KV, None)}
        self._lock = threading.Lock()
        self._weights = _weights_in_use()
        # A backend can be attached to a server that read its weights long ago.
        self._connection = self._connect(process_start())

    def register_mem_pool_host(self, mem_pool_host: Any) -> None:
        super().register_mem_pool_host(mem_pool_host)
        self.register_mem_host_pool_v2(mem_pool_host, PoolName.KV)

    def register_mem_host_pool_v2(self, host_pool: Any, host_pool_name: str) -> None:
        if hasattr(host_pool, "owned_storage_pages"):
            raise ValueError("shmcache does not work with --enable-kv-cache-sharding; drop it")
        self.registered_pools[str(host_pool_name)] = host_pool
        self._prefixes[str(host_pool_name)] = self._prefix(host_pool_name, host_pool)

    def clear(self) -> None:
        self._attempt(Cache.clear, None)

    def close(self) -> None:
        self._connection.close()

    # Lookups. They take no lease: SGLang drops many answers, and copes with a short load.

    def exists(self, key: str) -> bool:
        return self.batch_exists([key]) == 1

    def batch_exists(
        self, keys: list[str], extra_info: HiCacheStorageExtraInfo | None = None
    ) -> int:
        return self._count(PoolName.KV, keys)

    def batch_exists_v2(
        self,
        keys: list[str],
        pool_transfers: list[PoolTransfer] | None = None,
        extra_info: HiCacheStorageExtraInfo | None = None,
    ) -> PoolTransferResult:
        keys = keys[: self.batch_exists(keys)]
        hits = {PoolName.KV: len(keys)}
        restorable = set(range(1, len(keys) + 1))
        for transfer in pool_transfers or []:
            if transfer.hit_policy == PoolHitPolicy.ALL_PAGES:
                lengths = list(range(1, self._count(transfer.name, keys) + 1))
            elif transfer.hit_policy == PoolHitPolicy.TRAILING_PAGES:
                lengths = self._window_ends(transfer.name, keys, len(transfer.keys or ()) or 1)
            else:
                continue  # Block groups are an optional second form of the KV; report none.
            hits[transfer.name] = max(lengths, default=0)
            restorable.intersection_update(lengths)
        hits = {name: pages for name, pages in hits.items() if pages}
        return PoolTransferResult(max(restorable, default=0), hits, sorted(restorable))

    def _count(self, pool: str, keys: Sequence[str]) -> int:
        return self._current().lookup(self._keys(pool, keys), wait=_TIER_WAIT)

    def _window_ends(self, pool: str, keys: Sequence[str], window: int) -> list[int]:
        """The prefix lengths whose last `window` pages are all present."""
        self._count(pool, keys[-window:])  # The longest is worth bringing from a lower tier.
        present: list[bool] = self._attempt(
            lambda cache: [key in cache for key in self._keys(pool, keys)], []
        )
        ends, run = [], 0
        for length, here in enumerate(present, 1):
            run = run + 1 if here else 0
            if run >= min(window, length):
                ends.append(length)
        return ends

    # The pointer calls.

    def batch_get_v1(
        self,
        keys: list[str],
        host_indices: torch.Tensor,
        extra_info: HiCacheStorageExtraInfo | None = None,
    ) -> list[bool]:
        return self._load(PoolName.KV, keys, self._pages(PoolName.KV, keys, host_indices))

    def batch_set_v1(
        self,
        keys: list[str],
        host_indices: torch.Tensor,
        extra_info: HiCacheStorageExtraInfo | None = None,
    ) -> list[bool]:
        pages = self._pages(PoolName.KV, keys, host_indices)
        return self._store(PoolName.KV, keys, pages, extra_info)

    def batch_get_v2(
        self, transfers: list[PoolTransfer], extra_info: HiCacheStorageExtraInfo | None = None
    ) -> dict[str, list[bool]]:
        results: dict[str, list[bool]] = {}
        for transfer in transfers:
            pool, keys = transfer.name, transfer.keys or []
            pages = self._pages(pool, keys, transfer.host_indices)
            results.setdefault(pool, []).extend(self._load(pool, keys, pages))
        return results

    def batch_set_v2(
        self, transfers: list[PoolTransfer], extra_info: HiCacheStorageExtraInfo | None = None
    ) -> dict[str, list[bool]]:
        results: dict[str, list[bool]] = {}
        for transfer in transfers:
            pool, keys = transfer.name, transfer.keys or []
            pages = self._pages(pool, keys, transfer.host_indices)
            done = results.setdefault(pool, [])
            if transfer.hit_policy == PoolHitPolicy.ALL_PAGES:
                done += self._store(pool, keys, pages, extra_info)
            else:  # Such a page is of use without those before it, so it has no parent.
                for key, page in zip(keys, pages, strict=True):
                    done += self._store(pool, [key], [page])
        return results

    # The tensor calls, which SGLang uses without `interface_v1`. It adds a copy of its own.

    def get(
        self, key: str, target_location: torch.Tensor | None = None, target_sizes: Any = None
    ) -> torch.Tensor | None:
        if target_location is not None:
            return self.batch_get([key], [target_location])[0]

        def copy(cache: Cache) -> torch.Tensor | None:
            try:
                with cache.pin(self._keys(PoolName.KV, [key])[0]) as pin:
                    return pin.tensor().clone()
            except KeyError:
                return None

        return self._attempt(copy, None)

    def batch_get(
        self,
        keys: list[str],
        target_locations: list[torch.Tensor] | None = None,
        target_sizes: Any = None,
    ) -> list[torch.Tensor | None]:
        if target_locations is None:
            return [self.get(key) for key in keys]
        loaded = self._load(PoolName.KV, keys, target_locations)
        return [page if hit else None for page, hit in zip(target_locations, loaded, strict=True)]

    def set(
        self, key: str, value: Any = None, target_location: Any = None, target_sizes: Any = None
    ) -> bool:
        return self.batch_set([key], [value])

    def batch_set(
        self,
        keys: list[str],
        values: Any = None,
        target_locations: Any = None,
        target_sizes: Any = None,
    ) -> bool:
        return all(self._store(PoolName.KV, keys, values))

    def _load(self, pool: str, keys: Sequence[str], pages: Sequence[Any]) -> list[bool]:
        loaded = self._attempt(lambda cache: cache.get_prefix(self._keys(pool, keys), pages), 0)
        return [index < loaded for index in range(len(keys))]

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

        stored = self._attempt(store, 0)
        return [index < stored for index in range(len(keys))]

    def _pages(self, pool: str, keys: Sequence[str], host_indices: torch.Tensor) -> list[Any]:
        """The host memory of each key's page."""
        if not keys:
            return []
        host = self.registered_pools[str(pool)]
        if len(host_indices) != len(keys) * l3_page_span(host):
            raise ValueError(
                f"{len(keys)} pages of {l3_page_span(host)} tokens do not match "
                f"{len(host_indices)} host indices"
            )
        runs = host.get_page_buffer_meta(host_indices)
        if runs is None:  # A logical pool: its keys only mark which pages the other pools hold.
            return [bytearray(1) for _ in keys]
        addresses, lengths = (np.array(column, np.int64).reshape(len(keys), -1) for column in runs)
        return [Spans(*page, owner=host) for page in zip(addresses, lengths, strict=True)]

    def _keys(self, pool: str, keys: Sequence[str]) -> list[str]:
        prefix = self._prefixes[str(pool)]
        return [prefix + key for key in keys]

    def _prefix(self, pool: str, host: Any) -> str:
        """What keeps this rank's pages of one host pool apart from all others."""
        config = self._config
        # Every tensor-parallel rank holds the same MLA latent, but its own heads of the rest.
        shared = config.is_rank_replicated and pool != PoolName.MAMBA
        if pool in (PoolName.DRAFT, PoolName.DRAFT_SWA) and isinstance(host, MHATokenToKVPoolHost):
            shared = False
        ranks = {
            "tp": None if shared else (config.tp_rank, config.tp_size),
            "pp": (config.pp_rank, config.pp_size),
            "cp": (config.attn_cp_rank, config.attn_cp_size),
            "dcp": (config.dcp_rank, config.dcp_size),
        }
        geometry = {name: getattr(host, name, None) for name in _PAGE_GEOMETRY}
        return digest([str(pool), type(host).__name__, ranks, geometry])

    def _attempt(self, work: Callable[[Cache], T], miss: T) -> T:
        return self._current().attempt(work, miss)

    def _current(self) -> Connection:
        """A server can be given new weights while it runs. Others still use the old ones."""
        with self._lock:
            if (weights := _weights_in_use()) != self._weights:
                self._connection.close()  # From here on it misses, also if the next step fails.
                try:
                    self._weights, self._connection = weights, self._connect(None)
                except (OSError, ValueError) as error:
                    self._weights = None
                    self._connection.warn_once("weights", f"cannot read the new weights: {error}")
            return self._connection

    def _connect(self, read_after: int | None) -> Connection:
        options, server = self._options, _server_arguments()
        # SGLang's `model_name` is the served name, which two different models may share.
        served = self._config.model_name or ""
        path = server.get("model_path", served)
        identity = {
            "format": _FORMAT_VERSION,
            "sglang": sglang.__version__,
            "served": served,
            "model": path,
            "weights": options.get("weights_version")
            or weights_identity(path, server.get("revision"), read_after=read_after),
            "server": server,
            # The pointer and the tensor calls order a page's bytes differently.
            "pointers": bool((self._config.extra_config or {}).get("interface_v1")),
        }
        return Connection("sglang", path, identity, options.get("pool"), options.get("size"))


def _weights_in_use() -> tuple[str, str] | None:
    try:
        return runtime_context.get_model().model_path, runtime_context.get_serving().weight_version
    except ValueError:  # Not inside a server.
        return None


def _server_arguments() -> dict[str, Any]:
    if _weights_in_use() is None:
        return {}
    model, draft = runtime_context.get_model(), runtime_context.get_spec()
    return {
        **{name: getattr(model, name, None) for name in _MODEL_ARGUMENTS},
        "weight_version": runtime_context.get_serving().weight_version,
        "draft": (draft.speculative_algorithm, draft.speculative_draft_model_path),
    }
