"""After a reboot, the daemon shows the disk's namespaces and refills the pool from them."""

import threading
import time

import pytest
from daemons import invoke
from support import KIB, MIB
from tier_nodes import NAMESPACE, DaemonNode, noise, prefix, records
from tier_servers import eventually

from shmcache._pool.native import lib
from shmcache._pool.tenants import Tenancy
from shmcache._pool.tier import disk_figures
from shmcache._pool.tier.chunks import Loader
from shmcache._tiers import TierConfig, warming
from shmcache._tiers.disk import survey
from shmcache._tiers.disk.record_file import RecordFile


def prompt(seed):
    """It takes 1 MiB."""
    return prefix(seed, 4, 256 * KIB)


def store(node, count, cache=None):
    prompts = [prompt(seed) for seed in range(count)]
    for keys, values in prompts:
        assert (cache or node.cache).put_prefix(keys, values) == len(keys)
    node.drain()
    return prompts


def warmed(node):
    eventually(lambda: not node.tier("disk")["warming_bytes"])
    assert node.cache._pool.check()
    return node


def whole(cache, prompts):
    """The numbers of the prompts that are whole. This counts as no use of them."""
    return {i for i, (keys, _) in enumerate(prompts) if all(key in cache for key in keys)}


def on_disk(node):
    return {it.name: it.disk_chunks for it in node.cache.stats().namespaces if it.disk_chunks}


@pytest.fixture
def hold(monkeypatch):
    """Keeps warming from reading for as long as the event that it gives is set."""
    held, may_go_on = threading.Event(), warming.Warming._may_go_on
    monkeypatch.setattr(
        warming.Warming, "_may_go_on", lambda it: not held.is_set() and may_go_on(it)
    )
    held.set()
    return held


def test_daemon_warms_by_default_and_knows_the_models_of_its_disk(boot, tmp_path):
    name, flags = f"vllm/{'a' * 24}", ["--quota", "Tiny/*=2MiB"]
    node = boot(DaemonNode, disk=tmp_path, warm=True)
    with node.attach(name) as engine:
        engine.describe({"_model": "org/Tiny", "dtype": "bfloat16"})
        store(node, 3, engine)
    prompts = store(node, 2)
    node.flags = flags
    warmed(node.reboot())

    assert on_disk(node) == {NAMESPACE: 8, name: 12}
    stats, disk = node.cache.stats(), node.tier("disk")
    assert (stats.chunks, stats.evictions, stats.refused.quota, stats.hits) == (16, 0, 0, 0)
    assert (disk["hits"], disk["errors"], disk["warmed_bytes"]) == (0, 0, 4 * MIB)
    assert sum(it.disk_bytes for it in stats.namespaces) == disk["stored_bytes"]
    assert all([*map(node.cache.get, keys)] == values for keys, values in prompts)
    shown = invoke("stats", "--pool", node.pool).stdout
    assert all(it in shown for it in ("on disk", "(org/Tiny)", "Warmed with 4 MiB from the disk."))
    assert invoke("clear", "--pool", node.pool, "--namespace", f"Tiny/{'b' * 24}").exit_code == 0
    eventually(lambda: on_disk(node) == {NAMESPACE: 8})


def test_each_tenant_gets_its_newest_prompts_up_to_its_quota(boot, tmp_path, hold):
    node = boot(disk=tmp_path, warm=True)
    prompts = [prompt(seed) for seed in range(12)]
    for tenant, stored in zip([None] * 3 + ["small"] + ["large"] * 8, prompts, strict=True):
        node.store(*stored, tenant=tenant)
    node.reboot().cache._pool.set_tenancy(Tenancy(2 * MIB, 0))
    hold.clear()
    assert whole(warmed(node).cache, prompts) == {0, 1, 2, 3, 10, 11}
    stats = node.cache.stats()
    assert (stats.chunks, stats.evictions, stats.refused.quota) == (24, 0, 0)


def test_smaller_pool_gets_the_most_recently_used_and_evicts_the_least(boot, tmp_path, monkeypatch):
    monkeypatch.setattr(survey, "_RECORDS_PER_PASS", 7)
    node = boot(disk=[tmp_path / "a", tmp_path / "b"], warm=True)
    prompts = store(node, 24)
    node.cache.lookup(prompts[0][0])
    node.size = 16 * MIB
    for _ in range(2):  # Warming itself must not change the disk's order.
        assert whole(warmed(node.reboot()).cache, prompts) == {0, *range(11, 24)}
    stats = node.cache.stats()
    assert (stats.evictions, stats.refused.full, stats.bytes.free < 256 * KIB) == (0, 0, True)
    node.stop()
    for seed in range(100, 105):
        assert node.cache.put_prefix(*prompt(seed)) == 4
    assert whole(node.cache, prompts) >= {0, *range(18, 24)}


