"""What the LMCache, SGLang and transformers integrations have in common."""

from __future__ import annotations

import hashlib
import json
import logging
import os
import secrets
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent import futures
from pathlib import Path
from typing import Any, TypeVar

from shmcache import Cache
from shmcache._engine.pool import Key
from shmcache.integrations._common.connection import ReconnectingCache
from shmcache.integrations._common.identity import (
    MODEL_READ_LIMIT,
    digest_files,
    hub_snapshot,
    list_files,
)

T = TypeVar("T")

logger = logging.getLogger("shmcache")

_OPTION_PREFIX = "shmcache."
_NOTE_CHARACTERS = 80


class Connection:
    """A link to the namespace that `identity` decides, on which any fault is a miss.

    `identity` holds all that decides the stored bytes, the format's version included.
    """

    def __init__(
        self,
        engine: str,
        model: str,
        identity: Mapping[str, Any],
        pool: str | None,
        size: int | str | None,
    ) -> None:
        label = Path(model).name.encode("ascii", "replace").decode()[:24] or "model"
        self.namespace = f"{engine}/{label}/{digest(identity)}"
        notes = {
            name: str(value)[:_NOTE_CHARACTERS]
            for name, value in identity.items()
            if isinstance(value, str | int | tuple)
        }
        self._link = ReconnectingCache(pool, self.namespace, engine, size=size, fields=notes)

    def attempt(self, work: Callable[[Cache], T], miss: T) -> T:
        """Return `work(cache)`, or `miss` if there is no pool or the pool fails."""
        return self._link.attempt(work, miss)

    def lookup(self, keys: Sequence[Key], *, wait: float, lease: float = 0.0) -> int:
        """How many leading keys are present, once the lower tiers have had up to `wait` seconds.

        What they bring later is there for the next request.
        """

        def lookup(cache: Cache) -> int:
            futures.wait([cache.prefetch(keys)], wait)
            return cache.lookup(keys, lease=lease)

        return self.attempt(lookup, 0)

    def warn_once(self, kind: object, message: str) -> None:
        self._link.warn_once(kind, message)

    def close(self) -> None:
        self._link.close()


def digest(facts: object) -> str:
    """A name for `facts` that is the same in every process."""
    text = json.dumps(facts, sort_keys=True, default=str)
    return hashlib.sha256(text.encode()).hexdigest()[:24]


def read_options(extra_config: Mapping[str, Any] | None, known: Collection[str]) -> dict[str, Any]:
    """Pick the `shmcache.NAME` keys out of an engine's configuration."""
    names = {_OPTION_PREFIX + name: name for name in known}
    options = {}
    for key, value in (extra_config or {}).items():
        if key in names:
            options[names[key]] = value
        elif str(key).strip().lower().startswith("shmcache"):
            raise ValueError(f"unknown option {key}; the options are {', '.join(names)}")
    return options


def weights_identity(model: str, revision: str | None, *, read_after: int | None) -> str | None:
    """A name for the weights at a path or in the Hub's cache; None if they are elsewhere.

    The engine read them at some time after `read_after`. A file that has changed since then may
    not be the one that it read, so such weights get a name that no other process has.
    """
    if not os.path.exists(model):
        if snapshot := hub_snapshot(model, "config.json", revision):
            return snapshot.name
        logger.warning(
            "shmcache: the weights of %s are neither local files nor a Hub commit, so only that "
            "name keeps their KV apart; set shmcache.weights_version, and change it with them",
            model,
        )
        return None
    identity = digest_files(list_files(Path(model)), MODEL_READ_LIMIT)[:32]
    for file in list_files(Path(model)):
        if read_after is not None and file.changed > read_after:
            logger.warning(
                "shmcache: this process shares KV with no other, because %s changed after it "
                "started; restart it, or set shmcache.weights_version",
                str(file.path),
            )
            return f"private:{secrets.token_hex(16)}"
    return identity
