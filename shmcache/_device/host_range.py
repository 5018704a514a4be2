"""A range of host memory that is registered for DMA in steps.

One huge registration holds locks in the driver for minutes, and fails outright on some kernels.
Copies work all along: where the memory is not registered yet, or never will be, they are slower.
"""

from __future__ import annotations

import ctypes
import logging
from collections.abc import Iterable

import numpy as np
import torch

from shmcache._device.driver import Addresses, DeviceError
from shmcache._device.gpu import Gpu

#: The steps before an engine serves, and while it does. The first is a multiple of the second.
LARGE_STEP, SMALL_STEP = 256 << 20, 16 << 20

#: An address on the host, an address on the GPU, and a length.
Copy = tuple[int, int, int]

logger = logging.getLogger(__name__)


def host_bytes(address: int, nbytes: int) -> torch.Tensor:
    """Raw host memory as a tensor. The caller keeps it mapped."""
    return torch.frombuffer((ctypes.c_char * nbytes).from_address(address), dtype=torch.uint8)


class HostRange:
    """Some large steps from the start, and small ones from there on.

    Any thread may cut copies at any time, but only one at a time may register or unregister.
    """

    def __init__(self, gpu: Gpu, address: int, size: int, small_step: int | None = None) -> None:
        self._gpu, self.address, self._size = gpu, address, size
        self._small_step, self._large_step = small_step or SMALL_STEP, LARGE_STEP
        self._large_end = self._tried = 0  # Both are offsets in the range.
        self._steps: list[int] = []
        self.registered_bytes = self.failures = 0

    @property
    def complete(self) -> bool:
        """Whether every step has been tried."""
        return self._tried == self._size

    def next_step(self, *, large: bool) -> int:
        """The next step's bytes. It is large only if asked, and if all before it were."""
        large = large and self._tried == self._large_end
        return min(self._large_step if large else self._small_step, self._size - self._tried)

    def register_step(self, *, large: bool = False) -> None:
        large = large and self._tried == self._large_end
        nbytes = self.next_step(large=large)
        try:
            self._gpu.register(self.address + self._tried, nbytes)
        except DeviceError as error:
            if not self.failures:
                logger.warning("shmcache: copies to part of the pool will be slower: %s", error)
            self.failures += 1
        else:
            self._steps.append(self.address + self._tried)
            self.registered_bytes += nbytes
        self._tried += nbytes
        if large:
            self._large_end = self._tried

    def unregister_step(self) -> bool:
        """Undo one step, if any is left. No copy may be using the range."""
        if not self._steps:
            return False
        try:
            self._gpu.unregister(self._steps.pop())
        except DeviceError as error:  # The context has failed, and its registrations with it.
            logger.debug("shmcache: %s", error)
        return True

    def cut(self, copies: Iterable[Copy]) -> list[Copy]:
        """Cut copies at the steps' edges, since the driver refuses one that crosses an edge.

        Beyond the large steps, every edge that a later step could have counts already.
        """
        pieces = []
        for host, device, length in copies:
            while length:
                offset = host - self.address
                step = self._large_step if offset < self._large_end else self._small_step
                fits = min(length, step - offset % step)
                pieces.append((host, device, fits))
                host, device, length = host + fits, device + fits, length - fits
        return pieces

    def cut_many(self, copies: Addresses) -> Addresses:
        """As `cut`, with a column for each copy. Only the few at an edge cost time in Python."""
        step = self._large_step if self._large_end == self._size else self._small_step
        at_edge = (copies[0] - self.address) % step + copies[2] > step
        if not at_edge.any():
            return copies
        pieces = np.array(self.cut(copies[:, at_edge].T.tolist()), np.int64)
        return np.concatenate((copies[:, ~at_edge], pieces.T), axis=1)
