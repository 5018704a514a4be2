"""One GPU, and the state in which a thread may call it."""

from __future__ import annotations

import contextlib
import functools
import logging
from collections.abc import Iterator
from typing import Any

import torch

from shmcache._device.driver import REGISTER_PORTABLE, DeviceError, Driver

logger = logging.getLogger(__name__)


@functools.cache
def gpu_of(device: torch.device) -> Gpu:
    """The GPU that holds a tensor. Raises `TypeError` for another kind of device."""
    if device.type != "cuda":
        raise TypeError(f"a tensor on {device} cannot be copied; move it to the CPU or to CUDA")
    if torch.version.hip:
        return Gpu(device, None)
    try:
        return Gpu(device, Driver(device.index))
    except (OSError, DeviceError) as error:
        logger.warning("shmcache: copies will be slow, as the CUDA driver is unusable: %s", error)
        return Gpu(device, None)


class Gpu:
    """Where there is no `driver`, as under ROCm, everything goes through torch."""

    def __init__(self, device: torch.device, driver: Driver | None) -> None:
        self.device, self.driver = device, driver
        self._idle_streams: list[torch.cuda.Stream] = []

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """Make this GPU the thread's own, and keep the thread out of others' graph captures."""
        mode = self.driver.enter() if self.driver else 0
        try:
            # A new thread starts on GPU 0, where any call would make a context of hundreds of MiB.
            # torch remembers that GPU apart from the driver's context, so both must be set.
            with torch.cuda.device(self.device):
                yield
        finally:
            if self.driver:
                self.driver.leave(mode)

    def take_stream(self) -> torch.cuda.Stream:
        """A stream that nothing else uses, until it is given back."""
        with contextlib.suppress(IndexError):
            return self._idle_streams.pop()
        with self.active():
            if self.driver:  # torch's own streams come from a ring, which the engine uses too.
                return torch.cuda.ExternalStream(self.driver.create_stream(), self.device)
            return torch.cuda.Stream(self.device, priority=-1)

    def give_back(self, stream: torch.cuda.Stream) -> None:
        """Keep a stream for reuse. It is never destroyed, since torch's allocator remembers it."""
        self._idle_streams.append(stream)

    def record_event(self) -> torch.cuda.Event:
        """An event that follows all the work that the calling thread has queued on this GPU."""
        with torch.cuda.device(self.device):
            # Waiting for a captured event would draw our stream into the caller's graph.
            if torch.cuda.is_current_stream_capturing():
                raise DeviceError(
                    "a chunk cannot be copied while this thread captures a CUDA graph"
                )
            return torch.cuda.current_stream().record_event()

    def memory(self) -> tuple[int, int]:
        """The GPU's free and total bytes."""
        with self.active():
            return self.driver.memory() if self.driver else torch.cuda.mem_get_info(self.device)

    def register(self, address: int, nbytes: int) -> None:
        """Page-lock host memory, so that the GPU can reach it by DMA."""
        with self.active():
            if self.driver:
                self.driver.register(address, nbytes)
            else:
                _call_runtime("cudaHostRegister", address, nbytes, REGISTER_PORTABLE)

    def unregister(self, address: int) -> None:
        with self.active():
            if self.driver:
                self.driver.unregister(address)
            else:
                _call_runtime("cudaHostUnregister", address)


def _call_runtime(name: str, *arguments: Any) -> None:
    if status := int(getattr(torch.cuda.cudart(), name)(*arguments)):
        # The runtime keeps the error for whichever kernel this thread launches next. torch has
        # no cudaGetLastError, but calls it after each launch, so a launch here clears the error.
        with contextlib.suppress(RuntimeError):
            torch.cuda._sleep(1)
        raise DeviceError(f"{name} failed with error {status}")
