"""Recognises the engines in which vLLM turns prefix caching off because reuse would be wrong.

vLLM leaves no trace of who turned it off, and a user's own choice must still work with the pool.
So its conditions are tested again here.
"""

from __future__ import annotations

from collections.abc import Mapping

import torch
from vllm import envs
from vllm.config import VllmConfig
from vllm.v1.kv_cache_interface import KVCacheConfig

from shmcache.integrations.vllm._identity import released

_NOT_BATCH_INVARIANT = {"FLASHINFER", "TRITON_MLA"}


def reuse_obstacle(
    config: VllmConfig, kv_config: KVCacheConfig, kv_caches: Mapping[str, torch.Tensor]
) -> str:
    """Return what keeps this worker from reusing any prefix, or "" if nothing does."""
    groups = [released.GroupSpec.of(group) for group in kv_config.kv_cache_groups]
    if any(getattr(spec, "non_causal", False) for g in groups for spec in g.layers.values()):
        return "non-causal attention"
    if config.cache_config.enable_prefix_caching:
        return ""
    model = config.model_config
    if not model.is_prefix_caching_supported:
        return "this kind of model"
    # The kernels that can continue from a prefix are those that can also prefill in chunks.
    on_cpu = all(tensor.device.type == "cpu" for tensor in kv_caches.values())
    if model.use_mla and on_cpu and not config.scheduler_config.enable_chunked_prefill:
        return "MLA on this processor"
    backends = released.backends_of([*config.compilation_config.static_forward_context.values()])
    if envs.VLLM_BATCH_INVARIANT and (found := _NOT_BATCH_INVARIANT.intersection(backends)):
        return f"{min(found)} under VLLM_BATCH_INVARIANT"
    return ""
