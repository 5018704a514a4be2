"""What is cleared or deleted leaves no byte in the pool's file, and nothing else is harmed."""

import contextlib
import random
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from compatibility import released
from daemons import Daemon, invoke
from support import KIB, MIB, eventually

import shmcache
from shmcache._pool import erasure
from shmcache._pool.native import lib

SECRET, KEPT = b"<secret>", b"<public>"


def traces(pool_name, marker=SECRET):
    return Path(f"/dev/shm/shmcache.{pool_name}").read_bytes().count(marker)


def fill(cache, marker, count=20, nbytes=100_000):
    values = {f"{len(marker)}/{i}": marker * (nbytes // len(marker)) for i in range(count)}
    assert all(cache.put(key, value) for key, value in values.items())
    return values


def assert_is_erased_soon(cache, pool_name):
    eventually(lambda: not cache.stats().unerased_bytes)
    assert traces(pool_name) == 0


@pytest.fixture(params=["daemon", "no daemon"])
def pair(request, pool_name):
    """A client whose values are secret, and one in another namespace."""
    with (
        Daemon(pool_name, size="16MiB") if request.param == "daemon" else contextlib.nullcontext(),
        shmcache.create(pool_name, size="16MiB", namespace="secret") as cache,
        shmcache.attach(pool_name, namespace="public") as other,
    ):
        yield cache, other
        cache._pool.check()


@pytest.mark.parametrize("how", ["clear", "delete", "command"])
def test_values_are_zeroed_and_their_neighbours_stay(pair, pool_name, how):
    cache, other = pair
    kept, secrets = fill(other, KEPT), fill(cache, SECRET)
    kept |= fill(other, KEPT * 2)
    assert traces(pool_name) and not cache.stats().unerased_bytes
    if how == "clear":
        cache.clear()
    elif how == "delete":
        assert all(cache.delete(key) for key in secrets)
    else:
        assert invoke("clear", "--pool", pool_name, "--namespace", "secret").exit_code == 0
    assert_is_erased_soon(cache, pool_name)
    assert {key: other.get(key) for key in kept} == kept


def test_copies_that_eviction_left_in_gaps_and_padding_are_zeroed(pair, pool_name):
    cache, other = pair
    fill(cache, SECRET, 100, 512 * KIB)
    while cache.stats().namespaces[0].chunks:
        assert other.put(random.randbytes(8), KEPT * 20_000)
    assert traces(pool_name), "every chunk was evicted, but some of their bytes are still there"
    cache.clear()
    assert_is_erased_soon(cache, pool_name)


def test_pinned_value_stays_whole_until_its_release_and_is_then_zeroed(pair, pool_name):
    cache, _ = pair
    key, value = fill(cache, SECRET).popitem()
    with cache.pin(key) as pin:
        cache.clear()
        eventually(lambda: traces(pool_name) == value.count(SECRET))
        assert pin.data == value
        assert cache.stats().unerased_bytes >= len(value)
        assert "Left to erase: up to" in invoke("stats", "--pool", pool_name).output
    assert_is_erased_soon(cache, pool_name)
    assert "Left to erase" not in invoke("stats", "--pool", pool_name).output


def test_what_a_writer_adds_after_the_clear_is_zeroed_too(pair, pool_name):
    cache, _ = pair
    reservation = cache.reserve("late", 80_000)
    cache.clear()
    reservation.data[:] = SECRET * 10_000
    assert not reservation.commit()
    del reservation
    assert_is_erased_soon(cache, pool_name)


def test_erasure_that_was_cut_off_is_finished_by_the_next_daemon(cache, pool_name):
    fill(cache, SECRET, 40, MIB)
    lib.shmc_clear(cache._client)
    assert cache.stats().unerased_bytes >= 40 * MIB
    begun = erasure.ErasurePass(cache._pool.handle, cache._client)
    assert not any(begun.run(0) for _ in range(3))
    assert 0 < traces(pool_name) * len(SECRET) <= cache.stats().unerased_bytes < 40 * MIB
    with Daemon(pool_name):
        assert_is_erased_soon(cache, pool_name)


def test_clear_leaves_the_work_to_a_daemon_even_if_that_is_stopped_and_killed(cache, pool_name):
    with Daemon(pool_name) as daemon:
        fill(cache, SECRET)
        daemon.process.send_signal(signal.SIGSTOP)
        cache.clear()
        assert traces(pool_name) and cache.stats().unerased_bytes
        daemon.kill()
    with Daemon(pool_name):
        assert_is_erased_soon(cache, pool_name)


def test_program_that_clears_and_exits_with_no_daemon_has_erased(cache, pool_name):
    fill(cache, SECRET, 50, MIB)
    code = (
        "import sys, shmcache, shmcache._pool.mapping as m; m._CLEAR_SECONDS = 0;"
        "c = shmcache.attach(sys.argv[1]); c.clear(); c.close()"
    )
    subprocess.run([sys.executable, "-c", code, pool_name], check=True, timeout=60)
    assert traces(pool_name) == 0


def test_delete_in_a_clean_pool_visits_only_its_own_part(cache):
    fill(cache, SECRET, 40, MIB)
    cache.clear()
    eventually(lambda: not cache.stats().unerased_bytes)
    cache.put("key", SECRET)
    lib.shmc_delete(cache._client, b"key", 3)
    assert 0 < cache.stats().unerased_bytes <= 64 * KIB


def fill_and_clear(pool, clears):
    with shmcache.attach(pool) as cache:
        assert all(cache.put(f"{i}", b"<secret>" * 50_000) for i in range(300))
        if clears:
            cache.clear()


@pytest.mark.parametrize("cleared_by", ["the release", "today's client"])
def test_what_a_client_of_the_release_freed_is_zeroed(cache, pool_name, cleared_by):
    with Daemon(pool_name):
        released.call(fill_and_clear, pool_name, cleared_by == "the release")
        if cleared_by != "the release":
            cache.clear()
        assert_is_erased_soon(cache, pool_name)


def test_client_erases_beside_a_daemon_of_the_release(cache, pool_name):
    with Daemon(pool_name, prefix=released.prefix()):
        fill(cache, SECRET)
        cache.clear()
        assert_is_erased_soon(cache, pool_name)


def test_erasure_under_traffic_harms_no_value(pair, pool_name):
    cache, other = pair
    stop, wrong = threading.Event(), []

    def store_and_read():
        rng = random.Random(0)
        while not stop.is_set():
            words = rng.choice([1, 700, 9_000, 150_000]) + rng.randrange(20)
            if other.get(f"{words}") not in (None, KEPT * words):
                wrong.append(words)
            other.put(f"{words}", KEPT * words)

    traffic = threading.Thread(target=store_and_read)
    traffic.start()
    try:
        for _ in range(4):
            fill(cache, SECRET, 30, 300_000)
            cache.clear()
            eventually(lambda: not cache.stats().unerased_bytes)
    finally:
        stop.set()
        traffic.join()
    assert_is_erased_soon(cache, pool_name)
    assert not wrong
