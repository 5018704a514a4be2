"""Records which token a model computed at each position of a `DynamicCache`.

A cache does not say what it holds, and position i need not hold token i: `generate` feeds the
whole prompt again in assisted decoding, and at every step when `use_cache` is off. So hooks on
the model look at every forward pass that writes to a cache.
"""

from __future__ import annotations

import inspect
import math
import weakref
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from transformers import DynamicCache, PreTrainedModel

from shmcache.integrations.transformers._model import (
    foreign_hook,
    kv_tensors,
    precision,
    write_count,
)

_POSITIONS = ("position_ids", "cache_position")
# The arguments of a forward pass that are checked here, or that cannot change its KV.
_KNOWN_ARGUMENTS = frozenset(
    (
        *("input_ids", "attention_mask", *_POSITIONS, "cache", "past_key_values", "use_cache"),
        *("labels", "logits_to_keep", "num_logits_to_keep", "return_dict"),
        *("output_attentions", "output_hidden_states", "output_router_logits"),
    )
)


class Gap(NamedTuple):
    """Why the KV after the recorded tokens is not known to line up with any."""

    reason: str
    #: Whether that KV is known to differ from what a plain forward pass computes.
    wrong: bool = False


_UNSEEN = Gap("it was computed or changed where this PromptCache could not see")
_FED_AGAIN = Gap(
    "the model was given tokens at other positions than their places in the cache. "
    "generate does that with use_cache off, and in assisted decoding (prompt_lookup_num_tokens, "
    "assistant_model) after a hit; the output of such a call is wrong too",
    wrong=True,
)
_MASKED = Gap(
    "the attention mask hid some tokens. generate hides the pad token unless it is given a mask",
    wrong=True,
)


@dataclass
class History:
    """What one cache holds."""

    #: The leading tokens whose KV is what a plain forward pass computes.
    tokens: list[int] = field(default_factory=list)
    gap: Gap = _UNSEEN
    #: The prompt for which the cache was loaded, if it was.
    prompt: list[int] = field(default_factory=list)
    #: The stamps of the cache's tensors when `tokens` was last brought up to date.
    stamps: list[object] = field(default_factory=list)


class Recorder:
    """Keeps a `History` for each cache that one model writes to, for as long as the cache lives."""

    def __init__(
        self, token_limit: float = math.inf, dtype: torch.dtype | None = None, hooks: bool = False
    ) -> None:
        self._token_limit, self._dtype, self._allows_hooks = token_limit, dtype, hooks
        self._histories: weakref.WeakKeyDictionary[DynamicCache, History] = (
            weakref.WeakKeyDictionary()
        )
        self._parameters: list[str] = []
        self._hooks: list[torch.utils.hooks.RemovableHandle] = []

    def watch(self, model: PreTrainedModel) -> None:
        self._parameters = list(inspect.signature(model.forward).parameters)
        self._hooks = [
            model.register_forward_pre_hook(self._before_forward, with_kwargs=True),
            model.register_forward_hook(self._after_forward, with_kwargs=True),
        ]

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def __reduce__(self) -> tuple[type[Recorder], tuple[()]]:
        """Give a copied or pickled model a recorder of its own, since its weights may diverge."""
        return Recorder, ()

    def note_load(self, past: DynamicCache, prompt: list[int]) -> None:
        """Record that `past` holds a prefix of `prompt` that came from the pool."""
        loaded = prompt[: past.get_seq_length()]
        self._histories[past] = History(loaded, prompt=prompt, stamps=_stamps(past))

    def history(self, past: DynamicCache) -> History:
        """Return what `past` holds now, allowing for what was done to it between forward passes."""
        history = self._histories.setdefault(past, History())
        if history.stamps != _stamps(past):
            history.tokens, history.gap = [], _UNSEEN
        elif (length := past.get_seq_length()) <= len(history.tokens):
            del history.tokens[length:]
            history.gap = _UNSEEN
        return history

    def _before_forward(self, _: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if torch.compiler.is_compiling():
            return
        if (past := _find_cache(*args, *kwargs.values())) is not None:
            self.history(past)

    def _after_forward(
        self, model: PreTrainedModel, args: tuple[Any, ...], kwargs: dict[str, Any], output: object
    ) -> None:
        if torch.compiler.is_compiling():
            return
        returned = output.values() if isinstance(output, Mapping) else ()
        if (past := _find_cache(*args, *kwargs.values(), *returned)) is None:
            return
        history, stamps = self._histories.setdefault(past, History()), _stamps(past)
        if stamps == history.stamps:  # The pass did not write to the cache.
            return
        history.stamps = stamps
        if history.gap is not _UNSEEN:  # The first cause is the one to report.
            return
        named = {**dict(zip(self._parameters, args, strict=False)), **kwargs}
        given = {name: value for name, value in named.items() if value is not None}
        if gap := self._find_gap(model, given, len(history.tokens), past.get_seq_length()):
            history.gap = gap
        else:
            history.tokens += given["input_ids"][0].tolist()

    def _find_gap(
        self, model: PreTrainedModel, given: dict[str, Any], start: int, end: int
    ) -> Gap | None:
        """Check that a forward pass plainly computed the positions from `start` up to `end`."""
        if model.training or precision(model) != self._dtype:
            return Gap("the model ran in training mode, or in another precision under autocast")
        if not self._allows_hooks and (hook := foreign_hook(model)):
            return Gap(f"the model ran with the hook {hook}", wrong=True)
        if unknown := given.keys() - _KNOWN_ARGUMENTS:
            return Gap(f"the model was given {min(unknown)}, which a key does not cover")
        if _shape(given.get("input_ids")) != (1, end - start):
            return _UNSEEN
        if end >= self._token_limit:
            return Gap(f"the sequence once reached {self._token_limit} tokens")
        mask = given.get("attention_mask")
        if _shape(mask) == (1, end) and not (given["attention_mask"] == 1).all():
            return _MASKED
        for name in given.keys() & _POSITIONS:
            if torch.as_tensor(given[name]).flatten().tolist() != list(range(start, end)):
                return _FED_AGAIN
        if mask is None or _shape(mask) == (1, end):
            return None
        if _shape(mask) == (1, end - start):
            return _FED_AGAIN
        return Gap("the model was given an attention mask of the caller's own design")


def _find_cache(*values: object) -> DynamicCache | None:
    return next((value for value in values if isinstance(value, DynamicCache)), None)


def _shape(value: object) -> tuple[int, ...] | None:
    return tuple(value.shape) if isinstance(value, torch.Tensor) else None


def _stamps(past: DynamicCache) -> list[object]:
    """Return a value that survives cropping, but changes when a tensor is replaced or written."""
    return [
        (weakref.ref(kv.untyped_storage()), kv.storage_offset(), kv.stride(), write_count(kv))
        for kv in kv_tensors(past)
        if type(kv) is torch.Tensor
    ]
