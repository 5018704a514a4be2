"""Watches the weights in an engine's memory, which a trainer may change by any route at any time.

There are two checks. A *sample* reads a few bytes of every parameter, and so sees any update that
training makes, at the cost of one kernel launch. A *checksum* reads every byte, and names the
weights after a change.
"""

from __future__ import annotations

import hashlib
import itertools
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from operator import attrgetter
from typing import Any

import numpy as np
import torch
import xxhash

_SAMPLED_RUNS = 16384  # The parameters share these equally.
_LEAST_RUNS = 8
_RUNS_PER_EXPERT = 4
_RUN_BYTES = 4
_PIECE = 2 << 20  # Words at a time, so that a checksum needs 32 MiB on a GPU.


class Sample:
    """Bytes of the parameters that are being read. Any thread may ask for the outcome."""

    def __init__(self, reads: Sequence[_Read] = (), *, matches: bool | None = None) -> None:
        self._reads, self._matches, self._lock = reads, matches, threading.Lock()

    def is_ready(self) -> bool:
        return all(read.event is None or read.event.query() for read in self._reads)

    def matches(self) -> bool:
        """Wait for the bytes, and return whether they are those of the last checksum's weights."""
        with self._lock:
            if self._matches is None:
                outcomes = [read.matches() for read in self._reads]  # Each has to be waited for.
                self._matches = all(outcomes)
            return self._matches


class LiveWeights:
    """The weights of some models. Only the thread that runs the models may call this.

    Args:
        models: The modules at the top of each model.
        hidden: Gives tensors that stand for weights which a module keeps in no parameter.
        moves: Whether the engine itself rewrites a module's parameters, so that no sample may.
    """

    def __init__(
        self,
        models: Sequence[torch.nn.Module],
        hidden: Callable[[torch.nn.Module], Iterable[torch.Tensor]] = lambda module: (),
        moves: Callable[[torch.nn.Module], bool] = lambda module: False,
    ) -> None:
        self._models, self._hidden, self._moves = models, hidden, moves
        self._stamps: _Stamps | None = None
        self._gathers: list[_Gather] = []

    def checksum(self) -> str:
        """Return a name for the weights as they are now. Later samples are compared with them."""
        self._stamps = None  # If the rest raises, no sample matches.
        modules = self._all_modules()
        name = checksum(_plain(t for one in modules for t in (*_saved(one), *self._hidden(one))))
        self.watch()
        return name

    def watch(self) -> None:
        """Have later samples compared with the weights as they are now, without naming those."""
        self._stamps = None
        fixed = [module for module in self._all_modules() if not self._moves(module)]
        by_device: dict[torch.device, list[torch.Tensor]] = {}
        for tensor in _plain(tensor for module in fixed for tensor in _saved(module)):
            by_device.setdefault(tensor.device, []).append(tensor)
        if not by_device:
            raise ValueError("the model has no parameters that can be read")
        self._gathers = [_Gather(tensors) for tensors in by_device.values()]
        self._stamps = _Stamps(fixed)

    def sample(self) -> Sample:
        """Begin to read the sampled bytes, behind the work that this thread has given the GPU."""
        # The gathers hold bare addresses, so they must not run once a parameter has moved.
        if self._stamps is None or not self._stamps.hold():
            return Sample(matches=False)
        return Sample([gather.read() for gather in self._gathers])

    def _all_modules(self) -> list[torch.nn.Module]:
        return list(dict.fromkeys(one for model in self._models for one in model.modules()))


