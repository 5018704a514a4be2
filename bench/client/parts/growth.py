"""Full pools of more and more chunks, of 4 KiB each"""

from __future__ import annotations

import random
import statistics
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial

from bench.client.operations import Client
from bench.client.payload import KIB, MIB, WrongBytes
from bench.client.peers.shm import ShmCache, new_pool
from bench.client.processes import Worker
from bench.client.results import Results
from bench.client.settings import Settings
from bench.client.timing import Figure, Round, alternate, latency, time_each

SIZE, CALLS, PROMPT = 4 * KIB, 2048, 512


class Tenant(Client):
    """Fills a pool with prompts, and then uses it."""

    def __init__(self, pool: str, chunks: int) -> None:
        super().__init__(ShmCache, pool, CALLS * SIZE)
        self.pool, self.cache, self.random = pool, self.store.cache, random.Random(0)
        self.count = self.next = chunks // CALLS * CALLS
        self.expect(SIZE, PROMPT)
        for start in range(0, self.count, CALLS):
            self.put(range(start, start + CALLS, PROMPT))
        self.expect(SIZE)

    def turn(self, operation: str, _round: int) -> Round:
        if operation == "lookup":
            self.batch = PROMPT
            timed = self.probe(operation, self.random.choices(range(0, self.count, PROMPT), k=16))
            self.batch = 1
            return timed
        if operation == "put":
            self.next += CALLS
            return self.put(range(self.next - CALLS, self.next))
        numbers = self.random.sample(range(self.count), CALLS)
        return self.get(numbers) if operation == "get" else self.probe(operation, numbers)

    def overflow(self) -> None:
        while self.cache.stats().evictions < CALLS:
            for _ in range(self.count // CALLS // 20 + 1):
                if self.turn("put", 0).result != CALLS:
                    raise WrongBytes("a full pool refused a value")

    def maintenance(self, operation: str) -> float:
        import shmcache

        call = {
            "attach": lambda: shmcache.attach(self.pool).close(),
            "stats": self.cache.stats,
            "check": self.cache._pool.check,
        }[operation]
        timed = time_each(lambda turns: len([call() for _ in turns]), range(3), float("inf"))
        return statistics.median(timed.latencies)

    def metadata(self) -> float:
        stats = self.cache.stats()
        return stats.metadata_bytes


def run(settings: Settings, results: Results) -> Iterator[Figure]:
    with ExitStack() as stack:
        tenants = {}
        for chunks in settings.chunk_counts:
            size = int(chunks * SIZE * 1.08) + 8 * MIB  # with room for the metadata
            pool = stack.enter_context(new_pool(size, min_chunk=SIZE))
            tenants[f"{chunks:,} chunks"] = stack.enter_context(Worker(Tenant, pool, chunks))

        def race(operation: str, label: str) -> Iterator[Figure]:
            rivals = {name: partial(each.call, "turn", operation) for name, each in tenants.items()}
            for name, rounds in alternate(rivals, 2 * settings.rounds + 1).items():
                yield latency(f"growth: {label}", name, rounds)

        yield from race("contains", "key in cache")
        yield from race("lookup", f"lookup, {PROMPT} keys")
        yield from race("view", "pin, view and release")
        yield from race("get", "get_into")
        for tenant in tenants.values():
            tenant.call("overflow")
        yield from race("put", "put that evicts")
        for operation in "attach", "stats", "check":
            for name, tenant in tenants.items():
                seconds = tenant.call("maintenance", operation)
                yield Figure(f"growth: {operation}", name, seconds * 1000, "ms")
        for name, tenant in tenants.items():
            yield Figure("growth: metadata", name, tenant.call("metadata") / MIB, "MiB")
