"""Which name a full table of namespaces gives up for a new one."""

import os

import pytest
from support import KIB

import shmcache

SLOTS = 128


def visit(pool_name, namespace, nbytes):
    with shmcache.attach(pool_name, namespace=namespace) as client:
        client.put("key", bytes(nbytes))


def visit_and_die(pool_name, namespace, nbytes):
    if not (pid := os.fork()):
        try:
            client = shmcache.attach(pool_name, namespace=namespace)
            client.put("key", bytes(nbytes))
        finally:
            os._exit(0)
    os.waitpid(pid, 0)


def holds_its_key(pool_name, namespace):
    with shmcache.attach(pool_name, namespace=namespace) as client:
        return "key" in client


@pytest.mark.parametrize("job", [visit, visit_and_die])
def test_restarting_engine_keeps_its_chunks_however_few_they_are(cache, pool_name, job):
    with shmcache.attach(pool_name, namespace="engine") as engine:
        engine.put("key", b"small")
        for number in range(SLOTS - 2):
            job(pool_name, f"dead {number}", 64 * KIB)
    for number in range(10):
        visit(pool_name, f"new {number}", 64 * KIB)
    assert holds_its_key(pool_name, "engine")


def test_large_namespace_outlasts_a_run_of_small_ones(cache, pool_name):
    visit(pool_name, "engine", 1024 * KIB)
    for number in range(2 * SLOTS):
        visit(pool_name, f"job {number}", 1)
    assert holds_its_key(pool_name, "engine")


def test_empty_name_goes_before_any_chunk(cache, pool_name):
    for number in range(SLOTS - 2):
        visit(pool_name, f"old {number}", 1)
    shmcache.attach(pool_name, namespace="empty").close()
    visit(pool_name, "new", 1)
    assert cache.stats().chunks == SLOTS - 1
