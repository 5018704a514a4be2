"""One variable forces a method, and only the method `batch` calls the driver's batch copy."""

import pytest
import torch
from gpu_support import KEYS, MIB, TABLE, USABLE_METHODS, chunks_of

from shmcache._device.driver import DeviceError, Driver
from shmcache._transfer.copier import open_copier
from shmcache._transfer.pages import PagedKV

pytestmark = pytest.mark.usefixtures("unchecked")


@pytest.fixture
def batches(monkeypatch):
    calls, copy = [], Driver.copy_batch
    monkeypatch.setattr(Driver, "copy_batch", lambda *a: (calls.append(None), copy(*a)))
    return calls


def new_layers(page_bytes):
    return [torch.randint(1, 255, [12, page_bytes], dtype=torch.uint8).cuda() for _ in range(2)]


def round_trip(cache, layers, copier):
    expected = chunks_of(layers)
    copier.prepare(cache, wait=False)
    assert (
        copier.save(cache, 0, KEYS, TABLE).copied == copier.load(cache, 0, KEYS, TABLE[::-1]) == 4
    )
    assert chunks_of(layers, TABLE[::-1]) == expected


@pytest.mark.parametrize(("setting", "page_bytes"), [("auto", 4096), ("kernel", MIB // 4)])
def test_the_kernel_never_calls_the_batch_copy(cache, batches, setting, page_bytes):
    layers = new_layers(page_bytes)
    round_trip(cache, layers, copier := open_copier([PagedKV(layers)], setting))
    assert (copier.method, batches) == ("kernel", [])


@pytest.mark.parametrize("setting", ["auto", "batch"])
@pytest.mark.parametrize("method", USABLE_METHODS)
def test_the_variable_decides_for_an_engine(cache, batches, monkeypatch, caplog, method, setting):
    monkeypatch.setenv("SHMCACHE_COPY_METHOD", f" {method.title()}\r")
    layers = new_layers(MIB // 4)
    round_trip(cache, layers, copier := open_copier([PagedKV(layers)], setting))
    assert (copier.method, bool(batches)) == (method, method == "batch")
    assert ("overrides" in caplog.text) == (setting not in ("auto", method))


@pytest.mark.parametrize("method", USABLE_METHODS)
def test_the_variable_decides_for_put_and_get_into(cache, batches, monkeypatch, method):
    monkeypatch.setenv("SHMCACHE_COPY_METHOD", method)
    source, target = (new_layers(MIB // 4) for _ in range(2))
    assert cache.put("key", [source[0], source[1].t()])
    assert cache.get_into("key", [target[0], target[1].t()])
    assert chunks_of(target) == chunks_of(source)
    assert (cache.stats().clients[0].copy_method, bool(batches)) == (method, method == "batch")


def test_put_does_not_fall_back_from_a_forced_method(cache, monkeypatch):
    monkeypatch.setenv("SHMCACHE_COPY_METHOD", "batch")
    monkeypatch.setattr(Driver, "has_batch_copy", False)
    with pytest.raises(DeviceError, match=r"CUDA 12\.8"):
        cache.put("key", torch.rand(9).cuda())
    assert "key" not in cache
