"""A stream of our own, its staging buffer, and copies by DMA."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from types import SimpleNamespace

import numpy as np
import torch

from shmcache._device.driver import Addresses, DeviceError
from shmcache._device.gpu import Gpu
from shmcache._device.host_range import Copy, HostRange, host_bytes

#: The driver starts a batch only once it has read all of it, and has crashed on very long ones.
MAX_BATCH_COPIES = 1024
#: From this size on, pages are copied where they lie. The driver spends half a microsecond on
#: each, so below it a kernel that gathers them first costs the processor much less.
LARGE_PAGE = 256 << 10


class Stream:
    """Work queued here runs in order, at some later time. It is for one thread at a time.

    That order is all that protects the staging buffer, so no other stream may touch it.
    """

    def __init__(self, gpu: Gpu, staging_bytes: int) -> None:
        self.gpu, self.staging_bytes = gpu, staging_bytes
        self._staging: torch.Tensor | None = None
        self._stream = gpu.take_stream()
        self.handle: int = self._stream.cuda_stream

    @contextlib.contextmanager
    def following(self, event: torch.cuda.Event | None) -> Iterator[None]:
        """Queue work that starts after `event`. However the block ends, the work has ended too."""
        # Inference mode allows writes both to an engine's inference tensors and to others.
        with self.gpu.active(), torch.cuda.stream(self._stream), torch.inference_mode():
            try:
                self.wait_event(event)
                yield
                self.finish()
            except BaseException:  # This also covers an interrupt that comes within `finish`.
                self.finish()
                raise

    def wait_event(self, event: torch.cuda.Event | None) -> None:
        if event is not None:
            self._stream.wait_event(event)

    def record_event(self) -> torch.cuda.Event:
        # Waiting for a blocking event sleeps, where waiting for a stream would spin on a core.
        return self._stream.record_event(torch.cuda.Event(blocking=True))

    def finish(self) -> None:
        self.record_event().synchronize()

    def staging(self) -> torch.Tensor:
        """The staging buffer, which the first call allocates. Call it within `following`.

        torch keeps the memory of each stream apart, so no work of the engine's can still use it.
        """
        if self._staging is None:
            self._staging = torch.empty(
                self.staging_bytes, dtype=torch.uint8, device=self.gpu.device
            )
        return self._staging

    def copy_batch(self, memory: HostRange, copies: Addresses, *, to_host: bool) -> None:
        """Queue batches of copies between `memory` and the GPU. Each column is one `Copy`."""
        driver = self.gpu.driver
        if not (driver and driver.has_batch_copy):
            raise DeviceError(
                "batch copies need NVIDIA's driver for CUDA 12.8 or later, and a GPU that "
                "reaches pinned memory by the host's addresses, which under WSL 2 it does not"
            )
        copies = memory.cut_many(copies)
        for first in range(0, copies.shape[1], MAX_BATCH_COPIES):
            part = np.ascontiguousarray(copies[:, first : first + MAX_BATCH_COPIES])
            target, source = (0, 1) if to_host else (1, 0)
            driver.copy_batch(part[target], part[source], part[2], self.handle)

    def copy(self, memory: HostRange, copies: Iterable[Copy], *, to_host: bool) -> None:
        """Queue a few copies between `memory` and the GPU, with one plain call for each."""
        driver = self.gpu.driver
        for host, device, nbytes in memory.cut(copies):
            target, source = (host, device) if to_host else (device, host)
            if driver:
                driver.copy(target, source, nbytes, self.handle)
            elif to_host:
                host_bytes(target, nbytes).copy_(_device_bytes(source, nbytes), non_blocking=True)
            else:
                _device_bytes(target, nbytes).copy_(host_bytes(source, nbytes), non_blocking=True)

    def free_staging(self) -> None:
        self._staging = None

    def close(self) -> None:
        """Give back the stream and its buffer. Call it once, when the stream is idle."""
        self.free_staging()
        self.gpu.give_back(self._stream)


def _device_bytes(address: int, nbytes: int) -> torch.Tensor:
    interface = {"shape": (nbytes,), "typestr": "|u1", "data": (address, False), "version": 2}
    return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface))
