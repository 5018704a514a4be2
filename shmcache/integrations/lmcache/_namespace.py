"""Reads the plugin's options, and works out the namespace of one LMCache engine."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping
from typing import Any

import lmcache

from shmcache._util.durations import parse_seconds
from shmcache._util.procfs import process_start
from shmcache.integrations._common import plugin
from shmcache.integrations._common.connection import Connection, logger
from shmcache.integrations._common.options import Parser
from shmcache.integrations._common.settings import plain

PARSERS: dict[str, Parser] = {**plugin.PARSERS, "lease": parse_seconds}
DEFAULT_LEASE = 2.0

_FORMAT_VERSION = 1


def connect(config: Any, metadata: Any, options: Mapping[str, Any]) -> Connection:
    """Connect to the namespace of this engine. Its keys add the world size and the rank."""
    model, vllm = metadata.model_name, _surrounding_vllm()
    settings = _vllm_settings(vllm) if vllm else {}
    revision = vllm.model_config.revision if vllm else None
    weights = plugin.model_weights(
        options,
        model,
        loaded_after=process_start(),
        revision=revision,
        cache_dir=vllm.load_config.download_dir if vllm else None,
        unknown_because="vLLM made its weights up" if "load_format" in settings else "",
    )
    identity = {
        "format": _FORMAT_VERSION,
        "lmcache": lmcache.__version__,
        "kv_dtype": str(metadata.kv_dtype),
        "kv_shape": tuple(metadata.kv_shape),
        "mla": metadata.use_mla,
        "layer_groups": config.use_gpu_connector_v3,
        "chunk_tokens": config.chunk_size,
        "hash": config.pre_caching_hash_algorithm,
    }
    return plugin.connect("lmcache", model, identity | settings, weights, options)


def _surrounding_vllm() -> Any:
    """Return the config of the vLLM worker that is setting LMCache up, if that is the caller.

    LMCache itself tells a plugin only the model's name and the shape of its KV.
    """
    current = getattr(sys.modules.get("vllm.config"), "get_current_vllm_config_or_none", None)
    vllm = current() if current else None
    return vllm if getattr(vllm, "model_config", None) else None


def _vllm_settings(vllm: Any) -> dict[str, Any]:
    """Return those of vLLM's settings that change KV and are not at their defaults."""
    model, cache = vllm.model_config, vllm.cache_config
    if not cache.enable_prefix_caching and not getattr(model, "is_prefix_caching_supported", True):
        raise ValueError("shmcache cannot serve this model, because vLLM cannot reuse its prefixes")
    if vllm.lora_config:
        logger.warning(
            "shmcache: LMCache's keys do not name a LoRA adapter, so requests with different "
            "adapters share KV unless each has an lmcache.tag.* that names its adapter's weights"
        )
    quantized_files = getattr(model.hf_config, "quantization_config", None)
    settings = {
        "hf_overrides": model.hf_overrides,
        "quantization": None if quantized_files else model.quantization,
        "model_impl": None if model.model_impl == "auto" else model.model_impl,
        "disable_sliding_window": model.disable_sliding_window,
        # LMCache sees every 8-bit format as bytes.
        "cache_dtype": None if cache.cache_dtype == "auto" else (cache.cache_dtype, model.dtype),
        "load_format": "dummy" if vllm.load_config.load_format == "dummy" else None,
        "VLLM_BATCH_INVARIANT": os.environ.get("VLLM_BATCH_INVARIANT", "0") != "0",
    }
    return {name: plain(value) for name, value in settings.items() if value}
