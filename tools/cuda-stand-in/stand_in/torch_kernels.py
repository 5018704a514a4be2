"""Replaces torch's CUDA kernels with its CPU kernels, which run late and in stream order.

Everything else is the real CUDA build: the allocator, streams, events, views and plain copies.
An operator's outputs are allocated at once, with the shapes that the meta device gives them.
Only operators whose shapes depend on the data wait for their stream, as they do on a GPU.
"""

import functools
import warnings
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map

from stand_in.launch import host_view, launch

# These launch no kernel of their own. `_copy` deals with `copy_`.
_NATIVE = {
    *("empty", "empty_strided", "resize_", "set_", "record_stream", "is_set_to", "is_pinned"),
    *("view", "view_as_real", "view_as_complex", "as_strided", "unfold", "_reshape_alias"),
    *("copy_", "_local_scalar_dense", "_efficientzerotensor", "_fused_sdp_choice"),
}
_CPU, _META = torch.device("cpu"), torch.device("meta")
_library = torch.library.Library("aten", "IMPL")


def install() -> None:
    """torch calls this at the end of its import, through an entry point."""
    copy = functools.partial(_copy, torch.library.get_kernel("aten::copy_", "CUDA"))
    with warnings.catch_warnings(action="ignore"):  # torch warns of a replaced kernel
        _library.impl("copy_", copy, "CUDA", with_keyset=True)
        for qualified in torch._C._dispatch_get_registrations_for_dispatch_key("CUDA"):
            namespace, _, name = qualified.partition("::")
            if namespace == "aten" and name.partition(".")[0] not in _NATIVE:
                _library.impl(name, functools.partial(_emulate, name), "CUDA")


def _for_kernel(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return host_view(value) if value.is_cuda else value.clone()
    if isinstance(value, torch.Generator):
        return None
    return _CPU if isinstance(value, torch.device) else value


def _for_shapes(value: Any) -> Any:
    if isinstance(value, torch.Tensor) and value.is_cuda:
        return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device=_META)
    if isinstance(value, torch.Generator):
        return None
    return _META if isinstance(value, torch.device) else value


def _device_of(arguments: Any) -> int:
    places = (getattr(value, "device", value) for value in tree_leaves(arguments))
    indices = {p.index for p in places if isinstance(p, torch.device) and p.type == "cuda"}
    if len(indices - {None}) > 1:
        raise RuntimeError("Expected all tensors to be on the same device")
    return min(indices - {None}, default=torch.cuda.current_device())


def _needs_data(operator: Any, arguments: Any) -> bool:
    if operator.overloadpacket is torch.ops.aten.index:
        return any(index is not None and index.dtype == torch.bool for index in arguments[1])
    return bool(
        {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output} & {*operator.tags}
    )


def _emulate(name: str, *args: Any, **kwargs: Any) -> Any:
    packet, _, overload = name.partition(".")
    operator = getattr(getattr(torch.ops.aten, packet), overload or "default")
    schema = operator._schema
    device = _device_of((args, kwargs))
    kwargs.pop("pin_memory", None)
    given = [kwargs[argument.name] for argument in schema.arguments if argument.is_out]

    def bind(convert: Any) -> Any:
        return functools.partial(operator, *tree_map(convert, args), **tree_map(convert, kwargs))

    def allocate(like: Any) -> Any:
        if not isinstance(like, torch.Tensor):
            return like
        return torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device=device)

    if schema.is_mutable and not given:
        launch(bind(_for_kernel), device)
        return args[0] if schema.returns else None

    # An output that is given may have the wrong size, so it is written as a new one would be.
    for argument in schema.arguments:
        if argument.is_out:
            kwargs[argument.name] = kwargs[argument.name].new_empty(0)
    compute = bind(_for_kernel)
    try:
        shapes = None if _needs_data(operator, args) else bind(_for_shapes)()
    except NotImplementedError:
        shapes = None
    if shapes is None:
        torch.cuda.current_stream(device).synchronize()
        shapes = compute()
        compute = lambda: shapes  # noqa: E731
    for output, like in zip(given, tree_leaves(shapes), strict=False):
        if output.shape != like.shape:
            output.resize_(like.shape)
    outputs = (
        (given[0] if len(given) == 1 else tuple(given)) if given else tree_map(allocate, shapes)
    )
    targets = tree_leaves(tree_map(_for_kernel, outputs))

    def kernel() -> None:
        for target, result in zip(targets, tree_leaves(compute()), strict=True):
            if isinstance(target, torch.Tensor):
                target.copy_(result)

    launch(kernel, device)
    return outputs


def _copy(native: Any, keys: Any, target: Any, source: Any, non_blocking: bool = False) -> Any:
    """Leaves to torch what it does with one memcpy, and what it splits into such copies."""
    if not isinstance(source, torch.Tensor):
        return target.fill_(source)
    same_layout = source.shape == target.shape and source.dtype == target.dtype
    plain = same_layout and source.is_contiguous() and target.is_contiguous()
    if plain or source.device != target.device:
        return native.call_boxed(keys, target, source, non_blocking)
    source = source.expand_as(target)
    launch(functools.partial(host_view(target).copy_, host_view(source)), target.device.index)
    return target
