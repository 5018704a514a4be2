"""What engines report about their devices, requests and clears, as stats show it."""

import os

import pytest
from support import MIB, as_engine, chain

import shmcache
from shmcache._daemon.maintenance import ClearLog
from shmcache._diagnostics.health import symptoms
from shmcache._pool.reports import note_device
from shmcache._pool.stats import TokenStats


@pytest.mark.parametrize("method", ["host", "batch", "kernel", "torch", "none", "12345678"])
def test_copy_method_is_shown_and_a_slow_one_is_a_symptom(cache, method):
    note_device(cache._client, MIB, 0, method)
    assert [client.copy_method for client in cache.stats().clients] == [method]
    topics = [symptom.topic for symptom in symptoms(cache.stats())]
    assert topics == (["GPU copies"] if method in ("torch", "none") else [])


def test_copy_method_does_not_pass_to_the_next_client_of_the_slot(cache, pool_name):
    with shmcache.attach(pool_name) as first:
        note_device(first._client, MIB, 0, "torch")
    with shmcache.attach(pool_name):
        assert [client.copy_method for client in cache.stats().clients] == [None, None]


def test_client_with_no_namespace_is_listed_once_it_has_a_copy_method(cache):
    worker = cache._pool.new_client(None, "worker")
    assert len(cache.stats().clients) == 1
    note_device(worker, 0, 0, "none")
    listed = cache.stats().clients[1]
    assert (listed.name, listed.namespace, listed.copy_method) == ("worker", "", "none")


def test_tokens_add_up_for_the_pool_and_for_each_namespace(cache, pool_name):
    as_engine(cache).report_request(missed=100, served=50, evicted=20, too_short=4, too_late=16)
    with shmcache.attach(pool_name, namespace="other") as other:
        as_engine(other).report_request(missed=10, skipped=6, declined=1, not_kept=3)
        with pytest.raises(ValueError, match="cannot count"):
            as_engine(other).report_request(missed=10, skipped=10, too_short=2)
    stats = cache.stats()
    assert stats.tokens == TokenStats(110, 50, 10, 20, 4, 6, 16, declined=1, not_kept=3)
    assert [space.tokens for space in stats.namespaces] == [
        TokenStats(100, served=50, new=10, evicted=20, too_short=4, too_late=16),
        TokenStats(10, skipped=6, declined=1, not_kept=3),
    ]


def test_tokens_do_not_pass_to_the_next_name_of_the_slot(cache, pool_name):
    for number in range(140):
        with shmcache.attach(pool_name, namespace=f"name {number}") as engine:
            as_engine(engine).report_request(missed=3, served=1, declined=1)
            as_engine(engine).report_speed(1.0)
            assert as_engine(engine).find_last_seen([b"key"]) == 0
            as_engine(engine).note_seen([b"key"])
    stats = cache.stats()
    assert stats.tokens.new == 140
    assert max(space.tokens.missed_by_engines for space in stats.namespaces) == 3
    assert stats.estimated_seconds_saved == 0


def test_sightings_outlast_a_clear_and_then_age_as_ghosts_do(cache):
    engine, keys = as_engine(cache), chain(0, 6)
    engine.note_seen(keys[:4])
    cache.clear()
    assert (engine.find_last_seen(keys), engine.find_evicted(keys), engine.find(keys)) == (4, 0, 0)
    for turnover in range(17):
        cache.reserve(f"everything {turnover}", cache.stats().capacity_bytes).commit()
    assert engine.find_last_seen(keys) == 0


def test_sightings_take_no_ghosts_place(cache):
    keys = chain(0, 8)
    cache.put_prefix(keys, [bytes(MIB)] * 8)
    cache.reserve("everything", cache.stats().capacity_bytes).abort()
    as_engine(cache).note_seen([b"%d" % number for number in range(50_000)])
    assert [as_engine(cache).find_evicted([key]) for key in keys] == [1] * 8


def test_evicted_keys_are_told_from_new_ones(cache):
    keys = chain(0, 12)
    cache.put_prefix(keys[:8], [bytes(MIB)] * 8)
    assert as_engine(cache).find_evicted(keys[8:]) == 0
    cache.reserve("everything", cache.stats().capacity_bytes).abort()
    before = cache.stats()
    assert as_engine(cache).find_evicted(keys) == 8
    assert cache.stats() == before


def test_each_clear_is_logged_once_with_who_asked(cache, pool_name, caplog):
    log = ClearLog(cache.stats())
    with shmcache.attach(pool_name, namespace="model", name="engine") as engine:
        engine.put("key", b"value")
        as_engine(engine).clear_because("it was put to sleep")
        assert "key" not in engine
        engine.clear()
    cache._pool.clear()
    log.follow(cache.stats())
    log.follow(cache.stats())
    assert caplog.messages == [
        f"client 'engine' (pid {os.getpid()}) cleared the namespace 'model': it was put to sleep",
        f"client 'engine' (pid {os.getpid()}) cleared the namespace 'model'",
        f"client 'shmcache' (pid {os.getpid()}) cleared every namespace",
    ]


def test_clears_whose_records_were_overwritten_are_counted(cache, caplog):
    log = ClearLog(cache.stats())
    for _ in range(11):
        cache.clear()
    log.follow(cache.stats())
    assert caplog.messages[0].endswith("who asked: 3")
    assert len(caplog.messages) == 9
