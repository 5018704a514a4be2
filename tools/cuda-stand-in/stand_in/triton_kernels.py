"""Makes Triton's interpreter run each kernel late and in stream order, on the device's memory."""

import inspect
from typing import Any

import torch
from triton.runtime.interpreter import GridExecutor

from stand_in.launch import host_view, launch

_interpret = GridExecutor.__call__


def install() -> None:
    GridExecutor.__call__ = _launch
    # The interpreter would work on copies of the arguments. Kernels also follow pointers that are
    # stored in tensors, so they must work in place.
    GridExecutor._init_args_hst = lambda _, args, kwargs: (args, kwargs)
    GridExecutor._restore_args_dev = lambda *_: None


def _for_kernel(value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return value
    if not value.is_cuda and value.numel() and not value.is_pinned():
        raise ValueError("a Triton kernel cannot access a pageable CPU tensor")
    return host_view(value)


def _launch(executor: GridExecutor, *args: Any, **kwargs: Any) -> None:
    if callable(executor.grid):
        named = {name: value for name, value in kwargs.items() if name in executor.arg_names}
        executor.grid = executor.grid(inspect.getcallargs(executor.fn, *args, **named))
    views = [_for_kernel(value) for value in args]
    named_views = {name: _for_kernel(value) for name, value in kwargs.items()}
    launch(lambda: _interpret(executor, *views, **named_views), torch.cuda.current_device())
