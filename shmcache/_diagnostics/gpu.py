"""Proves and times each method of copying on a GPU, and measures what registering a pool costs."""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import os
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import torch

from shmcache._device import budget
from shmcache._device.driver import DeviceError
from shmcache._device.gpu import Gpu, gpu_of
from shmcache._device.host_range import HostRange
from shmcache._device.self_check import scratch_memory
from shmcache._device.settings import METHODS, forced_method, registration_memory
from shmcache._device.stream import Stream
from shmcache._diagnostics.doctor import Finding
from shmcache._pool import limits
from shmcache._pool.location import Location
from shmcache._pool.mapping import Pool
from shmcache._transfer.copier import STAGING_BYTES
from shmcache._transfer.job import chunks_per_batch
from shmcache._transfer.methods import Method
from shmcache._transfer.pages import PagedKV
from shmcache._transfer.selection import select_method
from shmcache._util import procfs
from shmcache._util.sizes import GIB, KIB, MIB, RelativeSize, format_size
from shmcache.errors import ShmCacheError

#: From one rank of Llama 70B in blocks of 16 tokens, to Llama 8B in blocks of 64.
PAGE_SIZES = (8 * KIB, 32 * KIB, 64 * KIB, 256 * KIB)
#: How much is moved for each measurement, and so how much GPU and host memory it takes.
KV_BYTES = 512 * MIB
#: How much is registered to measure the cost. The GPU's page tables grow in steps of 2 MiB.
REGISTERED_BYTES = 4 * GIB
_CHECK_BYTES = 5 * GIB // 4  # The KV, the staging buffer, and this process's context on the GPU.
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


@dataclass(frozen=True)
class RegistrationCost:
    """What each rank takes for each GiB of pool that it registers."""

    gpu_bytes_per_gib: int
    kernel_bytes_per_gib: int
    seconds_per_gib: float


@dataclass(frozen=True)
class GpuReport:
    findings: list[Finding]
    speeds: list[Speed] = field(default_factory=list)
    registration: RegistrationCost | None = None


def examine_gpu(location: Location, size: int | RelativeSize | None) -> GpuReport:
    """Check the first GPU that this process can see, for the pool or else for one of `size`."""
    forced = forced_method()
    if not torch.cuda.is_available():
        fix = "Run this where the engine runs, with its build of torch and its GPUs visible."
        detail = f"torch {torch.__version__} sees no GPU."
        return GpuReport([Finding("gpu", "failure", detail, (fix,))])
    device = torch.device("cuda", 0)
    fix = "Run it before the engine starts, or choose an idle GPU with CUDA_VISIBLE_DEVICES."
    try:
        free, total = _memory_without_a_context(device) or torch.cuda.mem_get_info(device)
        if free < min(_CHECK_BYTES / budget.SPARE_SHARE, 0.75 * total):
            detail = (
                f"The check did not run. It takes {format_size(_CHECK_BYTES)} of GPU memory, and "
                f"the programs on this GPU may need the {format_size(free)} that is free."
            )
            return GpuReport([Finding("gpu", "warning", detail, (fix,))])
        gpu = gpu_of(device)
        findings, speeds = _examine_methods(gpu, [forced] if forced else METHODS, forced or "auto")
        cost, pool_size = _measure_registration(gpu, location)
    except (DeviceError, RuntimeError) as error:
        return GpuReport([Finding("gpu", "failure", f"The check could not run: {error}", (fix,))])
    if isinstance(size, RelativeSize):
        size = pool_size or _size_that_would_fit(size, location)
    if cost:
        findings.append(_registration_finding(cost, size or pool_size, total))
    return GpuReport(findings, speeds, cost)


def _size_that_would_fit(size: RelativeSize, location: Location) -> int:
    if not os.path.isdir(location.directory):
        return 0
    return limits.size_of(size, limits.find(location.directory), extra=limits.DAEMON_BYTES)


def _memory_without_a_context(device: torch.device) -> tuple[int, int] | None:
    """The GPU's free and total bytes by NVML, or None where that cannot tell, as under ROCm.

    CUDA tells them only to a process with a context, which alone can use up an engine's margin.
    """
    try:
        nvml = ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        return None
    if nvml.nvmlInit_v2():
        return None
    uuid = torch.cuda.get_device_properties(device).uuid
    handle, figures = ctypes.c_void_p(), (ctypes.c_uint64 * 3)()
    names = (f"{kind}-{uuid}".encode() for kind in ("GPU", "MIG"))
    found = any(not nvml.nvmlDeviceGetHandleByUUID(name, ctypes.byref(handle)) for name in names)
    known = found and not nvml.nvmlDeviceGetMemoryInfo(handle, figures)
    nvml.nvmlShutdown()
    total, free, _used = figures
    return (free, total) if known else None


