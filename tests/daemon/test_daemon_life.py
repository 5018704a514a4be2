"""Starting, adopting, cleaning up and stopping."""

import contextlib
import fcntl
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from daemons import COMMAND, Daemon, environment, run_cli
from support import MIB, eventually

import shmcache
from shmcache._pool.location import Location
from shmcache._pool.mapping import Pool


def exists(pool):
    return Location.of(pool).look() is not None


def test_pool_outlives_the_daemon_and_no_refused_start_harms_it(pool_name):
    with Daemon(pool_name, "--pin-timeout", "7") as daemon, shmcache.attach(pool_name) as cache:
        cache.put("key", b"value")
        second = run_cli("daemon", "--pool", pool_name, "--size", "64MiB", "--rm")
        assert second.returncode == 1
        assert "already has a daemon" in second.stderr
        assert (cache.stats().daemon_alive, cache.stats().pin_timeout_seconds) == (True, 7)
        assert daemon.stop() == 0
        assert f"shmcache destroy --pool {pool_name}" in daemon.stdout
        assert not cache.stats().daemon_alive

    with Daemon(pool_name, "--rm") as daemon:
        assert "adopted with 1 chunk" in daemon.stdout
        with shmcache.attach(pool_name) as cache:
            assert cache.get("key") == b"value"
        assert daemon.stop(signal.SIGINT) == 0
    assert not exists(pool_name)


def test_flags_come_from_variables_and_quotas_hold(pool_name):
    env = {
        "SHMCACHE_SIZE": "32 Mi",
        "SHMCACHE_PIN_TIMEOUT": "2m",
        "SHMCACHE_QUOTA": "stream/*=8 MiB, other=1,5MiB",
        "SHMCACHE_HUGE_PAGES": "OFF",
    }
    with Daemon(pool_name, size=None, env=env):
        hot = shmcache.attach(pool_name, namespace="hot")
        stream = shmcache.attach(pool_name, namespace="stream/1f")
        assert all(hot.put(f"{n}", bytes(MIB)) for n in range(16))
        assert all(stream.put(f"{n}", bytes(MIB)) for n in range(100))
        assert all(f"{n}" in hot for n in range(16))
        stats = hot.stats()
    assert (stats.size_bytes, stats.pin_timeout_seconds) == (32 * MIB, 120)
    namespaces = {
        namespace.name: (namespace.bytes, namespace.quota_bytes) for namespace in stats.namespaces
    }
    assert namespaces == {"hot": (16 * MIB, None), "stream/1f": (8 * MIB, 8 * MIB)}
    with Daemon(pool_name, "--huge-pages", "off", size="32MiB"):
        assert not any(namespace.quota_bytes for namespace in hot.stats().namespaces)


def test_daemon_names_the_client_that_leaks_and_cleans_up_after_the_dead(pool_name):
    with Daemon(pool_name, "--pin-timeout", "0.3") as daemon:
        leaker = shmcache.attach(pool_name, name="leaker\n\x1b[2J")
        tidy = shmcache.attach(pool_name, name="tidy")
        leaker.put("key", b"value")
        pins = [leaker.pin("key") for _ in range(5)]
        tidy.pin("key").release()
        daemon.wait_for_log(r"client 'leaker\\n\\x1b\[2J' \(pid \d+\) leaks them, with 5")
        assert "tidy" not in daemon.log
        assert tidy.stats().bytes.pinned == 0

        dying = "c = shmcache.attach(sys.argv[1]); r = c.reserve('half', 1 << 20); os._exit(0)"
        subprocess.run([sys.executable, "-c", f"import os, sys, shmcache; {dying}", pool_name])
        daemon.wait_for_log("died without closing: 1")
        eventually(lambda: tidy.stats().bytes.writing == 0)
        del pins


