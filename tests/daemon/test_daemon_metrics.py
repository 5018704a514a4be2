"""The metrics agree with `stats --json`, and the probes tell the truth."""

import contextlib
import fcntl
import json
import socket

from daemons import Daemon, invoke
from prometheus_client.parser import text_string_to_metric_families
from support import MIB

import shmcache
from shmcache._pool.location import Location


def scrape(daemon):
    families = text_string_to_metric_families(daemon.get("/metrics")[1])
    samples = [sample for family in families for sample in family.samples]
    values = {(s.name.removeprefix("shmcache_"), *s.labels.values()): s.value for s in samples}
    assert len(values) == len(samples)
    return values


def test_metrics_agree_with_stats(pool_name, tmp_path):
    flags = ("--metrics", "0", "--quota", "m*=8MiB", "--disk", tmp_path, "--disk-size", "8MiB")
    with Daemon(pool_name, *flags, size="16MiB") as daemon:
        assert daemon.url.startswith("http://127.0.0.1:")
        twins = [shmcache.attach(pool_name, namespace="model", name='a"\n\x1b') for _ in range(2)]
        for number in range(20):
            twins[0].put(f"{number}", bytes(MIB))
        twins[0].put("orphan", b"x", parent="nobody")
        kept = [f"{number}" for number in range(20) if twins[0].get(f"{number}")]
        twins[0].lookup([kept[0], "absent"])
        with twins[0].pin(kept[0]), twins[1].pin(kept[0]):
            values = scrape(daemon)
            stats = json.loads(invoke("stats", "--pool", pool_name, "--json").output)

    for name in ("size_bytes", "metadata_bytes", "capacity_bytes", "huge_page_bytes", "chunks"):
        assert values[name,] == stats[name]
    for name in ("stores", "evictions", "expired_pins", "dead_clients", "recently_evicted_misses"):
        assert values[f"{name}_total",] == stats[name]
    for name in ("hits", "misses"):
        total = values[f"{name}_total", "lookup"] + values[f"{name}_total", "read"]
        assert total == stats[name] == values[f"namespace_{name}_total", "model"] > 0
    assert {why: values["refused_total", why] for why in stats["refused"]} == stats["refused"]
    assert values["refused_total", "no_parent"] == 1
    assert sum(values["bytes", state] for state in stats["bytes"]) == stats["capacity_bytes"]
    assert values["eviction_age_seconds_count",] == stats["evictions"] > 0
    assert values["namespace_quota_bytes", "model"] == 8 * MIB
    assert values["slab_chunks", str(MIB)] == stats["chunks"]
    assert values["client_pins", "model", r'a"\n\x1b'] == 2
    assert values["clients", "model", r'a"\n\x1b'] == 2
    assert values["tier_errors_total", "disk"] == stats["tiers"][0]["errors"] == 0


def test_daemon_is_live_while_it_starts_and_ready_only_with_its_pool(pool_name):
    fd = Location.of(pool_name).open(create=True)
    fcntl.flock(fd[0], fcntl.LOCK_EX)  # as a rival would that is making the pool
    with Daemon(pool_name, "--metrics", "127.0.0.1:0", wait=False) as daemon:
        assert daemon.get("/livez") == (200, "ok\n")
        assert daemon.get("/readyz") == (503, "starting\n")
        assert daemon.get("/metrics")[0] == 200
        fcntl.flock(fd[0], fcntl.LOCK_UN)
        daemon.wait_until_ready()
        with contextlib.ExitStack() as idle:
            port = int(daemon.url.rpartition(":")[2])
            for _ in range(100):
                idle.enter_context(socket.create_connection(("127.0.0.1", port)))
            assert daemon.get("/readyz") == (200, "ok\n")
        assert daemon.get("/other")[0] == 404
        with shmcache.attach(pool_name):
            shmcache.destroy(pool_name)
            assert daemon.get("/readyz")[0] == 503
            assert daemon.get("/livez")[0] == 200
