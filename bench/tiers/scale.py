"""How the daemon's cost grows with the length of a prompt, and with the records on its disk."""

from __future__ import annotations

import argparse
import os
import random
import re
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from speed import MIB, drain, node, server

import shmcache
from shmcache._pool.tier.disk_index import ROOT, Stored

PROMPT_CHUNKS = 16


def cpu_seconds(pid: int) -> float:
    threads = Path(f"/proc/{pid}/task").glob("*/schedstat")
    return sum(int(path.read_text().split()[0]) for path in threads) / 1e9


def private_bytes(pid: int) -> int:
    status = Path(f"/proc/{pid}/status").read_text()
    return int(re.findall(r"RssAnon:\s*(\d+)", status)[0]) << 10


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


def start_up(folder: Path, counts: Sequence[int]) -> None:
    """The files are of 2 MiB with no blocks, since start-up reads only names, sizes and times."""
    flags = ["--disk", str(folder), "--disk-size", str(max(counts) * 3 * MIB)]
    with node(16 * MIB, flags) as (_, daemon):
        empty = private_bytes(daemon.pid)
    (records,) = folder.glob("records-*")
    rng, made, parent = random.Random(0), 0, ROOT
    print("\n| records | ready s | all indexed s | daemon's CPU s | memory MiB | bytes a record |")
    print("|---|---|---|---|---|---|")
    for count in counts:
        for number in range(made, count):
            above = parent if number % PROMPT_CHUNKS else ROOT
            parent = rng.randbytes(16)
            path = f"{records}/{Stored(parent, above, 2**62, 2**50, 0, 0).file_name}"
            os.mknod(path)
            os.truncate(path, 2 * MIB)
        made, began = count, time.monotonic()
        with node(16 * MIB, flags) as (cache, daemon):
            ready = time.monotonic() - began
            while cache.stats().tiers[0].stored_bytes < count * 2 * MIB:
                time.sleep(0.05)
            indexed, cpu = time.monotonic() - began, cpu_seconds(daemon.pid)
            memory = private_bytes(daemon.pid) - empty
        print(
            f"| {count:,} | {ready:.1f} | {indexed:.1f} | {cpu:.1f} | {memory / MIB:.0f} "
            f"| {memory / count:.0f} |",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--disk", default="/var/tmp", help="a directory on the disk to measure")
    parser.add_argument("--chunks", type=int, default=100, help="chunks added to each prompt")
    parser.add_argument("--records", type=int, nargs="*", default=[100_000, 1_000_000])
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
            start_up(folder / "many", sorted(args.records))


if __name__ == "__main__":
    main()
