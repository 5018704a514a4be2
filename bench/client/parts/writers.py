"""Writer processes, all putting 64 KiB values into a full pool at once"""

from __future__ import annotations

import itertools
import time
from collections.abc import Iterator
from contextlib import ExitStack

from bench.client import payload
from bench.client.payload import KIB
from bench.client.peers.shm import new_pool
from bench.client.processes import Worker, together
from bench.client.results import Results
from bench.client.settings import Settings
from bench.client.timing import Figure, Round, percentile_us

SIZE = 64 * KIB
PACE = 0.002  # seconds between a paced writer's puts


class Writer:
    def __init__(self, pool: str, number: int) -> None:
        import shmcache

        self.cache, self.number = shmcache.attach(pool), number
        self.keys = (b"%d/%d" % (number, serial) for serial in itertools.count())
        self.value = payload.allocate(SIZE)
        payload.fill(self.value, SIZE, [number])

    def fill(self, count: int) -> None:
        for key in itertools.islice(self.keys, count):
            self.cache.put(key, self.value)

    def write(self, start: float, seconds: float, pause: float) -> Round:
        time.sleep(max(start - time.monotonic(), 0))
        latencies, stored = [], []
        while time.monotonic() < start + seconds:
            key, before = next(self.keys), time.perf_counter()
            result = self.cache.put(key, self.value)
            latencies.append(time.perf_counter() - before)
            if result:
                stored.append(key)
            if pause:
                time.sleep(pause)
        self.stored = stored
        return Round(seconds, len(latencies), len(stored), latencies=latencies)

    def verify(self) -> None:
        copy = payload.allocate(SIZE)
        for key in self.stored:
            if self.cache.get_into(key, copy):
                payload.verify(copy, SIZE, [self.number])


def run(settings: Settings, results: Results) -> Iterator[Figure]:
    seconds = 10 * settings.round_seconds
    with new_pool(settings.capacity) as pool, ExitStack() as stack:
        numbers = range(max(settings.writers))
        writers = [stack.enter_context(Worker(Writer, pool, number)) for number in numbers]
        together(writers, "fill", 2 * settings.capacity // SIZE // len(writers))
        for count, pause in itertools.product(settings.writers, (0, PACE)):
            rounds = together(writers[:count], "write", time.monotonic() + 0.2, seconds, pause)
            together(writers[:count], "verify")
            calls, stored = sum(each.calls for each in rounds), sum(each.result for each in rounds)
            row = f"{count} writers, " + (
                f"{pause * 1000:.0f} ms between puts" if pause else "flat out"
            )
            median, p99 = percentile_us(rounds, 50), percentile_us(rounds, 99)
            yield Figure(row, "put", median or 0, "µs", p99)
            yield Figure(row, "stored", stored / seconds / 1000, "thousand/s")
            yield Figure(row, "refused", 100 * (calls - stored) / max(calls, 1), "%")
