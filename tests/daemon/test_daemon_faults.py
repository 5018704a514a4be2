"""The daemon dies, or its file is not what it should be."""

import os
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from daemons import Daemon, environment, invoke, run_cli
from mounts import mount_namespace
from support import KIB, MIB, eventually

import shmcache
from shmcache._pool.location import Location


def payload(number):
    return number.to_bytes(4, "little") * (16 * KIB)


def test_no_client_notices_a_killed_daemon_and_a_restart_keeps_every_chunk(pool_name):
    daemon = Daemon(pool_name)
    cache = shmcache.attach(pool_name)
    for number in range(300):
        cache.put(f"kept/{number}", payload(number))
    rounds, faults, stop = [0], [], threading.Event()

    def load():
        while not stop.is_set():
            number = rounds[0] = rounds[0] + 1
            try:
                assert cache.get(f"kept/{number % 300}") == payload(number % 300)
                if cache.put(f"new/{number}", payload(number)):
                    assert cache.get(f"new/{number}") == payload(number)
                    assert cache.delete(f"new/{number}")
            except Exception as fault:
                faults.append(fault)

    def keeps_going():
        before = rounds[0]
        eventually(lambda: rounds[0] > before + 200)

    thread = threading.Thread(target=load)
    thread.start()
    try:
        keeps_going()
        daemon.kill()
        keeps_going()
        with Daemon(pool_name) as daemon:
            assert "adopted" in daemon.stdout
            keeps_going()
    finally:
        stop.set()
        thread.join()
        daemon.kill()
    assert not faults
    assert all(cache.get(f"kept/{number}") == payload(number) for number in range(300))
    assert invoke("check", "--pool", pool_name).exit_code == 0


def test_daemon_killed_while_creating_restarts_in_room_for_little_more_than_one_pool(tmp_path):
    script = Path(__file__).with_name("kill_while_creating.py")
    env = environment({"PYTHONPATH": os.pathsep.join([str(script.parent.parent), *sys.path])})
    with mount_namespace() as inside:
        inside.mount(tmp_path, "size=48m")
        command = [*inside.prefix, sys.executable, script, tmp_path / "pool", f"{40 * MIB}", "20"]
        done = subprocess.run(command, capture_output=True, text=True, env=env, timeout=300)
    assert (done.returncode, done.stdout) == (0, "20\n"), done.stderr


def test_old_daemon_reports_a_removed_pool_and_spares_its_successor(pool_name):
    with Daemon(pool_name, "--rm") as old, shmcache.attach(pool_name) as cache:
        cache.put("key", b"old")
        os.unlink(Location.of(pool_name).path)
        old.wait_for_log("was removed")
        with Daemon(pool_name), shmcache.attach(pool_name) as fresh:
            fresh.put("key", b"new")
            assert cache.put("more", b"still works")
            assert cache.get("key") == b"old"
            assert old.stop() == 0
            assert shmcache.attach(pool_name).get("key") == b"new"


def test_daemon_of_a_replaced_pool_ends_with_its_last_client(pool_name):
    with Daemon(pool_name, "--rm") as daemon:
        with shmcache.attach(pool_name) as cache:
            shmcache.create(f"{pool_name}-next", size="16MiB").close()
            os.rename(Location.of(f"{pool_name}-next").path, Location.of(pool_name).path)
            daemon.wait_for_log("was replaced")
            assert cache.put("key", b"value")
            assert cache.stats().daemon_alive
        assert daemon.process.wait(30) == 1
        assert "no client left" in daemon.log
    assert shmcache.attach(pool_name).stats().size_bytes == 16 * MIB


def overwrite(offset, data):
    def spoil(path):
        with open(path, "r+b") as file:
            file.seek(offset)
            file.write(data)

    return spoil


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda path: Path(path).write_text("somebody's notes"), "is not a pool"),
        (overwrite(0, bytes(4096)), "is not a pool"),
        (overwrite(8, b"\x63"), "format version 99"),
        (overwrite(24, b"\xff"), "is damaged"),
        (lambda path: os.truncate(path, 8 * MIB), "is damaged"),
    ],
    ids=["text", "zeros", "version", "header", "cut short"],
)
def test_bad_file_is_named_for_what_it_is_and_never_overwritten(pool_name, spoil, cause):
    path = Path(Location.of(pool_name).path)
    shmcache.create(pool_name, size="16MiB").close()
    spoil(path)
    before = path.read_bytes()
    done = run_cli("daemon", "--pool", pool_name, "--size", "16MiB", "--rm")
    assert done.returncode == 1
    assert cause in done.stderr
    for command in ("stats", "check", "clear", "doctor"):
        result = invoke(command, "--pool", pool_name)
        assert result.exit_code == 1
        assert cause in " ".join(result.output.split())
    with pytest.raises(shmcache.PoolInvalid, match=cause):
        shmcache.attach(pool_name)
    assert path.read_bytes() == before
    invoke("destroy", "--pool", pool_name)
    assert path.exists() == (cause == "is not a pool")
