"""The dtype in which a model's KV is kept."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from shmcache._sizing.model_config.fields import Fields, ModelError

DTYPE_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2, "fp8": 1, "int8": 1}
_ALIASES = {
    **dict.fromkeys(("fp32", "float"), "float32"),
    **dict.fromkeys(("fp16", "half"), "float16"),
    "bf16": "bfloat16",
}


def parse_dtype(name: str) -> str:
    """Return the key of `DTYPE_BYTES` for a dtype as torch, transformers or vLLM spell it."""
    short = name.strip().lower().removeprefix("torch.")
    short = "fp8" if short.startswith(("fp8", "float8")) else _ALIASES.get(short, short)
    if short not in DTYPE_BYTES:
        raise ValueError(f"{name!r} is not a KV dtype: choose from {', '.join(DTYPE_BYTES)}")
    return short


def named_dtype(config: Fields, *names: str) -> str | None:
    """Return the first dtype that these fields name, or None if none names one that we know."""
    values = [config.get(name) for name in names]
    try:
        return parse_dtype(str(next(filter(None, values), None)))
    except ValueError:
        return None


def asks_for_8_bit_kv(config: Fields) -> bool:
    """Return whether the checkpoint is quantised for 8-bit KV. Other schemes are an error."""
    found = False
    for section in ("quantization_config", "compression_config"):
        for name, value in _kv_settings(config.get(section)):
            bits = value.get("num_bits") if isinstance(value, dict) else None
            if bits != 8 and str(value).upper() not in ("FP8", "INT8"):
                raise ModelError(
                    f"cannot know the size of this model's KV: its {name} is {value!r:.60}.\n"
                    "  Give the dtype that the engine uses with --kv-dtype."
                )
            found = True
    return found


def _kv_settings(section: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(section, dict):
        for name, value in section.items():
            if name.startswith("kv_cache") and value and str(value).lower() != "none":
                yield name, value
            elif name in ("quantization", "export"):
                yield from _kv_settings(value)
