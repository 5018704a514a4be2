"""Which shards of the KV a worker holds, and under which numbers they are stored.

By default each rank is one shard, and ranks that hold the same KV have the number of the first.

With `store_tp_size`, KV is stored as an engine of that tensor-parallel size would hold it. Each
worker stands for some consecutive ranks of that engine, which are called stored ranks. A layer's
tensor is indexed by block, head, token and content, so a stored rank's KV is a view of some heads.
A chunk holds a view's bytes in memory order, which the number of heads around it does not change.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from shmcache.integrations.vllm import _internals
from shmcache.integrations.vllm._groups import Unsupported, kinds_of
from shmcache.integrations.vllm._internals import CacheGroup
from shmcache.integrations.vllm._options import SettingError

if TYPE_CHECKING:
    import torch
    from vllm.config import VllmConfig

#: The kinds of KV in which each head is one slice of a page, or which every rank holds whole.
_DIVISIBLE = {"Attention", "FullAttention", "SlidingWindow", "ChunkedLocalAttention"}
_LATENT = {"MLAAttention", "SlidingWindowMLA"}
_NAMES = {"Mamba": "the recurrent state of a hybrid model", "NVFP4Attention": "NVFP4 KV"}


class Heads(NamedTuple):
    """A stored rank's share of one layer, which is one `piece` of the worker's `pieces`."""

    #: The layer's KV heads over all ranks, each counted once.
    total: int
    piece: int
    pieces: int

    def of(self, tensor: torch.Tensor, dim: int) -> torch.Tensor:
        return tensor.chunk(self.pieces, dim)[self.piece]


class StoredRank(NamedTuple):
    kv_caches: Mapping[str, torch.Tensor]
    #: By the number of a cache group, the shard as which its KV is stored.
    shards: dict[int, int]
    #: By layer. It is empty if the stored rank is the worker itself.
    heads: Mapping[str, Heads]


def stored_ranks(
    config: VllmConfig,
    groups: Sequence[CacheGroup],
    kv_caches: Mapping[str, torch.Tensor],
    store_size: int,
) -> list[StoredRank]:
    """The stored ranks for which this worker stands. `store_size` is 0 without the setting."""
    parallel = config.parallel_config
    rank, size = parallel.rank % parallel.world_size, parallel.tensor_parallel_size
    # A pipeline stage may have no layer of a group.
    own = {index: group for index, group in enumerate(groups) if group.stored and group.layers}
    if not store_size or is_replicated_at_any_size(config, groups):
        shards = {index: rank - rank % _count_replicas(config, one) for index, one in own.items()}
        return [StoredRank(kv_caches, shards, {})]

    totals, ranks = _count_heads(config, groups, kv_caches), []
    for stored in range(rank * store_size // size, (rank + 1) * store_size // size):
        heads, views, shards = {}, {}, {}
        for name, total in totals.items():
            # If the layer has fewer heads than there are stored ranks, neighbours repeat a head.
            cuts = math.gcd(total, store_size)
            pieces = max(1, cuts // size)
            heads[name] = Heads(total, stored * cuts // store_size % pieces, pieces)
            views[id(kv_caches[name])] = heads[name].of(kv_caches[name], 1)
        for index, group in own.items():
            replicas = math.gcd(
                *(store_size // math.gcd(totals[name], store_size) for name in group.layers)
            )
            shards[index] = stored - stored % replicas
        ranks.append(StoredRank({n: views[id(kv_caches[n])] for n in totals}, shards, heads))
    return ranks


def is_replicated_at_any_size(config: VllmConfig, groups: Sequence[CacheGroup]) -> bool:
    """Whether one rank's chunks are the engine's, under the same keys at any parallel size."""
    parallel = config.parallel_config
    specs = [spec for group in groups if group.stored for spec in group.specs]
    unsharded = parallel.pipeline_parallel_size == parallel.decode_context_parallel_size == 1
    return unsharded and all(map(_is_whole_on_each_rank, specs))


def check_store_size(config: VllmConfig, groups: Sequence[CacheGroup], store_size: int) -> None:
    """Raise unless this engine can store its KV as one of `store_size` ranks would."""
    size = config.parallel_config.tensor_parallel_size
    if store_size % size:
        raise SettingError(
            f"store_tp_size is {store_size}, but must be a multiple of the tensor-parallel size, "
            f"{size}. Set it to {math.lcm(size, store_size)} in the kv_connector_extra_config of "
            "every engine that is to share, or leave it out."
        )
    if store_size and (obstacle := size_obstacle(config, groups)):
        raise Unsupported(config, f"store_tp_size with {obstacle}")


def size_obstacle(config: VllmConfig, groups: Sequence[CacheGroup]) -> str:
    """What ties this engine's KV to its tensor-parallel size, or "" if nothing does."""
    if is_replicated_at_any_size(config, groups):
        return ""
    return " or ".join(dict.fromkeys(_obstacles(config, groups)))


