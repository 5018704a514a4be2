"""An engine of a useful size, and ways to make a GPU late."""

import numpy as np
import pytest
import torch
from paged_cases import Engine

from shmcache._device.driver import Driver
from shmcache._device.gpu import gpu_of
from shmcache._device.settings import METHODS

MIB = 1 << 20
KEYS = [f"chunk {i}".encode() for i in range(4)]
TABLE = np.arange(12).reshape(4, 3)
CHUNK_BYTES = 3 * MIB // 2  # so that each chunk crosses the edge of a small step

_CYCLES = 2 * 10**8  # about a tenth of a second

HAS_BATCH = torch.cuda.is_available() and gpu_of(torch.device("cuda", 0)).driver.has_batch_copy
needs_batch = pytest.mark.skipif(not HAS_BATCH, reason="needs a CUDA GPU with the batch copy")
#: The methods that this driver has, and the one that it uses for large pages.
USABLE_METHODS = [method for method in METHODS if HAS_BATCH or method != "batch"]
FIRST_METHOD = USABLE_METHODS[0]


def new_engine(method):
    """Two layers in allocations of their own, with pages of 256 KiB."""
    layers = [torch.randint(1, 255, [12, MIB // 4], dtype=torch.uint8) for _ in range(2)]
    return Engine(layers, lambda *layers: list(layers), "cuda", method)


def chunks_of(layers, table=TABLE):
    pages = torch.stack([layer.cpu() for layer in layers], dim=1).numpy()
    return [pages[row].tobytes() for row in table]


def delay():
    """What is queued next on the current stream runs long after the host has gone on."""
    torch.cuda._sleep(_CYCLES)


def break_batches(monkeypatch, registered):
    """A batch copy silently does nothing if "some" or "none" of its host memory is registered."""
    ends = {}
    register, unregister, copy_batch = Driver.register, Driver.unregister, Driver.copy_batch

    def note_register(driver, address, nbytes):
        register(driver, address, nbytes)
        ends[address] = address + nbytes

    def note_unregister(driver, address):
        unregister(driver, address)
        ends.pop(address, None)

    def is_registered(address):
        return any(start <= address < end for start, end in list(ends.items()))

    def copy(driver, targets, sources, lengths, stream):
        found = {any(map(is_registered, pair)) for pair in zip(targets, sources, strict=True)}
        if found != {"some": {True, False}, "none": {False}}[registered]:
            copy_batch(driver, targets, sources, lengths, stream)

    monkeypatch.setattr(Driver, "register", note_register)
    monkeypatch.setattr(Driver, "unregister", note_unregister)
    monkeypatch.setattr(Driver, "copy_batch", copy)


def device_stats(cache):
    (client,) = cache.stats().clients
    return client.device_registered_bytes, client.device_failures
