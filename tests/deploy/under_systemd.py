"""The manual's commands for systemd, in a container that boots it. See `make test-containers`."""

import subprocess
from pathlib import Path

import pytest
from containers import BASE, BUILT, CLIENT, PATIENCE, Container
from pages import code_blocks
from support import MIB, eventually

INSTALL = code_blocks("operating/deploy.md", "sh")[1]
SHMCACHE = "/opt/shmcache/bin/shmcache"


@pytest.fixture
def machine():
    """A machine with 1 GiB of memory, which forgets what is written to it."""
    folders = [*BUILT.glob("source/*"), Path(__file__).parents[2] / "deploy"]
    flags = [f"--bind-ro={folder}:/mnt/{folder.name}" for folder in folders]
    with Container(BASE, "--volatile=overlay", "--boot", *flags, memory=1024 * MIB) as machine:
        state = "systemctl is-active multi-user.target || true"
        eventually(lambda: machine.shell(state) == "active\n", PATIENCE)
        yield machine


def test_the_unit_keeps_its_chunks_through_a_kill_a_restart_and_a_resize(machine):
    def ready_lines():
        log = machine.shell("journalctl --unit shmcache --output cat")
        return [line for line in log.splitlines() if line.startswith("ready:")]

    def ready_line(number):
        return eventually(lambda: ready_lines()[number - 1 :], PATIENCE)[0]

    def ask(request):
        print(request, file=engine.stdin, flush=True)
        return engine.stdout.readline()

    offline = "export PIP_NO_INDEX=1 PIP_FIND_LINKS=/mnt/wheelhouse PIP_COMPILE=0"
    machine.shell(f"cd /mnt; {offline}; {INSTALL.replace('64GiB', '128MiB')}")
    machine.shell("useradd --groups shmcache engine")
    user = ["setpriv", "--reuid=engine", "--regid=engine", "--init-groups"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with machine.enter(*user, "/opt/shmcache/bin/python", "-c", CLIENT, **pipes) as engine:
        assert ask("put a") == "found 32\n"

        machine.shell("systemctl kill --signal=KILL shmcache")
        assert ask("put b") == "found 32\n"
        assert "adopted with 64 chunks" in ready_line(2)

        machine.shell("systemctl restart shmcache")
        assert "adopted with 64 chunks" in ready_line(3)

        machine.shell(
            "echo SHMCACHE_SIZE=256MiB >/etc/default/shmcache; systemctl restart shmcache"
        )
        assert "kept 64 of 64 chunks" in ready_line(4)
        assert ask("count a") == ask("count b") == "found 32\n"

        machine.shell("echo SHMCACHE_SIZE=1TiB >/etc/default/shmcache; systemctl restart shmcache")
        assert "256 MiB" in ready_line(5)
        assert ask("count a") == "found 32\n"

    # The slice outlives the unit's cgroup, so it still counts the pool and keeps it out of swap.
    assert "/shmcache.slice/" in machine.shell("systemctl show -p ControlGroup shmcache")
    machine.shell("systemctl stop shmcache")
    state = machine.shell("systemctl show -p ActiveState -p MemorySwapMax shmcache.slice")
    assert set(state.split()) == {"ActiveState=active", "MemorySwapMax=0"}
    charged = machine.shell("systemctl show --value -p MemoryCurrent shmcache.slice")
    assert int(charged) >= 256 * MIB

    assert "256 MiB" in machine.shell(f"{SHMCACHE} stats")
    assert machine.shell(f"{SHMCACHE} destroy >/dev/null; ls -A /dev/shm") == ""
