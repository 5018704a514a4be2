"""Hit ratios on generated agent traffic, by how much the pool is told about each request.

usage: agents.py [REQUESTS [SEED]]
"""

import io
import json
import sys

from agent_trace import rows

from shmcache._pool.replay import lru_hits
from shmcache._sizing.replay.run import pool_hits
from shmcache._sizing.replay.trace import read_trace

PERCENTS = (2, 5, 10)


def trace_without(*fields):
    requests = rows(*map(int, sys.argv[1:] or [20_000]))
    text = "\n".join(json.dumps(row | dict.fromkeys(fields)) for row in requests)
    return read_trace(io.BytesIO(text.encode()), "agents")


def lru(trace, capacity):
    return lru_hits(trace.timed, capacity)


def main():
    untimed, timed = trace_without("duration_ms"), trace_without()
    print(f"{'room for':28}" + "".join(f"{percent:>7}%" for percent in PERCENTS))
    for name, policy, trace in [
        ("LRU", lru, untimed),
        ("lookup and put_prefix", pool_hits, untimed),
        ("timed LRU", lru, timed),
        ("begin_prefix and end_prefix", pool_hits, trace_without("finish_reason")),
        ("the same with finish_reason", pool_hits, timed),
    ]:
        hits = (policy(trace, trace.unique_blocks * percent // 100) for percent in PERCENTS)
        print(f"{name:28}" + "".join(f"{100 * n / trace.blocks:8.1f}" for n in hits), flush=True)


if __name__ == "__main__":
    main()
