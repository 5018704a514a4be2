"""LMCache's server in its shared-memory mode, which is its fastest without a GPU.

Its keys are tokens, which it hashes. A chunk here has one token, to spare it most of that.
"""

from __future__ import annotations

import ctypes
import itertools
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from bench.client import network
from bench.client.payload import GIB
from bench.client.peers.base import Site
from bench.client.peers.lmcache_local import TensorStore, lmcache_site
from bench.client.processes import Process
from bench.client.settings import Settings

_TIMEOUT = 60.0


class LMCacheServer(TensorStore):
    name = "LMCache server"
    makes_requests = True

    @classmethod
    @contextmanager
    def serve(cls, settings: Settings) -> Iterator[Site]:
        port, memory = network.free_port(), f"bench-{os.getpid()}-lmcache"
        site = lmcache_site(settings, port)
        command = [site.python, settings.installed / "lmcache" / "bin" / "lmcache", "server"]
        command += ["--host", "127.0.0.1", "--port", port, "--chunk-size", 1]
        command += ["--http-host", "127.0.0.1", "--http-port", network.free_port()]
        command += ["--l1-size-gb", settings.capacity / GIB, "--no-l1-use-lazy"]
        command += ["--eviction-policy", "LRU", "--disable-observability"]
        command += ["--supported-transfer-mode", "engine_driven", "--shm-name", memory]
        try:
            with Process(command, site.env) as server:
                server.wait_for(port)
                yield site
        finally:
            for left in Path("/dev/shm").glob(f"*{memory}"):
                left.unlink()

    def __init__(self, port: int, memory_bytes: int) -> None:
        import zmq
        from lmcache.v1.multiprocess import custom_types
        from lmcache.v1.multiprocess.transport.factory import RequestClientFactory

        super().__init__(port, memory_bytes)
        self.types = custom_types
        self.server = RequestClientFactory.create(f"tcp://127.0.0.1:{port}", context=zmq.Context())
        self.requests = itertools.count(os.getpid() << 32)
        self.context: Any = None

    def expect(self, size: int) -> None:
        from lmcache.v1.multiprocess.transfer_context.shm import EngineDrivenContextShm

        super().expect(size)
        self.model, self.instance = f"model-{size}", os.getpid() << 32 | size
        layout = self.types.RegisterEngineDrivenContextPayload(
            self.instance, self.model, 1, 1, 1, size, "uint8", use_mla=True
        )
        pool = self.server.register_kv_cache_engine_driven_context(layout).result(_TIMEOUT)
        self.context = self.context or EngineDrivenContextShm(
            None, self.server, _TIMEOUT, pool.shm_name, pool.pool_size
        )

    def key(self, number: int) -> Any:
        return self.keys([number])

    def keys(self, numbers: Sequence[int]) -> Any:
        request = self.types.IPCCacheServerKey.from_token_ids(
            self.model, 1, 0, list(numbers), 0, len(numbers), str(next(self.requests))
        )
        return request, request.no_worker_id_version()

    def clear(self) -> None:
        self.server.clear(True).result(_TIMEOUT)

    def _lock(self, request: Any) -> int:
        """A lookup locks what it finds, and a read must follow one."""
        self.server.lookup(request, 1).result(_TIMEOUT)
        return self.server.wait_prefetch_status(request.request_id, _TIMEOUT).result(_TIMEOUT)

    def lookup(self, prompts: Iterable[Any]) -> int:
        # The locks stay until `clear`, which spares it the request that would free them.
        return sum(self._lock(lookup) for _, lookup in prompts)

    contains = lookup

    def view(self, keys: Iterable[Any]) -> int:
        total = 0
        for request, lookup in keys:
            self._lock(lookup)
            (chunk,) = self.context.prepare_retrieve(request, self.instance)
            total += ctypes.c_uint8.from_address(chunk.data_ptr()).value
            self.context.commit_retrieve(request, self.instance)
        return total

    def get(self, pairs: Iterable[Any]) -> int:
        return self.get_batch((key, [place]) for key, place in pairs)

    def put(self, pairs: Iterable[Any]) -> int:
        return self.put_batch((key, [place]) for key, place in pairs)

    def get_batch(self, batches: Iterable[Any]) -> int:
        copied = 0
        for (request, lookup), places in batches:
            self._lock(lookup)
            chunks = self.context.prepare_retrieve(request, self.instance)
            for place, chunk in zip(places, chunks, strict=True):
                self.copy(place, chunk.view(-1))
            copied += len(chunks) * self.context.commit_retrieve(request, self.instance)
        return copied

    def put_batch(self, batches: Iterable[Any]) -> int:
        copied = 0
        for (request, _), places in batches:
            chunks, positions = self.context.prepare_store(request, self.instance)
            for chunk, position in zip(chunks, positions, strict=True):
                self.copy(chunk, places[position])
            if chunks and self.context.commit_store(request, self.instance, chunks):
                copied += len(chunks)
        return copied
