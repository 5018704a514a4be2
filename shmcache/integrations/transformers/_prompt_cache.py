"""Moves a prompt's KV between a `DynamicCache` and the pool.

A chunk is `chunk_tokens` tokens of the keys, then the values, of each layer in turn.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Sequence

import numpy as np
import torch
import transformers
from transformers import DynamicCache, PreTrainedModel

from shmcache import Cache, Spans, prefix_keys
from shmcache.integrations._common.connection import Connection
from shmcache.integrations._common.plugin import namespace_of
from shmcache.integrations.transformers import _model
from shmcache.integrations.transformers._history import Gap, Recorder

_FORMAT_VERSION = 1
_TIER_WAIT_SECONDS = 5.0
# The relative error up to which KV counts as equal to a recomputation. It only decides whether
# `save` reports a mistake, because the recomputed KV is what gets stored.
_TOLERANCE = 0.1


class PromptCache:
    """Shares the KV of prompts between all processes that run the same model.

    Make one for each model and keep it. Without a usable pool, `load` finds nothing and `save`
    stores nothing. Until `close`, hooks on the model record which tokens it computes.

    Args:
        model: A text-only decoder in evaluation mode, with full or sliding-window attention.
        pool: The pool's name or path, as for `shmcache.attach`.
        size: If given, a pool of this size is created when there is none.
        chunk_tokens: The number of tokens in a chunk. Only whole chunks are shared.
        weights_version: A name to use in place of a hash of the weights. It is your promise that
            equal names mean equal weights.

    Raises:
        ValueError: The model's KV cannot be reused by prefix, or an argument is invalid.

    Example:
        >>> with PromptCache(model) as prompts:
        ...     past = prompts.load(inputs.input_ids)
        ...     output = model.generate(**inputs, cache=past, max_new_tokens=20)
        ...     prompts.save(output, past)
    """

    def __init__(
        self,
        model: PreTrainedModel,
        pool: str | None = None,
        *,
        size: int | str | None = None,
        chunk_tokens: int = 256,
        weights_version: str | None = None,
    ) -> None:
        if not isinstance(chunk_tokens, int) or chunk_tokens < 1:
            raise ValueError(f"chunk_tokens must be a positive integer, not {chunk_tokens!r}")
        if isinstance(weights_version, float):
            raise ValueError("give weights_version as a str, since the number 1.10 equals 1.1")
        _model.check_supported(model)
        self._model = model
        self._chunk_tokens = chunk_tokens
        self._unmasked_window = _model.unmasked_window(model)
        self._token_limit = min(_model.rope_limit(model.config), self._unmasked_window)
        self._precision = _model.precision(model)
        self._one_token = _model.one_token_kv(model)
        self._weight_stamps = _model.weight_stamps(model)
        self._live = _model.watch_weights(model)
        self._names_hooks = weights_version is not None
        config = model.config.to_dict()
        config.pop("_name_or_path", None)
        identity = {
            "format": _FORMAT_VERSION,
            "transformers": transformers.__version__,
            "model": type(model).__name__,
            "weights": _model.hash_weights(model) if weights_version is None else None,
            "weights_version": weights_version,
            "dtype": str(model.dtype),
            "chunk_tokens": chunk_tokens,
            "config": config,
            "kv": [(kv.shape, kv.dtype) for kv in self._one_token],
        }
        if _model.caps_attention_scores(model):
            identity["softcap"] = True
        namespace = namespace_of("transformers", model.config.model_type, identity)
        self._connection = Connection(pool, "transformers", namespace, size=size)
        self._recorder = Recorder(self._token_limit, self._precision, self._names_hooks)
        self._recorder.watch(model)
        weakref.finalize(self, self._recorder.close)

    def load(self, input_ids: torch.Tensor | Sequence[int]) -> DynamicCache:
        """Return `past_key_values` that hold the longest stored prefix of a prompt.

        Args:
            input_ids: One sequence of tokens, of shape `[n]` or `[1, n]`.

        Returns:
            A cache to give to the model. It holds whole chunks, and never the last token, because
            the model needs one to compute. It is empty on a miss.

        Raises:
            ValueError: `input_ids` is a batch, or the model has changed since this was made.
        """
        tokens = self._tokens(input_ids)
        # With no configuration, sliding-window layers keep every token, which `save` needs.
        relies_on_cache = self._unmasked_window < math.inf
        past = DynamicCache(config=self._model.config if relies_on_cache else None)
        if len(tokens) < self._token_limit and not self._is_hooked():
            self._fill(past, prefix_keys(tokens[:-1], self._chunk_tokens))
        self._recorder.note_load(past, tokens)
        return past

    def save(self, input_ids: torch.Tensor | Sequence[int], past_key_values: DynamicCache) -> int:
        """Store the whole chunks of `input_ids` that `past_key_values` covers.

        Only KV that is known to belong to these tokens is stored. KV that this object did not see
        the model compute, such as a deep copy, is checked by computing it again.

        Args:
            input_ids: The prompt, or the prompt followed by its reply.
            past_key_values: What `load` returned, after the model has added to it.

        Returns:
            How many leading tokens the pool now holds.

        Raises:
            TypeError: `past_key_values` is not a `DynamicCache`.
            ValueError: The KV does not line up with the tokens, for the reason in the message.
                Chunks before the first fault may have been stored.
        """
        tokens, size = self._tokens(input_ids), self._chunk_tokens
        if not isinstance(past_key_values, DynamicCache):
            raise TypeError(f"save needs what load returned, not {type(past_key_values).__name__}")
        history = self._recorder.history(past_key_values)
        if tokens[: len(history.prompt)] != history.prompt[: len(tokens)]:
            raise ValueError(
                "past_key_values were loaded for another prompt; "
                "give save that prompt, or that prompt followed by its reply"
            )
        length = past_key_values.get_seq_length()
        tokens = tokens[: min(len(tokens), length) // size * size]
        if not tokens or length >= self._token_limit or self._is_hooked():
            return 0
        kv = self._whole_kv(past_key_values)

        known, gap = min(len(history.tokens), len(tokens)), history.gap
        if tokens[:known] != history.tokens[:known]:
            known = next(i for i, token in enumerate(history.tokens) if token != tokens[i])
            gap = Gap("the model computed another prompt or reply there", wrong=True)
        stored = self._store(tokens[:known], kv)
        if known == len(tokens):
            return stored
        if not gap.wrong and (held := self._held_if_nothing_to_add(tokens)) is not None:
            return held
        if gap.wrong or (recomputed := self._recompute(tokens, kv, known, gap)) is None:
            raise ValueError(
                f"the KV from position {known} on does not line up with these tokens, and was not "
                f"saved: {gap.reason}"
            )
        return self._store(tokens, recomputed)

    def close(self) -> None:
        """Detach from the pool and remove the hooks from the model. Later calls find no pool."""
        self._recorder.close()
        self._connection.close()

    def __enter__(self) -> PromptCache:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _tokens(self, input_ids: torch.Tensor | Sequence[int]) -> list[int]:
        if (
            self._model.training
            or _model.weight_stamps(self._model) != self._weight_stamps
            or (self._live and not self._live.sample().matches())
        ):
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

    def _is_hooked(self) -> bool:
        if self._names_hooks or not (hook := _model.foreign_hook(self._model)):
            return False
        self._connection.warn_once(
            "hook",
            f"PromptCache loads and saves nothing while the model has the hook {hook}, which may "
            "change its KV. To share all the same, name your hooks in weights_version",
        )
        return True

    def _whole_kv(self, past: DynamicCache) -> list[torch.Tensor]:
        kv, length = _model.kv_tensors(past), past.get_seq_length()
        wanted = [(_shape(like, length), like.dtype) for like in self._one_token]
        if [(part.shape, part.dtype) for part in kv if part is not None] != wanted:
            raise ValueError(
                "past_key_values must hold every token of one sequence in this model's dtype. "
                "Give the model what load returned, with no beams, batch or autocast."
            )
        return kv

    def _fill(self, past: DynamicCache, keys: Sequence[bytes]) -> None:
        size, found = self._chunk_tokens, self._connection.lookup(keys, wait=_TIER_WAIT_SECONDS)
        kv = [
            torch.empty(_shape(like, found * size), dtype=like.dtype, device="cpu")
            for like in self._one_token
        ]
        loaded = self._connection.attempt(
            lambda cache: cache.get_prefix(keys[:found], _chunks(kv, size)), 0
        )
        if loaded:
            self._move_into(past, kv, loaded * size)

    def _move_into(self, past: DynamicCache, kv: list[torch.Tensor], length: int) -> None:
        """Copy the first `length` tokens to `past`, and empty `kv` so that its memory is freed."""
        for layer, like in enumerate(self._one_token[::2]):
            keys, values = (kv.pop(0)[:, :, :length].detach().to(like.device) for _ in range(2))
            past.update(keys, values, layer)

    def _store(self, tokens: list[int], kv: list[torch.Tensor]) -> int:
        size = self._chunk_tokens
        keys = prefix_keys(tokens, size)

        def store(cache: Cache) -> int:
            present = cache.put_prefix(keys, [])  # Unlike a lookup, this counts no hit or miss.
            if present == len(keys):
                return present
            # On the CPU, the pool gathers straight from the model's tensors.
            new = [part[:, :, present * size : len(keys) * size].detach().cpu() for part in kv]
            if (finite := _finite_tokens(new) // size) < len(keys) - present:
                self._connection.warn_not_finite()
            chunks = _chunks(new, size)[:finite]
            return cache.put_prefix(keys[: present + finite], chunks, start=present)

        return self._connection.attempt(store, 0) * size

    def _held_if_nothing_to_add(self, tokens: list[int]) -> int | None:
        """Return the count for `save` if there is no pool, or if it has all of `tokens` already."""
        keys = prefix_keys(tokens, self._chunk_tokens)

        def held(cache: Cache) -> int | None:
            return len(tokens) if cache.put_prefix(keys, []) == len(keys) else None

        without_pool: int | None = 0
        return self._connection.attempt(held, without_pool)

    def _recompute(
        self, tokens: list[int], kv: list[torch.Tensor], known: int, gap: Gap
    ) -> list[torch.Tensor] | None:
        """Compute the KV after the first `known` tokens again. Return None if `kv` differs."""
        self._connection.warn_once(
            "recompute", f"PromptCache.save computes the KV again to check it, because {gap.reason}"
        )
        past = DynamicCache()
        if known:
            self._move_into(past, list(kv), known)
        lowered = self._precision != self._model.dtype
        with torch.autocast(self._model.device.type, self._precision, enabled=lowered):
            _model.prefill(self._model, tokens[known:], past)
        recomputed = _model.kv_tensors(past)
        for given, right in zip(kv, recomputed, strict=True):
            expected = right[:, :, known:].float()
            error = given[:, :, known : len(tokens)].to(expected) - expected
            if not error.norm() <= _TOLERANCE * expected.norm():
                return None
        return recomputed


def _shape(one_token: torch.Tensor, tokens: int) -> tuple[int, int, int, int]:
    return 1, one_token.shape[1], tokens, one_token.shape[3]


def _finite_tokens(kv: list[torch.Tensor]) -> int:
    """Return how many leading tokens have neither a NaN nor an infinity."""
    extremes = [extreme((0, 1, 3)) for part in kv for extreme in (part.amin, part.amax)]
    return int(torch.stack(extremes).isfinite().all(0).cumprod(0).sum())


def _chunks(kv: list[torch.Tensor], chunk_tokens: int) -> list[Spans]:
    """Return the memory of each chunk of these CPU tensors, as one run for each head of each."""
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
