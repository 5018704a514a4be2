"""Other threads run while a large copy is under way."""

import sys
import threading
import time

import pytest
from support import MIB, eventually

VALUE = bytes(range(256)) * (8 * MIB // 256)


@pytest.fixture
def ticks():
    """A list that another thread adds to, but only when this one lets go of the GIL."""
    ticks, stop, interval = [], threading.Event(), sys.getswitchinterval()

    def tick():
        while not stop.is_set():
            ticks.append(None)
            time.sleep(0.0001)

    sys.setswitchinterval(1000)
    thread = threading.Thread(target=tick)
    thread.start()
    yield ticks
    stop.set()
    thread.join()
    sys.setswitchinterval(interval)


@pytest.mark.parametrize("call", ["get", "get_into", "get_prefix"])
def test_read_releases_the_gil(cache, ticks, call):
    out = bytearray(len(VALUE))
    arguments = {"get": ["key"], "get_into": ["key", out], "get_prefix": [["key"], [out]]}[call]
    assert cache.put("key", VALUE)

    def other_thread_ran():
        before = len(ticks)
        assert getattr(cache, call)(*arguments)
        return len(ticks) > before

    eventually(other_thread_ran)


@pytest.mark.parametrize("nbytes", [0, 65535, 65536, 65537, MIB + 13, 8 * MIB])
def test_get_gives_the_same_bytes_at_any_size(cache, nbytes):
    assert cache.put("key", VALUE[:nbytes])
    assert cache.get("key") == VALUE[:nbytes]