def _obstacles(config: VllmConfig, groups: Sequence[CacheGroup]) -> Iterator[str]:
    if config.parallel_config.decode_context_parallel_size > 1:
        yield "decode context parallelism"
    for group in groups:
        if others := [kind for kind in kinds_of(group) if kind not in _DIVISIBLE | _LATENT]:
            yield _NAMES.get(others[0], f"KV of the kind {others[0]}")
            continue
        for spec in (spec for spec in group.specs if not _is_whole_on_each_rank(spec)):
            if spec.tokens_per_state != 1 or "MLA" in type(spec).__name__:
                yield "compressed KV, or the index of sparse attention"
            elif spec.num_head_slots is not None or spec.state_content_bytes is not None:
                yield "an attention backend or a KV dtype that packs its pages in a way of its own"


def _count_heads(
    config: VllmConfig, groups: Sequence[CacheGroup], kv_caches: Mapping[str, torch.Tensor]
) -> dict[str, int]:
    """Each layer's KV heads over all ranks. KV that every rank holds whole counts as one head.

    If a model repeats heads in a way that is not recognised, the count is too high, and grows with
    the parallel size. Counts are part of the namespace, so such engines miss, and nothing worse.
    """
    size, totals = config.parallel_config.tensor_parallel_size, {}
    repeats, modules = _internals.repeated_heads(config), _internals.layers_of(config)
    by_tensor: dict[int, int] = {}  # A layer that reuses another's KV comes after that one.
    for name, spec in (layer for group in groups for layer in group.layers.items()):
        tensor = kv_caches[name]
        if _is_whole_on_each_rank(spec):
            total = 1
        elif tensor.dim() != 4 or tensor.size(1) != spec.num_kv_heads:
            raise Unsupported(config, f"store_tp_size with KV of the shape {tuple(tensor.shape)}")
        elif spec.num_kv_heads == 1:
            total = size // repeats.get(id(modules.get(name)), 1)
        else:
            total = size * spec.num_kv_heads
        totals[name] = by_tensor.setdefault(id(tensor), total)
    return totals


def _count_replicas(config: VllmConfig, group: CacheGroup) -> int:
    """How many consecutive ranks have identical bytes in all of this worker's layers of a group."""
    parallel = config.parallel_config
    size = parallel.tensor_parallel_size
    if parallel.decode_context_parallel_size > 1:
        return 1
    declared = math.gcd(*(_declared_replicas(spec, size) for spec in group.specs))
    if declared > 1 or size == 1 or any(spec.num_heads != 1 for spec in group.specs):
        return math.gcd(size, declared)
    by_layer, layers = _internals.repeated_heads(config), _internals.layers_of(config)
    return math.gcd(size, *(by_layer.get(id(layers.get(name)), 1) for name in group.layers))


def _declared_replicas(spec: Any, size: int) -> int:
    """vLLM itself tells of replicas only for MLA and for some kinds of state."""
    if getattr(spec, "tp_replicated", False):
        return size
    return max(1, size // (getattr(spec, "max_tp_shards", None) or size))


def _is_whole_on_each_rank(spec: Any) -> bool:
    return getattr(spec, "max_tp_shards", None) == 1
