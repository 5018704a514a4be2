"""The copy path: every loop moves every byte and no other, and its threads keep out of the way."""

import os
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from support import KIB, MIB, chain

from shmcache import Spans
from shmcache._pool import copy_threads
from shmcache._pool.native import NULL, OK, lib
from shmcache._util import procfs

GUARD = 0xA5
EDGES = [0, 1, 31, 32, 33, 63, 64, 65, 127, 128, 129, 1023, 1024, 1025, 2047, 4095, 4096, 4097]
LARGE = [16 * KIB + 1, 64 * KIB - 1, 128 * KIB + 65, MIB - 1, MIB, 3 * MIB + 4099]


def loops_of_this_cpu():
    flags = Path("/proc/cpuinfo").read_text().split()
    return ["portable"] + [
        loop for loop, flag in [("avx2", "avx2"), ("avx512", "avx512f")] if flag in flags
    ]


@pytest.fixture(params=[*loops_of_this_cpu(), "automatic"])
def loop(request):
    name = NULL if request.param == "automatic" else request.param.encode()
    assert lib.shmc_force_copy_loop(name) == OK
    yield
    lib.shmc_force_copy_loop(NULL)


@pytest.fixture(params=[1, 3], ids="{}-threads".format)
def threads(request, cache):
    lib.shmc_set_copy_threads(request.param)
    yield
    copy_threads.configure_copy_threads.__wrapped__()


def noise(nbytes, seed=0):
    return np.frombuffer(np.random.default_rng([nbytes, seed]).bytes(nbytes), np.uint8)


def guarded(nbytes, misalignment):
    """A buffer of guard bytes, and a window in it that starts so far into a cache line."""
    buffer = np.full(nbytes + 512, GUARD, np.uint8)
    start = 128 + -buffer.ctypes.data % 64 + misalignment
    return buffer, slice(start, start + nbytes)


def round_trip(cache, nbytes, source_misalignment, out_misalignment):
    source, window = guarded(nbytes, source_misalignment)
    source[window] = expected = noise(nbytes, source_misalignment)
    assert cache.put("key", source[window])
    assert cache.get("key") == expected.tobytes()

    out, window = guarded(nbytes, out_misalignment)
    assert cache.get_into("key", out[window])
    assert np.array_equal(out[window], expected)
    out[window] = GUARD
    assert (out == GUARD).all()
    assert cache.delete("key")


def scattered(lengths, rng):
    """Spans in random order with odd gaps, their buffer, and where each byte of them lies."""
    order = rng.permutation(len(lengths))
    ends = np.cumsum(lengths[order] + rng.integers(0, 70, len(lengths)))
    starts = np.empty_like(lengths)
    starts[order] = ends - lengths[order]
    buffer = np.full(ends[-1] + 64, GUARD, np.uint8)
    places = np.repeat(starts - np.cumsum(lengths) + lengths, lengths) + np.arange(lengths.sum())
    return Spans(buffer.ctypes.data + starts, lengths, buffer), buffer, places


def test_small_values_survive_every_alignment(cache, loop):
    for nbytes in EDGES:
        for misalignment in range(64):
            round_trip(cache, nbytes, misalignment * 7 % 64, misalignment)


@pytest.mark.parametrize("nbytes", LARGE)
def test_large_values_of_odd_sizes_survive(cache, loop, threads, nbytes):
    for source_misalignment, out_misalignment in [(0, 0), (1, 63), (16, 33)]:
        round_trip(cache, nbytes, source_misalignment, out_misalignment)


