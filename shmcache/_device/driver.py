"""The calls that we make on NVIDIA's driver, which torch does not offer.

The driver is loaded at run time, so nothing here needs CUDA to build. Unlike a failed call of
the CUDA runtime, a failed call of the driver leaves no error behind for the engine to find.
"""

from __future__ import annotations

import ctypes
from ctypes import byref, c_char, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p
from typing import Any

import numpy as np
import numpy.typing as npt

from shmcache.errors import ShmCacheError

Addresses = npt.NDArray[np.int64]

#: The memory counts as registered for every GPU of the process. The runtime has the same flag.
REGISTER_PORTABLE = 1

_LIBRARY = "libcuda.so.1"
_CAPTURE_MODE_RELAXED = 2
_STREAM_NON_BLOCKING = 1
_ACCESS_IN_STREAM_ORDER = 1
_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEMORY = 91


class DeviceError(ShmCacheError):
    """A GPU or its driver refused a copy, or made a wrong one."""


class _CopyAttributes(ctypes.Structure):
    _fields_ = (("source_access_order", c_int), ("location_hints", c_int * 4), ("flags", c_uint))


class Driver:
    """The driver, for one GPU. Most calls need the thread to be between `enter` and `leave`."""

    def __init__(self, index: int) -> None:
        # A thread that lets go of the GIL may wait milliseconds to get it back, so the calls that
        # take microseconds keep it. Those that may block let go, so that the engine can run.
        self._brief, self._blocking = ctypes.PyDLL(_LIBRARY), ctypes.CDLL(_LIBRARY)
        device, self._context, version = c_int(), c_void_p(), c_int()
        self._call("cuInit", 0)
        self._call("cuDriverGetVersion", byref(version))
        self._call("cuDeviceGet", byref(device), index)
        self._call("cuDevicePrimaryCtxRetain", byref(self._context), device)  # torch uses it too.
        self._version, attribute = version.value, _CAN_USE_HOST_POINTER_FOR_REGISTERED_MEMORY
        self._call("cuDeviceGetAttribute", byref(same_addresses := c_int()), attribute, device)
        self._same_addresses = bool(same_addresses.value)

    @property
    def has_batch_copy(self) -> bool:
        # Where the GPU has its own addresses for registered memory, as under WSL 2, a batch copy
        # does not translate ours. It faults, which would end the engine even in a self-check.
        return self._version >= 12080 and self._same_addresses

    def enter(self) -> int:
        """Let this thread call the GPU without breaking another thread's graph capture.

        Returns the thread's capture mode, for `leave`.
        """
        mode = c_int(_CAPTURE_MODE_RELAXED)
        self._call("cuCtxPushCurrent_v2", self._context, brief=True)
        self._call("cuThreadExchangeStreamCaptureMode", byref(mode), brief=True)
        return mode.value

    def leave(self, mode: int) -> None:
        self._call("cuThreadExchangeStreamCaptureMode", byref(c_int(mode)), brief=True)
        self._call("cuCtxPopCurrent_v2", byref(c_void_p()), brief=True)

    def create_stream(self) -> int:
        """A stream of the highest priority, so that our short kernels pass the engine's queue."""
        stream, lowest, highest = c_void_p(), c_int(), c_int()
        self._call("cuCtxGetStreamPriorityRange", byref(lowest), byref(highest))
        self._call("cuStreamCreateWithPriority", byref(stream), _STREAM_NON_BLOCKING, highest)
        return stream.value or 0

    def memory(self) -> tuple[int, int]:
        self._call("cuMemGetInfo_v2", byref(free := c_size_t()), byref(total := c_size_t()))
        return free.value, total.value

    def register(self, address: int, nbytes: int) -> None:
        self._call("cuMemHostRegister_v2", c_void_p(address), c_size_t(nbytes), REGISTER_PORTABLE)

    def unregister(self, address: int) -> None:
        self._call("cuMemHostUnregister", c_void_p(address))

    def copy(self, target: int, source: int, nbytes: int, stream: int) -> None:
        self._call(
            "cuMemcpyAsync", c_uint64(target), c_uint64(source), c_size_t(nbytes), c_void_p(stream)
        )

    def copy_batch(
        self, targets: Addresses, sources: Addresses, lengths: Addresses, stream: int
    ) -> None:
        """Queue many copies, which run in any order. The arrays must be contiguous."""
        arguments = [
            *(byref(c_char.from_buffer(array.data)) for array in (targets, sources, lengths)),
            c_size_t(len(lengths)),
            byref(_CopyAttributes(_ACCESS_IN_STREAM_ORDER)),
            byref(c_size_t(0)),  # These attributes hold from the first copy on,
            c_size_t(1),  # and there are no others.
        ]
        if self._version >= 13000:
            self._call("cuMemcpyBatchAsync_v2", *arguments, c_void_p(stream))
        else:  # CUDA 12 also reports which copy failed.
            self._call("cuMemcpyBatchAsync", *arguments, byref(c_size_t()), c_void_p(stream))

    def load_kernel(self, ptx: bytes, name: bytes) -> c_void_p:
        """Compile a kernel for this GPU. It stays loaded for the life of the process."""
        module, kernel = c_void_p(), c_void_p()
        self._call("cuModuleLoadData", byref(module), c_char_p(ptx))
        self._call("cuModuleGetFunction", byref(kernel), module, c_char_p(name))
        return kernel

    def launch(
        self, kernel: c_void_p, grid: tuple[int, int], threads: int, stream: int, *arguments: Any
    ) -> None:
        """Queue a kernel. Its `arguments` are ctypes values, which the driver copies at once."""
        pointers = (c_void_p * len(arguments))(*map(ctypes.addressof, arguments))
        shape = (*grid, 1, threads, 1, 1)
        self._call(
            "cuLaunchKernel", kernel, *shape, 0, c_void_p(stream), pointers, None, brief=True
        )

    def _call(self, name: str, *arguments: Any, brief: bool = False) -> None:
        function = getattr(self._brief if brief else self._blocking, name, None)
        if function is None:
            raise DeviceError(f"the CUDA driver has no {name}")
        if status := function(*arguments):
            text = c_char_p()
            self._brief.cuGetErrorName(status, byref(text))
            raise DeviceError(f"{name} failed with {text.value.decode() if text.value else status}")