def test_a_slow_end_of_python_does_not_change_the_exit_status(pool_name, tmp_path):
    slow = "import time\nclass Slow:\n def __del__(self, sleep=time.sleep): sleep(3)\nit = Slow()"
    (tmp_path / "sitecustomize.py").write_text(slow)
    path = os.pathsep.join([str(tmp_path), *sys.path])
    assert Daemon(pool_name, env={"PYTHONPATH": path}).stop() == 0


def test_a_daemon_without_standard_streams_logs_into_none_of_its_files(pool_name):
    closing = ["sh", "-c", 'exec "$@" <&- >&- 2>&-', "sh"]
    with Daemon(pool_name, prefix=closing, wait=False) as daemon:
        with shmcache.attach(pool_name, timeout=60) as cache:
            eventually(lambda: cache.stats().daemon_alive, 30)
        assert [os.readlink(f"/proc/{daemon.pid}/fd/{fd}") for fd in (1, 2)] == [os.devnull] * 2
        assert daemon.stop() == 0


def test_log_pipe_that_nobody_reads_stalls_neither_clean_up_nor_exit(pool_name):
    reader, writer = os.pipe()
    os.write(writer, bytes(fcntl.fcntl(writer, fcntl.F_SETPIPE_SZ, 4096)))
    flags = ["--pool", pool_name, "--size", "16MiB", "--pin-timeout", "0.1", "--log-level", "debug"]
    command = [*COMMAND, "daemon", "--rm", *flags]
    daemon = subprocess.Popen(command, stdout=writer, stderr=writer, env=environment())
    try:
        cache = shmcache.attach(pool_name, timeout=60)
        cache.put("key", b"value")
        pins = []
        for _ in range(2):
            pins.append(cache.pin("key"))
            eventually(lambda: cache.stats().expired_pins == len(pins), 30)
        daemon.terminate()
        assert daemon.wait(30) == 0
        assert not exists(pool_name)
    finally:
        daemon.kill()
        os.close(reader)
        os.close(writer)


def test_sigterm_ends_the_daemon_as_pid_1(pool_name):
    prefix = ["unshare", "--map-root-user", "--pid", "--kill-child"]
    if subprocess.run([*prefix, "true"], capture_output=True).returncode:
        pytest.skip("this machine allows no private PID namespace")
    daemon = Daemon(pool_name, prefix=prefix)
    try:
        inner = int(Path(f"/proc/{daemon.pid}/task/{daemon.pid}/children").read_text())
        assert f"NSpid:\t{inner}\t1\n" in Path(f"/proc/{inner}/status").read_text()
        os.kill(inner, signal.SIGTERM)
        assert daemon.process.wait(30) == 0
    finally:
        daemon.kill()


def test_signal_during_allocation_leaves_no_file(pool_name):
    with Daemon(pool_name, size="2GiB", wait=False) as daemon:
        eventually(lambda: (file := Location.of(pool_name).look()) and file.st_size, 60)
        assert daemon.stop() == 0
        assert exists(pool_name) == ("kept" in daemon.stdout)  # a fast machine may have finished
        if exists(pool_name):
            Pool.open(Location.of(pool_name)).check()


def test_systemd_is_told_when_the_pool_is_usable(pool_name, tmp_path):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(f"\0{pool_name}")
        systemd.settimeout(60)
        with Daemon(pool_name, env={"NOTIFY_SOCKET": f"@{pool_name}"}, wait=False):
            assert systemd.recv(100) == b"READY=1"
            assert shmcache.attach(pool_name).stats().daemon_alive


def test_start_that_fails_leaves_no_pool(pool_name, tmp_path):
    (tmp_path / "file").touch()
    with contextlib.closing(socket.create_server(("127.0.0.1", 0))) as taken:
        causes = {
            "cannot serve metrics": ["--metrics", taken.getsockname()[1]],
            str(tmp_path): ["--disk", tmp_path / "file" / "disk", "--disk-size", "8MiB"],
        }
        for cause, flags in causes.items():
            done = run_cli("daemon", "--pool", pool_name, "--size", "16MiB", *flags)
            assert (done.returncode, done.stdout) == (1, "")
            assert cause in done.stderr
            assert not exists(pool_name)
