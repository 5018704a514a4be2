"""What every tier promises: on a disk, on one server, and on a cluster of three."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from tier_nodes import KIB, MIB, floats, noise, prefix
from tier_servers import eventually

from shmcache._tiers import writer
from shmcache._tiers.codec import FRAME_BYTES


def test_new_pool_is_served_from_the_tier_and_stats_say_so(boot, one_tier):
    name, settings = one_tier
    node = boot(**settings)
    keys, values = prefix(1, 6)
    node.store(keys[:4], values[:4])
    written = node.tier(name)
    assert 3 * 64 * KIB < written["written_bytes"] < 4 * 64 * KIB
    assert written["stored_bytes"] > 0

    node.reboot()
    assert node.cache.lookup(keys) == 0
    assert node.fetch(keys, values) == 4
    node.drain()
    read = node.tier(name)
    assert (read["hits"], read["misses"], read["errors"], read["skipped"]) == (4, 2, 0, 0)
    assert read["read_bytes"] == written["written_bytes"]
    assert read["written_bytes"] == 0, "what came from a tier is not written back to it"


def test_fetched_chunks_are_unpinned_and_evicted_from_the_tail(boot, one_tier):
    node = boot(size=16 * MIB, **one_tier[1])
    keys, values = prefix(1, 20, 256 * KIB)
    node.store(keys, values)
    node.reboot()
    assert node.cache.prefetch(keys).result() == 20
    node.stop()
    held = node.cache.stats().as_dict()["bytes"]
    assert (held["pinned"], held["writing"]) == (0, 0)

    counts = set()
    for i in range(2000):
        assert node.cache.put(f"other-{i}", values[0])
        present = [key in node.cache for key in keys]
        assert present == sorted(present, reverse=True), "a head went before its tail"
        counts.add(sum(present))
        if not any(present):
            break
    assert len(counts) > 10


def test_values_of_every_size_and_long_keys_come_back(boot, one_tier):
    node = boot(size=96 * MIB, **one_tier[1])
    sizes = [2, 4094, 4096, 4098, FRAME_BYTES - 2, FRAME_BYTES, FRAME_BYTES + 2, 9 * MIB + 6]
    values = [make(size, size) for size in sizes for make in (noise, floats)]
    values += [b"x", noise(0, 70_001), bytes(MIB + 1), floats(0, MIB) + noise(0, MIB)]
    keys = ["k" * length for length in (1, 31, 32, 33, 4096, *range(40, 35 + len(values)))]
    node.store(keys, values)
    assert node.reboot().fetch(keys, values) == len(keys)


def test_dtype_and_shape_come_back(boot, one_tier):
    node = boot(**one_tier[1])
    array = np.random.default_rng(0).standard_normal((2, 3, 64, 64)).astype(np.float16)
    node.store(["kv"], [array])
    assert node.reboot().cache.prefetch(["kv"]).result() == 1
    with node.cache.pin("kv") as pin:
        assert pin.numpy().dtype == np.float16
        assert np.array_equal(pin.numpy(), array)


def test_namespaces_do_not_share_records(boot, one_tier):
    node = boot(**one_tier[1])
    keys, values = prefix(1)
    _, others = prefix(2)
    node.store(keys, values)
    with node.attach("другая/модель") as other:
        assert node.fetch(keys, others, other) == 0
        node.store(keys, others, other)
    with node.reboot().attach("другая/модель") as other:
        assert node.fetch(keys, others, other) == 4
    assert node.fetch(keys, values) == 4


def test_many_long_prefetches_at_once_all_arrive(boot, one_tier):
    node = boot(size=64 * MIB, **one_tier[1])
    prompts = [prefix(0, 300, KIB)] + [prefix(seed, 2, KIB) for seed in range(1, 80)]
    for keys, values in prompts:
        assert node.cache.put_prefix(keys, values) == len(keys)
    node.drain()
    node.reboot()
    futures = [node.cache.prefetch(keys, timeout=30) for keys, _ in prompts]
    assert [future.result() for future in futures] == [len(keys) for keys, _ in prompts]


def test_racing_prefetches_of_one_prefix_all_get_the_whole_of_it(boot, one_tier):
    node = boot(**one_tier[1])
    keys, values = prefix(1, 12, 512 * KIB)
    node.store(keys, values)
    node.reboot()
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(lambda _: node.fetch(keys, values), range(4))) == [12] * 4
    eventually(lambda: node.tier(one_tier[0])["hits"] == 12)


def test_prefix_larger_than_the_pool_fills_it_from_the_head(boot, one_tier):
    node = boot(size=48 * MIB, **one_tier[1])
    keys, values = prefix(1, 20, MIB)
    node.store(keys, values)
    node.size = 16 * MIB
    assert 10 <= node.reboot().fetch(keys, values) < 16


def test_chunks_that_are_each_a_large_share_of_the_pool_all_arrive(boot, one_tier):
    node = boot(size=32 * MIB, **one_tier[1])
    keys, values = prefix(1, 3, 9 * MIB)
    node.store(keys, values)
    assert node.reboot().fetch(keys, values) == 3


def test_deleted_chunk_leaves_the_tier_and_its_key_can_take_a_new_value(boot, one_tier):
    node = boot(**one_tier[1])
    node.store(["gone"], [b"old"])
    node.store(["replaced"], [b"old"])
    assert node.cache.delete("gone")
    assert node.cache.delete("replaced")
    node.store(["replaced"], [b"new"])
    assert node.reboot().fetch(["replaced", "gone"], [b"new", None]) == 1


def test_chunks_stored_while_no_daemon_runs_are_written_by_the_next(boot, one_tier):
    node = boot(**one_tier[1])
    node.stop()
    keys, values = prefix(1)
    node.cache.put_prefix(keys, values)
    assert node.tier(one_tier[0])["backlog"] == 4
    node.start()
    node.drain()
    assert node.reboot().fetch(keys, values) == 4


def test_clean_stop_finishes_pending_writes(boot, one_tier):
    node = boot(**one_tier[1])
    keys, values = prefix(1, 100, 16 * KIB)
    node.cache.put_prefix(keys, values)
    assert node.reboot().fetch(keys, values) == 100


def test_batch_that_is_cut_short_for_its_memory_loses_nothing(boot, tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "_MAX_PLANNED", 3)
    node = boot(disk=tmp_path)
    node.stop()
    prompts = [prefix(seed, 5, KIB) for seed in range(4)]
    for prompt in prompts:
        node.cache.put_prefix(*prompt)
    node.start()
    node.drain()
    assert node.tier("disk")["skipped"] == 0
    node.reboot()
    assert [node.fetch(*prompt) for prompt in prompts] == [5] * 4


def test_remote_hit_is_copied_to_the_disk(boot, serve, tmp_path):
    server = serve()
    keys, values = prefix(1)
    boot(remote=server.url).store(keys, values)
    node = boot(remote=server.url, disk=tmp_path / "disk")
    assert node.fetch(keys, values) == 4
    # A prefetch ends once its last chunk is in the pool, and the daemon counts after that.
    eventually(lambda: (node.tier("disk")["misses"], node.tier("remote")["hits"]) == (4, 4))
    node.drain()
    server.kill()
    assert node.reboot().fetch(keys, values) == 4
    eventually(lambda: node.tier("disk")["hits"] == 4)


def test_client_that_shares_only_the_pools_file_can_prefetch(boot, serve, isolated):
    node = boot(remote=serve().url)
    node.store(["a", "b"], [b"first", b"second"])
    node.reboot()
    program = (
        "import shmcache, sys\n"
        "cache = shmcache.attach(sys.argv[1], namespace='model')\n"
        "print(cache.prefetch(['a', 'b', 'c'], timeout=20).result(), cache.get('b'))"
    )
    command = [*isolated, "--pid", "--fork", "--net", "--ipc", sys.executable, "-c", program]
    done = subprocess.run([*command, node.pool], capture_output=True, text=True, timeout=60)
    assert done.stdout == "2 b'second'\n", done.stderr
    eventually(lambda: node.tier("remote")["hits"] == 2)
