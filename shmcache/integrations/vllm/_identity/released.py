"""The namespace that shmcache 0.1 gave an engine, so that an upgraded one finds what it stored.

Stored KV depends on every detail of this file, which therefore must not change. That includes the
name `GroupSpec` and the names of its fields.
"""

from __future__ import annotations

import json
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import vllm
from vllm.config import VllmConfig
from vllm.v1.kv_cache_interface import KVCacheConfig

from shmcache.integrations._common.settings import digest, pick, plain, short

MODEL = ("disable_sliding_window", "model_impl", "model_class_overrides")
DRAFTER = ("method", "quantization", "parallel_drafting")
MULTIMODAL = (
    *("language_model_only", "media_io_kwargs", "mm_processor_kwargs", "mm_device_do_normalize"),
    *("mm_encoder_attn_backend", "mm_encoder_attn_dtype", "mm_encoder_fp8_scale_path"),
    *("video_pruning_rate", "video_pruning_method"),
)
ATTENTION = (
    *("flash_attn_version", "use_trtllm_attention", "disable_flashinfer_q_quantization"),
    *("use_prefill_query_quantization", "indexer_kv_dtype"),
)
LORA = ("lora_dtype", "target_modules", "enable_tower_connector_lora")

_LOADER_NOISE = {"enable_multithread_load", "num_threads", "concurrency", "memory_limit"}
_FULL = {"FullAttentionSpec", "MLAAttentionSpec", "FullAttentionManager"}
_SERVED = _FULL | {
    *("AttentionSpec", "SlidingWindowSpec", "SlidingWindowMLASpec", "ChunkedLocalAttentionSpec"),
    *("SlidingWindowManager", "ChunkedLocalAttentionManager"),
}


@dataclass(frozen=True)
class GroupSpec:
    block_tokens: int
    layers: dict[str, Any]
    full: bool
    retained_tokens: int
    #: The kinds of KV in this group that version 0.1 refused.
    obstacles: list[str] = field(default_factory=list)

    @classmethod
    def of(cls, group: Any) -> GroupSpec:
        if hasattr(group, "manager_cls"):  # vLLM 0.35 moved the policy from the specs to here.
            layers, specs = group.kv_cache_specs, list(group.distinct_specs)
            policy, kind = group, group.manager_cls.__name__
            retained = group.sliding_window_reach
        else:
            own = getattr(group.kv_cache_spec, "kv_cache_specs", {})
            layers = {name: own.get(name, group.kv_cache_spec) for name in group.layer_names}
            specs = list(own.values()) or [group.kv_cache_spec]
            policy, kind = specs[0], type(specs[0]).__name__
            retained = getattr(policy, "num_retained_tokens", 0)
        obstacles = sorted({kind, *(type(spec).__name__ for spec in specs)} - _SERVED)
        if not obstacles and not (
            policy.prefix_cacheable and all(spec.tokens_per_state == 1 for spec in specs)
        ):
            obstacles = ["compressed"]
        return cls(policy.block_size, layers, kind in _FULL, retained, obstacles)


def source_of(model: Any) -> str:
    """Return the path or name from which vLLM loads a model's weights."""
    return str(model.model_weights or model.model)


def namespace_name(config: VllmConfig, fields: Mapping[str, str]) -> str:
    folder = os.path.basename(os.path.abspath(source_of(config.model_config)))
    name = re.sub(r"[^\w.-]", "_", folder, flags=re.ASCII)
    return f"{name[:36]}/{digest(fields)}"


