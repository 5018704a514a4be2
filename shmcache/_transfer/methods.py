"""The three ways to move a batch of blocks between a GPU and host memory.

    batch    The driver copies each page where it lies. It needs no staging buffer and no kernel.
    kernel   One launch gathers many blocks into the staging buffer, and plain copies move them.
    torch    As kernel, but with one torch call for each allocation. It needs no NVIDIA driver.

A load is the reverse of a save. All three give a chunk the same bytes. Only the first calls the
driver's batch copy, so the others are a way around a driver on which that call hangs.
"""

from __future__ import annotations

from bisect import bisect
from collections.abc import Sequence
from itertools import pairwise
from typing import Protocol

import numpy as np
import torch

from shmcache._device import settings
from shmcache._device.driver import Addresses, DeviceError
from shmcache._device.gpu import Gpu
from shmcache._device.host_range import HostRange
from shmcache._device.kernel import MAX_BLOCKS, PageKernel
from shmcache._device.stream import LARGE_PAGE, Stream
from shmcache._transfer.pages import PagedKV

#: The names that an integration's own setting may take.
METHODS = settings.METHODS


class Method(Protocol):
    name: str

    def move(
        self, stream: Stream, memory: HostRange, host: Addresses, blocks: Addresses, *, save: bool
    ) -> None:
        """Queue the move of each of `blocks` to or from its address in `host`."""


def candidates(kv: PagedKV, gpu: Gpu, wanted: str) -> Sequence[str]:
    """The methods to try for this KV, best first."""
    if wanted != "auto":
        return [wanted]
    if gpu.driver is None:
        return ["torch"]
    if kv.block_bytes >= LARGE_PAGE * kv.runs().shape[1]:
        return ["batch", "kernel", "torch"]
    return ["kernel", "batch", "torch"]


def make_method(name: str, kv: PagedKV, gpu: Gpu) -> Method:
    if name == "batch":
        return _Direct(kv)
    return _Staged(name, kv, PageKernel(gpu, kv.runs()) if name == "kernel" else _TorchGather(kv))


class _Direct:
    name = "batch"

    def __init__(self, kv: PagedKV) -> None:
        self._addresses, self._lengths, self._steps = kv.runs()
        self._offsets = np.cumsum(self._lengths) - self._lengths

    def move(
        self, stream: Stream, memory: HostRange, host: Addresses, blocks: Addresses, *, save: bool
    ) -> None:
        copies = np.empty((3, len(blocks), len(self._lengths)), np.int64)
        copies[0] = host[:, None] + self._offsets
        copies[1] = self._addresses + blocks[:, None] * self._steps
        copies[2] = self._lengths
        stream.copy_batch(memory, copies.reshape(3, -1), to_host=save)


class _Staged:
    def __init__(self, name: str, kv: PagedKV, kernel: PageKernel | _TorchGather) -> None:
        self.name = name
        self._block_bytes, self._kernel = kv.block_bytes, kernel

    def move(
        self, stream: Stream, memory: HostRange, host: Addresses, blocks: Addresses, *, save: bool
    ) -> None:
        block_bytes = self._block_bytes
        if not (at_once := min(MAX_BLOCKS, stream.staging_bytes // block_bytes)):
            raise DeviceError(
                f"one block of KV is {block_bytes} bytes, so the staging buffer needs at least "
                f"{2 * block_bytes}, for a load and a save"
            )
        staging = stream.staging().data_ptr()
        # Blocks that follow one another in the pool go in one copy, so there are only a few.
        breaks = ((host[1:] - host[:-1] != block_bytes).nonzero()[0] + 1).tolist()
        for first in range(0, len(blocks), at_once):
            numbers = blocks[first : first + at_once]
            end = first + len(numbers)
            edges = [first, *breaks[bisect(breaks, first) : bisect(breaks, end - 1)], end]
            copies = [
                (host.item(at), staging + (at - first) * block_bytes, (stop - at) * block_bytes)
                for at, stop in pairwise(edges)
            ]
            if save:
                self._kernel(stream, numbers, gather=True)
            stream.copy(memory, copies, to_host=save)
            if not save:
                self._kernel(stream, numbers, gather=False)


class _TorchGather:
    """Does with torch's operations what `PageKernel` does."""

    def __init__(self, kv: PagedKV) -> None:
        self._views, self._block_bytes = kv.views(), kv.block_bytes
        self._words = [view[0].numel() for view in self._views]

    def __call__(self, stream: Stream, blocks: Addresses, *, gather: bool) -> None:
        count = len(blocks)
        index = torch.tensor(blocks, device="cpu").to(stream.gpu.device)
        staged = stream.staging()[: count * self._block_bytes].view(count, -1)
        shares = staged.view(self._views[0].dtype).split(self._words, dim=1)
        for view, share in zip(self._views, shares, strict=True):
            pages = share.view(count, *view.shape[1:])
            if gather:
                torch.index_select(view, 0, index, out=pages)
            elif not torch.are_deterministic_algorithms_enabled():
                view.index_copy_(0, index, pages)
            else:  # In that mode `index_copy_` would clone the whole KV cache.
                for block, page in zip(blocks.tolist(), pages, strict=True):
                    view[block].copy_(page)
