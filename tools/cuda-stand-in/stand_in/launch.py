"""Queues Python functions on torch's current stream, where they stand for kernels."""

import ctypes
import itertools
import traceback
from collections.abc import Callable

import torch

_runtime = ctypes.CDLL("libcudart.so.13")
_kernels: dict[int, Callable[[], object]] = {}
_numbers = itertools.count()


@ctypes.CFUNCTYPE(ctypes.c_bool, ctypes.c_uint64, ctypes.c_bool, ctypes.c_bool)
def _run(number: int, compute: bool, keep: bool) -> bool:
    kernel = _kernels[number] if keep else _kernels.pop(number)
    try:
        if compute:
            with torch.inference_mode():
                kernel()
    except Exception:
        traceback.print_exc()
        return False
    return True


def launch(kernel: Callable[[], object], device: int) -> None:
    """The kernel runs later, on the device's thread. It may use only `host_view`s of its data."""
    _kernels[number := next(_numbers)] = kernel
    with torch.cuda.device(device):
        stream = ctypes.c_void_p(torch._C._cuda_getCurrentRawStream(device))
        torch.cuda.check_error(
            _runtime.stand_in_launch_kernel(stream, _run, ctypes.c_uint64(number))
        )


def host_view(tensor: torch.Tensor) -> torch.Tensor:
    """A CPU tensor over the same bytes. Like a kernel's pointer, it keeps no memory allocated."""
    storage = tensor.untyped_storage()
    view = torch.empty(0, dtype=tensor.dtype, device="cpu")
    if not tensor.numel():
        return view.new_empty(tensor.shape)
    borrowed = torch._C._construct_storage_from_data_pointer(
        storage.data_ptr(), view.device, storage.nbytes()
    )
    return view.set_(borrowed, tensor.storage_offset(), tensor.shape, tensor.stride())
