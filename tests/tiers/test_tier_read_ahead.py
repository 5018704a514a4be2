"""An engine's prefetch goes on by itself, says how far it is, and keeps what it has brought."""

import signal

import pytest
from support import as_engine
from tier_nodes import KIB, MIB, DaemonNode, prefix
from tier_servers import eventually


def pinned(node):
    return node.cache.stats().as_dict()["bytes"]["pinned"]


def finished(prefetch):
    """Waits without polling, so that only the watcher thread can have done the work."""
    eventually(lambda: prefetch.done)
    return prefetch


def test_long_prefix_arrives_with_no_call_and_stays_pinned_until_closed(boot, one_tier):
    name, settings = one_tier
    node = boot(**settings)
    keys, values = prefix(1, 250, 4 * KIB)
    node.store(keys[:240], values[:240])
    cache = node.reboot().cache
    cache.put_prefix(keys[:5], values[:5])
    assert as_engine(cache).served_tiers() == (name,)

    prefetch = finished(as_engine(cache).start_prefetch(keys, timeout=60))
    assert (prefetch.poll(), prefetch.arrived, prefetch.timed_out) == (240, 235, False)
    assert prefetch.sources == {name: 235}
    node.stop()
    assert pinned(node) == 240 * 4 * KIB
    stats = cache.stats().as_dict()
    assert (stats["hits"], stats["misses"]) == (0, 0)
    prefetch.close()
    prefetch.close()
    assert pinned(node) == 0


def test_dropped_prefetch_releases_its_pins(boot):
    node = boot()
    keys, values = prefix(1)
    node.cache.put_prefix(keys, values)
    prefetch = as_engine(node.cache).start_prefetch(keys, timeout=1)
    assert (prefetch.done, as_engine(node.cache).served_tiers()) == (True, ())
    assert pinned(node) == 4 * 64 * KIB
    del prefetch
    assert pinned(node) == 0


def test_three_times_more_prompts_than_the_pool_holds_all_arrive_within_the_budget(boot, tmp_path):
    node = boot(disk=tmp_path, size=16 * MIB)
    waiting = [prefix(seed, 4, 384 * KIB) for seed in range(24)]
    for prompt in waiting:
        node.store(*prompt)
    cache = node.reboot().cache
    at_once = as_engine(cache).read_ahead_bytes() // (4 * 384 * KIB)
    assert 2 <= at_once <= 6
    started = []
    while waiting or started:
        while waiting and len(started) < at_once:
            keys, values = waiting.pop()
            started.append((as_engine(cache).start_prefetch(keys, timeout=60), keys, values))
        prefetch, keys, values = started.pop(0)
        finished(prefetch)
        assert [cache.get(key) for key in keys] == values
        prefetch.close()


def test_deadline_can_be_moved_either_way(boot, tmp_path):
    node = boot(disk=tmp_path)
    keys, values = prefix(1)
    node.store(keys, values)
    node.power_off()
    node = boot(DaemonNode, disk=tmp_path)
    node.process.send_signal(signal.SIGSTOP)
    cut, extended = (as_engine(node.cache).start_prefetch(keys, timeout=t) for t in (600, 1))
    extended.extend(600)
    cut.extend(0)
    assert (finished(cut).timed_out, cut.arrived) == (True, 0)
    assert finished(as_engine(node.cache).start_prefetch(keys, timeout=1)).timed_out
    assert not extended.done
    node.process.send_signal(signal.SIGCONT)
    assert (finished(extended).arrived, extended.timed_out) == (4, False)


@pytest.mark.parametrize("timeout", [None, "5"])
def test_timeout_that_is_no_number_is_named(boot, timeout):
    with pytest.raises(TypeError, match="timeout must be a number of seconds"):
        boot().cache.prefetch(["a"], timeout=timeout)


def test_each_chunk_is_credited_to_its_tier_and_a_tier_can_be_left_out(boot, serve, tmp_path):
    url = serve().url
    keys, values = prefix(1, 6)
    boot(remote=url).store(keys, values)
    node = boot(disk=tmp_path / "disk")
    node.store(keys[:4], values[:4])
    node.power_off()
    node = boot(disk=tmp_path / "disk", remote=url)

    def sources(allowed):
        prefetch = as_engine(node.reboot().cache).start_prefetch(keys, timeout=60, tiers=allowed)
        return finished(prefetch).sources

    assert sources(()) == {}
    assert sources(["disk"]) == {"disk": 4}
    assert sources(["disk", "remote"]) == {"disk": 4, "remote": 2}
    assert sources(["remote"]) == {"remote": 6}


def test_prefetch_that_finds_no_room_waits_for_it_and_evicts_no_other(boot, tmp_path):
    node = boot(disk=tmp_path, size=16 * MIB)
    prompts = [prefix(seed, 10, MIB) for seed in range(2)]
    for prompt in prompts:
        node.store(*prompt)
    cache = node.reboot().cache
    first = finished(as_engine(cache).start_prefetch(prompts[0][0], timeout=60))
    second = as_engine(cache).start_prefetch(prompts[1][0], timeout=60)
    eventually(lambda: cache.stats().as_dict()["refused"]["full"] > 4)
    assert (first.poll(), second.done) == (10, False)
    first.close()
    assert finished(second).poll() == 10
