"""The options and the namespace of an integration that is called with keys, as LMCache is."""

from __future__ import annotations

import datetime
import secrets
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from shmcache._pool.remarks import MODEL, WARNING
from shmcache._util.sizes import parse_pool_size
from shmcache.integrations._common import hub
from shmcache.integrations._common.connection import (
    Connection,
    Namespace,
    copies_remark,
    known_copies,
    logger,
)
from shmcache.integrations._common.files import UnknownWeights
from shmcache.integrations._common.options import Parser, parse_pool, parse_text
from shmcache.integrations._common.settings import digest, short
from shmcache.integrations._common.weights import (
    Weights,
    identify_weights,
    named_weights,
    private_warning,
)


def _parse_version(value: object) -> str:
    """Accept text, a whole number, or a date, which is what YAML makes of 2026-01-01."""
    text = str(value) if isinstance(value, datetime.date) else parse_text(value)
    return text if value else ""  # The number 0 names no version.


PARSERS: dict[str, Parser] = {
    "pool": parse_pool,
    "size": parse_pool_size,
    "weights_id": parse_text,
    "weights_version": _parse_version,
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
    one model name.
    """
    version = options.get("weights_version")
    if name := options.get("weights_id"):
        return named_weights(repr((name, version)) if version else name)
    if version:
        return named_weights(repr((model, str(revision or "main"), version)))
    if unknown_because:
        return Weights.unknown(f"{unknown_because}; name its weights with the setting weights_id")
    return identify_weights(
        model,
        revision=revision,
        loaded_after=loaded_after,
        cache_dir=cache_dir,
        known=known_copies(options.get("pool")),
    )


def connect(
    engine: str,
    model: str,
    identity: Mapping[str, Any],
    weights: Weights,
    options: Mapping[str, Any],
) -> Connection:
    """Connect to the namespace of `identity` and `weights`. It misses until those are hashed.

    `identity` holds all else that decides the stored bytes, the format's version included. It must
    not mention `model`, since equal weights share under any name.
    """
    first = namespace_when_hashed(engine, model, identity, weights, weights.start_up_wait())
    connection = Connection(options.get("pool"), engine, first, size=options.get("size"))
    if first is None:
        weights.when_known(
            lambda: connection.use(namespace_when_hashed(engine, model, identity, weights))
        )
    return connection


def namespace_when_hashed(
    engine: str, model: str, identity: Mapping[str, Any], weights: Weights, wait: float = 0.0
) -> Namespace | None:
    """Return None if the weights are still being hashed, and a private one if they are unknown."""
    try:
        if (content := weights.content(wait)) is None:
            return None
    except UnknownWeights as reason:
        logger.warning("shmcache: %s", warning := private_warning(reason))
        private = {**identity, "weights": f"private:{secrets.token_hex(16)}"}
        return namespace_of(engine, model, private, {WARNING: warning})
    facts, copies = {**identity, "weights": content}, copies_remark([(weights.copy, content)])
    return Namespace(f"{engine}/weights/{digest(facts)}", copies | _fields(model, facts))


def namespace_of(
    engine: str, model: str, identity: Mapping[str, Any], remarks: Mapping[str, str] = {}
) -> Namespace:
    """Return the namespace of an identity that covers the weights too."""
    label = Path(model).name.encode("ascii", "replace").decode()[:24] or "model"
    return Namespace(
        f"{engine}/{label}/{digest(identity)}", {**remarks, **_fields(model, identity)}
    )


def _fields(model: str, identity: Mapping[str, Any]) -> dict[str, str]:
    fields = {MODEL: hub.display_name(model)}
    for name, value in identity.items():
        if isinstance(value, str | int | tuple):
            fields[name] = str(value)[:80]
        elif value is not None:
            fields[name] = short(value)
    return fields
