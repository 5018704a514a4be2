"""Every feature at once, while engines, clients, `shmcache clear` and the daemon are killed.

`storm_roles` has those processes. SHMCACHE_TEST_KILLS sets the least number of kills.
"""

import contextlib
import multiprocessing
import os
import re
import time
from collections import Counter
from pathlib import Path

import pytest
import storm_roles as roles
from daemons import Daemon, invoke
from engines import _context as with_vllm
from mounts import mount_namespace
from support import eventually
from tiers.tier_servers import NO_SERVER, PROGRAM, Server

import shmcache
from shmcache._pool.tenants import name_of
from shmcache._tiers.record import Header

pytestmark = pytest.mark.skipif(not PROGRAM, reason=NO_SERVER)

KILLS = int(os.environ.get("SHMCACHE_TEST_KILLS", 200))
KILLS_PER_ROUND = 1000
#: Each half of the first round goes on until these have happened.
HARSH_EVENTS = "clears", "expired chunks"
MILD_EVENTS = (
    *("hit_tokens", "hit_tokens with new weights", "loaded tails", "announced blocks"),
    *("client hits", "purges", "resizes", "disk hits", "remote hits", "retained bytes"),
)


class Storm:
    def __init__(self, world, server):
        self.world, self.server, self.counts = world, server, Counter()
        self._storming, self._results = with_vllm.Event(), with_vllm.Queue()
        self._parents = []

    def start(self, model):
        world, without_vllm = self.world, multiprocessing.get_context("spawn")
        small = roles.Daemon, roles.Operator, roles.Client, roles.Client
        cast = [(without_vllm, role(world)) for role in small]
        cast += [(with_vllm, role(world, model)) for role in (roles.Engine, roles.LastingEngine)]
        for seed, (context, role) in enumerate(cast):
            arguments = seed, self._storming, self._results
            parent = context.Process(target=role.kill_repeatedly, args=arguments)
            parent.start()
            self._parents.append(parent)
        self._wait_for_calm()

    def close(self):
        self.world.is_over.value = True
        self._storming.clear()
        for parent in self._parents:
            parent.join(2 * roles.HANG_SECONDS)
            parent.kill()
            parent.join()

    def rage(self, kills):
        self.world.is_harsh.value = True
        self._storming.set()
        self._watch(kills // 2, HARSH_EVENTS)
        self.world.is_harsh.value = False
        self._watch(kills - kills // 2, MILD_EVENTS)
        self._storming.clear()
        self._wait_for_calm()

    def _watch(self, kills, events):
        counts, next_look = self.counts, 0
        enough = counts["kills"] + kills
        while (missing := [it for it in events if not counts[it]]) or counts["kills"] < enough:
            assert counts["kills"] < enough + 3000, f"the storm had no {missing}"
            self._take_result()
            if time.monotonic() > next_look:
                self._look_at_pool()
                next_look = time.monotonic() + 0.2

    def _wait_for_calm(self):
        for _ in self._parents:
            while self._take_result():
                pass

    def _take_result(self):
        result = self._results.get(timeout=5 * roles.HANG_SECONDS)
        if isinstance(result, str):
            pytest.fail(result, pytrace=False)
        self.counts.update(result)
        return result

    def _look_at_pool(self):
        purged = self.purged()
        with contextlib.suppress(shmcache.PoolNotFound), self.attach() as cache:
            stats = cache.stats()
            assert purged.isdisjoint(it.hash for it in stats.tenants) or cache.replaced()
            figures = {f"{tier.name} hits": tier.hits for tier in stats.tiers}
            figures["warmed bytes"] = sum(tier.warmed_bytes for tier in stats.tiers)
            figures["expired chunks"], figures["evictions"] = stats.expired_chunks, stats.evictions
            figures["retained bytes"] = stats.retained_bytes
            self.counts |= Counter(figures)  # This keeps the largest of each.

    def attach(self):
        return shmcache.attach(self.world.pool, timeout=0)

    def purged(self):
        tenants = range(1, self.world.purged.value + 1)
        return {shmcache.tenant_hash(roles.salt_of(tenant)) for tenant in tenants}

    def on_disk(self):
        heads = []
        for path in self.world.folder.glob("disk/records-*/*"):
            with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
                heads.append(file.read(1024))
        return heads

    def on_server(self):
        heads = (self.server.client.hget(name, "header") for name in self.server.records())
        return list(filter(None, heads))

    @contextlib.contextmanager
    def calm(self, max_age):
        """Runs a daemon that is not killed, and gives a client once it has caught up."""

        def has_caught_up():
            stats = cache.stats()
            busy = (it.backlog or it.erase_backlog or it.warming_bytes for it in stats.tiers)
            return not stats.unerased_bytes and not any(busy)

        with Daemon(self.world.pool, *self.world.daemon_flags(max_age), size="18MiB") as daemon:
            with self.attach() as cache:
                eventually(has_caught_up, roles.HANG_SECONDS)
                yield cache
            assert "Traceback" not in daemon.log, daemon.log


def assert_no_fault_and_no_leak(storm, cache):
    folder, pool = storm.world.folder, Path(storm.world.pool)
    assert invoke("check", "--pool", pool).output.startswith("ok")
    assert not storm.counts["dropped_error"]
    assert not [log for log in folder.glob("*.log") if "Traceback" in log.read_text()]
    # The daemon holds chunks and writes files too, but only for moments.
    eventually(lambda: (it := cache.stats().bytes).pinned + it.writing == 0)
    assert list(pool.parent.iterdir()) == [pool]
    expected = Counter(["lock", "marks", "records", "index", "models", "deleted"])
    eventually(lambda: Counter(it.name.split("-")[0] for it in folder.glob("disk/*")) <= expected)


def assert_purged_tenants_are_gone(storm, stats):
    """Each place must also show some other tenant, or the search would prove nothing."""
    spelled = re.findall(rb"(<tenant \d+>)\d+/\d +<", Path(storm.world.pool).read_bytes())
    places = {
        "pool": {tenant.hash for tenant in stats.tenants},
        "pool's bytes": set(map(shmcache.tenant_hash, set(spelled))),
        "disk": {name_of(Header.unpack(head).origin.tenant) for head in storm.on_disk()},
        "server": {name_of(Header.unpack(head).origin.tenant) for head in storm.on_server()},
    }
    for place, tenants in places.items():
        assert tenants - {name_of(0)} and not tenants & storm.purged(), place


@pytest.fixture
def storm(llama, tmp_path):
    with contextlib.ExitStack() as stack:
        server, memory = Server(tmp_path / "server"), tmp_path / "memory"
        stack.callback(server.kill)
        memory.mkdir()
        inside = stack.enter_context(mount_namespace())
        inside.mount(memory, "size=40m")
        storm = Storm(roles.World(inside.path(memory / "pool"), tmp_path, server.url), server)
        stack.callback(storm.close)
        with storm.calm(max_age="1h"):  # A clear stays local until the pool has had a server.
            storm.start(llama)
        yield storm


def test_no_wrong_kv_no_hang_no_purged_tenant_and_no_leak(storm):
    for done in range(0, KILLS, KILLS_PER_ROUND):
        storm.rage(min(KILLS - done, KILLS_PER_ROUND))
        with storm.calm(max_age="1h") as cache:
            assert_purged_tenants_are_gone(storm, cache.stats())
            assert_no_fault_and_no_leak(storm, cache)

    with storm.calm(max_age="1s") as cache:  # What is left once all KV has expired is a leak.
        eventually(lambda: (it := cache.stats()).bytes.free == it.capacity_bytes, 30)
        eventually(lambda: not storm.on_disk() and not storm.on_server(), 30)
    print(*(f"{name}: {count:,.0f}" for name, count in sorted(storm.counts.items())), sep="\n")
