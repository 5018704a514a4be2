"""Pinning the pool: in steps, out of the engine's way, and undone before the pool is unmapped."""

import itertools
import subprocess
import sys
import threading

import pytest
import torch
from gpu_support import FIRST_METHOD, KEYS, MIB, TABLE, chunks_of, device_stats, new_engine
from support import as_engine, eventually

import shmcache
from shmcache._device import registration
from shmcache._device.driver import DeviceError, Driver
from shmcache._device.host_range import HostRange

pytestmark = pytest.mark.usefixtures("small_steps")


@pytest.fixture
def engines():
    return new_engine(FIRST_METHOD), new_engine("kernel")


@pytest.fixture
def steps(engines, monkeypatch):
    """The sizes of the steps that are registered now, by address."""
    live, register, unregister = {}, Driver.register, Driver.unregister

    def add(driver, address, nbytes):
        register(driver, address, nbytes)
        live[address] = nbytes

    def remove(driver, address):
        unregister(driver, address)
        live.pop(address, None)

    monkeypatch.setattr(Driver, "register", add)
    monkeypatch.setattr(Driver, "unregister", remove)
    return live


def round_trip(cache, engines):
    for source, target in (engines, engines[::-1]):
        cache.clear()
        expected = chunks_of(source.buffers)
        assert source.save(cache, KEYS, TABLE).copied == target.load(cache, KEYS, TABLE[::-1]) == 4
        assert chunks_of(target.buffers, TABLE[::-1]) == expected


def test_a_pool_is_pinned_before_serving_and_copies_cross_its_steps(cache, engines, steps):
    engines[0].copier.prepare(cache, wait=True)
    assert list(steps.values()) == [2 * MIB] * 32
    assert device_stats(cache) == (64 * MIB, 0)
    round_trip(cache, engines)


def test_a_copy_that_is_not_cut_at_the_steps_is_refused(cache, engines, monkeypatch):
    engines[1].copier.prepare(cache, wait=True)
    monkeypatch.setattr(HostRange, "cut", lambda self, copies: copies)
    with pytest.raises(DeviceError, match="INVALID_VALUE"):
        engines[1].save(cache, KEYS, TABLE)
    if stand_in := sys.modules.get("stand_in"):
        stand_in.take_violations()


def test_a_later_pool_is_pinned_in_small_steps_beside_copies(cache, engines, steps):
    engines[0].copier.prepare(cache, wait=False)
    round_trip(cache, engines)
    eventually(lambda: device_stats(cache) == (64 * MIB, 0), 60)
    assert list(steps.values()) == [MIB] * 64


def test_what_start_up_has_no_time_for_is_pinned_in_small_steps(cache, engines, steps, monkeypatch):
    clock = itertools.count()
    monkeypatch.setattr(registration, "START_UP_SECONDS", 3.5)
    with monkeypatch.context() as patch:
        patch.setattr(registration.Registration, "start", lambda self: None)
        patch.setattr(registration, "time", type("Time", (), {"monotonic": clock.__next__}))
        engines[0].copier.prepare(cache, wait=True)
    round_trip(cache, engines)
    eventually(lambda: device_stats(cache) == (64 * MIB, 0), 60)
    assert sorted(steps.values())[::-1][:2] == [2 * MIB] * 2 and MIB in steps.values()
    round_trip(cache, engines)


def test_copies_do_not_wait_for_registration(cache, engines, monkeypatch):
    resume, register = threading.Event(), Driver.register
    monkeypatch.setattr(Driver, "register", lambda *a: (resume.wait(60), register(*a)))
    round_trip(cache, engines)
    assert device_stats(cache) == (0, 0)
    resume.set()


def test_steps_that_the_driver_refuses_only_show_in_stats(cache, engines, monkeypatch):
    number, register = itertools.count(), Driver.register
    monkeypatch.setattr(
        Driver, "register", lambda d, at, size: register(d, at, size if next(number) % 2 else 0)
    )
    engines[0].copier.prepare(cache, wait=True)
    assert device_stats(cache) == (32 * MIB, 16)
    round_trip(cache, engines)
    assert torch.ones(8, device="cuda").sum().item() == 8


def test_registration_ends_after_the_last_client_and_before_the_mapping(pool_name, engines, steps):
    def is_mapped():
        with open("/proc/self/maps") as maps:
            return pool_name in maps.read()

    with as_engine(shmcache.create(pool_name, size="16MiB")) as cache:
        engines[0].copier.prepare(cache, wait=True)
    del cache
    eventually(lambda: not is_mapped(), 60)
    assert not steps


def test_a_process_ends_only_after_the_step_under_way(cache, pool_name):
    script = f"""
import threading, time, shmcache
from shmcache._device import registration
from shmcache._client.engine import EngineClient
began = threading.Event()
class SlowGpu:
    def memory(self):
        return 1 << 36, 1 << 36
    def register(self, address, nbytes):
        began.set()
        registration._exiting.wait(60)
        time.sleep(0.3)
        print("step", flush=True)
cache = EngineClient.open({pool_name!r}, "default", "test")
with cache.registered(SlowGpu(), "batch"):
    began.wait()
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=300, cwd="/")
    assert (done.returncode, done.stdout) == (0, b"step\n"), done.stderr


def capture_beside(action):
    """Capture a graph in the strictest mode while another thread acts, and replay it."""
    source, target = torch.ones(8).cuda(), torch.zeros(8).cuda()
    graph, results = torch.cuda.CUDAGraph(), []
    with torch.cuda.graph(graph, capture_error_mode="global"):
        thread = threading.Thread(target=lambda: results.append(action()))
        thread.start()
        thread.join()
        target.copy_(source)
    graph.replay()
    assert target.cpu().sum() == 8
    return results


def test_pinning_copying_and_unpinning_break_no_graph_capture(pool_name, engines, steps):
    def use_a_pool():
        with as_engine(shmcache.create(pool_name, size="16MiB")) as cache:
            saver, loader = (engine.copier for engine in engines)
            saver.save(cache, 0, KEYS, TABLE)
            eventually(lambda: device_stats(cache) == (16 * MIB, 0), 60)
            loaded = loader.load(cache, 0, KEYS, TABLE)
        eventually(lambda: not steps, 60)
        return loaded

    assert capture_beside(use_a_pool) == [4]
    assert chunks_of(engines[1].buffers) == chunks_of(engines[0].buffers)


def test_pinning_breaks_a_graph_capture_without_the_relaxed_mode(pool_name):
    """It has a process of its own, since torch does not recover from a broken capture."""
    script = f"""
import threading, torch, shmcache
from shmcache._device import driver, gpu
driver._CAPTURE_MODE_RELAXED = 0
source, target = torch.ones(8).cuda(), torch.zeros(8).cuda()
device, cache = gpu.gpu_of(source.device), shmcache.create({pool_name!r}, size="16MiB")
with torch.cuda.graph(torch.cuda.CUDAGraph()):
    thread = threading.Thread(target=device.register, args=(cache._pool.address, 1 << 20))
    thread.start()
    thread.join()
    target.copy_(source)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=300, cwd="/")
    assert done.returncode and b"captur" in done.stderr, done.stderr


def test_a_copy_within_a_capture_is_refused_and_the_capture_goes_on(cache):
    source, target = torch.ones(8).cuda(), torch.zeros(8).cuda()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        with pytest.raises(shmcache.ShmCacheError, match="captures a CUDA graph"):
            cache.put("key", source)
        target.copy_(source)
    graph.replay()
    assert (target.cpu().sum(), "key" in cache) == (8, False)
