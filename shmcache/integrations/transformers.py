"""Save and restore a prompt's `past_key_values` for a Hugging Face transformers model.

A chunk is `chunk_tokens` tokens of the keys, then the values, of each layer in turn.
"""

from __future__ import annotations

import hashlib
import inspect
import math
import weakref
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
import transformers
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from shmcache import Cache, Spans, prefix_keys
from shmcache.integrations._common.backend import Connection

__all__ = ["PromptCache"]

_FORMAT_VERSION = 1
_HASH_THREADS = 8
_TIER_WAIT = 5.0  # seconds


class PromptCache:
    """Shares the KV of prompts between all processes that run the same model.

    The namespace is made from the model's configuration and a hash of its weights. Giving
    `weights_version` skips the hash: it is your promise that equal names mean equal weights.
    `pool` is as for `shmcache.attach`; with `size`, the pool is created if there is none.
    Without a usable pool, `load` finds nothing and `save` stores nothing.
    """

    def __init__(
        self,
        model: Any,
        pool: str | None = None,
        *,
        size: int | str | None = None,
        chunk_tokens: int = 256,
        weights_version: str | None = None,
    ) -> None:
        if not isinstance(chunk_tokens, int) or chunk_tokens < 1:
            raise ValueError(f"chunk_tokens must be a positive integer, not {chunk_tokens!r}")
        _check_supported(model)
        self._model = model
        self._chunk_tokens = chunk_tokens
        self._token_limit = _token_limit(model.config)
        self._one_token = _probe(model)
        self._weight_marks = _weight_marks(model)
        self._prompts: weakref.WeakKeyDictionary[Any, list[int]] = weakref.WeakKeyDictionary()
        config = model.config.to_dict()
        config.pop("_name_or_path", None)
        identity = {
            "format": _FORMAT_VERSION,
            "transformers": transformers.__version__,
            "model": type(model).__name__,
            "weights": _hash_weights(model) if weights_version is None else None,
            "weights_version": weights_version,
            "dtype": str(model.dtype),
            "chunk_tokens": chunk_tokens,
            "config": config,
            "kv": [(kv.shape, kv.dtype) for kv in self._one_token],
        }
        self._connection = Connection("transformers", model.config.model_type, identity, pool, size)

    def load(self, input_ids: torch.Tensor | Sequence[int]) -> DynamicCache:
        """Return `past_key_values` that hold the longest stored prefix of the prompt.

        The last token is always left out, as the model needs one to compute.
        """
        tokens = self._tokens(input_ids)
        keys = prefix_keys(tokens[:-1], self._chunk_tokens)
        # With no configuration, sliding-window layers keep every token, which `save` needs.
        past = DynamicCache()
        self._prompts[past] = tokens
        if len(tokens) >= self._token_limit:
            return past
        size, found = self._chunk_tokens, self._connection.lookup(keys, wait=_TIER_WAIT)
        kv = [
            torch.empty(_shape(like, found * size), dtype=like.dtype, device="cpu")
            for like in self._one_token
        ]
        loaded = self._connection.attempt(
            lambda cache: cache.get_prefix(keys[:found], _chunks(kv, size)), 0
        )
        for layer, like in enumerate(self._one_token[::2] if loaded else []):
            # `update` copies, so each layer is let go of as soon as it has been.
            pair = [kv.pop(0)[:, :, : loaded * size].to(like.device) for _ in range(2)]
            past.update(*pair, layer)
        return past

    def save(self, input_ids: torch.Tensor | Sequence[int], past_key_values: DynamicCache) -> int:
        """Store the full chunks of `input_ids` that `past_key_values` cover.

        Returns how many leading tokens the pool now holds.
        """
        tokens = self._tokens(input_ids)
        if not isinstance(past_key_values, DynamicCache):
            raise TypeError(f"save needs what load returned, not {type(past_key_values).__name__}")
        prompt = self._prompts.get(past_key_values, [])
        if tokens[: len(prompt)] != prompt[: len(tokens)]:
            raise ValueError(
                "past_key_values were loaded for another prompt; "
                "give save that prompt, or that prompt followed by its reply"
            )
        length = past_key_values.get_seq_length()
        keys = prefix_keys(tokens[:length], self._chunk_tokens)
        if not keys or length >= self._token_limit:
            return 0
        kv = _tensors(past_key_values)
        wanted = [(_shape(like, length), like.dtype) for like in self._one_token]
        if [(tensor.shape, tensor.dtype) for tensor in kv] != wanted:
            raise ValueError(
                "past_key_values must hold every token of one sequence in this model's dtype. "
                "Give the model what load returned, with no beams, batch or autocast."
            )

        size = self._chunk_tokens

        def store(cache: Cache) -> int:
            present = cache.put_prefix(keys, [])  # Unlike a lookup, this counts no hit or miss.
            if present == len(keys):
                return present
            # On the CPU, the pool gathers straight from the model's tensors.
            new = [part[:, :, present * size : len(keys) * size].detach().cpu() for part in kv]
            return cache.put_prefix(keys, _chunks(new, size), start=present)

        return self._connection.attempt(store, 0) * size

    def close(self) -> None:
        self._connection.close()

    def __enter__(self) -> PromptCache:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _tokens(self, input_ids: torch.Tensor | Sequence[int]) -> list[int]:
        if self._model.training or _weight_marks(self._model) != self._weight_marks:
            raise ValueError(
                "the model has changed since this PromptCache was made; "
                "call model.eval() and make a new one"
            )
        ids = torch.as_tensor(input_ids)
        if ids.dim() == 2 and len(ids) == 1:
            ids = ids[0]
        if ids.dim() != 1:
            raise ValueError(f"input_ids must be one sequence, not of shape {tuple(ids.shape)}")
        return list(ids.tolist())


