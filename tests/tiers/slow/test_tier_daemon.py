"""The tiers in a real daemon: its figures, its memory, its stop, and faults that hit it."""

import json
import re
import signal
import time
import urllib.request
from pathlib import Path

import pytest
from daemons import run_cli
from prometheus_client.parser import text_string_to_metric_families
from support import KIB, MIB
from tier_nodes import DaemonNode, floats, noise, prefix, records
from tier_servers import eventually

METRICS = {
    "hits": "hits_total",
    "misses": "misses_total",
    "read_bytes": "read_bytes_total",
    "written_bytes": "written_bytes_total",
    "backlog": "backlog_chunks",
    "skipped": "skipped_total",
    "errors": "errors_total",
}


def scrape(node):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(f"{node.daemon.url}/metrics", timeout=30) as reply:
        families = text_string_to_metric_families(reply.read().decode())
    samples = (sample for family in families for sample in family.samples)
    return {(s.labels["tier"], s.name): s.value for s in samples if "tier" in s.labels}


def test_stats_and_metrics_show_each_tier(boot, serve, tmp_path):
    server, disk = serve(), tmp_path / "disk"
    node = boot(DaemonNode, disk=disk, remote=server.url, flags=["--metrics", "0"])
    keys, values = prefix(1, 5)
    node.store(keys[:4], values[:4])
    max(records(disk), key=lambda path: path.stat().st_mtime_ns).write_bytes(b"damaged")
    assert node.reboot().fetch(keys, values) == 4
    node.store(*prefix(2))

    shown = json.loads(run_cli("stats", "--json", "--pool", node.pool).stdout)["tiers"]
    on_disk, remote = shown
    assert (on_disk["name"], on_disk["errors"], remote["name"]) == ("disk", 1, "remote")
    assert remote["hits"] > 0
    assert on_disk["hits"] + remote["hits"] == 4
    assert min(tier[key] for tier in shown for key in ("written_bytes", "stored_bytes")) > 0
    metrics = scrape(node)
    for tier in shown:
        for key, name in METRICS.items():
            assert metrics[tier["name"], f"shmcache_tier_{name}"] == tier[key]

    server.kill()
    eventually(lambda: scrape(node)["remote", "shmcache_tier_errors_total"])
    node.cache.put_prefix(*prefix(3))
    assert scrape(node)["remote", "shmcache_tier_backlog_chunks"] == 4
    table = run_cli("stats", "--pool", node.pool).stdout
    assert all(word in table.lower() for word in ("disk", "remote", "backlog", "errors"))


def private_bytes(pid):
    status = Path(f"/proc/{pid}/status").read_text()
    return int(re.search(r"RssAnon:\s*(\d+)", status)[1]) * KIB


@pytest.mark.parametrize("tier", ["disk", "remote"])
def test_memory_stays_within_its_bound_with_chunks_larger_than_it(boot, serve, tmp_path, tier):
    settings = {"disk": tmp_path} if tier == "disk" else {"remote": serve().url}
    node = boot(DaemonNode, size=512 * MIB, disk_size=512 * MIB, **settings)
    prompts = [(["large"], [floats(0, MIB) * 160])]
    prompts += [([f"{i}/a", f"{i}/b"], [floats(i, MIB) * 16, noise(i, MIB) * 16]) for i in range(6)]

    def growth_until(done):
        peak = idle
        while not done():
            peak = max(peak, private_bytes(node.process.pid))
            time.sleep(0.005)
        return peak - idle

    idle = private_bytes(node.process.pid)
    for prompt in prompts:
        node.cache.put_prefix(*prompt)
    deadline = time.monotonic() + 120
    writing = growth_until(lambda: not node.tier(tier)["backlog"] or time.monotonic() > deadline)
    node.reboot()
    futures = [node.cache.prefetch(keys, timeout=120) for keys, _ in prompts]
    reading = growth_until(lambda: all(future.done() for future in futures))
    assert [future.result() for future in futures] == [len(keys) for keys, _ in prompts]
    assert writing + reading < node.config.memory_bytes


def test_stop_does_not_wait_for_a_frozen_server_and_the_next_daemon_goes_on(boot, serve):
    server = serve()
    node = boot(DaemonNode, remote=server.url, size=64 * MIB)
    server.freeze()
    node.cache.put_prefix(*prefix(1, 20, MIB))
    assert node.daemon.stop() == 0
    server.thaw()
    node.start()
    node.store(*prefix(1, 21, MIB))
    assert node.reboot().fetch(*prefix(1, 21, MIB)) == 21


def test_daemon_killed_in_mid_send_leaves_only_whole_or_expiring_records(boot, serve):
    server = serve()
    node = boot(DaemonNode, remote=server.url, size=128 * MIB)
    keys, values = prefix(1, 4, 24 * MIB)
    node.cache.put_prefix(keys, values)
    eventually(server.records)
    node.stop(signal.SIGKILL)
    assert all(server.client.ttl(key) > 0 for key in server.records())
    reader = boot(remote=server.url, size=128 * MIB)
    reader.fetch(keys, values)
    node.start()
    node.drain()
    assert reader.fetch(keys, values) == 4
    assert reader.tier("remote")["errors"] == 0


def test_full_disk_is_counted_and_used_again_once_there_is_room(boot, tmp_path, isolated):
    script = f'mount -t tmpfs -o size=4m none {tmp_path} && exec "$@"'
    node = boot(DaemonNode, disk=tmp_path, wrapper=[*isolated, "--mount", "sh", "-c", script, "-"])
    inside = Path(f"/proc/{node.process.pid}/root{tmp_path}")
    old = prefix(0)
    node.store(*old)
    with pytest.raises(OSError, match="No space"):
        (inside / "ballast").write_bytes(bytes(4 * MIB))
    node.cache.clear()
    assert node.fetch(old[0], [None] * 4) == 0
    node.store(*prefix(1, 20))
    assert node.tier("disk")["errors"] > 0
    assert node.tier("disk")["skipped"] > 0

    (inside / "ballast").unlink()
    seeds = iter(range(2, 10_000))

    def stores_a_whole_prefix():
        skipped = node.tier("disk")["skipped"]
        node.store(*prefix(next(seeds), 20))
        return node.tier("disk")["skipped"] == skipped

    eventually(stores_a_whole_prefix)
    eventually((inside / "marks").exists)
    # The chunks that failed are being written again, so wait for the last of those.
    eventually(lambda: not [path for path in records(inside) if path.suffix])


def test_daemon_killed_in_mid_write_leaves_only_whole_records(boot, tmp_path):
    node = boot(DaemonNode, disk=tmp_path, size=128 * MIB, disk_size=256 * MIB)
    prompts = [prefix(seed, 8, 4 * MIB) for seed in range(2)]
    for keys, values in prompts:
        before = len(records(tmp_path))
        node.cache.put_prefix(keys, values)
        deadline = time.monotonic() + 30
        while len(records(tmp_path)) < before + 3 and time.monotonic() < deadline:
            time.sleep(0.001)
        node.stop(signal.SIGKILL)
        node.start()
        node.drain()
    assert not [path for path in records(tmp_path) if path.suffix]
    node.stop(signal.SIGKILL)
    node.reboot()
    assert [node.fetch(*prompt) for prompt in prompts] == [8, 8]
    assert node.tier("disk")["errors"] == 0
