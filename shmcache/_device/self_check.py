"""What every self-check of a way of copying needs: host memory like a pool's, and known bytes."""

from __future__ import annotations

import contextlib
import mmap
from collections.abc import Iterator

import numpy as np
import numpy.typing as npt

from shmcache._device.driver import DeviceError
from shmcache._device.gpu import Gpu
from shmcache._device.host_range import HostRange

Bytes = npt.NDArray[np.uint8]

#: Copies do not wait for registration, so they meet a pool that is wholly, partly or not at all
#: registered. A driver takes another route in each case, and a self-check tries them all.
REGISTERED_THIRDS = (3, 1, 0)


@contextlib.contextmanager
def scratch_memory(
    gpu: Gpu, nbytes: int, registered_thirds: int = 3
) -> Iterator[tuple[HostRange, Bytes]]:
    """Shared memory that is registered a third at a time, so that copies have edges to cross."""
    step = -(-nbytes // (3 * mmap.PAGESIZE)) * mmap.PAGESIZE
    array = np.frombuffer(mmap.mmap(-1, 3 * step), np.uint8)
    memory = HostRange(gpu, array.ctypes.data, len(array), small_step=step)
    try:
        for _ in range(registered_thirds):
            memory.register_step()
        yield memory, array[:nbytes]
    finally:
        while memory.unregister_step():
            pass


def known_bytes(nbytes: int) -> Bytes:
    """Bytes that differ at every call, so that none left over from another check can pass."""
    return np.frombuffer(bytearray(np.random.default_rng().bytes(nbytes)), np.uint8)


def require_equal(found: Bytes, expected: Bytes, direction: str) -> None:
    if wrong := np.count_nonzero(found != expected):
        raise DeviceError(f"{wrong} of {len(expected)} bytes were wrong after a copy {direction}")
