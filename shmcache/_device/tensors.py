"""Copies between one chunk and a list of parts, some of which are tensors on a GPU.

`put` and `get_into` come here when they meet such a tensor. A contiguous one goes by DMA as it
is; a strided one goes through the device's staging buffer, so that no copy of it is allocated.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from shmcache import Cache, Pin, Reservation, Spans
from shmcache._device.cuda import CudaDevice, host_bytes
from shmcache._transfer.staged import Staging

_STAGING_BYTES = 16 << 20

_lock = threading.Lock()
_stagings: dict[torch.device, tuple[Staging, threading.Lock]] = {}


def write(cache: Cache, reservation: Reservation, parts: Sequence[Any]) -> None:
    """Fill the reservation with the parts' bytes, and return once they are there."""
    _move(cache, reservation._address, reservation.data.nbytes, parts, to_pool=True)


def read(cache: Cache, pin: Pin, parts: Sequence[Any]) -> None:
    """Fill the parts with the chunk's bytes, and return once they are there."""
    _move(cache, pin._address, pin.data.nbytes, parts, to_pool=False)


def _staging_for(tensor: torch.Tensor) -> tuple[Staging, threading.Lock] | None:
    if tensor.device.type == "cpu":
        return None
    if tensor.device.type != "cuda":
        raise TypeError(f"a tensor on {tensor.device} cannot be copied; move it to CPU or CUDA")
    with _lock:
        if tensor.device not in _stagings:
            staging = Staging(CudaDevice(tensor.device), _STAGING_BYTES)
            _stagings[tensor.device] = staging, threading.Lock()
        return _stagings[tensor.device]


def _move(cache: Cache, address: int, nbytes: int, parts: Sequence[Any], *, to_pool: bool) -> None:
    tensors = [tensor for part in parts for tensor in _as_tensors(part, writable=not to_pool)]
    if (total := sum(tensor.nbytes for tensor in tensors)) != nbytes:
        raise ValueError(f"the chunk has {nbytes} bytes, but the parts have {total}")
    stagings = [_staging_for(tensor) for tensor in tensors]
    with contextlib.ExitStack() as stack:
        # Every thread takes the devices in one order.
        for staging, lock in sorted({s for s in stagings if s}, key=lambda s: id(s[0])):
            stack.enter_context(lock)
            stack.callback(staging.device.finish)
            staging.device.wait_event(staging.device.record_event())
        for tensor, staged in zip(tensors, stagings, strict=True):
            if staged:
                _move_on_device(cache, staged[0], address, tensor, to_pool=to_pool)
            else:
                pool = host_bytes(address, tensor.nbytes).view(tensor.shape)
                with torch.inference_mode():
                    pool.copy_(tensor) if to_pool else tensor.copy_(pool)
            address += tensor.nbytes


def _move_on_device(
    cache: Cache, staging: Staging, address: int, tensor: torch.Tensor, *, to_pool: bool
) -> None:
    if tensor.is_contiguous():
        staging.dma(cache, address, tensor.view(-1), to_pool=to_pool)
        return
    for piece in _pieces(tensor, len(staging.data)):
        data = staging.data[: piece.nbytes]
        if to_pool:
            staging.device.run(data.view(piece.shape).copy_, piece)
        staging.dma(cache, address, data, to_pool=to_pool)
        if not to_pool:
            staging.device.run(piece.copy_, data.view(piece.shape))
        address += piece.nbytes


def _pieces(tensor: torch.Tensor, limit: int) -> Iterator[torch.Tensor]:
    """Views of at most `limit` bytes that cover the tensor in row-major order."""
    if rows := limit // tensor[0].nbytes:
        yield from tensor.split(rows)
    else:
        for row in tensor:
            yield from _pieces(row, limit)


def _as_tensors(part: Any, *, writable: bool) -> list[torch.Tensor]:
    """The part's bytes in place, as uint8: a part may start at any offset of the chunk."""
    if isinstance(part, Spans):
        return [host_bytes(address, length) for address, length in part._table.tolist() if length]
    if isinstance(part, torch.Tensor):
        if not writable:
            part = part.resolve_conj().resolve_neg()
        return [part.detach().unsqueeze(-1).view(torch.uint8)] if part.numel() else []
    array = part if isinstance(part, np.ndarray) else np.asarray(memoryview(part))
    if writable and not array.flags.writeable:
        raise TypeError("a read-only buffer cannot receive a chunk")
    if not array.size:
        return []
    if not array.flags.writeable or min(array.strides, default=0) < 0:
        if writable:
            raise ValueError("an array with negative strides cannot be mixed with GPU tensors")
        array = array.copy()  # torch takes neither kind
    return [torch.from_numpy(array[..., None].view(np.uint8))]
