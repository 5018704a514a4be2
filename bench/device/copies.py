"""A long prefix between a GPU and the pool, beside a plain pinned copy, the limit of the bus.

For each model, vLLM layout and dtype it gives the speed, the processor time and the number of
device calls of a whole load and a whole save. With 32,768 tokens it needs 10 GiB of GPU memory,
5 GiB of /dev/shm and 4 GiB of pinned memory.
"""

import argparse
import contextlib
import itertools
import os
import statistics
import sys
import threading
import time
from unittest import mock

import numpy as np
import torch

import shmcache
from shmcache._client.engine import EngineClient
from shmcache._device.driver import Driver
from shmcache._transfer.copier import open_copier
from shmcache._transfer.pages import PagedKV

CHUNK_TOKENS, HEAD_SIZE, BUS_GB_PER_SECOND = 256, 128, 55
#: Layers, and KV heads on one rank.
MODELS = {"8B": (32, 8), "70B TP8": (80, 1)}
#: Tokens in a block, and whether each layer has an allocation of its own.
LAYOUTS = {"0.33": (16, False), "0.35": (64, True)}
DTYPES = {"bf16": torch.bfloat16, "fp8": torch.float8_e4m3fn}


class Case:
    def __init__(self, cache, model, layout, dtype, options):
        (layers, heads), (block_tokens, separate) = MODELS[model], LAYOUTS[layout]
        blocks = options.tokens // block_tokens
        self.page_bytes = block_tokens * heads * 2 * HEAD_SIZE * DTYPES[dtype].itemsize
        shape = (1 if separate else layers, blocks, self.page_bytes)
        self.buffers = [
            torch.empty(shape, dtype=torch.uint8, device="cuda")
            for _ in range(layers if separate else 1)
        ]
        kv = PagedKV([layer.view(DTYPES[dtype]) for buffer in self.buffers for layer in buffer])
        self.nbytes, self.cache = blocks * kv.block_bytes, cache
        self.copier = open_copier([kv], options.method)
        if self.copier.method == "none":
            sys.exit(f"error: {self.copier.failure}")
        self.copier.prepare(cache, wait=True)
        order = np.random.default_rng(0).permutation(blocks)
        self.table = order.reshape(-1, CHUNK_TOKENS // block_tokens)
        self.keys = [f"chunk {i}".encode() for i in range(len(self.table))]

    def save(self, after=None):
        result = self.copier.save(self.cache, 0, self.keys, self.table, after=after)
        assert result.copied == len(self.keys)

    def load(self, after=None):
        assert self.copier.load(self.cache, 0, self.keys, self.table, after=after) == len(self.keys)

    def verify(self):
        expected = [buffer.random_(256).clone() for buffer in self.buffers]
        self.cache.clear()
        self.save(self.copier.record_event())
        for buffer in self.buffers:
            buffer.zero_()
        self.load(self.copier.record_event())
        if not all(map(torch.equal, self.buffers, expected)):
            sys.exit("error: the KV that came back differs from what was saved")

    def directions(self):
        """Each direction's name, its call, and what must come before that."""
        return ("save", self.save, self.cache.clear), ("load", self.load, lambda: None)


def timed(action, prepare, repeats):
    """The median seconds of wall time, and of processor time on all threads."""
    times = []
    for _ in range(repeats):
        prepare()
        began = time.perf_counter(), time.process_time()
        action()
        times.append((time.perf_counter() - began[0], time.process_time() - began[1]))
    return [statistics.median(column) for column in zip(*times, strict=True)]


def device_calls(action):
    """Every call on the driver, and every event that is recorded or waited for."""
    targets = (Driver, "_call"), (torch.cuda.Event, "record"), (torch.cuda.Event, "synchronize")
    with contextlib.ExitStack() as stack:
        spies = [
            stack.enter_context(
                mock.patch.object(owner, name, autospec=True, side_effect=getattr(owner, name))
            )
            for owner, name in targets
        ]
        action()
    return sum(spy.call_count for spy in spies)


def plain_speeds(nbytes, repeats):
    host = torch.empty(nbytes, dtype=torch.uint8, pin_memory=True)
    tensor = torch.empty(nbytes, dtype=torch.uint8, device="cuda")
    copies = {"save": lambda: host.copy_(tensor), "load": lambda: tensor.copy_(host)}
    return {way: nbytes / timed(copy, lambda: None, repeats)[0] for way, copy in copies.items()}


def report_idle(name, case, repeats):
    plain = plain_speeds(case.nbytes, repeats)
    bus_seconds = case.nbytes / BUS_GB_PER_SECOND / 1e9
    for way, action, prepare in case.directions():
        wall, processor = timed(action, prepare, repeats)
        prepare()
        calls = device_calls(action)
        print(
            f"| {name} | {case.page_bytes >> 10} | {case.copier.method} | {way} "
            f"| {case.nbytes / wall / 1e9:.1f} | {case.nbytes / wall / plain[way]:.0%} "
            f"| {processor * 1e3:.1f} | {processor / bus_seconds:.0%} "
            f"| {calls / len(case.keys):.2f} |"
        )


def engine_steps(stop):
    """Work like an engine's: some matrix products, and then a small result read back."""
    matrix = torch.randn(4096, 4096, dtype=torch.bfloat16, device="cuda")
    product, times = torch.empty_like(matrix), []
    while not stop(len(times)):
        began = time.perf_counter()
        for _ in range(40):
            torch.mm(matrix, matrix, out=product)
        product[0, :64].cpu()
        times.append(time.perf_counter() - began)
    return statistics.mean(times[1:])


def report_busy(name, case, repeats):
    """The same copies on a thread, without pause, while the main thread keeps the GPU busy."""
    alone = engine_steps(lambda steps: steps > 60)
    for way, action, prepare in case.directions():
        result = []
        arguments = action, prepare, repeats * 2
        thread = threading.Thread(target=lambda r=result, a=arguments: r.extend(timed(*a)))
        thread.start()
        beside = engine_steps(lambda steps, t=thread: steps > 1 and not t.is_alive())
        print(
            f"| {name} | {case.copier.method} | {way} | {case.nbytes / result[0] / 1e9:.1f} "
            f"| {alone * 1e3:.1f} | {beside * 1e3:.1f} |"
        )


@contextlib.contextmanager
def without_bytes():
    import stand_in

    stand_in.configure(move_bytes=False)
    yield
    stand_in.reset()


@contextlib.contextmanager
def temporary_pool(size):
    pool = f"bench-device-{os.getpid()}"
    shmcache.create(pool, size=size).close()
    try:
        with EngineClient.open(pool, "default", "bench") as cache:
            yield cache
    finally:
        shmcache.destroy(pool)


def header(*columns):
    print(f"\n| {' | '.join(columns)} |\n{'|---' * len(columns)}|")


def measure(cache, options):
    def each_case(report):
        for parts in itertools.product(MODELS, LAYOUTS, DTYPES):
            case = Case(cache, *parts, options)
            with without_bytes() if options.no_bytes else contextlib.nullcontext():
                if not options.no_bytes:
                    case.verify()
                report(", ".join(parts), case, options.repeats)
            case.copier.close()

    print(f"{torch.cuda.get_device_name(0)}, torch {torch.__version__}, {options.tokens} tokens")
    header(
        *("model, vLLM, dtype", "page, KiB", "method", "way", "GB/s", "of a plain copy"),
        *("CPU, ms", f"of the time at {BUS_GB_PER_SECOND} GB/s", "calls a chunk"),
    )
    each_case(report_idle)
    if options.busy:
        header("model, vLLM, dtype", "method", "way", "GB/s", "step alone, ms", "step beside, ms")
        each_case(report_busy)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=32768, help="a multiple of 256")
    parser.add_argument("--method", default="auto")
    parser.add_argument("--repeats", type=int, default=7)
    parser.add_argument("--busy", action="store_true", help="also measure beside matrix products")
    parser.add_argument(
        "--no-bytes",
        action="store_true",
        help="on the stand-in for CUDA, move no bytes: only the processor time and the calls count",
    )
    options = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("error: this benchmark needs a CUDA GPU, and a build of torch that sees it")
    with temporary_pool(options.tokens * (160 << 10) + (64 << 20)) as cache:
        measure(cache, options)


if __name__ == "__main__":
    main()
