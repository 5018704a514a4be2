"""Tells one set of weights from another: a model's for the namespace, an adapter's for keys."""

from __future__ import annotations

import os
import secrets
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from vllm.model_executor.model_loader.reload.layerwise import LAYERWISE_INFO

from shmcache.integrations._common.identity import (
    ADAPTER_READ_LIMIT,
    HUB_HASH,
    MODEL_READ_LIMIT,
    File,
    digest_files,
    hub_snapshot,
    list_files,
)


class UnknownWeights(Exception):
    """The weights in the engine cannot be identified. The message says why."""


def identify_model(model_config: Any, *, started_ns: int, vouched: bool) -> str:
    """`vouched`: the user has set `weights_version`, which stands in for weights out of reach."""
    source = model_config.model_weights or model_config.model
    if os.path.exists(source):
        try:
            files = list_files(Path(source))
            digest = digest_files(files, MODEL_READ_LIMIT)
            # A change after the engine began may have come before it read the file, or after.
            changed = [file.name for file in list_files(Path(source)) if file.changed > started_ns]
        except (OSError, ValueError) as error:
            raise UnknownWeights(f"its files cannot be read ({error})") from error
        if changed:
            raise UnknownWeights(f"{changed[0]} changed while it started; restart it")
        return f"files:{digest[:32]}"
    if not model_config.model_weights:
        revision = model_config.revision
        commit = str(getattr(revision, "resolved", revision))
        if HUB_HASH.fullmatch(commit):
            return f"commit:{commit}"
        if snapshot := hub_snapshot(source, "config.json", revision):
            return f"commit:{snapshot.name}"
    if not vouched:
        raise UnknownWeights(
            "its weights are neither local files nor a Hub commit; "
            "name them with weights_version in kv_connector_extra_config"
        )
    return f"source:{source}@{model_config.revision}"


class ReloadWatch:
    """Notices `reload_weights`, of which vLLM does not tell a connector."""

    def __init__(self, layers: Iterable[Any]) -> None:
        # A reload leaves every layer of the model with a new list here.
        self._info = next((LAYERWISE_INFO[one] for one in layers if one in LAYERWISE_INFO), None)
        self._seen = self._info and self._info.loaded_weights

    def reloaded(self) -> bool:
        return self._info is not None and self._info.loaded_weights is not self._seen


class Adapters:
    """Identifies LoRA adapters by their files, where vLLM knows only a name, path and number."""

    def __init__(self, started_ns: int) -> None:
        self._started_ns, self._engine = started_ns, secrets.token_hex(16)
        self._known: dict[int, tuple[list[File], str | None]] = {}
        self._digests: dict[tuple[str, str], str | None] = {}

    def identify(self, lora: Any) -> str | None:
        """A name for the weights that the workers use, or None if there can be none."""
        files, digest = self._read(lora)
        # Workers keep an adapter by its number and may read it again at any time. Once a number
        # has stood for two sets of weights, nobody can say which of them a request gets.
        if self._known.get(lora.lora_int_id, (files, digest))[1] != digest:
            digest = None
        if files or lora.lora_int_id in self._known:
            self._known[lora.lora_int_id] = files, digest
            if self._digests.setdefault((lora.lora_name, lora.lora_path), digest) != digest:
                self._digests[lora.lora_name, lora.lora_path] = None
        if digest and any(file.changed > self._started_ns for file in files):
            # Workers may have read the adapter before this change, and ahead of its first request.
            return f"{digest}/{self._engine}/{lora.lora_int_id}"
        return digest

    def was_replaced(self, lora: Any) -> bool:
        """Whether vLLM's own prefix cache may hold KV from older weights under this name."""
        return self._digests.get((lora.lora_name, lora.lora_path)) is None

    def _read(self, lora: Any) -> tuple[list[File], str | None]:
        root: Path | None = Path(os.path.expanduser(lora.lora_path))
        try:
            if root and not root.exists():
                root = hub_snapshot(lora.lora_path, "adapter_config.json")
            files = list_files(root) if root else []
            known_files, digest = self._known.get(lora.lora_int_id, ([], None))
            if files != known_files:
                digest = digest_files(files, ADAPTER_READ_LIMIT) if files else None
        except (OSError, ValueError):
            return [], None
        return files, digest
