"""The namespace: a readable name, and a digest of all that decides the bytes of KV.

Each field is also noted on the namespace, so that `shmcache stats` shows why two engines differ.
"""

from __future__ import annotations

import dataclasses
import enum
import hashlib
import json
import logging
import os
import re
import secrets
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import vllm
from vllm.config import VllmConfig
from vllm.v1.kv_cache_interface import KVCacheConfig

from shmcache.integrations.vllm._groups.specs import GroupSpec
from shmcache.integrations.vllm._identity.weights import UnknownWeights, identify_model
from shmcache.integrations.vllm._messages import HandshakeMetadata
from shmcache.integrations.vllm._options import Options

#: Raise it with any change to how keys are made or to the order of bytes in a chunk.
FORMAT = 1
_FIELD_LENGTH = 48  # a namespace's notes have little room

_CONFIG_NOISE = {"_name_or_path", "_commit_hash", "transformers_version"}
_LOADER_NOISE = {"enable_multithread_load", "num_threads", "concurrency", "memory_limit"}
_MODEL = ("disable_sliding_window", "model_impl", "model_class_overrides")
_DRAFTER = ("method", "quantization", "parallel_drafting")
_MULTIMODAL = (
    *("language_model_only", "media_io_kwargs", "mm_processor_kwargs", "mm_device_do_normalize"),
    *("mm_encoder_attn_backend", "mm_encoder_attn_dtype", "mm_encoder_fp8_scale_path"),
    *("video_pruning_rate", "video_pruning_method"),
)
_ATTENTION = (
    *("flash_attn_version", "use_trtllm_attention", "disable_flashinfer_q_quantization"),
    *("use_prefill_query_quantization", "indexer_kv_dtype"),
)

logger = logging.getLogger(f"vllm.{__name__}")  # under vLLM's logger, which has a handler


def namespace_of(config: VllmConfig, fields: Mapping[str, str]) -> str:
    model = config.model_config.model_weights or config.model_config.model
    name = re.sub(r"[^\w.-]", "_", os.path.basename(os.path.abspath(model)), flags=re.ASCII)
    return f"{name[:36]}/{_digest(fields)[:24]}"


def engine_fields(
    config: VllmConfig, options: Options, handshakes: Sequence[HandshakeMetadata]
) -> dict[str, str]:
    model, load, parallel = config.model_config, config.load_config, config.parallel_config
    fields = {
        "format": f"{FORMAT}, vllm {vllm.__version__}",
        "weights": _weights(config, model, options),
        "weights_version": options.weights_version,
        "loader": _loader(load, model),
        "config": _model_config(model),
        "dtype": model.dtype,
        "kv_dtype": config.cache_config.cache_dtype,
        "quantization": [model.quantization, model.quantization_config],
        "attention": pick(config.attention_config, _ATTENTION),
        "multimodal": pick(model.multimodal_config, _MULTIMODAL),
        "parallel": f"tp={parallel.tensor_parallel_size} pp={parallel.pipeline_parallel_size}",
        "chunk_tokens": options.chunk_tokens,
        "drafter": _drafter(config, options),
    }
    for name in handshakes[0].fields:
        values = [handshake.fields[name] for handshake in handshakes]
        fields[name] = values[0] if len(set(values)) == 1 else values
    return {name: short(value) for name, value in fields.items()}


def worker_fields(
    config: VllmConfig, kv_config: KVCacheConfig, kv_caches: Mapping[str, torch.Tensor]
) -> dict[str, str]:
    """The fields that are settled only once a worker has its model and its KV tensors."""
    groups = [GroupSpec.of(group) for group in kv_config.kv_cache_groups]
    names = [name for group in groups for name in group.layers]
    layers = [config.compilation_config.static_forward_context.get(name) for name in names]
    backends = [
        # On a CPU, the order of bytes in a page depends on the instruction set.
        f"{layer.get_attn_backend().get_name()}{getattr(layer, 'isa', '') and f':{layer.isa}'}"
        for layer in layers
        if layer is not None
    ]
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


def started_ns(config: VllmConfig) -> int:
    """vLLM names an instance by the time of its start, before it reads any weights."""
    return int(re.findall(r"\d+", config.instance_id)[0])


def pick(source: object, names: Sequence[str]) -> dict[str, Any]:
    return {name: getattr(source, name) for name in names if hasattr(source, name)}


def short(value: object) -> str:
    """The value as text, or its digest where that is too long to note."""
    plain = _plain(value)
    text = plain if isinstance(plain, str) else json.dumps(plain, sort_keys=True)
    return text if len(json.dumps(text)) <= _FIELD_LENGTH + 2 else f"#{_digest(plain)[:24]}"


def _weights(config: VllmConfig, model: Any, options: Options) -> str:
    try:
        if config.weight_transfer_config is not None:
            raise UnknownWeights("its weights can be replaced while it runs")
        vouched = bool(options.weights_version)
        return identify_model(model, started_ns=started_ns(config), vouched=vouched)
    except UnknownWeights as reason:
        logger.warning("shmcache: this engine shares KV with no other, because %s", reason)
        return f"private:{secrets.token_hex(16)}"


def _loader(load: Any, model: Any) -> object:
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
    """The Hugging Face config after overrides, and vLLM's own ways of changing a model."""
    settings = _plain(model.hf_config.to_dict())
    # These kinds of RoPE choose their frequencies by the longest sequence that may come.
    by_length = re.search(r'type": "(longrope|su|dynamic)"', json.dumps(settings))
    code_revision = model.code_revision
    return [
        settings,
        pick(model, _MODEL),
        getattr(code_revision, "resolved", code_revision),
        model.max_model_len if by_length else None,
    ]


def _drafter(config: VllmConfig, options: Options) -> object:
    """A drafter with layers of its own keeps their KV beside the model's."""
    speculative = config.speculative_config
    draft = speculative and speculative.draft_model_config
    if not draft or draft is config.model_config:
        return None
    return [
        pick(speculative, _DRAFTER),
        config.num_prefill_lookahead_tokens,
        _weights(config, draft, options),
        _loader(speculative.draft_load_config or config.load_config, draft),
        _model_config(draft),
    ]


def _plain(value: Any) -> Any:
    """The value in JSON's types, the same in every process whatever its hash seed."""
    if isinstance(value, enum.Enum):
        return value.name
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, torch.Tensor):
        return value.tolist()
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        members = pick(value, [field.name for field in dataclasses.fields(value)])
        return [type(value).__name__, _plain(members)]
    if isinstance(value, Mapping):
        return {str(k): _plain(v) for k, v in value.items() if k not in _CONFIG_NOISE}
    if isinstance(value, set | frozenset):
        return sorted(map(_plain, value), key=repr)
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return repr(value)  # at worst this holds an address, which makes a miss


def _digest(plain: object) -> str:
    return hashlib.sha256(json.dumps(plain, sort_keys=True).encode()).hexdigest()
