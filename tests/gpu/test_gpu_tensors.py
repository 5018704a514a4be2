"""`put`, `get_into` and the calls on a prefix take tensors on a GPU."""

import subprocess
import sys
import threading

import numpy as np
import pytest
import torch
from gpu_support import KEYS, break_batches, delay, needs_batch
from paged_cases import held_bytes

from shmcache._device.driver import DeviceError, Driver

pytestmark = pytest.mark.usefixtures("small_steps")

VIEWS = {
    "contiguous": lambda t: t,
    "transposed": lambda t: t.transpose(0, 2),
    "short runs": lambda t: t[:, ::2, 1:],
    "large pages": lambda t: t[::2, :300],
    "one element": lambda t: t[1, 2, 3],
}


def raw(value):
    if isinstance(value, torch.Tensor):
        return value.cpu().contiguous().view(-1).view(torch.uint8).numpy().tobytes()
    return np.asarray(value).tobytes()


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn, torch.float32])
def test_a_tensor_of_any_layout_goes_in_and_out_in_stream_order(cache, dtype, view):
    values = torch.rand(3, 400, 1000).to(dtype)
    later, source, target = values.cuda(), *(torch.zeros_like(values).cuda() for _ in range(2))
    delay()
    source.copy_(later)
    assert cache.put("key", VIEWS[view](source))
    assert cache.get("key") == raw(VIEWS[view](values))
    assert cache.get_into("key", VIEWS[view](target))
    expected = torch.zeros_like(values)
    VIEWS[view](expected).copy_(VIEWS[view](values))
    assert raw(target) == raw(expected)


def test_a_strided_tensor_larger_than_the_staging_buffer_allocates_no_copy(cache):
    source = torch.rand(3000, 2000).cuda()
    cache.put("first", source[:9].t())
    torch.cuda.reset_peak_memory_stats()
    assert cache.put("key", source.t())
    assert torch.cuda.max_memory_allocated() == torch.cuda.memory_allocated()
    assert cache.get("key") == raw(source.cpu().t())


@needs_batch
def test_a_list_of_layers_goes_in_one_batch_copy(cache, monkeypatch):
    layers, batches = [torch.rand(1000).cuda() for _ in range(80)], []
    cache.put("first", layers[0])
    copy = Driver.copy_batch
    monkeypatch.setattr(Driver, "copy_batch", lambda *a: (batches.append(len(a[1])), copy(*a)))
    assert cache.put("key", layers)
    assert len(batches) == 1 and cache.get("key") == b"".join(map(raw, layers))


def test_a_list_may_mix_gpu_tensors_and_host_buffers(cache):
    def parts():
        return [
            bytearray(np.random.bytes(3)),  # This leaves all that follows misaligned.
            torch.rand(700, 600).to(torch.bfloat16).cuda().t(),
            np.random.rand(9, 5).T,
            torch.rand(300_000).cuda(),
            torch.rand([]),
            torch.empty(0).cuda(),
        ]

    source, target = parts(), parts()
    assert cache.put("key", source)
    assert cache.get("key") == b"".join(map(raw, source))
    assert cache.get_into("key", target)
    assert list(map(raw, target)) == list(map(raw, source))


def test_a_miss_and_a_mismatch_are_as_on_the_host(cache):
    cache.put("key", torch.rand(10))
    assert not cache.get_into("absent", torch.rand(10).cuda())
    with pytest.raises(ValueError, match="dtype"):
        cache.get_into("key", torch.zeros(10, dtype=torch.int32).cuda())
    with pytest.raises(ValueError, match="size"):
        cache.get_into("key", torch.rand(9).cuda())


def test_a_prefix_may_mix_gpu_tensors_with_values_on_the_host(cache):
    source, target = (torch.rand(4, 1000).cuda() for _ in range(2))
    assert cache.put_prefix(KEYS, [source[0], [raw(source[1]), b""], source[2]]) == 3
    assert cache.get_prefix(KEYS, list(target)) == 3
    assert raw(target[:3]) == raw(source[:3])


def test_a_generator_may_refill_one_gpu_buffer(cache):
    source, buffer = torch.rand(4, 1000).cuda(), torch.empty(1000).cuda()
    assert cache.put_prefix(KEYS, (buffer.copy_(row) for row in source)) == 4
    assert [cache.get(key) for key in KEYS] == list(map(raw, source))


def test_threads_share_the_staging_buffer(cache):
    sources = [torch.rand(500, 400).cuda().t() for _ in KEYS]
    threads = [threading.Thread(target=cache.put, args=p) for p in zip(KEYS, sources, strict=True)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert [cache.get(key) for key in KEYS] == list(map(raw, sources))


def refuse(*arguments):
    raise DeviceError("refused")


def test_put_falls_back_to_plain_copies_and_then_stores_nothing(cache, unchecked, monkeypatch):
    source = torch.rand(9).cuda()
    monkeypatch.setattr(Driver, "copy_batch", lambda *arguments: None)
    assert cache.put("key", source) and cache.get("key") == raw(source)
    monkeypatch.setattr(Driver, "copy", refuse)
    with pytest.raises(DeviceError):
        cache.put("other", source)
    assert ("other" in cache, held_bytes(cache)) == (False, 0)


@pytest.mark.parametrize("registered", ["some", "none"])
def test_the_check_of_put_covers_unregistered_memory(cache, unchecked, monkeypatch, registered):
    source = torch.rand(9).cuda()
    break_batches(monkeypatch, registered)
    assert cache.put("key", source) and cache.get("key") == raw(source)
    assert cache.stats().clients[0].copy_method == "torch"


def test_copies_on_a_second_gpu_make_no_context_on_the_first(cache, pool_name):
    """A context takes hundreds of MiB, which the engine on that GPU may not have."""
    if torch.cuda.device_count() < 2:
        pytest.skip("needs a CUDA GPU besides the first")
    script = f"""
import threading, numpy, torch, shmcache
from shmcache._client.engine import EngineClient
from shmcache._transfer.copier import open_copier
from shmcache._transfer.pages import PagedKV
cache = EngineClient.open({pool_name!r}, "default", "test")
layer = torch.rand(4, 1000).to("cuda:1")
assert cache.put("key", layer.t()) and cache.get_into("key", layer.t())
copier = open_copier([PagedKV([layer])])
events = [copier.record_event()]
def work():
    events.clear()  # Destroying an event makes torch remember GPU 0 as this thread's own.
    copier.save(cache, 0, [b"chunk"], numpy.array([[1]]))
thread = threading.Thread(target=work)
thread.start()
thread.join()
print(b"chunk" in cache, torch._C._cuda_hasPrimaryContext(0), torch.cuda.current_device())
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=300, cwd="/")
    assert done.stdout == b"True False 0\n", done.stderr
