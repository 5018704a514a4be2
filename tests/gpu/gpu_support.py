"""An engine of a useful size, and ways to make a GPU late."""

import numpy as np
import torch
from paged_cases import Engine

MIB = 1 << 20
KEYS = [f"chunk {i}".encode() for i in range(4)]
TABLE = np.arange(12).reshape(4, 3)
CHUNK_BYTES = 3 * MIB // 2  # so that each chunk crosses the edge of a small step

_CYCLES = 2 * 10**8  # about a tenth of a second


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


def device_stats(cache):
    (client,) = cache.stats().clients
    return client.device_registered_bytes, client.device_failures
