"""Finds KV that is not finite. One NaN that reached the pool would spoil every engine's answer."""

from __future__ import annotations

import ctypes
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

Bytes = npt.NDArray[np.uint8]

#: For each dtype, its width and the least bit pattern of a positive infinity or NaN.
_NOT_FINITE = {
    "float32": (4, 0x7F800000),
    "bfloat16": (2, 0x7F80),
    "float16": (2, 0x7C00),
    "float8_e4m3fn": (1, 0x7F),
    "float8_e5m2": (1, 0x7C),
    # These two have one NaN, in the place of a negative zero.
    "float8_e4m3fnuz": (1, None),
    "float8_e5m2fnuz": (1, None),
}
FLOAT_DTYPES = frozenset(_NOT_FINITE)


class Floats(NamedTuple):
    """A run of numbers in each block of KV, by its place in the block as a chunk holds that."""

    start: int
    nbytes: int
    dtype: str


def finite_rows(data: Bytes, dtype: str) -> npt.NDArray[np.bool_]:
    """For each row of bytes, whether all its numbers are finite. No copy of them is made."""
    width, least = _NOT_FINITE[dtype]
    signed, unsigned = data.view(f"i{width}"), data.view(f"u{width}")
    if least is None:
        return np.asarray(signed.min(axis=1) > -128)
    # As integers, the largest signed one is the largest positive number, and the largest unsigned
    # one is the negative number that is furthest from zero.
    sign = 1 << (8 * width - 1)
    return np.asarray((signed.max(axis=1) < least) & (unsigned.max(axis=1) < sign + least))


def is_finite(address: int, nbytes: int, dtype: object) -> bool:
    """Whether a run of host memory is finite. A torch dtype that is not a float's always is."""
    name = str(dtype).removeprefix("torch.")
    if name not in FLOAT_DTYPES or not nbytes:
        return True
    return bool(finite_rows(rows_at(address, 1, nbytes, nbytes), name)[0])


def rows_at(address: int, rows: int, nbytes: int, step: int) -> Bytes:
    """Host memory as rows of bytes that begin `step` apart. The caller keeps it alive."""
    memory = (ctypes.c_uint8 * ((rows - 1) * step + nbytes)).from_address(address)
    return np.ndarray((rows, nbytes), np.uint8, np.ctypeslib.as_array(memory), strides=(step, 1))
