"""Reader processes, all reading at once"""

from __future__ import annotations

import random
import statistics
import time
import zlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import partial

from bench.client import payload
from bench.client.entrant import Entrant
from bench.client.operations import Client
from bench.client.payload import KIB
from bench.client.peers.shm import ShmCache
from bench.client.processes import Worker
from bench.client.results import Results
from bench.client.settings import Settings
from bench.client.timing import Figure, Round, alternate

SIZE = 64 * KIB
OPERATIONS = {"contains": "key in cache", "view": "pin, view and release", "get": "get_into"}
#: Shares nothing, and so shows what two processes can gain on this machine.
_CONTROL = {"hash": "hashing the key, with no pool"}
_STRIDE = 256  # calls between two looks at the clock


class Reader(Client):
    def choose(self, numbers: Sequence[int]) -> None:
        self.expect(SIZE)
        self.numbers, self.keys = numbers, self._keys(numbers)

    def read(self, operation: str, hot: bool, start: float, end: float) -> int:
        """How many calls were made between two times, which all readers are given."""
        numbers = [0] * len(self.numbers) if hot else self.numbers
        items = self._keys([0]) * len(numbers) if hot else self.keys
        if operation == "get":
            items = [(key, self.places[0]) for key in items]
        strides = [items[at : at + _STRIDE] for at in range(0, len(items) - _STRIDE + 1, _STRIDE)]
        loop, done = _hash if operation == "hash" else getattr(self.store, operation), 0
        while time.monotonic() < start:
            pass
        while time.monotonic() < end:
            loop(strides[done % len(strides)])
            done += 1
        if operation == "get" and done:
            last = ((done - 1) % len(strides) + 1) * _STRIDE - 1
            payload.verify(self.store.memory, SIZE, [numbers[last]])
        return done * _STRIDE


def _hash(keys: Sequence[bytes]) -> None:
    for key in keys:
        zlib.crc32(key)


def run(settings: Settings, results: Results) -> Iterator[Figure]:
    with ExitStack() as stack:
        pool = Entrant(ShmCache, settings, stack)
        pool.begin(SIZE)
        for _ in range(settings.rounds):
            pool.put()
        numbers = random.Random(0).sample(pool.stored, len(pool.stored))
        readers = []
        for share in numbers[::2], numbers[1::2]:
            readers.append(stack.enter_context(Worker(Reader, ShmCache, pool.site.address, SIZE)))
            readers[-1].call("choose", share)

        def turn(operation: str, count: int, hot: bool, _round: int) -> Round:
            start, seconds = time.monotonic() + 0.02, settings.round_seconds / 2
            for reader in readers[:count]:
                reader.start("read", operation, hot, start, start + seconds)
            return Round(seconds, sum(reader.finish() for reader in readers[:count]))

        for operation, label in (OPERATIONS | _CONTROL).items():
            rivals = {
                "one": partial(turn, operation, 1, False),
                "two, different keys": partial(turn, operation, 2, False),
                "one, hot key": partial(turn, operation, 1, True),
                "two, one hot key": partial(turn, operation, 2, True),
            }
            for name, rounds in alternate(rivals, settings.rounds).items():
                rate = statistics.median(each.calls / each.seconds for each in rounds)
                yield Figure(f"readers: {label}", name, rate / 1e6, "million/s")
