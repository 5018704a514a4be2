"""Notices that a worker's weights have changed since start-up, of which vLLM tells no connector."""

from __future__ import annotations

import functools
import hashlib
import secrets
import sys
from collections.abc import Iterator
from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.model_executor.model_loader.reload.layerwise import LAYERWISE_INFO

_PIECE = 1 << 20  # Elements at a time, so that a checksum needs about 24 MiB on the device.
_PROBE_ROWS = 16


class _ReloadCounter:
    """Counts the calls of `reload_weights` on the workers of this process."""

    count = 0

    @classmethod
    def install(cls) -> None:
        # The workers for other devices derive from this one.
        worker = getattr(sys.modules.get("vllm.v1.worker.gpu_worker"), "Worker", None)
        reload: Any = getattr(worker, "reload_weights", None)
        if worker is None or reload is None or hasattr(reload, "shmcache_counts"):
            return

        @functools.wraps(reload)
        def counting(*arguments: Any, **keywords: Any) -> Any:
            cls.count += 1
            return reload(*arguments, **keywords)

        counting.shmcache_counts = True  # type: ignore[attr-defined]
        worker.reload_weights = counting


class WeightsWatch:
    """Watches one worker's weights.

    With `checksums`, it takes a checksum of the weights now, to compare later ones with.
    """

    def __init__(self, config: VllmConfig, *, checksums: bool) -> None:
        _ReloadCounter.install()
        layers = config.compilation_config.static_forward_context.values()
        # A reload through any other route leaves each layer with a new list of loaded weights.
        self._info = next((LAYERWISE_INFO[one] for one in layers if one in LAYERWISE_INFO), None)
        self._seen = self._reloads()
        # vLLM registers every module of the model there, and of a drafter.
        self._modules = list(LAYERWISE_INFO) if checksums else []
        self._original = self._checksum() if checksums else ""

    def reloaded(self) -> bool:
        """Whether vLLM has reloaded the weights since start-up, or since the last `check`."""
        calls, loaded = self._reloads()
        return calls != self._seen[0] or loaded is not self._seen[1]

    def check(self) -> str:
        """Return "" if the weights are those of start-up, and otherwise a name for them."""
        self._seen = self._reloads()
        checksum = self._checksum()
        return "" if checksum == self._original else checksum

    def _reloads(self) -> tuple[int, object]:
        return _ReloadCounter.count, self._info and self._info.loaded_weights

    def _tensors(self) -> Iterator[torch.Tensor]:
        for module in self._modules:
            yield from module.parameters(recurse=False)
            for name, buffer in module.named_buffers(recurse=False):
                if name not in module._non_persistent_buffers_set:
                    yield buffer
            if hasattr(module, "cpu_linear") and not module.weight.numel():
                yield _probe(module)

    def _checksum(self) -> str:
        try:
            return checksum(list(self._tensors()))
        except Exception:  # Weights that cannot be read are not known to be unchanged.
            return secrets.token_hex(16)


def checksum(tensors: list[torch.Tensor]) -> str:
    """Return a digest of the tensors, which is computed on the devices that hold them.

    Each piece is reduced to a dot product with random 64-bit factors. Two pieces that differ have
    the same product with a probability of at most 2**-32.
    """
    generator = torch.Generator().manual_seed(0)
    factors = torch.randint(-(2**63), 2**63 - 1, (_PIECE,), generator=generator, device="cpu")
    factors_on = functools.cache(factors.to)
    digest = hashlib.sha256()
    for tensor in tensors:
        digest.update(repr((tensor.shape, tensor.dtype)).encode())
        if tensor.numel():
            products = [
                (piece.to(torch.int64) * factors_on(piece.device)[: len(piece)]).sum()
                for piece in _words(tensor.data).split(_PIECE)
            ]
            digest.update(repr(torch.stack(products).tolist()).encode())
    return digest.hexdigest()


def _probe(layer: Any) -> torch.Tensor:
    """Return a layer's output for fixed inputs. vLLM's kernels for CPUs hide their weights."""
    names = ("input_size_per_partition", "input_size", "embedding_dim")
    width = next(getattr(layer, name) for name in names if hasattr(layer, name))
    inputs = torch.randn(_PROBE_ROWS, width, generator=torch.Generator().manual_seed(0))
    return layer.cpu_linear(inputs.to(layer.weight.dtype), layer.weight, None)


def _words(tensor: torch.Tensor) -> torch.Tensor:
    """Return a tensor's bits as integers in memory order, which takes no copy if it is dense."""
    order = sorted(range(tensor.dim()), key=tensor.stride, reverse=True)
    flat = tensor.permute(order).contiguous().view(-1)
    if flat.nbytes % 4:
        return flat.view(torch.uint8)
    is_aligned = not flat.storage_offset() * flat.itemsize % 4
    return (flat if is_aligned else flat.clone()).view(torch.int32)
