"""Cleared KV never comes back: from any tier, on any node, after any restart."""

import random
import socket
import threading

import pytest
from daemons import run_cli
from tier_nodes import NAMESPACE, DaemonNode, prefix
from tier_servers import eventually

from shmcache import Reservation
from shmcache._pool.native import lib
from shmcache._pool.tier.requests import EVERYTHING, follow_clear, scope_of, tenant_scope
from shmcache._tiers import TierConfig, clear_table

OLD = prefix(1)
NEW = (OLD[0], prefix(2)[1])  # The same keys, computed by new weights.
ABSENT = (OLD[0], [None] * 4)


def is_cleared(node, cache=None):
    return node.fetch(*ABSENT, cache) == 0


def test_clear_holds_in_the_tier_spares_other_namespaces_and_allows_new_values(boot, one_tier):
    node = boot(**one_tier[1])
    node.store(*OLD)
    with node.attach("other") as other:
        node.store(*OLD, other)
    node.cache.clear()
    assert is_cleared(node)
    assert is_cleared(node.reboot())
    node.store(*NEW)
    assert node.reboot().fetch(*NEW) == 4
    with node.attach("other") as other:
        assert node.fetch(*OLD, other) == 4


@pytest.mark.parametrize(
    "arguments", [("--all",), ("--namespace", "elsewhere")], ids=["all", "one"]
)
def test_clear_reaches_a_namespace_that_only_the_tiers_hold(boot, serve, tmp_path, arguments):
    url = serve().url
    node = boot(disk=tmp_path / "disk", remote=url)
    with node.attach("elsewhere") as cache:
        node.store(*OLD, cache)
    assert run_cli("clear", "--pool", node.reboot().pool, *arguments).returncode == 0
    for asker in (node, boot(remote=url)):
        with asker.attach("elsewhere") as cache:
            assert is_cleared(asker, cache)


def test_clear_while_no_daemon_runs_is_carried_out_by_the_next(boot, one_tier):
    node = boot(**one_tier[1])
    node.store(*OLD)
    node.stop()
    node.cache.clear()
    node.cache.put_prefix(NEW[0][:2], NEW[1][:2])
    node.start()
    assert node.fetch(*NEW) == 2, "what was stored after the clear stays"
    node.drain()
    assert node.reboot().fetch(*NEW) == 2


def test_clear_while_no_daemon_runs_outlives_the_pool(boot, serve, tmp_path):
    url = serve().url
    node = boot(disk=tmp_path / "disk", remote=url)
    node.store(*OLD)
    node.stop()
    node.cache.clear()
    assert is_cleared(node.reboot())
    assert is_cleared(boot(remote=url))


def clear_before_the_daemon_starts(node):
    """Reboots the node, and clears its new pool before the tiers are on."""
    node.power_off()
    config, node.config = node.config, TierConfig()
    node.boot().cache.clear()
    node.config = config
    node.start()


def test_clear_from_before_a_reboot_reaches_the_fleet_though_the_new_pool_is_cleared_too(
    boot, serve, tmp_path, caplog
):
    url = serve().url
    node = boot(disk=tmp_path / "disk", remote=url)
    node.store(*OLD)
    node.stop()
    node.cache.clear()
    clear_before_the_daemon_starts(node)
    assert is_cleared(node)
    assert is_cleared(boot(remote=url))
    assert "clear again" not in caplog.text


def test_clear_before_the_first_daemon_of_a_pool_warns_that_the_server_was_spared(
    boot, serve, caplog
):
    node = boot(remote=serve().url)
    node.store(*OLD)
    clear_before_the_daemon_starts(node)
    (warning,) = [record.message for record in caplog.records if record.levelname == "WARNING"]
    assert "the namespace 'model'" in warning
    assert "clear again" in warning
    node.cache.clear()
    assert is_cleared(node)


def test_clear_that_reached_no_tier_yet_warns(boot, serve, caplog):
    node = boot(remote=serve().url)
    node.cache.clear()
    assert not caplog.records
    node.stop()
    node.cache.clear()
    assert "has not reached every tier" in caplog.text


