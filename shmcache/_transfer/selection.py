"""Proves a method of copying on the engine's own KV, and falls back to a simpler one."""

from __future__ import annotations

import logging
from collections.abc import Sequence

import numpy as np
import torch

from shmcache._device.driver import DeviceError
from shmcache._device.self_check import (
    REGISTERED_THIRDS,
    Bytes,
    known_bytes,
    require_equal,
    scratch_memory,
)
from shmcache._device.stream import Stream
from shmcache._transfer.methods import Method, candidates, make_method
from shmcache._transfer.pages import PagedKV

logger = logging.getLogger(__name__)


def select_method(kv: PagedKV, wanted: str, load: Stream, save: Stream) -> Method:
    """The best method that passes its self-check. Raises `DeviceError` if none does.

    Nothing else may use the KV meanwhile. Afterwards it holds what it held before.
    """
    failures: list[str] = []
    for name in candidates(kv, load.gpu, wanted):
        try:
            method = make_method(name, kv, load.gpu)
            _check(method, kv, load, save)
        except (DeviceError, RuntimeError, OSError) as error:  # torch raises RuntimeError.
            failures.append(f"the method '{name}' failed its self-check: {error}")
            continue
        for failure in failures:
            logger.warning("shmcache: copying by the method '%s', since %s", name, failure)
        return method
    raise DeviceError("; ".join(failures))


def _check(method: Method, kv: PagedKV, load: Stream, save: Stream) -> None:
    """Load known bytes into two blocks, read them there with torch, and save them again."""
    gpu = load.gpu
    blocks = np.array(list(dict.fromkeys([kv.blocks - 1, kv.blocks // 2])))
    pages = [page for block in blocks.tolist() for page in kv.pages(block)]
    original = _read(pages)
    try:
        for registered_thirds in REGISTERED_THIRDS:
            expected = known_bytes(len(blocks) * kv.block_bytes)
            with scratch_memory(gpu, len(expected), registered_thirds) as (memory, host):
                addresses = memory.address + np.arange(len(blocks)) * kv.block_bytes
                host[:] = expected
                with load.following(gpu.record_event()):
                    method.move(load, memory, addresses, blocks, save=False)
                require_equal(_read(pages), expected, "to the GPU")
                host[:] = 0
                with save.following(gpu.record_event()):
                    method.move(save, memory, addresses, blocks, save=True)
                require_equal(host, expected, "from the GPU")
    finally:
        _write(pages, original)


def _read(pages: Sequence[torch.Tensor]) -> Bytes:
    return np.concatenate([page.cpu().numpy().ravel() for page in pages])


def _write(pages: Sequence[torch.Tensor], data: Bytes) -> None:
    parts = torch.from_numpy(data).split([page.numel() for page in pages])
    with torch.inference_mode():
        for page, part in zip(pages, parts, strict=True):
            page.copy_(part.view(page.shape))
