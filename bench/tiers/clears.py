"""What clears cost: erasing the pool and the server, and an idle daemon after many of them."""

from __future__ import annotations

import argparse
import os
import statistics
import tempfile
import time
from pathlib import Path

from scale import cpu_seconds
from speed import MIB, POOL, drain, node, server

import shmcache
from shmcache._pool import erasure
from shmcache._pool.native import lib


def store_times(cache: shmcache.Cache, going_on) -> str:
    """Stores 64 KiB about every millisecond, and describes how long the stores took."""
    value, times = bytes(64 << 10), []
    while going_on():
        began = time.perf_counter()
        stored = cache.put(os.urandom(16), value)
        times.append(1e6 * (time.perf_counter() - began))
        if not stored:
            raise SystemExit(f"a store was refused: {stored}")
        time.sleep(0.001)
    slow = statistics.quantiles(times, n=100)[-1]
    return f"median {statistics.median(times):.0f} µs, 99% under {slow:.0f} µs"


def erase_pool(size: int) -> None:
    with node(size, []) as (cache, _), shmcache.attach(POOL, namespace="other") as other:
        value, count = b"x" * (2 * MIB), size * 9 // 10 // (2 * MIB)
        for number in range(count):
            cache.put(f"{number}", value)
        until = time.monotonic() + 0.5
        before = store_times(other, lambda: time.monotonic() < until)
        began = time.monotonic()
        cache.clear()
        returned = time.monotonic() - began
        during = store_times(other, lambda: erasure.is_due(cache._pool.handle))
        seconds = time.monotonic() - began
    print(f"pool: {count * 2} MiB erased in {seconds:.2f} s; clear took {returned * 1e3:.1f} ms")
    print(f"  stores before: {before}\n  stores meanwhile: {during}")


def erase_server(folder: Path, count: int) -> None:
    with server(folder) as (url, client), node(256 * MIB, ["--remote", url]) as (cache, _):
        for _ in range(count // 1000):
            for _ in range(1000):
                cache.put(os.urandom(16), b"x")
            drain(cache)
        held, began = client.dbsize(), time.monotonic()
        cache.clear()
        while client.dbsize() > 2:
            time.sleep(0.05)
    print(f"server: {held - 1:,} chunks removed in {time.monotonic() - began:.1f} s")


def idle_share(folder: Path, cleared: int, seconds: float) -> None:
    """The pool's table of namespaces is full of those that were cleared."""
    disk = ["--disk", str(folder / f"disk-{cleared}"), "--disk-size", "64MiB"]
    with server(folder) as (url, _), node(512 * MIB, [*disk, "--remote", url]) as (cache, daemon):
        for number in range(cleared):
            with shmcache.attach(POOL, namespace=f"model/{number}") as client:
                client.put("key", b"value")
                lib.shmc_clear(client._client)  # This does not wait for the other machines.
        time.sleep(2)
        while any(tier.erase_backlog for tier in cache.stats().tiers):
            time.sleep(0.5)
        before = cpu_seconds(daemon.pid)
        time.sleep(seconds)
        share = (cpu_seconds(daemon.pid) - before) / seconds
    print(f"idle with both tiers and {cleared:,} cleared namespaces: {share:.2%} of a core")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pool-mib", type=int, default=4096)
    parser.add_argument("--records", type=int, default=50_000)
    parser.add_argument("--idle-seconds", type=float, default=30)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        erase_pool(options.pool_mib * MIB)
        erase_server(Path(folder), options.records)
        for cleared in (0, 2000):
            idle_share(Path(folder), cleared, options.idle_seconds)


if __name__ == "__main__":
    main()
