"""Identifies the weights that a worker loaded at start-up: the model's, and a drafter's."""

from __future__ import annotations

import functools
import hashlib
import secrets
import sys
from collections.abc import Iterator
from typing import Any

import torch
from vllm.config import VllmConfig

from shmcache.integrations._common.connection import known_copies
from shmcache.integrations._common.files import UnknownWeights
from shmcache.integrations._common.weights import Weights, identify_weights, named_weights
from shmcache.integrations.vllm import _internals
from shmcache.integrations.vllm._identity.adapters import WorkerAdapters, loads_of_this_process
from shmcache.integrations.vllm._identity.fields import draft_model, source_of
from shmcache.integrations.vllm._messages import IdentityQuery, LoadedWeights, RankReport, Scope
from shmcache.integrations.vllm._options import Options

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
        self._info = next(
            (
                _internals.get("LAYERWISE_INFO")[one]
                for one in layers
                if one in _internals.get("LAYERWISE_INFO")
            ),
            None,
        )
        self._seen = self._reloads()
        # vLLM registers every module of the model there, and of a drafter.
        self._modules = list(_internals.get("LAYERWISE_INFO")) if checksums else []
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


class WorkerIdentity:
    """The identity of one worker's weights. Only the engine's own thread may call it."""

    def __init__(self, config: VllmConfig, options: Options) -> None:
        self._config, self._options = config, options
        self._known = {} if options.weights_id else known_copies(options.pool)
        self._parts = [self._identify(config.model_config, config.load_config)]
        if draft := draft_model(config):
            load = config.speculative_config.draft_load_config or config.load_config
            self._parts.append(self._identify(draft, load))
        self._watch = WeightsWatch(config, checksums=not options.clear_on_reset)
        # An engine that is set up for new weights shares with no other, and resets its own KV.
        self._expects_reloads = config.weight_transfer_config is not None
        self._adapters = WorkerAdapters(loads_of_this_process() if config.lora_config else None)
        self._query = IdentityQuery()
        self._checked = 0, ""
        #: Whether the weights may no longer be those that the namespace stands for.
        self.reloaded = False

    def begin_step(self, query: IdentityQuery) -> None:
        self._query = query
        if query.check_after_reset > self._checked[0]:
            self._checked = query.check_after_reset, self._watch.check()
        self.reloaded = not self._expects_reloads and self._watch.reloaded()
        if query.adapters:
            self._adapters.ask(query.adapters)

    def allows(self, scope: Scope) -> bool:
        """Whether this worker's weights are still those that a load or save was planned for."""
        if self.reloaded or scope.resets < self._checked[0]:
            return False
        return scope.question is None or self._adapters.holds(scope.question)

    def report(self) -> RankReport | None:
        answers, revoked = self._adapters.news()
        if not (self._query.wants_report or self.reloaded or answers or revoked):
            return None
        step = self._query.step
        return RankReport(step, self.loaded(), self.reloaded, self._checked, answers, revoked)

    def close(self) -> None:
        self._adapters.close()

    def loaded(self, *, at_start_up: bool = False) -> LoadedWeights | None:
        """Return the weights' identity, or None while they are being hashed."""
        contents = []
        for part in self._parts:
            try:
                content = part.content(part.start_up_wait() if at_start_up else 0.0)
            except UnknownWeights as reason:
                return LoadedWeights(problem=str(reason))
            if content is None:
                return None
            contents.append(content)
        return LoadedWeights(tuple(contents), tuple(part.copy for part in self._parts))

    def _identify(self, model: Any, load: Any) -> Weights:
        config, options, source = self._config, self._options, source_of(model)
        if config.weight_transfer_config is not None:
            return Weights.unknown("its weights can be replaced while it runs")
        if options.weights_id and source == source_of(config.model_config):
            return named_weights(options.weights_id)
        weights = identify_weights(
            source,
            revision=None if model.model_weights else model.revision,
            loaded_after=_internals.started_ns(config),
            cache_dir=load.download_dir,
            known=self._known,
            needs_weights=load.load_format not in ("dummy", "tensorizer"),
        )
        if weights.out_of_reach and (options.weights_version or options.weights_id):
            return named_weights(f"source:{source}@{model.revision}{options.weights_id}")
        return weights
