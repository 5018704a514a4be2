"""Works out a server's namespace, and moves to another when the server gets new weights."""

from __future__ import annotations

import contextlib
import re
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import sglang

from shmcache._client.engine import EngineClient
from shmcache._util.procfs import process_start
from shmcache.integrations._common import plugin
from shmcache.integrations._common.connection import Connection, Namespace, logger
from shmcache.integrations._common.files import UnknownWeights
from shmcache.integrations._common.outcomes import Outcomes
from shmcache.integrations._common.settings import digest, plain
from shmcache.integrations._common.weights import (
    Weights,
    identify_weights,
    in_background,
    named_weights,
)
from shmcache.integrations.sglang import _internals, _misses, _scheduler, _settings, _tenants
from shmcache.integrations.sglang._internals import Admitted, Launch
from shmcache.integrations.sglang._scheduler import ORIGINAL

T = TypeVar("T")

PARSERS = plugin.PARSERS

_FORMAT_VERSION = 1


class ServerNamespace:
    """The place in the pool for the KV of the weights that the server has now.

    The original weights have the namespace of their files. All others share a second one, and
    their keys name them, since a namespace for each update would crowd the pool's table.

    Args:
        options: The parsed `PARSERS`.
        pages: What else decides the bytes of a chunk, given the name under which it is served.
        on_attach: Is called with each new client of the pool.
    """

    def __init__(
        self,
        options: Mapping[str, Any],
        pages: Callable[[str], Mapping[str, Any]],
        on_attach: Callable[[EngineClient], None] = lambda client: None,
    ) -> None:
        pool, size = options.get("pool"), options.get("size")
        self.connection = Connection(pool, "sglang", size=size, on_attach=on_attach)
        #: What keeps this rank's pages of KV apart from all others in the namespace.
        self.kv_prefix = ""
        #: This is None outside a scheduler, where there are no weights that could change.
        self.followed: _scheduler.Followed | None = None
        self._weights: str | None = None
        self._namespaces: dict[bool, Namespace | None] = {}
        self._lock = threading.Lock()
        try:
            _internals.check(scheduling=False)
            if _internals.is_in_scheduler():
                self.followed = _scheduler.follow()
            self._name_namespaces(options, pages)
        except Exception as error:  # A miss is always safe.
            reason = _scheduler.explain(error)
            logger.warning("shmcache: this server runs without the pool, because %s", reason)
            return
        if self.followed:
            self.followed.backends.append(self)
            _tenants.purges = self.connection.purges
        self.use_weights(self.followed.shared_as if self.followed else ORIGINAL)

    @property
    def is_sharing(self) -> bool:
        return self._weights is not None

    def attempt(
        self,
        prefix: str,
        hashes: Sequence[str],
        work: Callable[[EngineClient, list[bytes]], T],
        miss: T,
    ) -> T:
        """Return `work(client, keys)` for the pages with these hashes, or else `miss`."""
        if (weights := self._weights) is None:
            return miss
        keys = [f"{weights}{prefix}{one}".encode() for one in hashes]
        return self.connection.attempt(lambda client: work(client, keys), miss)

    def use_weights(self, name: str | None) -> None:
        with self._lock:
            self._weights = None
            if name is not None:
                self.connection.use(self._namespaces.get(name == ORIGINAL))
            self._weights = name

    def count(self, request: Admitted, token_seconds: float) -> None:
        """Count the request as the vLLM connector does: only what the server's caches missed."""
        outcomes = Outcomes(request.local, len(request.tokens))
        outcomes.until(request.local + request.served, "served")
        if not self.is_sharing:
            outcomes.until(outcomes.end, "skipped")

        def report(client: EngineClient) -> None:
            if (weights := self._weights) is not None:
                _misses.explain(client, f"{weights}{self.kv_prefix}", request, outcomes)
            missed, counts = outcomes.missed, outcomes.counts
            client.report_request(missed=missed, token_seconds=token_seconds, **counts)

        self.connection.attempt(report, None)

    def report_speed(self, token_seconds: float) -> None:
        self.connection.attempt(lambda client: client.report_speed(token_seconds), None)

    def close(self) -> None:
        if self.followed and self in self.followed.backends:
            self.followed.backends.remove(self)
        self.connection.close()

    def _name_namespaces(
        self, options: Mapping[str, Any], pages: Callable[[str], Mapping[str, Any]]
    ) -> None:
        launch, settings = _internals.launch(), _settings.changed_settings()
        others = _identify_other_files(launch, settings)
        identity = {"format": _FORMAT_VERSION, "sglang": sglang.__version__}
        identity |= {k: _without_secrets(v) for k, v in settings.items() if k not in others}
        identity |= pages(launch.served_name)
        elsewhere = "it did not read its weights from the model's files"
        files = plugin.model_weights(
            options,
            launch.model_path,
            loaded_after=process_start(),
            revision=launch.revision,
            cache_dir=launch.download_dir,
            unknown_because="" if launch.reads_model_files else elsewhere,
        )
        original = identity | {"weight_version": launch.weight_version}
        self._name(True, launch, original, _combine(files, others))
        if self.followed:
            config = digest(plain(_internals.model_config(self.followed.scheduler)))
            updated = identity | {"config": config, "version": options.get("weights_version")}
            self._name(False, launch, updated, _combine(named_weights("updated"), others))

    def _name(
        self, is_original: bool, launch: Launch, identity: Mapping[str, Any], weights: Weights
    ) -> None:
        def name() -> None:
            namespace = plugin.namespace_when_hashed("sglang", launch.model_path, identity, weights)
            with self._lock:
                self._namespaces[is_original] = namespace
                if self._weights is not None and is_original == (self._weights == ORIGINAL):
                    self.connection.use(namespace)

        with contextlib.suppress(UnknownWeights):
            weights.content(weights.start_up_wait())
        weights.when_known(name)


def _identify_other_files(launch: Launch, settings: Mapping[str, Any]) -> dict[str, Weights]:
    """Identify the adapters, the draft model, and every other file that a setting names.

    SGLang's keys name an adapter from `--lora-paths` by its name and path, and cannot be told from
    the base model's keys, so the content of the adapters has to be part of the namespace. One that
    is loaded later gets a random id, and so shares with nobody.
    """
    started = process_start()
    found = {
        name: identify_weights(path, loaded_after=started, needs_weights=False)
        for name, path in settings.items()
        if name.lower().endswith(("_path", "_file")) and isinstance(path, str)
    }
    for name, path in launch.adapters.items():
        found[f"adapter {name}"] = identify_weights(path, loaded_after=started, adapter=True)
    if launch.draft:
        path, revision = launch.draft
        found["draft"] = identify_weights(path, revision=revision, loaded_after=started)
    return found


def _combine(model: Weights, others: Mapping[str, Weights]) -> Weights:
    """Return one identity for all the files, which is unknown if any of theirs is."""
    if not others:
        return model
    parts = {"model": model, **others}
    content = in_background(
        lambda: digest({name: part.content(threading.TIMEOUT_MAX) for name, part in parts.items()})
    )
    return Weights(content, size=sum(part.size for part in parts.values()))


def _without_secrets(value: object) -> object:
    """Hash all but a plain word or number, since anyone who can run `stats` may read a setting."""
    return value if re.fullmatch(r"[\w.-]{1,24}", str(value)) else f"#{digest(value)}"
