"""Finds the tensor-parallel ranks that hold the same KV, so that it is stored once."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from vllm.config import VllmConfig
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.model_loader.reload.layerwise import LAYERWISE_INFO

from shmcache.integrations.vllm._groups.description import GroupDescription


def count_replicas(config: VllmConfig, group: GroupDescription, layer_names: Sequence[str]) -> int:
    """How many consecutive ranks have identical bytes in all these layers of the group."""
    parallel = config.parallel_config
    size = parallel.tensor_parallel_size
    if parallel.decode_context_parallel_size > 1:
        return 1
    declared = math.gcd(*(_declared(spec, size) for spec in group.specs))
    if declared > 1 or size == 1 or any(spec.num_heads != 1 for spec in group.specs):
        return math.gcd(size, declared)
    by_layer = _replicas_by_layer()
    layers = config.compilation_config.static_forward_context
    return math.gcd(size, *(by_layer.get(id(layers.get(name)), 1) for name in layer_names))


def is_replicated_at_any_size(config: VllmConfig, groups: Sequence[GroupDescription]) -> bool:
    """Whether one rank's chunks are the engine's, under the same keys at any parallel size."""
    parallel = config.parallel_config
    specs = [spec for group in groups if group.stored for spec in group.specs]
    unsharded = parallel.pipeline_parallel_size == parallel.decode_context_parallel_size == 1
    return unsharded and all(getattr(spec, "max_tp_shards", None) == 1 for spec in specs)


def _declared(spec: Any, size: int) -> int:
    """vLLM itself tells of replicas only for MLA and for some kinds of state."""
    if getattr(spec, "tp_replicated", False):
        return size
    return max(1, size // (getattr(spec, "max_tp_shards", None) or size))


def _replicas_by_layer() -> dict[int, int]:
    """With fewer KV heads than ranks, the projection beside an attention layer repeats them.

    The model's config would not do, since layers and drafters can have head counts of their own.
    """
    replicas = {}
    for module in list(LAYERWISE_INFO):  # vLLM lists every module of a model here.
        children = list(module.children())
        unwrapped = [getattr(child, "base_layer", child) for child in children]  # LoRA wraps them.
        found = [child for child in unwrapped if type(child).__name__ == "QKVParallelLinear"]
        for child in children if len(found) == 1 else ():
            if isinstance(child, Attention):
                replicas[id(child)] = found[0].num_kv_head_replicas
    return replicas