def test_clear_while_the_daemon_ran_without_tiers_holds(boot, tmp_path):
    node = boot(disk=tmp_path / "disk")
    node.store(*OLD)
    node.stop()
    with_disk, node.config = node.config, TierConfig()
    node.start()
    node.cache.clear()
    node.config = with_disk
    node.start()
    assert is_cleared(node)


@pytest.mark.parametrize("daemon", ["none", "with no tiers", "with a disk", "stopped"])
@pytest.mark.parametrize("namespace", [None, NAMESPACE])
def test_clear_made_with_no_remote_tier_never_reaches_the_fleet(
    boot, serve, tmp_path, daemon, namespace
):
    url, disk = serve().url, tmp_path / "disk"
    fleet = boot(remote=url)
    fleet.cache.clear()  # So the server has an older stamp for the same namespace.
    fleet.store(*OLD)
    settings = {"none": {}, "with no tiers": {"remote": url}}.get(daemon, {"disk": disk})
    node = boot(**settings)
    if daemon == "with no tiers":
        node.stop()
        node.config = TierConfig()
        node.start()
    local = prefix(7)
    node.store(*local)
    if daemon == "stopped":
        node.stop()
    node.cache._pool.clear(namespace)
    node.stop()
    node.config = TierConfig(str(disk), 1 << 26, url)
    for restart in (node.start, node.reboot):
        restart()
        assert node.fetch(*OLD) == 4
        assert node.fetch(local[0], [None] * 4) == 0
    node.store(*prefix(8))
    assert (fleet.cache.lookup(OLD[0]), fleet.fetch(*prefix(8))) == (4, 4)
    fleet.cache.clear()
    assert is_cleared(node.reboot())


def test_clear_that_the_server_is_owed_outlasts_a_daemon_with_no_tiers(boot, serve):
    node = boot(remote=serve().url)
    node.store(*OLD)
    node.stop()
    node.cache.clear()
    with_remote, node.config = node.config, TierConfig()
    node.start()
    node.config = with_remote
    node.start()
    assert is_cleared(node.reboot())


def test_clear_is_logged_on_every_node_with_its_origin(boot, serve):
    url = serve().url
    first, second = boot(DaemonNode, remote=url), boot(DaemonNode, remote=url)
    first.cache.clear()
    first.daemon.wait_for_log("sent a clear of the namespace 'model' to every node")
    second.daemon.wait_for_log(f"emptied the namespace 'model' .* by {socket.gethostname()}")


def test_own_clear_is_news_only_to_a_new_pool_and_is_not_blamed_on_another(boot, serve, caplog):
    node = boot(remote=serve().url)
    caplog.set_level("INFO", "shmcache")
    node.cache.clear()
    node.stop()
    node.start()
    assert "has emptied" not in caplog.text
    node.reboot()
    (message,) = [it for it in caplog.messages if "has emptied the namespace 'model'" in it]
    assert "another node" not in message and message.endswith(socket.gethostname())


def test_table_that_overflows_is_logged_on_every_node(boot, serve):
    url = serve().url
    first, second = boot(DaemonNode, remote=url), boot(DaemonNode, remote=url)
    for start in range(2, 2050, 512):
        for scope in range(start, start + 512):
            lib.shmc_tier_note_clear(first.cache._pool.handle, scope)
        follow_clear(first.cache._pool, EVERYTHING)
    first.daemon.wait_for_log("2,048 different namespaces .* on every other node")
    second.daemon.wait_for_log("emptied every namespace .* because 2,048 different namespaces")


def test_clear_empties_the_pool_and_disk_of_another_node(boot, serve, tmp_path):
    url = serve().url
    first, second = boot(remote=url), boot(remote=url, disk=tmp_path / "disk")
    second.store(*OLD)
    first.cache.clear()
    eventually(lambda: OLD[0][0] not in second.cache)
    assert is_cleared(second)
    eventually(lambda: second.tier("disk")["stored_bytes"] == 0)
    second.store(*NEW)
    assert first.fetch(*NEW) == 4


