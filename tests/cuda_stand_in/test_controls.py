"""What a test can ask of the stand-in."""

import ctypes
import os
import subprocess
import sys

import pytest
import stand_in
from cuda_driver import PAGE, refused, view
from test_ptx import spread


def copied(cuda):
    """How many bytes of a page of ones arrive by a batch copy."""
    host, device, stream = cuda.host_memory(), cuda.device_memory(), cuda.stream()
    view(host)[:] = 1
    cuda.batch([(device + at, host + at, PAGE // 2) for at in (0, PAGE // 2)], stream)
    cuda.finish(stream)
    return (view(device) == 1).sum()


def test_calls_are_counted_by_kind(cuda):
    with stand_in.counting() as calls:
        copied(cuda)
    assert calls["cuMemcpyBatchAsync"] == calls["cuMemHostRegister"] == 1
    assert (calls["batched_copies"], calls["copied_bytes"]) == (2, PAGE)


def test_chosen_calls_fail(cuda):
    stand_in.fail("cuMemHostRegister", 2, after=1, times=1)
    cuda.host_memory()
    with refused("OUT_OF_MEMORY"):
        cuda.host_memory()
    cuda.host_memory()


def test_a_corrupted_copy_or_kernel_gets_one_byte_wrong(cuda):
    stand_in.corrupt("cuMemcpyBatchAsync", times=1)
    assert [copied(cuda), copied(cuda)] == [PAGE - 1, PAGE]
    spread(cuda, right := cuda.device_memory())
    stand_in.corrupt("cuLaunchKernel")
    spread(cuda, wrong := cuda.device_memory())
    assert (view(right) != view(wrong)).sum() == 1


def test_a_copy_can_fault_after_it_was_accepted(cuda):
    stand_in.fault("cuMemcpyAsync")
    cuda.copy(cuda.device_memory(), cuda.host_memory(), stream := cuda.stream())
    with refused("ILLEGAL_ADDRESS"):
        cuda.finish(stream)


def test_bytes_can_stay_where_they_are(cuda):
    stand_in.configure(move_bytes=False)
    assert copied(cuda) == 0


@pytest.mark.parametrize(("version", "has_batch"), [(12040, False), (12080, True)])
def test_an_old_driver_lacks_the_newer_batch_copies(cuda, version, has_batch):
    stand_in.configure(driver_version=version)
    assert cuda.create("cuDriverGetVersion") == version
    function = (ctypes.c_void_p * 1)()
    cuda.call("cuGetProcAddress_v2", b"cuMemcpyBatchAsync", function, 12080, 0, 0)
    assert bool(function[0]) == has_batch
    with refused("NOT_SUPPORTED"):
        copied(cuda)
    assert len(stand_in.take_violations()) == 1


def test_a_call_that_is_not_implemented_says_so(cuda):
    with refused("NOT_SUPPORTED"):
        cuda.call("cuMemAllocManaged")
    assert stand_in.take_violations() == ["cuMemAllocManaged is not implemented"]


@pytest.mark.parametrize(
    ("settings", "status"), [("seed=1 fail=cuInit:0:1:100", 100), ("sed=1", 2)]
)
def test_settings_come_from_the_environment_too(settings, status):
    program = "import stand_in; exit(stand_in.driver.cuInit(0))"
    environment = os.environ | {"CUDA_STAND_IN": settings}
    assert subprocess.run([sys.executable, "-c", program], env=environment).returncode == status
