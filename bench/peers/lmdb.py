"""LMDB on tmpfs, with a writable map and no syncing. It never evicts.

Each call is a transaction, as one that stayed open would not see what others store.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from bench.peers.base import Site, Store, site_with_packages
from bench.processes import shared_folder
from bench.settings import Settings


class LMDB(Store):
    name = "LMDB"
    evicts = False

    @classmethod
    @contextmanager
    def serve(cls, settings: Settings) -> Iterator[Site]:
        with shared_folder() as folder:
            yield site_with_packages(settings, "lmdb", (str(folder), 4 * settings.capacity))

    def __init__(self, address: tuple[str, int], memory_bytes: int) -> None:
        import lmdb

        super().__init__(address, memory_bytes)
        folder, size = address
        self.env = lmdb.open(
            folder, map_size=size, writemap=True, sync=False, metasync=False, meminit=False
        )

    def clear(self) -> None:
        with self.env.begin(write=True) as transaction:
            transaction.drop(self.env.open_db(txn=transaction), delete=False)
        # Freed pages, which are mapped already, can be used again only two commits later.
        for turn in range(2):
            with self.env.begin(write=True) as transaction:
                transaction.put(b"turn", bytes([turn]))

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
