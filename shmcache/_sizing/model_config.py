"""How much KV a model makes for each token, worked out from its Hugging Face config."""

from __future__ import annotations

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shmcache.errors import ShmCacheError

Config = dict[str, Any]

DTYPE_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2, "fp8": 1, "int8": 1}
_DTYPE_ALIASES = {
    **dict.fromkeys(("fp32", "float"), "float32"),
    **dict.fromkeys(("fp16", "half"), "float16"),
    "bf16": "bfloat16",
}

_NESTS = ("text_config", "llm_config", "language_config", "thinker_config", "decoder")
_LAYERS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers")
_HEADS = ("num_attention_heads", "n_head", "n_heads")
_HIDDEN = ("hidden_size", "n_embd", "n_embed", "d_model", "dim")
_KV_HEADS = ("num_key_value_heads", "num_kv_heads", "n_kv_heads", "n_head_kv", "kv_n_heads")
_HEAD_DIM = ("head_dim", "attention_head_dim", "kv_channels")
_LARGEST_CONFIG = 16 << 20

# transformers saves a nested config without the values that equal its class's defaults.
_LLAMA = {"num_hidden_layers": 32, "num_attention_heads": 32, "hidden_size": 4096}
_GEMMA = {
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "sliding_window": 4096,
}
_NESTED_DEFAULTS: dict[str, dict[str, int]] = {
    "llama": _LLAMA,
    "mistral": {**_LLAMA, "num_key_value_heads": 8},
    "gemma": {"head_dim": 256},
    "gemma2": _GEMMA,
    "gemma3_text": _GEMMA,
}
# Every n-th layer of these families attends to all tokens, and their configs may not say so.
_FULL_EVERY = {"gemma2": 2, "gemma3_text": 6, "cohere2": 4, "gpt_oss": 2}


class ModelError(ShmCacheError):
    """A model's config cannot be found or does not describe a KV cache."""


@dataclass(frozen=True)
class ModelSize:
    """The KV that one token leaves behind, over all ranks."""

    attention: str
    layers: int
    sliding_layers: int
    sliding_window: int | None
    kv_dtype: str
    bytes_per_token: int
    formula: str
    notes: tuple[str, ...]


def parse_dtype(name: str) -> str:
    """The key of `DTYPE_BYTES` for a dtype as torch, transformers or vLLM spell it."""
    short = name.strip().lower().removeprefix("torch.")
    short = "fp8" if short.startswith(("fp8", "float8")) else _DTYPE_ALIASES.get(short, short)
    if short not in DTYPE_BYTES:
        raise ValueError(f"{name!r} is not a KV dtype: choose from {', '.join(DTYPE_BYTES)}")
    return short


def _download(model: str) -> Path:
    if not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", model) or model.endswith(".json"):
        raise ModelError(f"{model} does not exist. Give a config.json, its folder or a model name.")
    try:
        from huggingface_hub import hf_hub_download
    except ImportError:
        raise ModelError(
            f"{model} is no file or folder here, and looking it up by name needs a package.\n"
            "  Run `pip install huggingface-hub`, or give the path of its config.json."
        ) from None
    try:
        return Path(hf_hub_download(model, "config.json"))
    except Exception as error:  # the hub's errors, and its HTTP library's, share no base class
        reason = str(error).strip().split("\n")[0]
        raise ModelError(
            f"{model} is no file or folder here, and Hugging Face gave no config for it: {reason}\n"
            "  Check the name, set HF_TOKEN for a gated model, or give the path of its config.json."
        ) from error


def load_config(model: str) -> Config:
    """The config in a file, in a model's folder, or under a name on Hugging Face."""
    path = Path(model).expanduser()
    if path.is_dir():
        path /= "config.json"
    elif not path.exists():
        path = _download(model.strip())
    try:
        with path.open("rb") as file:  # the limit guards against being handed the weights
            config = json.loads(file.read(_LARGEST_CONFIG))
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}.") from error
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{path} is not JSON: {error}. Give the model's config.json.") from error
    if not isinstance(config, dict):
        raise ModelError(f"{path} holds no JSON object. Give the model's config.json.")
    return config


