"""A large pool, and a new process that attaches to it and reads it all twice"""

from __future__ import annotations

import statistics
import time
from collections.abc import Iterator

import shmcache
from bench.client.operations import Client
from bench.client.payload import MIB
from bench.client.peers.shm import ShmCache, new_pool
from bench.client.processes import Worker
from bench.client.results import Results
from bench.client.settings import Settings
from bench.client.timing import Figure

SIZE = 2 * MIB
SUBJECT = "large pool"


class Newcomer:
    def attach(self, pool: str) -> float:
        start = time.perf_counter()
        self.cache = shmcache.attach(pool)
        return time.perf_counter() - start


def run(settings: Settings, results: Results) -> Iterator[Figure]:
    start = time.perf_counter()
    with new_pool(settings.large_pool) as pool:
        yield Figure("size", SUBJECT, settings.large_pool / 1024 / MIB, "GiB")
        yield Figure("create", SUBJECT, time.perf_counter() - start, "s")
        with shmcache.attach(pool) as cache:
            stats = cache.stats()
        yield Figure("in huge pages", SUBJECT, 100 * stats.huge_page_bytes / stats.size_bytes, "%")
        yield Figure("metadata", SUBJECT, stats.metadata_bytes / MIB, "MiB")

        calls = settings.round_bytes // SIZE
        starts = range(0, stats.capacity_bytes // SIZE - calls + 1, calls)
        rounds = [range(first, first + calls) for first in starts]
        with Worker(Client, ShmCache, pool, settings.round_bytes) as writer:
            writer.call("expect", SIZE)
            for numbers in rounds:
                writer.call("put", numbers)

        times = []
        for _ in range(5):
            with Worker(Newcomer) as newcomer:
                times.append(newcomer.call("attach", pool))
        yield Figure("attach", SUBJECT, statistics.median(times) * 1000, "ms")

        # The second pass follows a few rounds behind the first, so that both meet the same noise.
        seconds, lag = {"first": 0.0, "second": 0.0}, len(rounds) // 8
        with Worker(Client, ShmCache, pool, settings.round_bytes) as reader:
            reader.call("expect", SIZE)
            for position in range(len(rounds) + lag):
                for name, behind in ("first", position), ("second", position - lag):
                    if 0 <= behind < len(rounds):
                        seconds[name] += reader.call("get", rounds[behind]).seconds
        for name, spent in seconds.items():
            yield Figure(f"{name} pass", SUBJECT, len(rounds) * calls * SIZE / spent / 1e9, "GB/s")
