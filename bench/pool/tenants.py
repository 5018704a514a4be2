"""What tenants cost lookups and stores, and how long a purge holds up another client's stores."""

import argparse
import contextlib
import itertools
import os
import statistics
import subprocess
import sys
import time

import shmcache
from shmcache._pool import erasure

KIB, MIB = 1 << 10, 1 << 20
ROUNDS, ROUND_SECONDS = 15, 0.04
#: For each set-up, the daemon's flags and what a call says of its tenant.
SET_UPS = {
    "no tenant": ([], {}),
    "a tenant": ([], {"tenant": "salt"}),
    "a tenant at its quota, and --max-age": (
        ["--tenant-quota", "200MiB", "--max-age", "1d"],
        {"tenant": "salt"},
    ),
}


@contextlib.contextmanager
def pool(name, size, *flags):
    name = f"bench-tenants-{os.getpid()}-{name}"
    command = [sys.executable, "-m", "shmcache", "daemon", "--rm", "--pool", name]
    command += ["--size", str(size), "--log-level", "error", *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as daemon:
        try:
            if b"ready" not in daemon.stdout.readline():
                sys.exit("The daemon did not start.")
            with shmcache.attach(name) as cache:
                yield name, cache
        finally:
            daemon.terminate()


def store(cache, options, nbytes):
    """Stores a new prompt of 16 chunks in a full pool."""
    numbers, values = itertools.count(), [os.urandom(nbytes)] * 16

    def call():
        keys = [b"%d/%d/%d" % (nbytes, next(numbers), position) for position in range(16)]
        assert cache.put_prefix(keys, values, **options) == 16

    for _ in range(2 * 256 * MIB // (16 * nbytes)):
        call()
    return call


def look_up(cache, options, length):
    keys = shmcache.prefix_keys(range(length), 1)
    cache.put_prefix(keys, [b"x"] * length, **options)
    assert cache.lookup(keys) == length
    return lambda: cache.lookup(keys, **options)


def seconds_of(call):
    began, count = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - began) < ROUND_SECONDS:
        call()
        count += 1
    return elapsed / count


def compare(set_ups):
    operations = {
        "lookup of 128 keys": (look_up, 128),
        "store of 16 x 2 MiB": (store, 2 * MIB),
        "store of 16 x 64 KiB": (store, 64 * KIB),
    }
    with contextlib.ExitStack() as stack:
        caches = {
            name: stack.enter_context(pool(number, 256 * MIB, *flags))[1]
            for number, (name, (flags, _)) in enumerate(set_ups.items())
        }
        for title, (prepare, argument) in operations.items():
            calls = [prepare(caches[name], set_ups[name][1], argument) for name in set_ups]
            rounds = [list(map(seconds_of, calls)) for _ in range(ROUNDS)]
            print(f"{title}: {statistics.median(times[0] for times in rounds) * 1e6:.1f} µs")
            for column, name in list(enumerate(set_ups))[1:]:
                ratio = statistics.median(times[column] / times[0] for times in rounds)
                print(f"  with {name}: {ratio - 1:+.1%}")


def slowest_store(cache, going_on):
    times = []
    while going_on():
        began = time.perf_counter()
        assert cache.put(os.urandom(16), b"x", tenant="writer")
        times.append(time.perf_counter() - began)
        time.sleep(0.0005)
    return f"the slowest of {len(times):,} stores took {max(times) * 1e3:.1f} ms"


def purge(chunks):
    """The command purges half of the chunks, while this process stores."""
    with pool("purge", int(chunks * 4.5 * KIB), "--min-chunk", "4KiB") as (name, cache):
        for number in range(chunks // 100):
            keys = [b"%d/%d" % (number, position) for position in range(100)]
            cache.put_prefix(keys, [b"x"] * 100, tenant=("gone", "kept")[number % 2])
        until = time.monotonic() + 2
        before = slowest_store(cache, lambda: time.monotonic() < until)
        began = time.monotonic()
        command = [sys.executable, "-m", "shmcache", "clear", "--pool", name, "--tenant", "gone"]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL) as clear:
            handle = cache._pool.handle
            during = slowest_store(cache, lambda: clear.poll() is None or erasure.is_due(handle))
        seconds = time.monotonic() - began
    print(f"half of {chunks:,} chunks purged and erased in {seconds:.1f} s")
    print(f"  before, {before}\n  meanwhile, {during}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--chunks", type=int, default=1_000_000, help="each takes 4.5 KiB")
    chunks = parser.parse_args().chunks
    compare(SET_UPS)
    purge(chunks)


if __name__ == "__main__":
    main()
