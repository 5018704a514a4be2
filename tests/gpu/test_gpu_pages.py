"""Paged KV on a GPU goes to chunks and back unchanged, by each method."""

import itertools
import logging
import sys
import threading

import numpy as np
import pytest
import torch
from gpu_support import (
    FIRST_METHOD,
    KEYS,
    MIB,
    TABLE,
    USABLE_METHODS,
    break_batches,
    chunks_of,
    needs_batch,
    new_engine,
)
from paged_cases import PagedCases, held_bytes
from support import as_engine

import shmcache
from shmcache._device import kernel, stream
from shmcache._device.driver import DeviceError, Driver
from shmcache._device.gpu import Gpu
from shmcache._transfer import copier as copier_module
from shmcache._transfer.copier import open_copier
from shmcache._transfer.pages import PagedKV


@pytest.fixture(params=USABLE_METHODS)
def place(request):
    return ["cuda", request.param]


class TestOnTheGpu(PagedCases):
    pass


def kv_with(layers, page_bytes, blocks=4):
    shape = blocks, page_bytes
    memory = [torch.randint(0, 255, shape, dtype=torch.uint8).cuda() for _ in range(layers)]
    return memory, PagedKV(memory)


@pytest.mark.parametrize(("page_bytes", "method"), [(8 << 10, "kernel"), (256 << 10, FIRST_METHOD)])
def test_the_size_of_a_page_chooses_the_method_and_the_check_leaves_no_trace(page_bytes, method):
    layers, kv = kv_with(3, page_bytes)
    before = [layer.cpu() for layer in layers]
    memory = torch.cuda.memory_allocated()
    copier = open_copier([kv], staging_bytes=8 * MIB)
    assert copier.method == method
    assert all(torch.equal(layer.cpu(), old) for layer, old in zip(layers, before, strict=True))
    taken = torch.cuda.memory_allocated() - memory
    assert taken == 0 if method == "batch" else 8 * MIB <= taken <= 8 * MIB + 4096


@pytest.mark.parametrize("version", [12040, 12080, 13000])
def test_the_drivers_version_says_whether_it_has_the_batch_copy(gpu, monkeypatch, version):
    monkeypatch.setattr(gpu.driver, "_version", version)
    monkeypatch.setattr(gpu.driver, "_same_addresses", True)
    assert gpu.driver.has_batch_copy == (version != 12040)


@needs_batch
def test_the_batch_copy_of_cuda_12_has_another_signature(cache, gpu, monkeypatch):
    if stand_in := sys.modules.get("stand_in"):
        stand_in.configure(driver_version=12080)
    monkeypatch.setattr(gpu.driver, "_version", 12080)  # A newer driver still has the old call.
    engine = new_engine("batch")
    assert engine.save(cache, KEYS, TABLE).copied == 4
    assert [cache.get(key) for key in KEYS] == chunks_of(engine.buffers)


