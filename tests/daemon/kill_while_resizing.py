"""Kills a daemon at many moments of a resize, and checks what the next one makes of it.

usage: kill_while_resizing.py POOL SEED ROUNDS STATES SIZE_MIB...

After ROUNDS, it goes on until kills have left STATES different sets of files.

Each daemon is forked from this process, which saves it the time to import. It dies at a chosen
line of the move, or a chosen time after that line, which may be in the middle of the C.
"""

import collections
import os
import random
import signal
import sys
import threading
from pathlib import Path

from support import KIB, MIB, chain

import shmcache
from shmcache._pool.move import move
from shmcache.cli.daemon import daemon

POOL, SEED, ROUNDS, STATES, *SIZES = Path(sys.argv[1]), *map(int, sys.argv[2:])
PROMPTS = [chain(f"prompt {number}", 4) for number in range(10)]
chance = random.Random(SEED)
move._STALL_SECONDS = move._LATECOMER_SECONDS = 0


def value(key):
    return key.ljust(16) * (16 * KIB + key[-1])


def die_at(line, delay, seen):
    """`line` counts the distinct lines of the move, so that loops do not crowd out the rest."""

    def trace(frame, event, argument):
        if "/_pool/move/" not in frame.f_code.co_filename:
            return None
        seen.add((frame.f_code, frame.f_lineno))
        if len(seen) == line and delay:
            threading.Timer(delay, os.kill, (os.getpid(), signal.SIGKILL)).start()
        elif len(seen) == line:
            os.kill(os.getpid(), signal.SIGKILL)
        return trace

    sys.settrace(trace)


def run_daemon(size, line=0, delay=0):
    """Returns its first line of output, which is empty if it died first."""
    reader, writer = os.pipe()
    if not (pid := os.fork()):
        os.dup2(writer, 1)
        try:
            if line:
                die_at(line, delay, set())
            daemon(["--pool", str(POOL), "--size", f"{size}MiB", "--log-level", "error"])
        finally:
            os._exit(0)
    os.close(writer)
    with os.fdopen(reader) as output:
        first = output.readline()
    os.kill(pid, signal.SIGKILL)
    os.waitpid(pid, 0)
    return first


def fill():
    with shmcache.attach(POOL) as cache, shmcache.attach(POOL, namespace="cleared") as cleared:
        for keys in PROMPTS:
            assert cache.put_prefix(keys, map(value, keys)) == len(keys)
        assert cache.put("deleted", b"x") and cache.delete("deleted") and cleared.put("key", b"x")
        cleared.clear()
        return cache.stats().stores


def check(size, stores):
    assert [file.name for file in POOL.parent.iterdir()] == [POOL.name]
    assert POOL.stat().st_size == POOL.stat().st_blocks * 512 == size * MIB
    with shmcache.attach(POOL) as cache, shmcache.attach(POOL, namespace="cleared") as cleared:
        assert cache._pool.check()
        assert all(cache.get(key) == value(key) for keys in PROMPTS for key in keys)
        assert "deleted" not in cache and "key" not in cleared
        stats = cache.stats()
        assert (stats.stores, stats.tiers, stats.bytes.writing) == (stores, (), 0)


run_daemon(SIZES[-1])
states = collections.Counter()
for number in range(ROUNDS + 100):
    if number >= ROUNDS and len(states) >= STATES:
        break
    size, stores = SIZES[number % len(SIZES)], fill()
    for _ in range(chance.choice([1, 1, 2])):  # The daemon that takes over may be killed too.
        run_daemon(size, chance.randrange(1, 330), chance.choice([0, 0, chance.random() / 200]))
        states[" ".join(sorted(file.suffix for file in POOL.parent.glob(".*")))] += 1
    assert "ready" in run_daemon(size)
    check(size, stores)
print(sorted(states))
