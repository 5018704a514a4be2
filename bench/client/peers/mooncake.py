"""Mooncake Store: its master, one client that owns the memory, and its shared-memory clients."""

from __future__ import annotations

import ctypes
import dataclasses
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from bench.client import network, payload
from bench.client.payload import MIB
from bench.client.peers.base import Site, Store, site_with_packages
from bench.client.processes import Process
from bench.client.settings import Settings, Skipped


class Mooncake(Store):
    name = "Mooncake"
    makes_requests = True

    @classmethod
    @contextmanager
    def serve(cls, settings: Settings) -> Iterator[Site]:
        site = site_with_packages(settings, "mooncake-transfer-engine-non-cuda", None)
        if not network.is_isolated():
            raise Skipped("it listens on every address, and `unshare --net` is not allowed here")
        try:
            ctypes.CDLL("libibverbs.so.1")
        except OSError:
            raise Skipped("it needs libibverbs (Debian's libibverbs1)") from None
        programs = f"{site.env['PYTHONPATH']}/mooncake/mooncake_"
        master_port, port = network.free_port(), network.free_port()
        master = [f"{programs}master", "--rpc_address=127.0.0.1", f"--rpc_port={master_port}"]
        master += ["--metrics_host=127.0.0.1", "--rpc_thread_num=2"]
        owner = [f"{programs}client", "--host=127.0.0.1", f"--port={port}", "--protocol=tcp"]
        owner += [f"--master_server_address=127.0.0.1:{master_port}"]
        owner += ["--metadata_server=P2PHANDSHAKE", f"--global_segment_size={settings.capacity}"]
        with Process(master) as first:
            first.wait_for(master_port)
            # Within one machine it can copy with memcpy, in place of TCP.
            with Process(owner, {"MC_STORE_MEMCPY": "1"}) as second:
                second.wait_for(port)
                yield dataclasses.replace(site, address=f"127.0.0.1:{port}")

    def __init__(self, address: str, memory_bytes: int) -> None:
        from mooncake.store import MooncakeDistributedStore

        self.store = store = MooncakeDistributedStore()
        if store.setup_dummy(memory_bytes, 64 * MIB, address):
            raise RuntimeError("cannot reach Mooncake's client")
        start = store.alloc_from_mem_pool(memory_bytes)
        if store.register_buffer(start, memory_bytes):
            raise RuntimeError("cannot share memory with Mooncake's client")
        self.memory = np.ctypeslib.as_array((ctypes.c_uint8 * memory_bytes).from_address(start))
        self.memory[:] = 0

    def key(self, number: int) -> str:
        return payload.key(number).hex()[:32]

    def place(self, memory: np.ndarray) -> int:
        return memory.ctypes.data

    def clear(self) -> None:
        self.store.remove_all(True)

    def contains(self, keys: Iterable[str]) -> int:
        return sum(map(self.store.is_exist, keys))

    def lookup(self, prompts: Iterable[list[str]]) -> int:
        return sum(self.store.batch_is_exist(keys).count(1) for keys in prompts)

    def view(self, keys: Iterable[str]) -> int:
        return sum(memoryview(self.store.get_buffer(key)).cast("B")[0] for key in keys)

    def get(self, pairs: Iterable[Any]) -> int:
        return sum(self.store.get_into(key, place, self.size) > 0 for key, place in pairs)

    def put(self, pairs: Iterable[Any]) -> int:
        return sum(self.store.put_from(key, place, self.size) == 0 for key, place in pairs)

    def get_batch(self, batches: Iterable[Any]) -> int:
        get, size = self.store.batch_get_into, self.size
        return sum(get(keys, places, [size] * len(keys)).count(size) for keys, places in batches)

    def put_batch(self, batches: Iterable[Any]) -> int:
        put, size = self.store.batch_put_from, self.size
        return sum(put(keys, places, [size] * len(keys)).count(0) for keys, places in batches)