def test_no_batch_copy_is_tried_where_it_would_fault(cache, gpu, monkeypatch):
    """Under WSL 2 the GPU has its own addresses for registered memory."""
    if stand_in := sys.modules.get("stand_in"):
        stand_in.configure(host_pointers=False)
        monkeypatch.setattr(gpu, "driver", Driver(0))
    else:
        monkeypatch.setattr(gpu.driver, "_same_addresses", False)
    layers, kv = kv_with(2, MIB // 4, blocks=12)
    copier = open_copier([kv])
    copier.prepare(cache, wait=True)
    assert (copier.method, copier.save(cache, 0, KEYS, TABLE).copied) == ("kernel", 4)
    assert [cache.get(key) for key in KEYS] == chunks_of(layers)


@pytest.mark.parametrize("method", USABLE_METHODS[:-1])
def test_the_calls_on_the_device_do_not_grow_with_the_layers(cache, method, monkeypatch):
    def calls_for(layers):
        _, kv = kv_with(layers, 4096, blocks=12)
        copier, calls = open_copier([kv], method), []
        copier.prepare(cache, wait=True)
        cache.clear()
        with monkeypatch.context() as patch:
            call = Driver._call
            patch.setattr(Driver, "_call", lambda *a, **k: (calls.append(a[1]), call(*a, **k)))
            assert copier.save(cache, 0, KEYS, TABLE).copied == copier.load(cache, 0, KEYS, TABLE)
        return sum(name.startswith(("cuMemcpy", "cuLaunch")) for name in calls)

    assert calls_for(2) == calls_for(80) == {"batch": 2, "kernel": 4}[method]


@pytest.mark.parametrize("head_axis", [1, 2], ids=["head-major", "token-major"])
def test_the_calls_for_a_ranks_shards_do_not_grow_with_the_layers_or_heads(
    cache, head_axis, monkeypatch
):
    def calls_for(layers, heads):
        shape, calls = [12, 16, 128], []
        shape.insert(head_axis, heads)
        memory = [torch.zeros(shape, dtype=torch.uint8).cuda() for _ in range(layers)]
        halves = [PagedKV([layer.chunk(2, head_axis)[i] for layer in memory]) for i in range(2)]
        copier = open_copier(halves)
        copier.prepare(cache, wait=True)
        with monkeypatch.context() as patch:
            call = Driver._call
            patch.setattr(Driver, "_call", lambda *a, **k: (calls.append(a[1]), call(*a, **k)))
            for half in range(2):
                keys = [f"{layers} {half} {row}".encode() for row in range(len(TABLE))]
                assert copier.save(cache, half, keys, TABLE).copied == len(keys)
                assert copier.load(cache, half, keys, TABLE) == len(keys)
        return sum(name.startswith(("cuMemcpy", "cuLaunch")) for name in calls)

    assert calls_for(2, 2) == calls_for(20, 8) == 8


def test_long_lists_of_pages_and_blocks_are_cut_to_what_one_call_takes(cache):
    blocks = kernel.MAX_BLOCKS + stream.MAX_BATCH_COPIES
    table = np.random.default_rng(0).permutation(blocks).reshape(4, -1)
    (source, source_kv), (target, target_kv) = (kv_with(2, 64, blocks) for _ in range(2))
    assert open_copier([source_kv], FIRST_METHOD).save(cache, 0, KEYS, table).copied == 4
    assert open_copier([target_kv], "kernel").load(cache, 0, KEYS, table) == 4
    assert chunks_of(target, table) == chunks_of(source, table)


def refuse(*arguments, **options):
    raise DeviceError("refused")


def shift_last(self, targets, sources, lengths, stream, copy=Driver.copy_batch):
    """A batch copy that reports success and shifts the last copy by one byte."""
    targets, sources, lengths = targets.copy(), sources.copy(), lengths.copy()
    sources[-1] += 1
    lengths[-1] -= 1
    copy(self, targets, sources, lengths, stream)


FAULTS = {
    "the batch copy fails": ({"copy_batch": refuse}, "kernel"),
    "the batch copy is wrong": ({"copy_batch": shift_last}, "kernel"),
    "the driver is old": ({"has_batch_copy": False}, "kernel"),
    "the kernel does nothing": ({"copy_batch": refuse, "launch": lambda *a: None}, "torch"),
    "no copy works": ({"copy_batch": refuse, "copy": refuse}, "none"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_method_that_fails_its_check_gives_way_and_says_so(cache, fault, monkeypatch, caplog):
    patches, method = FAULTS[fault]
    for name, value in patches.items():
        monkeypatch.setattr(Driver, name, value)
    layers, kv = kv_with(2, MIB // 4, blocks=12)
    expected = chunks_of(layers)
    with caplog.at_level(logging.WARNING):
        copier = open_copier([kv])
    assert "the method 'batch' failed its self-check" in caplog.text
    copier.prepare(cache, wait=True)
    assert copier.method == cache.stats().clients[0].copy_method == method
    copier.save(cache, 0, KEYS, TABLE)
    assert [cache.get(key) for key in KEYS] == ([None] * 4 if method == "none" else expected)
    assert copier.load(cache, 0, KEYS, TABLE) == (0 if method == "none" else 4)
    assert chunks_of(layers) == expected


@needs_batch
@pytest.mark.parametrize("registered", ["some", "none"])
def test_the_check_covers_a_pool_that_is_not_registered_yet(cache, monkeypatch, registered):
    break_batches(monkeypatch, registered)
    layers, kv = kv_with(2, MIB // 4, blocks=12)
    copier = open_copier([kv])
    monkeypatch.setattr(Driver, "copy_batch", refuse)  # The chosen method must not use it.
    assert (copier.method, copier.save(cache, 0, KEYS, TABLE).copied) == ("kernel", 4)
    assert [cache.get(key) for key in KEYS] == chunks_of(layers)


def test_a_forced_method_that_fails_means_no_cache(monkeypatch):
    monkeypatch.setattr(Driver, "launch", refuse)
    copier = open_copier([kv_with(2, 4096)[1]], "kernel")
    assert (copier.method, "refused" in copier.failure) == ("none", True)


@needs_batch
def test_a_staging_buffer_too_small_for_a_block_leaves_the_batch_copy(caplog):
    assert open_copier([kv_with(2, 4096)[1]], staging_bytes=8192).method == "batch"
    assert "needs at least 16384" in caplog.text


def test_without_the_driver_everything_goes_through_torch(cache, gpu, monkeypatch, small_steps):
    """This is the path that ROCm takes."""
    monkeypatch.setattr(copier_module, "gpu_of", lambda device: Gpu(device, None))
    (source, source_kv), (target, target_kv) = (kv_with(2, MIB // 4, 12) for _ in range(2))
    saver, loader = open_copier([source_kv]), open_copier([target_kv])
    saver.prepare(cache, wait=True)
    assert saver.method == "torch"
    assert saver.save(cache, 0, KEYS, TABLE).copied == loader.load(cache, 0, KEYS, TABLE) == 4
    assert chunks_of(target) == chunks_of(source)
    with pytest.raises(DeviceError):  # The pool is registered already.
        Gpu(gpu.device, None).register(cache._pool.address, MIB)
    assert torch.ones(8, device="cuda").sum().item() == 8


@pytest.mark.parametrize(
    ("method", "deterministic"), [*itertools.product(USABLE_METHODS, [False, True])]
)
def test_copies_take_no_memory_beyond_the_staging_buffer(cache, method, deterministic):
    engine = new_engine(method)
    expected = chunks_of(engine.buffers)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    torch.use_deterministic_algorithms(deterministic)
    try:
        assert engine.save(cache, KEYS, TABLE).copied == engine.load(cache, KEYS, TABLE[::-1]) == 4
    finally:
        torch.use_deterministic_algorithms(False)
    assert torch.cuda.max_memory_allocated() - before <= (1024 if method == "torch" else 0)
    assert chunks_of(engine.buffers, TABLE[::-1]) == expected


@pytest.mark.parametrize("method", USABLE_METHODS)
def test_a_load_and_a_save_run_at_once(cache, method):
    engine, other = new_engine(method), new_engine(method)
    other.save(cache, KEYS, TABLE[:2])
    expected = chunks_of(other.buffers, TABLE[:2]) + chunks_of(engine.buffers, TABLE[2:])
    rounds = [[f"{n} {i}".encode() for i in range(2)] for n in range(8)]
    saver = threading.Thread(target=lambda: [engine.save(cache, k, TABLE[2:]) for k in rounds])
    saver.start()
    assert [engine.load(cache, KEYS[:2], TABLE[:2]) for _ in rounds] == [2] * 8
    saver.join()
    assert chunks_of(engine.buffers) == expected
    assert all([cache.get(key) for key in keys] == expected[2:] for keys in rounds)


@pytest.mark.parametrize("error", [DeviceError, KeyboardInterrupt])
@pytest.mark.parametrize("way", ["save", "load"])
def test_an_error_in_mid_copy_leaves_nothing_held(cache, monkeypatch, way, error):
    engine, launches = new_engine("kernel"), itertools.count()
    engine.save(cache, [b"other", b"keys"], TABLE[:2])
    launch = Driver.launch

    def fail_late(*arguments):
        if next(launches) == 2:
            raise error
        launch(*arguments)

    monkeypatch.setattr(Driver, "launch", fail_late)
    with pytest.raises(error):
        getattr(engine, way)(cache, KEYS[:2] if way == "save" else [b"other", b"keys"], TABLE[:2])
    assert (cache.lookup(KEYS), held_bytes(cache)) == (0, 0)


def test_a_chunk_recycled_under_a_late_copy_is_a_miss(pool_name, monkeypatch):
    with as_engine(shmcache.create(pool_name, size="16MiB", pin_timeout=0.1)) as cache:
        engine = new_engine("kernel")
        cache.put(KEYS[0], bytes(3 * MIB // 2))
        copy = Driver.copy

        def recycle_first(*arguments):
            threading.Event().wait(0.2)
            cache.delete(KEYS[0])
            for key in range(100):
                cache.put(str(key), b"x" * (3 * MIB // 2))
            copy(*arguments)

        monkeypatch.setattr(Driver, "copy", recycle_first)
        assert engine.load(cache, KEYS[:1], TABLE[:1]) == 0
