"""The settings in `kv_connector_extra_config`."""

from __future__ import annotations

import difflib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from shmcache._transfer.staged import STAGING_BYTES
from shmcache._util.sizes import parse_large_size, parse_pool_size


@dataclass(frozen=True)
class Options:
    pool: str | None = None
    size: int | None = None
    chunk_tokens: int = 256
    weights_version: str = ""
    synchronous: bool = False
    staging_size: int = STAGING_BYTES
    prefetch_timeout: float = 0.5

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> Options:
        values = {}
        for key, value in given.items():
            if key not in _PARSERS:
                close = difflib.get_close_matches(key.lower(), _PARSERS, n=1)
                raise ValueError(
                    f"kv_connector_extra_config has the unknown key {key!r}. "
                    + (f"Did you mean {close[0]!r}? " if close else "")
                    + f"ShmCacheConnector takes {', '.join(_PARSERS)}."
                )
            try:
                if value is not None:
                    values[key] = _PARSERS[key](value)
            except (TypeError, ValueError) as error:
                raise ValueError(f"{key!r} in kv_connector_extra_config: {error}") from None
        return cls(**values)


def _name(value: object) -> str:
    if not isinstance(value, str) or not value or value != value.strip():
        raise ValueError(f"give a pool's name or path, not {value!r}")
    return value


def _count(value: object) -> int:
    text = str(value).strip().removesuffix(".0")  # as some templates write a whole number
    if not text.isdecimal() or not int(text):
        raise ValueError(f"give a whole number above zero, not {value!r}")
    return int(text)


def _version(value: object) -> str:
    # A float would make 1.10 and 1.1 the same version.
    if isinstance(value, bool) or not isinstance(value, str | int):
        raise ValueError(f"give text in quotes, not {value!r}")
    return str(value)


def _switch(value: object) -> bool:
    text = str(value).strip().lower()
    if text not in ("true", "false"):
        raise ValueError(f"give true or false, not {value!r}")
    return text == "true"


def _seconds(value: object) -> float:
    try:
        if 0 <= (seconds := float(str(value))) <= 60:
            return seconds
    except ValueError:
        raise ValueError(f"give a plain number of seconds, such as 0.5, not {value!r}") from None
    raise ValueError(f"give from 0 to 60 seconds, not {value!r}")


_PARSERS: dict[str, Callable[[Any], Any]] = {
    "pool": _name,
    "size": parse_pool_size,
    "chunk_tokens": _count,
    "weights_version": _version,
    "synchronous": _switch,
    "staging_size": lambda value: parse_large_size(value, least=1 << 20, what="a staging buffer"),
    "prefetch_timeout": _seconds,
}
