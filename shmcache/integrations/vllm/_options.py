"""The settings in `kv_connector_extra_config`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from shmcache._client.engine import checked_pool_name
from shmcache._transfer.copier import STAGING_BYTES
from shmcache._transfer.methods import METHODS
from shmcache._util.durations import parse_seconds
from shmcache._util.sizes import parse_large_size, parse_pool_size
from shmcache.integrations._common.options import (
    Parser,
    parse_count,
    parse_pool,
    parse_switch,
    parse_text,
    read_options,
)

_MOST_RANKS = 256


class SettingError(ValueError):
    """A mistake in the user's own settings. Unlike a fault of the cache, it stops the engine."""


@dataclass(frozen=True)
class Options:
    pool: str | None = None
    size: int | None = None
    #: With 0, the chunk size follows the engine's block size.
    chunk_tokens: int = 0
    #: KV is stored as an engine of this tensor-parallel size holds it. With 0, as this one does.
    store_tp_size: int = 0
    weights_version: str = ""
    weights_id: str = ""
    engine_version: str = ""
    clear_on_reset: bool = False
    synchronous: bool = False
    copy_method: str = "auto"
    staging_size: int = STAGING_BYTES
    #: With None, a request waits for the tiers while that is faster than computing.
    prefetch_timeout: float | None = None
    trace_dir: str = ""
    trace_size: int = 1 << 30

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> Options:
        options = cls(**read_options(given, _PARSERS, where="kv_connector_extra_config"))
        checked_pool_name(options.pool)
        return options


def _parse_copy_method(value: object) -> str:
    if value not in ("auto", *METHODS):
        raise ValueError(f"give one of auto, {', '.join(METHODS)}, not {value!r}")
    return str(value)


def _parse_store_size(value: object) -> int:
    if (size := parse_count(value)) > _MOST_RANKS:
        raise ValueError(f"give a tensor-parallel size of at most {_MOST_RANKS}, not {size}")
    return size


_PARSERS: dict[str, Parser] = {
    "pool": parse_pool,
    "size": parse_pool_size,
    "chunk_tokens": parse_count,
    "store_tp_size": _parse_store_size,
    "weights_version": parse_text,
    "weights_id": parse_text,
    "engine_version": parse_text,
    "clear_on_reset": parse_switch,
    "synchronous": parse_switch,
    "copy_method": _parse_copy_method,
    "staging_size": lambda value: parse_large_size(value, least=1 << 20, what="a staging buffer"),
    "prefetch_timeout": lambda value: parse_seconds(value, most=60),
    "trace_dir": parse_text,
    "trace_size": lambda value: parse_large_size(value, least=1 << 10, what="a trace"),
}
