"""Adds up a model's layers, and works out how many of its tokens a pool holds."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass

from shmcache._sizing.model_config import layers as kinds
from shmcache._sizing.model_config.attention import LayerKV, is_compressed, layer_kv
from shmcache._sizing.model_config.dtypes import asks_for_8_bit_kv, named_dtype, parse_dtype
from shmcache._sizing.model_config.fields import Config, Fields, ModelError, text_config
from shmcache._sizing.model_config.state import layer_state
from shmcache._sizing.model_config.unknown import may_change_kv

_PAGE = 4096
#: vLLM's smallest block, in tokens. Its larger ones are multiples of this.
_BLOCK = 16


@dataclass(frozen=True)
class ModelSize:
    """What a model keeps, over all ranks. What several ranks hold alike is counted once."""

    attention: str
    layers: int
    sliding_layers: int
    sliding_window: int | None
    kv_dtype: str
    bytes_per_token: int
    formula: str
    notes: tuple[str, ...]
    tensor_parallel_size: int
    rank_bytes_per_token: int
    state_layers: int
    #: The bytes of the recurrent state after some number of tokens, or None if they are unknown.
    checkpoint_bytes: int | None
    #: What a conversation leaves beyond its whole chunks and their checkpoints.
    tail_bytes: int


def model_size(
    config: Config,
    kv_dtype: str | None = None,
    ranks: int = 1,
    ignored: Collection[str] = (),
    chunk_tokens: int = 256,
) -> ModelSize:
    """Size the KV of the model that `config` describes, on `ranks` tensor-parallel ranks.

    Raises `ModelError` if that cannot be known, as when a field is neither understood, nor known
    to be harmless, nor in `ignored`.
    """
    fields = Fields(text_config(config))
    if fields.get("is_encoder_decoder"):
        raise ModelError("this is an encoder-decoder model, whose KV cannot be reused by prefix.")
    if "ForMaskedLM" in str(fields.get("architectures")):
        raise ModelError("this is an encoder, so it keeps no KV.")
    notes: list[str] = []
    layers = kinds.list_layers(fields)
    if shared := fields.count("num_kv_shared_layers"):
        layers = [*layers[:-shared], *(_without_cache(layer) for layer in layers[-shared:])]
        notes.append(f"The last {shared} layers reuse the KV of earlier ones and are not counted.")
    attending = [layer for layer in layers if layer.kind not in (kinds.STATE, kinds.NO_CACHE)]
    if not attending:
        raise ModelError("this model has no attention layer, so it makes no KV.")

    model_dtype = named_dtype(fields, "dtype", "torch_dtype")
    fields.accept("quantization_config", "compression_config")
    dtype = parse_dtype(kv_dtype) if kv_dtype else _default_dtype(fields, model_dtype, notes)
    # Quantised KV leaves the rest in the model's dtype, while any other dtype is that of the run.
    model_dtype = (model_dtype or "bfloat16") if dtype.endswith("8") else dtype
    kv = [layer_kv(layer, dtype, model_dtype, ranks) for layer in attending]
    recurrent = [layer for layer in layers if layer.kind in (kinds.STATE, kinds.HYBRID)]
    states = [layer_state(layer.fields, ranks) for layer in recurrent]
    window = kinds.sliding_window(fields)
    _refuse_unknown_fields(fields, ignored)

    if not all(states):
        notes.append(
            f"The size of the state in {len(states)} recurrent layers cannot be known from this "
            "config. It is not counted, so a pool holds fewer tokens than shown."
        )
    sliding = sum(1 for layer in kv if layer.window_bytes)
    checkpoint = sum(state.nbytes(model_dtype) for state in states if state)
    tail = 0 if is_compressed(fields) else _tail_bytes(kv, checkpoint, len(states), chunk_tokens)
    kept = _kept_tokens(fields, window, chunk_tokens)
    kv = [_with_compressor(layer, chunk_tokens) for layer in kv]
    notes += _window_notes(kv, window, kept, chunk_tokens)
    kv = [_with_window_cut(layer, kept, chunk_tokens) for layer in kv]
    groups = Counter(layer.formula for layer in kv)
    return ModelSize(
        attention=kv[0].attention,
        layers=len(kv),
        sliding_layers=sliding,
        sliding_window=window if sliding else None,
        kv_dtype=dtype,
        bytes_per_token=round(sum(layer.token_bytes for layer in kv)),
        formula=" + ".join(f"{count} layers x {formula}" for formula, count in groups.items()),
        notes=(*notes, *_notes(fields, kv, ranks, ignored)),
        tensor_parallel_size=ranks,
        rank_bytes_per_token=round(sum(layer.token_bytes / layer.shards for layer in kv)),
        state_layers=len(states),
        checkpoint_bytes=checkpoint if all(states) else None,
        tail_bytes=tail,
    )


def _kept_tokens(config: Fields, window: int | None, chunk_tokens: int) -> int:
    """How many of a chunk's tokens the vLLM connector stores for a layer with a window."""
    if window is None or window == config.count("attention_chunk_size"):
        return chunk_tokens
    return min(chunk_tokens, -(-window // _BLOCK) * _BLOCK)


def _with_window_cut(layer: LayerKV, kept: int, chunk_tokens: int) -> LayerKV:
    if not layer.window_bytes or kept == chunk_tokens:
        return layer
    dropped, share = layer.window_bytes * (1 - kept / chunk_tokens), f" x {kept}/{chunk_tokens}"
    is_all_window = layer.window_bytes == layer.token_bytes
    formula = (
        layer.formula + share if is_all_window else layer.formula.replace("row", f"row{share}")
    )
    return layer._replace(token_bytes=layer.token_bytes - dropped, formula=formula)


def _with_compressor(layer: LayerKV, chunk_tokens: int) -> LayerKV:
    """vLLM keeps a compressor's state as one more window, whose end every chunk stores."""
    if not (kept := min(layer.state_tokens, chunk_tokens)):
        return layer
    state = f" + {layer.state_bytes} B state x {kept}/{chunk_tokens})"
    return layer._replace(
        token_bytes=layer.token_bytes + layer.state_bytes * kept / chunk_tokens,
        formula=layer.formula.removesuffix(")") + state,
    )


def _tail_bytes(kv: list[LayerKV], checkpoint: int, state_layers: int, chunk_tokens: int) -> int:
    """A tail takes the room of a whole chunk, in a short window too, and has its own checkpoint."""
    token_bytes = sum(layer.token_bytes for layer in kv)
    if not checkpoint:
        return round(token_bytes * chunk_tokens)
    # vLLM makes a hybrid's block so long that one layer's page can hold one layer's state.
    block = math.ceil(checkpoint / state_layers / (token_bytes / len(kv)) / _BLOCK) * _BLOCK
    tails = 1 if block >= chunk_tokens else 2  # The prompt's last whole block then ends one too.
    return tails * round(token_bytes * max(block, chunk_tokens) + checkpoint)


def _without_cache(layer: kinds.Layer) -> kinds.Layer:
    layer.fields.accept(*layer.fields.names())
    return layer._replace(kind=kinds.NO_CACHE)


def _default_dtype(config: Fields, model_dtype: str | None, notes: list[str]) -> str:
    if asks_for_8_bit_kv(config):
        notes.append("The checkpoint asks for 8-bit KV; if the engine differs, use --kv-dtype.")
        return "fp8"
    if is_compressed(config):
        notes.append("vLLM keeps this model's KV in 8 bits; if the engine differs, use --kv-dtype.")
        return "fp8"
    if model_dtype is None:
        notes.append("The config names no KV dtype, so 16 bits are assumed; see --kv-dtype.")
    elif model_dtype == "float32":
        notes.append("Engines often run a float32 model in 16 bits; if so, use --kv-dtype bf16.")
    return model_dtype or "bfloat16"


def _refuse_unknown_fields(config: Fields, ignored: Collection[str]) -> None:
    unknown = {name for name, value in config.unread() if may_change_kv(name, value)}
    if names := sorted(unknown.difference(ignored)):
        raise ModelError(
            "cannot know the size of this model's KV, because of fields that are not understood "
            f"and may change it: {', '.join(names)}.\n"
            "  If you know that a field does not, give `shmcache size` --ignore-field NAME. "
            "Otherwise, serve a prompt and read its bytes in `shmcache stats`."
        )


def _window_notes(kv: list[LayerKV], window: int | None, kept: int, chunk_tokens: int) -> list[str]:
    if not (sliding := [layer.window_bytes for layer in kv if layer.window_bytes]):
        return []
    layers = f"{len(sliding)} of the {len(kv)} layers have a window of {window or 'a few'} tokens"
    if kept < chunk_tokens:
        whole = round(sum(layer.token_bytes for layer in kv))
        return [
            f"{layers}, so the vLLM connector stores only their last {kept} of each chunk. A "
            f"backend that stores every token needs {whole:,} bytes for each."
        ]
    return [
        f"{layers}, which takes {sum(sliding):,} of these bytes. They count in full, since a later "
        "prompt may share a prefix that ends with any chunk."
    ]


def _notes(config: Fields, kv: list[LayerKV], ranks: int, ignored: Collection[str]) -> list[str]:
    notes = []
    if is_compressed(config):
        notes.append(
            "Every chunk holds the compressors' state, so a larger chunk_tokens saves room."
        )
    if any(layer.shards < ranks for layer in kv):
        repeated = sum(layer.token_bytes * ranks / layer.shards for layer in kv)
        notes.append(
            "Several ranks hold the same KV, which the vLLM connector stores once. A backend that "
            f"stores every rank's copy needs {round(repeated):,} bytes per token."
        )
    if config.count("num_nextn_predict_layers", "num_mtp_layers", "mtp_num_hidden_layers"):
        notes.append("Layers for multi-token prediction are not counted. Drafting adds their KV.")
    if ignored:
        notes.append(f"This is right only if {', '.join(ignored)} cannot change the KV.")
    return notes


def tokens_in_pool(
    pool_bytes: int,
    bytes_per_token: int,
    chunk_tokens: int,
    ranks: int = 1,
    other_bytes_per_token: float = 0.0,
) -> int:
    """Return how many tokens a pool holds at least, in whole chunks that are padded to pages."""
    pages = ranks * -(-bytes_per_token * chunk_tokens // (ranks * _PAGE))
    chunk = pages * _PAGE + other_bytes_per_token * chunk_tokens
    metadata = (6 << 20) + pool_bytes // 300  # This is a little high for the default min_chunk.
    return int((pool_bytes - metadata) // chunk) * chunk_tokens