def engine_fields(
    config: VllmConfig,
    weights: Sequence[str],
    weights_version: str,
    chunk_tokens: int,
    workers: Sequence[Mapping[str, str]],
) -> dict[str, str]:
    """`weights` names the model's, and then those of a drafter that has its own."""
    model, parallel = config.model_config, config.parallel_config
    fields = {
        "format": f"1, vllm {vllm.__version__}",
        "weights": weights[0],
        "weights_version": weights_version,
        "loader": loader(config.load_config, model),
        "config": _model_config(model),
        "dtype": model.dtype,
        "kv_dtype": config.cache_config.cache_dtype,
        "quantization": [model.quantization, model.quantization_config],
        "attention": pick(config.attention_config, ATTENTION),
        "multimodal": pick(model.multimodal_config, MULTIMODAL),
        "parallel": f"tp={parallel.tensor_parallel_size} pp={parallel.pipeline_parallel_size}",
        "chunk_tokens": chunk_tokens,
        "drafter": _drafter(config, weights[-1]),
    }
    for name in workers[0]:
        values = [worker[name] for worker in workers]
        fields[name] = values[0] if len(set(values)) == 1 else values
    return {name: short(value) for name, value in fields.items()}


def worker_fields(
    config: VllmConfig, kv_config: KVCacheConfig, kv_caches: Mapping[str, torch.Tensor]
) -> dict[str, str]:
    """Return the fields that are settled only once a worker has its model and its KV tensors."""
    groups = [GroupSpec.of(group) for group in kv_config.kv_cache_groups]
    names = [name for group in groups for name in group.layers if name in kv_caches]
    layers = [config.compilation_config.static_forward_context.get(name) for name in names]
    backends = backends_of(layers)
    scales = [pick(layer, ("_q_scale", "_k_scale", "_v_scale", "_prob_scale")) for layer in layers]
    device = kv_caches[names[0]].device
    fields = {
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
        "backend": backends[0] if len(set(backends)) == 1 else backends,
        "layout": kv_config.kv_cache_layout,
        "block_size": ",".join(str(group.block_tokens) for group in groups),
        "pages": [groups, [[kv_caches[n].shape[1:], kv_caches[n].dtype] for n in names]],
        "kv_scales": scales,
    }
    return {name: short(value) for name, value in fields.items()}


def backends_of(layers: Sequence[Any]) -> list[str]:
    return [
        # On a CPU, the order of bytes in a page depends on the instruction set.
        f"{layer.get_attn_backend().get_name()}{getattr(layer, 'isa', '') and f':{layer.isa}'}"
        for layer in layers
        if hasattr(layer, "get_attn_backend")
    ]


def adapter_name(config: VllmConfig, lora: Any, weights: str) -> str:
    """Return what went into the keys of a request with this adapter."""
    return short([lora.lora_name, weights, lora.is_3d_lora_weight, pick(config.lora_config, LORA)])


def draft_model(config: VllmConfig) -> Any:
    """Return the config of a drafter that keeps KV of its own beside the model's, or None."""
    draft = config.speculative_config and config.speculative_config.draft_model_config
    return draft if draft and draft is not config.model_config else None


def loader(load: Any, model: Any) -> object:
    extra = load.model_loader_extra_config
    if isinstance(extra, Mapping):
        extra = {key: value for key, value in extra.items() if key not in _LOADER_NOISE}
    details = {
        "extra": extra,
        "ignore": [p for p in load.ignore_patterns or () if p != "original/**/*"],
        "seed": str(model.seed) if load.load_format == "dummy" else None,
    }
    details = {name: value for name, value in details.items() if value}
    return [load.load_format, details] if details else load.load_format


def _model_config(model: Any) -> object:
    """Return the Hugging Face config after overrides, and vLLM's own ways of changing a model."""
    settings = plain(model.hf_config.to_dict())
    # These kinds of RoPE choose their frequencies by the longest sequence that may come.
    by_length = re.search(r'type": "(longrope|su|dynamic)"', json.dumps(settings))
    code_revision = model.code_revision
    return [
        settings,
        pick(model, MODEL),
        getattr(code_revision, "resolved", code_revision),
        model.max_model_len if by_length else None,
    ]


def _drafter(config: VllmConfig, weights: str) -> object:
    if (draft := draft_model(config)) is None:
        return None
    speculative = config.speculative_config
    return [
        pick(speculative, DRAFTER),
        config.num_prefill_lookahead_tokens,
        weights,
        loader(speculative.draft_load_config or config.load_config, draft),
        _model_config(draft),
    ]
