"""Reads the plugin's options, and works out the namespace of one LMCache engine."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import lmcache

from shmcache._util.durations import parse_seconds
from shmcache._util.procfs import process_start
from shmcache.integrations._common import plugin
from shmcache.integrations._common.connection import Connection
from shmcache.integrations._common.options import Parser
from shmcache.integrations.vllm._guests import find_host

PARSERS: dict[str, Parser] = {**plugin.PARSERS, "lease": parse_seconds}
DEFAULT_LEASE = 2.0

_FORMAT_VERSION = 1


def connect(config: Any, metadata: Any, options: Mapping[str, Any]) -> Connection:
    """Connect to the namespace of this engine. Its keys add the world size and the rank."""
    # LMCache itself tells a plugin only the model's name and the shape of its KV.
    model, host = metadata.model_name, find_host()
    vllm, settings = (host.config, host.settings) if host else (None, {})
    is_made_up = vllm and vllm.load_config.load_format == "dummy"
    revision = vllm.model_config.revision if vllm else None
    weights = plugin.model_weights(
        options,
        model,
        loaded_after=process_start(),
        revision=revision,
        cache_dir=vllm.load_config.download_dir if vllm else None,
        unknown_because="vLLM made its weights up" if is_made_up else "",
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
    connection = plugin.connect("lmcache", model, identity | settings, weights, options)
    return host.guard(connection) if host else connection
