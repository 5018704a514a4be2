"""Which calls break a graph capture."""

import ctypes
from concurrent.futures import ThreadPoolExecutor

import pytest
from cuda_driver import GLOBAL, RELAXED, THREAD_LOCAL, Driver, refused, view
from test_ptx import KERNEL

UNSAFE = {
    "register": lambda cuda: cuda.host_memory(),
    "allocate": lambda cuda: cuda.device_memory(),
    "allocate pinned": lambda cuda: cuda.create("cuMemHostAlloc", 8, 0),
    "load a module": lambda cuda: cuda.kernel(KERNEL, "spread"),
    "wait for a stream": lambda cuda: cuda.finish(cuda.stream()),
    "wait for an event": lambda cuda: cuda.call("cuEventSynchronize", cuda.record(cuda.stream())),
    "query an event": lambda cuda: cuda.call("cuEventQuery", cuda.create("cuEventCreate", 0)),
}


def on_another_thread(cuda, mode, action):
    def run():
        Driver()
        cuda.call("cuThreadExchangeStreamCaptureMode", ctypes.byref(ctypes.c_int(mode)))
        action(cuda)

    with ThreadPoolExecutor(1) as other:
        other.submit(run).result()


def begin(cuda, mode=GLOBAL):
    cuda.call("cuStreamBeginCapture_v2", stream := cuda.stream(), mode)
    return stream


def end(cuda, stream):
    cuda.call("cuStreamEndCapture", stream, ctypes.byref(graph := ctypes.c_uint64()))
    return graph.value


def assert_breaks(cuda, stream, error, action):
    with refused(error):
        action()
    with refused("STREAM_CAPTURE_INVALIDATED"):
        end(cuda, stream)


@pytest.mark.parametrize("action", UNSAFE.values(), ids=UNSAFE)
def test_an_unsafe_call_on_another_thread_breaks_a_global_capture(cuda, action):
    def elsewhere():
        on_another_thread(cuda, GLOBAL, action)

    assert_breaks(cuda, begin(cuda), "STREAM_CAPTURE_UNSUPPORTED", elsewhere)


@pytest.mark.parametrize("action", UNSAFE.values(), ids=UNSAFE)
@pytest.mark.parametrize(("capture", "thread"), [(GLOBAL, RELAXED), (THREAD_LOCAL, GLOBAL)])
def test_a_relaxed_thread_or_a_local_capture_makes_it_safe(cuda, action, capture, thread):
    stream = begin(cuda, capture)
    on_another_thread(cuda, thread, action)
    assert end(cuda, stream)


def test_an_unsafe_call_breaks_the_threads_own_local_capture(cuda):
    assert_breaks(cuda, begin(cuda, THREAD_LOCAL), "STREAM_CAPTURE_UNSUPPORTED", cuda.device_memory)


def test_not_even_a_relaxed_thread_may_wait_for_the_whole_device(cuda):
    def elsewhere():
        on_another_thread(cuda, RELAXED, lambda cuda: cuda.call("cuCtxSynchronize"))

    assert_breaks(cuda, begin(cuda), "STREAM_CAPTURE_UNSUPPORTED", elsewhere)


def test_the_host_may_not_wait_for_a_captured_event(cuda):
    event = cuda.record(stream := begin(cuda, RELAXED))
    assert_breaks(cuda, stream, "CAPTURED_EVENT", lambda: cuda.call("cuEventSynchronize", event))


def test_a_capture_may_not_wait_for_work_outside_it(cuda):
    event, stream = cuda.record(cuda.stream()), begin(cuda)
    assert_breaks(
        cuda,
        stream,
        "STREAM_CAPTURE_ISOLATION",
        lambda: cuda.call("cuStreamWaitEvent", stream, event, 0),
    )


def test_a_stream_that_waits_for_a_captured_event_runs_only_with_the_graph(cuda):
    memory, side = cuda.device_memory(), cuda.stream()
    cuda.call("cuStreamWaitEvent", side, cuda.record(stream := begin(cuda)), 0)
    cuda.fill(memory, 1, side)
    cuda.call("cuStreamWaitEvent", stream, cuda.record(side), 0)
    executable = cuda.create("cuGraphInstantiateWithFlags", end(cuda, stream), 0)
    cuda.call("cuCtxSynchronize")
    assert view(memory)[0] == 0
    cuda.call("cuGraphLaunch", executable, stream)
    cuda.finish(stream)
    assert view(memory)[0] == 1
