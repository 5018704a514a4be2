"""A store in the comparison: its servers, a process that writes and another that reads."""

from __future__ import annotations

import random
from contextlib import ExitStack

from bench.client.operations import Client
from bench.client.payload import MIB, WrongBytes
from bench.client.peers.base import Store
from bench.client.processes import Worker, together
from bench.client.settings import Settings
from bench.client.timing import Round


class Entrant:
    def __init__(self, kind: type[Store], settings: Settings, stack: ExitStack) -> None:
        self.kind, self.settings = kind, settings
        self.site = site = stack.enter_context(kind.serve(settings))
        self.workers = []
        for _ in range(2 if kind.shared else 1):
            arguments = kind, site.address, settings.round_bytes
            worker = Worker(Client, *arguments, python=site.python, env=site.env)
            self.workers.append(stack.enter_context(worker))
            worker.call("expect", MIB)  # so that a failure to start shows now
        self.writer, self.reader = self.workers[0], self.workers[-1]
        self._random = random.Random(0)

    def begin(self, size: int, batch: int = 1) -> None:
        """Empty the store, for calls of `batch` values of `size` bytes."""
        self.writer.call("clear")
        together(self.workers, "expect", size, batch)
        self.batch, self.round_calls = batch, self.settings.round_bytes // (size * batch)
        self.stored: list[int] = []
        self._unread: list[int] = []
        self._next = 0

    def put(self, _round: int = 0, *, may_refuse: bool = False) -> Round:
        firsts = range(self._next, self._next + self.round_calls * self.batch, self.batch)
        self._next = firsts.stop
        timed: Round = self.writer.call("put", firsts, 3 * self.settings.round_seconds)
        if timed.result != timed.calls * self.batch and not may_refuse:
            raise WrongBytes(f"{self.kind.name} refused a value although it had room")
        self.stored += firsts[: timed.calls]
        return timed

    def get(self, _round: int = 0, *, reuse: bool = False) -> Round:
        return self.reader.call("get", self._deal(), self.settings.round_seconds, reuse)

    def probe(self, operation: str, _round: int, *, calls: int) -> Round:
        firsts: list[int] = []
        while len(firsts) < calls:
            firsts += self._deal()
        return self.reader.call("probe", operation, firsts[:calls], self.settings.round_seconds)

    def _deal(self) -> list[int]:
        """A round's keys in random order. None comes again before all have come."""
        if len(self._unread) < self.round_calls:
            self._unread = self._random.sample(self.stored, len(self.stored))
        hand, self._unread = self._unread[: self.round_calls], self._unread[self.round_calls :]
        return hand
