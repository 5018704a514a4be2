"""The table of clears is bounded, yet any number of purges spares the other tenants."""

import pytest
from compatibility import released
from tier_nodes import DaemonNode, prefix, records
from tier_servers import eventually

from shmcache._pool.native import lib
from shmcache._pool.tenants import tenant_of
from shmcache._pool.tier.requests import tenant_in
from shmcache._tiers import server_sync, service
from shmcache._tiers.remote import eraser

SECRET, KEPT, PLAIN = prefix(1), prefix(2, 3), prefix(3, 2)


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    monkeypatch.setattr(eraser, "SETTLE_SECONDS", 0.1)
    monkeypatch.setattr(server_sync, "_ERASE_SECONDS", 0.05)
    monkeypatch.setattr(service, "_SWEEP_SECONDS", 0.05)


def store_all(node):
    for prompt, tenant in (SECRET, "acme"), (KEPT, "bob"), (PLAIN, None):
        node.store(*prompt, tenant=tenant)


def found(node):
    return [node.fetch(*prompt) for prompt in (SECRET, KEPT, PLAIN)]


def purge_at_once(node, salts):
    pool = node.cache._pool
    for salt in salts[:-1]:
        assert lib.shmc_clear_tenant(pool.admin_client, tenant_of(salt), b"") == 0
    node.cache.clear_tenant(salts[-1])


def purge_many(node, count):
    """Purges acme and then so many others, until acme's row has been retired."""
    node.cache.clear_tenant("acme")
    for start in range(0, count, 200):
        purge_at_once(node, [f"user {n}" for n in range(start, start + 200)])
        eventually(lambda: not any(tier.erase_backlog for tier in node.cache.stats().tiers))
    eventually(lambda: tenant_of("acme") not in map(tenant_in, node._running._clears._rows))


@pytest.mark.parametrize("one_tier", ["disk", "remote", "cluster"], indirect=True)
def test_thousands_of_purges_spare_the_other_tenants(boot, one_tier, tmp_path, caplog):
    name, settings = one_tier
    nodes = [boot(**settings)]
    store_all(nodes[0])
    if name == "remote":
        nodes.append(boot(disk=tmp_path / "other", **settings))
        assert found(nodes[1]) == [4, 3, 2]
    purge_many(nodes[0], 2400)
    for node in nodes:
        assert all(key in node.cache for key in KEPT[0])
        assert found(node) == found(node.reboot()) == [0, 3, 2]
    assert "all tenants" not in caplog.text and "every tenant" not in caplog.text
    nodes[0].store(*SECRET, tenant="acme")
    assert found(nodes[-1].reboot()) == [4, 3, 2]
    nodes[0].cache.clear_tenant("acme")
    assert found(nodes[-1].reboot()) == [0, 3, 2]


def test_machine_that_was_off_until_a_row_was_retired_keeps_none_of_it(boot, serve, tmp_path):
    server = serve()
    node, away = boot(remote=server.url), boot(disk=tmp_path, remote=server.url)
    store_all(away)
    away.stop()
    purge_many(node, 1000)
    away.start()
    eventually(lambda: len(records(tmp_path)) == 2)
    assert found(away) == found(node) == [0, 3, 2]  # The server still has the others.


def test_drive_that_was_absent_until_a_row_was_retired_keeps_none_of_it(boot, tmp_path):
    old = boot(disk=tmp_path / "a")
    store_all(old)
    old.power_off()
    node = boot(disk=tmp_path / "b")
    purge_many(node, 400)
    node.power_off()
    assert found(boot(disk=[tmp_path / "a", tmp_path / "b"])) == [0, 0, 2]
    eventually(lambda: len(records(tmp_path / "a")) == 2)


def test_server_that_returns_from_before_a_retired_purge_loses_all_tenants(boot, serve, tmp_path):
    server = serve()
    node = boot(remote=server.url)
    store_all(node)
    server.client.save()
    purge_many(node, 1000)
    server.kill()
    server.start()
    eventually(lambda: len(server.records()) == 2)
    assert found(node.reboot()) == [0, 0, 2]


def test_server_that_restarts_empty_costs_no_tenant_its_pool(boot, serve):
    server = serve()
    node = boot(remote=server.url)
    store_all(node)
    purge_many(node, 1000)
    server.kill()
    server.start()
    eventually(lambda: server.client.zscore("shmcache:clears", "horizon"))
    assert found(node) == [0, 3, 2]


def test_burst_that_fills_the_table_spares_what_has_no_tenant(boot, serve, monkeypatch, caplog):
    monkeypatch.setattr(eraser, "SETTLE_SECONDS", 600)
    node = boot(remote=serve().url)
    store_all(node)
    for start in range(0, 2400, 800):
        purge_at_once(node, [f"user {n}" for n in range(start, start + 800)])
    assert "so every tenant is cleared" in caplog.text
    assert found(node.reboot()) == [0, 0, 2]


def test_records_of_the_release_have_no_tenant_and_no_age(boot, serve, tmp_path):
    server = serve()
    settings = {"disk": tmp_path, "remote": server.url}
    old = boot(DaemonNode, wrapper=released.prefix(), **settings)
    old.store(*PLAIN)
    old.power_off()
    node = boot(DaemonNode, **settings)
    node.cache.clear_tenant("acme")
    assert node.fetch(*PLAIN) == 2
    node.store(*KEPT)
    node.flags = "--max-age", "1h"
    assert found(node.reboot()) == [0, 3, 0]
    eventually(lambda: len(server.records()) == len(records(tmp_path)) == 3)
