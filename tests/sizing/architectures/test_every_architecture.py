"""For each causal language model in transformers, the size is right or is said to be unknown."""

import json
import math
import warnings

import pytest

transformers = pytest.importorskip("transformers")

import meta_device  # noqa: E402
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES  # noqa: E402

from shmcache._sizing.model_config import ModelError, model_size  # noqa: E402

TOKENS = 7
EXPERTS = {"n_routed_experts": 8, "n_shared_experts": 1, "num_experts_per_tok": 2}
# The default configs of these lack something that the model needs, or have no layer of some kind.
SETTINGS = {
    "bamba": {"attn_layer_indices": [9, 18, 27]},
    "deepseek_v2": {**EXPERTS, "moe_intermediate_size": 1408},
    "dots1": EXPERTS,
    "gemma4_text": {"attention_k_eq_v": True, "num_global_key_value_heads": 2},
    "granitemoehybrid": {"num_hidden_layers": 4, "layer_types": ["mamba", "attention"] * 2},
    "glm_moe_dsa": {"index_topk_freq": 4, "index_skip_topk_offset": 3},
    "hunyuan_v1_dense": {"head_dim": 64},
    "hunyuan_v1_moe": {"head_dim": 64},
    "lfm2": {"full_attn_idxs": [2, 5, 8]},
    "lfm2_moe": {"num_hidden_layers": 4, "layer_types": ["conv", "full_attention"] * 2},
    "minimax_m3_vl_text": {
        "sparse_attention_config": {"sparse_attention_freq": [0] * 3 + [1] * 57}
    },
    "ministral": {"head_dim": 64},
    "nemotron": {"num_key_value_heads": 8},
}
# These must be sized, so that the test cannot pass by refusing everything.
WIDELY_USED = {
    *("llama", "llama4_text", "mistral", "mixtral", "phi3", "gpt2", "gpt_oss", "falcon", "olmo3"),
    *("qwen2", "qwen3", "qwen3_moe", "qwen3_next", "qwen3_5", "qwen3_5_moe", "gemma3", "gemma4"),
    *("deepseek_v3", "deepseek_v32", "deepseek_v4", "glm4_moe", "kimi_linear", "longcat_flash"),
    *("mimo_v2_flash", "minimax", "minimax_m2", "nemotron_h", "falcon_h1", "jamba", *SETTINGS),
}
# vLLM keeps the recurrent part of their state in 32 bits. For the rest, it uses the model's dtype.
FLOAT32_STATE = {"bailing_hybrid", "kimi_linear", "nemotron_h"}


def token_bytes(kind, layer, tokens):
    """What one layer of a cache holds for each token, with vLLM's format for an index key."""
    keys, values = getattr(layer, "keys", None), getattr(layer, "values", None)
    if keys is None:
        return 0
    rows = [keys] if kind == "deepseek_v4" else [keys, values]  # It keeps one tensor twice.
    total = sum(2 * row.numel() / row.shape[-2] for row in rows)
    for name, entries in getattr(layer, "compressed_states", {}).items():
        count, width = entries.shape[-2:]
        is_8_bit = name == "indexer" and not kind.startswith("minimax_m3")
        total += count / tokens * (width + 4 * math.ceil(width / 128) if is_8_bit else 2 * width)
        if kind == "deepseek_v4":  # This is a token's row in vLLM's state of the compressor.
            total += 8 * width * (2 if tokens == 4 * count else 1)
    return total


def state_bytes(kind, cache):
    """A convolution needs one input fewer than transformers keeps."""
    total = sum(2 * state.numel() for state in getattr(cache, "linear_cache", []) if len(state))
    for layer in cache.layers:
        for state in getattr(layer, "conv_states", {}).values():
            total += 0 if state is None else 2 * state[..., 1:].numel()
        for state in getattr(layer, "recurrent_states", {}).values():
            total += 0 if state is None else (4 if kind in FLOAT32_STATE else 2) * state.numel()
    return total


@pytest.mark.parametrize("kind", MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
def test_the_size_is_what_transformers_allocates(kind, record_property):
    tokens = 256 if kind == "deepseek_v4" else TOKENS  # Enough for two compressed rows.
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            config = transformers.AutoConfig.for_model(kind, **SETTINGS.get(kind, {}))
            if hasattr(config, "is_decoder"):  # BERT and its relatives keep KV only if asked to.
                config.is_decoder = True
            size = model_size(json.loads(config.to_json_string()), "bfloat16", chunk_tokens=1)
            cache = meta_device.cache_after(meta_device.build(config), tokens)
    except Exception as error:
        if kind in WIDELY_USED:
            raise
        refused = isinstance(error, ModelError)
        record_property("outcome", "refused" if refused else "does not run on the meta device")
        return
    record_property("outcome", "compared")
    cache = getattr(cache, "self_attention_cache", cache)
    assert size.bytes_per_token == round(sum(token_bytes(kind, x, tokens) for x in cache.layers))
    assert size.checkpoint_bytes == state_bytes(kind, cache)
