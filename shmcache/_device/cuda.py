"""The few device operations that copying needs, and their CUDA form.

All else in this package is plain torch, so tests run it on CPU tensors behind a fake `Device`.
"""

from __future__ import annotations

import contextlib
import ctypes
from collections.abc import Callable
from typing import Any, Protocol

import torch

_REGISTER_PORTABLE = 1  # cudaHostRegisterPortable: pinned for every GPU of the process


class Device(Protocol):
    """A GPU with one side stream. Work queued there runs in order, at some later time."""

    def allocate(self, nbytes: int) -> torch.Tensor:
        """Bytes on the device."""

    def register(self, address: int, nbytes: int) -> bool:
        """Pin host memory; False if the driver will not."""

    def unregister(self, address: int) -> None:
        """Undo one registration."""

    def record_event(self) -> object:
        """An event after all that the calling thread has queued on its own stream."""

    def wait_event(self, mark: object) -> None:
        """Hold the side stream's later work until the mark has passed."""

    def copy(self, target: torch.Tensor, source: torch.Tensor) -> None:
        """Queue a copy between host and device."""

    def run(self, kernel: Callable[..., object], *args: Any, **kwargs: Any) -> None:
        """Queue a torch operation on device tensors."""

    def finish(self) -> None:
        """Wait for all that is queued on the side stream."""


def host_bytes(address: int, nbytes: int) -> torch.Tensor:
    """Raw host memory as a tensor. The caller keeps it mapped."""
    return torch.frombuffer((ctypes.c_char * nbytes).from_address(address), dtype=torch.uint8)


class CudaDevice:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._cuda: Any = torch.cuda  # much of it has no type annotations
        self._stream = self._cuda.Stream(device)

    def allocate(self, nbytes: int) -> torch.Tensor:
        buffer = torch.empty(nbytes, dtype=torch.uint8, device=self._device)
        # The allocator may hand out memory that queued compute still uses.
        self.wait_event(self.record_event())
        return buffer

    def register(self, address: int, nbytes: int) -> bool:
        # A new thread starts on GPU 0, where any call would make a context of hundreds of MiB.
        self._cuda.set_device(self._device)
        failed = int(self._cuda.cudart().cudaHostRegister(address, nbytes, _REGISTER_PORTABLE))
        if failed:
            self._clear_error()
        return not failed

    def unregister(self, address: int) -> None:
        self._cuda.set_device(self._device)
        if int(self._cuda.cudart().cudaHostUnregister(address)):
            self._clear_error()

    def _clear_error(self) -> None:
        # The runtime keeps the error for whichever kernel this thread launches next. torch has
        # no cudaGetLastError, but calls it after each launch, so launch one to take the blame.
        with contextlib.suppress(RuntimeError), self._cuda.stream(self._stream):
            self._cuda._sleep(1)

    def record_event(self) -> object:
        return self._cuda.current_stream(self._device).record_event()

    def wait_event(self, mark: object) -> None:
        self._stream.wait_event(mark)

    def copy(self, target: torch.Tensor, source: torch.Tensor) -> None:
        self.run(target.copy_, source, non_blocking=True)

    def run(self, kernel: Callable[..., object], *args: Any, **kwargs: Any) -> None:
        # Inference mode allows writes both to an engine's inference tensors and to others.
        cuda = self._cuda
        with cuda.device(self._device), cuda.stream(self._stream), torch.inference_mode():
            kernel(*args, **kwargs)

    def finish(self) -> None:
        # A blocking event sleeps, where a stream's own synchronize would spin on a core.
        self._stream.record_event(self._cuda.Event(blocking=True)).synchronize()
