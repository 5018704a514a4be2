"""A client says that a prefix is in use, and then that its request has ended."""

import io
import json
import runpy
import time
from pathlib import Path

import pytest
from daemons import Daemon
from stand_in import stand_in_pool
from support import chain
from traffic import new_prompt, serve

import shmcache
from shmcache._sizing.replay.run import pool_hits
from shmcache._sizing.replay.trace import read_trace

agent_trace = runpy.run_path(str(Path(__file__).parents[3] / "bench/eviction/agent_trace.py"))


def present(cache, keys):
    return sum(key in cache for key in keys)


@pytest.fixture
def full():
    """A full pool, with its newest prompt."""
    with stand_in_pool(200) as cache:
        prompts = [new_prompt(10) for _ in range(20)]
        for keys in prompts:
            cache.lookup(keys)
            cache.put_prefix(keys, keys)
        yield cache, prompts[-1]
        cache._pool.check()


def test_prefix_in_use_is_evicted_first_and_stored_again_at_its_end(full):
    cache, newest = full
    assert cache.begin_prefix(newest) == 10
    serve(cache, new_prompt(10))
    assert present(cache, newest) < 5
    assert cache.end_prefix(newest, newest, finish_reason="tool_calls") == 10
    assert [cache.get(key) for key in newest] == newest


@pytest.mark.parametrize("ending", ["stop", "tool_calls", "other", None, "timeout", "lookup"])
def test_prefix_that_is_no_longer_in_use_is_kept_like_any_new_one(full, ending):
    cache, newest = full
    cache.begin_prefix(newest)
    if ending == "timeout":
        cache._pool.set_pin_timeout(0.001)
        time.sleep(0.002)
    elif ending == "lookup":
        cache.lookup(newest)
    else:
        assert cache.end_prefix(newest, finish_reason=ending) == 10
    # With so short a timeout a store can be late, and is then tried again.
    for key in new_prompt(10):
        while not cache.put(key, b""):
            pass
    assert present(cache, newest) == 10


def test_lease_protects_a_prefix_in_use(full):
    cache, newest = full
    cache.begin_prefix(newest, lease=600)
    serve(cache, new_prompt(150))
    assert present(cache, newest) == 10


def test_head_that_a_waiting_prompt_shares_stays(full):
    cache, newest = full
    running = newest[:6] + new_prompt(4)
    serve(cache, running)
    cache.begin_prefix(running)
    serve(cache, new_prompt(30))
    assert (present(cache, newest), present(cache, running)) == (10, 6)


def test_begin_counts_as_a_lookup_and_end_does_not(cache):
    keys = new_prompt(5)
    assert cache.begin_prefix(keys) == 0
    assert cache.end_prefix(keys, [b""] * 3) == 3
    assert cache.begin_prefix(keys) == 3
    stats = cache.stats()
    assert (stats.lookup_hits, stats.lookup_misses) == (3, 7)


def test_finish_reason_must_be_text(cache):
    with pytest.raises(TypeError, match="finish_reason"):
        cache.end_prefix([b"key"], finish_reason=1)


def saves_in_a_loop(cache, save):
    """Send documents in a loop that is longer than the pool. Returns the share stored in full."""
    length, nbytes = cache.stats().capacity_bytes // 4096 // 25, 4096
    documents = [chain(number, length) for number in range(60)]
    complete = []
    for keys in documents * 8:
        cache.begin_prefix(keys)
        complete.append(save(keys, [bytes(nbytes)] * length) == length)
    assert not any(cache.stats().as_dict()["refused"].values())
    return sum(complete) / len(complete)


@pytest.mark.parametrize("quota", [False, True])
def test_only_the_save_at_an_end_may_be_declined(quota):
    with stand_in_pool(250) as cache:
        cache._pool.set_quotas({"*": 200 * 4096} if quota else {})
        assert saves_in_a_loop(cache, cache.end_prefix) < 0.8
        assert saves_in_a_loop(cache, cache.put_prefix) == 1
        cache._pool.check()


def test_no_save_is_declined_that_a_lower_tier_could_keep(pool_name, tmp_path):
    flags = ["--min-chunk", "4KiB", "--disk", tmp_path, "--disk-size", "1MiB"]
    with Daemon(pool_name, *flags, size="16MiB"), shmcache.attach(pool_name) as cache:
        cache._pool.set_quotas({"*": 200 * 4096})
        documents = [chain(number, 10) for number in range(60)]
        assert all(cache.end_prefix(keys, [b""] * 10) == 10 for keys in documents * 8)


def agents(**changes):
    rows = agent_trace["rows"](2500, conversations=24)
    lines = (
        json.dumps(row | {"hash_ids": row["hash_ids"][::8], "input_length": None} | changes)
        for row in rows
    )
    return read_trace(io.BytesIO("\n".join(lines).encode()), "agents")


def test_agents_gain_from_storing_at_the_end_and_again_from_the_finish_reason():
    traces = agents(duration_ms=None), agents(finish_reason=None), agents()
    room = traces[0].unique_blocks // 14
    plain, timed, informed = (100 * pool_hits(trace, room) / trace.blocks for trace in traces)
    assert timed > plain + 6
    assert informed > timed + 1
