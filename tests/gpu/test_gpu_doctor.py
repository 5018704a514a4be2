"""`shmcache doctor --gpu`."""

import json
import os
import subprocess
import sys

import pytest
from click.testing import CliRunner
from gpu_support import FIRST_METHOD, HAS_BATCH, MIB, USABLE_METHODS
from pages import code_blocks

from shmcache._device.driver import DeviceError, Driver
from shmcache._diagnostics import gpu as diagnostics
from shmcache._pool import limits
from shmcache.cli import main

on_the_stand_in = pytest.mark.skipif(
    "stand_in" not in sys.modules, reason="needs a CUDA GPU of a known size, as the stand-in is"
)


@pytest.fixture
def doctor(pool_name, monkeypatch):
    monkeypatch.setattr(diagnostics, "KV_BYTES", 16 * MIB)
    monkeypatch.setattr(diagnostics, "REGISTERED_BYTES", 64 * MIB)
    _, *command = code_blocks("engines/gpu.md", "sh")[0].split()

    def doctor(*flags):
        result = CliRunner().invoke(main, [*command, "--json", "--pool", pool_name, *flags])
        return json.loads(result.stdout)

    return doctor


def checks(report, name):
    return [check for check in report["checks"] if check["check"] == name]


def refuse(*arguments):
    raise DeviceError("refused")


@pytest.mark.parametrize("broken", [False, True])
def test_doctor_proves_and_measures_each_method(doctor, monkeypatch, broken):
    if broken:
        monkeypatch.setattr(Driver, "launch", refuse)
    working = [method for method in USABLE_METHODS if not (broken and method == "kernel")]
    report = doctor()
    public_keys = {"method", "page_bytes", "load_gb_per_second", "save_gb_per_second", "chosen"}
    assert all(set(speed) == public_keys for speed in report["gpu_speeds"])
    statuses = [check["status"] for check in checks(report, "gpu")]
    assert statuses == ["ok"] + ["warning"] * (broken + (not HAS_BATCH))
    chosen = [speed["method"] for speed in report["gpu_speeds"] if speed["chosen"]]
    assert chosen == ([working[0]] * 4 if broken else ["kernel"] * 3 + [FIRST_METHOD])
    assert len(report["gpu_speeds"]) == 1 + 4 * len(working)


def test_doctor_tries_only_a_forced_method(doctor, monkeypatch):
    monkeypatch.setenv("SHMCACHE_COPY_METHOD", "kernel")
    monkeypatch.setattr(Driver, "copy_batch", lambda *arguments: pytest.fail("this would hang"))
    assert {speed["method"] for speed in doctor()["gpu_speeds"]} == {"plain", "kernel"}


@on_the_stand_in
@pytest.mark.parametrize("with_pool", [False, True])
def test_doctor_measures_what_registering_costs(doctor, request, monkeypatch, with_pool):
    stand_in = sys.modules["stand_in"]
    stand_in.configure(page_table_mib=64)
    monkeypatch.setattr(diagnostics, "PAGE_SIZES", ())
    if with_pool:
        request.getfixturevalue("cache")
    # The stand-in has no part in the kernel, so this plays one that keeps 16 bytes for each page.
    monkeypatch.setattr(
        diagnostics, "_kernel_bytes", lambda: stand_in.counts()["registered_bytes"] // 256
    )
    small, large = doctor("--size", "1GiB"), doctor("--size", "32GiB")
    cost = small["gpu_registration"]
    assert (cost["gpu_bytes_per_gib"], cost["kernel_bytes_per_gib"]) == (64 * MIB, 4 * MIB)
    (fine,), (tight,) = checks(small, "gpu memory"), checks(large, "gpu memory")
    assert (fine["status"], tight["status"]) == ("ok", "warning")
    assert "2 GiB on the GPU and 128 MiB in the kernel" in tight["detail"]
    assert "SHMCACHE_REGISTRATION_MEMORY=2176MiB" in tight["fix"][0]


@on_the_stand_in
@pytest.mark.parametrize("size", ["auto", "80%"])
def test_doctor_judges_a_size_that_is_relative_to_the_machine(doctor, monkeypatch, size):
    sys.modules["stand_in"].configure(page_table_mib=64)
    monkeypatch.setattr(diagnostics, "PAGE_SIZES", ())
    monkeypatch.setattr(limits, "size_of", lambda *arguments, **keywords: 32 << 30)
    (finding,) = checks(doctor("--size", size), "gpu memory")
    assert finding["status"] == "warning"
    assert "For 32 GiB, that is 2 GiB on the GPU" in finding["detail"]


@on_the_stand_in
def test_doctor_makes_no_context_on_a_gpu_that_an_engine_has_filled(pool_name):
    script = f"""
import atexit, ctypes, stand_in, torch
from shmcache.cli import main
driver, context = stand_in.driver, ctypes.c_void_p()
driver.cuInit(0)
driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0)
driver.cuCtxPushCurrent_v2(context)
assert not driver.cuMemAlloc_v2(ctypes.byref(ctypes.c_void_p()), ctypes.c_size_t(77 << 30))
driver.cuCtxPopCurrent_v2(None)
driver.cuDevicePrimaryCtxRelease_v2(0)  # The memory stays taken, as another process's would.
atexit.register(lambda: print("context:", torch._C._cuda_hasPrimaryContext(0)))
main(["doctor", "--gpu", "--pool", {pool_name!r}])
"""
    wide = os.environ | {"COLUMNS": "400"}
    done = subprocess.run(
        [sys.executable, "-c", script],
        capture_output=True,
        text=True,
        timeout=300,
        env=wide,
        cwd="/",
    )
    assert "The check did not run" in done.stdout, done.stderr
    assert done.stdout.endswith("context: False\n")
