"""Describing buffers, arrays, tensors and lists of them as memory that C can copy."""

from __future__ import annotations

import sys
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import lru_cache, partial
from typing import Any, Protocol, TypeAlias, cast

import numpy as np
import numpy.typing as npt

from shmcache._pool.native import NULL, address_of, ffi
from shmcache._pool.tensor_meta import DType, dtype_name, label_for_bytes, label_of

#: The fields of a shmc_value: data, nbytes, span_count and label.
Fields = tuple[Any, int, int, Any]

_from_buffer = ffi.from_buffer
_POINTER, _VALUES = ffi.typeof("void *"), ffi.typeof("shmc_value[]")


class Spans:
    """Runs of host memory, given by address, that stand for one value.

    This is how an engine's pages are gathered and scattered with no Python work for each page.
    Nothing can check the addresses, so a wrong one crashes the process or corrupts its memory.

    Args:
        addresses: The start of each run, in the order of the value's bytes.
        lengths: The bytes in each run, or one number for all of them.
        owner: An object that is kept alive with the addresses, such as the array that they are in.
        dtype: What the bytes hold. A store records it, and a read must match it.

    Raises:
        TypeError: An address or a length is not an integer.
        ValueError: One is negative, or the total is not a whole number of `dtype`.

    Example:
        >>> pages = numpy.zeros((100, 4096), numpy.uint8)
        >>> addresses = pages.ctypes.data + 4096 * numpy.array([7, 2, 40])
        >>> cache.put(key, Spans(addresses, 4096, owner=pages))
    """

    __slots__ = ("_label", "_owner", "_table", "nbytes")

    def __init__(
        self,
        addresses: npt.ArrayLike,
        lengths: npt.ArrayLike,
        owner: object = None,
        dtype: DType | None = None,
    ) -> None:
        starts, sizes = np.asarray(addresses), np.asarray(lengths)
        if starts.size and (starts.dtype.kind not in "iu" or sizes.dtype.kind not in "iu"):
            raise TypeError("addresses and lengths must be integers")
        table = np.empty((*starts.shape, 2), np.int64)
        table[..., 0], table[..., 1] = starts, sizes
        self._table = table.reshape(-1, 2)
        if table.size and table.min() < 0:
            raise ValueError("addresses and lengths cannot be negative")
        self._owner = owner
        self.nbytes = int(self._table[:, 1].sum())
        """The total length of the runs."""
        self._label = NULL if dtype is None else _flat_label(self.nbytes, cast(Hashable, dtype))


class Buffer(Protocol):
    """An object with the buffer protocol, such as bytes, a bytearray, a memoryview or an mmap."""

    def __buffer__(self, flags: int, /) -> memoryview: ...


class Tensor(Protocol):
    """A torch tensor, described so that torch need not be installed."""

    def data_ptr(self) -> int: ...


Part: TypeAlias = Buffer | npt.NDArray[Any] | np.generic | Tensor | Spans

#: What a chunk is stored from or read into: a buffer, an array, a tensor, a `Spans`, or a flat
#: list or tuple of those, whose bytes are joined. A destination must be writable.
Value: TypeAlias = Part | Sequence[Part]


@lru_cache(maxsize=256)
def _label(dtype: Any, shape: tuple[int, ...]) -> Any:
    return _from_buffer(label_of(dtype, shape))


@lru_cache(maxsize=256)
def _flat_label(nbytes: int, dtype: Any) -> Any:
    return _from_buffer(label_for_bytes(nbytes, dtype, None))


def plain_fields(value: Any, writable: bool) -> Fields | None:
    """Return the fields of a value that C can copy as it lies. Others need a `PreparedValue`.

    The fields are valid for as long as the value lives. A read must match the chunk's dtype but
    not its shape, so a destination's label has no shape.
    """
    kind = type(value)
    if kind is np.ndarray:
        if value.flags.carray if writable else value.flags.c_contiguous:
            label = _label(value.dtype, () if writable else value.shape)
            return _from_buffer(value), value.nbytes, 0, label
    elif kind is bytearray or (kind is bytes and not writable):
        return _from_buffer(value), len(value), 0, NULL
    elif kind is Spans:
        return _from_buffer(value._table), value.nbytes, len(value._table), value._label
    elif kind is memoryview:
        if value.c_contiguous and value.format != "O" and not (writable and value.readonly):
            return _from_buffer(value), value.nbytes, 0, NULL
    elif is_tensor(value) and not _is_on_device(value) and _is_in_order(value):
        label = _label(value.dtype, () if writable else value.shape)
        return ffi.cast(_POINTER, value.data_ptr()), value.nbytes, 0, label
    return None


