"""Tails stay in the pool, since no engine could find one in a tier."""

from support import as_engine
from tier_nodes import prefix, records

from shmcache._client.engine import TAIL_MARK
from shmcache._tiers import TierConfig

TAIL = TAIL_MARK.ljust(32, b"t")


def test_neither_a_store_nor_a_backfill_writes_a_tail(boot, tmp_path):
    node, (keys, values) = boot(disk=tmp_path / "first"), prefix(1)
    node.store([*keys[:3], TAIL], values)
    assert len(records(tmp_path / "first")) == 3

    node.stop()
    node.config = TierConfig([str(tmp_path / "second")], node.config.disk_size)
    node.start()
    node.drain()
    assert len(records(tmp_path / "second")) == 3
    assert node.reboot().fetch([*keys[:3], TAIL], values) == 3


def test_the_longest_tail_is_found_and_a_discard_frees_it_at_once(cache):
    client, keys = as_engine(cache), [TAIL_MARK.ljust(32, bytes([n])) for n in range(5)]
    assert (client.find_last(keys), client.find_last([])) == (0, 0)
    for index in (0, 3):
        client.put(keys[index], b"kv")
    assert client.find_last(keys) == 4
    client.discard(keys[3])
    client.discard(keys[4])
    assert (client.find_last(keys), client.stats().chunks) == (1, 1)
