"""The three ways to move a batch of blocks between a GPU and host memory.

    batch    The driver copies each page where it lies. It needs no staging buffer and no kernel.
    kernel   One launch gathers many blocks into the staging buffer, and DMA moves them on.
    torch    As kernel, but with one torch call for each allocation. It needs no NVIDIA driver.

A load is the reverse of a save. All three give a chunk the same bytes.
"""

from __future__ import annotations

from bisect import bisect
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Protocol

import numpy as np
import torch

from shmcache._device.driver import Addresses, DeviceError
from shmcache._device.gpu import Gpu
from shmcache._device.host_range import HostRange
from shmcache._device.kernel import MAX_BLOCKS, PageKernel
from shmcache._device.stream import LARGE_PAGE, Stream
from shmcache._transfer.pages import PagedKV

#: From the fastest for large pages to the most widely available.
METHODS = ("batch", "kernel", "torch")


class Method(Protocol):
    name: str

    def move(
        self, stream: Stream, memory: HostRange, host: Addresses, blocks: Addresses, *, save: bool
    ) -> None:
        """Queue the move of each of `blocks` to or from its address in `host`."""


def candidates(kv: PagedKV, gpu: Gpu, wanted: str) -> Iterator[tuple[str, Callable[[], Method]]]:
    """The methods to try for this KV, best first, each with the call that makes it."""
    if wanted != "auto":
        names = [wanted]
    elif gpu.driver is None:
        names = ["torch"]
    elif kv.block_bytes >= LARGE_PAGE * kv.runs().shape[1]:
        names = ["batch", "kernel", "torch"]
    else:
        names = ["kernel", "batch", "torch"]
    for name in names:
        if name == "batch":
            yield name, lambda: _Direct(kv)
        elif name == "torch":
            yield name, lambda: _Staged("torch", kv, _TorchGather(kv), batched=False)
        else:
            if gpu.driver and gpu.driver.has_batch_copy:
                yield name, lambda: _Staged("kernel", kv, PageKernel(gpu, kv.runs()), batched=True)
            yield name, lambda: _Staged("kernel", kv, PageKernel(gpu, kv.runs()), batched=False)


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
        stream.copy_many(memory, copies.reshape(3, -1), to_host=save)


class _Staged:
    def __init__(
        self, name: str, kv: PagedKV, kernel: PageKernel | _TorchGather, *, batched: bool
    ) -> None:
        self.name = name
        self._block_bytes, self._kernel, self._batched = kv.block_bytes, kernel, batched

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
            stream.copy(memory, copies, to_host=save, batched=self._batched)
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
