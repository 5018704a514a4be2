"""The policy against LRU, on the generated workloads of bench/eviction/compare.py."""

import runpy
from pathlib import Path

import pytest

from shmcache._pool.replay import lru_hits
from shmcache._sizing.replay.run import pool_hits
from shmcache._sizing.replay.trace import Trace

workloads = runpy.run_path(str(Path(__file__).parents[3] / "bench/eviction/workloads.py"))


def lead_over_lru(name, percent):
    trace = Trace.of(workloads["generate"](workloads[name], 3000))
    room = trace.unique_blocks * percent // 100
    hits = pool_hits(trace, room) - lru_hits(trace.instant, room)
    return 100 * hits / trace.blocks


@pytest.mark.parametrize("name", ["agents", "recency", "moving_set", "phases"])
@pytest.mark.parametrize("percent", [2, 10])
def test_never_half_a_point_below_lru(name, percent):
    assert lead_over_lru(name, percent) >= -0.5


@pytest.mark.parametrize(("name", "percent"), [("loop", 40), ("zipf", 2), ("two_turns", 3)])
def test_learning_beats_lru_where_there_is_something_to_learn(name, percent):
    assert lead_over_lru(name, percent) >= 5
