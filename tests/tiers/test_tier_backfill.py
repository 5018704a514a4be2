"""A tier that is added to a pool in use gets the chunks that the pool already holds."""

import shutil

import pytest
from tier_nodes import KIB, MIB, prefix, records

from shmcache._pool.tier.area import DISK, TierArea
from shmcache._tiers import TierConfig
from shmcache._tiers.writer import Writer

PROMPTS = [prefix(seed, 50, KIB) for seed in range(4)]


@pytest.fixture
def node(boot):
    """A node with no tier, whose pool holds the prompts. None of them has been hit."""
    node = boot(min_chunk="16KiB")
    for prompt in PROMPTS:
        node.store(*prompt)
    return node


def restart(node, disk, disk_size=64 * MIB):
    node.stop()
    node.config = TierConfig(disk and str(disk), disk and disk_size, None)
    node.start()
    node.drain()


def survivors(node, prompts=PROMPTS):
    node.reboot()
    return [node.fetch(*prompt) for prompt in prompts]


def test_every_chunk_is_on_the_disk_once_the_backlog_is_empty(node, tmp_path):
    restart(node, tmp_path)
    assert (len(records(tmp_path)), node.tier("disk")["skipped"]) == (200, 0)
    assert survivors(node) == [50] * 4


def test_backlog_counts_older_chunks_and_waits_for_the_next_daemon(node, tmp_path):
    TierArea(node.cache._pool).switch_on({DISK: "a drive"}, [tmp_path])
    assert node.tier("disk")["backlog"] == 200
    restart(node, tmp_path)
    assert survivors(node) == [50] * 4


def test_batch_that_a_stop_cuts_short_is_taken_again(node, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Writer, "step", lambda writer, _: not writer._backfill(lambda: True))
        node.config = TierConfig(str(tmp_path), 64 * MIB, None)
        node.start()
        node.stop()
    assert node.tier("disk")["backlog"] == 200
    restart(node, tmp_path)
    assert survivors(node) == [50] * 4


def test_another_folder_is_filled_too(node, tmp_path):
    restart(node, tmp_path / "old")
    restart(node, tmp_path / "new")
    assert survivors(node) == [50] * 4


def test_disk_that_comes_back_gets_only_what_it_missed(node, tmp_path):
    restart(node, tmp_path)
    written, missed = node.tier("disk")["written_bytes"], prefix(9, 50, KIB)
    restart(node, None)
    node.store(*missed)
    restart(node, tmp_path)
    assert node.tier("disk")["written_bytes"] == written * 5 // 4
    assert survivors(node, [*PROMPTS, missed]) == [50] * 5


def test_cleared_chunks_are_left_out(node, tmp_path):
    with node.attach("other") as other:
        node.store(*PROMPTS[0], cache=other)
    node.cache.clear()
    restart(node, tmp_path)
    assert len(records(tmp_path)) == 50
    assert survivors(node) == [0] * 4


def test_chunk_that_does_not_fit_is_counted_as_skipped(boot, tmp_path):
    node = boot()
    node.store(*prefix(0, 1, 4 * MIB))
    restart(node, tmp_path, 2 * MIB)
    assert node.tier("disk")["skipped"] == 1


def switch_to(node, url):
    node.stop()
    node.config = TierConfig(remote=url)
    node.start()


def test_server_that_is_added_gets_every_chunk_and_so_does_another_prefix(node, boot, serve):
    server = serve()
    for url in (server.url, f"{server.url}?prefix=other"):
        switch_to(node, url)
        node.drain()
        far = boot(remote=url)
        assert [far.fetch(*prompt) for prompt in PROMPTS] == [50] * 4
    assert (len(server.records()), node.tier("remote")["skipped"]) == (400, 0)


def test_server_that_is_down_at_first_gets_the_chunks_when_it_is_up(node, serve):
    server = serve()
    server.kill()
    switch_to(node, server.url)
    assert node.tier("remote")["backlog"] == 200
    server.start()
    node.drain()
    assert survivors(node) == [50] * 4


def test_restart_with_the_same_server_walks_nothing(node, serve):
    server = serve()
    switch_to(node, server.url)
    node.drain()
    server.kill()
    switch_to(node, f"{server.url}?expiry=2h")
    assert node.tier("remote")["backlog"] == 0


def test_drive_that_was_replaced_is_filled_again(node, tmp_path):
    restart(node, tmp_path / "drive")
    node.stop()
    shutil.rmtree(tmp_path / "drive")
    restart(node, tmp_path / "drive")
    assert survivors(node) == [50] * 4