class _Stamps:
    """What changes when a module or a tensor is replaced, or torch sees a tensor written.

    This runs in most steps, over a thousand modules, so its loops are left to `map`.
    """

    def __init__(self, modules: Sequence[torch.nn.Module]) -> None:
        self._parents = [module for module in modules if module._modules]
        self._owners = [module for module in modules if module._parameters]
        #: The engine itself rewrites those buffers that a checkpoint would not hold.
        self._buffers = [
            (module._buffers, name)
            for module in modules
            for name in module._buffers.keys() - module._non_persistent_buffers_set
        ]
        tensors = self._tensors()
        self._has_wrappers = any(map(_is_wrapper, tensors))
        self._counted = [not tensor.is_inference() for tensor in self._unwrap(tensors)]
        self._first = self._read()

    def hold(self) -> bool:
        try:
            return self._read() == self._first
        except RuntimeError:  # A tensor of another kind has taken one's place.
            return False

    def _tensors(self) -> list[torch.Tensor]:
        parameters = _members("_parameters", self._owners)
        buffers = (table.get(name) for table, name in self._buffers)
        return [tensor for tensor in (*parameters, *buffers) if tensor is not None]

    def _unwrap(self, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        return list(_plain(tensors)) if self._has_wrappers else tensors

    def _read(self) -> object:
        tensors = self._unwrap(self._tensors())
        with torch._C.DisableTorchFunctionSubclass():
            return (
                list(map(id, _members("_modules", self._parents))),
                list(map(torch.Tensor.data_ptr, tensors)),
                list(map(attrgetter("nbytes"), tensors)),
                list(map(attrgetter("_version"), itertools.compress(tensors, self._counted))),
            )


def _members(table: str, modules: Iterable[torch.nn.Module]) -> Iterator[Any]:
    return itertools.chain.from_iterable(map(dict.values, map(attrgetter(table), modules)))


def _saved(module: torch.nn.Module) -> Iterator[torch.Tensor]:
    """The module's own tensors that a checkpoint would hold."""
    yield from module.parameters(recurse=False)
    for name, buffer in module.named_buffers(recurse=False):
        if name not in module._non_persistent_buffers_set:
            yield buffer


def _is_wrapper(tensor: torch.Tensor) -> bool:
    return hasattr(type(tensor), "__tensor_flatten__")


def _plain(tensors: Iterable[torch.Tensor]) -> Iterator[torch.Tensor]:
    """The tensors that hold bytes. A quantised one may wrap several of those."""
    for tensor in tensors:
        if _is_wrapper(tensor):
            names, _ = tensor.__tensor_flatten__()
            yield from _plain(getattr(tensor, name) for name in names)
        elif tensor.numel() and not tensor.is_meta:
            yield tensor


class _Gather:
    """Reads scattered bytes of many tensors on one device, with one kernel launch.

    It sees all their memory as one tensor of bytes, of which it touches only the sampled ones.
    That keeps no tensor alive, so weights that are replaced still give their memory back.
    """

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        self.device, chance, sampled = tensors[0].device, np.random.default_rng(0), []
        share = max(_LEAST_RUNS, _SAMPLED_RUNS // len(tensors))
        for tensor in tensors:
            # A mixture of experts stacks their matrices, and a trainer may update just one.
            experts = len(tensor) if tensor.dim() == 3 and min(tensor.shape) > 1 else 1
            runs = max(_RUNS_PER_EXPERT, share // experts) * experts
            last = sum(
                (n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True)
            )
            if not tensor.data_ptr():
                raise ValueError(f"a parameter of the type {type(tensor).__name__} has no address")
            nbytes = (last + 1) * tensor.itemsize
            if nbytes <= runs * _RUN_BYTES:
                offsets = np.arange(nbytes)
            else:
                edges = np.arange(runs + 1) * (nbytes // _RUN_BYTES) // runs
                starts = chance.integers(edges[:-1], edges[1:]) * _RUN_BYTES
                offsets = (starts[:, None] + np.arange(_RUN_BYTES)).ravel()
            sampled.append(offsets + tensor.data_ptr())
        addresses = np.sort(np.concatenate(sampled))
        first, end = int(addresses[0]), int(addresses[-1]) + 1
        self._memory = _bytes_at(first, end - first, self.device)
        self._index = torch.from_numpy(addresses - first).to(self.device)
        #: Host memory for the results. A buffer is here whenever no kernel may still write to it.
        self.idle_buffers: list[torch.Tensor] = []
        self.expected = self.read().result()

    def read(self) -> _Read:
        on_gpu, count = self.device.type == "cuda", len(self._index)
        if self.idle_buffers:
            buffer = self.idle_buffers.pop()
        else:
            buffer = torch.empty(count, dtype=torch.uint8, device="cpu", pin_memory=on_gpu)
        # A GPU reaches page-locked memory at the host's own address, so no copy has to follow.
        torch.take(self._memory, self._index, out=_bytes_at(buffer.data_ptr(), count, self.device))
        event = torch.cuda.current_stream(self.device).record_event() if on_gpu else None
        return _Read(self, buffer, event)


class _Read:
    def __init__(
        self, gather: _Gather, buffer: torch.Tensor, event: torch.cuda.Event | None
    ) -> None:
        self._gather, self._buffer, self.event = gather, buffer, event

    def result(self) -> bytes:
        """Wait for the bytes. This may be called once."""
        if self.event is not None:
            self.event.synchronize()
        data: bytes = self._buffer.numpy().tobytes()
        self._gather.idle_buffers.append(self._buffer)
        return data

    def matches(self) -> bool:
        return self.result() == self._gather.expected


def _bytes_at(address: int, nbytes: int, device: torch.device) -> torch.Tensor:
    storage = torch._C._construct_storage_from_data_pointer(address, device, nbytes)
    return torch.empty(0, dtype=torch.uint8, device=device).set_(storage, 0, (nbytes,), (1,))


def checksum(tensors: Iterable[torch.Tensor]) -> str:
    """Return a digest of the tensors, which is computed on the devices that hold them.

    On a GPU, each piece is reduced to a dot product with random 64-bit factors. Two pieces that
    differ have the same product with a probability of at most 2**-32.
    """
    digest = hashlib.sha256()
    factors: dict[torch.device, torch.Tensor] = {}
    products: dict[torch.device, list[torch.Tensor]] = {}
    for tensor in tensors:
        digest.update(repr((tensor.shape, tensor.dtype)).encode())
        words = _words(tensor.data)
        if (device := words.device).type == "cpu":
            digest.update(xxhash.xxh3_128_digest(words.numpy().data))
            continue
        if device not in factors:
            random = np.random.default_rng(0).bit_generator.random_raw(_PIECE).view(np.int64)
            factors[device], products[device] = torch.from_numpy(random).to(device), []
        for piece in words.split(_PIECE):
            products[device].append((piece * factors[device][: len(piece)]).sum())
    for sums in products.values():  # This is the only wait for each GPU.
        digest.update(repr(torch.stack(sums).tolist()).encode())
    return digest.hexdigest()[:32]


def _words(tensor: torch.Tensor) -> torch.Tensor:
    """Return a tensor's bits as integers in memory order, which takes no copy if it is dense."""
    order = sorted(range(tensor.dim()), key=tensor.stride, reverse=True)
    flat = tensor.permute(order).contiguous().view(-1)
    if flat.nbytes % 4:
        return flat.view(torch.uint8)
    is_aligned = not flat.storage_offset() * flat.itemsize % 4
    return (flat if is_aligned else flat.clone()).view(torch.int32)
