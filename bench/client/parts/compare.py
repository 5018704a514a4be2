"""shmcache beside its peers, memcpy and the bare loop"""

from __future__ import annotations

import random
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

from bench.client.bare import MEMCPY, Bare, Variant, variants
from bench.client.entrant import Entrant
from bench.client.payload import GIB, KIB, MIB, size_name
from bench.client.peers import PEERS
from bench.client.peers.shm import ShmCache
from bench.client.processes import Worker
from bench.client.results import Results
from bench.client.settings import Settings, Skipped
from bench.client.timing import Figure, Round, alternate, latency, throughput
from shmcache._pool import limits

SIZES = 64 * KIB, 2 * MIB, 32 * MIB
BATCH = 16
PROMPT_KEYS = 512
_PROCESS_BYTES = 512 * MIB
Rivals = dict[str, Callable[[int], Round]]


def run(settings: Settings, results: Results) -> Iterator[Figure]:
    # The stores live side by side. A peer may take its memory only when it is filled.
    room = limits.largest_pool(limits.find("/dev/shm"))
    each = settings.capacity + 2 * settings.round_bytes + _PROCESS_BYTES
    if room < 2 * each:
        raise Skipped(f"it needs {2 * each / GIB:.1f} GiB of memory and of /dev/shm")
    with ExitStack() as stack:
        entrants: dict[str, Entrant] = {}
        for kind in [ShmCache, *(PEERS[name] for name in settings.peers)]:
            try:
                if room < (len(entrants) + 2) * each:
                    raise Skipped("memory is short; choose fewer peers with --peer")
                entrants[kind.name] = entrant = Entrant(kind, settings, stack)
                results.versions[kind.name] = entrant.site.version
            except Skipped as reason:
                results.skipped[kind.name] = str(reason)
        contest = Contest(settings, entrants)
        with Worker(Bare, settings.working_set, settings.round_bytes) as bare:
            for size in SIZES:
                floor = Floor(bare, size, settings, results.machine["copy_threads"])
                yield from contest.copies(size, 1, floor)
                if size < SIZES[-1]:
                    yield from contest.probes(size)
                    yield from contest.copies(size, BATCH)
        yield from contest.lookups()
        yield from contest.full(Entrant(ShmCache, settings, stack))


class Floor:
    """memcpy and each bare loop, as rivals."""

    def __init__(self, worker: Worker, size: int, settings: Settings, threads: int) -> None:
        worker.call("expect", size)
        self.worker, self.round_calls = worker, settings.round_bytes // size
        self.numbers = list(range(settings.working_set // size))
        # shmcache copies a small value on one thread.
        loops = variants(threads if size >= MIB else 1)
        self.variants = {"memcpy": MEMCPY} | {f"bare {variant}": variant for variant in loops}

    def rivals(self, operation: str, *options: bool) -> Rivals:
        random.Random(0).shuffle(self.numbers)
        # The stores put a value after the one before it.
        order = sorted(self.numbers) if operation == "put" else self.numbers

        def turn(variant: Variant, offset: int, number: int) -> Round:
            start = (number + offset) * self.round_calls % len(order)
            numbers = order[start : start + self.round_calls]
            return self.worker.call(operation, variant, numbers, *options)

        return {
            name: partial(turn, variant, offset)
            for offset, (name, variant) in enumerate(self.variants.items())
        }


class Contest:
    def __init__(self, settings: Settings, entrants: dict[str, Entrant]) -> None:
        self.settings, self.entrants, self.rounds = settings, entrants, settings.rounds

    def copies(self, size: int, batch: int, floor: Floor | None = None) -> Iterator[Figure]:
        what = size_name(size) + (f", batches of {batch}" if batch > 1 else "")
        if floor:
            self._warm_up(size)
        for entrant in self.entrants.values():
            entrant.begin(size, batch)
        puts = {name: entrant.put for name, entrant in self.entrants.items()}
        yield from self._race(f"put, {what}", puts | (floor.rivals("put") if floor else {}))
        gets = {name: entrant.get for name, entrant in self.entrants.items()}
        alternate(gets, self.rounds)  # a reader's first pass pays for its page tables
        yield from self._race(f"get_into, {what}", gets | (floor.rivals("get") if floor else {}))
        if floor and size < SIZES[-1]:
            again = {name: partial(get, reuse=True) for name, get in gets.items()}
            yield from self._race(
                f"get_into, {what}, one buffer", again | floor.rivals("get", True)
            )

    def probes(self, size: int) -> Iterator[Figure]:
        """Of the values that `copies` left."""
        if size == SIZES[0]:
            yield from self._probe("key in cache", "contains", 8192)
        yield from self._probe(f"pin, view and release, {size_name(size)}", "view", 8192)

    def lookups(self) -> Iterator[Figure]:
        for entrant in self.entrants.values():
            entrant.begin(SIZES[0], PROMPT_KEYS)
            for _ in range(self.rounds):
                entrant.put()
        yield from self._probe(f"lookup, {PROMPT_KEYS} keys", "lookup", 144)

    def full(self, empty: Entrant) -> Iterator[Figure]:
        """Only what is stored counts: some peers refuse values until a thread has evicted."""
        size, rivals = SIZES[1], {}
        for name, entrant in self.entrants.items():
            if entrant.kind.evicts:
                entrant.begin(size)
                while len(entrant.stored) * size < self.settings.capacity * 1.25:
                    entrant.put(may_refuse=True)
                rivals[name] = partial(entrant.put, may_refuse=True)
        empty.begin(size)
        for _ in range(self.rounds):
            empty.put()
        empty.begin(size)
        operation = f"put, {size_name(size)}, full pool"
        for figure in self._race(operation, rivals | {"": empty.put}):
            beside = replace(figure, operation=f"put, {size_name(size)}, empty pool beside it")
            yield figure if figure.subject else replace(beside, subject=ShmCache.name)

    def _warm_up(self, size: int) -> None:
        """Have each store touch its memory, so that none is timed on page faults."""
        for entrant in self.entrants.values():
            entrant.begin(size, max(min(2 * BATCH, self.settings.round_bytes // size // 4), 1))
            for _ in range(self.rounds):
                entrant.put()

    def _probe(self, label: str, operation: str, calls: int) -> Iterator[Figure]:
        rivals = {
            name: partial(entrant.probe, operation, calls=calls)
            for name, entrant in self.entrants.items()
            if hasattr(entrant.kind, operation)
        }
        for name, rounds in alternate(rivals, self.rounds).items():
            yield latency(label, name, rounds)

    def _race(self, label: str, rivals: Rivals) -> Iterator[Figure]:
        rounds = alternate(rivals, self.rounds)
        figures = [throughput(label, name, rounds[name]) for name in rivals]
        loops = [figure for figure in figures if figure.subject.startswith("bare ")]
        yield from (figure for figure in figures if figure not in loops)
        if loops:
            yield replace(max(loops, key=lambda figure: figure.median), subject="bare loop")
