"""A clear reaches all of the fleet in which it was made, stops there, and says what it reached."""

import pytest
from compatibility import released
from daemons import invoke
from tier_nodes import MIB, NAMESPACE, DaemonNode, prefix
from tier_servers import eventually

from shmcache._tiers import TierConfig
from shmcache._tiers.remote.topology import Topology

STAGED, KEPT, LATER = prefix(1), prefix(2), prefix(3)


def lacks(node, prompt):
    return node.fetch(prompt[0], [None] * 4) == 0


def move(node, url, disk, how="reboot"):
    node.stop()
    node.config = TierConfig(disk and str(disk), disk and 64 * MIB, url)
    getattr(node, how)()


def assert_joined_without_harm(moved, production):
    """A round trip through the server shows that each has read what the other has to say."""
    moved.store(*LATER)
    assert production.fetch(*LATER) == 4
    assert production.cache.lookup(KEPT[0]) == 4
    assert moved.fetch(*KEPT) == 4
    assert lacks(moved, STAGED)
    moved.cache.clear()
    eventually(lambda: KEPT[0][0] not in production.cache)
    assert lacks(production, KEPT)


@pytest.mark.parametrize("how", ["reboot", "start"], ids=["its disk", "its pool and disk"])
@pytest.mark.parametrize("namespace", [NAMESPACE, None])
@pytest.mark.parametrize("when", ["published", "server down", "no daemon", "disk only"])
def test_machine_that_moves_takes_no_clear_along(boot, serve, tmp_path, when, namespace, how):
    staging, url, disk = serve(), serve().url, tmp_path / "disk"
    production = boot(remote=url)
    production.store(*KEPT)
    node = boot(disk=disk, remote=None if when == "disk only" else staging.url)
    node.store(*STAGED)
    if when == "server down":
        staging.kill()
    elif when != "published":
        node.stop()
    node.cache._pool.clear(namespace)
    move(node, url, disk, how)
    assert_joined_without_harm(node.reboot(), production)


def test_another_prefix_is_another_fleet(boot, serve):
    url = serve().url
    production, node = boot(remote=url), boot(remote=f"{url}?prefix=staging")
    production.store(*KEPT)
    node.cache.clear()
    move(node, url, None, "start")
    assert_joined_without_harm(node, production)


def test_another_server_at_the_same_address_is_another_fleet(boot, serve, tmp_path):
    server = serve()
    node = boot(disk=tmp_path / "disk", remote=server.url)
    node.store(*STAGED)
    node.cache.clear()
    node.power_off()
    server.client.flushall()
    production = boot(remote=server.url)
    production.store(*KEPT)
    assert_joined_without_harm(node.boot(), production)


def test_disk_that_is_moved_into_a_running_machine_clears_nothing(boot, serve, tmp_path):
    url, disk = serve().url, tmp_path / "disk"
    staging = boot(disk=disk, remote=serve().url)
    staging.store(*STAGED)
    staging.cache.clear()
    staging.power_off()
    production, node = boot(remote=url), boot(remote=url)
    production.store(*KEPT)
    assert node.fetch(*KEPT) == 4
    move(node, url, disk, "start")
    assert node.cache.lookup(KEPT[0]) == 4
    assert_joined_without_harm(node, production)


def test_disk_that_the_release_cleared_in_staging_clears_nothing(boot, serve, tmp_path):
    url, disk = serve().url, tmp_path / "disk"
    staging = boot(DaemonNode, wrapper=released.prefix(), disk=disk, remote=serve().url)
    staging.store(*STAGED)
    staging.cache.clear()
    staging.power_off()
    production = boot(remote=url)
    production.store(*KEPT)
    assert_joined_without_harm(boot(disk=disk, remote=url), production)


def test_old_clear_of_the_new_fleet_is_not_made_again(boot, serve, tmp_path):
    """The moved machine also owes its new fleet a clear of another namespace."""
    server, disk = serve(), tmp_path / "disk"
    production = boot(remote=server.url)
    production.cache.clear()
    production.store(*KEPT)
    server.client.save()
    node = boot(disk=disk, remote=serve().url)
    node.cache.clear()
    server.kill()
    move(node, server.url, disk)
    node.cache._pool.clear("other")
    server.start()
    eventually(lambda: server.client.zcount("shmcache:clears", 1, "inf") == 2)
    eventually(lambda: node.fetch(*KEPT) == 4)
    assert production.cache.lookup(KEPT[0]) == 4


