"""Kills a daemon in the middle of making its pool and starts it again, many times over.

Each daemon is forked from this process, which saves it the time to import.
"""

import os
import random
import signal
import sys

from support import MIB, eventually

import shmcache
from shmcache.cli.daemon import daemon

POOL, SIZE, ROUNDS = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])


def start():
    reader, writer = os.pipe()
    if not (pid := os.fork()):
        os.dup2(writer, 1)
        try:
            daemon(["--pool", POOL, "--size", str(SIZE), "--rm", "--log-level", "error"])
        finally:
            os._exit(0)
    os.close(writer)
    return pid, os.fdopen(reader)


def allocated():
    return os.stat(POOL).st_blocks * 512 if os.path.exists(POOL) else 0


def kill_part_way(enough):
    """True if the pool was left unfinished."""
    pid, _ = start()
    while allocated() < enough:
        assert os.waitpid(pid, os.WNOHANG) == (0, 0), "the daemon ended by itself"
    os.kill(pid, signal.SIGKILL)
    os.waitpid(pid, 0)
    try:
        shmcache.attach(POOL).close()
    except shmcache.PoolNotFound:
        return True
    return False


chance, unfinished = random.Random(9), 0
while unfinished < ROUNDS:
    unfinished += kill_part_way(chance.randrange(SIZE // 4, SIZE - 4 * MIB))
    pid, output = start()
    try:
        assert "ready" in output.readline()
        with shmcache.attach(POOL) as cache:
            assert cache.put("key", b"value")
            cache._pool.check()
        del cache
    finally:
        os.kill(pid, signal.SIGTERM)
        os.waitpid(pid, 0)
    eventually(lambda: not allocated())
print(unfinished)
