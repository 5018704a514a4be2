"""Loads and saves of paged KV in host memory: one C call for each batch, and no buffer between."""

from __future__ import annotations

import ctypes
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.lib.stride_tricks import as_strided

from shmcache._client.engine import EngineClient
from shmcache._pool.values import Batch, Spans
from shmcache._transfer.finite import Bytes, Floats, finite_rows, rows_at
from shmcache._transfer.job import Chain, Control, chunks_per_batch
from shmcache._transfer.pages import SKIP, BlockTable, PagedKV


class HostTransfer:
    """It has the calls of `DeviceTransfer`."""

    def __init__(self, kv: PagedKV) -> None:
        self.kv = kv
        self._addresses, self._lengths, self._steps = kv.runs()
        self._discarded = np.empty(self._lengths.max(), dtype=np.uint8)
        #: The numbers that must be finite, as bytes by block, run and position, with their dtype.
        self._floats = [(view, it.dtype) for it in kv.floats for view in self._views_of(it)]

    def load(
        self, cache: EngineClient, keys: Sequence[bytes], table: BlockTable, control: Control
    ) -> int:
        size, loaded = chunks_per_batch(table.shape[1] * self.kv.block_bytes), 0
        for first in range(0, len(keys), size):
            if loaded < first or control.stopped():
                break
            batch = slice(first, first + size)
            loaded += cache.get_prefix(keys[batch], self._spans(table[batch]))
        return loaded

    def load_pinned(
        self, cache: EngineClient, chunks: Sequence[int], table: BlockTable, control: Control
    ) -> None:
        lengths = np.tile(self._lengths, table.shape[1]).tolist()
        for source, blocks in zip(chunks, table, strict=True):
            targets = (self._addresses + blocks[:, None] * self._steps).ravel().tolist()
            for target, length in zip(targets, lengths, strict=True):
                ctypes.memmove(target, source, length)
                source += length

    def save(
        self, cache: EngineClient, chains: Sequence[Chain], control: Control
    ) -> tuple[list[int], int, bool]:
        counts, copied = [], 0
        for chain in chains:
            finite = self._finite_chunks(chain.table)
            whole = chain._replace(table=chain.table[:finite])
            present, written = self._save_chain(cache, whole, control)
            counts.append(present)
            copied += written
            if present < chain.start + len(chain.table):
                return counts, copied, finite < len(chain.table) and present == chain.start + finite
        return counts, copied, False

    def _views_of(self, floats: Floats) -> Iterator[Bytes]:
        """Some heads of a token-major layer have a run for each token, which make one view."""
        ends = np.cumsum(self._lengths)
        begins = ends - self._lengths
        first = np.maximum(begins, floats.start)
        lengths = np.minimum(ends, floats.start + floats.nbytes) - first
        runs = np.stack([self._addresses + first - begins, lengths, self._steps])[:, lengths > 0]
        gaps = np.diff(runs[0])
        is_regular = len(gaps) and (gaps == gaps[0]).all() and (runs[1:] == runs[1:, :1]).all()
        count, gap = (len(gaps) + 1, int(gaps[0])) if is_regular and gaps[0] > 0 else (1, 0)
        for address, length, step in runs.T[::count].tolist():
            rows = rows_at(address, self.kv.blocks, (count - 1) * gap + length, step)
            yield as_strided(rows, (self.kv.blocks, count, length), (step, gap, 1))

    def _finite_chunks(self, table: BlockTable) -> int:
        """How many leading rows of blocks have only finite numbers."""
        for count, blocks in enumerate(table if self._floats else ()):
            pages = ((view[blocks].reshape(len(blocks), -1), dtype) for view, dtype in self._floats)
            if not all(finite_rows(*page).all() for page in pages):
                return count
        return len(table)

    def _save_chain(self, cache: EngineClient, chain: Chain, control: Control) -> tuple[int, int]:
        size, copied = chunks_per_batch(chain.table.shape[1] * self.kv.block_bytes), 0
        # A chain with no rows still tells eviction of its prompt.
        for first in range(chain.start, chain.start + max(1, len(chain.table)), size):
            rows = chain.table[first - chain.start :][: 0 if control.stopped() else size]
            new = [key not in cache for key in chain.keys[first : first + len(rows)]]
            store = chain._replace(start=first).begin(cache)
            present = store.copy(Batch(self._spans(rows), writable=False))
            copied += sum(new[: max(0, present - first)])
            if present < first + size:
                break
        return present, copied

    def _spans(self, table: BlockTable) -> list[Spans]:
        addresses = self._addresses + table[:, :, None] * self._steps
        addresses[table == SKIP] = self._discarded.ctypes.data
        lengths = np.tile(self._lengths, table.shape[1])
        return [Spans(row.ravel(), lengths, owner=self, dtype=self.kv.dtype) for row in addresses]
