"""An unexpected exception at any call in the tiers' threads costs misses, and nothing else."""

import contextlib
import logging
import sys
import threading
import time
from inspect import CO_GENERATOR
from pathlib import Path

import pytest
from tier_nodes import KIB, MIB, noise, prefix
from tier_servers import eventually

import shmcache
from shmcache._pool.native import lib
from shmcache._tiers import hits, service, writer
from shmcache._tiers.disk.record_file import RecordFile

PACKAGE = Path(shmcache.__file__).parent
TIER_CODE = str(PACKAGE / "_tiers"), str(PACKAGE / "_pool" / "tier")
# These are the outermost guard of each thread. Giving up a lock cannot fail either.
GUARDS = ("_loop", "_attempt", "_close")
INFALLIBLE = ("__exit__", "release")
# The first is a client's. The second is a part of the start, which an exception rightly ends.
OTHER_THREADS = ("shmcache-prefetch", "shmcache-disk-open")


class Injected(Exception):
    pass


class Injector:
    """Raises once, at the first call that the tiers make from a place where it has not raised yet.

    Python drops a thread's profile function once that has raised, so each round needs new threads.
    """

    def __init__(self):
        self.tried, self.fired, self._armed = set(), None, threading.Lock()
        self._armed.acquire()

    def arm(self):
        self.fired = None
        self._armed.release()

    def disarm(self):
        self._armed.acquire(blocking=False)

    def __call__(self, frame, event, function):
        caller = frame if event == "c_call" else frame.f_back if event == "call" else None
        if self._armed.locked():
            sys.setprofile(None)  # The rest of the round runs at full speed.
        if caller is None or self._armed.locked():
            return
        code, name = caller.f_code, function.__name__ if function else frame.f_code.co_name
        if not code.co_filename.startswith(TIER_CODE) or code.co_name in GUARDS:
            return
        is_lock = function and name in INFALLIBLE and "lock" in repr(function).lower()
        # Resuming a generator is reported as a call too, and so is closing one that was dropped.
        if is_lock or (
            event == "call" and (name == "__exit__" or frame.f_code.co_flags & CO_GENERATOR)
        ):
            return
        # The collector calls these, and pytest would keep their error with every caller's frame.
        if event == "call" and "weakref" in frame.f_code.co_filename:
            return
        place = code.co_filename, caller.f_lineno, name
        in_daemon = threading.current_thread().name not in OTHER_THREADS
        if in_daemon and place not in self.tried and self._armed.acquire(blocking=False):
            self.tried.add(place)
            self.fired = place
            raise Injected(place)


@pytest.fixture
def injector(monkeypatch, caplog):
    caplog.set_level(logging.CRITICAL)  # A kept traceback would keep its reservation.
    for module, name in ((service, "_AFTER_FAULT_SECONDS"), (hits, "_PAUSE_RATIO")):
        monkeypatch.setattr(module, name, 0)
    monkeypatch.setattr(service, "_WRITER_IDLE_SECONDS", 0.002)
    monkeypatch.setattr(service, "_READERS", dict.fromkeys(service._READERS, 1))
    monkeypatch.setattr(writer, "_RETRY_SECONDS", 0.01)
    monkeypatch.setattr(writer, "_REMEMBERED", 1024)
    injector = Injector()
    threading.setprofile(injector)
    yield injector
    threading.setprofile(None)


@pytest.mark.parametrize("tier", ["disk", "remote"])
def test_exception_at_any_call_gives_no_wrong_byte_and_leaks_nothing(
    boot, serve, tmp_path, injector, tier
):
    settings = {"disk": tmp_path, "disk_size": MIB} if tier == "disk" else {"remote": serve().url}
    node = boot(size=16 * MIB, **settings)
    cache, client = node.cache, node.cache._client
    bystanders = {f"bystander-{i}": noise(i, 16 * KIB) for i in range(4)}

    def round_trip(seed, timeout):
        keys, values = prefix(seed, 3, 16 * KIB)
        assert cache.put_prefix(keys, values) == 3
        node.drain()
        for key in keys:  # This takes them from the pool, and tells no tier.
            lib.shmc_delete(client, key, len(key))
        found = cache.prefetch(keys, timeout=timeout).result()
        # These take the place of any reservation that was given up.
        for key, value in bystanders.items():
            assert cache.put(f"{key}-{seed}", value)
        assert [cache.get(key) for key in keys[:found]] == values[:found]
        assert all(cache.get(key) in (None, value) for key, value in zip(keys, values, strict=True))
        cache.lookup(keys)
        cache.delete(keys[-1])
        return found

    def is_idle():
        held = cache.stats().as_dict()
        return not (held["bytes"]["pinned"] or held["bytes"]["writing"] or held["clients"][1:])

    quiet_rounds, seed = 0, 0
    while quiet_rounds < 3:
        seed += 2
        node.stop()
        injector.arm()
        try:
            node.start()
        except Injected:  # The start waits for the drive's threads, and passes their errors on.
            node.start()
        round_trip(seed, timeout=2)
        injector.disarm()
        quiet_rounds = 0 if injector.fired else quiet_rounds + 1
        with _naming(injector):
            attempts = iter(range(seed + 1, sys.maxsize, 100_000))
            eventually(lambda: round_trip(next(attempts), timeout=20) == 3)  # noqa: B023
            eventually(is_idle)
            assert all(thread.is_alive() for thread in node._running._threads)
            for key, value in bystanders.items():
                assert cache.get(f"{key}-{seed}") == value
    cache._pool.check()
    assert len(injector.tried) > 200


@contextlib.contextmanager
def _naming(injector):
    try:
        yield
    except AssertionError as error:
        raise AssertionError(f"after an exception at {injector.fired}") from error


def test_failed_read_frees_no_bytes_that_another_read_still_writes(boot, tmp_path, monkeypatch):
    node = boot(disk=tmp_path, size=16 * MIB)
    keys, values = prefix(1, 4, MIB)
    node.store(keys, values)
    cache, read_value = node.reboot().cache, RecordFile.read_value
    failed, go = threading.Event(), threading.Event()

    def fail_the_first_and_delay_the_others(file, header, value):
        if header.key[1:] == keys[0]:
            time.sleep(0.1)
            failed.set()
            raise Injected
        go.wait(60)
        read_value(file, header, value)

    monkeypatch.setattr(RecordFile, "read_value", fail_the_first_and_delay_the_others)
    future = cache.prefetch(keys, timeout=0.5)
    assert failed.wait(30) and future.result() == 0
    others = {f"other-{i}": noise(i, MIB) for i in range(20)}
    for key, value in others.items():
        cache.put(key, value)
    go.set()
    node.stop()
    assert all(cache.get(key) in (None, value) for key, value in others.items())
    assert sum(key in cache for key in others) > 8
