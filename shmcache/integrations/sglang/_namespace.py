"""Works out a server's namespace, and moves to another when the server gets new weights."""

from __future__ import annotations

import re
import threading
import time
from collections.abc import Mapping
from typing import Any, NamedTuple

import sglang
from sglang.srt import runtime_context
from sglang.srt.mem_cache.hicache_storage import HiCacheStorageConfig

from shmcache._util.procfs import process_start
from shmcache.integrations._common import plugin
from shmcache.integrations._common.connection import Connection
from shmcache.integrations._common.options import PREFIX, read_options
from shmcache.integrations._common.settings import digest
from shmcache.integrations._common.weights import Weights, identify_weights, in_background
from shmcache.integrations.sglang import _settings

PARSERS = plugin.PARSERS

_FORMAT_VERSION = 1
# The scheduler sends no work while it loads weights, but what it sent before may run this late.
_LATE_CALL_NANOSECONDS = 5 * 10**9
_LOADED_FROM_ELSEWHERE = ("dummy", "remote", "remote_instance")
_UNNAMED = Weights.unknown("it was given new weights without a new weight_version")


class _Loaded(NamedTuple):
    """What SGLang records of the weights in this process."""

    path: str
    #: How often they were replaced from files. The path alone may stay the same.
    reloads: int
    version: str


class ServerNamespace:
    """Gives the connection for the weights that the server has now. Threads may share it."""

    def __init__(self, config: HiCacheStorageConfig) -> None:
        self._config = config
        where = "--hicache-storage-backend-extra-config"
        self._options = read_options(config.extra_config, PARSERS, where=where, prefix=PREFIX)
        self._lock = threading.Lock()
        self._seen_at = time.time_ns()
        self._loaded = _loaded()
        self._settings = _settings.changed_settings() if self._loaded else {}
        # A backend can be attached to a server that read its files long ago.
        self._weights = self._identify_model(process_start())
        if self._loaded and self._loaded.reloads:
            launch = runtime_context.get_server_args()
            if self._name_would_cover_new_weights(
                _Loaded(launch.model_path, 0, launch.weight_version)
            ):
                self._weights = _UNNAMED
        self._other_files = _identify_other_files(self._settings) if self._loaded else {}
        self._connection = self._connect()

    def connection(self) -> Connection:
        with self._lock:
            now, before, self._loaded = time.time_ns(), self._loaded, _loaded()
            if self._loaded != before:
                self._connection.close()  # From here on it misses, even if the next steps fail.
                self._weights = self._updated_weights(before)
                self._connection = self._connect()
            self._seen_at = now
            return self._connection

    def close(self) -> None:
        self._connection.close()

    def _updated_weights(self, before: _Loaded | None) -> Weights:
        if before and self._loaded:
            if self._name_would_cover_new_weights(before):
                return _UNNAMED
            if self._loaded.reloads == before.reloads and self._weights is not _UNNAMED:
                return self._weights
        return self._identify_model(self._seen_at - _LATE_CALL_NANOSECONDS)

    def _name_would_cover_new_weights(self, before: _Loaded) -> bool:
        """Return whether the operator's name for the old weights would stand for the new too."""
        now = self._loaded
        if now is None or now.version != before.version:
            return False
        if self._options.get("weights_id"):
            return True
        return bool(self._options.get("weights_version")) and now.path == before.path

    def _model_path(self) -> str:
        # SGLang's `model_name` is the served name, which two different models may share.
        return self._loaded.path if self._loaded else self._config.model_name or ""

    def _identify_model(self, loaded_after: int | None) -> Weights:
        model = runtime_context.get_model() if self._loaded else None
        reason = ""
        if model and (
            model.load_format in _LOADED_FROM_ELSEWHERE or model.weight_cache_mode != "off"
        ):
            reason = "it did not read its weights from the model's files"
        return plugin.model_weights(
            self._options,
            self._model_path(),
            loaded_after=loaded_after,
            revision=model and model.revision,
            cache_dir=model and model.download_dir,
            unknown_because=reason,
        )

    def _connect(self) -> Connection:
        common = {
            "format": _FORMAT_VERSION,
            "sglang": sglang.__version__,
            # The pointer and the tensor calls order a page's bytes differently.
            "pointers": bool((self._config.extra_config or {}).get("interface_v1")),
        }
        settings = {
            name: _without_secrets(value)
            for name, value in self._settings.items()
            if name not in self._other_files
        }
        version = self._loaded and self._loaded.version
        # SGLang appends the page format and the logical KV dtype to the served name.
        served = runtime_context.get_serving().served_model_name if self._loaded else None
        settings["pages"] = (self._config.model_name or "").removeprefix(served or "")
        identity = {**common, "weight_version": version, **settings}
        weights = _combine(self._weights, self._other_files)
        return plugin.connect("sglang", self._model_path(), identity, weights, self._options)


def _loaded() -> _Loaded | None:
    """Return None outside a server."""
    try:
        version = runtime_context.get_serving().weight_version
    except ValueError:
        return None
    changes = runtime_context.get_context().overrides_log()
    reloads = sum("model_path" in fields for _, fields in changes)
    return _Loaded(runtime_context.get_model().model_path, reloads, version)


def _identify_other_files(settings: Mapping[str, Any]) -> dict[str, Weights]:
    """Identify the adapters, the draft model, and every other file that a setting names.

    SGLang's keys name an adapter from `--lora-paths` by its name and path, and cannot be told from
    the base model's keys, so the content of the adapters has to be part of the namespace. One that
    is loaded later gets a random id, and so shares with nobody.
    """
    started, spec = process_start(), runtime_context.get_spec()
    found = {
        name: identify_weights(path, loaded_after=started, needs_weights=False)
        for name, path in settings.items()
        if name.lower().endswith(("_path", "_file")) and isinstance(path, str)
    }
    for adapter in runtime_context.get_lora().lora_paths or ():
        # Before SGLang has parsed them, they are strings of the form path or name=path.
        name = getattr(adapter, "lora_id", str(adapter))
        path = getattr(adapter, "lora_path", name.split("=", 1)[-1])
        found[f"adapter {name}"] = identify_weights(path, loaded_after=started, adapter=True)
    # A draft without a checkpoint of its own is part of the model's.
    if spec.speculative_draft_model_path not in (None, runtime_context.get_model().model_path):
        found["draft"] = identify_weights(
            spec.speculative_draft_model_path,
            revision=spec.speculative_draft_model_revision,
            loaded_after=started,
        )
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
