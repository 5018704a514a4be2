"""A `put_prefix` that raises takes its chunks back from the tiers too."""

import signal
import time

import pytest
from tier_nodes import KIB, DaemonNode, prefix

KEYS, VALUES = prefix(1, 250, 4 * KIB)  # These take several requests to the daemon.


def fail_to_store(node, once_stored):
    def values():
        yield from VALUES
        once_stored()
        raise RuntimeError("no more values")

    with pytest.raises(RuntimeError, match="no more values"):
        node.cache.put_prefix(KEYS, values())


def test_chunks_that_reached_a_tier_leave_it(boot, one_tier):
    name, settings = one_tier
    node = boot(**settings)
    fail_to_store(node, node.drain)
    assert node.tier(name)["written_bytes"] > 0
    node.reboot()
    assert not any(node.fetch([key], [None]) for key in KEYS)


def test_stopped_daemon_costs_one_wait_for_all_the_chunks(boot, tmp_path):
    node = boot(DaemonNode, disk=tmp_path / "disk")
    began = time.monotonic()
    fail_to_store(node, lambda: (node.drain(), node.process.send_signal(signal.SIGSTOP)))
    assert time.monotonic() - began < 30  # A wait for each chunk would take 250 s.
    assert not any(key in node.cache for key in KEYS)