def _text_config(config: Config) -> Config:
    """The language model's part of a config that may also describe vision or audio."""
    for nest in _NESTS:
        inner = config.get(nest)
        if isinstance(inner, dict) and inner:
            inherited: Config = {
                key: config[key]
                for key in ("dtype", "torch_dtype", "quantization_config")
                if key in config and not (inner.get(key) or inner.get(f"torch_{key}"))
            }
            defaults = _NESTED_DEFAULTS.get(str(inner.get("model_type")), {})
            return _text_config({**defaults, **inner, **inherited})
    attention = config.get("attn_config")
    return {**attention, **config} if isinstance(attention, dict) else config


def _count(config: Config, *names: str) -> int | None:
    for name in names:
        value = config.get(name)
        if value is None or value == 0:
            continue
        if isinstance(value, bool) or not isinstance(value, int) or not 0 < value < 1 << 31:
            raise ModelError(f"the config's {name} is {value!r}, but should be a positive integer.")
        return value
    return None


def _required(config: Config, *names: str) -> int:
    value = _count(config, *names)
    if value is None:
        raise ModelError(
            f"the config has no {names[0]}, so its KV cannot be sized.\n"
            "  Give the config.json of a transformer decoder (for a LoRA, its base model's)."
        )
    return value


def _every(layers: int, period: int, offset: int, other: str) -> list[str]:
    return ["full" if layer % period == offset else other for layer in range(layers)]


def _layer_kinds(config: Config, window: int | None) -> list[str]:
    """For each layer: `full`, `sliding`, or `state` if it keeps nothing per token."""
    layers = _required(config, *_LAYERS)
    if layers > 100_000:
        raise ModelError(f"the config claims {layers} layers, which no model has.")
    named = config.get("layer_types") or config.get("layers_block_type")
    if isinstance(named, list):
        kinds = dict.fromkeys(("full_attention", "attention", "hybrid"), "full")
        kinds |= dict.fromkeys(("sliding_attention", "chunked_attention"), "sliding")
        kinds |= dict.fromkeys(("linear_attention", "mamba", "conv", "mlp", "moe"), "state")
        if unknown := {str(name) for name in named} - set(kinds):
            raise ModelError(f"the config has layers of the unknown type {min(unknown)!r}.")
        return [kinds[name] for name in named]
    if isinstance(pattern := config.get("hybrid_override_pattern"), str):
        return ["full" if mark == "*" else "state" for mark in pattern]
    if period := _count(config, "attn_layer_period"):
        return _every(layers, period, _count(config, "attn_layer_offset") or 0, "state")
    if period := _count(config, "full_attention_interval"):
        return _every(layers, period, period - 1, "state")
    if window is None:
        return ["full"] * layers
    pattern = config.get("sliding_window_pattern")
    if isinstance(pattern, str) and pattern:  # such as "LLLG", for local and global
        return ["full" if pattern[i % len(pattern)] == "G" else "sliding" for i in range(layers)]
    family = _FULL_EVERY.get(str(config.get("model_type")))
    if period := _count(config, "sliding_window_pattern") or family:
        return _every(layers, period, period - 1, "sliding")
    first = _count(config, "max_window_layers") or 0
    return ["full" if layer < first else "sliding" for layer in range(layers)]


def _layer_values(config: Config) -> tuple[str, int, str]:
    """The kind of attention, the values that a layer keeps per token, and how they add up."""
    if rank := _count(config, "kv_lora_rank"):
        rope = _count(config, "qk_rope_head_dim") or 0
        return "MLA", rank + rope, f"({rank} latent + {rope} rotary)"
    heads = _required(config, *_HEADS)
    kv_heads = _count(config, *_KV_HEADS) or heads
    if config.get("multi_query") and not config.get("new_decoder_architecture"):
        kv_heads = 1
    elif config.get("multi_query_attention"):
        kv_heads = _count(config, "multi_query_group_num") or 1
    key = _count(config, *_HEAD_DIM) or _required(config, *_HIDDEN) // heads
    value = _count(config, "v_head_dim") or key
    kind = "multi-head" if kv_heads == heads else "grouped-query" if kv_heads > 1 else "multi-query"
    return kind, kv_heads * (key + value), f"{kv_heads} KV heads x ({key} K + {value} V)"


