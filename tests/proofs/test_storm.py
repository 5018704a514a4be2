"""Real kills of real processes. storm.c says how."""

import os

from daemons import COMMAND
from programs import build, run

from shmcache._pool.creation import PoolConfig, create_pool
from shmcache._pool.location import Location

KILLS = int(os.environ.get("PROOFS_KILLS", "500"))
PIN_TIMEOUT_MS = 50


def test_kill_storm_leaves_no_wrong_byte_no_hang_and_no_leak(pool_name, tally):
    # So little room that a late reader's chunk is soon recycled.
    config = PoolConfig(16 << 20, PIN_TIMEOUT_MS, min_chunk=4096, capacity_limit=2 << 20)
    pool = create_pool(Location.of(pool_name), config)
    daemon = [*COMMAND, "daemon", "--pool", pool_name, "--size", "16MiB"]
    daemon += ["--pin-timeout", PIN_TIMEOUT_MS / 1000]
    figures = run(
        build("storm", "release"),
        KILLS,
        pool.location.path,
        *daemon,
        needs="PID and network namespaces",
        seconds=600 + KILLS,
    )
    tally("kill storm", figures)
    assert figures["kills"] >= KILLS
    assert all(figures.values()), figures
    stats = pool.stats()
    assert stats.bytes.free == stats.capacity_bytes
