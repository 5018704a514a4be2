"""Each cache, set up for a number of engines that have `memory` bytes of host memory in all.

That is the size of shmcache's whole pool, index included. The peers get it all for KV: their
indexes and LMCache's server process are not counted.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from engines import BLOCK

import shmcache
from bench.client.network import free_port
from bench.client.processes import Process, shared_folder

MAX_PROMPT_TOKENS = 4096
#: The tiny model has two layers, each with 128 keys and 128 values in float32.
TOKEN_BYTES = 2048


@dataclass
class Setup:
    #: What each engine gets as its `kv_transfer_config`.
    transfer: dict[str, Any] | None
    after_request: Callable[[], None] = lambda: None


System = Callable[[int, int], AbstractContextManager[Setup]]


def _transfer(
    connector: str, settings: dict[str, Any], module: str | None = None
) -> dict[str, Any]:
    return {
        "kv_connector": connector,
        "kv_connector_module_path": module,
        "kv_connector_extra_config": settings,
        "kv_role": "kv_both",
        "kv_load_failure_policy": "recompute",
    }


@contextmanager
def no_cache(memory: int, engines: int) -> Iterator[Setup]:
    yield Setup(None)


@contextmanager
def pool(memory: int, engines: int, *, chunk_tokens: int) -> Iterator[Setup]:
    name = f"bench-compare-{os.getpid()}"
    shmcache.create(name, size=memory).close()
    try:
        yield Setup(_transfer("ShmCacheConnector", {"pool": name, "chunk_tokens": chunk_tokens}))
    finally:
        shmcache.destroy(name)


def _offloading(spec: str, engine_bytes: int, **settings: Any) -> dict[str, Any]:
    settings |= {"spec_name": spec, "spec_module_path": f"{__package__}.cpu_offloading"}
    return _transfer("OffloadingConnector", settings | {"cpu_bytes_to_use": engine_bytes})


@contextmanager
def offloading(memory: int, engines: int, *, policy: str) -> Iterator[Setup]:
    """Each engine has a private share of the memory."""
    yield Setup(_offloading("InMemory", memory // engines, eviction_policy=policy))


@contextmanager
def offloading_to_files(memory: int, engines: int) -> Iterator[Setup]:
    """The engines share a folder on a tmpfs, which they reach through their private tiers.

    A private tier is as small as it can be, and holds one longest prompt. The files get the rest.
    vLLM never deletes them, so `trim` does what an operator's own job would have to do. Such a
    job knows nothing of prefixes, so this system is at its best only where everything fits.
    """
    private = MAX_PROMPT_TOKENS * TOKEN_BYTES
    with shared_folder() as folder:
        tier = {"type": "fs", "root_dir": str(folder), "n_read_threads": 1, "n_write_threads": 1}
        transfer = _offloading("Tiered", private, secondary_tiers=[tier])
        yield Setup(transfer, partial(trim, folder, memory - engines * private))


def trim(folder: Path, limit: int) -> None:
    """Delete the blocks' files that were least recently read or written, down to `limit` bytes."""
    files = []
    for path in folder.glob("*/*/*/*.bin"):
        status = path.stat()
        if status.st_atime_ns > status.st_mtime_ns:
            # Under `relatime`, the next read is recorded only if the file has changed since.
            os.utime(path, ns=(status.st_atime_ns, status.st_atime_ns))
        files.append((max(status.st_atime_ns, status.st_mtime_ns), path))
    for _, path in sorted(files, reverse=True)[limit // (BLOCK * TOKEN_BYTES) :]:
        path.unlink()


@contextmanager
def lmcache(memory: int, engines: int, *, chunk_tokens: int, policy: str) -> Iterator[Setup]:
    """One server for all engines. By default it would use only 64 to 80% of its memory."""
    port, name = free_port(), f"bench-compare-{os.getpid()}-lmcache"
    command = [sys.executable, "-m", f"{__package__}.lmcache_server", "server"]
    command += ["--host", "127.0.0.1", "--port", port, "--chunk-size", chunk_tokens]
    command += ["--http-host", "127.0.0.1", "--http-port", free_port(), "--disable-observability"]
    command += ["--l1-size-gb", memory / (1 << 30), "--no-l1-use-lazy", "--eviction-policy", policy]
    command += ["--eviction-trigger-watermark", 0.95, "--eviction-ratio", 0.02]
    command += ["--supported-transfer-mode", "engine_driven", "--shm-name", name]
    try:
        with Process(command) as server:
            server.wait_for(port)
            address = {"lmcache.mp.host": "tcp://127.0.0.1", "lmcache.mp.port": port}
            yield Setup(
                _transfer("LMCacheMPConnector", address, f"{__package__}.lmcache_connector")
            )
    finally:
        for left in Path("/dev/shm").glob(f"*{name}"):
            left.unlink()


SYSTEMS: dict[str, System] = {
    "none": no_cache,
    "shmcache": partial(pool, chunk_tokens=256),
    "shmcache-32": partial(pool, chunk_tokens=BLOCK),
    "offloading": partial(offloading, policy="lru"),
    "offloading-arc": partial(offloading, policy="arc"),
    "offloading-files": offloading_to_files,
    "lmcache": partial(lmcache, chunk_tokens=256, policy="LRU"),
    "lmcache-arc": partial(lmcache, chunk_tokens=256, policy="ARC"),
    "lmcache-32": partial(lmcache, chunk_tokens=BLOCK, policy="LRU"),
}
