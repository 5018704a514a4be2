"""CUDA's driver API through ctypes, with errors as exceptions."""

import contextlib
import ctypes
import mmap

import numpy as np
import pytest
import stand_in

PAGE = 4096
GLOBAL, THREAD_LOCAL, RELAXED = range(3)
STREAM_ORDER, ANY_ORDER = 1, 3


class CudaError(Exception):
    pass


def refused(name):
    return pytest.raises(CudaError, match=f"^CUDA_ERROR_{name}$")


def view(address, size=PAGE):
    """The bytes at an address as they are now, whatever work is queued."""
    return np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(address))


class Driver(contextlib.AbstractContextManager):
    def __init__(self, device=0):
        self.call("cuInit", 0)
        self.call("cuCtxPushCurrent_v2", self.create("cuDevicePrimaryCtxRetain", device))
        self._mappings = []

    def __exit__(self, *_):
        stand_in.reset()
        self.call("cuCtxSynchronize")
        for mapping, address in self._mappings:
            for page in range(address, address + len(mapping), PAGE):
                with contextlib.suppress(CudaError):
                    self.call("cuMemHostUnregister", page)
        self.call("cuCtxPopCurrent_v2", 0)

    @staticmethod
    def call(name, *arguments):
        words = (ctypes.c_uint64(a) if isinstance(a, int) else a for a in arguments)
        if error := getattr(stand_in.driver, name)(*words):
            text = ctypes.c_char_p()
            stand_in.driver.cuGetErrorName(error, ctypes.byref(text))
            raise CudaError(text.value.decode())

    def create(self, name, *arguments):
        result = ctypes.c_uint64()
        self.call(name, ctypes.byref(result), *arguments)
        return result.value

    def stream(self, *, blocking=False):
        return self.create("cuStreamCreate", int(not blocking))

    def record(self, stream):
        event = self.create("cuEventCreate", 0)
        self.call("cuEventRecord", event, stream)
        return event

    def device_memory(self, size=PAGE):
        return self.create("cuMemAlloc_v2", size)

    def host_memory(self, pages=1, *, registered=True):
        mapping = mmap.mmap(-1, pages * PAGE)
        address = ctypes.addressof(ctypes.c_char.from_buffer(mapping))
        self._mappings.append((mapping, address))
        if registered:
            self.register(address, pages * PAGE)
        return address

    def register(self, address, size=PAGE):
        self.call("cuMemHostRegister_v2", address, size, 0)

    def fill(self, address, value, stream):
        self.call("cuMemsetD8Async", address, value, PAGE, stream)

    def copy(self, target, source, stream, size=PAGE):
        self.call("cuMemcpyAsync", target, source, size, stream)

    def batch(self, copies, stream, *, order=STREAM_ORDER, old=False):
        """`copies` holds a target, a source and a size for each copy."""
        columns = [(ctypes.c_uint64 * len(copies))(*column) for column in zip(*copies, strict=True)]
        arguments = [*columns, len(copies), (ctypes.c_int * 6)(order), (ctypes.c_size_t * 1)(), 1]
        if old:
            self.call("cuMemcpyBatchAsync", *arguments, (ctypes.c_size_t * 1)(), stream)
        else:
            self.call("cuMemcpyBatchAsync_v2", *arguments, stream)

    def finish(self, stream):
        self.call("cuStreamSynchronize", stream)

    def kernel(self, ptx, name):
        module = self.create("cuModuleLoadData", ptx.encode())
        return self.create("cuModuleGetFunction", module, name.encode())

    def launch(self, function, stream, parameters, grid=(1, 1, 1), block=(1, 1, 1)):
        pointers = (ctypes.c_void_p * len(parameters))(*map(ctypes.addressof, parameters))
        self.call("cuLaunchKernel", function, *grid, *block, 0, stream, pointers, 0)
