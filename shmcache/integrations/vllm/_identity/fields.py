"""An engine's namespace: a digest of all that decides the bytes of its KV.

Each field is also recorded on the namespace, so that `shmcache stats` can show why two engines
differ. Stored KV is found by these digests, so what goes into one must not change.
"""

from __future__ import annotations

import dataclasses
import json
import os
import re
import secrets
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
import vllm
from vllm import envs
from vllm.config import VllmConfig
from vllm.v1.kv_cache_interface import KVCacheConfig

from shmcache._pool.remarks import FIXED_SIZE, MODEL
from shmcache.integrations._common import hub
from shmcache.integrations._common.connection import Namespace, copies_remark
from shmcache.integrations._common.settings import changed_settings, digest, pick, plain, short
from shmcache.integrations.vllm import _internals
from shmcache.integrations.vllm._identity import settings
from shmcache.integrations.vllm._internals import CacheGroup
from shmcache.integrations.vllm._messages import LoadedWeights, Ranks
from shmcache.integrations.vllm._options import Options
from shmcache.integrations.vllm._shards import Heads, StoredRank

#: Raise this with any change to how keys are made, or to the order of bytes in a chunk.
FORMAT = 2

# These differ only in how they read the same safetensors files.
_PLAIN_LOADERS = ("hf", "safetensors", "fastsafetensors", "instanttensor", "runai_streamer")
_LOADER_NOISE = {"enable_multithread_load", "num_threads", "concurrency", "memory_limit"}
_FULL = {"FullAttentionSpec", "MLAAttentionSpec", "FullAttentionManager"}
#: The kinds of KV whose pages are described well enough by their shapes.
_PLAIN = _FULL | {
    *("AttentionSpec", "SlidingWindowSpec", "SlidingWindowMLASpec", "ChunkedLocalAttentionSpec"),
    *("SlidingWindowManager", "ChunkedLocalAttentionManager"),
}
_READ_WHOLE_PROMPT = {"NemotronForDecision"}
_NOT_BATCH_INVARIANT = {"FLASHINFER", "TRITON_MLA"}


class Naming:
    """Names the namespaces that an engine can come to have."""

    def __init__(self, config: VllmConfig, options: Options, ranks: Ranks, chunk: int) -> None:
        self._config, self._options, self._ranks, self._chunk_tokens = config, options, ranks, chunk
        self._secret = secrets.token_hex(12)
        self._remarks = {MODEL: hub.display_name(source_of(config.model_config))}
        if obstacle := max(one.size_obstacle for one in ranks.handshakes):
            self._remarks[FIXED_SIZE] = obstacle
        self._adapter_settings = settings.changed_for_adapters(config)
        self._settings = settings.changed(config)
        for name in sorted({name for one in ranks.handshakes for name in one.variables}):
            values = {one.variables.get(name, "") for one in ranks.handshakes}
            self._settings[name] = ",".join(sorted(values))

    def shared(self, files: LoadedWeights) -> Namespace:
        """The namespace of every engine that has loaded these files, with these settings."""
        copies = copies_remark(zip(files.copies, files.contents, strict=True))
        return self._by_kind(self._fields(files.contents), copies)

    def updated(self) -> Namespace:
        """The namespace of every engine with these settings whose weights have been changed.

        Their keys name the weights, since a namespace for each update would crowd the pool's table.
        """
        return self._by_kind(self._fields(["updated"], from_files=False), {})

    def private(self) -> Namespace:
        """A namespace that no other engine has."""
        fields = self._fields([f"private:{self._secret}"])
        folder = os.path.basename(os.path.abspath(source_of(self._config.model_config)))
        return Namespace(f"{_label(folder)[:36]}/{digest(fields)}", self._remarks | fields)

    def adapter(self, lora: Any, content: str) -> str:
        """What names an adapter in keys."""
        lora_settings = pick(self._config.lora_config, settings.LORA) | self._adapter_settings
        return short([content, lora.is_3d_lora_weight, lora_settings])

    def _by_kind(self, fields: dict[str, str], remarks: dict[str, str]) -> Namespace:
        kind = _label(self._config.model_config.hf_config.model_type)[:32] or "model"
        return Namespace(f"vllm/{kind}/{digest(fields)}", remarks | self._remarks | fields)

    def _fields(self, weights: Sequence[str], *, from_files: bool = True) -> dict[str, str]:
        """`weights` names the model's, and then those of a drafter that has its own."""
        config, options = self._config, self._options
        model, parallel = config.model_config, config.parallel_config
        workers = [rank for one in self._ranks.handshakes for rank in one.fields]
        tp, store_size = parallel.tensor_parallel_size, options.store_tp_size
        # Only files give the same weights at any size. Each rank draws its own random weights, and
        # the checksum of an update covers the ranks' slices, in the form that their kernels want.
        spans_sizes = from_files and not _has_random_weights(config)
        if self._ranks.all_replicas:
            workers, tp, store_size = workers[::tp], 1 if spans_sizes else tp, 0
        elif store_size and spans_sizes:
            tp = "any"
        loader = _loader(config.load_config, model) if from_files else "auto"
        fields = {
            "format": f"{FORMAT}, vllm {options.engine_version or vllm.__version__}",
            "weights": weights[0],
            "weights_version": options.weights_version,
            "loader": "auto" if loader in _PLAIN_LOADERS else loader,
            "config": _model_config(model),
            "dtype": model.dtype,
            "kv_dtype": config.cache_config.cache_dtype,
            "quantization": [model.quantization, model.quantization_config],
            "attention": pick(config.attention_config, settings.ATTENTION),
            "multimodal": pick(model.multimodal_config, settings.MULTIMODAL),
            "parallel": f"tp={tp} pp={parallel.pipeline_parallel_size}",
            "chunk_tokens": self._chunk_tokens,
            "drafter": _drafter(config, weights[-1], from_files),
        }
        if store_size:
            fields["store_tp_size"] = store_size
        for name in workers[0]:
            values = [worker[name] for worker in workers]
            fields[name] = values[0] if len(set(values)) == 1 else values
        return {name: short(value) for name, value in (fields | self._settings).items()}


