"""The device path on a real GPU. Needs only torch, pytest and this package; see docs/gpu.md."""

import numpy as np
import pytest

import shmcache

torch = pytest.importorskip("torch")

from shmcache._device import registration  # noqa: E402
from shmcache._device.cuda import CudaDevice, host_bytes  # noqa: E402
from shmcache._transfer.pages import SKIP, PagedKV  # noqa: E402
from shmcache._transfer.staged import StagedCopier, Staging  # noqa: E402

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")

MIB = 1 << 20
SIZES = {"L": 8, "B": 64, "H": 4, "N": 16, "C": 256}  # a block is 256 KiB
KEYS = [bytes([i]) for i in range(1, 5)]
TABLE = np.random.default_rng(0).permutation(64).reshape(4, 16)
SLOW = 10**9  # GPU cycles: about half a second


@pytest.fixture
def device():
    return CudaDevice(torch.device("cuda", 0))


@pytest.fixture
def cache(pool_name, device, monkeypatch):
    monkeypatch.setattr(registration, "STEP_BYTES", 6 * MIB)  # so that chunks cross steps
    with shmcache.create(pool_name, size="128MiB") as cache:
        assert registration.Registration.of(cache, device).settled.wait(60)
        yield cache


def copier_for(device, layout="LBNHC"):
    memory = torch.rand([SIZES[axis] for axis in layout], dtype=torch.bfloat16, device="cuda")
    layers = memory.permute([layout.index(axis) for axis in "LBHNC"])
    return layers, StagedCopier(PagedKV(list(layers)), Staging(device, 3 * MIB))


def test_the_whole_pool_becomes_pinned(cache):
    (client,) = cache.stats().as_dict()["clients"]
    assert (client["device_registered_bytes"], client["device_failures"]) == (128 * MIB, 0)


@pytest.mark.parametrize("layout", ["LBHNC", "LBNHC", "LHBNC", "BLHNC", "BLNHC", "BHLNC"])
def test_blocks_arrive_unchanged(cache, device, layout):
    source, saver = copier_for(device, layout)
    target, loader = copier_for(device, layout)
    table = TABLE.copy()
    table[0, :5] = SKIP
    expected = source.clone()
    expected[:, TABLE[0, :5]] = target[:, TABLE[0, :5]]
    device.wait_event(device.record_event())
    assert saver.save(cache, KEYS, TABLE) == loader.load(cache, KEYS, table) == 4
    assert torch.equal(target, expected)


def test_a_save_waits_for_earlier_compute_and_later_compute_waits_for_it(cache, device):
    layers, copier = copier_for(device)
    torch.cuda._sleep(SLOW)
    layers.fill_(3)
    device.wait_event(device.record_event())
    assert copier.save(cache, KEYS, TABLE) == 4
    layers.fill_(5)
    device.wait_event(device.record_event())
    assert copier.load(cache, KEYS, TABLE) == 4
    assert (layers == 3).all()


def test_copies_take_no_gpu_memory_beyond_the_staging_buffer(cache, device):
    _, copier = copier_for(device)
    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    assert copier.save(cache, KEYS, TABLE) == copier.load(cache, KEYS, TABLE) == 4
    assert torch.cuda.max_memory_allocated() == before


def test_a_failed_registration_leaves_no_error_for_the_next_kernel(cache, device):
    assert not device.register(cache._pool.address, MIB)  # it is registered already
    assert torch.ones(8, device="cuda").sum().item() == 8
    assert host_bytes(cache._pool.address, MIB).cuda().numel() == MIB


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn, torch.float32])
def test_put_and_get_into_take_strided_gpu_tensors_in_stream_order(cache, dtype):
    values = torch.rand(3000, 2000, device="cuda").to(dtype)
    source, target = torch.empty_like(values), torch.empty_like(values)
    torch.cuda._sleep(SLOW)
    source.copy_(values)
    assert cache.put("strided", source.t())
    assert cache.get_into("strided", target.t())
    assert torch.equal(target.view(torch.uint8), values.view(torch.uint8))
    assert cache.get("strided") == bytes(values.cpu().t().contiguous().view(torch.uint8).numpy())


def test_a_list_may_mix_gpu_tensors_and_host_buffers(cache):
    source = [b"odd", torch.rand(1000, device="cuda"), torch.rand(10)]
    target = [bytearray(3), torch.empty(1000, device="cuda"), torch.empty(10)]
    assert cache.put("mixed", source)
    assert cache.get_into("mixed", target)
    assert target[0] == source[0]
    assert all(map(torch.equal, source[1:], target[1:]))
