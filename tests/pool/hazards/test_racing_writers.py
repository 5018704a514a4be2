"""Many writers of one key make one copy."""

from actors import CHUNK

import shmcache
from shmcache import PutResult

WRITERS, KEYS = 8, 200


def racer(pool, number):
    cache = shmcache.attach(pool)
    value = bytes([number]) * CHUNK
    yield
    for key in range(KEYS):
        while (result := cache.put(str(key), value)) is PutResult.BUSY:
            pass
        yield result


def test_eight_writers_race_on_one_key_and_leave_one_copy(small_pool, pool_name, spawn):
    cache = small_pool()
    racers = [spawn(racer, pool_name, number) for number in range(WRITERS)]
    for client in racers:
        client.step()
    for key in range(KEYS):
        for client in racers:
            client.begin_step()
        results = [client.finish_step() for client in racers]
        assert results.count(PutResult.EXISTS) == WRITERS - 1
        assert cache.get(str(key)) == bytes([results.index(PutResult.STORED)]) * CHUNK
    stats = cache.stats()
    assert (stats.chunks, stats.stores, stats.evictions) == (KEYS, KEYS, 0)
    assert stats.bytes.free == stats.capacity_bytes - KEYS * CHUNK


def store_and_delete(pool, key):
    cache = shmcache.attach(pool)
    yield
    for _ in range(20_000):
        cache.put(key, b"value")
        cache.delete(key)
    yield


def test_the_sweep_of_one_store_spares_what_another_commits_meanwhile(small_pool, pool_name, spawn):
    """With so few entries in use, every sweep looks at the other writer's reservation."""
    cache = small_pool()
    racers = [spawn(store_and_delete, pool_name, key) for key in "abc"]
    for client in racers:
        client.step()
    for client in racers:
        client.begin_step()
    for client in racers:
        client.finish_step()
    assert cache.stats().evictions == 0
