"""Daemons and clients of the release and of today share one server, one disk and one pool."""

import errno
import os

import pytest
from compatibility import released
from tier_nodes import KIB, DaemonNode, prefix, records
from tier_servers import eventually

from shmcache._engine import tiers
from shmcache._tiers.disk.folder import DiskFolder


@pytest.mark.parametrize("one_tier", ["remote", "cluster"], indirect=True)
def test_released_and_new_daemons_share_records_and_clears(boot, one_tier):
    old = boot(DaemonNode, wrapper=released.prefix(), **one_tier[1])
    new = boot(DaemonNode, **one_tier[1])
    for seed, (first, second) in enumerate([(old, new), (new, old)] * 2):
        shared, cleared = prefix(seed, 6), prefix(seed + 100, 6)
        first.store(*shared)
        assert second.fetch(*shared) == 6
        first.store(*cleared)
        first.cache.clear()
        assert second.fetch(cleared[0], [None] * 6) == 0
        eventually(lambda: shared[0][0] not in second.cache)  # noqa: B023
    assert [node.tier("remote")["errors"] for node in (old, new)] == [0, 0]


def test_released_daemon_opens_a_disk_that_was_cleared_today(boot, tmp_path):
    node = boot(disk=tmp_path)
    node.store(*prefix(1))
    node.cache.clear()
    node.store(*prefix(2))
    node.power_off()
    old = boot(DaemonNode, wrapper=released.prefix(), disk=tmp_path)
    assert (old.fetch(prefix(1)[0], [None] * 4), old.fetch(*prefix(2))) == (0, 4)


def test_released_daemon_serves_nothing_that_was_cleared_while_the_disk_was_full(
    boot, tmp_path, monkeypatch
):
    def no_space(*arguments):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    node = boot(disk=tmp_path)
    node.store(*prefix(1))
    saved = {path: path.read_bytes() for path in records(tmp_path)}
    with monkeypatch.context() as patch:
        patch.setattr(DiskFolder, "_write_table", no_space)
        node.cache.clear()
        node.power_off()
    for path, raw in saved.items():  # As if the power had failed before they were deleted.
        path.write_bytes(raw)
    old = boot(DaemonNode, wrapper=released.prefix(), disk=tmp_path)
    assert old.fetch(prefix(1)[0], [None] * 4) == 0
    old.store(*prefix(2))
    old.power_off()
    assert node.boot().fetch(prefix(1)[0], [None] * 4) == 0
    assert not [*tmp_path.glob("stamp-*"), *tmp_path.glob("marks.*")]


def test_read_ahead_works_against_a_released_daemon(boot, tmp_path):
    node = boot(disk=tmp_path)
    keys, values = prefix(1, 150, KIB)
    node.store(keys[:140], values[:140])
    node.power_off()
    old = boot(DaemonNode, wrapper=released.prefix(), disk=tmp_path)
    prefetch = tiers.start_prefetch(old.cache, keys, timeout=60)
    eventually(lambda: prefetch.done)
    assert (prefetch.poll(), prefetch.sources, prefetch.timed_out) == (140, {"disk": 140}, False)


def test_released_client_is_served_by_both_of_todays_tiers(boot, serve, tmp_path):
    def prefetch_and_delete(pool, keys):
        with shmcache.attach(pool, namespace="model") as cache:  # noqa: F821
            found = cache.prefetch(keys, timeout=60).result()
            cache.delete(keys[-1])
            return found

    node, (keys, values) = boot(disk=tmp_path / "disk", remote=serve().url), prefix(1)
    node.store(keys, values)
    # This leaves options in the queue's slot, which the released client does not reset.
    earlier = tiers.start_prefetch(node.reboot().cache, ["absent"], timeout=60, tiers=["remote"])
    eventually(lambda: earlier.done)
    assert released.call(prefetch_and_delete, node.pool, keys) == 4
    assert node.tier("disk")["hits"] == 4
    assert node.reboot().fetch(keys, values) == 3
