"""Reads a config's fields and remembers which, so that those left over can be questioned."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from shmcache.errors import ShmCacheError

Config = dict[str, Any]

LAYERS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers")
HEADS = ("num_attention_heads", "n_head", "n_heads", "num_heads", "attention_heads")
HIDDEN = ("hidden_size", "n_embd", "n_embed", "d_model", "dim")

_NESTS = ("text_config", "llm_config", "language_config", "thinker_config", "decoder")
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


class ModelError(ShmCacheError):
    """A model's config cannot be found, or the size of its KV cannot be known from it."""


class Fields:
    """The fields of a config, or those of one layer, which may override some."""

    def __init__(self, values: Mapping[str, Any], parent: Fields | None = None) -> None:
        self._values = values
        self._parent = parent
        self._read: set[str] = set()
        self._children: list[Fields] = []
        if parent is not None:
            parent._children.append(self)

    @property
    def family(self) -> str:
        return str(self.get("model_type"))

    def get(self, name: str) -> Any:
        """Return a field's value or None. The caller accounts for its effect on the KV."""
        self._read.add(name)
        inherited = None if self._parent is None else self._parent.get(name)
        return self._values.get(name, inherited)

    def accept(self, *names: str) -> None:
        """Note fields that add nothing to what has been read, in this kind of model."""
        for name in names:
            self.get(name)

    def count(self, *names: str) -> int | None:
        """Return the first of these synonyms that is set, which must be a positive integer."""
        values = {name: self.get(name) for name in names}
        for name, value in values.items():
            if value is None or value == 0:
                continue
            if type(value) is not int or not 0 < value < 1 << 31:
                raise ModelError(
                    f"the config's {name} is {value!r:.60}, but should be a positive integer."
                )
            return value
        return None

    def required(self, *names: str) -> int:
        if (value := self.count(*names)) is None:
            raise ModelError(
                f"the config has no {names[0]}, so its KV cannot be sized.\n"
                "  Give the config.json of a transformer decoder (for a LoRA, its base model's)."
            )
        return value

    def sequence(self, name: str) -> list[Any] | None:
        """Return a field that is a list or a string with one item for each layer, as a list."""
        value = self.get(name)
        if value is not None and not isinstance(value, list | str):
            raise ModelError(f"the config's {name} is {value!r:.60}, but should be a list.")
        return list(value) if value else None

    def section(self, name: str) -> Fields | None:
        """Return the fields of a nested object. They are questioned too, but inherit nothing."""
        value = self.get(name)
        if not value:
            return None
        if not isinstance(value, dict):
            raise ModelError(f"the config's {name} is {value!r:.60}, but should be an object.")
        self._children.append(Fields(value))
        return self._children[-1]

    def names(self) -> list[str]:
        return list(self._values)

    def unread(self) -> Iterator[tuple[str, Any]]:
        yield from ((name, value) for name, value in self._values.items() if name not in self._read)
        for child in self._children:
            yield from child.unread()


def text_config(config: Config) -> Config:
    """Return the language model's part of a config that may also describe vision or audio."""
    for nest in _NESTS:
        inner = config.get(nest)
        if isinstance(inner, dict) and inner:
            inherited: Config = {
                key: config[key]
                for key in ("dtype", "torch_dtype", "quantization_config", "compression_config")
                if key in config and not (inner.get(key) or inner.get(f"torch_{key}"))
            }
            defaults = _NESTED_DEFAULTS.get(str(inner.get("model_type")), {})
            return text_config({**defaults, **inner, **inherited})
    if isinstance(attention := config.get("attn_config"), dict):  # MPT and DBRX nest these.
        return {**attention, **config, "attn_config": None}
    return config
