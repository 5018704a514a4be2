"""How long a resize takes and how much memory it needs, and how fast a new pool is warmed.

It needs a mount namespace of its own, for a tmpfs that is too small for two pools.
"""

from __future__ import annotations

import argparse
import contextlib
import os
import select
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import shmcache

MIB = 1 << 20
CHUNK, CHUNKS_PER_PROMPT = 2 * MIB, 16


@contextlib.contextmanager
def tmpfs(size: int) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={size}", "tmpfs", folder], check=True)
        try:
            yield Path(folder, "pool")
        finally:
            subprocess.run(["umount", "--lazy", folder], check=True)


@contextlib.contextmanager
def daemon(pool: Path, size: int, *flags: str) -> Iterator[tuple[str, float, int]]:
    """Gives its `ready` line, the seconds until then, and the peak of its memory with the pools."""
    command = [sys.executable, "-m", "shmcache", "daemon", "--pool", pool, "--size", str(size)]
    began, peak = time.monotonic(), 0
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([*command, *flags], text=True, **pipes) as process:
        try:
            while not select.select([process.stdout], [], [], 0.002)[0]:
                used, pages = os.statvfs(pool.parent), Path(f"/proc/{process.pid}/statm")
                resident, shared = map(int, pages.read_text().split()[1:3])
                private = (resident - shared) * os.sysconf("SC_PAGE_SIZE")
                peak = max(peak, (used.f_blocks - used.f_bfree) * used.f_frsize + private)
            if "ready" not in (line := process.stdout.readline()):
                sys.exit("the daemon did not start")
            yield line, time.monotonic() - began, peak
        finally:
            process.terminate()


def keys_of(prompt: int) -> list[bytes]:
    return shmcache.prefix_keys([prompt] * CHUNKS_PER_PROMPT, 1)


def fill(cache: shmcache.Cache, nbytes: int) -> None:
    values = [os.urandom(CHUNK)] * CHUNKS_PER_PROMPT
    for prompt in range(nbytes // CHUNK // CHUNKS_PER_PROMPT):
        cache.put_prefix(keys_of(prompt), values)
        while any(tier.backlog for tier in cache.stats().tiers):
            time.sleep(0.005)


def resize(old: int, new: int, room: int) -> None:
    with tmpfs(room) as pool:
        with daemon(pool, old), shmcache.attach(pool) as cache:
            fill(cache, old)
        del cache
        with daemon(pool, new) as (line, seconds, peak):
            kept = line.partition("kept ")[2].partition(" chunks")[0]
            sizes = f"{old // MIB:,} to {new // MIB:,} | {room // MIB:,}"
            print(f"| {sizes} | {seconds:.1f} | {peak // MIB:,} | {kept} |", flush=True)


def prefetch_ms(cache: shmcache.Cache, prompts: range) -> float:
    """The median time of a prefetch of one prompt."""
    times = []
    for prompt in prompts:
        time.sleep(0.02)
        began = time.monotonic()
        if cache.prefetch(keys_of(prompt), timeout=60).result() != CHUNKS_PER_PROMPT:
            sys.exit("a prompt did not come back")
        times.append(1000 * (time.monotonic() - began))
    return statistics.median(times)


def warm(size: int, parent: str) -> None:
    with tmpfs(size) as pool, tempfile.TemporaryDirectory(dir=parent) as folder:
        flags = "--rm", "--disk", folder, "--disk-size", str(2 * size)
        with daemon(pool, size, *flags), shmcache.attach(pool) as cache:
            fill(cache, size)
        del cache
        with daemon(pool, size, *flags), shmcache.attach(pool) as cache:
            began, before = time.monotonic(), cache.stats().tiers[0].warmed_bytes
            while (disk := cache.stats().tiers[0]).warming_bytes:
                time.sleep(0.02)
            rate = (disk.warmed_bytes - before) / (time.monotonic() - began) / 1e9
        del cache
        print(f"\nWarming loaded {disk.warmed_bytes // MIB:,} MiB, at {rate:.1f} GB/s.")
        for setting in ("off", "on"):
            with daemon(pool, size, *flags, "--warm", setting), shmcache.attach(pool) as cache:
                print(f"A prefetch with --warm {setting}: {prefetch_ms(cache, range(9)):.0f} ms")
            del cache


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mib", type=int, default=2048, help="the smaller pool's size")
    parser.add_argument("--disk", default="/var/tmp", help="a directory on the disk to measure")
    arguments = parser.parse_args()
    small = arguments.mib * MIB
    print("| MiB | room | seconds | peak MiB | chunks kept |\n|---|---|---|---|---|")
    resize(small, 2 * small, 4 * small)
    resize(small, 2 * small, 2 * small)
    resize(2 * small, small, 2 * small)
    warm(small, arguments.disk)


if __name__ == "__main__":
    main()
