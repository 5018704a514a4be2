"""What one attention layer keeps for each token, in the formats that vLLM uses on a GPU."""

from __future__ import annotations

from typing import NamedTuple

from shmcache._sizing.model_config.dtypes import DTYPE_BYTES
from shmcache._sizing.model_config.fields import HEADS, HIDDEN, Fields, ModelError
from shmcache._sizing.model_config.layers import COMPRESSED, FULL, INDEXED, SLIDING, Layer

_KV_HEADS = (
    *("num_key_value_heads", "num_kv_heads", "n_kv_heads", "n_head_kv", "kv_n_heads"),
    *("num_attention_groups", "num_query_groups"),
)
_HEAD_DIM = ("head_dim", "attention_head_dim", "kv_channels")
# The one ratio of compression at which DeepSeek-V4 also has an indexer.
_INDEXED_RATIO = 4


class LayerKV(NamedTuple):
    attention: str
    #: The bytes of one token over all ranks, with what several ranks hold alike counted once.
    token_bytes: float
    formula: str
    #: Among how many ranks those bytes are divided.
    shards: int = 1
    #: The part of `token_bytes` that only a sliding window needs.
    window_bytes: int = 0
    #: A compressor keeps a working state of so many bytes for each of its last `state_tokens`.
    state_bytes: int = 0
    state_tokens: int = 0


def is_compressed(config: Fields) -> bool:
    return config.family == "deepseek_v4"


def layer_kv(layer: Layer, dtype: str, model_dtype: str, ranks: int) -> LayerKV:
    config = layer.fields
    heads = config.count(*HEADS)
    config.accept(*HIDDEN, *_KV_HEADS, *_HEAD_DIM)
    if heads and heads % ranks:
        raise ModelError(f"{heads} attention heads cannot be divided among {ranks} ranks.")
    if is_compressed(config):
        return _compressed(layer, dtype)
    if layer.kind in COMPRESSED:
        raise ModelError(f"cannot know the size of {layer.kind} in a {config.family} model.")
    if config.get("use_mla") is False:
        config.accept("kv_lora_rank", "qk_nope_head_dim")
    if config.get("use_mla") is not False and config.count("kv_lora_rank"):
        kv = _latent(layer, dtype)
    else:
        kv = _heads(layer, dtype, model_dtype, ranks)
    return kv._replace(window_bytes=int(kv.token_bytes)) if layer.kind == SLIDING else kv


def _heads(layer: Layer, dtype: str, model_dtype: str, ranks: int) -> LayerKV:
    """Size a layer that keeps a key and a value for each of its KV heads."""
    heads = layer.fields.required(*HEADS)
    kv_heads, key, value = _head_shape(layer)
    if kv_heads % ranks and ranks % kv_heads:
        raise ModelError(f"{kv_heads} KV heads cannot be divided among {ranks} ranks.")
    kind = "multi-head" if kv_heads == heads else "grouped-query" if kv_heads > 1 else "multi-query"
    shards, size = min(ranks, kv_heads), DTYPE_BYTES[dtype]
    token_bytes = kv_heads * (key + value) * size
    formula = f"{kv_heads} KV heads x ({key} K + {value} V) x {size} B"
    if width := _block_index_width(layer):  # Each shard keeps the whole index key, unquantised.
        index = width * DTYPE_BYTES[model_dtype] * shards
        token_bytes, formula = token_bytes + index, f"({formula} + {index} B index)"
    return LayerKV(kind, token_bytes, formula, shards)


def _head_shape(layer: Layer) -> tuple[int, int, int]:
    """Return the number of KV heads, and the sizes of a key and of a value."""
    config = layer.fields
    heads = config.required(*HEADS)
    kv_heads = config.count(*_KV_HEADS) or heads
    groups = config.count("multi_query_group_num")
    config.accept("multi_query")
    if not config.get("new_decoder_architecture") and config.get("multi_query"):
        kv_heads = 1
    elif config.get("multi_query_attention"):
        kv_heads = groups or 1
    elif config.family == "mpt" and config.get("attn_type") == "multiquery_attention":
        kv_heads = 1
    key = config.count(*_HEAD_DIM) or config.required(*HIDDEN) // heads
    value = config.count("v_head_dim")

    if config.family.startswith("gemma4"):
        # transformers saves these as per_layer_config, which `config` has applied already.
        wide, fewer = config.count("global_head_dim"), config.count("num_global_key_value_heads")
        keys_are_values = config.get("attention_k_eq_v")
        if layer.kind == FULL and not config.get("per_layer_config"):
            key, kv_heads = wide or 512, fewer if fewer and keys_are_values else kv_heads
    elif config.family.startswith("mimo_v2") or config.get("hybrid_layer_pattern"):
        config.accept("swa_num_attention_heads", "hybrid_block_size")
        sliding = (
            config.count("swa_num_key_value_heads") or 2 * kv_heads,
            config.count("swa_head_dim") or key,
            config.count("swa_v_head_dim") or value,
        )
        if layer.kind == SLIDING:
            kv_heads, key, value = sliding
    return kv_heads, key, value or key


