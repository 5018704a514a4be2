"""What can go wrong between the pool and a GPU, against the strict fake."""

import subprocess
import sys
import threading
import time

import numpy as np
import pytest

torch = pytest.importorskip("torch")

from fake_device import FakeDevice  # noqa: E402

import shmcache  # noqa: E402
from shmcache._device import registration, tensors  # noqa: E402
from shmcache._device.cuda import host_bytes  # noqa: E402
from shmcache._device.registration import Registration  # noqa: E402
from shmcache._transfer.pages import PagedKV  # noqa: E402
from shmcache._transfer.staged import StagedCopier, Staging  # noqa: E402

MIB = 1 << 20
KEYS = [f"chunk {i}".encode() for i in range(4)]
TABLE = np.arange(12).reshape(4, 3)  # chunks of 1.5 MiB, so that each crosses a step


@pytest.fixture
def cache(pool_name, monkeypatch):
    monkeypatch.setattr(registration, "STEP_BYTES", MIB)
    monkeypatch.setattr(registration, "_PAUSE", 0)
    with shmcache.create(pool_name, size="16MiB") as cache:
        yield cache


def copier_on(device, blocks=12):
    layers = list(torch.rand(2, blocks, MIB // 16))
    return layers, StagedCopier(PagedKV(layers), Staging(device, 2 * MIB))


def settle(cache, device):
    assert Registration.of(cache, device).settled.wait(60)


def round_trip(cache, device):
    source, saver = copier_on(device)
    target, loader = copier_on(device)
    assert saver.save(cache, KEYS, TABLE) == loader.load(cache, KEYS, TABLE) == 4
    assert all(map(torch.equal, source, target))


def device_stats(cache):
    (client,) = cache.stats().as_dict()["clients"]
    return client["device_registered_bytes"], client["device_failures"]


def test_the_fake_rejects_a_copy_across_two_registrations(cache):
    settle(cache, device := FakeDevice())
    with pytest.raises(RuntimeError, match="leaves its registration"):
        device.copy(device.allocate(2), host_bytes(cache._pool.address + MIB - 1, 2))


def test_the_pool_is_registered_in_steps_and_copies_are_cut_at_their_edges(cache):
    settle(cache, device := FakeDevice())
    assert list(device.registered.values()) == [MIB] * 16
    round_trip(cache, device)
    assert sum(nbytes for nbytes, pinned in device.copies if pinned) == 12 * MIB
    assert device_stats(cache) == (16 * MIB, 0)


def test_copies_do_not_wait_for_registration(cache):
    device = FakeDevice()
    device.may_register.clear()
    round_trip(cache, device)
    assert not device.registered
    device.may_register.set()


def test_a_failed_registration_falls_back_to_unpinned_copies_and_shows_in_stats(cache):
    settle(cache, device := FakeDevice(failing_steps=range(0, 16, 2)))
    round_trip(cache, device)
    assert 0 < sum(nbytes for nbytes, pinned in device.copies if pinned) < 12 * MIB
    assert device_stats(cache) == (8 * MIB, 8)


def test_registration_is_undone_after_the_last_client_closes_and_before_the_unmap(pool_name):
    with shmcache.create(pool_name, size="16MiB") as cache:
        settle(cache, device := FakeDevice())
        assert device.registered
    del cache
    deadline = time.monotonic() + 60
    while device.registered and time.monotonic() < deadline:
        time.sleep(0.02)
    assert not device.registered


def test_copies_do_not_wait_while_an_earlier_pool_is_unregistered(cache, pool_name):
    device, began, resume = FakeDevice(), threading.Event(), threading.Event()
    device.unregister = lambda address: (began.set(), resume.wait(60))
    with shmcache.attach(pool_name) as earlier:
        settle(earlier, device)
    assert began.wait(60)
    copies = threading.Thread(target=round_trip, args=(cache, FakeDevice()))
    copies.start()
    copies.join(30)
    assert cache.lookup(KEYS) == 4
    resume.set()


def test_a_process_ends_only_after_the_step_of_registration_under_way(cache, pool_name):
    script = f"""
import threading, time, types, shmcache
from shmcache._device import registration
registration.STEP_BYTES, began = 1 << 20, threading.Event()
def register(address, nbytes):
    began.set()
    registration._exiting.wait(60)
    time.sleep(0.3)
    print("step", flush=True)
    return True
cache = shmcache.attach({pool_name!r})
registration.Registration.of(cache, types.SimpleNamespace(register=register))
began.wait()
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=120)
    assert (done.returncode, done.stdout) == (0, b"step\n")


def test_a_chunk_is_committed_only_after_its_copy_has_finished(cache):
    _, copier = copier_on(device := FakeDevice())
    visible = []
    device.before_finish = lambda: visible.append(cache.lookup(KEYS))
    assert copier.save(cache, KEYS, TABLE) == 4
    assert visible == [0]
    assert device.idle


def test_a_chunk_stays_pinned_until_its_copy_has_finished(cache):
    _, copier = copier_on(device := FakeDevice())
    copier.save(cache, KEYS, TABLE)
    pinned = []
    device.before_finish = lambda: pinned.append(cache.stats().as_dict()["bytes"]["pinned"])
    assert copier.load(cache, KEYS, TABLE) == 4
    assert pinned == [6 * MIB]


def test_a_chunk_recycled_under_a_late_copy_is_a_miss(pool_name):
    with shmcache.create(pool_name, size="16MiB", pin_timeout=0.1) as cache:
        _, copier = copier_on(device := FakeDevice())
        cache.put(KEYS[0], bytes(3 * MIB // 2))

        def recycle():
            time.sleep(0.2)
            cache.delete(KEYS[0])
            for key in range(100):
                cache.put(str(key), b"x" * (3 * MIB // 2))

        device.before_finish = recycle
        assert copier.load(cache, KEYS[:1], TABLE[:1]) == 0


def test_a_save_follows_the_compute_that_was_queued_before_its_mark(cache):
    layers, copier = copier_on(device := FakeDevice())
    for layer in layers:
        device.compute(layer.fill_, 7.0)
    device.wait_event(device.record_event())
    copier.save(cache, KEYS, TABLE[:1])
    assert (np.frombuffer(cache.get(KEYS[0]), dtype=np.float32) == 7).all()


def test_a_device_error_stores_nothing_and_leaves_no_reservation(cache):
    _, copier = copier_on(device := FakeDevice())
    device.before_finish = lambda: 1 / 0
    with pytest.raises(ZeroDivisionError):
        copier.save(cache, KEYS, TABLE)
    assert cache.lookup(KEYS) == 0
    assert cache.stats().as_dict()["bytes"]["writing"] == 0


def test_a_full_pool_ends_a_save_and_staging_never_grows(cache):
    _, copier = copier_on(device := FakeDevice(), blocks=48)
    keys = [bytes([i]) for i in range(16)]
    stored = copier.save(cache, keys, np.arange(48).reshape(16, 3))
    assert 0 < stored == cache.lookup(keys) < 16
    assert device.allocated == [2 * MIB]


def test_a_staging_buffer_too_small_for_one_block_is_refused_with_the_size_needed():
    with pytest.raises(ValueError, match="needs at least 528384"):
        StagedCopier(PagedKV(list(torch.rand(2, 4, MIB // 16))), Staging(FakeDevice(), 8192))


def test_strided_device_tensors_and_host_buffers_share_a_chunk(cache, monkeypatch):
    settle(cache, device := FakeDevice())
    staging = Staging(device, 64 << 10), threading.Lock()

    def parts():
        return [
            bytearray(np.random.bytes(3)),  # leaves all that follows misaligned
            torch.rand(700, 600).to(torch.bfloat16).t(),
            torch.rand(2, 300, 400)[:, ::2, 1:],
            np.random.rand(9, 5).T,
            torch.rand(300_000),
            torch.rand([]),
            torch.empty(0),
        ]

    def flat(parts):
        return b"".join(
            bytes(part.contiguous().view(-1).view(torch.uint8).numpy())
            if isinstance(part, torch.Tensor) and part.numel()
            else np.asarray(part).tobytes()
            for part in parts
        )

    # The larger parts play those on the GPU.
    monkeypatch.setattr(tensors, "_staging_for", lambda t: staging if t.nbytes > 1000 else None)
    source, target = parts(), parts()
    with cache.reserve("key", len(flat(source))) as reservation:
        tensors.write(cache, reservation, source)
    assert cache.get("key") == flat(source)
    with cache.pin("key") as pin:
        tensors.read(cache, pin, target)
        with pytest.raises(ValueError, match="but the parts have"):
            tensors.read(cache, pin, target[1:])
    assert flat(target) == flat(source)
    assert device.allocated == [64 << 10]


class OnDevice(torch.Tensor):
    """Passes for a tensor on a GPU."""

    is_cpu = False


@pytest.fixture
def gpu(cache, monkeypatch):
    settle(cache, device := FakeDevice())
    staging = Staging(device, 64 << 10), threading.Lock()
    monkeypatch.setattr(tensors, "_staging_for", lambda t: None if t.is_cpu else staging)
    return device


@pytest.mark.parametrize("strided", [False, True])
def test_put_and_get_into_take_device_tensors_by_dma_and_after_queued_compute(cache, gpu, strided):
    source, target = (torch.zeros(900, 1000, dtype=torch.bfloat16) for _ in range(2))
    if strided:
        source, target = source.t(), target.t()
    values = torch.rand(source.shape).to(torch.bfloat16)
    gpu.compute(source.copy_, values)
    assert cache.put("key", source.as_subclass(OnDevice)) == shmcache.PutResult.STORED
    gpu.compute(target.fill_, 3)  # it would overwrite a load that did not wait for it
    assert cache.get_into("key", target.as_subclass(OnDevice))

    assert torch.equal(target, values)
    assert sum(nbytes for nbytes, pinned in gpu.copies if pinned) == 2 * values.nbytes
    assert gpu.allocated == [64 << 10]
    with cache.pin("key") as pin:
        assert torch.equal(pin.tensor(), values)
    assert not cache.get_into("absent", target.as_subclass(OnDevice))
    with pytest.raises(ValueError, match="dtype"):
        cache.get_into("key", target.to(torch.float16).as_subclass(OnDevice))


def test_a_prefix_of_device_tensors_is_stored_and_loaded(cache, gpu):
    source, target = (torch.rand(4, 1000).as_subclass(OnDevice) for _ in range(2))
    assert cache.put_prefix(KEYS, list(source[:3])) == 3
    assert cache.get_prefix(KEYS, list(target)) == 3
    assert torch.equal(source[:3], target[:3])
    assert len(gpu.copies) >= 6


def test_a_prefix_may_mix_device_tensors_with_lists_on_the_host(cache, gpu):
    on_device = torch.arange(3, dtype=torch.uint8).as_subclass(OnDevice)
    assert cache.put_prefix(KEYS, [on_device, [b"ab", bytearray(b"c")], b"d"]) == 3
    assert [cache.get(key) for key in KEYS[:3]] == [b"\0\1\2", b"abc", b"d"]


def test_a_device_error_in_put_stores_nothing(cache, gpu):
    gpu.before_finish = lambda: 1 / 0
    with pytest.raises(ZeroDivisionError):
        cache.put("key", torch.rand(9).as_subclass(OnDevice))
    assert "key" not in cache
