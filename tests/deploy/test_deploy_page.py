"""The commands of docs/operating/deploy.md, run as far as they can be with no Docker, systemd or
cluster. tests/install runs the Dockerfile's own commands, and the line that installs the wheel.
`make check-deploy` runs those for Kubernetes, and `make test-containers` has a real systemd.
"""

import json
import os
import re
import shlex
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import click
import pytest
from daemons import COMMAND, PATIENCE, environment, run_cli
from dockerfile_stages import DOCKERFILE, stages
from pages import code_blocks

from shmcache._pool import limits
from shmcache._util.sizes import parse_size
from shmcache.cli.daemon import daemon

ROOT = Path(__file__).parents[2]
DOCKER, SYSTEMD, _ = code_blocks("operating/deploy.md", "sh")
SMALL = "64MiB"


def commands(block, start, *flags, switches=()):
    """Parses a block's lines that begin with `start`. A flag that is not listed is an error."""
    options = [click.Option([flag], multiple=True) for flag in flags]
    options += [click.Option([switch], is_flag=True) for switch in switches]
    parser = click.Command(start, params=[*options, click.Argument(["words"], nargs=-1)])
    lines = re.findall(rf"(?m)^{start} (.*)", block.replace("\\\n", " "))
    assert lines
    return [
        parser.make_context(start, shlex.split(line), allow_interspersed_args=False).params
        for line in lines
    ]


def images():
    """The stage that each image is built from."""
    built = {}
    for build in commands(DOCKER, "docker build", "-f", "-t", "--target"):
        assert (ROOT / build["f"][0], build["words"]) == (DOCKERFILE, (".",))
        (built[build["t"][0]],) = build["target"] or list(stages())[-1:]
    return built


def containers():
    """The daemon's and the engine's."""
    flags = "--name --memory --memory-swap --cap-add --gpus --shm-size --group-add -p -v -e"
    return commands(DOCKER, "docker run", *flags.split(), switches=["-d"])


def test_containers_agree_with_the_images_and_with_each_other():
    ours, engine = containers()
    assert [images()[each["words"][0]] for each in (ours, engine)] == ["daemon", "vllm"]
    assert set(images().values()) <= set(stages())
    assert (ours["v"], (*ours["e"], "SHMCACHE_VLLM=1")) == (engine["v"], engine["e"])

    given = daemon.make_context(daemon.name, list(ours["words"][2:])).params
    assert dict(stages()["daemon"])["USER"].endswith(f":{given['group']}")
    assert engine["group_add"] == (str(given["group"]),)
    needed = given["size"] + limits.kernel_cost(given["size"]) + 2 * limits.DAEMON_BYTES
    assert needed <= parse_size(ours["memory"][0].upper() + "iB")
    assert ours["memory_swap"] == ours["memory"]

    (volume,) = commands(DOCKER, "docker volume create", "-o")
    assert volume["words"] == (ours["v"][0].partition(":")[0],)
    options = dict(option.split("=", 1) for option in volume["o"])
    assert options["type"] == "tmpfs"
    owner = "uid={},gid={},mode=0750".format(*dict(stages()["daemon"])["USER"].split(":"))
    assert owner in options["o"]


def test_the_container_starts_a_daemon_whose_stats_docker_exec_shows():
    container, _ = containers()
    (execute,) = commands(DOCKER, "docker exec")
    name, program, *arguments = execute["words"]
    assert (name,) == container["name"]
    assert [program] == json.loads(dict(stages()["daemon"])["ENTRYPOINT"]) == ["shmcache"]

    _, inside = container["v"][0].split(":")
    with tempfile.TemporaryDirectory(dir="/dev/shm") as volume:
        variables = dict(pair.replace(inside, volume).split("=") for pair in container["e"])
        # The group is the container's own, and later flags replace earlier ones.
        flags = [*container["words"][1:], "--size", SMALL, "--group", str(os.getegid())]
        with subprocess.Popen(
            [*COMMAND, *flags], env=environment(variables), stdout=subprocess.PIPE
        ) as process:
            try:
                assert b"ready" in process.stdout.readline()
                stats = run_cli(*arguments, env=variables)
            finally:
                process.terminate()
        assert (stats.returncode, process.returncode) == (0, 0)
        assert volume in stats.stdout
        assert Path(volume, "shmcache.default").stat().st_mode & 0o777 == 0o660


@pytest.fixture
def machine(tmp_path):
    """A root folder in which the systemd block has run, but for its first line."""
    if not (shutil.which("systemctl") and shutil.which("systemd-sysusers")):
        pytest.skip("needs systemd's programs")
    for folder in ("etc/default", "etc/systemd/system", "opt"):
        (tmp_path / folder).mkdir(parents=True)
    first, rest = SYSTEMD.split("\n", 1)
    (tmp_path / re.search(r"-m venv /(\S+)", first)[1]).symlink_to(sys.prefix)
    script = rest.replace(" /", f" {tmp_path}/").replace(" --now", "")
    script = re.sub(r"(?m)^(systemctl|systemd-sysusers)", rf"\1 --root={tmp_path}", script)
    subprocess.run(["sh", "-ec", script], cwd=ROOT, check=True, timeout=PATIENCE)
    return tmp_path


def test_systemd_block_enables_a_unit_that_starts(machine, pool_name):
    link = machine / "etc/systemd/system/multi-user.target.wants/shmcache.service"
    text = (machine / link.readlink().relative_to("/")).read_text()
    unit = dict(re.findall(r"(?m)^(\w+)=(.*)", text))
    assert (machine / "etc/passwd").read_text().startswith(unit["User"] + ":")
    assert (machine / "etc/group").read_text().startswith(unit["Group"] + ":")

    settings = (machine / unit["EnvironmentFile"].lstrip("-/")).read_text()
    assert settings == "SHMCACHE_SIZE=64GiB\n"
    variables = dict(pair.split("=") for pair in shlex.split(unit["Environment"])) | {
        "SHMCACHE_SIZE": SMALL,
        "SHMCACHE_GROUP": str(os.getegid()),
        "SHMCACHE_METRICS": "0",
        "SHMCACHE_POOL": pool_name,
        "NOTIFY_SOCKET": f"@{pool_name}",
    }
    command = shlex.split(f"{machine}{unit['ExecStart']}")
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(f"\0{pool_name}")
        systemd.settimeout(PATIENCE)
        with subprocess.Popen(command, env=environment(variables)) as process:
            try:
                assert systemd.recv(64) == b"READY=1"
            finally:
                process.terminate()
    assert process.returncode == 0
    assert run_cli("check", "--pool", pool_name).returncode == 0


def test_files_that_the_page_names_exist():
    page = (ROOT / "docs/operating/deploy.md").read_text()
    named = set(re.findall(r"`(?:deploy/)?([\w/-]+\.(?:yaml|json))`", page))
    assert named
    assert [name for name in named if not list(ROOT.glob(f"deploy/**/{name}"))] == []
