"""The tiers keep what is in use, at a cost that does not grow with the prompt."""

import itertools

import pytest
from tier_nodes import KIB, MIB, prefix, records
from tier_servers import eventually

from shmcache._pool.tier.area import TierArea
from shmcache._pool.tier.prefetch import TIER_NAMES
from shmcache._tiers import hits, writer
from shmcache._tiers.disk.tier import DiskTier
from shmcache._tiers.remote.tier import RemoteTier

HIT = {
    "lookup": lambda cache, keys: cache.lookup(keys),
    "get": lambda cache, keys: [cache.get(key) for key in keys],
}


@pytest.fixture(autouse=True)
def scan_at_every_step(monkeypatch):
    monkeypatch.setattr(hits, "_PAUSE_RATIO", 0)


@pytest.mark.parametrize("hit", HIT)
def test_document_that_is_only_hit_in_the_pool_outlives_one_off_prompts(boot, tmp_path, hit):
    node = boot(disk=tmp_path, disk_size=2 * MIB)
    document, cold = prefix(0, 8, 32 * KIB), prefix(1, 8, 32 * KIB)
    node.store(*document)
    node.store(*cold)
    for seed in range(2, 16):
        HIT[hit](node.cache, document[0])
        node.store(*prefix(seed, 8, 32 * KIB))
    written = node.tier("disk")["written_bytes"]
    assert written <= 16 * 8 * 36 * KIB, "the document was kept, and not written again"
    node.reboot()
    assert (node.fetch(*document), node.fetch(*cold)) == (8, 0)


def test_hit_on_a_prefix_that_the_disk_has_dropped_writes_it_again(boot, tmp_path):
    node = boot(disk=tmp_path, disk_size=2 * MIB)
    document = prefix(0, 8, 32 * KIB)
    for seed in range(10):
        node.store(*prefix(seed, 8, 32 * KIB))
    node.cache.lookup(document[0])
    assert node.reboot().fetch(*document) == 8


def test_each_hit_in_an_idle_pool_renews_the_whole_prefix_on_the_server(boot, serve):
    server = serve()
    node = boot(remote=server.url)
    hot, cold = prefix(0, 12, KIB), prefix(1, 3, KIB)
    (tier,) = node._running._reader._tiers
    tier.renew_seconds = tier.hit_seconds = 0
    node.store(*hot)
    node.store(*cold)

    def renewed():
        return sum(server.client.ttl(key) > 1000 for key in server.records())

    for _ in range(3):
        for key in server.records():
            server.client.expire(key, 1000)
        assert node.cache.lookup(hot[0]) == 12
        eventually(lambda: renewed() >= 12)
        assert renewed() == 12


def test_one_more_chunk_touches_few_records_however_long_its_prompt(boot, one_tier, monkeypatch):
    touched = []
    for kind in (DiskTier, RemoteTier):

        def touch(tier, keyspace, keys, real=kind.touch):
            tier.renew_seconds = 3600
            touched.extend(keys)
            return real(tier, keyspace, keys)

        monkeypatch.setattr(kind, "touch", touch)
    node = boot(**one_tier[1])
    keys, values = prefix(1, 210, KIB)
    node.store(keys[:200], values[:200])
    touched.clear()
    for position in range(200, 210):
        node.cache.lookup(keys[:position])
        node.cache.put_prefix(keys[: position + 1], [values[position]], start=position)
        node.drain()
    assert len(touched) <= 10 * 8
    assert node.reboot().fetch(keys, values) == 210


def test_long_prefix_that_the_tier_has_lost_is_written_again_with_its_next_chunk(boot, tmp_path):
    node = boot(disk=tmp_path)
    keys, values = prefix(1, 30, KIB)
    node.store(keys[:-1], values[:-1])
    for path in records(tmp_path):
        path.unlink()
    node.store(keys, values)
    assert node.reboot().fetch(keys, values) == 30


def test_hot_chunks_that_outgrow_the_disk_are_not_written_on_every_hit(boot, tmp_path):
    node = boot(disk=tmp_path, disk_size=2 * MIB)
    prompts = [prefix(seed, 2, 256 * KIB) for seed in range(6)]
    for prompt in prompts:
        node.store(*prompt)
    once = node.tier("disk")["written_bytes"]
    for number, (keys, _) in zip(range(36), itertools.cycle(prompts)):
        node.cache.lookup(keys)
        node.store([str(number)], [b"The writer has taken a step once this is stored."])
    assert node.tier("disk")["written_bytes"] <= 2 * once + 36 * 8 * KIB


@pytest.fixture
def short_parts(monkeypatch):
    monkeypatch.setattr(writer, "_MAX_PLANNED", 16)


def test_head_that_the_ring_has_lost_is_written_with_a_long_tail(boot, one_tier, short_parts):
    name, settings = one_tier
    node, prompt = boot(**settings), prefix(1, 100, KIB)
    node.stop()
    node.cache.put_prefix(*prompt)
    TierArea(node.cache._pool).advance(TIER_NAMES.index(name), 95)
    node.start()
    node.drain()
    assert node.reboot().fetch(*prompt) == 100


def test_long_prefix_that_outgrows_the_disk_keeps_its_head(boot, tmp_path, short_parts):
    node, prompt = boot(disk=tmp_path, disk_size=2 * MIB), prefix(1, 200, 32 * KIB)
    node.store(*prompt)
    assert node.reboot().fetch(*prompt) == len(records(tmp_path)) > 40