def all_changed_settings(config: VllmConfig) -> dict[str, Any]:
    """Return every setting that may change KV and is not at its default, with a field or not.

    This is for LMCache and AIBrix, whose own keys cover the shape and the dtype of the KV.
    """
    model, kv_dtype = config.model_config, config.cache_config.cache_dtype
    loader = _loader(config.load_config, model)
    *_, code_revision, longest = _model_config(model)
    quantized_files = getattr(model.hf_config, "quantization_config", None)
    found = {
        "hf_overrides": model.hf_overrides,
        "hf_config_path": model.hf_config_path,
        "code_revision": code_revision if model.trust_remote_code else None,
        "max_model_len": longest,
        "quantization": None if quantized_files else model.quantization,
        "quantization_config": model.quantization_config,
        # A guest sees every 8-bit format as bytes.
        "cache_dtype": None if kv_dtype == "auto" else (kv_dtype, model.dtype),
        "loader": None if loader in ("auto", *_PLAIN_LOADERS) else loader,
        "attention_backend": config.attention_config.backend,
        "drafter": (draft := draft_model(config)) and _drafter(config, source_of(draft), True),
    }
    found = {name: plain(value) for name, value in found.items() if value}
    for part, names in (
        (model, settings.MODEL),
        (model.multimodal_config, settings.MULTIMODAL),
        (config.attention_config, settings.ATTENTION),
    ):
        if part is not None:
            others = [field.name for field in dataclasses.fields(part) if field.name not in names]
            found |= changed_settings(part, others)
    found |= settings.changed(config) | settings.changed_variables()
    if model.is_hybrid or model.is_attention_free:
        return found
    # A platform may fill in the settings for recurrent state, though the model has none.
    return {name: value for name, value in found.items() if not re.match("mamba_|VLLM_SSM_", name)}


def source_of(model: Any) -> str:
    """Return the path or name from which vLLM loads a model's weights."""
    return str(model.model_weights or model.model)


def draft_model(config: VllmConfig) -> Any:
    """Return the config of a drafter that keeps KV of its own beside the model's, or None."""
    draft = config.speculative_config and config.speculative_config.draft_model_config
    return draft if draft and draft is not config.model_config else None


def _has_random_weights(config: VllmConfig) -> bool:
    drafter = draft_model(config) and config.speculative_config.draft_load_config
    return any(load and load.load_format == "dummy" for load in (config.load_config, drafter))


def _label(text: str) -> str:
    return re.sub(r"[^\w.-]", "_", text, flags=re.ASCII)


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


def _model_config(model: Any) -> list[object]:
    """Return the Hugging Face config after overrides, and vLLM's own ways of changing a model."""
    values = plain(model.hf_config.to_dict())
    # These kinds of RoPE choose their frequencies by the longest sequence that may come.
    by_length = re.search(r'type": "(longrope|su|dynamic)"', json.dumps(values))
    code_revision = model.code_revision
    return [
        values,
        pick(model, settings.MODEL),
        getattr(code_revision, "resolved", code_revision),
        model.max_model_len if by_length else None,
    ]


