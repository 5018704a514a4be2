"""Daemons of the release and of today share one server, and use one directory in turn."""

import pytest
from compatibility import released
from tier_nodes import DaemonNode, prefix, records
from tier_servers import eventually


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


def test_directory_is_used_in_turn_though_the_release_ignores_its_index(boot, tmp_path):
    kept, deleted, added = prefix(1), prefix(2), prefix(3)
    node = boot(disk=tmp_path)
    node.store(*kept)
    node.store(*deleted)
    node.power_off()
    old = boot(DaemonNode, wrapper=released.prefix(), disk=tmp_path)
    assert (old.fetch(*kept), old.fetch(*deleted)) == (4, 4)
    for key in deleted[0]:
        old.cache.delete(key)
    old.store(*added)
    old.power_off()
    node.boot()
    assert [node.fetch(*prompt) for prompt in (kept, deleted, added)] == [4, 0, 4]
    node.power_off()
    old.boot().cache.clear()
    old.power_off()
    node.boot()
    assert [node.fetch(*prompt) for prompt in (kept, added)] == [0, 0]
    eventually(lambda: not records(tmp_path))
