import contextlib
import os
import secrets
import shutil
import subprocess

import pytest
from tier_nodes import Node
from tier_servers import NO_SERVER, PROGRAM, Cluster, Server

from shmcache._tiers import server_sync

collect_ignore = ["slow"]  # Run when it is named, as `make test-tiers` does.


@pytest.fixture(autouse=True)
def short_lease(monkeypatch):
    """A clear waits for other nodes' leases, so tiers that run in this process get short ones."""
    monkeypatch.setattr(server_sync, "TRUST_SECONDS", 0.15)


@pytest.fixture
def cleanup():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def failing(monkeypatch):
    """Makes a function raise an OSError, for the calls that `when` picks, within a block."""

    @contextlib.contextmanager
    def failing(owner, name, code, when=lambda *arguments: True):
        real = getattr(owner, name)

        def call(*arguments, **options):
            if when(*arguments):
                raise OSError(code, os.strerror(code))
            return real(*arguments, **options)

        with monkeypatch.context() as patch:
            patch.setattr(owner, name, call)
            yield

    return failing


@pytest.fixture
def boot(cleanup):
    """Makes a node, which is powered off after the test."""

    def boot(kind=Node, **settings):
        node = kind(**settings)
        cleanup.callback(node.power_off)
        return node.boot()

    return boot


@pytest.fixture
def serve(cleanup, tmp_path):
    """Starts a server that is the test's own to break."""
    if not PROGRAM:
        pytest.skip(NO_SERVER)

    def serve(*options, kind=Server, **settings):
        server = kind(tmp_path / f"server-{secrets.token_hex(3)}", *options, **settings)
        cleanup.callback(server.kill)
        return server

    return serve


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    if not PROGRAM:
        pytest.skip(NO_SERVER)
    cluster = Cluster(tmp_path_factory.mktemp("cluster"), "--proto-max-bulk-len", "1mb")
    yield cluster
    cluster.kill()


@pytest.fixture(params=["disk", "remote", "cluster"])
def one_tier(request, tmp_path):
    """A tier's name in stats, and the settings of a node that has only that tier."""
    if request.param == "disk":
        return "disk", {"disk": tmp_path / "disk"}
    if request.param == "remote":
        server = request.getfixturevalue("serve")("--proto-max-bulk-len", "1mb")
    else:
        server = request.getfixturevalue("cluster")
    return "remote", {"remote": f"{server.url}?prefix={secrets.token_hex(4)}"}


@pytest.fixture(scope="session")
def isolated():
    """The start of a command that runs in kernel namespaces of its own."""
    command = ["unshare", "--user", "--map-root-user"]
    probe = [*command, "--mount", "--pid", "--fork", "--net", "--ipc", "true"]
    if not shutil.which("unshare") or subprocess.run(probe, capture_output=True).returncode:
        pytest.skip("this user may not make kernel namespaces")
    return command
