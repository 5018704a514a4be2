"""What is cleared or deleted is removed from the server, whatever stops in between."""

import signal

import pytest
from compatibility import released
from daemons import invoke
from tier_nodes import KIB, DaemonNode, prefix
from tier_servers import add_documented_user, eventually

from shmcache._tiers.remote import eraser

SECRET, KEPT = prefix(1), prefix(2, 3)


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    monkeypatch.setattr(eraser, "SETTLE_SECONDS", 0.3)
    monkeypatch.setattr(eraser, "_TAKE_OVER_SECONDS", 0.5)


def backlog(node):
    return node.tier("remote")["erase_backlog"]


def store_both(node):
    node.store(*SECRET)
    with node.attach("other") as other:
        node.store(*KEPT, other)


def test_clear_removes_its_records_and_no_others(boot, serve):
    server = serve()
    node, neighbour = boot(remote=server.url), boot(remote=f"{server.url}?prefix=shmcache:ab")
    server.client.hset("shmcache:1:notes", "header", "somebody else's")
    store_both(node)
    neighbour.store(*SECRET)
    node.cache.clear()
    node.store(*prefix(3, 2))
    eventually(lambda: not backlog(node))
    assert len(server.records()) == 1 + 3 + 4 + 2
    assert (neighbour.reboot().fetch(*SECRET), node.reboot().fetch(*prefix(3, 2))) == (4, 2)
    node.cache._pool.clear()
    eventually(lambda: not backlog(node))
    assert len(server.records()) == 1 + 4
    assert node.tier("remote")["errors"] == 0


def test_clear_removes_many_records_from_every_shard(boot, cluster):
    def count():
        return sum(len(server.records()) for server in cluster.nodes)

    node, before = boot(remote=f"{cluster.url}?prefix=erased", min_chunk=4 * KIB), count()
    node.store(*prefix(1, 2000, KIB))
    assert count() == before + 2000
    node.cache.clear()
    eventually(lambda: not backlog(node))
    assert count() == before


@pytest.mark.parametrize("successor", ["the same machine", "another machine"])
def test_erasure_goes_on_after_its_daemon_is_killed(boot, serve, successor):
    server = serve()
    node = boot(DaemonNode, remote=server.url)
    store_both(node)
    server.client.execute_command("ACL", "SETUSER", "default", "-scan")
    node.cache.clear()
    node.daemon.wait_for_log("cleared chunks stay on the server until they expire: .*NOPERM")
    assert "1 clear or delete in the remote tier" in invoke("stats", "--pool", node.pool).output
    node.stop(signal.SIGKILL)
    server.client.execute_command("ACL", "SETUSER", "default", "+scan")
    assert len(server.records()) == 7
    if successor == "another machine":
        node = boot(remote=server.url)
    else:
        node.start()
    eventually(lambda: len(server.records()) == 3 and not backlog(node))


def test_clear_by_a_daemon_of_the_release_is_erased_by_a_newer_one(boot, serve):
    server = serve()
    old = boot(DaemonNode, wrapper=released.prefix(), remote=server.url)
    boot(remote=server.url)
    store_both(old)
    old.cache.clear()
    eventually(lambda: len(server.records()) == 3)


def test_rights_in_the_manual_are_enough_to_erase(boot, serve):
    server = serve()
    add_documented_user(server)
    node = boot(remote=server.url.replace("//", "//kv:pw@"))
    store_both(node)
    node.cache.clear()
    eventually(lambda: not backlog(node))
    assert (len(server.records()), node.tier("remote")["errors"]) == (3, 0)


@pytest.mark.parametrize("down", ["server", "daemon"])
def test_delete_is_carried_out_once_the_tier_is_back(boot, serve, down):
    server, (keys, values) = serve(), SECRET
    node = boot(remote=server.url)
    node.store(keys, values)
    server.client.save()
    server.kill() if down == "server" else node.stop()
    assert node.cache.delete(keys[-1])
    if down == "server":
        eventually(lambda: backlog(node) == 1)
    server.start() if down == "server" else node.start()
    eventually(lambda: len(server.records()) == 3 and not backlog(node))
    assert node.fetch(keys, values) == 3


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL])
def test_delete_that_waits_for_the_server_outlasts_its_daemon(boot, serve, how):
    server, (keys, values) = serve(), SECRET
    node = boot(DaemonNode, remote=server.url)
    node.store(keys, values)
    server.client.save()
    server.kill()
    assert node.cache.delete(keys[-1])
    eventually(lambda: backlog(node) == 1)
    node.stop(how)
    server.start()
    node.start()
    assert len(server.records()) == 3
    eventually(lambda: not backlog(node))
    node.store(keys, values)
    node.stop()
    node.start()
    assert len(server.records()) == 4, "a delete is carried out only once"


def test_deletes_that_the_pool_cannot_keep_for_the_next_daemon_are_logged(boot, serve, caplog):
    server, (keys, values) = serve(), prefix(1, 300, KIB)
    node = boot(remote=server.url, min_chunk=4 * KIB)
    node.store(keys, values)
    server.client.save()
    server.kill()
    assert all(node.cache.delete(key) for key in reversed(keys))
    node.stop()
    assert "no room to keep 44 deletes" in caplog.text
    server.start()
    node.start()
    assert len(server.records()) == 44


def test_deleted_chunk_is_not_fetched_from_a_server_that_has_yet_to_remove_it(boot, serve):
    server, (keys, values) = serve(), SECRET
    node = boot(remote=server.url)
    node.store(keys, values)
    server.client.execute_command("ACL", "SETUSER", "default", "-unlink")
    assert node.cache.delete(keys[-1])
    assert (node.fetch(keys, values), len(server.records())) == (3, 4)
