"""An engine's namespace: a digest of all that decides the bytes of its KV.

It begins with the fields of version 0.1, replaces those that kept identical weights apart, and adds
every setting that is not at its default. Each field is also recorded on the namespace, so that
`shmcache stats` can show why two engines differ.
"""

from __future__ import annotations

import re
import secrets
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import vllm
from vllm.config import VllmConfig
from vllm.v1.kv_cache_interface import KVCacheConfig

from shmcache._engine.remarks import MODEL
from shmcache.integrations._common import description, hub
from shmcache.integrations._common.namespaces import Namespace
from shmcache.integrations._common.settings import digest, pick, short
from shmcache.integrations.vllm._identity import released, settings
from shmcache.integrations.vllm._identity.messages import (
    AdapterAnswer,
    IdentityHandshake,
    LoadedWeights,
)
from shmcache.integrations.vllm._options import Options

#: Raise this with any change to how keys are made, or to the order of bytes in a chunk.
FORMAT = 2
# These differ only in how they read the same safetensors files.
_PLAIN_LOADERS = ("hf", "safetensors", "fastsafetensors", "instanttensor", "runai_streamer")


def page_fields(kv_config: KVCacheConfig, kv_caches: Mapping[str, torch.Tensor]) -> dict[str, str]:
    """Describe a worker's pages without the names of vLLM's classes, which change by version."""
    pages = []
    for group in map(released.GroupSpec.of, kv_config.kv_cache_groups):
        tensors = {name: kv_caches[name] for name in group.layers if name in kv_caches}
        forms = [[name, tensor.shape[1:], tensor.dtype] for name, tensor in tensors.items()]
        # The shape of a page says too little about any other kind than plain attention.
        details = [group.obstacles, group.layers] if group.obstacles else None
        latent = ["MLA" in type(spec).__name__ for spec in group.layers.values()]
        pages.append(
            [group.block_tokens, group.full, group.retained_tokens, forms, latent, details]
        )
    return {"pages": short(pages)}


class Naming:
    """Names the namespaces that an engine can come to have."""

    def __init__(
        self,
        config: VllmConfig,
        options: Options,
        handshakes: Sequence[IdentityHandshake],
        chunk_tokens: int,
        any_tensor_parallel: bool,
    ) -> None:
        self._config, self._options, self._handshakes = config, options, handshakes
        self._chunk_tokens, self._any_tensor_parallel = chunk_tokens, any_tensor_parallel
        self._secret = secrets.token_hex(16)
        self._model = {MODEL: hub.display_name(released.source_of(config.model_config))}
        self._adapter_settings = settings.changed_for_adapters(config)
        self._settings = settings.changed(config)
        for name in sorted({name for handshake in handshakes for name in handshake.variables}):
            values = {handshake.variables.get(name, "") for handshake in handshakes}
            self._settings[name] = ",".join(sorted(values))

    def released(self) -> Namespace:
        """Return the namespace of version 0.1. Quotas go by its name even if it is not read."""
        first, workers = self._handshakes[0], [h.released_fields for h in self._handshakes]
        # Engines that name different weights must not be linked, and so cleared, through it.
        weights = first.released_weights or (f"named:{self._options.weights_id}",)
        fields = self._released_fields(weights, workers)
        return Namespace(released.namespace_name(self._config, fields), self._model | fields)

    def may_read_released(self) -> bool:
        """Whether version 0.1 would have stored this engine's KV, and nothing else, there."""
        names = {handshake.released_weights for handshake in self._handshakes}
        served = all(handshake.released_could_serve for handshake in self._handshakes)
        at_defaults = self._settings.keys() <= settings.FILLED_IN
        return served and len(names) == 1 and all(names) and at_defaults

    def shared(self, weights: LoadedWeights) -> Namespace:
        fields = self._fields(weights.contents)
        kind = re.sub(r"[^\w.-]", "_", self._config.model_config.hf_config.model_type, flags=re.A)
        copies = description.copies_entry(zip(weights.copies, weights.contents, strict=True))
        return Namespace(
            f"vllm/{kind[:32] or 'model'}/{digest(fields)}", copies | self._model | fields
        )

    def private(self, variant: object = None) -> Namespace:
        """Return a namespace that no other engine has, and another for each `variant`."""
        fields = self._fields([f"private:{digest([self._secret, variant])}"])
        return Namespace(released.namespace_name(self._config, fields), self._model | fields)

    def adapter(self, lora: Any, weights: AdapterAnswer, *, is_released: bool) -> str:
        """Return what names an adapter in keys, or "" if it cannot use that namespace."""
        if is_released:
            usable = weights.released and not self._adapter_settings
            return released.adapter_name(self._config, lora, weights.released) if usable else ""
        lora_settings = pick(self._config.lora_config, released.LORA) | self._adapter_settings
        return short([weights.content, lora.is_3d_lora_weight, lora_settings])

    def _fields(self, weights: Sequence[str]) -> dict[str, str]:
        config = self._config
        workers = [h.released_fields | h.fields for h in self._handshakes]
        if self._any_tensor_parallel:
            workers = workers[:: config.parallel_config.tensor_parallel_size]
        fields = self._released_fields(weights, workers)
        fields["format"] = short(
            f"{FORMAT}, vllm {self._options.engine_version or vllm.__version__}"
        )
        fields["loader"] = short(_loader(config))
        if self._any_tensor_parallel:
            fields["parallel"] = f"tp=1 pp={config.parallel_config.pipeline_parallel_size}"
        return fields | {name: short(value) for name, value in self._settings.items()}

    def _released_fields(
        self, weights: Sequence[str], workers: Sequence[Mapping[str, str]]
    ) -> dict[str, str]:
        version = self._options.weights_version
        return released.engine_fields(self._config, weights, version, self._chunk_tokens, workers)


def _loader(config: VllmConfig) -> Any:
    loader = released.loader(config.load_config, config.model_config)
    return "auto" if loader in _PLAIN_LOADERS else loader