class PreparedValue:
    """Any value or destination, described in the terms of shmc_value.

    A part that is not contiguous goes through a temporary, which `finish` copies back. If any
    part is on a device, C cannot copy it: `device_parts` then holds all the parts.
    """

    __slots__ = (
        "_copy_backs",
        "_keep",
        "data",
        "device_parts",
        "label",
        "nbytes",
        "source",
        "span_count",
    )

    def __init__(self, value: Any, *, writable: bool) -> None:
        self.source = value
        self._keep: list[Any] = []
        self._copy_backs: list[Callable[[], object]] = []
        self.device_parts: list[Any] | None = None
        self.span_count = 0
        self.label: Any = NULL
        self.data: Any = NULL
        if isinstance(value, Spans):
            self._use_table(value._table, value.nbytes)
            self.label = value._label
        elif isinstance(value, list | tuple):
            self._gather(value, writable)
        else:
            if isinstance(value, np.ndarray | np.generic) or is_tensor(value):
                self.label = _label(value.dtype, () if writable else value.shape)
            if _is_on_device(value):
                self.device_parts, self.nbytes = [value], _size_of(value)
            else:
                self.data, self.nbytes = self._locate(value, writable)

    @property
    def label_bytes(self) -> bytes | None:
        return None if self.label is NULL else bytes(ffi.buffer(self.label))

    @property
    def fields(self) -> Fields:
        return self.data, self.nbytes, self.span_count, self.label

    def finish(self) -> None:
        """Move what was read into temporaries to the caller's strided parts."""
        for copy_back in self._copy_backs:
            copy_back()

    def _use_table(self, table: npt.NDArray[np.int64], nbytes: int) -> None:
        self.data, self.span_count, self.nbytes = ffi.from_buffer(table), len(table), nbytes

    def _gather(self, parts: list[Any] | tuple[Any, ...], writable: bool) -> None:
        if writable:
            self.label = _shared_dtype(parts)
        if any(map(_is_on_device, parts)):
            self.device_parts, self.nbytes = list(parts), sum(map(_size_of, parts))
            return
        rows: list[Any] = []
        for part in parts:
            if isinstance(part, Spans):
                rows += part._table.tolist()
            else:
                data, nbytes = self._locate(part, writable)
                self._keep.append(data)
                rows.append((address_of(data), nbytes))
        self._use_table(np.array(rows, np.int64), sum(length for _, length in rows))

    def _locate(self, part: Any, writable: bool) -> tuple[Any, int]:
        if is_tensor(part):
            return self._locate_tensor(part, writable)
        if not isinstance(part, np.ndarray):
            part = _as_view(part)
        elif part.dtype.hasobject:
            raise TypeError("an array of Python objects cannot be stored")
        is_array = isinstance(part, np.ndarray)
        if writable and (not part.flags.writeable if is_array else part.readonly):
            raise TypeError("the destination is read-only")
        if not (part.flags.c_contiguous if is_array else part.c_contiguous):
            strided = np.asarray(part)
            part = np.empty(strided.shape, strided.dtype) if writable else strided.copy()
            if writable:
                self._copy_backs.append(partial(np.copyto, strided, part))
        return ffi.from_buffer(part), part.nbytes

    def _locate_tensor(self, tensor: Any, writable: bool) -> tuple[Any, int]:
        if not _is_in_order(tensor):
            strided = tensor.detach()
            tensor = strided.new_empty(strided.shape)
            if writable:
                self._copy_backs.append(partial(_copy_tensor, strided, tensor))
            else:
                _copy_tensor(tensor, strided)
            self._keep.append(tensor)
        return ffi.cast(_POINTER, tensor.data_ptr()), tensor.nbytes


def is_tensor(value: Any) -> bool:
    # A program that has a tensor has already imported torch.
    torch = sys.modules.get("torch")
    return isinstance(value, getattr(torch, "Tensor", ()))


def _is_on_device(value: Any) -> bool:
    if not is_tensor(value):
        return False
    dense = value.layout is sys.modules["torch"].strided and not value.is_quantized
    if not dense or value.is_meta or not _has_its_memory(value):
        raise TypeError("only a dense tensor that holds data can be stored or filled")
    return not value.is_cpu


def _has_its_memory(tensor: Any) -> bool:
    """A wrapper such as DTensor has no memory, and a storage can shrink beneath its tensors."""
    if not (count := tensor.numel()):
        return True
    if not tensor.is_contiguous():
        steps = zip(tensor.shape, tensor.stride(), strict=True)
        count = 1 + sum((size - 1) * stride for size, stride in steps)
    end = (tensor.storage_offset() + count) * tensor.element_size()
    return bool(tensor.data_ptr() and end <= tensor.untyped_storage().nbytes())


def _is_in_order(tensor: Any) -> bool:
    """Return whether its bytes are its elements in order, with no lazy negation or conjugation."""
    return bool(tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg())


def _as_view(value: Any) -> memoryview:
    try:
        view = memoryview(value)
    except TypeError:
        raise TypeError(
            "a value must be a buffer, an array, a tensor or a flat list of them, "
            f"not {type(value).__name__}"
        ) from None
    if view.format == "O":
        raise TypeError("an array of Python objects cannot be stored")
    return view


def _size_of(part: Any) -> int:
    return int((part if hasattr(part, "nbytes") else _as_view(part)).nbytes)


def _shared_dtype(parts: list[Any] | tuple[Any, ...]) -> Any:
    """Return a label for a read to match, if all the parts have one dtype."""
    dtypes = {getattr(part, "dtype", None) for part in parts}
    if len(dtypes) != 1 or None in dtypes:
        return NULL
    return _label(dtype_name(dtypes.pop()), ())


def _copy_tensor(to: Any, source: Any) -> None:
    # In inference mode, torch lets us write to any tensor, whichever mode it was made in.
    with sys.modules["torch"].inference_mode():
        to.copy_(source)


class Batch:
    """Values for one call. It keeps alive all that its `array` of shmc_value points to."""

    __slots__ = ("_prepared", "array", "fields", "on_device", "sources")

    def __init__(self, values: Iterable[Any], *, writable: bool) -> None:
        self.sources = list(values)
        self.fields: list[Fields] = []
        self.on_device = False
        self._prepared: dict[int, PreparedValue] = {}
        for source in self.sources:
            fields = plain_fields(source, writable)
            if fields is None:
                self._prepared[len(self.fields)] = value = PreparedValue(source, writable=writable)
                self.on_device |= value.device_parts is not None
                fields = value.fields
            self.fields.append(fields)
        self.array = ffi.new(_VALUES, self.fields)

    def finish(self, count: int) -> None:
        """Complete the first `count` destinations, which C has filled."""
        for position, value in self._prepared.items():
            if position < count:
                value.finish()
