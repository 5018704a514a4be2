"""LMCache's CPU backend, inside one process. It shares nothing, so the writer also reads."""

from __future__ import annotations

import ctypes
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from bench.client import payload
from bench.client.payload import GIB, MIB
from bench.client.peers.base import Site, Store, version_in
from bench.client.settings import Settings


def lmcache_site(settings: Settings, address: Any) -> Site:
    home = settings.installed / "lmcache"
    version = version_in(next(home.glob("lib/python*/site-packages"), home), "lmcache")
    # The setting gives torch's memory, and so LMCache's, huge pages.
    return Site(address, version, home / "bin" / "python", {"THP_MEM_ALLOC_ENABLE": "1"})


class TensorStore(Store):
    """LMCache hands out tensors, and leaves the copy to its caller."""

    def expect(self, size: int) -> None:
        import torch

        def memcpy(to: torch.Tensor, source: torch.Tensor) -> None:
            ctypes.memmove(to.data_ptr(), source.data_ptr(), size)

        # torch copies on every CPU, which pays for a large value.
        self.size, self.copy = size, torch.Tensor.copy_ if size >= MIB else memcpy

    def place(self, memory: np.ndarray) -> Any:
        import torch

        return torch.from_numpy(memory)


class LMCacheLocal(TensorStore):
    name = "LMCache in-process"
    shared = False

    @classmethod
    @contextmanager
    def serve(cls, settings: Settings) -> Iterator[Site]:
        yield lmcache_site(settings, settings.capacity)

    def __init__(self, capacity: int, memory_bytes: int) -> None:
        import torch
        from lmcache.utils import CacheEngineKey
        from lmcache.v1.config import LMCacheEngineConfig
        from lmcache.v1.memory_allocators.mixed_memory_allocator import MixedMemoryAllocator
        from lmcache.v1.storage_backend.local_cpu_backend import LocalCPUBackend

        super().__init__(capacity, memory_bytes)
        self.torch, self.key_type = torch, CacheEngineKey
        config = LMCacheEngineConfig.from_defaults(max_local_cpu_size=capacity / GIB)
        self.backend = LocalCPUBackend(config, memory_allocator=MixedMemoryAllocator(capacity))

    def key(self, number: int) -> Any:
        chunk_hash = int.from_bytes(payload.key(number)[:8], "little")
        return self.key_type("model", 1, 0, chunk_hash, self.torch.uint8)

    def clear(self) -> None:
        self.backend.batched_remove(self.backend.get_keys())

    def contains(self, keys: Iterable[Any]) -> int:
        return sum(map(self.backend.contains, keys))

    def lookup(self, prompts: Iterable[Any]) -> int:
        return sum(map(self.backend.batched_contains, prompts))

    def view(self, keys: Iterable[Any]) -> int:
        get, byte_at, total = self.backend.get_blocking, ctypes.c_uint8.from_address, 0
        for key in keys:
            chunk = get(key)
            total += byte_at(chunk.data_ptr).value
            chunk.ref_count_down()
        return total

    def get(self, pairs: Iterable[Any]) -> int:
        get, copy, copied = self.backend.get_blocking, self.copy, 0
        for key, place in pairs:
            chunk = get(key)
            copy(place, chunk.raw_data)
            chunk.ref_count_down()
            copied += 1
        return copied

    def put(self, pairs: Iterable[Any]) -> int:
        backend, shape, copied = self.backend, self.torch.Size([self.size]), 0
        for key, place in pairs:
            chunk = backend.allocate(shape, self.torch.uint8)
            self.copy(chunk.raw_data, place)
            backend.submit_put_task(key, chunk)
            chunk.ref_count_down()
            copied += 1
        return copied

    def put_batch(self, batches: Iterable[Any]) -> int:
        backend, shape, copied = self.backend, self.torch.Size([self.size]), 0
        for keys, places in batches:
            chunks = backend.batched_allocate(shape, self.torch.uint8, len(keys))
            for chunk, place in zip(chunks, places, strict=True):
                self.copy(chunk.raw_data, place)
            backend.batched_submit_put_task(keys, chunks)
            for chunk in chunks:
                chunk.ref_count_down()
            copied += len(chunks)
        return copied
