"""Accounts for all the memory of a pool that eight clients churn, with and without huge pages."""

import argparse
import multiprocessing
import os
import subprocess
import sys
import time
from pathlib import Path

from rich.console import Console
from rich.table import Table

import shmcache
from shmcache._pool.location import Location
from shmcache._util.procfs import read_table
from shmcache._util.sizes import MIB, format_size, parse_pool_size

CHUNK = 2 * MIB
PROMPT_CHUNKS = 16


def status(pid):
    return read_table(Path(f"/proc/{pid}/status"))


def client(pool, number, size, clients, step):
    """At each order, stores its share of one turnover. It then touches every page of the pool."""
    value, out = os.urandom(CHUNK), bytearray(os.urandom(CHUNK))
    step.send(status("self"))
    with shmcache.attach(pool, name=f"client-{number}") as cache:
        while (turnover := step.recv()) is not None:
            for prompt in range(-(-size // (clients * PROMPT_CHUNKS * CHUNK))):
                keys = [f"{number}/{turnover}/{prompt}/{n}" for n in range(PROMPT_CHUNKS)]
                cache.put_prefix(keys, [value] * PROMPT_CHUNKS)
                if cache.get_into(keys[0], out) and out != value:
                    raise AssertionError("a chunk came back changed")
            # As an engine does in time, and that is when its page tables are largest.
            sum(cache._pool.readable[:: 64 << 10])
            step.send(status("self"))


def churn(pool, daemon, size, clients, turnovers):
    context = multiprocessing.get_context("spawn")
    steps, processes = [], []
    for number in range(clients):
        ours, theirs = context.Pipe()
        arguments = (pool, number, size, clients, theirs)
        processes.append(context.Process(target=client, args=arguments, daemon=True))
        processes[-1].start()
        theirs.close()
        steps.append(ours)
    before = [step.recv() for step in steps]
    figures = {}

    def growth(after, field):
        return max(late[field] - early[field] for early, late in zip(before, after, strict=True))

    for turnover in range(1, turnovers + 1):
        for step in steps:
            step.send(turnover)
        after = [step.recv() for step in steps]
        if turnover in (1, turnovers):
            figures[f"daemon, private, after turnover {turnover}"] = status(daemon.pid)["RssAnon"]
            figures[f"a client, private, after turnover {turnover}"] = growth(after, "RssAnon")
    figures["daemon, page tables"] = status(daemon.pid)["VmPTE"]
    figures["a client, page tables"] = growth(after, "VmPTE")
    for step, process in zip(steps, processes, strict=True):
        step.send(None)
        process.join()
    return figures


def measure(size, huge_pages, clients, turnovers):
    pool = f"bench-memory-{os.getpid()}"
    flags = ["--pool", pool, "--size", str(size), "--huge-pages", huge_pages, "--metrics", "0"]
    command = [sys.executable, "-m", "shmcache", "daemon", *flags]
    began = time.monotonic()
    with subprocess.Popen(command, stdout=subprocess.PIPE) as daemon:
        try:
            if b"ready" not in daemon.stdout.readline():
                sys.exit("The daemon did not start. Try a smaller --size.")
            ready = time.monotonic() - began
            processes = churn(pool, daemon, size, clients, turnovers)
            with shmcache.attach(pool) as cache:
                stats = cache.stats()
            file = Location.of(pool).look()
        finally:
            began = time.monotonic()
            daemon.terminate()
            daemon.wait()
            stopped = time.monotonic() - began
            shmcache.destroy(pool)
    return {
        "file, allocated": f"{file.st_blocks * 512:,} B",
        "in huge pages": f"{stats.huge_page_bytes / size:.1%}",
        "holding payload": f"{stats.chunks * CHUNK / size:.2%}",
        **{name: format_size(nbytes) for name, nbytes in processes.items()},
        "start to ready": f"{ready:.1f} s",
        "SIGTERM to exit": f"{stopped:.2f} s",
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=parse_pool_size, default="16GiB")
    parser.add_argument("--clients", type=int, default=8)
    parser.add_argument("--turnovers", type=int, default=5)
    options = parser.parse_args()
    if min(options.clients, options.turnovers) < 1:
        parser.error("--clients and --turnovers must be at least 1")
    huge, small = (
        measure(options.size, mode, options.clients, options.turnovers) for mode in ("auto", "off")
    )
    table = Table("", "--huge-pages auto", "--huge-pages off", box=None)
    for name in huge:
        table.add_row(name, huge[name], small[name])
    print(f"--size {options.size:,} B, {options.clients} clients. A client's figures are the most")
    print("that any of them grew from just before it attached.")
    Console().print(table)


if __name__ == "__main__":
    main()
