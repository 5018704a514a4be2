"""shmcache, at its default settings."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from bench.client.peers.base import Site, Store
from bench.client.processes import shared_folder
from bench.client.settings import Settings, Skipped


@contextmanager
def new_pool(size: int, **options: Any) -> Iterator[str]:
    import shmcache

    with shared_folder() as folder:
        path = str(folder / "pool")
        try:
            shmcache.create(path, size=size, **options).close()
        except shmcache.NotEnoughMemory as error:
            raise Skipped(str(error).splitlines()[0]) from None
        yield path


class ShmCache(Store):
    name = "shmcache"

    @classmethod
    @contextmanager
    def serve(cls, settings: Settings) -> Iterator[Site]:
        import shmcache

        with new_pool(settings.capacity) as path:
            yield Site(path, shmcache.__version__)

    def __init__(self, address: str, memory_bytes: int) -> None:
        import shmcache

        super().__init__(address, memory_bytes)
        self.cache = shmcache.attach(address)

    def place(self, memory: np.ndarray) -> np.ndarray:
        return memory

    def clear(self) -> None:
        self.cache.clear()

    def contains(self, keys: Iterable[bytes]) -> int:
        cache, found = self.cache, 0
        for key in keys:
            if key in cache:
                found += 1
        return found

    def lookup(self, prompts: Iterable[list[bytes]]) -> int:
        return sum(map(self.cache.lookup, prompts))

    def view(self, keys: Iterable[bytes]) -> int:
        cache, total = self.cache, 0
        for key in keys:
            with cache.pin(key) as pin:
                total += pin.data[0]
        return total

    def get(self, pairs: Iterable[Any]) -> int:
        cache, copied = self.cache, 0
        for key, place in pairs:
            if cache.get_into(key, place):
                copied += 1
        return copied

    def put(self, pairs: Iterable[Any]) -> int:
        import shmcache

        cache, stored, copied = self.cache, shmcache.PutResult.STORED, 0
        for key, place in pairs:
            if cache.put(key, place) is stored:
                copied += 1
        return copied

    def get_batch(self, batches: Iterable[Any]) -> int:
        return sum(self.cache.get_prefix(keys, places) for keys, places in batches)

    def put_batch(self, batches: Iterable[Any]) -> int:
        return sum(self.cache.put_prefix(keys, places) for keys, places in batches)
