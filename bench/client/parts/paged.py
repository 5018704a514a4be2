"""Paged KV in scattered blocks, beside contiguous values of the same size"""

from __future__ import annotations

import importlib.util
import time
from collections.abc import Iterator
from functools import partial

import numpy as np

from bench.client import payload
from bench.client.payload import KIB, WrongBytes
from bench.client.peers.shm import new_pool
from bench.client.processes import Worker
from bench.client.results import Results
from bench.client.settings import Settings, Skipped
from bench.client.timing import Figure, Round, alternate, throughput

#: Layers, and the bytes of a page: 16 tokens of K and V, in bfloat16.
MODELS = {"Llama-3.1-8B": (32, 64 * KIB), "Llama-3.1-70B, one rank of 8": (80, 8 * KIB)}
LAYOUTS = "scattered", "contiguous"
CHUNK_BLOCKS = 16


class Engine:
    """An engine's KV, which it saves or loads one prompt at a time."""

    def __init__(self, pool: str, settings: Settings, layers: int, page: int, seed: int) -> None:
        import torch

        from shmcache._client.engine import EngineClient
        from shmcache._transfer.copier import open_copier
        from shmcache._transfer.pages import PagedKV

        self.cache, self.page = EngineClient.open(pool, "default", "bench"), page
        self.chunks = settings.round_bytes // (CHUNK_BLOCKS * layers * page)  # in a prompt
        blocks = settings.rounds * self.chunks * CHUNK_BLOCKS
        memory = payload.allocate(layers * blocks * page)
        self.pages = memory.reshape(layers, blocks, page)
        self.rows = memory.reshape(settings.rounds, self.chunks, -1)
        kv = PagedKV(list(torch.from_numpy(self.pages).view(torch.bfloat16)))
        self.copier = open_copier([kv])
        order = np.random.default_rng(seed).permutation(blocks)
        self.tables = order.reshape(settings.rounds, self.chunks, CHUNK_BLOCKS)
        self.scratch = payload.allocate(self.rows[0].nbytes)

    def copy(self, operation: str, layout: str, prompt: int) -> Round:
        """A chunk's pages have consecutive numbers, so either layout can load what one saved."""
        count = self.scratch.nbytes // self.page
        numbers = range(prompt * count, (prompt + 1) * count)
        keys = [payload.key(prompt * self.chunks + chunk) for chunk in range(self.chunks)]
        table, scattered = self.tables[prompt], layout == "scattered"
        by_layer = self.scratch.reshape(table.size, -1, self.page).swapaxes(0, 1)
        if operation == "save":
            payload.fill(self.scratch, self.page, numbers)
            if scattered:
                self.pages[:, table.ravel()] = by_layer
            else:
                self.rows[prompt] = self.scratch.reshape(self.chunks, -1)
            for key in keys:
                self.cache.delete(key)
        if scattered:
            call = partial(self._save if operation == "save" else self._load, keys, table)
        else:
            whole = self.cache.put_prefix if operation == "save" else self.cache.get_prefix
            call = partial(whole, keys, [row.data for row in self.rows[prompt]])

        start = time.perf_counter()
        copied = call()
        timed = Round(time.perf_counter() - start, 1, nbytes=self.scratch.nbytes)

        if copied != self.chunks:
            raise WrongBytes(f"{operation} moved {copied} chunks of {self.chunks}")
        if operation == "load" and scattered:
            by_layer[...] = self.pages[:, table.ravel()]
            self.pages[:, table.ravel()] = 0
            payload.verify(self.scratch, self.page, numbers)
        elif operation == "load":
            payload.verify(self.rows[prompt].ravel(), self.page, numbers)
        return timed

    def _save(self, keys: list[bytes], table: np.ndarray) -> int:
        return self.copier.save(self.cache, 0, keys, table).present

    def _load(self, keys: list[bytes], table: np.ndarray) -> int:
        return self.copier.load(self.cache, 0, keys, table)


def run(settings: Settings, results: Results) -> Iterator[Figure]:
    if not importlib.util.find_spec("torch"):
        raise Skipped("it needs torch")
    for model, shape in MODELS.items():
        with (
            new_pool(settings.capacity) as pool,
            Worker(Engine, pool, settings, *shape, 1) as writer,
            Worker(Engine, pool, settings, *shape, 2) as reader,
        ):
            for operation, engine in ("save", writer), ("load", reader):
                rivals = {name: partial(engine.call, "copy", operation, name) for name in LAYOUTS}
                alternate(rivals, settings.rounds)  # the first pass maps the pool
                for layout, rounds in alternate(rivals, settings.rounds).items():
                    yield throughput(f"{operation}, {model}", layout, rounds)
