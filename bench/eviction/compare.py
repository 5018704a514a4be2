"""The pool's hit ratio less LRU's, in points, on synthetic workloads and on any traces given.

usage: compare.py [TRACE...]
"""

import sys
from pathlib import Path

from workloads import WORKLOADS, generate

from shmcache._pool.replay import lru_hits
from shmcache._sizing.replay.run import pool_hits
from shmcache._sizing.replay.trace import Trace, read_trace

PERCENTS = (0.5, 1, 2, 5, 10, 20, 40, 70)


def traces():
    for path in map(Path, sys.argv[1:]):
        with path.open("rb") as file:
            yield path.stem, read_trace(file, path.name)
    for workload in WORKLOADS:
        yield workload.__name__, Trace.of(generate(workload, 6000))


def main():
    print(f"{'room for':14}" + "".join(f"{percent:>12}%" for percent in PERCENTS))
    for name, trace in traces():
        print(f"{name:14}", end="")
        for percent in PERCENTS:
            room = int(trace.unique_blocks * percent / 100)
            ours = 100 * pool_hits(trace, room) / trace.blocks
            lru = 100 * lru_hits(trace.instant, room) / trace.blocks
            print(f"{ours:7.1f}{ours - lru:+6.1f}", end="", flush=True)
        print()


if __name__ == "__main__":
    main()
