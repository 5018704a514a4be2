"""LMDB on tmpfs, with a writable map and no syncing. It never evicts.

Each call is a transaction, as one that stayed open would not see what others store.
"""

from __future__ import annotations

import ctypes
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from bench.client.peers.base import Site, Store, site_with_packages
from bench.client.processes import shared_folder
from bench.client.settings import Settings

_MADV_POPULATE_WRITE = 23


class LMDB(Store):
    name = "LMDB"
    evicts = False

    @classmethod
    @contextmanager
    def serve(cls, settings: Settings) -> Iterator[Site]:
        with shared_folder() as folder:
            yield site_with_packages(settings, "lmdb", (str(folder), settings.capacity))

    def __init__(self, address: tuple[str, int], memory_bytes: int) -> None:
        super().__init__(address, memory_bytes)
        self.folder, self.capacity = address
        self.env: Any = None

    def clear(self) -> None:
        """By starting again, as a long list of freed pages would slow every later commit."""
        self.env.close()
        for file in Path(self.folder).iterdir():
            file.unlink()

    def expect(self, size: int) -> None:
        import lmdb

        if self.env is not None:
            self.env.close()
        options = {"writemap": True, "sync": False, "metasync": False, "meminit": False}
        self.env = lmdb.open(self.folder, self.capacity, max_spare_txns=1, **options)
        # Its pages are allocated and mapped beforehand, as the other stores' are.
        for line in Path("/proc/self/maps").read_text().splitlines():
            if line.endswith(f"{self.folder}/data.mdb"):
                start = ctypes.c_void_p(int(line.split("-")[0], 16))
                length = ctypes.c_size_t(self.capacity)
                ctypes.CDLL(None).madvise(start, length, _MADV_POPULATE_WRITE)

    def source(self, place: memoryview) -> bytes:
        """Its binding makes a further copy of any other kind of buffer."""
        return bytes(place)

    # The arguments of `begin` are db, parent, write and buffers. It parses keywords slowly.

    def contains(self, keys: Iterable[bytes]) -> int:
        begin, found = self.env.begin, 0
        for key in keys:
            if begin(None, None, False, True).cursor().set_key(key):
                found += 1
        return found

    def lookup(self, prompts: Iterable[list[bytes]]) -> int:
        found = 0
        for keys in prompts:
            with self.env.begin(None, None, False, True) as transaction:
                seek = transaction.cursor().set_key
                for key in keys:
                    if not seek(key):
                        break
                    found += 1
        return found

    def view(self, keys: Iterable[bytes]) -> int:
        begin, total = self.env.begin, 0
        for key in keys:
            with begin(None, None, False, True) as transaction:
                total += transaction.get(key)[0]
        return total

    def get(self, pairs: Iterable[Any]) -> int:
        begin, copied = self.env.begin, 0
        for key, place in pairs:
            with begin(None, None, False, True) as transaction:
                place[:] = transaction.get(key)
            copied += 1
        return copied

    def put(self, pairs: Iterable[Any]) -> int:
        begin, copied = self.env.begin, 0
        for key, place in pairs:
            with begin(None, None, True) as transaction:
                copied += transaction.put(key, place)
        return copied

    def get_batch(self, batches: Iterable[Any]) -> int:
        copied = 0
        for keys, places in batches:
            with self.env.begin(None, None, False, True) as transaction:
                for key, place in zip(keys, places, strict=True):
                    place[:] = transaction.get(key)
            copied += len(keys)
        return copied

    def put_batch(self, batches: Iterable[Any]) -> int:
        copied = 0
        for keys, places in batches:
            with self.env.begin(None, None, True) as transaction:
                copied += sum(map(transaction.put, keys, places))
        return copied