@pytest.mark.parametrize("witness", ["running", "restarted"])
def test_server_that_restarts_empty_still_brings_the_clear_to_a_machine_that_was_off(
    boot, serve, tmp_path, witness
):
    server = serve()
    first, away = (boot(disk=tmp_path / name, remote=server.url) for name in ("first", "away"))
    away.store(*STAGED)
    away.power_off()
    first.cache.clear()
    if witness == "restarted":
        first.power_off()
    server.kill()
    server.start()
    if witness == "restarted":
        first.boot()
    eventually(lambda: server.client.zcount("shmcache:clears", 1, "inf"))
    assert lacks(away.boot(), STAGED)


def test_clear_that_is_owed_follows_its_server_to_a_new_address(boot, serve):
    server = serve()
    node = boot(remote=server.url)
    node.store(*STAGED)
    node.stop()
    node.cache.clear()
    move(node, server.url.replace("127.0.0.1", "localhost"), None, "start")
    eventually(lambda: not server.records())


def clear(node, *arguments):
    done = invoke("clear", "--pool", node.pool, *arguments)
    return done.exit_code, " ".join(done.output.split())


@pytest.mark.parametrize("daemon", ["running", "stopped"])
def test_bare_clear_is_refused_where_it_would_reach_other_machines(boot, serve, daemon):
    node = boot(remote=serve().url)
    node.store(*KEPT)
    if daemon == "stopped":
        node.stop()
    status, said = clear(node)
    assert (status, "Add --all" in said) == (2, True)
    assert clear(node, "--all", "--namespace", NAMESPACE)[0] == 2
    assert (node.cache.lookup(KEPT[0]), node.cache.stats().clears) == (4, 0)


def test_clear_says_what_it_reached(boot, serve, tmp_path):
    for settings, arguments, reached in [
        ({}, [], "pool only"),
        ({"disk": tmp_path / "a"}, [], "pool, its disk tier"),
        ({"remote": serve().url}, ["--all"], "pool, the server, and every machine that shares it"),
    ]:
        status, said = clear(boot(**settings), *arguments)
        assert (status, said.endswith(f"reached: this machine's {reached}")) == (0, True), said


@pytest.mark.parametrize(
    ("fault", "missed", "cause"),
    [
        ("server down", ["remote"], "does not answer"),
        ("no daemon", ["disk", "remote"], "may be lost"),
        ("no remote tier", ["remote"], "no longer has that tier"),
        ("no tiers", ["disk", "remote"], "no longer has that tier"),
    ],
)
def test_clear_that_misses_a_tier_fails_and_says_what_remains(
    boot, serve, tmp_path, fault, missed, cause
):
    server, disk = serve(), tmp_path / "disk"
    node = boot(disk=disk, remote=server.url)
    node.store(*KEPT)
    if fault == "server down":
        server.kill()
    elif fault == "no daemon":
        node.stop()
    else:
        move(node, None, disk if fault == "no remote tier" else None, "start")
    status, said = clear(node, "--namespace", NAMESPACE)
    assert (status, cause in said) == (1, True), said
    assert [tier for tier in ("disk", "remote") if f"The {tier} tier still has" in said] == missed
    assert ("its disk tier" in said) == ("disk" not in missed)
    assert KEPT[0][0] not in node.cache


def test_clear_while_the_first_daemon_starts_stays_local_as_it_says(boot, serve, monkeypatch):
    url, said = serve().url, []
    production, node = boot(remote=url), boot()
    production.store(*KEPT)
    check = Topology.require_new_enough

    def clear_and_check(topology):
        said.append(clear(node))
        check(topology)

    monkeypatch.setattr(Topology, "require_new_enough", clear_and_check)
    move(node, url, None, "start")
    ((status, words),) = said
    assert (status, words.endswith("pool only")) == (0, True)
    assert_joined_without_harm(node, production)