def test_a_batch_is_gathered_and_scattered_across_ragged_spans(cache, loop, threads):
    rng = np.random.default_rng(1)
    choices = [0, 1, 63, 64, 100, 4096, 8191, 8192, 65537, 300_001]
    shapes = [rng.choice(choices, count) for count in (1, 40, 3, 25)] + [np.array([0, 0])]
    keys = chain("prompt", len(shapes))
    expected = [noise(int(lengths.sum())) for lengths in shapes]
    sources = [scattered(lengths, rng) for lengths in shapes]
    for (_, buffer, places), value in zip(sources, expected, strict=True):
        buffer[places] = value
    assert cache.put_prefix(keys, [spans for spans, _, _ in sources]) == len(keys)
    assert [cache.get(key) for key in keys] == [value.tobytes() for value in expected]

    outs = [scattered(rng.permutation(lengths), rng) for lengths in shapes]
    assert cache.get_prefix(keys, [spans for spans, _, _ in outs]) == len(keys)
    for (_, buffer, places), value in zip(outs, expected, strict=True):
        assert np.array_equal(buffer[places], value)
        buffer[places] = GUARD
        assert (buffer == GUARD).all()


def test_a_store_leaves_the_next_chunk_alone(cache, loop):
    keys = ["before", "between", "after"]
    for key in keys:
        assert cache.put(key, bytes([GUARD]) * 64 * KIB)
    assert cache.delete("between")
    assert cache.put("between", noise(64 * KIB + 1)[1:])
    assert cache.get("before") == cache.get("after") == bytes([GUARD]) * 64 * KIB


def test_callers_that_copy_at_once_each_get_their_own_bytes(cache, threads):
    def work(caller):
        value, out = noise(2 * MIB + caller), np.empty(2 * MIB + caller, np.uint8)
        for turn in range(8):
            key = f"{caller}/{turn}"
            out[:] = 0
            assert cache.put(key, value) and cache.get_into(key, out) and cache.delete(key)
            assert np.array_equal(out, value)

    with ThreadPoolExecutor(4) as callers:
        list(callers.map(work, range(4)))


@pytest.mark.parametrize("nbytes", [64 * KIB + 1, MIB + 4099])
def test_a_buffer_gets_the_right_bytes_whether_it_is_new_or_reused(cache, nbytes):
    values = [noise(nbytes, seed) for seed in range(3)]
    assert cache.put_prefix(keys := chain("prompt", 3), values) == 3
    buffers = [np.zeros(nbytes, np.uint8) for _ in range(7)]
    for turn, which in enumerate(np.random.default_rng(0).integers(7, size=100)):
        assert cache.get_into(keys[turn % 3], buffers[which])
        assert np.array_equal(buffers[which], values[turn % 3])


def test_a_loop_that_this_cpu_lacks_cannot_be_forced():
    for name in {"avx2", "avx512", "nonsense"} - set(loops_of_this_cpu()):
        assert lib.shmc_force_copy_loop(name.encode()) == lib.SHMC_MISS


PRELUDE = """
import os, pathlib, sys, time
import numpy as np
import shmcache
from support import eventually

def copy(nbytes=4 << 20):
    value = np.random.default_rng().integers(0, 256, nbytes, np.uint8)
    out = np.zeros_like(value)
    with shmcache.attach(sys.argv[1], namespace=str(os.getpid())) as cache:
        assert cache.put("key", value) and cache.get_into("key", out) and cache.delete("key")
    assert np.array_equal(out, value)

def helpers():
    tasks = pathlib.Path("/proc/self/task").iterdir()
    return [task for task in tasks if (task / "comm").read_text() == "shmcache-copy\\n"]

def status(task):
    return dict(line.split(":\\t", 1) for line in (task / "status").read_text().splitlines())

def thread_count():
    return len(os.listdir("/proc/self/task"))
"""


@pytest.fixture
def fresh_process(cache, pool_name):
    """Runs code in a process that has copied nothing yet, and returns what it printed."""

    def run(code, setting=""):
        done = subprocess.run(
            [sys.executable, "-c", PRELUDE + textwrap.dedent(code), pool_name],
            env=os.environ
            | {"SHMCACHE_COPY_THREADS": setting, "PYTHONPATH": os.pathsep.join(sys.path)},
            capture_output=True,
            text=True,
            timeout=120,
        )
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    return run


