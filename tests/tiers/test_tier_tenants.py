"""A chunk keeps its tenant and its age in the tiers, so purges and a maximum age reach it."""

import time

import pytest
from tier_nodes import Node, prefix, records
from tier_servers import eventually

from shmcache import tenant_hash
from shmcache._pool.keys import pack_keys
from shmcache._pool.native import lib
from shmcache._pool.prefix_store import PrefixStore
from shmcache._pool.tenants import Origin, Tenancy, tenant_of
from shmcache._pool.tier import chunks
from shmcache._pool.values import Batch
from shmcache._tiers.remote import eraser

SECRET, KEPT, PLAIN = prefix(1), prefix(2, 3), prefix(3, 2)


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    monkeypatch.setattr(eraser, "SETTLE_SECONDS", 0.1)
    monkeypatch.setattr("shmcache._tiers.server_sync._ERASE_SECONDS", 0.05)


def store_all(node):
    for prompt, tenant in (SECRET, "acme"), (KEPT, "bob"), (PLAIN, None):
        node.store(*prompt, tenant=tenant)


def found(node):
    return [node.fetch(*prompt) for prompt in (SECRET, KEPT, PLAIN)]


def test_purge_erases_one_tenant_from_every_tier_of_every_machine(boot, serve, tmp_path):
    server = serve()
    first, second = (boot(disk=tmp_path / name, remote=server.url) for name in "ab")
    store_all(first)
    assert found(second) == [4, 3, 2]
    assert {it.hash for it in second.cache.stats().tenants} == set(
        map(tenant_hash, ["acme", "bob"])
    )
    second.drain()
    first.cache.clear_tenant("acme")
    eventually(lambda: SECRET[0][0] not in second.cache)
    assert found(first) == found(second) == [0, 3, 2]
    eventually(lambda: len(server.records()) == len(records(tmp_path / "a")) == 5)
    eventually(lambda: len(records(tmp_path / "b")) == 5)

    second.store(*SECRET, tenant="acme")  # The tenant has sent the prompt again.
    assert found(first.reboot()) == found(second.reboot()) == [4, 3, 2]
    assert [tier.errors for tier in first.cache.stats().tiers] == [0, 0]


@pytest.mark.parametrize("index", ["is kept", "is lost"])
def test_purge_with_no_daemon_reaches_the_disk_after_a_reboot(boot, tmp_path, index):
    node = boot(disk=tmp_path)
    store_all(node)
    node.stop()
    node.cache.clear_tenant("acme")
    if index == "is lost":
        next(tmp_path.glob("index-*")).unlink()
    assert found(node.reboot()) == [0, 3, 2]
    eventually(lambda: len(records(tmp_path)) == 5)


def test_warming_brings_back_each_chunk_with_its_tenant_and_none_that_was_purged(boot, tmp_path):
    node = boot(disk=tmp_path, warm=True)
    store_all(node)
    node.stop()
    node.cache.clear_tenant("acme")
    next(tmp_path.glob("index-*")).unlink()
    node.reboot()
    eventually(lambda: not node.tier("disk")["warming_bytes"])
    stats = node.cache.stats()
    assert (stats.chunks, node.tier("disk")["errors"]) == (5, 0)
    assert [(it.hash, it.chunks) for it in stats.tenants] == [(tenant_hash("bob"), 3)]


class AgingNode(Node):
    max_age = 0

    def start(self):
        self.cache._pool.set_tenancy(Tenancy(max_age=self.max_age))
        super().start()

    def store_computed_ago(self, seconds, keys, values):
        origin = Origin(0, int((time.time() - seconds) * 1000))
        with self.attach("model") as cache:
            store = PrefixStore(cache._pool, cache._client, pack_keys(keys), origin=origin)
            assert store.copy(Batch(values, writable=False)) == len(keys)
        self.drain()


@pytest.mark.parametrize("tier", ["disk", "remote"])
def test_age_counts_from_the_computation_through_restarts_and_hits(boot, serve, tmp_path, tier):
    server = serve() if tier == "remote" else None
    node = boot(AgingNode, **({"remote": server.url} if server else {"disk": tmp_path}))
    node.store_computed_ago(101, *SECRET)
    node.store_computed_ago(96.5, *KEPT)
    node.store_computed_ago(50, *PLAIN)
    expires = time.monotonic() + 3.5
    node.max_age = 100
    assert found(node.reboot())[::2] == [0, 2]
    while (asked := time.monotonic()) and node.fetch(*KEPT):
        assert asked < expires
        time.sleep(0.1)
    eventually(lambda: len(server.records() if server else records(tmp_path)) == 2)
    assert found(node.reboot()) == [0, 0, 2]
    if server:
        assert all(40 < server.client.ttl(name) <= 50 for name in server.records())


@pytest.mark.parametrize("tier", ["disk", "remote"])
def test_chunk_from_a_clock_that_was_far_ahead_does_not_stay_young(boot, serve, tmp_path, tier):
    server = serve() if tier == "remote" else None
    node = boot(AgingNode, **({"remote": server.url} if server else {"disk": tmp_path}))
    with pytest.MonkeyPatch.context() as patch:
        for prompt, seconds in (SECRET, 86400), (PLAIN, 10):
            ahead = Origin(0, int((time.time() + seconds) * 1000))
            patch.setattr(chunks, "Origin", lambda *_, ahead=ahead: ahead)
            node.store(*prompt)
    node.max_age = 100
    assert found(node.reboot()) == [0, 0, 2]
    eventually(lambda: len(server.records() if server else records(tmp_path)) == 2)


def test_more_purges_than_can_wait_for_a_daemon_spare_what_has_no_tenant(boot, serve):
    url = serve().url
    node, other = boot(remote=url), boot(remote=url)
    store_all(other)
    node.stop()
    for salt in [*map(str, range(1100)), "acme"]:
        assert lib.shmc_clear_tenant(node.cache._pool.admin_client, tenant_of(salt), b"") == 0
    node.start()
    eventually(lambda: SECRET[0][0] not in other.cache)
    assert found(other)[::2] == found(node)[::2] == [0, 2]
