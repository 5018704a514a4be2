"""How the daemon's cost grows with the length of a prompt, and with the pool and its disk."""

from __future__ import annotations

import argparse
import os
import re
import signal
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from speed import MIB, POOL, drain, node, server

import shmcache
from shmcache._pool.tier.disk_index import ROOT, Stored
from shmcache._pool.tier.requests import scope_of

PROMPT_CHUNKS = 16


def cpu_seconds(pid: int) -> float:
    threads = Path(f"/proc/{pid}/task").glob("*/schedstat")
    return sum(int(path.read_text().split()[0]) for path in threads) / 1e9


def memory_bytes(pid: int, field: str) -> int:
    status = Path(f"/proc/{pid}/status").read_text()
    return int(re.findall(rf"{field}:\s*(\d+)", status)[0]) << 10


def one_more_chunk(flags: Sequence[str], ancestors: int, count: int) -> float:
    """The daemon's processor time for each chunk that extends a prompt, less its idle time."""
    keys = shmcache.prefix_keys(range(ancestors), 1, salt=os.urandom(8))
    value = os.urandom(16 << 10)
    with node(256 * MIB, flags) as (cache, daemon):
        cache.put_prefix(keys, [value] * ancestors)
        drain(cache)
        began, before = time.monotonic(), cpu_seconds(daemon.pid)
        for _ in range(count):
            cache.lookup(keys)
            cache.put_prefix([*keys, os.urandom(32)], [value], start=ancestors)
            drain(cache)
        seconds, busy = time.monotonic() - began, cpu_seconds(daemon.pid) - before
        time.sleep(seconds)
        idle = cpu_seconds(daemon.pid) - before - busy
    return (busy - idle) / count


def add_records(folder: Path, count: int, namespace: str) -> None:
    """The files are of 2 MiB with no blocks, since only their names, sizes and times are read."""
    (records,) = folder.glob("records-*")
    parent, scope = ROOT, scope_of(namespace)
    for number in range(count):
        above = parent if number % PROMPT_CHUNKS else ROOT
        parent = os.urandom(16)
        path = f"{records}/{Stored(parent, above, scope, 0, 0, 0).file_name}"
        os.mknod(path)
        os.truncate(path, 2 * MIB)


def seconds_to_write(cache: shmcache.Cache) -> float:
    began = time.monotonic()
    cache.put(os.urandom(32), os.urandom(MIB))
    drain(cache)
    return time.monotonic() - began


def start_up(folder: Path, count: int, cleared: int) -> None:
    """Starts with no index file, as after an upgrade, and then with one. Then clears some."""
    flags = ["--disk", str(folder), "--disk-size", str(count * 3 * MIB + 64 * MIB)]
    with node(16 * MIB, flags) as (cache, _):
        cache.put("first", b"value")
        drain(cache)
    add_records(folder, count - cleared, "kept")
    add_records(folder, cleared, "cleared")
    next(folder.glob("index-*")).unlink()
    print(f"\n| {count:,} records | read and written after s | peak MiB | of which private |")
    print("|---|---|---|---|")
    for title in ("no index file", "index file"):
        began = time.monotonic()
        with node(16 * MIB, flags) as (cache, daemon):
            seconds_to_write(cache)
            if not cache.prefetch(["first"], timeout=60).result():
                sys.exit("a chunk did not come back")
            seconds = time.monotonic() - began
            wait_until_idle(daemon.pid)
            peak, private = (
                memory_bytes(daemon.pid, field) / MIB for field in ("VmHWM", "RssAnon")
            )
            print(f"| {title} | {seconds:.1f} | {peak:.0f} | {private:.0f} |", flush=True)
            if title == "index file":
                clear_some(cache, cleared)


def clear_some(cache: shmcache.Cache, count: int) -> None:
    goal = cache.stats().tiers[0].stored_bytes - count * 2 * MIB
    with shmcache.attach(POOL, namespace="cleared") as other:
        other.clear()
    began, waits = time.monotonic(), []
    while not waits or cache.stats().tiers[0].stored_bytes > goal + len(waits) * 2 * MIB:
        waits.append(seconds_to_write(cache))
        time.sleep(0.1)
    print(
        f"\nAfter a clear of {count:,} records, the first write took {waits[0]:.3f} s and the "
        f"slowest {max(waits):.3f} s. The files were gone in {time.monotonic() - began:.1f} s."
    )


def share_of_core(pid: int, seconds: float) -> float:
    before = cpu_seconds(pid)
    time.sleep(seconds)
    return (cpu_seconds(pid) - before) / seconds


def wait_until_idle(pid: int) -> None:
    time.sleep(6)  # The index file is due by then.
    while share_of_core(pid, 1) > 0.05:
        pass


def idle(folder: Path, count: int) -> None:
    """The daemon is stopped while the pool fills, so the tiers write only the last chunks."""
    print(f"\n| idle with {count:,} chunks | share of a core |\n|---|---|")
    disk = ["--disk", str(folder / "idle"), "--disk-size", "1GiB"]
    with server(folder) as (url, _):
        cases = {"no tier": [], "disk": disk, "disk and remote": [*disk, "--remote", url]}
        for title, flags in cases.items():
            with node(count * 4608 + 64 * MIB, ["--min-chunk", "4KiB", *flags]) as (cache, daemon):
                daemon.send_signal(signal.SIGSTOP)
                for first in range(0, count, 1000):
                    cache.put_prefix([str(first + i) for i in range(1000)], [b"x"] * 1000)
                daemon.send_signal(signal.SIGCONT)
                wait_until_idle(daemon.pid)
                print(f"| {title} | {share_of_core(daemon.pid, 20):.2%} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--disk", default="/var/tmp", help="a directory on the disk to measure")
    parser.add_argument("--chunks", type=int, default=100, help="chunks added to each prompt")
    parser.add_argument("--records", type=int, default=1_000_000, help="on the disk at start-up")
    parser.add_argument("--idle", type=int, default=500_000, help="chunks in an idle pool")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=args.disk) as name:
        folder = Path(name)
        if args.chunks:
            print("| ms of CPU for one more chunk | 4 ancestors | 2,000 ancestors |\n|---|---|---|")
            with server(folder) as (url, _):
                disk = ["--disk", str(folder / "tier"), "--disk-size", "1GiB"]
                for title, flags in (("disk", disk), ("remote", ["--remote", url])):
                    short, long = (1000 * one_more_chunk(flags, n, args.chunks) for n in (4, 2000))
                    print(f"| {title} | {short:.2f} | {long:.2f} |", flush=True)
        if args.records:
            start_up(folder / "many", args.records, args.records * 15 // 100)
        if args.idle:
            idle(folder, args.idle)


if __name__ == "__main__":
    main()
