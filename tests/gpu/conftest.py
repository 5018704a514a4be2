"""These tests run on a real GPU, and on the stand-in for CUDA. They need only torch and pytest."""

import pytest
from support import as_engine

try:
    import torch
except ImportError:
    torch, collect_ignore_glob = None, ["test_*.py"]


@pytest.fixture(autouse=True)
def gpu(monkeypatch):
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")
    from shmcache._device.gpu import gpu_of

    for name in ("SHMCACHE_COPY_METHOD", "SHMCACHE_REGISTRATION_MEMORY"):
        monkeypatch.delenv(name, raising=False)
    yield gpu_of(torch.device("cuda", 0))
    torch.cuda.synchronize()


@pytest.fixture
def unchecked():
    """The next `put` of a tensor chooses and checks its method anew."""
    from shmcache._device import tensors

    tensors._copier_for.cache_clear()
    yield
    tensors._copier_for.cache_clear()


@pytest.fixture
def small_steps(monkeypatch):
    """Registration takes steps that chunks cross."""
    monkeypatch.setattr("shmcache._device.host_range.LARGE_STEP", 2 << 20)
    monkeypatch.setattr("shmcache._device.host_range.SMALL_STEP", 1 << 20)


@pytest.fixture
def cache(cache):
    return as_engine(cache)
