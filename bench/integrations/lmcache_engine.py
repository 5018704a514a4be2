"""A real LMCache engine on a machine with no GPU: a host tensor stands in for the GPU's KV."""

from __future__ import annotations

import importlib
import importlib.util
import os
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import torch

os.environ.update(LMCACHE_TRACK_USAGE="false", DO_NOT_TRACK="1")
os.environ.setdefault("LMCACHE_LOG_LEVEL", "ERROR")


def module(name: str) -> ModuleType:
    """A module of LMCache's in-process engine, which moved in 0.5.7."""
    moved = importlib.util.find_spec("lmcache.inprocess") is not None
    return importlib.import_module(
        f"lmcache.inprocess.v1.{name}" if moved else f"lmcache.v1.{name}"
    )


class HostConnector:
    """LMCache's GPU connector, for KV of shape [2 or 1, layers, tokens, hidden] passed as `kv`."""

    def batched_from_gpu(
        self, objs: Sequence[Any], starts: Sequence[int], ends: Sequence[int], **request: Any
    ) -> None:
        for memory, start, end in zip(objs, starts, ends, strict=True):
            memory.tensor.copy_(request["kv"][:, :, start:end])

    def batched_to_gpu(
        self, objs: Sequence[Any], starts: Sequence[int], ends: Sequence[int], **request: Any
    ) -> None:
        for memory, start, end in zip(objs, starts, ends, strict=True):
            request["kv"][:, :, start:end].copy_(memory.tensor)


@contextmanager
def running_engine(config: Any, *, lookup_server: Any = None, **model: Any) -> Iterator[Any]:
    """Start an engine for a small model; `model` overrides fields of its `LMCacheMetadata`."""
    fields = {
        "model_name": "example/model",
        "world_size": 1,
        "local_world_size": 1,
        "worker_id": 0,
        "local_worker_id": 0,
        "kv_dtype": torch.bfloat16,
        "kv_shape": (4, 2, config.chunk_size, 2, 64),
        "chunk_size": config.chunk_size,
        "role": "worker",
    }
    metadata = module("metadata").LMCacheMetadata(**{**fields, **model})
    builder, name = module("cache_engine").LMCacheEngineBuilder, uuid.uuid4().hex
    engine = builder.get_or_create(name, config, metadata, HostConnector(), None, None)
    try:
        engine.post_init(async_lookup_server=lookup_server)
        yield engine
    finally:
        builder.destroy(name)