@pytest.mark.parametrize("cpus", [1, 2])
def test_threads_follow_the_cpus_that_the_process_may_use(fresh_process, cpus):
    started = fresh_process(f"""
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:{cpus}])
        before = thread_count()
        copy()
        print(thread_count() - before)
    """)
    assert int(started) == min(cpus, copy_threads.usable_cpus()) - 1


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, 64),
        ({"cpu.max": "max 100000"}, 64),
        ({"cpu.max": "250000 100000"}, 2),
        ({"cpu.max": "50000 100000"}, 1),
        ({"cpu.cfs_quota_us": "300000", "cpu.cfs_period_us": "100000"}, 3),
        ({"cpu.cfs_quota_us": "-1", "cpu.cfs_period_us": "100000"}, 64),
    ],
)
def test_a_cgroup_ration_counts_as_fewer_cpus(tmp_path, monkeypatch, files, expected):
    for name, text in files.items():
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)))
    monkeypatch.setattr(procfs, "cgroup_folders", lambda _: [tmp_path])
    assert copy_threads.usable_cpus() == expected


@pytest.mark.parametrize("setting", ["0", "65", "-1", "two"])
def test_a_bad_number_of_threads_is_refused_by_name(monkeypatch, setting):
    monkeypatch.setenv("SHMCACHE_COPY_THREADS", setting)
    with pytest.raises(ValueError, match="SHMCACHE_COPY_THREADS"):
        copy_threads.configure_copy_threads.__wrapped__()


def test_threads_start_only_for_a_large_copy_then_sleep_and_take_no_signal(fresh_process):
    fresh_process(
        """
        before = thread_count()
        copy(64 << 10)
        assert thread_count() == before
        copy()
        eventually(lambda: len(helpers()) == 2, 60)

        def asleep_for_a_while():
            first = [status(task) for task in helpers()]
            time.sleep(0.3)
            return all(
                then["State"][0] == now["State"][0] == "S"
                and then["voluntary_ctxt_switches"] == now["voluntary_ctxt_switches"]
                for then, now in zip(first, map(status, helpers()))
            )

        eventually(asleep_for_a_while, 60)
        sigint_and_sigterm = 1 << 1 | 1 << 14
        for task in helpers():
            assert int(status(task)["SigBlk"], 16) & sigint_and_sigterm == sigint_and_sigterm
        """,
        setting="3",
    )


def test_a_child_forked_in_the_middle_of_a_copy_gets_threads_of_its_own(fresh_process):
    fresh_process(
        """
        import threading

        cache = shmcache.attach(sys.argv[1])
        out = np.ones(8 << 20, np.uint8)
        assert cache.put("busy", out)
        stop = threading.Event()

        def keep_copying():
            while not stop.is_set():
                cache.get_into("busy", out)

        threading.Thread(target=keep_copying).start()
        try:
            for _ in range(5):
                if not (child := os.fork()):
                    copy(2 << 20)
                    os._exit(0 if thread_count() == 3 else 1)
                assert os.waitpid(child, 0)[1] == 0
        finally:
            stop.set()
        copy()
        """,
        setting="3",
    )


def test_only_calls_that_copy_or_wait_let_go_of_the_gil(fresh_process):
    """Whoever lets go of it beside a busy thread waits milliseconds to get it back."""
    fresh_process("""
        import threading

        cache = shmcache.attach(sys.argv[1])
        out = np.ones(4 << 20, np.uint8)
        assert cache.put(b"key", out)
        turns = []

        def rival():
            while True:
                turns.append(time.sleep(0.0001))

        sys.setswitchinterval(1000)  # so the GIL changes hands only when it is let go
        threading.Thread(target=rival, daemon=True).start()
        before = len(turns)
        for _ in range(20_000):
            assert b"key" in cache and cache.lookup([b"key"]) == 1
            with cache.pin(b"key") as pin:
                pin.renew()
        assert len(turns) == before
        give_up = time.monotonic() + 60
        while len(turns) == before:
            assert cache.get_into(b"key", out) and time.monotonic() < give_up
    """)
