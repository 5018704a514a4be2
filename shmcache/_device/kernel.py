"""Gathers blocks of KV into a staging buffer, or scatters them back, with one launch."""

from __future__ import annotations

import functools
from ctypes import c_uint32, c_uint64, c_void_p
from importlib import resources

import numpy as np
import torch

from shmcache._device.driver import Addresses, DeviceError, Driver
from shmcache._device.gpu import Gpu
from shmcache._device.stream import Stream

#: How many block numbers fit in the kernel's parameters. copy_pages.ptx has the same number.
MAX_BLOCKS = 960
_TILE_BYTES = 32 << 10
_THREADS = 256
_BlockNumbers = c_uint32 * MAX_BLOCKS


@functools.cache
def _load(driver: Driver) -> c_void_p:
    ptx = resources.files(__package__).joinpath("copy_pages.ptx").read_bytes()
    return driver.load_kernel(ptx, b"copy_pages")


class PageKernel:
    """`runs` has three rows, for each run of bytes in block 0: address, length and step per block.

    The kernel touches only the GPU's memory. One that reached into the pool would be no faster,
    would hold the engine's multiprocessors for the whole transfer, and would kill the engine
    wherever the pool is not registered.
    """

    def __init__(self, gpu: Gpu, runs: Addresses) -> None:
        if gpu.driver is None:
            raise DeviceError("the kernel needs NVIDIA's driver")
        self._driver = gpu.driver
        tiles, self._block_bytes = [], 0
        for address, length, step in runs.T.tolist():
            tiles += [
                (address + start, step, self._block_bytes + start, min(_TILE_BYTES, length - start))
                for start in range(0, length, _TILE_BYTES)
            ]
            self._block_bytes += length
        with gpu.active():
            self._kernel = _load(gpu.driver)
            # This copy has ended when it returns, so any stream may read the tiles.
            self._tiles = torch.tensor(tiles, dtype=torch.int64, device="cpu").to(gpu.device)
        self._tile_count = len(tiles)

    def __call__(self, stream: Stream, blocks: Addresses, *, gather: bool) -> None:
        """Queue the move of up to `MAX_BLOCKS` blocks, which lie in order in the staging buffer."""
        numbers = blocks.astype(np.uint32).tobytes().ljust(4 * MAX_BLOCKS, b"\0")
        self._driver.launch(
            self._kernel,
            (self._tile_count, len(blocks)),
            _THREADS,
            stream.handle,
            c_uint64(self._tiles.data_ptr()),
            c_uint64(stream.staging().data_ptr()),
            c_uint64(self._block_bytes),
            c_uint32(gather),
            _BlockNumbers.from_buffer_copy(numbers),
        )
