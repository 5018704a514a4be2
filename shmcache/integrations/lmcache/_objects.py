"""The bytes of LMCache's memory objects, and their form: shapes, dtypes and memory format."""

from __future__ import annotations

import json
import struct

import torch
from lmcache.v1.memory_management import MemoryFormat, MemoryObj

from shmcache import Cache
from shmcache._transfer.finite import is_finite

_FORM_LENGTH = struct.Struct("<I")


def bytes_of(memory: MemoryObj) -> torch.Tensor:
    whole: torch.Tensor = memory.raw_tensor.view(-1).view(torch.uint8)
    return whole[: memory.meta.get_size()]


def layout_of(memory: MemoryObj) -> tuple[list[torch.Size], list[torch.dtype]]:
    meta = memory.meta
    return meta.shapes or [meta.shape], meta.dtypes or [meta.dtype]


def has_finite_kv(memory: MemoryObj) -> bool:
    address = bytes_of(memory).data_ptr()
    for shape, dtype in zip(*layout_of(memory), strict=True):
        if not is_finite(address, nbytes := shape.numel() * dtype.itemsize, dtype):
            return False
        address += nbytes
    return True


def pack_form(memory: MemoryObj) -> bytes:
    """Return the form as JSON, followed by the length of that JSON."""
    shapes, dtypes = layout_of(memory)
    names = [str(dtype).removeprefix("torch.") for dtype in dtypes]
    form = json.dumps([shapes, names, memory.meta.fmt.name]).encode()
    return form + _FORM_LENGTH.pack(len(form))


def unpack_form(form: bytes) -> tuple[list[torch.Size], list[torch.dtype], MemoryFormat]:
    shapes, dtypes, name = json.loads(form[: -_FORM_LENGTH.size])
    return [torch.Size(s) for s in shapes], [getattr(torch, d) for d in dtypes], MemoryFormat[name]


def stored_form(cache: Cache, key: bytes) -> bytes | None:
    """Return the packed form at the end of a chunk, or None on a miss."""
    try:
        with cache.pin(key) as pin:
            (length,) = _FORM_LENGTH.unpack(pin.data[-_FORM_LENGTH.size :])
            return bytes(pin.data[-_FORM_LENGTH.size - length :])
    except KeyError:
        return None
