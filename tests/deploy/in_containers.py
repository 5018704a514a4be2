"""The image that deploy/Dockerfile builds, in the containers that the chart describes.

`make test-containers` builds the image and runs these. They need root.
"""

import os
import re
import shutil
import signal
import zipfile
from pathlib import Path

import pytest
import sortedcontainers
from compatibility import released
from containers import BASE, BUILT, CLIENT, IMAGE, Container
from node import Node
from support import MIB, eventually

ENGINES = {"vllm": {"model": "none"}}
PROBE = "import sys, urllib.request as r; print(r.urlopen(sys.argv[1]).status)"
CHANGELOG = Path(__file__).parents[2] / "CHANGELOG.md"


@pytest.fixture
def node(tmp_path):
    with Node(tmp_path) as node:
        yield node


@pytest.fixture(scope="module")
def start_engine(tmp_path_factory):
    """Starts CLIENT in the place of vLLM, in an image that has numpy and no shmcache."""
    packages = tmp_path_factory.mktemp("packages")
    packages.chmod(0o755)
    with zipfile.ZipFile(next(BUILT.glob("source/wheelhouse/numpy-*"))) as numpy:
        numpy.extractall(packages)
    flags = [f"--bind-ro={packages}:/usr/lib/python3/dist-packages"]
    return lambda pod: pod.start("vllm", ["python3", "-c", CLIENT], BASE, flags)


def start_daemon(pod):
    """The daemon's container, and the line with which it became ready."""
    daemon = pod.start("shmcache")
    return daemon, daemon.line_with("ready:")


def test_engines_keep_their_chunks_through_a_kill_an_update_and_two_resizes(node, start_engine):
    def update(size, address="127.0.0.1"):
        return node.pod("daemon", {"size": size}, address).initialize()

    pod = update("512MiB")
    daemon, _ = start_daemon(pod)
    assert daemon.shell(f"python3 -c '{PROBE}' http://127.0.0.1:9464/readyz") == "200\n"
    one, two = (start_engine(node.pod("vllm", ENGINES).initialize()) for _ in range(2))
    assert (one.ask("put a"), two.ask("count a")) == (32, 32)
    as_engine = "setpriv --reuid=10002 --regid=10002 --groups=10001"
    assert "denied" in one.shell(f"{as_engine} rm /pool/shmcache.default", succeeds=False)

    daemon.stop(signal.SIGKILL)
    assert (two.ask("put b"), one.ask("count b")) == (32, 32)
    daemon, ready = start_daemon(pod)
    assert "adopted with 64 chunks" in ready

    one.stop(signal.SIGKILL)
    assert daemon.stop() == 0
    daemon, ready = start_daemon(update("512MiB", "::1"))
    assert "adopted with 64 chunks" in ready
    assert daemon.shell(f"python3 -c '{PROBE}' 'http://[::1]:9464/livez'") == "200\n"

    for size in (1024, 128):
        assert daemon.stop() == 0
        daemon, ready = start_daemon(update(f"{size}MiB"))
        assert "kept 64 of 64 chunks" in ready
        assert (two.ask("count a"), two.ask("count b")) == (32, 32)
        assert [file.stat().st_size for file in pod.folders["pool"].iterdir()] == [size * MIB]
    assert "64 chunks" in daemon.shell("shmcache check --pool /pool/shmcache.default")

    assert daemon.stop() == 0
    last = node.pod("daemon", {"size": "128MiB", "pool": {"keep": False}}).initialize()
    assert start_daemon(last)[0].stop() == 0
    assert not os.listdir(pod.folders["pool"])


def test_a_sidecars_pool_outlives_its_container(node, start_engine):
    pod = node.pod("vllm", ENGINES | {"scope": "pod", "size": "512MiB"}).initialize()
    daemon, _ = start_daemon(pod)
    engine = start_engine(pod)
    assert engine.ask("put a") == 32
    daemon.stop(signal.SIGKILL)
    assert "adopted with 32 chunks" in start_daemon(pod)[1]
    assert engine.ask("count a") == 32


def test_the_disk_tier_refills_the_pool_after_a_reboot(node, start_engine, tmp_path):
    drives = [str(tmp_path / "a"), str(tmp_path / "b")]
    values = {"size": "128MiB", "disk": {"size": "1GiB", "hostPaths": drives}}
    pod = node.pod("daemon", values).initialize()
    daemon, _ = start_daemon(pod)
    engine = start_engine(node.pod("vllm", ENGINES).initialize())
    assert engine.ask("put a") == 32
    eventually(lambda: sum(f.stat().st_size for f in tmp_path.glob("[ab]/**/*")) > 32 * MIB, 60)
    assert daemon.stop() == 0

    shutil.rmtree(pod.folders["pool"])
    engine.stop(signal.SIGKILL)
    start_daemon(node.pod("daemon", values).initialize())
    engine = start_engine(node.pod("vllm", ENGINES).initialize())
    eventually(lambda: engine.ask("count a") == 32, 60)


@pytest.mark.parametrize("owner", [0, 1234])
def test_a_folder_that_somebody_else_made_is_left_alone(node, owner):
    pod = node.pod("daemon", {})
    (pod.folders["pool"] / "theirs").touch()
    os.chown(pod.folders["pool"], owner, owner)
    container = pod.start("own-folders")
    assert container.wait() == 1
    assert f"belongs to user {owner}" in container.output
    assert pod.folders["pool"].stat().st_uid == owner


def test_the_changelogs_step_brings_the_old_manifests_pool_along(node, start_engine, tmp_path):
    release = shutil.copytree(released.folder(), tmp_path / "release")
    # The release needs this package, which today's image lacks.
    shutil.copytree(sortedcontainers.__path__[0], release / "sortedcontainers")

    def old_pod(*command):
        (IMAGE / "pool").mkdir(exist_ok=True)
        flags = [f"--bind={node.shm}:/pool", "--setenv=SHMCACHE_POOL=/pool/shmcache.default"]
        flags += [f"--bind-ro={release}:/opt", "--setenv=PYTHONPATH=/opt"]
        container = Container(IMAGE, "--read-only", *flags, *user, *command, memory=512 * MIB)
        return node.enter_context(container)

    user = ["setpriv", "--reuid=10001", "--regid=10001", "--clear-groups"]
    old_daemon = old_pod("shmcache", "daemon", "--size=128MiB", "--group=10001")
    old_daemon.line_with("ready:")
    old_engine = old_pod("python3", "-c", CLIENT)
    assert old_engine.ask("put a") == 32
    for old in (old_daemon, old_engine):
        assert "/opt/shmcache/_native" in old.shell("cat /proc/1/maps")

    step = re.search(r"`(mkdir -m 750 .*?)`", CHANGELOG.read_text(), re.DOTALL)[1]
    step = " ".join(step.split()).replace("NAMESPACE", "default")
    old_daemon.shell(f"{' '.join(user)} sh -ec '{step}'")
    assert old_daemon.stop() == 0
    _, ready = start_daemon(node.pod("daemon", {"size": "128MiB"}).initialize())
    assert "adopted with 32 chunks" in ready
    engine = start_engine(node.pod("vllm", ENGINES).initialize())
    assert (engine.ask("count a"), engine.ask("put b"), old_engine.ask("count b")) == (32, 32, 32)