def _check_supported(model: Any) -> None:
    """Refuse a model whose KV is not decided by its weights and the tokens so far."""
    config, name = model.config, type(model).__name__
    if model.training:
        raise ValueError(f"{name} is in training mode; call model.eval() first")
    if getattr(model, "peft_config", None):
        raise ValueError(f"{name} has adapters, which can be switched; merge them first")
    if config.is_encoder_decoder or config.get_text_config(decoder=True) is not config:
        raise ValueError(f"{name} is not a text-only decoder, the only kind that PromptCache takes")
    if getattr(config, "use_bidirectional_attention", False) or not getattr(
        config, "is_causal", True
    ):
        raise ValueError(f"{name} attends to later tokens, so a prefix's KV cannot be reused")
    for layer in DynamicCache(config=config).layers:
        if type(layer) not in (DynamicLayer, DynamicSlidingWindowLayer):
            raise ValueError(
                f"{name} keeps a {type(layer).__name__}; PromptCache takes only full and "
                "sliding-window attention"
            )


def _token_limit(config: Any) -> float:
    """The length from which RoPE, and so the KV of every token, depends on the length."""
    rope = getattr(config, "rope_parameters", None) or {}
    limit = math.inf
    for layer_kind in [rope, *(value for value in rope.values() if isinstance(value, dict))]:
        kind = layer_kind.get("rope_type", "default")
        if "dynamic" in kind:
            limit = min(limit, config.max_position_embeddings)
        elif kind == "longrope":
            limit = min(limit, layer_kind["original_max_position_embeddings"])
    return limit


def _probe(model: Any) -> list[torch.Tensor]:
    """One token's KV, which shows the shape, dtype and device of each layer's."""
    past = DynamicCache()
    with torch.no_grad():
        token = torch.zeros((1, 1), dtype=torch.long, device=model.device)
        # Recent releases renamed the argument, but a model with code of its own may not have.
        name = (
            "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
        )
        model(token, attention_mask=torch.ones_like(token), use_cache=True, **{name: past})
    kv = _tensors(past)
    if not kv or any(part is None or part.dim() != 4 or part.shape[2] != 1 for part in kv):
        raise ValueError(f"{type(model).__name__} does not keep keys and values for each token")
    return kv


def _tensors(past: DynamicCache) -> list[torch.Tensor]:
    layers: list[Any] = past.layers
    return [part for layer in layers for part in (layer.keys, layer.values)]


def _shape(one_token: torch.Tensor, tokens: int) -> tuple[int, int, int, int]:
    return 1, one_token.shape[1], tokens, one_token.shape[3]


def _chunks(kv: list[torch.Tensor], chunk_tokens: int) -> list[Spans]:
    """The memory of each chunk of these CPU tensors: one run for each head of each."""
    kv = [part if part[0, 0].is_contiguous() else part.contiguous() for part in kv]
    runs = [
        (part.data_ptr() + head * part.stride(1) * part.itemsize, part.shape[3] * part.itemsize)
        for part in kv
        for head in range(part.shape[1])
    ]
    starts, token_bytes = np.array(runs, np.int64).T
    return [
        Spans(starts + first * token_bytes, chunk_tokens * token_bytes, owner=kv)
        for first in range(0, kv[0].shape[2], chunk_tokens)
    ]


def _weight_marks(model: Any) -> list[tuple[int, int]]:
    """What changes when a weight is replaced or written, at no cost in reading it."""
    return [(w.data_ptr(), 0 if w.is_inference() else w._version) for w in model.parameters()]


def _hash_weights(model: Any) -> str:
    def hash_one(name: str, weight: Any) -> bytes:
        if not torch.is_tensor(weight) or weight.is_meta or type(weight.data) is not torch.Tensor:
            raise ValueError(f"cannot read {name} to hash it; pass weights_version instead")
        hashed = hashlib.sha256(f"{name} {weight.dtype} {tuple(weight.shape)}".encode())
        hashed.update(weight.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
        return hashed.digest()

    # Buffers outside the state count too: `model.to(dtype)` rounds RoPE's frequencies for good.
    weights = {**model.state_dict(), **dict(model.named_buffers())}
    with ThreadPoolExecutor(_HASH_THREADS) as threads:
        digests = threads.map(hash_one, weights, weights.values())
        return hashlib.sha256(b"".join(digests)).hexdigest()
