"""Simulated policies to compare the pool with. Each returns how many blocks hit.

A request hits its longest cached prefix, and then all its blocks are used, tail first, so that
a head outlives the tail that depends on it.
"""

from __future__ import annotations

import heapq
from collections import OrderedDict
from collections.abc import Callable, Sequence

from shmcache._sizing.replay.trace import Request


def _leading(request: Request, is_cached: Callable[[int], bool]) -> int:
    return next((n for n, block in enumerate(request) if not is_cached(block)), len(request))


def lru(requests: Sequence[Request], capacity: int) -> int:
    cached: OrderedDict[int, None] = OrderedDict()
    hits = 0
    for request in requests:
        hits += _leading(request, cached.__contains__)
        for block in reversed(request):
            cached[block] = None
            cached.move_to_end(block)
        while len(cached) > capacity:
            cached.popitem(last=False)
    return hits


class _Arc:
    """The adaptive replacement cache of Megiddo and Modha (2003)."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.target = 0.0  # for the size of `once`
        self.once: OrderedDict[int, None] = OrderedDict()
        self.often: OrderedDict[int, None] = OrderedDict()
        self.once_ghosts: OrderedDict[int, None] = OrderedDict()
        self.often_ghosts: OrderedDict[int, None] = OrderedDict()

    def holds(self, block: int) -> bool:
        return block in self.once or block in self.often

    def use(self, block: int) -> None:
        if self.holds(block):
            del (self.once if block in self.once else self.often)[block]
        elif block in self.once_ghosts:
            step = max(len(self.often_ghosts) / len(self.once_ghosts), 1)
            self.target = min(self.target + step, self.capacity)
            self._evict()
            del self.once_ghosts[block]
        elif block in self.often_ghosts:
            step = max(len(self.once_ghosts) / len(self.often_ghosts), 1)
            self.target = max(self.target - step, 0)
            self._evict(favour_often=True)
            del self.often_ghosts[block]
        else:
            self._admit(block)
            return
        self.often[block] = None

    def _admit(self, block: int) -> None:
        seen_once = len(self.once) + len(self.once_ghosts)
        if seen_once == self.capacity:
            (self.once_ghosts or self.once).popitem(last=False)
        elif seen_once + len(self.often) + len(self.often_ghosts) == 2 * self.capacity:
            self.often_ghosts.popitem(last=False)
        self._evict()
        self.once[block] = None

    def _evict(self, *, favour_often: bool = False) -> None:
        if len(self.once) + len(self.often) < self.capacity:
            return
        over = len(self.once) > self.target or (favour_often and len(self.once) == self.target)
        if self.once and (over or not self.often):
            self.once_ghosts[self.once.popitem(last=False)[0]] = None
        else:
            self.often_ghosts[self.often.popitem(last=False)[0]] = None


def arc(requests: Sequence[Request], capacity: int) -> int:
    cache = _Arc(capacity)
    hits = 0
    for request in requests:
        hits += _leading(request, cache.holds)
        for block in reversed(request):
            cache.use(block)
    return hits


def optimum(requests: Sequence[Request], capacity: int) -> int:
    """Belady's rule: evict the block whose next use is furthest off, and of those the deepest.

    Like the others, it must store each request, even one that it knows will never return.
    """
    upcoming: dict[int, int] = {}
    next_uses = []
    for position, request in reversed(list(enumerate(requests))):
        next_uses.append([upcoming.get(block, len(requests)) for block in request])
        upcoming.update(dict.fromkeys(request, position))

    cached: dict[int, int] = {}  # each block's next use
    furthest: list[tuple[int, int]] = []
    hits = 0
    for request, uses in zip(requests, reversed(next_uses), strict=True):
        hits += _leading(request, cached.__contains__)
        stored = dict(zip(request[:capacity], uses, strict=False))
        for block in stored:
            cached.pop(block, None)
        # An outdated record names a use that is past, so it never comes to the top.
        while len(cached) > capacity - len(stored):
            del cached[-heapq.heappop(furthest)[1]]
        cached.update(stored)
        for block, use in stored.items():
            heapq.heappush(furthest, (-use, -block))  # a deeper block has a higher number
    return hits
