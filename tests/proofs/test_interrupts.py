"""Ctrl-C, or a signal handler that uses the cache, harms nothing at any bytecode of any call."""

import contextlib
import dis
import fcntl
import gc
import os
import signal
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
from daemons import Daemon
from interrupts import bytecodes_of, describe, run_with_handler
from support import KIB, eventually

import shmcache
from shmcache import CacheClosed, PutResult, ShmCacheError
from shmcache._pool import prefault

VALUE = np.arange(KIB, dtype=np.uint16)
STRIDED = np.repeat(VALUE, 2)[::2]
OLD, NEW = ["old/0", "old/1" * 10], ["new/0", "new/1" * 10]


def read_pinned(cache):
    with cache.pin(OLD[0], timeout=60) as pin:
        pin.renew()
        assert pin.numpy().shape == pin.shape
        pin.release()


def write_in_place(cache, end=None):
    with cache.reserve(NEW[0], VALUE.nbytes, parent=OLD[0], dtype="uint16") as reservation:
        reservation.data[:] = VALUE.tobytes()
        if end:
            end(reservation)


def read_into_the_wrong_size(cache):
    with contextlib.suppress(ValueError):
        cache.get_into(OLD[0], bytearray(1))


CALLS = {
    "in": lambda cache: OLD[1] in cache,
    "lookup": lambda cache: cache.lookup(OLD),
    "pin": read_pinned,
    "get": lambda cache: cache.get(OLD[0]),
    "get_into": lambda cache: cache.get_into(OLD[0], np.empty(2 * KIB, np.uint16)[::2]),
    "get_into, wrong size": read_into_the_wrong_size,
    "get_prefix": lambda cache: cache.get_prefix(OLD, np.empty((2, KIB), np.uint16)),
    "get_prefix, generator": lambda cache: cache.get_prefix(OLD, (VALUE.copy() for _ in OLD)),
    "prefetch": lambda cache: cache.prefetch(OLD),
    "put": lambda cache: cache.put(NEW[1], VALUE, parent=OLD[1]),
    "put, in parts": lambda cache: cache.put(NEW[0], [STRIDED[:5], VALUE[5:]]),
    "put_prefix": lambda cache: cache.put_prefix(NEW, [VALUE, STRIDED]),
    "put_prefix, generator": lambda cache: cache.put_prefix(NEW, (VALUE for _ in NEW)),
    "begin_prefix": lambda cache: cache.begin_prefix(OLD),
    "end_prefix": lambda cache: cache.end_prefix(NEW, [VALUE], finish_reason="stop"),
    "reserve": write_in_place,
    "commit": lambda cache: write_in_place(cache, shmcache.Reservation.commit),
    "abort": lambda cache: write_in_place(cache, shmcache.Reservation.abort),
    "delete": lambda cache: cache.delete(OLD[1]),
    "clear": lambda cache: cache.clear(),
    "describe": lambda cache: cache.describe({"model": "name"}),
    "replaced": lambda cache: (cache.replaced(), cache.closed, cache.epoch, repr(cache)),
    "stats": lambda cache: cache.stats(),
}


@pytest.fixture(autouse=True)
def no_collection_and_no_swallowed_error(monkeypatch):
    """Nothing may wait for the collector to be freed, and no finalizer may lose an interrupt."""
    swallowed = []
    monkeypatch.setattr(
        sys, "unraisablehook", lambda error: swallowed.append(repr(error.exc_value))
    )
    gc.disable()
    yield
    gc.enable()
    assert not swallowed


def interrupt():
    raise KeyboardInterrupt


def at_each_bytecode(call, check, *, handler=interrupt, expected=KeyboardInterrupt, before=None):
    """`check` runs after every attempt, and must make things ready for the next one."""
    bytecodes = bytecodes_of(call)
    assert bytecodes
    check()
    for bytecode in bytecodes:
        try:
            try:
                run_with_handler(call, bytecode, handler)
            except expected:
                if before:
                    before()
            check()
        except Exception as error:
            raise AssertionError(f"after a signal at {describe(bytecode)}") from error


def resources_of(pool_name):
    """This process's descriptors, and the number of its mappings of the pool.

    A thread of an earlier test may still close a descriptor, so only a gain is a fault.
    """
    return descriptors() | {Path("/proc/self/maps").read_text().count(pool_name)}


def descriptors():
    links = list(Path("/proc/self/fd").iterdir())
    return {(link.name, os.path.realpath(link)) for link in links if link.is_symlink()}


def check_and_refill(cache, clients=1):
    stats = cache.stats()
    assert (stats.bytes.pinned, stats.bytes.writing) == (0, 0)
    assert [(client.pins, client.writing_bytes) for client in stats.clients] == [(0, 0)] * clients
    assert all(cache.get(key) in (None, VALUE.tobytes()) for key in OLD + NEW)
    cache._pool.check()
    for key in NEW:
        cache.delete(key)
        assert cache.put(key, VALUE) is PutResult.STORED
        assert cache.delete(key)
    assert cache.put_prefix(OLD, [VALUE, VALUE]) == 2


@pytest.fixture
def cache(pool_name):
    with shmcache.create(pool_name, size="16MiB", min_chunk="256KiB", pin_timeout=600) as cache:
        check_and_refill(cache)
        yield cache


