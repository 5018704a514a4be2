"""Decides whether a field that the sizing did not read might change the size of the KV.

New architectures appear every month, and each brings fields of its own. A field passes only if it
is switched off, or if its name or its type shows that it is about something else.
"""

from __future__ import annotations

import re
from typing import Any


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Fields that are known to leave the size alone, whatever their words suggest.
_HARMLESS_FIELDS = _words("""
    architectures auto_map id2label label2id task_specific_params transformers.js_config
    use_cache cache_implementation keys_to_ignore_at_inference pruned_heads pretraining_tp ep_size
    seed output_hidden_states output_attentions num_beams num_beam_groups num_return_sequences
    top_k bad_words_ids n_ctx n_special n_group dim_model_base expansion_ratio num_hash_layers
    q_lora_rank o_lora_rank o_groups query_pre_attn_scalar compress_rope_theta mla_scale_kv_lora
    mla_use_nope attention_method attn_impl attn_implementation parallel_attn use_flash_attn
    attn_uses_sequence_id reorder_and_upcast_attn num_ln_in_parallel_attn attn_res_block_size
    num_attention_heads_per_layer hidden_size_per_layer_input attention_projection_layout
    use_bidirectional_attention global_attn_every_n_layers global_attention_every_n_layers
    local_attention layer_switch order_of_interleaved_layers block_multiple_of num_codebooks
    depth_decoder_config use_mamba_kernels use_mambapy mamba_dt_rank linear_allow_neg_eigval
    linear_a_log_max decoder_sparse_step full_attn_mod interpolate_factor use_logn_attn
    use_parallel_block ragged_attention quantization
""")
# A word that makes any other field suspect.
_KV_WORDS = re.compile(r"(?<!q)kv|cache|key_value|compress|recur|loop|cycle|cross|quant")
# Words that show a field to be about the feed-forward part, embeddings, positions, numerics,
# training or other modalities. Windows count too, because sliding layers are sized in full, and so
# do the layers for multi-token prediction, which run only if the engine is told to draft.
_HARMLESS_WORDS = _words("""
    expert experts moe mlp ffn ff dff intermediate inner router routed routing topk dense swiglu
    vocab emb embed embedding embeddings token tokens tokenizer ngram logit logits label labels id
    rope rotary theta alibi pos position positions length len window chunk sink sinks
    norm layernorm ln eps epsilon bias act activation gate gated gating softmax softcap softcapping
    scale scaling multiplier multipliers alpha beta temperature clip mup fp32 hc altup laurel
    dropout pdrop layerdrop init initializer loss time dt summary classifier version mtp nextn
    vision visual vit image img video audio speech mm projector patch
""")
# Words that make even a switch, a name or a fraction suspect.
_STRUCTURE_WORDS = re.compile(
    r"attn|attention|head|layer|block|share|latent|mla|index|spars|linear|hybrid|ssm|mamba|conv"
    r"|state|key|value|memory"
)


def may_change_kv(name: str, value: Any) -> bool:
    """Return whether the size of the KV cannot be known without understanding this field."""
    name = name.lower()
    if not value or name.startswith("_") or name in _HARMLESS_FIELDS:
        return False
    if _KV_WORDS.search(name):
        return True
    if _HARMLESS_WORDS.intersection(name.split("_")):
        return False
    return type(value) in (int, list, dict) or bool(_STRUCTURE_WORDS.search(name))
