"""Work runs late, and only events and synchronisation order it."""

import ctypes
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import stand_in
from cuda_driver import ANY_ORDER, PAGE, Driver, refused, view
from support import eventually

SEEDS = range(16)


def race(cuda, seed, fence):
    """What a copy reads while another stream fills its source with ones."""
    stand_in.configure(seed=seed)
    writer, reader = cuda.stream(), cuda.stream()
    source, target = cuda.device_memory(), cuda.host_memory()
    cuda.fill(source, 1, writer)
    if fence:
        cuda.call("cuStreamWaitEvent", reader, cuda.record(writer), 0)
    cuda.copy(target, source, reader)
    cuda.finish(reader)
    cuda.finish(writer)
    return view(target)[0]


def is_done(event):
    return stand_in.driver.cuEventQuery(ctypes.c_uint64(event)) == 0


def test_nothing_runs_until_the_host_waits(cuda):
    stream, memory = cuda.stream(), cuda.device_memory()
    cuda.fill(memory, 1, stream)
    event = cuda.record(stream)
    cuda.fill(memory, 2, stream)
    assert view(memory)[0] == 0
    cuda.call("cuEventSynchronize", event)
    assert view(memory)[0] == 1
    cuda.finish(stream)
    assert view(memory)[0] == 2


def test_the_seed_decides_a_race_and_seed_zero_always_loses_it(cuda):
    outcomes = [race(cuda, seed, fence=False) for seed in SEEDS]
    assert outcomes[0] == 0
    assert set(outcomes) == {0, 1}
    assert outcomes == [race(cuda, seed, fence=False) for seed in SEEDS]


def test_an_event_orders_two_streams_under_every_seed(cuda):
    assert {race(cuda, seed, fence=True) for seed in SEEDS} == {1}


def test_a_wait_refers_to_the_record_that_came_before_it(cuda):
    writer, reader, memory = cuda.stream(), cuda.stream(), cuda.device_memory()
    cuda.call("cuStreamWaitEvent", reader, event := cuda.record(writer), 0)
    cuda.fill(memory, 1, writer)
    cuda.call("cuEventRecord", event, writer)
    cuda.finish(reader)
    assert view(memory)[0] == 0


@pytest.mark.parametrize("blocking", [False, True])
def test_only_a_blocking_stream_waits_for_the_legacy_stream(cuda, blocking):
    stream, memory = cuda.stream(blocking=blocking), cuda.device_memory()
    cuda.fill(memory, 1, 0)
    cuda.call("cuEventSynchronize", cuda.record(stream))
    assert view(memory)[0] == blocking


def test_polling_makes_progress_except_on_a_held_stream(cuda):
    stuck, free = cuda.stream(), cuda.stream()
    with stand_in.held(stuck):
        first, second = cuda.record(stuck), cuda.record(free)
        assert not is_done(first)
        assert not is_done(second)
        eventually(lambda: is_done(second))
        assert not is_done(first)
    eventually(lambda: is_done(first))


@pytest.mark.parametrize("old", [False, True])
def test_the_copies_of_a_batch_have_no_order(cuda, old):
    stream, source, target = cuda.stream(), cuda.host_memory(), cuda.device_memory()
    view(source)[:2] = 1, 2
    outcomes = set()
    for seed in SEEDS:
        stand_in.configure(seed=seed)
        cuda.batch([(target, source, 1), (target, source + 1, 1)], stream, old=old)
        cuda.finish(stream)
        outcomes.add(view(target)[0])
    assert outcomes == {1, 2}


def test_a_batch_that_waives_stream_order_reads_stale_device_memory(cuda):
    stream, source, target = cuda.stream(), cuda.device_memory(), cuda.host_memory()
    cuda.fill(source, 1, stream)
    cuda.batch([(target, source, PAGE)], stream, order=ANY_ORDER)
    cuda.finish(stream)
    assert view(target)[0] == 0


def test_a_batch_refuses_the_legacy_stream(cuda):
    with refused("INVALID_VALUE"):
        cuda.batch([(cuda.device_memory(), cuda.host_memory(), PAGE)], 0)


def test_a_thread_needs_a_context_and_an_event_belongs_to_its_device(cuda):
    with refused("INVALID_CONTEXT"), ThreadPoolExecutor(1) as other:
        other.submit(cuda.stream).result()
    event = cuda.record(cuda.stream())
    with Driver(device=1) as second, refused("INVALID_HANDLE"):
        second.call("cuEventRecord", event, second.stream())


def test_a_forked_child_cannot_use_the_device(cuda):
    if not (child := os.fork()):
        os._exit(stand_in.driver.cuCtxSynchronize())
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 3  # not initialised
