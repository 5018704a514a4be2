"""How much the tiers shrink real KV, and how near they come to the bare disk and the bare client.

A real daemon does the tiers' work. Each round measures a tier and its bare rival back to back, on
the same incompressible chunks; the table has the medians.
"""

from __future__ import annotations

import argparse
import contextlib
import mmap
import os
import pydoc_data.topics
import shutil
import signal
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import valkey

import shmcache
from shmcache._pool.native import lib

MIB = 1 << 20
POOL = f"bench-tiers-{os.getpid()}"
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
Seconds = tuple[float, float]  # to write, and to read


def timed(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


@contextlib.contextmanager
def node(size: int, flags: Sequence[str]) -> Iterator[tuple[shmcache.Cache, Any]]:
    """A daemon with a new pool."""
    command = [sys.executable, "-m", "shmcache", "daemon", "--rm", "--pool", POOL]
    command += ["--size", str(size), "--warm", "off", *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as daemon:
        try:
            if not any(b"ready" in line for line in daemon.stdout):
                sys.exit(f"the daemon did not start: {' '.join(command)}")
            with shmcache.attach(POOL) as cache:
                yield cache, daemon
        finally:
            daemon.send_signal(signal.SIGCONT)
            daemon.terminate()


def drain(cache: shmcache.Cache) -> None:
    """Waits for the one tier's backlog. Polling `stats` would take processor time from the tier."""
    handle = cache._pool.handle
    tier = lib.shmc_tier_enabled(handle).bit_length() - 1
    while lib.shmc_tier_backlog(handle, tier):
        time.sleep(0.002)


def through_tier(flags: Sequence[str], values: Sequence[Any]) -> tuple[Seconds, int]:
    """Writes `values` as one prefix and reads them into a new pool. Also, the bytes written."""
    keys = shmcache.prefix_keys(range(len(values)), 1, salt=os.urandom(8))
    size = sum(value.nbytes for value in values) * 11 // 10 + 64 * MIB
    with node(size, flags) as (cache, daemon):
        # The whole backlog waits for the daemon, so the time is the tier's and not the copy's.
        daemon.send_signal(signal.SIGSTOP)
        cache.put_prefix(keys, values)
        start = time.perf_counter()
        daemon.send_signal(signal.SIGCONT)
        drain(cache)
        write = time.perf_counter() - start
        tier = cache.stats().tiers[0]
    with node(size, flags) as (cache, _):
        read = timed(lambda: cache.prefetch(keys, timeout=120).result())
        for key, value in zip(keys, values, strict=True):
            if cache.get(key) != value.tobytes():
                sys.exit("a chunk did not come back")
    return (write, read), tier.written_bytes


def bare_disk(folder: Path, chunks: Sequence[Any], outs: Sequence[Any], threads: int) -> Seconds:
    """Direct I/O on one new file, a chunk a call, with no sync: as the tier, less all its work."""
    path = folder / "bare"
    fd = os.open(path, os.O_RDWR | os.O_CREAT | os.O_DIRECT)
    try:
        os.posix_fallocate(fd, 0, len(chunks) * chunks[0].nbytes)
        with ThreadPoolExecutor(threads) as pool:

            def move(call: Callable[..., int], buffers: Sequence[Any]) -> float:
                offsets = range(0, len(buffers) * buffers[0].nbytes, buffers[0].nbytes)
                jobs = pool.map
                return timed(lambda: list(jobs(lambda b, at: call(fd, [b], at), buffers, offsets)))

            return move(os.pwritev, chunks), move(os.preadv, outs)
    finally:
        os.close(fd)
        path.unlink()


def bare_client(client: valkey.Valkey, chunks: Sequence[Any], piece: int) -> Seconds:
    """Pipelined SET and GET, 4 MiB a batch, in values of `piece` bytes. Replies are thrown away."""
    pieces = [c.data[at : at + piece] for c in chunks for at in range(0, c.nbytes, piece)]
    batch = max(1, 4 * MIB // piece)

    def run(add: Callable[[Any, int], object]) -> None:
        for first in range(0, len(pieces), batch):
            pipeline = client.pipeline(transaction=False)
            for i in range(first, min(first + batch, len(pieces))):
                add(pipeline, i)
            pipeline.execute()

    client.flushall()
    write = timed(lambda: run(lambda pipeline, i: pipeline.set(str(i), pieces[i])))
    read = timed(lambda: run(lambda pipeline, i: pipeline.get(str(i))))
    client.flushall()
    return write, read


@contextlib.contextmanager
def server(folder: Path) -> Iterator[tuple[str, valkey.Valkey]]:
    program = shutil.which("valkey-server") or shutil.which("redis-server")
    if not program:
        sys.exit("this benchmark needs valkey-server or redis-server on PATH")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [program, "--bind", "127.0.0.1", "--port", str(port), "--save", ""]
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE) as process:
        try:
            if not any(b"Ready to accept" in line for line in process.stdout):
                sys.exit(f"{program} did not start")
            yield f"valkey://127.0.0.1:{port}", valkey.Valkey("127.0.0.1", port)
        finally:
            process.kill()


def real_kv(tokens: int) -> list[Any]:
    """bfloat16 KV of English prose, as untyped chunks of 256 tokens, which is how engines store."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    text = "\n".join(pydoc_data.topics.topics.values())[: 20 * tokens]
    ids = AutoTokenizer.from_pretrained(MODEL)(
        text, truncation=True, max_length=tokens, return_tensors="pt"
    ).input_ids
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16)
    with torch.no_grad():
        layers = model.model(ids, use_cache=True).past_key_values.layers
    kv = torch.stack([torch.stack([layer.keys[0], layer.values[0]]) for layer in layers])
    return [part.contiguous().view(torch.uint8).flatten().numpy() for part in kv.split(256, dim=3)]


def aligned(total: int, chunk: int) -> list[Any]:
    memory = mmap.mmap(-1, total, flags=mmap.MAP_PRIVATE)
    memory.madvise(mmap.MADV_HUGEPAGE)  # as the pool has
    array = np.frombuffer(memory, np.uint8)
    array[:] = np.frombuffer(np.random.default_rng(0).bytes(total), np.uint8)
    return list(array.reshape(-1, chunk))


def report(title: str, total: int, ours: list[Seconds], rivals: list[list[Seconds]]) -> None:
    """Each direction is set against whichever of the rival's settings has the best median."""
    for i, direction in enumerate(("write", "read")):
        tier = total / statistics.median(run[i] for run in ours) / 1e9
        bare = max(total / statistics.median(run[i] for run in runs) / 1e9 for runs in rivals)
        print(
            f"| {title} | {direction} | {tier:.2f} | {bare:.2f} | {tier / bare:.0%} |", flush=True
        )


def compare_compression(
    tier: str, flags: Sequence[str], kv: list[Any], rounds: int, empty_tiers: Callable[[], None]
) -> None:
    """Real KV with each setting, against incompressible chunks of the same size."""
    nbytes = sum(chunk.nbytes for chunk in kv)
    noise = aligned(nbytes, kv[0].nbytes)
    cases = {"incompressible": (noise, "auto"), "auto": (kv, "auto"), "on": (kv, "on")}
    runs: dict[str, list[tuple[float, float, int]]] = {title: [] for title in cases}
    for _ in range(rounds):
        for title, (values, mode) in cases.items():
            seconds, written = through_tier([*flags, f"--{tier}-compression", mode], values)
            runs[title].append((*seconds, written))
            empty_tiers()
    medians = {title: np.median(runs[title], axis=0) for title in cases}
    for title, (write, read, written) in medians.items():
        print(
            f"| {tier}, {title} | {nbytes / written:.2f} | {nbytes / write / 1e9:.2f} "
            f"| {medians['incompressible'][0] / write:.0%} | {nbytes / read / 1e9:.2f} |",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--disk", default="/var/tmp", help="a directory on the disk to measure")
    parser.add_argument("--mib", type=int, default=512, help="data in each round")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--chunk-mib", type=int, nargs="*", default=[2, 32])
    parser.add_argument("--no-model", action="store_true", help="leave out real KV")
    parser.add_argument(
        "--tiers", nargs="+", choices=["disk", "remote"], default=["disk", "remote"]
    )
    args = parser.parse_args()
    total = max(1, args.mib // 32) * 32 * MIB
    with (
        tempfile.TemporaryDirectory(dir=args.disk) as name,
        server(folder := Path(name)) as (url, client),
    ):

        def empty_tiers() -> None:
            shutil.rmtree(folder / "tier", ignore_errors=True)
            client.flushall()

        disk = ["--disk", str(folder / "tier"), "--disk-size"]
        flags = {"disk": [*disk, str(2 * total + 1024 * MIB)], "remote": ["--remote", url]}
        print("| incompressible chunks | | tier GB/s | bare GB/s | share |\n|---|---|---|---|---|")
        for size in (mib * MIB for mib in args.chunk_mib):
            chunks, outs = aligned(total, size), aligned(total, size)
            if "disk" in args.tiers:
                # The second prompt has room only if it evicts nearly all of the first.
                full = [*disk, str(total + size + 32 * MIB)]
                ours, evicting, rivals = [], [], [[], []]
                for _ in range(args.rounds):
                    ours.append(through_tier(flags["disk"], chunks)[0])
                    evicting.append(through_tier(full, chunks)[0])
                    empty_tiers()
                    for runs, threads in zip(rivals, (1, 4), strict=True):
                        runs.append(bare_disk(folder, chunks, outs, threads))
                report(f"disk, {size // MIB} MiB", total, ours, rivals)
                report(f"full disk, {size // MIB} MiB", total, evicting, rivals)
            if "remote" in args.tiers:
                ours, rivals = [], [[], []]
                for _ in range(args.rounds):
                    ours.append(through_tier(flags["remote"], chunks)[0])
                    for runs, piece in zip(rivals, (size, MIB // 2), strict=True):
                        runs.append(bare_client(client, chunks, piece))
                report(f"remote, {size // MIB} MiB", total, ours, rivals)
        if args.no_model:
            return
        kv = real_kv(2048)
        kv *= max(1, total // sum(chunk.nbytes for chunk in kv))
        print("\n| real bfloat16 KV | times smaller | write GB/s | share | read GB/s |")
        print("|---|---|---|---|---|")
        for tier in args.tiers:
            compare_compression(tier, flags[tier], kv, args.rounds, empty_tiers)


if __name__ == "__main__":
    main()
