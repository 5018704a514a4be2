"""Recurrent states of tens of megabytes share a pool with small chunks, some of which must stay."""

import random
import subprocess

import pytest
from compatibility import released
from stand_in import stand_in_pool
from support import KIB, MIB, chain
from traffic import claim, new_prompt, stranded

import shmcache
from shmcache import PutResult

SMALL = 64 * KIB


def payload(key, nbytes=SMALL):
    return random.Random(key).randbytes(nbytes)


def fill_and_lease(cache, every):
    """Fill the pool with small chunks, and lease them at even intervals. Returns those."""
    keys = chain("small", cache.stats().capacity_bytes // SMALL)
    for position, key in enumerate(keys):
        if position % every:
            claim(cache, [key], SMALL)
        else:
            assert cache.put(key, payload(key))
            assert cache.lookup([key], lease=600) == 1
    return keys[::every]


@pytest.mark.parametrize(("megabytes", "every"), [(8, 100), (150, 100), (8, 4)])
def test_states_win_most_of_a_pool_whose_small_chunks_are_leased_here_and_there(megabytes, every):
    capacity = 4 * megabytes * MIB
    with stand_in_pool(capacity // 4096) as cache:
        leased = fill_and_lease(cache, every)
        states = chain("state", 16)
        for key in states:
            claim(cache, [key], megabytes * MIB)
        assert sum(key in cache for key in states) >= int(4 * (1 - 1 / every)) - (every < 10)
        assert cache.stats().bytes.pinned == len(leased) * SMALL
        assert all(cache.get(key) == payload(key) for key in leased)

        prompts = [new_prompt(20) for _ in range(2 * capacity // SMALL // 20)]
        for keys in prompts:
            claim(cache, keys, SMALL)
        assert sum(key in cache for key in states) == 0
        cache._pool.check()


def test_state_fits_between_the_scattered_chunks_of_its_own_prompt():
    with stand_in_pool(1000) as cache:
        keys = new_prompt(20)
        for position, key in enumerate(keys):
            parent = keys[position - 1] if position else None
            assert cache.put(key, payload(key, 4096), parent=parent)
            claim(cache, new_prompt(49), 4096)
        assert cache.put("state", bytes(200 * 4096), parent=keys[-1])
        assert [cache.get(key) for key in keys] == [payload(key, 4096) for key in keys]
        # The moved chunks are still linked, so the prompt is evicted from its end.
        cache.delete("state")
        whole_pool = new_prompt(1000)
        for position in range(1000):
            cache.put_prefix(whole_pool, [b""], start=position)
            assert not stranded(cache, [keys])
        assert cache.lookup(keys) == 0
        cache._pool.check()


def test_chunk_that_moves_by_less_than_its_size_keeps_its_bytes():
    with stand_in_pool(16) as cache:
        for key, pages in (("before", 1), ("kept", 4), ("after", 11)):
            assert cache.put(key, payload(key, pages * 4096))
        cache.lookup(["kept"], lease=600)
        assert cache.put("large", bytes(12 * 4096))
        assert cache.get("kept") == payload("kept", 4 * 4096)
        cache._pool.check()


def test_pinned_chunk_stays_in_place_until_it_is_released():
    with stand_in_pool(9) as cache:
        for key in chain("small", 9):
            cache.put(key, payload(key, 4096))
        cache.lookup([b"small/4"], lease=600)
        with cache.pin(b"small/4") as pin:
            assert cache.put("large", bytes(8 * 4096)) is PutResult.FULL
            assert pin.data == payload(b"small/4", 4096)
        assert cache.put("large", bytes(8 * 4096)) is PutResult.STORED
        assert cache.get(b"small/4") == payload(b"small/4", 4096)
        assert cache.delete(b"small/4")


READER = """
import random, select, sys, shmcache
cache = shmcache.attach(sys.argv[1])
wanted = {key: random.Random(key.encode()).randbytes(65536) for key in sys.argv[2:]}
print(flush=True)
while not select.select([sys.stdin], [], [], 0)[0]:
    assert all(cache.get(key) in (None, value) for key, value in wanted.items())
assert all(cache.get(key) == value for key, value in wanted.items())
cache._pool.check()
"""


def test_released_reader_gets_no_wrong_byte_from_chunks_that_move(pool_name):
    with shmcache.create(pool_name, size="32MiB", pin_timeout=600) as cache:
        leased = [key.decode() for key in fill_and_lease(cache, 20)]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with released.start(READER, pool_name, *leased, **pipes) as reader:
            reader.stdout.readline()
            results = [cache.put(f"{n}", b"\xee" * ((2 + n % 5) * MIB)) for n in range(40)]
        assert reader.returncode == 0
        assert results.count(PutResult.STORED) > 20