def _dtype(config: Config, notes: list[str]) -> str:
    quantization = config.get("quantization_config")
    if isinstance(quantization, dict):
        scheme = quantization.get("kv_cache_scheme")
        is_8_bit = isinstance(scheme, dict) and scheme.get("num_bits") == 8
        if is_8_bit or quantization.get("kv_cache_quant_algo") == "FP8":
            notes.append("The checkpoint asks for 8-bit KV; if the engine differs, use --kv-dtype.")
            return "fp8"
    named = config.get("dtype") or config.get("torch_dtype")
    try:
        dtype = parse_dtype(str(named))
    except ValueError:
        notes.append("The config names no KV dtype, so 16 bits are assumed; see --kv-dtype.")
        return "bfloat16"
    if dtype == "float32":
        notes.append("Engines often run a float32 model in 16 bits; if so, use --kv-dtype bf16.")
    return dtype


def model_size(config: Config, kv_dtype: str | None = None) -> ModelSize:
    """The KV of one token of the model that `config` describes."""
    config = _text_config(config)
    if config.get("is_encoder_decoder"):
        raise ModelError("this is an encoder-decoder model, whose KV cannot be reused by prefix.")
    notes: list[str] = []
    window = _count(config, "sliding_window", "attention_chunk_size")
    window = None if config.get("use_sliding_window") is False else window
    kinds = _layer_kinds(config, window)
    if shared := _count(config, "num_kv_shared_layers"):
        kinds = kinds[:-shared]
        notes.append(f"The last {shared} layers reuse the KV of earlier ones and are not counted.")
    layers, sliding = len(kinds) - kinds.count("state"), kinds.count("sliding")
    if not layers:
        raise ModelError("this model has no attention layer, so it makes no KV.")
    if "state" in kinds:
        notes.append(
            f"{kinds.count('state')} layers keep a recurrent state or none, and are not counted. "
            "The vLLM connector refuses models with such state."
        )
    attention, values, formula = _layer_values(config)
    dtype = _dtype(config, notes) if kv_dtype is None else parse_dtype(kv_dtype)
    layer_bytes = values * DTYPE_BYTES[dtype]
    formula = f"{formula} x {DTYPE_BYTES[dtype]} B"
    if index := _count(config, "index_head_dim"):
        # Sparse attention keeps an 8-bit index key per token, with a 4-byte scale per 128 values.
        index_bytes = index + 4 * -(-index // 128)
        layer_bytes, formula = layer_bytes + index_bytes, f"({formula} + {index_bytes} B index)"
    if sliding:
        notes.append(
            f"{sliding} of the {layers} layers look back only {window} tokens. They count in full, "
            "since a later prompt may share a prefix that ends anywhere."
        )
    return ModelSize(
        attention=attention,
        layers=layers,
        sliding_layers=sliding,
        sliding_window=window if sliding else None,
        kv_dtype=dtype,
        bytes_per_token=layers * layer_bytes,
        formula=f"{layers} layers x {formula}",
        notes=tuple(notes),
    )


def tokens_in_pool(pool_bytes: int, bytes_per_token: int, chunk_tokens: int) -> int:
    """How many tokens a pool holds at least: in whole chunks, each padded to pages of 4 KiB."""
    chunk = -(-bytes_per_token * chunk_tokens // 4096) * 4096
    metadata = (6 << 20) + pool_bytes // 300  # a little over the truth, at the default min_chunk
    return (pool_bytes - metadata) // chunk * chunk_tokens
