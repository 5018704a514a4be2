"""Lists a model's layers. Each family has its own way to say which layer is of which kind."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from shmcache._sizing.model_config.fields import HEADS, LAYERS, Fields, ModelError

_MOST_LAYERS = 10_000

# The kinds of layer, under the names that transformers gives them.
FULL, SLIDING, INDEXED = "full_attention", "sliding_attention", "indexed_attention"
STATE, HYBRID, NO_CACHE = "linear_attention", "hybrid", "mlp"
COMPRESSED = ("compressed_sparse_attention", "heavily_compressed_attention")

_KINDS: dict[Any, str] = {
    **{kind: kind for kind in (FULL, SLIDING, INDEXED, STATE, HYBRID, NO_CACHE, *COMPRESSED)},
    "attention": FULL,
    "chunked_attention": SLIDING,
    "deepseek_sparse_attention": INDEXED,
    "minimax_m3_sparse": INDEXED,
    "mamba": STATE,
    "conv": STATE,
    "moe": NO_CACHE,
}
# The fields that give each layer's kind, and what their items mean.
_LISTS: dict[str, Mapping[Any, str]] = {
    "layer_types": _KINDS,
    "layers_block_type": _KINDS,
    "hybrid_override_pattern": {"*": FULL, "M": STATE, "-": NO_CACHE, "E": NO_CACHE},  # Nemotron-H
    "hybrid_layer_pattern": {0: FULL, 1: SLIDING},  # MiMo
    "attn_type_list": {0: STATE, 1: FULL},  # MiniMax
    "attention_layers": {"global": FULL, "local": SLIDING},  # GPT-Neo
}
# These only restate such a list.
_SUMMARIES = (
    *("attn_layer_period", "attn_layer_offset", "full_attention_interval", "layer_group_size"),
    *("attn_layer_indices", "full_attn_idxs", "hybrid_layer_ids", "attention_types"),
)
# Every n-th layer of these families attends to all tokens, and their configs may not say so.
_FULL_EVERY = {"gemma2": 2, "gemma3_text": 6, "gemma4_text": 6, "cohere2": 4, "gpt_oss": 2}


class Layer(NamedTuple):
    number: int
    kind: str
    #: The config as this layer sees it.
    fields: Fields


def sliding_window(config: Fields) -> int | None:
    names = ("sliding_window", "attention_chunk_size", "sliding_window_size", "window_size")
    return None if config.get("use_sliding_window") is False else config.count(*names)


def list_layers(config: Fields) -> list[Layer]:
    kinds = _listed_kinds(config) or _derived_kinds(config, _layer_count(config))
    overrides: list[dict[str, Any]] = [{} for _ in kinds]
    _apply_block_configs(config, kinds, overrides)
    if config.family.startswith("lfm2"):  # Its list of layers says whether any is a convolution.
        config.accept("conv_L_cache")
    if config.get("use_cla") is False:  # Hunyuan's cross-layer attention is switched off.
        config.accept("cla_share_factor")
    if config.family.startswith("mllama"):  # These layers attend to the image, not to tokens.
        across = config.sequence("cross_attention_layers") or ()
        kinds = [NO_CACHE if number in across else kind for number, kind in enumerate(kinds)]
    if own := config.section("per_layer_config"):
        for name in own.names():
            if name.isdecimal() and int(name) < len(kinds) and isinstance(own.get(name), dict):
                overrides[int(name)] |= own.get(name)
    return [
        Layer(number, kind, Fields(override, config))
        for number, (kind, override) in enumerate(zip(kinds, overrides, strict=True))
    ]


def _layer_count(config: Fields, listed: int = 0) -> int:
    count = config.count(*LAYERS) or listed or config.required(*LAYERS)
    if config.family.startswith("longcat_flash"):  # Each of its blocks attends twice.
        count = 2 * config.required("num_layers")
    if count > _MOST_LAYERS:
        raise ModelError(f"the config claims {count} layers, which no model has.")
    return count


def _listed_kinds(config: Fields) -> list[str] | None:
    lists = {name: config.sequence(name) for name in _LISTS}
    name = next((name for name, items in lists.items() if items), None)
    if name is None:
        return None
    config.accept(*_SUMMARIES)
    kinds = []
    for item in lists[name] or ():
        if isinstance(item, list | dict) or item not in _LISTS[name]:
            raise ModelError(
                f"cannot know the size of this model's KV: its {name} has layers of the unknown "
                f"type {item!r:.60}."
            )
        kinds.append(_LISTS[name][item])
    count = _layer_count(config, len(kinds))
    if len(kinds) < count and set(kinds) - {STATE, NO_CACHE}:
        raise ModelError(f"the config has {count} layers, but its {name} lists {len(kinds)}.")
    return kinds[:count]  # Any more are for multi-token prediction.


def _derived_kinds(config: Fields, count: int) -> list[str]:
    def full_where(is_full: Callable[[int], bool], otherwise: str) -> list[str]:
        return [FULL if is_full(number) else otherwise for number in range(count)]

    if config.family == "falcon_h1":
        return [HYBRID] * count
    if linear := config.section("linear_attn_config"):  # Kimi counts its layers from 1.
        attending = linear.sequence("full_attn_layers") or ()
        linear.accept("kda_layers", "num_heads", "head_dim", "short_conv_kernel_size")
        return full_where(lambda number: number + 1 in attending, STATE)
    if listed := config.sequence("attn_layer_indices") or config.sequence("full_attn_idxs"):
        return full_where(lambda number: number in listed, STATE)
    if config.family != "zamba" and (period := config.count("attn_layer_period")):
        offset = config.count("attn_layer_offset") or 0
        return full_where(lambda number: number % period == offset, STATE)
    if interval := config.count("full_attention_interval"):
        return full_where(lambda number: (number + 1) % interval == 0, STATE)
    if sliding_window(config) is None:
        return [FULL] * count
    pattern = config.get("sliding_window_pattern")
    if isinstance(pattern, str) and pattern:  # For example "LLLG", for local and global.
        return full_where(lambda number: pattern[number % len(pattern)] == "G", SLIDING)
    if every := config.count("sliding_window_pattern") or _FULL_EVERY.get(config.family):
        return full_where(lambda number: (number + 1) % every == 0, SLIDING)
    first = config.count("max_window_layers") or 0
    return full_where(lambda number: number < first, SLIDING)


def _apply_block_configs(config: Fields, kinds: list[str], overrides: list[dict[str, Any]]) -> None:
    """Llama-Nemotron gives each layer its own number of KV heads, or no attention at all."""
    if not (blocks := config.sequence("block_configs")):
        return
    if len(blocks) != len(kinds):
        raise ModelError(f"the config has {len(kinds)} layers, but {len(blocks)} block_configs.")
    for number, block in enumerate(blocks):
        settings = block.get("attention") if isinstance(block, dict) else None
        if not isinstance(settings, dict):
            raise ModelError(
                "cannot know the size of this model's KV: its block_configs have an unknown form."
            )
        attention = Fields(settings, config)
        dropped = [attention.get("no_op"), attention.get("replace_with_linear")]
        group = attention.count("n_heads_in_group")
        if any(dropped):
            kinds[number] = NO_CACHE
        else:
            group = group or attention.required("n_heads_in_group")
            overrides[number]["num_key_value_heads"] = config.required(*HEADS) // group
