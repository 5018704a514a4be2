"""The rules of pinned and registered memory."""

import ctypes
import mmap

import pytest
import stand_in
from cuda_driver import PAGE, refused, view


def plain(cuda, target, source, size, stream):
    cuda.copy(target, source, stream, size)


def batched(cuda, target, source, size, stream):
    cuda.batch([(target, source, size)], stream)


@pytest.mark.parametrize("copy", [plain, batched])
@pytest.mark.parametrize("neighbour", [False, True])
def test_a_copy_may_not_run_past_the_end_of_a_registration(cuda, copy, neighbour):
    host, device = cuda.host_memory(2, registered=False), cuda.device_memory()
    cuda.register(host)
    if neighbour:
        cuda.register(host + PAGE)
    copy(cuda, device, host + PAGE - 8, 8, cuda.stream())
    for ends in [(device, host + PAGE - 8), (host + PAGE - 8, device)]:
        with refused("INVALID_VALUE"):
            copy(cuda, *ends, 9, cuda.stream())


def test_a_copy_may_not_run_past_the_end_of_an_allocation(cuda):
    with refused("INVALID_VALUE"):
        cuda.copy(cuda.device_memory(100), cuda.host_memory(), cuda.stream(), 101)


@pytest.mark.parametrize("copy", [plain, batched])
def test_a_copy_that_starts_in_pageable_memory_blocks_and_is_counted(cuda, copy):
    host, device = cuda.host_memory(2, registered=False), cuda.device_memory()
    cuda.register(host + PAGE)
    cuda.fill(device, 5, stream := cuda.stream())
    with stand_in.counting() as calls:
        copy(cuda, host + 8, device, PAGE, stream)
    assert (view(host + 8) == 5).all()
    assert calls["pageable_copies"] == 1


@pytest.mark.parametrize(("registered", "expected"), [(True, 2), (False, 1)])
def test_only_a_pinned_source_is_read_after_the_call(cuda, registered, expected):
    host, device = cuda.host_memory(registered=registered), cuda.device_memory()
    view(host)[:] = 1
    cuda.copy(device, host, stream := cuda.stream())
    view(host)[:] = 2
    cuda.finish(stream)
    assert view(device)[0] == expected


def test_registrations_may_not_overlap_and_end_by_their_first_address(cuda):
    host = cuda.host_memory(2)
    with refused("HOST_MEMORY_ALREADY_REGISTERED"):
        cuda.register(host + PAGE)
    with refused("HOST_MEMORY_NOT_REGISTERED"):
        cuda.call("cuMemHostUnregister", host + PAGE)
    with refused("INVALID_VALUE"):
        cuda.register(PAGE)  # nothing is mapped there


def test_unregistering_under_a_queued_copy_faults_the_device_for_good(cuda):
    host = cuda.host_memory()
    cuda.copy(cuda.device_memory(), host, stream := cuda.stream())
    cuda.call("cuMemHostUnregister", host)
    with refused("ILLEGAL_ADDRESS"):
        cuda.finish(stream)
    with refused("ILLEGAL_ADDRESS"):
        cuda.stream()
    (violation,) = stand_in.take_violations()
    assert "before its copy ran" in violation


def test_only_a_plain_copy_translates_the_address_of_registered_memory(cuda):
    stand_in.configure(host_pointers=False)
    ends, stream = (cuda.device_memory(), cuda.host_memory()), cuda.stream()
    plain(cuda, *ends, PAGE, stream)
    cuda.finish(stream)
    batched(cuda, *ends, PAGE, stream)
    with refused("ILLEGAL_ADDRESS"):
        cuda.finish(stream)


def test_unmapping_registered_memory_is_a_violation(cuda):
    with mmap.mmap(-1, PAGE) as mapping:
        cuda.register(ctypes.addressof(ctypes.c_char.from_buffer(mapping)))
    (violation,) = stand_in.take_violations()
    assert "unmapped while it was registered" in violation


def test_a_copy_may_span_mappings_of_one_reservation_but_not_its_holes(cuda):
    size = 2 << 20
    base = cuda.create("cuMemAddressReserve", 3 * size, 0, 0, 0)
    for address in (base, base + size):
        cuda.call("cuMemMap", address, size, 0, cuda.create("cuMemCreate", size, 0, 0), 0)
    host, stream = cuda.host_memory(), cuda.stream()
    cuda.copy(base + size - 8, host, stream)
    with refused("INVALID_VALUE"):
        cuda.copy(base + 2 * size - 8, host, stream)


def free_mib(cuda):
    free, total = ctypes.c_size_t(), ctypes.c_size_t()
    cuda.call("cuMemGetInfo_v2", ctypes.byref(free), ctypes.byref(total))
    return free.value >> 20


def test_each_registered_gib_takes_two_mib_of_the_device_until_it_is_full(cuda):
    with mmap.mmap(-1, 8 << 30) as mapping:
        address, before = ctypes.addressof(ctypes.c_char.from_buffer(mapping)), free_mib(cuda)
        cuda.register(address, 8 << 30)
        during = free_mib(cuda)
        cuda.call("cuMemHostUnregister", address)
        assert (before - during, before - free_mib(cuda)) == (16, 0)
        stand_in.configure(memory_mib=8)
        with refused("OUT_OF_MEMORY"):
            cuda.register(address, 8 << 30)
