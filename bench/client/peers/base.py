"""What the benchmark asks of a store."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np

from bench.client import payload
from bench.client.settings import Settings, Skipped


@dataclass(frozen=True)
class Site:
    """A running store: how to reach it, and how to start a process that can."""

    address: Any
    version: str
    python: object = sys.executable
    env: dict[str, str] = field(default_factory=dict)


class Store:
    """One client of a store.

    Keys and places in the caller's memory are put in the store's own form before the clock
    starts. Each timed operation is a loop over its calls, so that no wrapper is timed with them:

        contains(keys)                  returns how many are present
        lookup(lists of keys)           how many keys were found
        view(keys)                      the sum of the values' first bytes, read in place
        get, put(pairs of key, place)   how many values were copied
        get_batch, put_batch            the same, for pairs of a list of keys and one of places

    A store leaves out an operation that it does not have.
    """

    name: str
    shared = True  # another process can read what this one wrote
    evicts = True
    makes_requests = False

    def __init__(self, address: Any, memory_bytes: int) -> None:
        self.memory = payload.allocate(memory_bytes)

    @classmethod
    def serve(cls, settings: Settings) -> AbstractContextManager[Site]:
        """Start the store, empty. Raises `Skipped` if it is not installed."""
        raise Skipped("it cannot be started")

    def expect(self, size: int) -> None:
        """All values from now on have this size."""
        self.size = size

    def key(self, number: int) -> Any:
        return payload.key(number)

    def keys(self, numbers: Sequence[int]) -> Any:
        return [self.key(number) for number in numbers]

    def place(self, memory: np.ndarray) -> Any:
        return memoryview(memory)

    def source(self, place: Any) -> Any:
        """What is put, for the value that a place now holds."""
        return place

    def get_batch(self, batches: Iterable[Any]) -> int:
        return sum(self.get(zip(keys, places, strict=True)) for keys, places in batches)

    def put_batch(self, batches: Iterable[Any]) -> int:
        return sum(self.put(zip(keys, places, strict=True)) for keys, places in batches)


def version_in(folder: Path, package: str) -> str:
    for found in metadata.distributions(name=package, path=[str(folder)]):
        return found.version
    raise Skipped("it is not installed; run `make bench-peers`")


def site_with_packages(settings: Settings, package: str, address: Any) -> Site:
    """For a peer whose library lies in the folder of small packages."""
    folder = settings.installed / "bench" / "packages"
    return Site(address, version_in(folder, package), env={"PYTHONPATH": str(folder)})
