"""Loads and saves of paged KV on a GPU, as a pipeline of batches.

Three rules order a copy against the engine and the pool.

1. A copy starts only after the event that its caller gives: the compute that made the KV, for a
   save, and the zeroing of its blocks, for a load.
2. A chunk is committed, or its pin released, only after the event that follows its batch.
3. A call ends, however it ends, only after its stream has. Until then nothing is given back.
"""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from shmcache import Pin, PutResult
from shmcache._client.engine import EngineClient
from shmcache._device.host_range import HostRange
from shmcache._device.stream import Stream
from shmcache._pool.chunk import try_release
from shmcache._pool.prefix_store import PrefixStore, ReservedBatch
from shmcache._pool.tensor_meta import label_for_bytes
from shmcache._transfer.finite import finite_rows, rows_at
from shmcache._transfer.job import Chain, Control, chunks_per_batch
from shmcache._transfer.methods import Method
from shmcache._transfer.pages import SKIP, BlockTable, PagedKV

#: Batches under way at once. The bus stays busy while this thread waits for the GIL.
_DEPTH = 3


class _Stopped(Exception):
    """A batch was not committed whole: a clear or the pin timeout came first, or it has a NaN."""


class DeviceTransfer:
    """One load and one save may run at once, since each has a stream of its own."""

    def __init__(self, kv: PagedKV, method: Method, load: Stream, save: Stream) -> None:
        self.kv, self.method = kv, method
        self._load_stream, self._save_stream = load, save

    def load(
        self, cache: EngineClient, keys: Sequence[bytes], table: BlockTable, control: Control
    ) -> int:
        stream, nbytes = self._load_stream, table.shape[1] * self.kv.block_bytes
        size = chunks_per_batch(nbytes)
        pins: list[Pin] = []
        under_way: deque[tuple[Any, int]] = deque()
        loaded = 0

        def retire() -> bool:
            """Wait for the oldest batch. A pin's release vouches for what was read before it."""
            nonlocal loaded
            event, end = under_way.popleft()
            event.synchronize()
            while loaded < end and try_release(pins[loaded]):
                loaded += 1
            return loaded == end

        try:
            with self._queueing(cache, stream, control) as memory:
                for first in range(0, len(keys), size):
                    if control.stopped() or len(pins) < first:
                        break
                    self._pin(cache, keys[first : first + size], nbytes, pins)
                    addresses = [pin._address for pin in pins[first:]]
                    self._move(stream, memory, addresses, table[first : len(pins)], save=False)
                    under_way.append((stream.record_event(), len(pins)))
                    if len(under_way) == _DEPTH and not retire():
                        return loaded
                while under_way and retire():
                    pass
                return loaded
        finally:
            for pin in pins[loaded:]:
                try_release(pin)

    def load_pinned(
        self, cache: EngineClient, chunks: Sequence[int], table: BlockTable, control: Control
    ) -> None:
        stream, size = self._load_stream, chunks_per_batch(table.shape[1] * self.kv.block_bytes)
        with self._queueing(cache, stream, control) as memory:
            for first in range(0, len(chunks), size):
                batch = slice(first, first + size)
                self._move(stream, memory, chunks[batch], table[batch], save=False)

    def save(
        self, cache: EngineClient, chains: Sequence[Chain], control: Control
    ) -> tuple[list[int], int, bool]:
        """Save chains up to the first refusal.

        Returns how many leading keys each chain that was begun has, the chunks written, and
        whether the save stopped at a chunk that is not finite.
        """
        stream, nbytes = self._save_stream, chains[0].table.shape[1] * self.kv.block_bytes
        size, label = chunks_per_batch(nbytes), label_for_bytes(nbytes, self.kv.dtype, None)
        stores: list[PrefixStore] = []
        under_way: deque[tuple[Any, ReservedBatch]] = deque()
        copied, not_finite = 0, False

        def retire() -> None:
            """Wait for the oldest batch and publish it. If it is too late, so are the others."""
            nonlocal copied, not_finite
            event, batch = under_way.popleft()
            event.synchronize()
            chunks = zip(batch.positions, batch.addresses, strict=True)
            spoilt = next((at for at, chunk in chunks if not self._is_finite(chunk, nbytes)), None)
            reached = batch.commit(spoilt)
            not_finite = reached == spoilt
            copied += sum(written < reached for written in batch.positions)
            if reached < batch.end:
                raise _Stopped

        def queue(store: PrefixStore, table: BlockTable) -> bool:
            position, end = store.start, store.start + len(table)
            while position < end and not control.stopped():
                count = min(size, end - position)
                batch = batches.enter_context(store.reserve(position, count, nbytes, label))
                position = batch.end
                if batch.positions:
                    rows = table[np.array(batch.positions) - store.start]
                    self._move(stream, memory, batch.addresses, rows, save=True)
                    under_way.append((stream.record_event(), batch))
                if batch.refusal is None:
                    if len(under_way) == _DEPTH:
                        retire()
                elif batch.refusal is PutResult.FULL and under_way and not batch.declined:
                    retire()  # Our own reservations may be what fills this client's share.
                else:
                    return False
            return position == end

        with (
            contextlib.suppress(_Stopped),
            contextlib.ExitStack() as batches,
            self._queueing(cache, stream, control) as memory,
        ):
            for chain in chains:
                stores.append(store := chain.begin(cache))
                if store.present < store.start or not queue(store, chain.table):
                    break
            while under_way:
                retire()
        return [store.count() for store in stores], copied, not_finite

    def _is_finite(self, chunk: int, nbytes: int) -> bool:
        """Check a chunk that has arrived in the pool, which costs the GPU nothing."""
        step = self.kv.block_bytes
        return all(
            finite_rows(rows_at(chunk + start, nbytes // step, length, step), dtype).all()
            for start, length, dtype in self.kv.floats
        )

    @contextlib.contextmanager
    def _queueing(
        self, cache: EngineClient, stream: Stream, control: Control
    ) -> Iterator[HostRange]:
        with (
            cache.registered(stream.gpu, self.method.name) as memory,
            stream.following(control.after),
        ):
            yield memory

    def _pin(
        self, cache: EngineClient, keys: Sequence[bytes], nbytes: int, pins: list[Pin]
    ) -> None:
        """Add a pin for each leading key that is present."""
        for key in keys:
            try:
                pins.append(pin := cache.pin(key))
            except KeyError:
                return
            if len(pin.data) != nbytes:
                raise ValueError(
                    f"the chunk has {len(pin.data)} bytes, but its blocks have {nbytes}"
                )
            if pin.dtype not in (None, dtype := self.kv.dtype):
                raise ValueError(f"the chunk's dtype is {pin.dtype}, but the KV's is {dtype}")

    def _move(
        self,
        stream: Stream,
        memory: HostRange,
        chunks: Sequence[int],
        rows: BlockTable,
        *,
        save: bool,
    ) -> None:
        host = np.array(chunks, np.int64)[:, None] + np.arange(rows.shape[1]) * self.kv.block_bytes
        if (wanted := rows != SKIP).any():
            self.method.move(stream, memory, host[wanted], rows[wanted], save=save)
