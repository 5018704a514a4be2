"""Registering a pool leaves an engine the GPU memory that it needs.

The stand-in for CUDA is told to charge 2 MiB for each MiB, so a pool of 512 MiB is one of 512 GiB.
"""

import itertools
import re
import subprocess
import sys

import pytest
import torch
from gpu_support import FIRST_METHOD, KEYS, MIB, TABLE, chunks_of, device_stats, new_engine
from support import as_engine, eventually

import shmcache
from shmcache._device import budget, host_range, registration

GIB = 1 << 30


@pytest.fixture
def leave_free(gpu, monkeypatch):
    """Makes the GPU so small that this much of it is free."""
    if not (stand_in := sys.modules.get("stand_in")):
        pytest.skip("needs a CUDA GPU whose size can be set, which only the stand-in has")
    monkeypatch.setattr(host_range, "LARGE_STEP", 2 * MIB)
    monkeypatch.setattr(host_range, "SMALL_STEP", MIB)
    monkeypatch.setattr(registration, "_POLL_SECONDS", 0.01)
    stand_in.configure(page_table_mib=2048)
    eventually(all_unregistered)

    def leave_free(nbytes):
        stand_in.configure(memory_mib=1 << 20)
        free, total = gpu.memory()
        stand_in.configure(memory_mib=(total - free + nbytes) // MIB)

    yield leave_free
    budget.budget_of.cache_clear()


def all_unregistered():
    return not (registration._registrations or registration._ending)


@pytest.fixture
def start(leave_free):
    """Starts an engine that has this much of its GPU free."""

    def start(nbytes, method=FIRST_METHOD):
        engine = new_engine(method)
        leave_free(nbytes)
        budget.budget_of.cache_clear()
        engine.copier.close()
        return new_engine(method)

    return start


def settled(cache):
    """How many MiB are registered once registration has ended or stopped."""
    eventually(lambda: device_stats(cache)[1] or device_stats(cache)[0] == cache._pool.size)
    return device_stats(cache)[0] // MIB


def large_pool(name, mib=512):
    return as_engine(shmcache.create(name, size=mib * MIB))


@pytest.mark.parametrize("wait", [True, False], ids=["at start-up", "paced"])
@pytest.mark.parametrize(
    ("free", "taken"),
    [(200 * MIB, 0), (512 * MIB, 256 * MIB), (GIB, 256 * MIB), (3584 * MIB, GIB / 2)],
)
def test_registration_stops_short_of_the_engines_margin(pool_name, gpu, start, free, taken, wait):
    engine = start(free)
    before = gpu.memory()[0]
    with large_pool(pool_name) as cache:
        engine.copier.prepare(cache, wait=wait)
        assert settled(cache) < 512
        assert taken - 32 * MIB <= before - gpu.memory()[0] <= taken
        assert gpu.memory()[0] >= min(before, budget.FLOOR_BYTES)


@pytest.mark.parametrize("method", [FIRST_METHOD, "torch"])
def test_copies_work_on_both_sides_of_where_it_stopped(cache, start, method):
    engine = start(300 * MIB, method)
    engine.copier.prepare(cache, wait=True)
    assert 4 < settled(cache) < 32
    for number in range(8):  # These prompts fill three quarters of the pool.
        keys, expected = [key + bytes([number]) for key in KEYS], chunks_of(engine.buffers)
        assert engine.save(cache, keys, TABLE).copied == engine.load(cache, keys, TABLE[::-1]) == 4
        assert chunks_of(engine.buffers, TABLE[::-1]) == expected


def test_the_advice_is_given_once_and_makes_room(pool_name, start, monkeypatch, caplog):
    engine = start(GIB)
    with large_pool(pool_name) as cache:
        engine.copier.prepare(cache, wait=True)
        settled(cache)
    (advice,) = (text for text in caplog.messages if "--gpu-memory-utilization" in text)
    variable, mib = re.search(r"set (\w+)=(\d+)MiB", advice).groups()
    assert 1024 < int(mib) < 1280
    eventually(all_unregistered)
    monkeypatch.setenv(variable, f"{mib}MiB")
    engine = start(GIB + int(mib) * MIB)
    with large_pool(pool_name) as cache:
        engine.copier.prepare(cache, wait=True)
        assert device_stats(cache) == (512 * MIB, 0)


def test_the_floor_holds_whatever_the_variable_says(pool_name, gpu, start, monkeypatch):
    monkeypatch.setenv("SHMCACHE_REGISTRATION_MEMORY", "8GiB")
    engine = start(700 * MIB)
    with large_pool(pool_name) as cache:
        engine.copier.prepare(cache, wait=True)
        settled(cache)
        assert 0 <= gpu.memory()[0] - budget.FLOOR_BYTES <= 4 * MIB


def test_it_pauses_while_others_use_the_memory_and_then_goes_on(cache, start, leave_free):
    engine = start(GIB)
    leave_free(300 * MIB)
    engine.copier.prepare(cache, wait=False)
    assert settled(cache) < 22
    leave_free(GIB)
    eventually(lambda: device_stats(cache) == (64 * MIB, 0))


def test_what_others_allocate_during_a_step_is_not_charged(pool_name, gpu, start, monkeypatch):
    engine, stand_in = start(GIB), sys.modules["stand_in"]
    total, register = gpu.memory()[1] // MIB, gpu.register
    sizes = itertools.cycle([total - 20, total])

    def register_while_others_allocate_and_free(address, nbytes):
        register(address, nbytes)
        stand_in.configure(memory_mib=next(sizes))

    stand_in.configure(page_table_mib=2)
    monkeypatch.setattr(gpu, "register", register_while_others_allocate_and_free)
    with large_pool(pool_name) as cache:
        engine.copier.prepare(cache, wait=True)
        assert settled(cache) == 512


def test_what_a_sleeping_engine_frees_is_not_taken(pool_name, start, leave_free):
    engine = start(GIB)
    leave_free(60 * GIB)
    with large_pool(pool_name) as cache:
        engine.copier.prepare(cache, wait=False)
        assert settled(cache) <= 128


def test_a_new_pool_takes_over_the_allowance_of_the_one_it_replaces(pool_name, gpu, start):
    engine = start(GIB)
    before = gpu.memory()[0]
    with large_pool(pool_name, 100) as old:
        engine.copier.prepare(old, wait=True)
        shmcache.destroy(pool_name)
        new = large_pool(pool_name, 100)
        engine.copier.prepare(new, wait=False)
        settled(new)
        assert before - gpu.memory()[0] <= 256 * MIB
    with new:
        eventually(lambda: device_stats(new) == (100 * MIB, 0))


def test_put_keeps_to_the_allowance_too(pool_name, leave_free):
    tensor = torch.rand(9).cuda()
    leave_free(GIB)
    budget.budget_of.cache_clear()
    with large_pool(pool_name) as cache:
        assert cache.put("key", tensor)
        assert 120 <= settled(cache) <= 128


def test_a_process_with_two_gpus_spares_the_fuller_one(pool_name, leave_free):
    script = f"""
import stand_in, time, torch, shmcache
from shmcache._device import host_range
host_range.SMALL_STEP = 1 << 20
stand_in.configure(page_table_mib=2048, memory_mib=8192, move_bytes=False)
full = torch.empty(7 << 30, dtype=torch.uint8, device="cuda:1")
stand_in.configure(move_bytes=True)
cache = shmcache.create({pool_name!r}, size="512MiB")
assert cache.put("key", [torch.rand(9).to(f"cuda:{{index}}") for index in range(2)])
while not cache.stats().clients[0].device_failures:
    time.sleep(0.01)
print(torch.cuda.mem_get_info(1)[0] >> 20)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=120, cwd="/")
    assert done.returncode == 0, done.stderr
    assert 512 <= int(done.stdout) <= 768
