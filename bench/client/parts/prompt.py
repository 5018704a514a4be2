"""A prompt of 128K tokens, in chunks of 256"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import shmcache
from bench.client.payload import MIB, WrongBytes
from bench.client.peers.shm import new_pool
from bench.client.results import Results
from bench.client.settings import Settings
from bench.client.timing import Figure, latency, time_each

TOKENS = 128 * 1024


def run(settings: Settings, results: Results) -> Iterator[Figure]:
    array = np.random.default_rng(0).integers(128_000, size=TOKENS)
    tokens = array.tolist()
    keys = shmcache.prefix_keys(tokens)

    def measure(label: str, call: Callable[[], Any], expected: Any) -> Figure:
        if call() != expected:
            raise WrongBytes(f"{label} gave the wrong answer")
        rounds = [
            time_each(lambda turns: len([call() for _ in turns]), range(20), settings.round_seconds)
            for _ in range(settings.rounds)
        ]
        return latency(label, "128K tokens", rounds)

    with new_pool(64 * MIB) as pool, shmcache.attach(pool) as cache:
        cache.put_prefix(keys, [b"chunk"] * len(keys))
        yield measure("prefix_keys of a list", lambda: shmcache.prefix_keys(tokens), keys)
        yield measure("prefix_keys of an array", lambda: shmcache.prefix_keys(array), keys)
        yield measure("lookup", lambda: cache.lookup(keys), len(keys))
        yield measure("lookup with a lease", lambda: cache.lookup(keys, lease=1), len(keys))