@pytest.mark.parametrize("name", CALLS)
def test_interrupted_call_leaks_nothing_and_the_next_one_works(cache, pool_name, name):
    resources = resources_of(pool_name)
    at_each_bytecode(lambda: CALLS[name](cache), lambda: check_and_refill(cache))
    assert resources_of(pool_name) <= resources


def test_interrupted_reserve_frees_the_key_even_while_its_traceback_is_kept(cache):
    def reserve():
        cache.reserve(NEW[0], KIB)

    for code, offset in bytecodes_of(reserve):
        with pytest.raises(KeyboardInterrupt) as kept:
            run_with_handler(reserve, (code, offset), interrupt)
        # No `except` block covers a return, but a real signal is never handled there either.
        if dis.opname[code.co_code[offset]] != "RETURN_VALUE":
            assert cache.stats().bytes.writing == 0, describe((code, offset))
        del kept


@pytest.mark.parametrize("name", ["pin", "put, in parts", "commit"])
def test_handler_may_close_the_cache_during_a_call(cache, pool_name, name):
    resources = resources_of(pool_name)
    clients = [shmcache.attach(pool_name)]

    def check():
        clients.pop().close()
        check_and_refill(cache)
        assert descriptors() <= resources
        clients.append(shmcache.attach(pool_name))

    # ShmCacheError covers both CacheClosed and a reservation that the close has ended.
    options = {"handler": lambda: clients[0].close(), "expected": ShmCacheError}
    at_each_bytecode(lambda: CALLS[name](clients[0]), check, **options)
    clients[0].close()
    assert resources_of(pool_name) <= resources


@pytest.mark.parametrize("handler", ["interrupt", "close"])
def test_close_can_be_interrupted_and_called_again(cache, pool_name, handler):
    resources, held = resources_of(pool_name), []

    def attach_and_reserve():
        client = shmcache.attach(pool_name)
        held[:] = client, client.reserve(NEW[0], KIB)

    def check():
        held[0].close()
        assert not held[1].commit()
        with pytest.raises(CacheClosed):
            held[0].get(OLD[0])
        check_and_refill(cache)
        assert descriptors() <= resources
        attach_and_reserve()

    def close():
        held[0].close()

    attach_and_reserve()
    at_each_bytecode(close, check, handler=close if handler == "close" else interrupt)
    close()


@pytest.mark.parametrize("form", ["{}", "/dev/shm/shmcache.{}"])
def test_interrupted_attach_leaks_no_client_and_no_descriptor(cache, pool_name, form):
    resources = resources_of(pool_name)

    def check():
        assert descriptors() <= resources
        assert len(cache.stats().clients) == 1

    at_each_bytecode(lambda: shmcache.attach(form.format(pool_name)), check)
    assert resources_of(pool_name) <= resources
    assert cache.stats().dead_clients == 0


def test_interrupted_create_and_destroy_leave_a_whole_pool_or_none(pool_name):
    resources, path = resources_of(pool_name), Path(f"/dev/shm/shmcache.{pool_name}")

    def create_and_destroy():
        shmcache.create(pool_name, size="16MiB", min_chunk="1MiB")
        shmcache.destroy(pool_name)

    def check_that_a_rival_need_not_wait():
        """This runs while the traceback still holds the interrupted frames and their variables."""
        with contextlib.suppress(FileNotFoundError), path.open() as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)

    def check():
        eventually(lambda: descriptors() <= resources)  # a thread may be just ending
        if path.exists() and path.stat().st_size:
            with shmcache.attach(pool_name) as cache:
                assert cache.put("key", b"value")
        shmcache.destroy(pool_name)

    at_each_bytecode(create_and_destroy, check, before=check_that_a_rival_need_not_wait)
    assert resources_of(pool_name) <= resources


def test_a_thread_that_outlasts_two_interrupts_writes_to_no_other_file(
    pool_name, tmp_path, monkeypatch
):
    real, resources, main = prefault.lib, resources_of(pool_name), threading.get_ident()
    interrupts, given_up, results = [], threading.Event(), []

    class Slow:
        def __getattr__(self, name):
            return getattr(real, name)

        def shmc_populate(self, *arguments):
            while not given_up.wait(0.05):
                signal.pthread_kill(main, signal.SIGUSR1)
            results.append(real.shmc_populate(*arguments))
            return results[-1]

    def handler(*_):
        if len(interrupts) < 2:
            interrupts.append(1)
            interrupt()

    monkeypatch.setattr(prefault, "lib", Slow())
    before = signal.signal(signal.SIGUSR1, handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            shmcache.create(pool_name, size="16MiB")
        interrupts += [1, 1]
        with contextlib.ExitStack() as stack:
            files = [stack.enter_context((tmp_path / str(i)).open("w")) for i in range(4)]
            given_up.set()
            eventually(lambda: results)
            assert [os.fstat(file.fileno()).st_size for file in files] == [0] * 4
    finally:
        given_up.set()
        signal.signal(signal.SIGUSR1, before)
    eventually(lambda: resources_of(pool_name) <= resources)


def test_interrupted_prefetch_from_disk_leaves_later_ones_working(pool_name, tmp_path):
    with (
        Daemon(pool_name, "--disk", tmp_path, "--disk-size", "64MiB", size="16MiB"),
        shmcache.attach(pool_name) as cache,
    ):
        resources = resources_of(pool_name)

        def check():
            assert cache.prefetch(["absent"], timeout=600).result(60) == 0

        at_each_bytecode(lambda: cache.prefetch(["absent"], timeout=600), check)
        assert resources_of(pool_name) <= resources
