"""A range of host memory that is registered for DMA in steps.

One huge registration holds locks in the driver for minutes, and fails outright on some kernels.
Copies work all along: where the memory is not registered yet, or never will be, they are slower.
"""

from __future__ import annotations

import ctypes
import logging

import numpy as np
import torch

from shmcache._device.driver import Addresses, DeviceError
from shmcache._device.gpu import Gpu

#: The steps before an engine serves, and while it does. The first is a multiple of the second.
LARGE_STEP, SMALL_STEP = 256 << 20, 16 << 20

logger = logging.getLogger(__name__)


def host_bytes(address: int, nbytes: int) -> torch.Tensor:
    """Raw host memory as a tensor. The caller keeps it mapped."""
    return torch.frombuffer((ctypes.c_char * nbytes).from_address(address), dtype=torch.uint8)


class HostRange:
    """Some large steps from the start, and small ones from there on.

    Any thread may call `split` at any time, but only one at a time may register or unregister.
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

    def register_step(self, *, large: bool = False) -> None:
        """Register the next step. It is large only if asked, and if all before it were."""
        large = large and self._tried == self._large_end
        nbytes = min(self._large_step if large else self._small_step, self._size - self._tried)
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

    def split(
        self, host: Addresses, device: Addresses, lengths: Addresses
    ) -> tuple[Addresses, Addresses, Addresses]:
        """Cut copies at the steps' edges, since the driver refuses one that crosses an edge.

        Beyond the large steps, every edge that a later step could have counts already.
        """
        pieces = []
        while True:
            offsets = host - self.address
            step = np.where(offsets < self._large_end, self._large_step, self._small_step)
            fits = np.minimum(lengths, step - offsets % step)
            pieces.append((host, device, fits))
            if not (rest := fits < lengths).any():
                break
            host, device, lengths = (
                (host + fits)[rest],
                (device + fits)[rest],
                (lengths - fits)[rest],
            )
        if len(pieces) == 1:
            return pieces[0]
        host, device, lengths = map(np.concatenate, zip(*pieces, strict=True))
        return host, device, lengths
