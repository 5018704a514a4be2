"""Nothing is lost to a limit on hits, on the length of a prompt, or on speed."""

import time

import pytest
from tier_nodes import MIB, DaemonNode, floats
from tier_servers import eventually

import shmcache


@pytest.mark.parametrize(("prompts", "length"), [(24, 512), (17_000, 1), (1, 9000)])
def test_every_hit_reaches_the_server_however_many_and_long(boot, serve, prompts, length):
    server = serve()
    node = boot(remote=server.url, size=128 * MIB, min_chunk="4KiB")
    hot = [[f"{prompt}/{n}" for n in range(length)] for prompt in range(prompts)]
    for number, keys in enumerate(hot, 1):
        node.cache.put_prefix(keys, [b"x"] * length)
        if number % 8000 == 0 or number == prompts:
            node.drain()
    node.stop()
    age = "for _, key in ipairs(redis.call('KEYS', '*:*:*')) do redis.call('EXPIRE', key, 999) end"
    old = "local n = 0 for _, key in ipairs(redis.call('KEYS', '*:*:*')) do "
    old += "if redis.call('TTL', key) < 1000 then n = n + 1 end end return n"
    server.client.eval(age, 0)
    assert server.client.eval(old, 0) == prompts * length
    assert all(node.cache.lookup(keys) == length for keys in hot)
    node.start()
    eventually(lambda: time.sleep(0.2) or server.client.eval(old, 0) == 0)


def test_prompt_of_more_chunks_than_the_ring_holds_comes_back_whole(boot, serve):
    node = boot(remote=serve().url, size=128 * MIB, min_chunk="4KiB")
    keys = shmcache.prefix_keys(range(18_000), 1)
    node.stop()
    node.cache.put_prefix(keys, [b"x"] * len(keys))
    node.start()
    node.drain()
    assert node.reboot().fetch(keys, [b"x"] * len(keys)) == len(keys)


@pytest.mark.parametrize(
    ("mode", "mib", "shrinks"),
    [("auto", 4, True), ("auto", 80, False), ("ON", 80, True), ("off", 4, False)],
)
@pytest.mark.parametrize("one_tier", ["disk", "remote"], indirect=True)
def test_setting_and_backlog_decide_on_compression(boot, one_tier, mode, mib, shrinks):
    name, settings = one_tier
    flags = [f"--{name}-compression", mode]
    node = boot(DaemonNode, size=128 * MIB, disk_size=128 * MIB, flags=flags, **settings)
    keys, values = [str(i) for i in range(mib // 2)], [floats(0, 2 * MIB)] * (mib // 2)
    node.stop()
    node.cache.put_prefix(keys, values)
    node.start()
    node.drain()
    assert (node.tier(name)["written_bytes"] < 0.8 * mib * MIB) == shrinks
    assert node.reboot().fetch(keys, values) == len(keys)
