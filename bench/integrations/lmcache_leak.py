"""Lookups that are never unpinned, in LMCache's own CPU backend and in shmcache.

    make bench-lmcache-leak

Each request stores one new chunk, then looks up and loads the chunk of two requests earlier.
Every fourth request is aborted between its lookup and its load, and so never unpins.
"""

from __future__ import annotations

import argparse
import multiprocessing
import os
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from typing import Any

import torch
from rich.console import Console
from rich.table import Table

import shmcache
from bench.integrations.lmcache_engine import module, running_engine

CHUNK_TOKENS = 6082  # A chunk of the small model is then 11.9 MiB.
REUSE_DISTANCE = 2
ABORT_EVERY = 4


@dataclass
class Outcome:
    stored: list[bool]
    hit: list[bool]
    seconds: float = 0.0


def cpu_backend(mebibytes: int, **settings: Any) -> dict[str, Any]:
    return {"local_cpu": True, "max_local_cpu_size": mebibytes / 1024, **settings}


def pool_backend(pool: str, **options: Any) -> dict[str, Any]:
    options |= {"pool": pool, "weights_id": "benchmark"}
    return {
        "local_cpu": False,
        "max_local_cpu_size": 16 / 1024,  # This is room to stage one chunk.
        "storage_plugins": ["shmcache"],
        "extra_config": {
            "storage_plugin.shmcache.module_path": "shmcache.integrations.lmcache",
            "storage_plugin.shmcache.class_name": "ShmCacheBackend",
            **{f"shmcache.{name}": value for name, value in options.items()},
        },
    }


def run(settings: dict[str, Any], requests: int, interval: float) -> Outcome:
    """Serve `requests` requests, at least `interval` seconds apart."""
    config = module("config").LMCacheEngineConfig.from_defaults(chunk_size=CHUNK_TOKENS, **settings)
    outcome = Outcome([], [])
    with running_engine(config) as engine:
        kv = torch.empty(engine.metadata.get_shapes()[0], dtype=engine.metadata.kv_dtype)
        marks = kv.view(torch.int16)
        began = time.monotonic()
        for number in range(requests):
            due = time.monotonic() + interval
            marks.fill_(number)
            engine.store([number] * CHUNK_TOKENS, kv=kv)
            outcome.stored.append(engine.lookup([number] * CHUNK_TOKENS) > 0)

            if (earlier := number - REUSE_DISTANCE) >= 0:
                prompt, request = [earlier] * CHUNK_TOKENS, str(number)
                hit = engine.lookup(prompt, lookup_id=request, pin=True) > 0
                if hit and number % ABORT_EVERY:
                    hit = bool(engine.retrieve(prompt, kv=kv, req_id=request).all())
                    engine.lookup_unpin(request)
                    if hit and not (marks == earlier).all():
                        raise RuntimeError(f"request {number} loaded the wrong bytes")
                outcome.hit.append(hit)
            time.sleep(max(due - time.monotonic(), 0))
        outcome.seconds = time.monotonic() - began
    return outcome


def share(flags: list[bool]) -> str:
    return f"{sum(flags) / len(flags):.0%}"


def main() -> None:
    parser = argparse.ArgumentParser(description="Leak LMCache's lookup pins in a small cache.")
    parser.add_argument("--requests", type=int, default=240)
    parser.add_argument("--interval", type=float, default=0.05, help="seconds between requests")
    parser.add_argument("--mib", type=int, default=256, help="the size of each cache")
    args = parser.parse_args()
    if not 8 <= args.requests < 1 << 15:
        parser.error("--requests must be from 8 to 32767")
    if args.mib < 64:
        parser.error("--mib must be 64 or more, to hold the chunks that are in use")

    pool = f"lmcache-leak-{os.getpid()}"
    backends = {
        "LMCache CPU, defaults": cpu_backend(args.mib),
        "LMCache CPU, 2 s pin timeout": cpu_backend(
            args.mib, pin_timeout_sec=2, pin_check_interval_sec=1
        ),
        "shmcache, defaults": pool_backend(pool, size=args.mib << 20),
    }
    table = Table("backend", "requests/s", "stored", "hits", "hits, last quarter")
    # LMCache has one pin monitor for a whole process, so each backend gets its own process.
    spawn = multiprocessing.get_context("spawn")
    for name, settings in backends.items():
        try:
            with ProcessPoolExecutor(1, spawn) as process:
                outcome = process.submit(run, settings, args.requests, args.interval).result()
        finally:
            shmcache.destroy(pool)
        columns = (outcome.stored, outcome.hit, outcome.hit[-(args.requests // 4) :])
        table.add_row(name, f"{args.requests / outcome.seconds:.0f}", *map(share, columns))
    Console().print(table)


if __name__ == "__main__":
    main()
