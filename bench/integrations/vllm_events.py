"""How soon a router hears of the pool from an idle engine, and what that costs.

The engines are vLLM's real scheduler and ZeroMQ publisher with no model. They share one process
with the subscriber, so the times include its decoding. Blocks have 16 tokens, and chunks 256.
"""

import argparse
import contextlib
import itertools
import os
import random
import statistics
import sys
import tempfile
import time
from collections import Counter, defaultdict
from dataclasses import replace
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent))
from vllm_traffic import ENGINE

# isort: split
import msgspec
import psutil
import zmq
from daemons import Daemon
from simulation import Simulation, make_config
from tiny_models import prompt, write_model
from vllm.config import KVEventsConfig
from vllm.distributed.kv_events import AllBlocksCleared, BlockStored, KVEventBatch

SHAPE = replace(ENGINE, step_tokens=8192, max_tokens=40000)
CHUNK, ROUNDS, LONG_CHUNKS = 256, 20, 128
SIZES = 1024, 4096, 32768


class Subscriber:
    """Counts the blocks that each medium is said to hold."""

    def __init__(self, endpoint):
        self._socket = zmq.Context.instance().socket(zmq.SUB)
        self._socket.subscribe(b"")
        self._socket.connect(endpoint)
        self._blocks = Counter()

    def close(self):
        self._socket.close(linger=0)

    def seconds_until(self, chunks, medium="CPU", *, since=None):
        """Takes at least one batch, and then more until the medium has so many chunks."""
        began = since or time.monotonic()
        while True:
            if not self._socket.poll(60_000):
                sys.exit(f"No event came, and the blocks are {dict(self._blocks)}.")
            self._take(self._socket.recv_multipart()[-1])
            if self._blocks[medium] * SHAPE.block == chunks * CHUNK:
                return time.monotonic() - began

    def _take(self, payload):
        for event in msgspec.msgpack.decode(payload, type=KVEventBatch).events:
            if isinstance(event, AllBlocksCleared):
                self._blocks.clear()
            else:
                sign = 1 if isinstance(event, BlockStored) else -1
                self._blocks[event.medium] += sign * len(event.block_hashes)


class Host:
    """A daemon, and the engines and subscribers that are started on it."""

    def __init__(self, stack, *flags):
        self._stack, self._pool = stack, f"bench-events-{os.getpid()}"
        self._folder, self._names = (
            stack.enter_context(tempfile.TemporaryDirectory()),
            itertools.count(),
        )
        self._model = write_model(Path(self._folder, "llama"))
        flags = "--rm", "--min-chunk", "4KiB", *flags
        self.daemon = stack.enter_context(Daemon(self._pool, *flags, size="512MiB"))

    def engine(self, *, publishes):
        config = make_config(self._model, self._pool, SHAPE, {"chunk_tokens": CHUNK})
        endpoint = f"ipc://{self._folder}/{next(self._names)}"
        if publishes:
            config.kv_events_config = KVEventsConfig(True, publisher="zmq", endpoint=endpoint)
        engine = self._stack.enter_context(contextlib.closing(Simulation(config, SHAPE)))
        self._stack.callback(engine.scheduler.kv_event_publisher.shutdown)
        engine.subscribe = lambda: self._stack.enter_context(
            contextlib.closing(Subscriber(endpoint))
        )
        return engine


def serve(engine, chunks, seed):
    engine.add(prompt(chunks * CHUNK, seed))
    engine.drain()


def changes(host):
    """Each change comes at a random moment, since engines and the daemon poll."""
    twin, writer = host.engine(publishes=True), host.engine(publishes=False)
    router, seconds, rng = twin.subscribe(), defaultdict(list), random.Random(0)
    for seed in range(ROUNDS):
        time.sleep(rng.uniform(0, 0.25))
        serve(writer, 8, seed)
        began = time.monotonic()
        seconds["A twin's save"].append(router.seconds_until(8))
        seconds["The same, on the disk"].append(router.seconds_until(8, "STORAGE", since=began))
        time.sleep(rng.uniform(0, 0.25))
        twin.scheduler.reset_prefix_cache()
        router.seconds_until(0)
        seconds["A reset of vLLM's cache"].append(router.seconds_until(8, "STORAGE"))
        time.sleep(rng.uniform(0, 0.25))
        writer.cache.clear()
        seconds["A clear"].append(router.seconds_until(0, "STORAGE"))
    print("| a router hears of | median | slowest |\n|---|---|---|")
    for name, times in seconds.items():
        print(f"| {name} | {statistics.median(times):.2f} s | {max(times):.2f} s |")


def private_bytes(pid):
    memory = psutil.Process(pid).memory_info()
    return memory.rss - memory.shared


def whole_pool(host):
    """A new engine announces all that an earlier one has left."""
    daemon_bytes = private_bytes(host.daemon.pid)
    writer, saved = host.engine(publishes=False), 0
    host.engine(publishes=True).close()
    print("\n| chunks | a new engine | its memory | its core, idle | the daemon's memory |")
    print("|---|---|---|---|---|")
    for size in SIZES:
        for seed in range(saved, size, LONG_CHUNKS):
            serve(writer, LONG_CHUNKS, seed)
        time.sleep(1)
        saved, engine = size, host.engine(publishes=True)
        began, before = time.monotonic(), private_bytes(os.getpid())
        router = engine.subscribe()
        start = router.seconds_until(size, since=began)
        memory = private_bytes(os.getpid()) - before
        time.sleep(1)  # The engine may still be repeating itself for its new subscriber.
        used = time.process_time()
        time.sleep(2)
        idle = (time.process_time() - used) / 2
        daemon = private_bytes(host.daemon.pid) - daemon_bytes
        print(f"| {size} | {start:.2f} s | {memory >> 20} MiB | {idle:.1%} | {daemon >> 20} MiB |")
        if size == SIZES[-1]:
            writer.cache.clear()
            print(f"\nAfter a clear, all are withdrawn in {router.seconds_until(0):.2f} s.")
        engine.close()


def main():
    argparse.ArgumentParser(description=__doc__).parse_args()
    with contextlib.ExitStack() as stack:
        disk = stack.enter_context(tempfile.TemporaryDirectory())
        changes(Host(stack, "--disk", disk, "--disk-size", "1GiB"))
    with contextlib.ExitStack() as stack:
        whole_pool(Host(stack))


if __name__ == "__main__":
    main()
