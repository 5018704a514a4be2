"""A bad variable for the GPU path is an error at once, with or without a GPU."""

import os

import pytest
from click.testing import CliRunner

import shmcache
from shmcache._device.settings import forced_method, registration_memory
from shmcache.cli import main

BAD = [
    ("SHMCACHE_COPY_METHOD", "fast", "must be one of auto, batch, kernel, torch, not 'fast'"),
    ("SHMCACHE_REGISTRATION_MEMORY", "512", "Did you mean 512MiB"),
    ("SHMCACHE_REGISTRATION_MEMORY", "lots", "is not a size"),
]


@pytest.mark.parametrize(("variable", "value", "cause"), BAD)
def test_bad_value_is_refused_before_a_pool_is_made(pool_name, monkeypatch, variable, value, cause):
    monkeypatch.setenv(variable, value)
    with pytest.raises(ValueError, match=f"{variable}.*{cause}"):
        shmcache.create(pool_name, size="16MiB")
    with pytest.raises(ValueError, match=variable):
        shmcache.attach(pool_name)
    assert not os.path.exists(f"/dev/shm/shmcache.{pool_name}")
    result = CliRunner().invoke(main, ["doctor", "--pool", pool_name])
    assert (result.exit_code, cause in result.stderr) == (2, True)


@pytest.mark.parametrize(
    ("method", "memory", "expected"),
    [("", "", (None, None)), ("Auto", "0", (None, 0)), (" KERNEL\r", "2 GiB", ("kernel", 2 << 30))],
)
def test_values_are_read_as_typed(monkeypatch, method, memory, expected):
    monkeypatch.setenv("SHMCACHE_COPY_METHOD", method)
    monkeypatch.setenv("SHMCACHE_REGISTRATION_MEMORY", memory)
    assert (forced_method(), registration_memory()) == expected
