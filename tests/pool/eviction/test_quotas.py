"""A namespace over its quota pays for its own stores."""

import pytest
from daemons import Daemon
from support import KIB, MIB
from traffic import claim, new_prompt

import shmcache
from shmcache import PutResult


def usage(cache, namespace):
    return next(space for space in cache.stats().namespaces if space.name == namespace)


def test_streaming_namespace_evicts_its_own_chunks_and_keeps_storing(pool_name):
    with (
        Daemon(pool_name, "--quota", "batch/*=32MiB", size="70MiB"),
        shmcache.attach(pool_name, namespace="chat/1a2b") as chat,
        shmcache.attach(pool_name, namespace="batch/3c4d") as batch,
    ):
        hot = [new_prompt(10) for _ in range(22)]
        for keys in hot:
            claim(chat, keys, 128 * KIB)
        for _ in range(10 * 64 * MIB // (10 * 200 * KIB)):
            claim(batch, keys := new_prompt(10), 200 * KIB)
            assert batch.lookup(keys) == 10
        assert 31 * MIB < usage(batch, "batch/3c4d").bytes <= 32 * MIB
        assert all(chat.lookup(keys) == 10 for keys in hot)
        assert usage(chat, "chat/1a2b").quota_bytes is None
        chat._pool.check()


@pytest.fixture
def limited(cache):
    cache._pool.set_quotas({"def*": MIB})
    return cache


def test_chunk_larger_than_the_quota_is_refused_and_evicts_nothing(limited):
    assert limited.put("small", b"x")
    assert limited.put("large", bytes(2 * MIB)) is PutResult.QUOTA
    assert "small" in limited
    assert limited.stats().refused.quota == 1


def test_quota_full_of_pins_refuses_until_one_is_released(limited):
    for name in "abcd":
        limited.put(name, bytes(256 * KIB))
    pins = [limited.pin(name) for name in "abcd"]
    assert limited.put("e", bytes(256 * KIB)) is PutResult.QUOTA
    pins[2].release()
    assert limited.put("e", bytes(256 * KIB)) is PutResult.STORED
    assert [name in limited for name in "abcd"] == [True, True, False, True]


def test_lowered_quota_is_reached_without_refusing_a_store(cache):
    for _ in range(20):
        claim(cache, new_prompt(10), 128 * KIB)
    cache._pool.set_quotas({"default": 4 * MIB})
    for _ in range(20):
        claim(cache, new_prompt(10), 128 * KIB)
    assert usage(cache, "default").bytes <= 4 * MIB
