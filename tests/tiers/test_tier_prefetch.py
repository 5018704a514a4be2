"""A prefetch never blocks its caller and always resolves, whatever happens to the daemon."""

import random
import signal
import threading

import pytest
from tier_nodes import KIB, MIB, DaemonNode, prefix
from tier_servers import eventually

import shmcache
from shmcache._tiers import TierConfig, TierService


def waiters():
    return [thread for thread in threading.enumerate() if thread.name == "shmcache-prefetch"]


def test_without_tiers_it_is_done_at_once_and_starts_no_thread(boot):
    eventually(lambda: not waiters())
    node = boot()
    keys, values = prefix(1)
    node.cache.put_prefix(keys[:2], values[:2])
    assert node.cache.prefetch(keys).result(0) == 2
    assert node.cache.prefetch([]).result(0) == 0
    assert not waiters()
    stats = node.cache.stats().as_dict()
    assert (stats["tiers"], stats["hits"], stats["misses"]) == ([], 0, 0)


def test_daemon_without_tiers_switches_off_those_of_the_last(boot, tmp_path):
    node = boot(disk=tmp_path)
    node.stop()
    node.config = TierConfig()
    node.start()
    assert node.cache.stats().as_dict()["tiers"] == []


def test_one_pool_has_one_service(boot, tmp_path):
    node = boot(disk=tmp_path / "a")
    with pytest.raises(shmcache.ShmCacheError, match="already runs"):
        TierService(node.cache._pool, TierConfig(str(tmp_path / "b"), 1 << 20)).start()


@pytest.mark.parametrize("timeout", [-1, float("nan"), float("inf")])
def test_timeout_must_be_a_real_time(boot, timeout):
    with pytest.raises(ValueError, match="timeout"):
        boot().cache.prefetch(["a"], timeout=timeout)


def test_it_resolves_through_a_frozen_killed_and_restarted_daemon(boot, tmp_path):
    node = boot(disk=tmp_path)
    keys, values = prefix(1)
    node.store(keys, values)
    node.power_off()
    node = boot(DaemonNode, disk=tmp_path)
    node.cache.put(keys[0], values[0])
    node.drain()

    node.process.send_signal(signal.SIGSTOP)
    # More than the queue holds; each gives its slot back at its deadline or when cancelled.
    futures = [node.cache.prefetch(keys, timeout=0.1) for _ in range(100)]
    assert {future.result(30) for future in futures} == {1}
    assert all(node.cache.prefetch(keys, timeout=600).cancel() for _ in range(100))
    with node.attach("model") as leaving:
        left = leaving.prefetch(keys, timeout=600)
    assert left.result(30) == 0
    waiting = node.cache.prefetch(keys, timeout=600)
    node.process.send_signal(signal.SIGCONT)
    assert waiting.result(30) == 4

    node.process.send_signal(signal.SIGSTOP)
    waiting = node.cache.prefetch([*keys, "more"], timeout=600)
    node.stop(signal.SIGKILL)
    assert waiting.result(30) == 4
    assert node.cache.prefetch([*keys, "more"]).result(0) == 4
    node.start()
    assert node.cache.prefetch([*keys, "more"]).result(30) == 4
    eventually(lambda: not waiters())


def test_callback_may_prefetch_again(boot, tmp_path):
    node = boot(disk=tmp_path)
    first, second = prefix(1), prefix(2)
    node.store(*first)
    node.store(*second)
    cache, chained = node.reboot().cache, []
    cache.prefetch(first[0]).add_done_callback(lambda _: chained.append(cache.prefetch(second[0])))
    assert eventually(lambda: chained)[0].result(30) == 4


def fill_pool(node):
    """Reboots the node, into a pool whose chunks are worth more than any that a prefetch brings."""
    rng = random.Random(1)
    cache, with_disk = node.reboot().cache, node.config
    node.stop()
    node.config = TierConfig()
    node.start()
    for n in range(8000):
        cache.put(f"once {n}", b"y")
    others = [[f"{i}/{n}" for n in range(rng.randint(1, 6))] for i in range(900)]
    for chain in others + rng.choices(others, k=1800) + [[f"g{i}", f"h{i}"] for i in range(600)]:
        cache.lookup(chain)
        cache.put_prefix(chain, [b"y"] * len(chain))
    node.config = with_disk
    node.start()


@pytest.mark.parametrize(("large_at", "in_pool"), [((200,), 0), ((60, 130, 200), 0), ((200,), 150)])
def test_large_chunk_takes_no_room_from_its_own_head(boot, tmp_path, large_at, in_pool):
    keys = [f"chunk {n}" for n in range(201)]
    values = [bytes(600 * KIB) if n in large_at else b"x" for n in range(201)]
    node = boot(disk=tmp_path, size=16 * MIB, min_chunk="4KiB")
    node.store(keys, values)
    fill_pool(node)
    node.cache.put_prefix(keys[:in_pool], values[:in_pool])
    assert node.fetch(keys, values) == 201


@pytest.mark.parametrize("length", [1, 3])
def test_chunks_that_were_stored_apart_do_not_evict_each_other(boot, tmp_path, monkeypatch, length):
    monkeypatch.setattr("shmcache._pool.tier.chunks._LEASE_MS", 25_000)  # For a slow machine.
    keys, values = [f"chunk {n}" for n in range(240)], [b"x"] * 240
    node = boot(disk=tmp_path, size=16 * MIB, min_chunk="4KiB")
    for first in range(0, 240, length):
        node.cache.put_prefix(keys[first : first + length], values[:length])
    fill_pool(node)
    assert node.fetch(keys, values) == 240
