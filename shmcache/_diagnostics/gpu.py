"""Proves each method of copying on this machine's GPU, and measures it beside a plain copy."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from shmcache._device.driver import DeviceError
from shmcache._device.gpu import gpu_of
from shmcache._device.host_range import HostRange
from shmcache._device.self_check import scratch_memory
from shmcache._device.stream import Stream
from shmcache._diagnostics.doctor import Finding
from shmcache._transfer.copier import STAGING_BYTES
from shmcache._transfer.job import chunks_per_batch
from shmcache._transfer.methods import METHODS, Method
from shmcache._transfer.pages import PagedKV
from shmcache._transfer.selection import select_method
from shmcache._util.sizes import KIB, MIB

#: From one rank of Llama 70B in blocks of 16 tokens, to Llama 8B in blocks of 64.
PAGE_SIZES = (8 * KIB, 32 * KIB, 64 * KIB, 256 * KIB)
#: How much is moved for each measurement, and so how much GPU and host memory it takes.
KV_BYTES = 512 * MIB
_LAYERS = 32
_REPEATS = 3


@dataclass(frozen=True)
class Speed:
    """One method's speed for one size of page. The method "plain" is one copy of pinned memory."""

    method: str
    page_bytes: int | None
    load_gb_per_second: float
    save_gb_per_second: float
    #: Whether an engine with such pages would choose this method.
    chosen: bool


def examine_gpu() -> tuple[list[Finding], list[Speed]]:
    """Check the first GPU that this process can see."""
    if not torch.cuda.is_available():
        fix = "Run this where the engine runs, with its build of torch and its GPUs visible."
        return [Finding("gpu", "failure", f"torch {torch.__version__} sees no GPU.", (fix,))], []
    try:
        return _examine(torch.device("cuda", 0))
    except (DeviceError, RuntimeError) as error:
        fix = "Free 1 GiB of the GPU's memory, or choose another GPU with CUDA_VISIBLE_DEVICES."
        return [Finding("gpu", "failure", f"The check could not run: {error}", (fix,))], []


def _examine(device: torch.device) -> tuple[list[Finding], list[Speed]]:
    gpu = gpu_of(device)
    stream = Stream(gpu, STAGING_BYTES // 2)
    failures: dict[str, str] = {}
    try:
        speeds = [_plain_speed(device)]
        layers = [
            torch.empty(KV_BYTES // _LAYERS, dtype=torch.uint8, device=device)
            for _ in range(_LAYERS)
        ]
        with scratch_memory(gpu, KV_BYTES) as (memory, _):
            for page_bytes in PAGE_SIZES:
                kv = PagedKV([layer.view(-1, page_bytes) for layer in layers])
                methods = []
                for name in METHODS:
                    try:
                        methods.append(select_method(kv, name, stream, stream))
                    except DeviceError as error:
                        failures[name] = str(error)
                chosen = select_method(kv, "auto", stream, stream).name if methods else None
                for method in methods:
                    move = partial(_move_all, method, kv, stream, memory)
                    speeds.append(
                        Speed(method.name, page_bytes, *_rates(move), method.name == chosen)
                    )
    finally:
        stream.close()
    return _findings(torch.cuda.get_device_name(device), failures, memory), speeds


def _findings(name: str, failures: dict[str, str], memory: HostRange) -> list[Finding]:
    if not (passed := [method for method in METHODS if method not in failures]):
        detail = f"No method copies correctly on the {name}, so engines will run uncached."
        findings = [Finding("gpu", "failure", detail)]
    else:
        findings = [Finding("gpu", "ok", f"These methods work on the {name}: {', '.join(passed)}.")]
    findings += [Finding("gpu", "warning", f"On this GPU {text}.") for text in failures.values()]
    if memory.failures:
        detail = "The driver would not pin shared memory, so copies will be several times slower."
        findings.append(Finding("gpu", "warning", detail))
    return findings


def _plain_speed(device: torch.device) -> Speed:
    host = torch.empty(KV_BYTES, dtype=torch.uint8, pin_memory=True)
    tensor = torch.empty(KV_BYTES, dtype=torch.uint8, device=device)

    def move(save: bool) -> None:
        host.copy_(tensor) if save else tensor.copy_(host)

    return Speed("plain", None, *_rates(move), chosen=False)


def _move_all(method: Method, kv: PagedKV, stream: Stream, memory: HostRange, save: bool) -> None:
    blocks = np.random.default_rng(0).permutation(kv.blocks)
    host = memory.address + np.arange(kv.blocks) * kv.block_bytes
    size = chunks_per_batch(kv.block_bytes)
    with stream.following(None):
        for batch in (slice(first, first + size) for first in range(0, kv.blocks, size)):
            method.move(stream, memory, host[batch], blocks[batch], save=save)


def _rates(move: Callable[[bool], None]) -> tuple[float, float]:
    """The median GB/s of a load and of a save."""

    def rate(save: bool) -> float:
        began = time.perf_counter()
        move(save)
        return KV_BYTES / (time.perf_counter() - began) / 1e9

    load, save = (statistics.median(rate(way) for _ in range(_REPEATS)) for way in (False, True))
    return round(load, 1), round(save, 1)
