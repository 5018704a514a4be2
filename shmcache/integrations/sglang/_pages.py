"""Finds the pages of one of SGLang's host pools, and says what keeps their keys apart."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from sglang.srt.mem_cache.hicache_storage import HiCacheStorageConfig, PoolName

from shmcache import Spans
from shmcache._transfer.finite import is_finite
from shmcache.integrations._common.settings import digest
from shmcache.integrations.sglang import _internals

# The attributes of a host pool that decide what a page's bytes mean. Each kind has some of them.
_GEOMETRY = (
    *("layout", "storage_format_tag", "page_size", "size_per_token"),
    *("dtype", "conv_dtype", "temporal_dtype", "layer_num", "start_layer", "end_layer"),
    *("head_num", "head_dim", "v_head_dim", "kv_cache_dim"),
)


def key_prefix(config: HiCacheStorageConfig, pool: str, host: Any) -> str:
    """Return what keeps this rank's pages of one host pool apart from all others."""
    # Every tensor-parallel rank holds the same MLA latent, but its own heads of the rest.
    shared = config.is_rank_replicated and pool != PoolName.MAMBA
    if shared and pool in (PoolName.DRAFT, PoolName.DRAFT_SWA):
        shared = not isinstance(host, _internals.get("MHATokenToKVPoolHost"))
    ranks = {
        "tp": None if shared else (config.tp_rank, config.tp_size),
        "pp": (config.pp_rank, config.pp_size),
        "cp": (config.attn_cp_rank, config.attn_cp_size),
        "dcp": (config.dcp_rank, config.dcp_size),
    }
    geometry = {name: getattr(host, name, None) for name in _GEOMETRY}
    return digest([str(pool), type(host).__name__, ranks, geometry])


class Pages:
    """Some pages of a host pool, as the values of a store or the destinations of a load.

    Most pools give the addresses of a page's runs, which are copied directly. Some cannot, such as
    a Mamba pool with side state and an indexer under `layer_first`. Their pages go through
    SGLang's own flat copy. Which of the two applies follows from what `key_prefix` covers.
    """

    def __init__(self, host: Any, count: int, host_indices: torch.Tensor) -> None:
        self._host = host
        self._direct: list[Any] | None = []
        self._starts: list[int] = []
        self._count = count
        self._runs: list[list[tuple[int, int]]] = []
        if not count:
            return
        span = _internals.get("l3_page_span")(host)
        if len(host_indices) != count * span:
            raise ValueError(
                f"{count} pages of {span} tokens do not match {len(host_indices)} host indices"
            )
        try:
            runs = host.get_page_buffer_meta(host_indices)
        except (NotImplementedError, ValueError):
            self._direct, self._starts = None, host_indices[::span].tolist()
            return
        if runs is None:  # The keys of a logical pool only mark which pages the other pools hold.
            self._direct = [bytearray(1) for _ in range(count)]
        else:
            addresses, lengths = (np.array(column, np.int64).reshape(count, -1) for column in runs)
            self._runs = np.stack((addresses, lengths), axis=-1).tolist()
            self._direct = [
                Spans(*page, owner=host) for page in zip(addresses, lengths, strict=True)
            ]

    def values(self) -> list[Any]:
        if self._direct is not None:
            return self._direct
        pages = (self._host.get_data_page(start, flat=True) for start in self._starts)
        return [page.contiguous().view(torch.uint8) for page in pages]

    def count_finite(self) -> int:
        """How many leading pages have no NaN or infinity, as far as the pool's dtype tells."""
        # A Mamba pool's page has numbers of two types.
        dtype = None if hasattr(self._host, "conv_dtype") else getattr(self._host, "dtype", None)
        for count, runs in enumerate(self._runs):
            if not all(is_finite(address, nbytes, dtype) for address, nbytes in runs):
                return count
        return self._count

    def destinations(self) -> list[Any]:
        if self._direct is not None:
            return self._direct
        return [self._host.get_dummy_flat_data_page().view(torch.uint8) for _ in self._starts]

    def finish_load(self, filled: Sequence[Any]) -> None:
        """Put the leading `destinations` that a load has filled in their places."""
        if self._direct is None and filled:
            dtype = self._host.get_dummy_flat_data_page().dtype
            for start, page in zip(self._starts, filled, strict=False):
                self._host.set_from_flat_data_page(start, page.view(dtype))
