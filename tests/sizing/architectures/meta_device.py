"""Runs full-size transformers models on the meta device, where tensors have shapes but no data."""

import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode
from transformers.initialization import no_init_weights


class RememberShapes(TorchDispatchMode):
    """Works out each operation's result once, since the meta kernels are slow and layers repeat."""

    def __init__(self):
        super().__init__()
        self.results = {}

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if operation is torch.ops.aten._local_scalar_dense.default and args[0].is_meta:
            return 0
        if operation.is_view or operation._schema.is_mutable:
            return operation(*args, **kwargs)
        key = (operation, _describe(args), _describe(list(kwargs.items())))
        if key in self.results:
            shape, strides, dtype = self.results[key]
            return torch.empty_strided(shape, strides, dtype=dtype, device="meta")
        result = operation(*args, **kwargs)
        if isinstance(result, torch.Tensor) and result.is_meta:
            self.results[key] = _describe(result)
        return result


def _describe(value):
    if isinstance(value, torch.Tensor):
        return value.shape, value.stride(), value.dtype
    return tuple(map(_describe, value)) if isinstance(value, list | tuple) else (type(value), value)


_SHAPES = RememberShapes()


def build(config):
    with torch.device("meta"), no_init_weights():
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def cache_after(model, tokens):
    """The cache that the model makes for a prompt of this length."""
    input_ids = torch.zeros((1, tokens), dtype=torch.long, device="meta")
    with torch.no_grad(), _SHAPES:
        output = model(input_ids, use_cache=True)
    return next(value for value in output.values() if isinstance(value, transformers.Cache))