def test_prefetch_on_another_node_misses_as_soon_as_clear_returns(boot, serve):
    url = serve().url
    first, second = boot(remote=url), boot(remote=url)
    for seed in range(10):
        keys, values = prefix(seed, 1)
        first.store(keys, values)
        first.cache.clear()
        assert second.cache.prefetch(keys).result() == 0


@pytest.mark.parametrize("comeback", ["start", "reboot"])
def test_node_that_was_away_learns_of_the_clear(boot, serve, tmp_path, comeback):
    url = serve().url
    first, second = boot(remote=url), boot(remote=url, disk=tmp_path / "disk")
    second.store(*OLD)
    second.stop()
    second.cache.put("unwritten", b"old")
    first.cache.clear()
    getattr(second, comeback)()
    second.drain()
    assert is_cleared(second)
    assert first.fetch(["unwritten"], [None]) == 0


def test_old_clear_does_not_empty_a_pool_again(boot, serve):
    url = serve().url
    boot(remote=url).cache.clear()
    node = boot(remote=url)
    node.store(*NEW)
    node.stop()
    node.start()
    assert node.cache.lookup(NEW[0]) == 4


def test_clear_reaches_a_server_that_was_down_even_over_a_reboot(boot, serve, tmp_path):
    server = serve()
    first, second = boot(remote=server.url, disk=tmp_path / "disk"), boot(remote=server.url)
    second.store(*OLD)
    server.client.save()
    server.kill()
    first.cache.clear()
    first.reboot()
    server.start()
    eventually(lambda: OLD[0][0] not in second.cache)
    assert is_cleared(first)
    assert is_cleared(second)
    eventually(lambda: not server.records())


def test_server_restored_from_before_the_clear_is_told_again(boot, serve):
    server = serve()
    node = boot(remote=server.url)
    node.store(*OLD)
    server.client.save()
    node.cache.clear()
    server.kill()
    server.start()
    assert is_cleared(node)
    eventually(lambda: server.client.zcount("shmcache:clears", 1, "inf"))
    assert is_cleared(boot(remote=server.url))


def test_server_that_loses_its_marks_gives_up_its_records(boot, serve):
    server = serve()
    node = boot(remote=server.url)
    node.store(*OLD)
    node.cache.clear()
    node.power_off()
    server.client.delete("shmcache:clears")
    assert is_cleared(node.boot())


@pytest.mark.parametrize("damage", ["remove", "flip", "truncate"])
def test_disk_that_loses_its_marks_gives_up_its_records(boot, tmp_path, damage):
    node = boot(disk=tmp_path)
    node.store(*OLD)
    node.stop()  # So the files are still there, as after a crash just after the clear.
    node.cache.clear()
    node.power_off()
    for note in tmp_path.glob("cleared-*"):
        note.unlink()
    path = tmp_path / "marks"
    raw = path.read_bytes()
    path.unlink()
    if damage != "remove":
        path.write_bytes(raw[:-1] + (bytes([raw[-1] ^ 1]) if damage == "flip" else b""))
    assert is_cleared(node.boot())
    assert node.tier("disk")["errors"] == 1
    assert not list(tmp_path.glob("records-*/*"))


def test_prefetch_under_way_during_a_clear_brings_nothing(boot, one_tier, monkeypatch):
    node = boot(**one_tier[1])
    node.store(*OLD)
    node.reboot()
    loaded, cleared, commit = threading.Event(), threading.Event(), Reservation.commit

    def late_commit(chunk):
        loaded.set()
        cleared.wait(30)
        return commit(chunk)

    monkeypatch.setattr(Reservation, "commit", late_commit)
    future = node.cache.prefetch(OLD[0], timeout=30)
    assert loaded.wait(30)
    node.cache.clear()
    cleared.set()
    assert future.result() == 0
    assert is_cleared(node)


def test_prefetch_between_the_steps_of_a_stalled_clear_does_not_outlive_it(boot, tmp_path):
    node = boot(disk=tmp_path)
    node.store(*OLD)
    pool, scope = node.cache._pool, scope_of(NAMESPACE)
    lib.shmc_tier_empty(pool.handle, scope)
    assert node.fetch(*OLD) == 4
    lib.shmc_tier_note_clear(pool.handle, scope)
    follow_clear(pool, scope)
    node.cache.put("tail", b"new", parent=OLD[0][-1])  # This would write its ancestors again.
    node.drain()
    lib.shmc_tier_empty(pool.handle, scope)
    assert is_cleared(node)


