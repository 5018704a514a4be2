"""A retained prefix goes last, within a bounded share, and a finished one goes at once."""

import pytest
from compatibility import released
from support import KIB, MIB, as_engine, chain, eventually

import shmcache
from shmcache._pool.tenants import Tenancy

CHUNK = 64 * KIB


@pytest.fixture
def cache(pool_name):
    with shmcache.create(pool_name, size="16MiB") as cache:
        yield as_engine(cache)
        cache._pool.check()


def store(cache, name, length, nbytes=CHUNK, **options):
    keys = chain(name, length)
    cache.put_prefix(keys, [bytes(nbytes)] * length, **options)
    return keys


@pytest.mark.parametrize("tenant", [None, "a"])
@pytest.mark.parametrize("nbytes", [100, CHUNK // 2, CHUNK, 5 * CHUNK])
def test_retained_prefixes_outlast_a_flood_of_any_size_of_chunk(cache, nbytes, tenant):
    cache._pool.set_tenancy(Tenancy(quota_bytes=12 * MIB))
    retained = [store(cache, f"kept {n}", 2, tenant=tenant) for n in range(40)]
    assert [cache.retain(keys, 600) for keys in retained] == [2] * 40
    for number in range(160 * MIB // max(nbytes, CHUNK // 2) // 4):
        keys = store(cache, number, 4, nbytes, tenant=tenant)
        assert cache.lookup(keys) == 4
    assert [cache.find(keys) for keys in retained] == [2] * 40
    assert cache.stats().retained_bytes == 80 * CHUNK


@pytest.mark.parametrize("limit", ["pool", "namespace", "tenant"])
def test_retained_chunks_take_half_and_their_share_comes_back(cache, limit):
    room = cache.stats().capacity_bytes if limit == "pool" else 4 * MIB
    cache._pool.set_quotas({"*": room} if limit == "namespace" else {})
    cache._pool.set_tenancy(Tenancy(room if limit == "tenant" else 0))
    half = room // CHUNK // 2
    keys, other = store(cache, "long", half + 9, tenant="a"), store(cache, "other", 4, tenant="a")
    assert (cache.retain(keys, 600), cache.retain(other, 600)) == (half, 0)
    cache.retain(keys, 0)
    assert (cache.stats().retained_bytes, cache.retain(other, 600)) == (0, 4)


def test_retained_chunks_go_when_nothing_else_can(cache):
    cache.retain(keys := store(cache, "kept", 100), 600)
    assert cache.put("large", bytes(12 * MIB))
    assert cache.find(keys) < 100


def test_retention_ends_by_itself_and_is_never_shortened_by_another(cache):
    keys = store(cache, "kept", 4)
    assert (cache.retain(keys[:1], 600), cache.retain(keys, 0.1)) == (1, 4)
    eventually(lambda: cache.stats().retained_bytes == CHUNK)
    cache.end_retention(keys, within=60, drop=True)
    assert (cache.find(keys), cache.stats().retained_bytes) == (1, CHUNK)


@pytest.mark.parametrize("seconds", [-1, float("nan"), "60"])
def test_bad_time_is_an_error(cache, seconds):
    with pytest.raises((TypeError, ValueError), match="seconds"):
        cache.retain(["key"], seconds)


@pytest.mark.parametrize("need", ["branch", "pin", "retention"])
def test_end_of_a_prefix_is_freed_back_to_what_something_else_needs(cache, need):
    keys = store(cache, "chat", 100, 100)
    pin = cache.pin(keys[9]) if need == "pin" else None
    if need == "branch":
        cache.put("other", b"x", parent=keys[9])
    if need == "retention":
        cache.retain(keys[:10], 600)
    assert (cache.free_unshared([*keys, b"never stored"]), cache.find(keys)) == (90, 10)
    assert (cache.stats().evictions, pin and pin.release()) == (0, None)


@pytest.mark.parametrize("is_retained", [True, False])
def test_dropped_prefix_leaves_the_head_that_a_retained_one_builds_on(cache, is_retained):
    head = chain("system", 70)
    ours, theirs = (head + chain(name, 3) for name in ("ours", "theirs"))
    for keys in ours, theirs:
        cache.put_prefix(keys, [b"x"] * 73)
    cache.retain(theirs, 290 * is_retained)
    cache.retain(ours, 300)
    cache.end_retention(ours, within=300, drop=True)
    assert [cache.find(ours), cache.find(theirs)] == ([70, 73] if is_retained else [0, 0])


def test_tenant_keeps_to_its_share_beside_a_client_of_the_release(cache, pool_name):
    cache._pool.set_tenancy(Tenancy(4 * MIB))
    first, second = (store(cache, name, 32, tenant="a") for name in ("first", "second"))
    assert cache.retain(first, 600) == 32
    released.call(store_one, pool_name)  # The tenants' accounts are then made anew.
    cache.put("next", b"x")
    cache._pool.sweep(10)
    assert cache.retain(second, 600) == 0


def store_one(pool):
    with shmcache.attach(pool) as cache:
        assert cache.put("old", b"x")