def _block_index_width(layer: Layer) -> int | None:
    """Return the size of the index key that MiniMax-M3 keeps in its sparse layers."""
    config = layer.fields
    if sparse := config.section("sparse_attention_config"):
        sparse.accept("sparse_num_index_heads", "sparse_block_size", "sparse_score_type")
        sparse.accept("sparse_local_block", "sparse_disable_index_value", "use_sparse_attention")
        width, flags = sparse.required("sparse_index_dim"), sparse.sequence("sparse_attention_freq")
        indexed = layer.kind == INDEXED or any((flags or [])[layer.number : layer.number + 1])
        return width if indexed else None
    if config.family.startswith("minimax_m3"):
        config.accept("index_head_dim", "index_n_heads", "index_block_size", "index_local_blocks")
        return config.required("index_head_dim") if layer.kind == INDEXED else None
    if layer.kind == INDEXED:
        raise ModelError(f"cannot know the size of {INDEXED} in a {config.family} model.")
    return None


def _latent(layer: Layer, dtype: str) -> LayerKV:
    """Size a layer of multi-head latent attention, whose KV is the same on every rank."""
    config, size = layer.fields, DTYPE_BYTES[dtype]
    config.accept("qk_head_dim", "qk_nope_head_dim", "v_head_dim", "index_n_heads")
    rank, rope = config.required("kv_lora_rank"), config.count("qk_rope_head_dim") or 0
    row, formula = (rank + rope) * size, f"({rank} latent + {rope} rotary) x {size} B"
    if layer.kind != INDEXED and not config.count("index_head_dim"):
        return LayerKV("MLA", row, formula)
    if dtype == "fp8":  # FlashMLA's sparse kernel leaves the rotary part in 16 bits.
        row = _with_scales(rank) + 2 * rope
        formula = f"{row} B row"
    if not _has_indexer(layer):
        return LayerKV("MLA", row, formula)
    index = _with_scales(config.required("index_head_dim"))
    return LayerKV("MLA", row + index, f"({formula} + {index} B index)")


def _has_indexer(layer: Layer) -> bool:
    """Some layers of a sparse model reuse the choice of tokens that an earlier layer made."""
    config = layer.fields
    listed = [config.sequence("indexer_types"), config.sequence("index_topk_pattern")]
    every, offset = config.count("index_topk_freq") or 1, config.get("index_skip_topk_offset")
    if layer.kind == SLIDING:
        return False
    if roles := next(filter(None, listed), None):
        return roles[layer.number : layer.number + 1] not in (["shared"], ["S"])
    offset = 2 if offset is None else config.count("index_skip_topk_offset") or 0
    return max(layer.number + 1 - offset, 0) % every == 0


def _compressed(layer: Layer, dtype: str) -> LayerKV:
    """Size a DeepSeek-V4 layer: a window of rows, and often one more row for every few tokens."""
    config = layer.fields
    config.accept("index_n_heads")
    width, rope = config.required("head_dim"), config.count("qk_rope_head_dim") or 64
    row = width * DTYPE_BYTES[dtype]
    if dtype == "fp8":  # The rotary part stays in 16 bits, and the scales take 8 bytes.
        row = (width - rope) + 2 * rope + 8
    ratios, rates = config.sequence("compress_ratios"), config.section("compress_rates")
    by_kind = {kind: rates.required(kind) for kind in COMPRESSED} if rates else {}
    if ratios and layer.number < len(ratios):
        ratio = Fields({"compress_ratios": ratios[layer.number]}).count("compress_ratios")
    elif rates:
        ratio = by_kind.get(layer.kind)
    else:
        raise ModelError(f"the config has no compress_ratios for layer {layer.number}.")
    index_width = config.required("index_head_dim")
    if not ratio:
        return LayerKV("compressed", row, f"{row} B row", window_bytes=row)
    entry, overlap = row, 1
    if ratio == _INDEXED_RATIO:  # Each of its rows also draws on the tokens of the one before.
        entry, width, overlap = row + _with_scales(index_width), width + index_width, 2
    kv = LayerKV("compressed", row + entry / ratio, f"({row} B row + {entry} B / {ratio})")
    state = 2 * overlap * width * DTYPE_BYTES["float32"]  # Each value has a score.
    return kv._replace(window_bytes=row, state_bytes=state, state_tokens=overlap * ratio)


def _with_scales(values: int) -> int:
    """Return the bytes of 8-bit values that have a 4-byte scale for every 128 of them."""
    return values + 4 * -(-values // 128)
