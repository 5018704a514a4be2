"""Paged KV between a GPU and the pool, beside a plain pinned copy, which is the bus's limit.

The KV has the shape of Llama 3.1 8B in bfloat16: 32 layers, 2 MiB a block, 32 MiB a chunk.
It needs 1.2 GiB of GPU memory and 1.25 GiB of /dev/shm.
"""

import os
import statistics
import sys
import time

import numpy as np
import torch

import shmcache
from shmcache._device.cuda import CudaDevice
from shmcache._device.registration import Registration
from shmcache._transfer.pages import PagedKV
from shmcache._transfer.staged import StagedCopier, Staging

CHUNKS, BLOCKS_PER_CHUNK, REPEATS = 32, 16, 7


def seconds(action, prepare=lambda: None):
    times = []
    for _ in range(REPEATS):
        prepare()
        torch.cuda.synchronize()
        began = time.perf_counter()
        action()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - began)
    return statistics.median(times)


def measure(cache):
    device = CudaDevice(torch.device("cuda", 0))
    began = time.perf_counter()
    Registration.of(cache, device).settled.wait()
    print(f"{torch.cuda.get_device_name(0)}: registration took {time.perf_counter() - began:.2f} s")

    blocks = CHUNKS * BLOCKS_PER_CHUNK
    kv = torch.rand(32, blocks, 16, 8, 256, dtype=torch.bfloat16, device="cuda")
    pinned = torch.empty(kv.shape, dtype=kv.dtype, pin_memory=True)
    copier = StagedCopier(PagedKV(list(kv)), Staging(device))
    table = np.random.default_rng(0).permutation(blocks).reshape(CHUNKS, -1)
    keys = [f"chunk {i}".encode() for i in range(CHUNKS)]

    plain_out = seconds(lambda: pinned.copy_(kv, non_blocking=True))
    plain_in = seconds(lambda: kv.copy_(pinned, non_blocking=True))
    save = seconds(lambda: copier.save(cache, keys, table), prepare=cache.clear)
    load = seconds(lambda: copier.load(cache, keys, table), prepare=kv.zero_)
    if not torch.equal(kv.cpu(), pinned):
        sys.exit("error: the KV that came back differs from what was saved")
    for name, ours, plain in (("save", save, plain_out), ("load", load, plain_in)):
        print(
            f"{name}: {kv.nbytes / ours / 1e9:5.1f} GB/s, {plain / ours:.0%} of a plain pinned "
            f"copy ({kv.nbytes / plain / 1e9:.1f} GB/s)"
        )


def main():
    if not torch.cuda.is_available():
        sys.exit("error: this benchmark needs a CUDA GPU, and a build of torch that sees it")
    pool = f"bench-gpu-{os.getpid()}"
    with shmcache.create(pool, size="1280MiB") as cache:
        try:
            measure(cache)
        finally:
            shmcache.destroy(pool)


if __name__ == "__main__":
    main()