def _examine_methods(
    gpu: Gpu, names: Sequence[str], wanted: str
) -> tuple[list[Finding], list[Speed]]:
    stream = Stream(gpu, STAGING_BYTES // 2)
    failures: dict[str, str] = {}
    try:
        speeds = [_plain_speed(torch.empty(KV_BYTES, dtype=torch.uint8, device=gpu.device))]
        torch.cuda.empty_cache()
        layers = [
            torch.empty(KV_BYTES // _LAYERS, dtype=torch.uint8, device=gpu.device)
            for _ in range(_LAYERS)
        ]
        with scratch_memory(gpu, KV_BYTES) as (memory, _):
            for page_bytes in PAGE_SIZES:
                kv = PagedKV([layer.view(-1, page_bytes) for layer in layers])
                methods = []
                for name in names:
                    try:
                        methods.append(select_method(kv, name, stream, stream))
                    except DeviceError as error:
                        failures[name] = str(error)
                chosen = select_method(kv, wanted, stream, stream).name if methods else None
                for method in methods:
                    move = partial(_move_all, method, kv, stream, memory)
                    speeds.append(
                        Speed(method.name, page_bytes, *_rates(move), method.name == chosen)
                    )
    finally:
        stream.close()
    passed = [name for name in names if name not in failures]
    return _findings(torch.cuda.get_device_name(gpu.device), passed, failures, memory), speeds


def _findings(
    name: str, passed: list[str], failures: dict[str, str], memory: HostRange
) -> list[Finding]:
    if not passed:
        detail = f"No method copies correctly on the {name}, so engines will run uncached."
        findings = [Finding("gpu", "failure", detail)]
    else:
        findings = [Finding("gpu", "ok", f"These methods work on the {name}: {', '.join(passed)}.")]
    findings += [Finding("gpu", "warning", f"On this GPU {text}.") for text in failures.values()]
    if memory.failures:
        detail = "The driver would not pin shared memory, so copies will be several times slower."
        findings.append(Finding("gpu", "warning", detail))
    return findings


def _measure_registration(gpu: Gpu, location: Location) -> tuple[RegistrationCost | None, int]:
    """The cost, unless nothing could be registered, and the size of the pool, or 0 for none.

    A pool that is large enough is measured itself, which takes no memory and has the right pages.
    """
    size = 0
    with contextlib.suppress(ShmCacheError):
        size = (pool := Pool.open(location)).size
    if size >= REGISTERED_BYTES:
        return _cost_of(gpu, HostRange(gpu, pool.address, REGISTERED_BYTES)), size
    room = limits.largest_pool([limit for limit in limits.find("/") if limit.is_memory])
    nbytes = max(min(REGISTERED_BYTES, room // 4) // MIB, 1) * MIB
    scratch = np.frombuffer(mmap.mmap(-1, nbytes, mmap.MAP_SHARED | mmap.MAP_POPULATE), np.uint8)
    return _cost_of(gpu, HostRange(gpu, scratch.ctypes.data, nbytes)), size


def _cost_of(gpu: Gpu, memory: HostRange) -> RegistrationCost | None:
    free, kernel, began = gpu.memory()[0], _kernel_bytes(), time.perf_counter()
    try:
        while not memory.complete:
            memory.register_step(large=True)
        if not (gib := memory.registered_bytes / GIB):
            return None
        return RegistrationCost(
            seconds_per_gib=round((time.perf_counter() - began) / gib, 4),
            gpu_bytes_per_gib=max(round((free - gpu.memory()[0]) / gib), 0),
            kernel_bytes_per_gib=max(round((_kernel_bytes() - kernel) / gib), 0),
        )
    finally:
        while memory.unregister_step():
            pass


def _kernel_bytes() -> int:
    """The kinds of kernel memory in which a driver keeps its lists of pages."""
    table = procfs.read_table(procfs.ROOT / "proc/meminfo")
    return table.get("VmallocUsed", 0) + table.get("SUnreclaim", 0)


def _registration_finding(cost: RegistrationCost, size: int, gpu_bytes: int) -> Finding:
    detail = (
        f"For each GiB of pool, each rank takes {format_size(cost.gpu_bytes_per_gib)} on its GPU, "
        f"{format_size(cost.kernel_bytes_per_gib)} in the kernel and "
        f"{cost.seconds_per_gib * 1e3:.0f} ms to register it."
    )
    on_gpu, in_kernel = (
        cost.gpu_bytes_per_gib * size // GIB,
        cost.kernel_bytes_per_gib * size // GIB,
    )
    if size:
        detail += (
            f" For {format_size(size)}, that is {format_size(on_gpu)} on the GPU and "
            f"{format_size(in_kernel)} in the kernel."
        )
    given = registration_memory()
    if on_gpu <= (budget.LEAST_ALLOWANCE if given is None else given):
        return Finding("gpu memory", "ok", detail)
    detail += " An engine that fills its GPU will register only a part, and copy the rest slowly."
    fix = budget.how_to_make_room(budget.allowance_for(on_gpu), gpu_bytes)
    return Finding("gpu memory", "warning", detail, (fix,))


def _plain_speed(tensor: torch.Tensor) -> Speed:
    host = torch.empty(KV_BYTES, dtype=torch.uint8, pin_memory=True)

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
