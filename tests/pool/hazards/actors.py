"""Clients in other processes, moved on one step at a time, and payloads that check themselves."""

import hashlib
import multiprocessing
import os
import signal
import traceback
from pathlib import Path

from support import KIB, eventually

import shmcache

CHUNK = 64 * KIB
PATIENCE = 60.0

# The fork server needs sockets, which the small kernel of `make test-arm64-kernel` lacks.
_context = multiprocessing.get_context("forkserver" if os.path.exists("/proc/net") else "fork")
_context.set_forkserver_preload(["shmcache", "pytest"])


def payload(key, nbytes=CHUNK):
    """Bytes that no other key has."""
    return hashlib.sha256(key.encode()).digest() * (nbytes // 32)


def store(cache, key, nbytes=CHUNK, **options):
    """Put, until the answer is not BUSY: on a loaded machine any process may stall."""

    def answer():
        result = cache.put(key, payload(key, nbytes), **options)
        return [] if result is shmcache.PutResult.BUSY else [result]

    return eventually(answer, PATIENCE)[0]


def turn_over(cache, name="filler", times=3):
    """Store and read several pools' worth of new chunks. Returns their keys."""
    keys = [f"{name}/{i}" for i in range(times * cache.stats().capacity_bytes // CHUNK)]
    for key in keys:
        assert store(cache, key) is shmcache.PutResult.STORED
        assert cache.get(key) == payload(key)
    return keys


def evict_everything(cache):
    """Ask for the whole pool. True if nothing was held, and then it is empty."""
    try:
        cache.reserve("the whole pool", cache.stats().capacity_bytes).abort()
    except shmcache.PutRefused:
        return False
    return True


def process_state(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]
    except (FileNotFoundError, ProcessLookupError):
        return None


def _play(orders, answers, script, arguments):
    try:
        steps = script(*arguments)
        while orders.recv():
            answers.send((next(steps, None), None))
    except EOFError:
        os._exit(1)
    except BaseException:
        answers.send((None, traceback.format_exc()))


class Actor:
    """Runs a generator function in a process of its own. Each step goes to its next `yield`."""

    def __init__(self, script, *arguments):
        orders, self._orders = _context.Pipe(duplex=False)
        self._answers, answers = _context.Pipe(duplex=False)
        self._process = _context.Process(target=_play, args=(orders, answers, script, arguments))
        self._process.start()
        orders.close()
        answers.close()
        self.pid = self._process.pid

    def begin_step(self):
        self._orders.send(True)

    def finish_step(self):
        assert self._answers.poll(PATIENCE), "the actor hangs"
        value, error = self._answers.recv()
        assert error is None, error
        return value

    def step(self):
        self.begin_step()
        return self.finish_step()

    def stop(self):
        os.kill(self.pid, signal.SIGSTOP)
        eventually(lambda: process_state(self.pid) == "T", PATIENCE)

    def resume(self):
        os.kill(self.pid, signal.SIGCONT)

    def kill(self):
        self._process.kill()
        self._process.join()

    def wait_for_exit(self):
        eventually(lambda: self._process.exitcode is not None, PATIENCE)
        return self._process.exitcode