def test_note_left_for_a_daemon_that_was_only_slow_is_taken_in(boot, tmp_path):
    node = boot(disk=tmp_path)
    node.store(*OLD)
    note = tmp_path / f"cleared-{scope_of(NAMESPACE):016x}"
    note.touch()
    eventually(lambda: not note.exists())
    assert is_cleared(node.reboot())


def test_clear_whose_daemon_died_before_it_changed_the_version_is_seen(boot, serve):
    server = serve()
    node = boot(remote=server.url)
    node.store(*OLD)
    server.client.zadd("shmcache:clears", {f"{scope_of(NAMESPACE):016x}": 1234})
    eventually(lambda: OLD[0][0] not in node.cache)
    assert is_cleared(node)


def test_no_value_from_before_a_clear_is_seen_after_it_under_traffic(boot, serve, tmp_path):
    url = serve().url
    node, other = boot(disk=tmp_path / "disk", remote=url), boot(remote=url)
    keys, rng = prefix(0, 8)[0], random.Random(0)
    for generation in range(40):
        value = bytes([generation]) * 100_000
        node.cache.put_prefix(keys, [value] * 8)
        if rng.random() < 0.5:
            node.drain()
        racing = [asker.cache.prefetch(keys) for asker in (other, node)]
        node.cache.clear()
        assert node.fetch(keys, [None] * 8) == 0
        for future in racing:
            future.result()
        eventually(lambda: keys[0] not in other.cache)
        assert other.fetch(keys, [None] * 8) == 0


def test_more_cleared_namespaces_than_the_pool_can_note_clear_everything(boot, tmp_path):
    node = boot(disk=tmp_path / "disk")
    node.store(*OLD)
    node.stop()
    for scope in range(2, lib.SHMC_TIER_PENDING_CLEARS + 2):
        lib.shmc_tier_note_clear(node.cache._pool.handle, scope)
    node.cache.clear()
    for note in (tmp_path / "disk").glob("cleared-*"):
        note.unlink()
    node.start()
    assert is_cleared(node)


@pytest.mark.parametrize("seed", range(200))
def test_marks_converge_and_no_clear_is_lost_whatever_the_clocks_say(seed, monkeypatch):
    """Nodes clear, store and meet the server in any order, with a table that overflows."""
    rng = random.Random(seed)
    monkeypatch.setattr(clear_table.time, "time_ns", lambda: rng.randrange(10**15))
    monkeypatch.setattr(clear_table.secrets, "randbits", rng.getrandbits)
    monkeypatch.setattr(clear_table, "MAX_SCOPES", 6 + seed % 4)
    nodes, server = [clear_table.ClearTable({}) for _ in range(3)], {}
    scopes = [*range(2, 7), *map(tenant_scope, range(2, 2 + seed % 5))]
    written, cleared = set(), set()

    def meet(node):
        node.merge_server(server)
        node.prune(shared=True)
        news = node.unknown_to(server)
        server.update(news)
        node.merge({scope: clear_table.Stamp(value, value) for scope, value in news.items()})
        for scope in [s for s, value in server.items() if value < server.get(EVERYTHING, 0)]:
            del server[scope]

    for _ in range(60):
        node, scope, dice = rng.choice(nodes), rng.choice(scopes), rng.random()
        if dice < 0.3:
            scope = EVERYTHING if dice < 0.05 else scope
            node.clear([scope], shared=True)
            node.prune(shared=True)
            cleared |= {record for record in written if scope in (record[0], EVERYTHING)}
        else:
            meet(node)
            written.add((scope, node.of(scope)))
    for node in nodes * 3:
        meet(node)
    for scope in scopes:
        (mark,) = {node.of(scope) for node in nodes}
        assert all(stamp < mark for its_scope, stamp in cleared if its_scope == scope)