def test_it_evicts_nothing_and_its_chunks_go_first(boot, tmp_path, hold):
    node = boot(disk=tmp_path, warm=True, size=16 * MIB)
    prompts = store(node, 12)
    node.reboot()
    assert "Warming from the disk: 0 B of about" in invoke("stats", "--pool", node.pool).stdout
    assert on_disk(node) == {NAMESPACE: 48}
    newer = [prompt(seed) for seed in range(100, 112)]
    for keys, values in newer[:10]:
        node.store(keys, values)
    node.stop()
    hold.clear()
    node.start()  # The next daemon goes on with it.
    assert whole(warmed(node).cache, prompts) == {8, 9, 10, 11}
    assert node.cache.stats().evictions == 0
    for keys, values in newer[10:]:
        node.store(keys, values)
    assert len(whole(node.cache, newer)) == 12


def test_it_stands_still_while_a_client_waits(boot, tmp_path, hold, monkeypatch):
    node = boot(disk=tmp_path, warm=True)
    prompts = store(node, 6)
    node.reboot()
    reading, go, read_value = threading.Event(), threading.Event(), RecordFile.read_value

    def slow_read(file, header, value):
        if header.key[1:].startswith(prompts[0][0][0]):
            reading.set()
            assert go.wait(30)
        read_value(file, header, value)

    monkeypatch.setattr(RecordFile, "read_value", slow_read)
    future = node.cache.prefetch(prompts[0][0], timeout=30)
    assert reading.wait(30)
    hold.clear()
    time.sleep(0.2)
    assert node.tier("disk")["warmed_bytes"] == 0
    go.set()
    assert future.result(30) == 4
    assert len(whole(warmed(node).cache, prompts)) == 6
    assert (node.tier("disk")["hits"], node.tier("disk")["warmed_bytes"]) == (4, 5 * MIB)


@pytest.mark.parametrize("removal", ["delete", "clear"])
def test_what_is_removed_as_it_is_read_stays_removed(boot, tmp_path, hold, monkeypatch, removal):
    node = boot(disk=tmp_path, warm=True)
    node.store([b"key"], [noise(0)])
    node.reboot()
    reserve = Loader.reserve
    remove = node.cache.clear if removal == "clear" else lambda: node.cache.delete(b"key")
    remover = threading.Thread(target=remove)

    def remove_and_reserve(*arguments):
        if remover.ident is None:
            remover.start()
            remover.join(0.1)
        return reserve(*arguments)

    monkeypatch.setattr(Loader, "reserve", remove_and_reserve)
    hold.clear()
    warmed(node)
    remover.join()
    eventually(lambda: not records(tmp_path) and b"key" not in node.cache)


def test_it_passes_over_damage_and_chunks_that_are_too_large(boot, tmp_path):
    node = boot(disk=tmp_path, warm=True)
    prompts = store(node, 1)
    before = set(records(tmp_path))
    node.store(*(damaged := prompt(1)))
    (head,) = (it for it in set(records(tmp_path)) - before if it.name.endswith("0" * 32))
    node.store([b"large"], [bytes(20 * MIB)])
    node.power_off()
    head.write_bytes(bytes(head.stat().st_size))
    next(tmp_path.glob("index-*")).with_name(head.parent.name.replace("records", "models")).mkdir()
    node.size = 16 * MIB
    assert whole(warmed(node.boot()).cache, [*prompts, damaged]) == {0}
    assert node.cache.stats().chunks == 4


def test_it_outlasts_a_writer_lock_that_keeps_a_namespace_out(boot, tmp_path, monkeypatch):
    node = boot(disk=tmp_path, warm=True)
    with node.attach("other") as other:
        prompts = store(node, 2, other)
    refusals = [lib.SHMC_BUSY] * 2

    class Busy:
        def __getattr__(self, name):
            return getattr(lib, name)

        def shmc_tier_name(self, *arguments):
            return refusals.pop() if refusals else lib.shmc_tier_name(*arguments)

    node.power_off()
    monkeypatch.setattr(disk_figures, "lib", Busy())
    with warmed(node.boot()).attach("other") as other:
        assert whole(other, prompts) == {0, 1}
    assert (on_disk(node), node.tier("disk")["errors"]) == ({"other": 8}, 0)


def test_a_pool_is_warmed_once_and_only_if_that_is_on(boot, tmp_path):
    node = boot(disk=tmp_path)
    store(node, 1)
    assert warmed(node.reboot()).cache.stats().chunks == 0
    eventually(lambda: on_disk(node) == {NAMESPACE: 4})
    node.stop()
    node.config = TierConfig(str(tmp_path), 64 * MIB)
    node.start()
    read = warmed(node).tier("disk")["read_bytes"]
    node.stop()
    node.start()
    assert (node.tier("disk")["warming_bytes"], node.tier("disk")["read_bytes"]) == (0, read)
    assert node.cache.stats().chunks == 4
    node.stop()
    node.config = TierConfig()
    node.start()
    assert on_disk(node) == {}
