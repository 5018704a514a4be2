"""Identifies the weights that a worker loaded at start-up: the model's, and a drafter's."""

from __future__ import annotations

import dataclasses
import os
import re
from typing import Any

from vllm.config import VllmConfig

from shmcache.integrations._common.description import known_copies
from shmcache.integrations._common.files import UnknownWeights
from shmcache.integrations._common.weights import Weights, identify_weights, named_weights
from shmcache.integrations.vllm._identity.messages import LoadedWeights
from shmcache.integrations.vllm._identity.released import draft_model, source_of
from shmcache.integrations.vllm._options import Options


class ModelWeights:
    def __init__(self, config: VllmConfig, options: Options) -> None:
        self._config, self._options = config, options
        self._known = {} if options.weights_id else known_copies(options.pool)
        self._parts = [self._identify(config.model_config, config.load_config)]
        if draft := draft_model(config):
            load = config.speculative_config.draft_load_config or config.load_config
            self._parts.append(self._identify(draft, load))

    def released(self) -> tuple[str, ...]:
        """Return what shmcache 0.1 called these weights, or nothing if it had no safe name."""
        names = tuple(part.released or "" for part in self._parts)
        return names if all(names) else ()

    def loaded(self, *, at_start_up: bool = False) -> LoadedWeights | None:
        """Return the weights' identity, or None while they are being hashed."""
        contents = []
        for part in self._parts:
            try:
                content = part.content(part.start_up_wait() if at_start_up else 0.0)
            except UnknownWeights as reason:
                return LoadedWeights(problem=str(reason))
            if content is None:
                return None
            contents.append(content)
        return LoadedWeights(tuple(contents), tuple(part.copy for part in self._parts))

    def _identify(self, model: Any, load: Any) -> Weights:
        config, options, source = self._config, self._options, source_of(model)
        if config.weight_transfer_config is not None:
            return Weights.unknown("its weights can be replaced while it runs")
        if options.weights_id and source == source_of(config.model_config):
            return named_weights(options.weights_id)
        weights = identify_weights(
            source,
            revision=None if model.model_weights else model.revision,
            loaded_after=_started_ns(config),
            cache_dir=load.download_dir,
            known=self._known,
            needs_weights=load.load_format not in ("dummy", "tensorizer"),
        )
        is_local = os.path.exists(source)
        if weights.released:
            kind = "files" if is_local else "commit"
            return dataclasses.replace(weights, released=f"{kind}:{weights.released}")
        if weights.out_of_reach and (options.weights_version or options.weights_id):
            name = f"source:{source}@{model.revision}"
            return named_weights(name + options.weights_id, released=name)
        return weights


def _started_ns(config: VllmConfig) -> int:
    """vLLM names an instance by the time of its start, which is before it reads any weights."""
    return int(re.findall(r"\d+", config.instance_id)[0])
