"""Copies between chunks and paged KV on a device, through one fixed staging buffer.

Pages are too small for DMA to be fast, so a kernel gathers them into the buffer and one DMA
moves them on; a load is the reverse. Both run in order on one side stream, which is all that
protects the buffer. Against compute they are ordered both ways: the stream first follows a mark
from the compute stream, and a call returns only once the stream has finished.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

import numpy as np
import torch

from shmcache import Cache, Pin, PinExpired, PutRefused, Reservation
from shmcache._device.cuda import Device, host_bytes
from shmcache._device.registration import Registration
from shmcache._transfer.pages import SKIP, BlockTable, PagedKV

STAGING_BYTES = 128 << 20
_MAX_BLOCKS = 512  # moved by one kernel; their numbers lie at the start of the buffer
_INDEX_BYTES = 8 * _MAX_BLOCKS


class Staging:
    """All the device memory that copying ever uses. For one thread at a time."""

    def __init__(self, device: Device, nbytes: int = STAGING_BYTES) -> None:
        if nbytes < 2 * _INDEX_BYTES:
            raise ValueError(f"a staging buffer needs {2 * _INDEX_BYTES} bytes, not {nbytes}")
        self.device = device
        buffer = device.allocate(nbytes)
        self.index = buffer[:_INDEX_BYTES].view(torch.int64)
        self.data = buffer[_INDEX_BYTES:]

    def dma(self, cache: Cache, address: int, tensor: torch.Tensor, *, to_pool: bool) -> None:
        """Queue a copy between bytes on the device and the pool's bytes at `address`."""
        for start, length in Registration.of(cache, self.device).split(address, len(tensor)):
            host, device = host_bytes(start, length), tensor[start - address :][:length]
            self.device.copy(*((host, device) if to_pool else (device, host)))


class StagedCopier:
    """`HostCopier` for KV on a device. Have the device `follow` the compute stream first."""

    def __init__(self, kv: PagedKV, staging: Staging) -> None:
        self.kv = kv
        self._staging = staging
        self._device = staging.device
        self._views = kv.views()
        self._blocks_at_once = min(_MAX_BLOCKS, len(staging.data) // kv.block_bytes)
        if not self._blocks_at_once:
            raise ValueError(
                f"one block of KV is {kv.block_bytes} bytes, so the staging buffer needs at least "
                f"{kv.block_bytes + _INDEX_BYTES}; give it a larger size"
            )

    def save(
        self,
        cache: Cache,
        keys: Sequence[bytes],
        table: BlockTable,
        *,
        start: int = 0,
        epoch: int | None = None,
    ) -> int:
        self.kv.check(table, lowest=0)
        nbytes = table.shape[1] * self.kv.block_bytes
        # With no values this only tells eviction of the prompt, and finds how much of it is there.
        if (present := cache.put_prefix(keys, [], start=start, epoch=epoch)) < start:
            return present
        reserved: dict[int, Reservation] = {}
        end = start
        with contextlib.ExitStack() as undo:
            try:
                for row in table:
                    parent = keys[end - 1] if end else None
                    try:
                        reserved[end] = cache.reserve(
                            keys[end], nbytes, parent=parent, dtype=self.kv.dtype, epoch=epoch
                        )
                    except PutRefused as refusal:
                        if not refusal.result:
                            break
                    else:
                        undo.callback(reserved[end].abort)
                        self._move(cache, reserved[end]._address, row, to_pool=True)
                    end += 1
            finally:
                self._device.finish()  # not even an abort may free bytes that DMA will write
            late = [index for index, reservation in reserved.items() if not reservation.commit()]
        return min(late, default=end)

    def load(self, cache: Cache, keys: Sequence[bytes], table: BlockTable) -> int:
        self.kv.check(table, lowest=SKIP)
        nbytes = table.shape[1] * self.kv.block_bytes
        pins: list[Pin] = []
        try:
            for key, row in zip(keys, table, strict=True):
                try:
                    pins.append(cache.pin(key))
                except KeyError:
                    break
                if (size := pins[-1].data.nbytes) != nbytes:
                    raise ValueError(f"the chunk has {size} bytes, but its blocks have {nbytes}")
                self._move(cache, pins[-1]._address, row, to_pool=False)
        finally:
            try:
                self._device.finish()  # a release vouches only for what was read before it
            finally:
                good = [_release(pin) for pin in pins]
        return [*good, False].index(False)

    def _move(self, cache: Cache, address: int, row: BlockTable, *, to_pool: bool) -> None:
        block_bytes, device = self.kv.block_bytes, self._device
        for first, end in self._pieces(row):
            index = self._staging.index[: end - first]
            device.copy(index, torch.tensor(row[first:end], device="cpu"))
            data = self._staging.data[: (end - first) * block_bytes]
            if to_pool:
                for view, staged in self._pair(data):
                    device.run(torch.index_select, view, 0, index, out=staged)
            self._staging.dma(cache, address + first * block_bytes, data, to_pool=to_pool)
            if not to_pool:
                for view, staged in self._pair(data):
                    device.run(view.index_copy_, 0, index, staged)

    def _pieces(self, row: BlockTable) -> Iterator[tuple[int, int]]:
        """Ranges of the row that are free of `SKIP` and fit the buffer."""
        edges = np.flatnonzero(np.diff(row != SKIP, prepend=False, append=False))
        for begin, end in edges.reshape(-1, 2).tolist():
            for first in range(begin, end, self._blocks_at_once):
                yield first, min(end, first + self._blocks_at_once)

    def _pair(self, data: torch.Tensor) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """Each view of the KV with its share of the staged blocks."""
        blocks = data.view(-1, self.kv.block_bytes).view(self._views[0].dtype)
        shares = blocks.split([view[0].numel() for view in self._views], dim=1)
        for view, share in zip(self._views, shares, strict=True):
            yield view, share.view(len(blocks), *view.shape[1:])


def _release(pin: Pin) -> bool:
    try:
        pin.release()
    except PinExpired:
        return False
    return True
