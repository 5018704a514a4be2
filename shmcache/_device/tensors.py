"""Copies between one chunk and a list of parts, some of which are tensors on a GPU.

`put` and `get_into` come here when they meet such a tensor. Contiguous tensors, and strided ones
that consist of large pages, go in one batch copy, or with any other method in a plain copy each.
The rest go through the staging buffer, so that no copy of them is allocated.
"""

from __future__ import annotations

import functools
import logging
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from shmcache._device.driver import Addresses, DeviceError
from shmcache._device.gpu import Gpu, gpu_of
from shmcache._device.host_range import Copy, HostRange, host_bytes
from shmcache._device.registration import registered
from shmcache._device.self_check import (
    REGISTERED_THIRDS,
    known_bytes,
    require_equal,
    scratch_memory,
)
from shmcache._device.settings import forced_method
from shmcache._device.stream import LARGE_PAGE, Stream
from shmcache._pool.mapping import Pool
from shmcache._pool.values import Spans

_STAGING_BYTES = 16 << 20
_CHECK_BYTES = 1 << 20

logger = logging.getLogger(__name__)

#: A tensor's bytes, as uint8, with the address in the pool where they belong.
_Placed = tuple[int, torch.Tensor]


def copy_parts(
    pool: Pool, client: Any, address: int, nbytes: int, parts: Sequence[Any], *, to_pool: bool
) -> None:
    """Copy between the parts and the chunk at `address`, after the caller's queued work.

    When this returns or raises, no GPU touches the chunk any more.
    """
    tensors = [tensor for part in parts for tensor in _as_tensors(part, writable=not to_pool)]
    if (total := sum(tensor.nbytes for tensor in tensors)) != nbytes:
        raise ValueError(f"the chunk has {nbytes} bytes, but the parts have {total}")
    by_gpu: dict[Gpu, list[_Placed]] = {}
    for tensor in tensors:
        if tensor.device.type == "cpu":
            chunk = host_bytes(address, tensor.nbytes).view(tensor.shape)
            with torch.inference_mode():
                chunk.copy_(tensor) if to_pool else tensor.copy_(chunk)
        else:
            by_gpu.setdefault(gpu_of(tensor.device), []).append((address, tensor))
        address += tensor.nbytes
    for gpu, placed in by_gpu.items():
        after = gpu.record_event()
        copier = _copier_for(gpu)
        with registered(pool, client, gpu, copier.method) as memory:
            copier.copy(memory, placed, after, to_pool=to_pool)


class _TensorCopier:
    """Serves all the threads of the process for one GPU, one at a time."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._lock = threading.RLock()
        self._idle: list[Stream] = []
        forced, has_batch_copy = forced_method(), gpu.driver and gpu.driver.has_batch_copy
        self.method = forced or ("batch" if has_batch_copy else "torch")
        try:
            self._check()
        except DeviceError as error:
            if forced or self.method != "batch":
                raise
            logger.warning("shmcache: the GPU's batch copy failed its self-check: %s", error)
            self.method = "torch"
            self._check()

    def copy(
        self,
        memory: HostRange,
        placed: Sequence[_Placed],
        after: torch.cuda.Event,
        *,
        to_pool: bool,
    ) -> None:
        with self._lock:
            # Only a signal handler that interrupts a copy finds the stream taken.
            stream = self._idle.pop() if self._idle else Stream(self._gpu, _STAGING_BYTES)
            try:
                with stream.following(after):
                    self._queue(stream, memory, placed, to_pool)
            finally:
                self._idle.append(stream)

    def _queue(
        self, stream: Stream, memory: HostRange, placed: Sequence[_Placed], to_pool: bool
    ) -> None:
        def dma(copies: list[Copy]) -> None:
            if self.method == "batch":
                stream.copy_batch(memory, np.array(copies, np.int64).T, to_host=to_pool)
            else:
                stream.copy(memory, copies, to_host=to_pool)

        direct: list[Copy] = []
        for address, tensor in placed:
            if pages := _large_pages(tensor):
                starts, length = pages
                direct += [(address + i * length, start, length) for i, start in enumerate(starts)]
                continue
            staging = stream.staging()
            for piece in _pieces(tensor, len(staging)):
                staged = staging[: piece.nbytes].view(piece.shape)
                if to_pool:
                    staged.copy_(piece)
                dma([(address, staged.data_ptr(), piece.nbytes)])
                if not to_pool:
                    piece.copy_(staged)
                address += piece.nbytes
        if direct:
            dma(direct)

    def _check(self) -> None:
        for registered_thirds in REGISTERED_THIRDS:
            self._send_known_bytes(registered_thirds)

    def _send_known_bytes(self, registered_thirds: int) -> None:
        """Send known bytes to the GPU and back."""
        expected = known_bytes(_CHECK_BYTES)
        with (
            self._gpu.active(),
            scratch_memory(self._gpu, _CHECK_BYTES, registered_thirds) as (memory, host),
        ):
            tensor = torch.empty(_CHECK_BYTES, dtype=torch.uint8, device=self._gpu.device)
            placed, after = [(memory.address, tensor)], self._gpu.record_event()
            host[:] = expected
            self.copy(memory, placed, after, to_pool=False)
            host[:] = 0
            self.copy(memory, placed, after, to_pool=True)
            require_equal(host, expected, "to the GPU and back")


_copier_for = functools.cache(_TensorCopier)


def _large_pages(tensor: torch.Tensor) -> tuple[list[int], int] | None:
    """The addresses and the length of the tensor's contiguous runs, if DMA can take them."""
    if tensor.is_contiguous():
        return [tensor.data_ptr()], tensor.nbytes
    dimensions = [pair for pair in zip(tensor.shape, tensor.stride(), strict=True) if pair[0] > 1]
    length = 1
    while dimensions[-1][1] == length:
        length *= dimensions.pop()[0]
    # Runs that coincide are left to torch, which refuses to write to them.
    if length < LARGE_PAGE or not all(stride for _, stride in dimensions):
        return None
    starts: Addresses = np.array([tensor.data_ptr()])
    for size, stride in dimensions:
        starts = np.add.outer(starts, np.arange(size) * stride).ravel()
    return starts.tolist(), length


def _pieces(tensor: torch.Tensor, limit: int) -> Iterator[torch.Tensor]:
    """Views of at most `limit` bytes that cover the tensor in row-major order."""
    if rows := limit // tensor[0].nbytes:
        yield from tensor.split(rows)
    else:
        for row in tensor:
            yield from _pieces(row, limit)


def _as_tensors(part: Any, *, writable: bool) -> list[torch.Tensor]:
    """The part's bytes in place, as uint8: a part may start at any offset of the chunk."""
    if isinstance(part, Spans):
        return [host_bytes(address, length) for address, length in part._table.tolist() if length]
    if isinstance(part, torch.Tensor):
        if not writable:
            part = part.resolve_conj().resolve_neg()
        return [part.detach().unsqueeze(-1).view(torch.uint8)] if part.numel() else []
    array = part if isinstance(part, np.ndarray) else np.asarray(memoryview(part))
    if writable and not array.flags.writeable:
        raise TypeError("a read-only buffer cannot receive a chunk")
    if not array.size:
        return []
    if not array.flags.writeable or min(array.strides, default=0) < 0:
        if writable:
            raise ValueError("an array with negative strides cannot be mixed with GPU tensors")
        array = array.copy()  # torch takes neither kind of array.
    return [torch.from_numpy(array[..., None].view(np.uint8))]
