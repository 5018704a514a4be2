"""Tenants in one pool: their purge, their quota, their figures and the age of their chunks."""

import json
import pty
import random
import subprocess
import sys
import termios
import threading
import time
from pathlib import Path

import pytest
from click.testing import CliRunner
from compatibility import released
from daemons import Daemon, invoke
from support import KIB, MIB, as_engine, chain, eventually

import shmcache
from shmcache import PutResult, tenant_hash
from shmcache._daemon.metrics import metrics_of
from shmcache._pool.prefix_usage import Usage
from shmcache._pool.tenants import Origin, Owner, Tenancy, tenant_of
from shmcache.cli import main

PAGE = 4 * KIB


def pool_bytes(pool_name):
    return Path(f"/dev/shm/shmcache.{pool_name}").read_bytes()


def store(cache, tenant, name, length, nbytes=PAGE):
    keys, marker = chain(name, length), f"<{name}>".encode()
    value = (marker * (nbytes // len(marker) + 1))[:nbytes]
    assert cache.put_prefix(keys, [value] * length, tenant=tenant) == length
    return keys


def held(cache):
    return {tenant.hash: tenant.bytes for tenant in cache.stats().tenants}


@pytest.fixture
def small(pool_name):
    with shmcache.create(pool_name, size="16MiB", min_chunk=PAGE) as cache:
        yield cache
        cache._pool.check()


def test_hash_of_a_salt_never_changes():
    assert tenant_hash("acme") == tenant_hash(b"acme") == "348f0cbb9c26"


def test_purge_erases_one_tenant_in_every_namespace_and_spares_the_others(small, pool_name):
    with shmcache.attach(pool_name, namespace="other") as other:
        gone = [(cache, store(cache, "salt-of-acme", "gone", 70)) for cache in (small, other)]
        small.put("one", b"<gone>", tenant="salt-of-acme")
        with small.reserve("two", 6, tenant=b"salt-of-acme") as reservation:
            reservation.data[:] = b"<gone>"
        kept = [store(small, tenant, f"kept {tenant}", 5) for tenant in ("bob", None)]
        assert b"salt-of-acme" not in pool_bytes(pool_name)
        other.clear_tenant("salt-of-acme")
        assert not any(key in cache for cache, keys in gone for key in [*keys, "one", "two"])
    assert [small.lookup(keys) for keys in kept] == [5, 5]
    eventually(lambda: not small.stats().unerased_bytes)
    assert b"<gone>" not in pool_bytes(pool_name)
    assert held(small) == {tenant_hash("bob"): 5 * PAGE}
    assert small.stats().recent_clears[-1].tenant == tenant_hash("salt-of-acme")
    assert small.lookup(store(small, "salt-of-acme", "gone", 3)) == 3


def test_store_that_began_before_a_purge_fails_only_for_that_tenant(small, pool_name):
    epoch = small.epoch
    open_ones = {name: small.reserve(name, 6, tenant=name) for name in ("a", "b")}
    small.clear_tenant("a")
    open_ones["a"].data[:] = b"<late>"
    assert [reservation.commit() for reservation in open_ones.values()] == [False, True]
    for tenant, expected in ("a", 0), ("b", 2), (None, 2):
        assert (
            small.put_prefix(chain(tenant, 2), [b"x"] * 2, epoch=epoch, tenant=tenant) == expected
        )
    assert small.put_prefix(chain("a", 2), [b"x"] * 2, epoch=small.epoch, tenant="a") == 2
    assert small.stats().unerased_bytes or b"<late>" not in pool_bytes(pool_name)


@pytest.mark.parametrize("earlier", ["a", "abc"])
def test_purge_stops_a_request_that_arrived_before_the_pool_was_replaced(small, pool_name, earlier):
    for salt in earlier:
        small.clear_tenant(salt)
    owners = [Owner(tenant_of(salt), as_engine(small).purges()) for salt in "ab"]
    shmcache.destroy(pool_name)
    with shmcache.create(pool_name, size="16MiB") as new:
        new.clear_tenant("a")
        results = [as_engine(new).put_as(it, f"key {it.tenant}", b"x") for it in owners]
    assert results == [PutResult.BUSY, PutResult.STORED]


def test_no_store_that_races_with_a_purge_outlives_it(small):
    for round_number in range(50):
        keys, epoch = chain(round_number, 200), small.epoch

        def write(keys=keys, epoch=epoch):
            for key in keys:
                small.put_prefix([key], [b"x"], epoch=epoch, tenant="a")

        (writer := threading.Thread(target=write)).start()
        eventually(lambda: keys[0] in small) if round_number % 2 else None  # noqa: B023
        small.clear_tenant("a")
        writer.join()
        assert not any(key in small for key in keys)


@pytest.mark.parametrize("salt", ["", b"", None, 7])
def test_purge_of_no_salt_is_an_error(small, salt):
    keys = store(small, None, "kept", 1)
    with pytest.raises((ValueError, TypeError), match="salt"):
        small.clear_tenant(salt)
    assert small.lookup(keys) == 1


@pytest.mark.parametrize(
    "typed",
    [b"s\xc3\xa4lt", b"s\xc3\xa4lt\n", b"\xef\xbb\xbfs\xc3\xa4lt\r\n", "sält\r\n".encode("utf-16")],
)
def test_command_reads_the_salt_from_standard_input_and_never_shows_it(small, pool_name, typed):
    keys = store(small, "sält", "gone", 3)
    done = CliRunner().invoke(main, ["clear", "--pool", pool_name, "--tenant", "-"], input=typed)
    assert f"cleared the tenant {tenant_hash('sält')}: 3 chunks" in done.output
    assert (done.exit_code, small.lookup(keys), "sält" in done.output) == (0, 0, False)


def test_command_clears_each_tenant_that_it_is_given(small, pool_name):
    stored = [store(small, salt, salt, 1) for salt in "abc"]
    assert invoke("clear", "--pool", pool_name, "--tenant", "a", "--tenant", "b").exit_code == 0
    assert [small.lookup(keys) for keys in stored] == [0, 0, 1]


@pytest.mark.parametrize("salt", ["a\r", "\ufeffa", "a ", "\xa0a", "a\n"])
def test_command_says_that_a_salt_has_unseen_characters_and_takes_it_whole(small, pool_name, salt):
    stored = [store(small, it, it, 1) for it in (salt, "a")]
    assert "white space" in invoke("clear", "--pool", pool_name, "--tenant", salt).stderr
    assert [small.lookup(keys) for keys in stored] == [0, 1]


@pytest.mark.parametrize("salt", ["-Xh3_k", "--q9"])
def test_salt_may_begin_with_a_dash(small, pool_name, salt):
    store(small, salt, "gone", 1)
    for command in ["tenant"], ["clear", "--tenant"]:
        done = invoke(*command, salt, "--pool", pool_name)
        assert f"{tenant_hash(salt)}: 1 chunk" in done.stdout
    assert invoke("tenant", "-h").stdout.startswith("Usage:")


def test_salt_that_is_typed_at_a_terminal_is_not_shown_and_ends_with_its_line(small, pool_name):
    keys = store(small, "secret", "gone", 1)
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "shmcache", "clear", "--pool", pool_name, "--tenant", "-"]
    streams = dict.fromkeys(["stdin", "stdout", "stderr"], theirs)
    with open(ours, "r+b", 0) as terminal, open(theirs, "rb"):
        child = subprocess.Popen(command, start_new_session=True, **streams)
        try:
            eventually(lambda: not termios.tcgetattr(theirs)[3] & termios.ECHO, 30)
            terminal.write(b"secret\n")
            assert (child.wait(30), small.lookup(keys)) == (0, 0)
        finally:
            child.kill()
        assert b"secret" not in terminal.read(4096)


@pytest.mark.parametrize("typed", [b"a\rb\r", b"a" * 2 * MIB], ids=["lines", "endless"])
def test_input_that_is_not_one_salt_is_refused(small, pool_name, typed):
    done = CliRunner().invoke(main, ["clear", "--pool", pool_name, "--tenant", "-"], input=typed)
    assert (done.exit_code, "standard input" in done.stderr) == (2, True)


@pytest.mark.parametrize("flags", [["--tenant", ""], ["--tenant", "-"], ["--tenant", "a", "--all"]])
def test_command_clears_nothing_if_it_is_unclear_what_is_meant(small, pool_name, flags):
    keys = store(small, "a", "kept", 1)
    assert invoke("clear", "--pool", pool_name, *flags).exit_code == 2
    assert small.lookup(keys) == 1


def test_stats_list_the_largest_of_many_tenants_and_metrics_stay_bounded(small, pool_name):
    for size in range(1, 31):
        keys = chain(f"large {size}", size + 1)
        assert small.lookup(keys, tenant=f"large {size}") == 0
        store(small, f"large {size}", f"large {size}", size + 1)
        assert small.begin_prefix(keys, tenant=f"large {size}") == size + 1
    for number in range(2000):
        small.put(f"small {number}", b"x", tenant=f"small {number}")
    stats = small.stats()
    expected = [(tenant_hash(f"large {n}"), (n + 1) * PAGE, 0.5) for n in range(30, 10, -1)]
    assert [(it.hash, it.bytes, it.hit_ratio) for it in stats.tenants] == expected
    samples = [sample for family in metrics_of(stats) for sample in family.samples]
    assert len({sample.labels["tenant"] for sample in samples if "tenant" in sample.labels}) == 20
    assert expected[0][0] in invoke("stats", "--pool", pool_name).stdout
    one = json.loads(invoke("tenant", "small 7", "--pool", pool_name, "--json").stdout)
    assert (one["hash"], one["chunks"]) == (tenant_hash("small 7"), 1)
    assert invoke("tenant", "small 7", "--pool", f"{pool_name}-no").stdout == f"{one['hash']}\n"


@pytest.mark.parametrize("length", [1, 10])
def test_flood_under_a_quota_evicts_only_its_own_chunks(small, pool_name, length):
    small._pool.set_tenancy(Tenancy(quota_bytes=MIB))
    # There are more of these tenants than the ledger has accounts.
    others = [store(small, f"user {n}", f"user {n}", 2) for n in range(1200)]
    with shmcache.attach(pool_name, namespace="other") as other:
        for number in range(10_000 // length):
            newest = store((small, other)[number % 2], "flood", f"flood {number}", length)
        assert other.lookup(newest) == length
    assert all(small.lookup(keys) == 2 for keys in others)
    assert held(small)[tenant_hash("flood")] == MIB
    assert small.put("large", bytes(2 * MIB), tenant="flood") is PutResult.QUOTA


def churn(pool, count):
    with shmcache.attach(pool) as cache:
        for number in range(count):
            assert cache.put(f"old {number}", bytes(4096))
        cache._pool.check()
        return sum(f"old {number}" in cache for number in range(count))


def test_released_client_that_reuses_entries_leaves_no_tenant_on_them(small, pool_name):
    small._pool.set_tenancy(Tenancy(quota_bytes=MIB))
    for number in range(100):
        small.retain(store(small, f"t{number % 10}", f"before {number}", 10)[: number % 2], 600)
    present = released.call(churn, pool_name, 20_000)
    for tenant in range(10):
        small.clear_tenant(f"t{tenant}")
    assert sum(f"old {number}" in small for number in range(20_000)) == present
    assert (small.stats().retained_bytes, held(small)) == (0, {})
    for number in range(300):
        store(small, "t0", f"after {number}", 4)
    assert held(small) == {tenant_hash("t0"): MIB}


@pytest.mark.parametrize("seed", range(3))
def test_sweep_mends_a_ledger_that_ghosts_have_overwritten(small, pool_name, seed):
    small._pool.set_tenancy(Tenancy(quota_bytes=MIB))
    rng = random.Random(seed)
    for number in range(200):
        store(small, f"t{number % 4}", f"before {number}", rng.randint(1, 8))
    released.call(churn, pool_name, 2800 + 400 * seed)
    for number in range(1000):
        small.put_prefix(chain(f"after {number}", 4), [b"x"] * 4, tenant=f"t{number % 4}")
        if number % 100 == 0:
            small._pool.sweep(10)
    assert held(small) == {tenant_hash(f"t{n}"): MIB for n in range(4)}


def store_computed_ago(cache, key, seconds):
    origin = Origin(tenant_of("a"), int((time.time() - seconds) * 1000))
    with (
        as_engine(cache)
        .begin_store([key], 0, cache.epoch, Usage.PLAIN, origin)
        .reserve(0, 1, 8) as it
    ):
        assert it.commit() == 1


@pytest.mark.parametrize("read", ["__contains__", "get", "lookup"])
def test_chunk_past_the_maximum_age_is_never_served_even_with_no_daemon(small, read):
    store_computed_ago(small, "old", 1001)
    store_computed_ago(small, "young", 500)
    small.retain(["old"], 600)
    small._pool.set_tenancy(Tenancy(max_age=1000))
    found = [getattr(small, read)([key] if read == "lookup" else key) for key in ("old", "young")]
    assert list(map(bool, found)) == [False, True]
    assert small.stats().expired_chunks == 1
    assert small.put("old", b"anew") is PutResult.STORED


def test_daemon_erases_old_chunks_however_often_they_are_hit(pool_name):
    flags = "--max-age", "2s", "--tenant-quota", "1MiB"
    with Daemon(pool_name, *flags, size="16MiB"), shmcache.attach(pool_name) as cache:
        assert (cache.stats().max_age_seconds, cache.stats().tenant_quota_bytes) == (2, MIB)
        for number in range(20):  # Most of these are evicted, and the last ones lie idle.
            cache.put(f"idle {number}", b"<idle>" * 5000 * (20 - number), tenant="a")
        cache.put("hot", b"<hot>")
        stored = time.monotonic()
        while (asked := time.monotonic()) and cache.get("hot"):
            assert asked - stored <= 2
            time.sleep(0.02)
        eventually(
            lambda: b"<idle>" not in (data := pool_bytes(pool_name)) and b"<hot>" not in data, 30
        )


@pytest.mark.parametrize(
    "flags", [("--max-age", "0"), ("--max-age", "soon"), ("--tenant-quota", "5")]
)
def test_bad_limit_is_refused(pool_name, flags):
    done = invoke("daemon", "--pool", pool_name, "--size", "16MiB", *flags)
    assert (done.exit_code, flags[0] in done.stderr) == (2, True)
