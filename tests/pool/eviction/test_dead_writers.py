"""With no daemon to sweep, a reservation counts as present only while it can be committed."""

import contextlib
import subprocess
import sys

import pytest
from support import chain, eventually

import shmcache

KEYS = chain("prompt", 6)
WRITER = f"""
import sys, shmcache
cache, keys = shmcache.attach(sys.argv[1]), {KEYS}
held = [cache.reserve(keys[i], 16, parent=keys[i - 1]) for i in (2, 3, 4)]
print(flush=True)
sys.stdin.read()
"""


@contextlib.contextmanager
def writer_of_the_middle(cache, pool_name):
    cache.put_prefix(KEYS, [b"head"] * 2)
    command = [sys.executable, "-c", WRITER, pool_name]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as writer:
        assert writer.stdout.readline()
        yield writer


@pytest.mark.parametrize("start", [0, 2, 5])
def test_killed_writer_s_chunks_are_not_counted_and_can_be_stored(cache, pool_name, start):
    with writer_of_the_middle(cache, pool_name) as writer:
        assert cache.put_prefix(KEYS, [], start=start) == 5
        writer.kill()
    assert cache.put_prefix(KEYS, [], start=start) == 2
    assert cache.put_prefix(KEYS, [b"tail"] * 4, start=2) == cache.lookup(KEYS) == 6


def test_late_writer_s_chunks_are_not_counted(pool_name):
    with (
        shmcache.create(pool_name, size="16MiB", pin_timeout=0.05) as cache,
        cache.reserve(KEYS[0], 16),
    ):
        eventually(lambda: cache.put_prefix(KEYS, []) == 0)
