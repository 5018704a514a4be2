"""Serves what clients ask for through the pool's queue: prefetches, and deletions."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Sequence

from shmcache._tiers.base import Tier
from shmcache._tiers.channel import Channel, Request
from shmcache._tiers.chunks import Chunks, Incoming, NoRoom
from shmcache._tiers.invalidation import Clears
from shmcache._tiers.record import Header, TierError

_OTHER_WRITER_SECONDS = 1.0


class _Withdrawn(Exception):
    """Nobody waits for this prefetch any more."""


class Reader:
    def __init__(
        self, channel: Channel, chunks: Chunks, clears: Clears, tiers: Sequence[Tier]
    ) -> None:
        self._channel = channel
        self._chunks = chunks
        self._clears = clears
        self._tiers = tiers

    def serve(self, request: Request, stopping: Callable[[], bool]) -> None:
        try:
            # Another node may have cleared a moment ago.
            self._clears.refresh()
            if request.is_delete:
                self._delete(request)
            else:
                self._prefetch(request, lambda: not stopping() and self._channel.is_wanted(request))
        finally:
            self._channel.answer(request)

    def _delete(self, request: Request) -> None:
        keyspace = self._clears.current(request.namespace)
        for tier in self._tiers:
            try:
                if tier.readable:
                    tier.remove(keyspace, request.keys[0])
            except TierError as error:
                tier.counters.fail(str(error))

    def _prefetch(self, request: Request, wanted: Callable[[], bool]) -> None:
        keys = request.keys
        with contextlib.closing(self._chunks.loader(request.namespace)) as loader:
            keyspace, epoch = self._clears.for_reading(request.namespace, loader.epoch)
            # Chunks that someone else is writing this very moment.
            others: list[bytes] = []

            def place(header: Header) -> Incoming | None:
                if not wanted():
                    raise _Withdrawn
                chunk = loader.reserve(header, epoch, keys, tier.counters)
                if chunk is None:
                    others.append(header.key)
                return chunk

            done = 0
            for tier in self._tiers:
                done += loader.present(keys[done:])
                if done == len(keys):
                    break
                try:
                    if tier.readable:
                        done += tier.read(keyspace, keys[done:], place)
                except TierError as error:
                    tier.counters.fail(str(error))
                    done += loader.present(keys[done:])
                except (_Withdrawn, NoRoom):
                    return
                tier.counters.add("misses", len(keys) - done)
            deadline = time.monotonic() + _OTHER_WRITER_SECONDS
            while loader.present(others) < len(others) and wanted() and time.monotonic() < deadline:
                time.sleep(0.002)