def _drafter(config: VllmConfig, weights: str, from_files: bool) -> object:
    if (draft := draft_model(config)) is None:
        return None
    speculative = config.speculative_config
    return [
        pick(speculative, settings.DRAFTER),
        config.num_prefill_lookahead_tokens,
        weights,
        _loader(speculative.draft_load_config or config.load_config, draft)
        if from_files
        else "auto",
        _model_config(draft),
    ]


# What is settled only once a worker has its model and its KV tensors


def rank_fields(
    config: VllmConfig, kv_config: KVCacheConfig, groups: Sequence[CacheGroup], rank: StoredRank
) -> dict[str, str]:
    """Return one stored rank's share of the namespace's fields."""
    kv_caches = rank.kv_caches
    names = [name for group in groups for name in group.layers if name in kv_caches]
    layers = list(map(_internals.layers_of(config).get, names))
    backends, device = _backends(layers), kv_caches[names[0]].device
    scales = list(map(_scales, layers, map(rank.heads.get, names)))
    fields = {
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
        "backend": backends[0] if len(set(backends)) == 1 else backends,
        "layout": kv_config.kv_cache_layout,
        "block_size": ",".join(str(group.block_size) for group in groups),
        "pages": [_pages(group, kv_caches) for group in groups],
        "kv_scales": scales,
    }
    if totals := [heads.total for heads in rank.heads.values()]:
        fields["kv_heads"] = totals[0] if len(set(totals)) == 1 else totals
    return {name: short(value) for name, value in fields.items()}


def _scales(layer: Any, heads: Heads | None) -> dict[str, Any]:
    """A layer has one scale of each kind, or one for each of the worker's heads."""
    scales = pick(layer, ("_q_scale", "_k_scale", "_v_scale", "_prob_scale"))
    if heads is None:
        return scales
    flat = {name: torch.as_tensor(scale).flatten() for name, scale in scales.items()}
    return {name: it if len(it) % heads.pieces else heads.of(it, 0) for name, it in flat.items()}


def _pages(group: CacheGroup, kv_caches: Mapping[str, torch.Tensor]) -> list[object]:
    """Describe plain attention without the names of vLLM's classes, which change by version."""
    tensors = {name: kv_caches[name] for name in group.layers if name in kv_caches}
    forms = [[name, tensor.shape[1:], tensor.dtype] for name, tensor in tensors.items()]
    special = sorted({group.kind, *(type(spec).__name__ for spec in group.specs)} - _PLAIN)
    if not special and not (group.stored and all(s.tokens_per_state == 1 for s in group.specs)):
        special = ["compressed"]
    latent = ["MLA" in type(spec).__name__ for spec in group.layers.values()]
    details = [special, group.layers] if special else None
    return [group.block_size, group.kind in _FULL, group.retained_tokens, forms, latent, details]


def _backends(layers: Iterable[Any]) -> list[str]:
    return [
        # On a CPU, the order of bytes in a page depends on the instruction set.
        f"{layer.get_attn_backend().get_name()}{getattr(layer, 'isa', '') and f':{layer.isa}'}"
        for layer in layers
        if hasattr(layer, "get_attn_backend")
    ]


def reuse_obstacle(config: VllmConfig, groups: Sequence[CacheGroup], device: torch.device) -> str:
    """Return what made vLLM turn prefix caching off because reuse would be wrong, or "".

    vLLM leaves no trace of who turned it off, and a user's own choice must still work with the
    pool. So its conditions are tested again here.
    """
    if any(getattr(spec, "non_causal", False) for g in groups for spec in g.layers.values()):
        return "non-causal attention"
    if config.cache_config.enable_prefix_caching:
        return ""
    model = config.model_config
    if not model.is_prefix_caching_supported or model.architecture in _READ_WHOLE_PROMPT:
        return "this kind of model"
    # The kernels that can continue from a prefix are those that can also prefill in chunks.
    on_cpu = device.type == "cpu"
    if model.use_mla and on_cpu and not config.scheduler_config.enable_chunked_prefill:
        return "MLA on this processor"
    backends = _backends(_internals.layers_of(config).values())
    if envs.VLLM_BATCH_INVARIANT and (found := _NOT_BATCH_INVARIANT.intersection(backends)):
        return f"{min(found)} under VLLM_BATCH_INVARIANT"
    return ""
