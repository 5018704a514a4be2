"""A chunk's label: the dtype and shape that the pool keeps beside its bytes.

A label is 16 bytes of the dtype's name, followed by six 32-bit dimensions. Each dimension is stored
plus one, so that a zero ends the shape. A label of all zeros stands for plain bytes.
"""

from __future__ import annotations

import functools
import math
import operator
import re
import struct
from collections.abc import Sequence
from typing import Any, Protocol, TypeAlias

import numpy as np

MAX_DIMENSIONS = 6
_LABEL = struct.Struct(f"<16s{MAX_DIMENSIONS}I")


class TorchDType(Protocol):
    """A torch dtype, described so that torch need not be installed."""

    @property
    def is_floating_point(self) -> bool: ...


#: The type of a chunk's elements: a name such as "bfloat16", or a dtype of NumPy or torch.
DType: TypeAlias = str | type | np.dtype[Any] | TorchDType


def dtype_name(dtype: Any) -> str:
    """Return one name for a dtype, whether it comes from NumPy or torch, or is a name already."""
    if type(dtype).__module__ == "torch":
        return str(dtype).removeprefix("torch.")
    if isinstance(dtype, str) and _torch_only_bits(dtype):
        return dtype
    dtype = np.dtype(dtype)
    if dtype.hasobject:
        raise TypeError("an array of Python objects cannot be stored")
    named = dtype.isnative and (dtype.kind in "biufc" or _torch_only_bits(dtype.name))
    return str(dtype.name if named else dtype.str)


def _torch_only_bits(name: str) -> int:
    if re.fullmatch(r"float8_\w+|float4_e2m1fn_x2", name):
        return 8
    return {"bfloat16": 16, "complex32": 32}.get(name, 0)


def item_size(name: str) -> int:
    return _torch_only_bits(name) // 8 or np.dtype(name).itemsize


@functools.lru_cache(maxsize=256)
def label_of(dtype: Any, shape: tuple[int, ...]) -> bytes:
    name = dtype_name(dtype).encode()
    if len(name) > 16:
        raise TypeError(f"the dtype {name.decode()} cannot be stored")
    if len(shape) > MAX_DIMENSIONS:
        raise ValueError(f"a value may have up to {MAX_DIMENSIONS} dimensions, not {len(shape)}")
    if not all(0 <= size < 2**32 - 1 for size in shape):
        raise ValueError(f"the shape {tuple(shape)} cannot be stored")
    unused = [0] * (MAX_DIMENSIONS - len(shape))
    return _LABEL.pack(name, *(size + 1 for size in shape), *unused)


def label_for_bytes(nbytes: int, dtype: Any, shape: Sequence[int] | None) -> bytes:
    """Return the label for raw memory whose owner says what it holds. The default shape is flat."""
    name = dtype_name("uint8" if dtype is None else dtype)
    size = item_size(name)
    dimensions = (nbytes // max(size, 1),) if shape is None else tuple(map(operator.index, shape))
    if math.prod(dimensions) * size != nbytes:
        raise ValueError(f"{nbytes} bytes do not hold {name} of shape {dimensions}")
    return label_of(name, dimensions)


@functools.lru_cache(maxsize=64)
def read_label(label: bytes, nbytes: int) -> tuple[str | None, tuple[int, ...]]:
    """Return the dtype's name, or None for plain bytes, and the shape."""
    name, *dimensions = _LABEL.unpack(label)
    if not name[0]:
        return None, (nbytes,)
    return name.rstrip(b"\0").decode(errors="replace"), tuple(n - 1 for n in dimensions if n)
