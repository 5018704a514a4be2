"""One tier never holds up another, and a clear holds all the same."""

import signal
import threading
import time

import pytest
from tier_nodes import KIB, DaemonNode, prefix
from tier_servers import SlowProxy, eventually

from shmcache._tiers import server_sync
from shmcache._tiers.disk.tier import DiskTier
from shmcache._tiers.remote.tier import RemoteTier


@pytest.fixture
def slow(cleanup, monkeypatch, short_lease):
    """Puts a proxy in front of a server. The lease has its real length."""
    monkeypatch.undo()

    def slow(server):
        proxy = SlowProxy(server)
        cleanup.callback(proxy.close)
        return proxy

    return slow


@pytest.mark.parametrize("stuck", [DiskTier, RemoteTier], ids=["disk", "remote"])
def test_more_requests_than_the_queue_holds_wait_for_one_tier_while_the_other_serves(
    boot, serve, tmp_path, monkeypatch, cleanup, stuck
):
    url = serve().url
    prompts = {
        DiskTier: [prefix(seed, 2, KIB) for seed in range(60)],
        RemoteTier: [prefix(seed, 2, KIB) for seed in range(60, 120)],
    }
    for kind, settings in ((DiskTier, {"disk": tmp_path / "disk"}), (RemoteTier, {"remote": url})):
        node = boot(**settings)
        for prompt in prompts[kind]:
            node.cache.put_prefix(*prompt)
        node.power_off()
    cache = boot(disk=tmp_path / "disk", remote=url).cache
    go, read = threading.Event(), stuck.read
    cleanup.callback(go.set)
    monkeypatch.setattr(stuck, "read", lambda *arguments: go.wait() and read(*arguments))

    waiting = [cache.prefetch(keys, timeout=120) for keys, _ in prompts.pop(stuck)]
    (others,) = prompts.values()
    assert {cache.prefetch(keys, timeout=60).result() for keys, _ in others[:20]} == {2}
    assert not any(future.done() for future in waiting)
    go.set()
    assert {future.result() for future in waiting} == {2}


def test_disk_hits_ask_a_slow_server_nothing_and_the_log_says_that_it_is_slow(
    boot, serve, slow, tmp_path, caplog
):
    server = serve()
    proxy = slow(server)
    node = boot(disk=tmp_path / "disk", remote=proxy.url)
    prompts = [prefix(seed, 2, KIB) for seed in range(40)]
    for prompt in prompts:
        node.cache.put_prefix(*prompt)
    node.reboot()
    proxy.delay = 0.4
    eventually(lambda: "the server is slow" in caplog.text)
    # Forty round trips, one after the other, would not fit into the time limit.
    assert eventually(lambda: [node.fetch(*prompt) for prompt in prompts] == [2] * 40, seconds=15)
    assert "cmdstat_hget" not in server.client.info("commandstats")


@pytest.mark.parametrize("delay", [0.0, 0.4, 0.7])
def test_disk_of_a_node_behind_a_slow_link_misses_as_soon_as_clear_returns(
    boot, serve, slow, tmp_path, delay
):
    server = serve()
    proxy = slow(server)
    clearer, node = boot(remote=server.url), boot(disk=tmp_path / "disk", remote=proxy.url)
    keys, values = prefix(1)
    node.store(keys, values)
    node.reboot()
    proxy.delay = delay
    clearer.cache.clear()
    assert node.fetch(keys, [None] * 4) == 0
    proxy.delay = 0


def test_disk_waits_for_the_table_once_its_lease_has_ended(boot, serve, tmp_path, monkeypatch):
    """With no poll, only the lease's end keeps the node from serving what was cleared."""
    url = serve().url
    clearer, node = boot(remote=url), boot(disk=tmp_path / "disk", remote=url)
    keys, values = prefix(1)
    node.store(keys, values)
    monkeypatch.setattr(node.reboot()._running._sync, "poll", lambda: None)
    monkeypatch.setattr(server_sync, "TIMEOUT_SECONDS", 30)
    clearer.cache.clear()
    assert node.fetch(keys, [None] * 4) == 0


def test_daemon_that_was_stopped_waits_for_the_table_before_it_serves_its_disk(
    boot, serve, slow, tmp_path
):
    server = serve()
    proxy = slow(server)
    clearer = boot(remote=server.url)
    node = boot(DaemonNode, disk=tmp_path / "disk", remote=proxy.url)
    keys, values = prefix(1)
    node.store(keys, values)
    node.reboot().process.send_signal(signal.SIGSTOP)
    clearer.cache.clear()
    time.sleep(server_sync.TIMEOUT_SECONDS + 0.2)  # The clear has waited for the lease to end.
    proxy.delay = 0.2  # So the disk would win a race against the server.
    future = node.cache.prefetch(keys, timeout=20)
    node.process.send_signal(signal.SIGCONT)
    assert future.result() == 0
    assert node.tier("disk")["hits"] == 0


def test_disk_hits_share_one_wait_for_a_table_that_is_late(boot, serve, tmp_path, monkeypatch):
    node = boot(disk=tmp_path / "disk", remote=serve().url)
    prompts = [prefix(seed, 2, KIB) for seed in range(40)]
    for prompt in prompts:
        node.cache.put_prefix(*prompt)
    sync = node.reboot()._running._sync
    renew = sync._renew
    # Every reply counts as having taken 3 s, as if the server sent it a byte at a time.
    monkeypatch.setattr(sync, "_renew", lambda sent: renew(sent - 3))
    time.sleep(server_sync.TRUST_SECONDS)
    began = time.monotonic()
    assert [node.fetch(*prompt) for prompt in prompts] == [2] * 40
    assert time.monotonic() - began < 20 * server_sync.TIMEOUT_SECONDS
