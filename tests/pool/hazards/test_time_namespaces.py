"""Containers whose monotonic clocks disagree still agree on when a pin ends."""

import subprocess
import sys

import pytest
from actors import CHUNK, PATIENCE, evict_everything, store
from support import eventually

PINNER = """
import sys, shmcache
cache = shmcache.attach(sys.argv[1])
cache.pin("long"), cache.pin("short", timeout=0.05)
"""


@pytest.mark.parametrize("seconds_ahead", [-20, 1000, 100_000])
def test_pins_end_on_time_whatever_their_holders_clock_says(small_pool, pool_name, seconds_ahead):
    unshare = ["unshare", "--map-root-user", "--time", "--fork", f"--monotonic={seconds_ahead}"]
    if subprocess.run([*unshare, "true"], capture_output=True).returncode:
        pytest.skip("needs a time namespace")
    cache = small_pool(pin_timeout=19)
    store(cache, "long")
    store(cache, "short", 2 * CHUNK)
    command = [*unshare, sys.executable, "-c", PINNER, pool_name]
    subprocess.run(command, check=True, timeout=PATIENCE)
    eventually(lambda: cache.stats().bytes.pinned == CHUNK)
    assert not evict_everything(cache)
