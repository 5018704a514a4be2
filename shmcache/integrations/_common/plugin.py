"""The options that the LMCache, SGLang and AIBrix plug-ins share, and the weights they name."""

from __future__ import annotations

import dataclasses
import datetime
from collections.abc import Mapping
from typing import Any

from shmcache._util.sizes import parse_pool_size
from shmcache.integrations._common.description import known_copies
from shmcache.integrations._common.options import Parser, parse_pool, parse_text
from shmcache.integrations._common.weights import Weights, identify_weights, named_weights


def parse_version(value: object) -> object:
    """Accept text, a whole number or a date, and keep its type, as released namespaces did."""
    if not isinstance(value, datetime.date):
        parse_text(value)
    return value


PARSERS: dict[str, Parser] = {
    "pool": parse_pool,
    "size": parse_pool_size,
    "weights_id": parse_text,
    "weights_version": parse_version,
}


def model_weights(
    options: Mapping[str, Any],
    model: str,
    *,
    loaded_after: int | None,
    revision: str | None = None,
    cache_dir: str | None = None,
    unknown_because: str = "",
) -> Weights:
    """Return the identity of a model's weights, from the operator's word or else from its files.

    `weights_id` names the weights outright, while `weights_version` tells apart the versions of
    one model name. The result's `released` is what shmcache 0.1 put in its namespace, if anything.
    """
    version = options.get("weights_version")
    if name := options.get("weights_id"):
        return named_weights(repr((name, str(version))) if version else name)
    if version:
        weights = named_weights(repr((model, str(revision or "main"), str(version))))
        return dataclasses.replace(weights, released=version)
    if unknown_because:
        return Weights.unknown(f"{unknown_because}; name its weights with the setting weights_id")
    return identify_weights(
        model,
        revision=revision,
        loaded_after=loaded_after,
        cache_dir=cache_dir,
        known=known_copies(options.get("pool")),
    )
