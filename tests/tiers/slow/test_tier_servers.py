"""Servers as they are really set up: protected, unable to save, old, managed or behind a proxy."""

import contextlib
import re
import shutil
import socket
import ssl
import subprocess
import sys
import threading
import time

import pytest
import valkey
from tier_nodes import prefix, recovers
from tier_servers import eventually, free_port

from shmcache._tiers.record import TierError
from shmcache._tiers.remote.client import RemoteClient
from shmcache._tiers.remote.topology import Topology
from shmcache._tiers.remote.url import RemoteUrl

# Redis 6.0 answers ZMSCORE, which came with 6.2, as this server does.
LIKE_REDIS_6_0 = ("--rename-command", "ZMSCORE", "")


class Proxy:
    """Connects to a server from the loopback address `source`, and can add a reply of its own."""

    def __init__(self, server, source="127.0.0.1"):
        self.surplus = b""  # This is sent once, ahead of the next replies.
        self.ahead_of_frames = b""  # This is sent once, when a record's first frame is asked for.
        self._target, self._source = ("127.0.0.1", server.port), (source, 0)
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        self.url = f"valkey://127.0.0.1:{self.port}"
        self.clients = []
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                self.clients.append(client := self._listener.accept()[0])
                client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                threading.Thread(target=self._serve, args=[client], daemon=True).start()

    def _serve(self, client):
        with client, socket.create_connection(self._target, None, self._source) as server:
            asking = threading.Thread(target=self._pass_commands, args=[client, server])
            asking.start()
            with contextlib.suppress(OSError):
                while replies := server.recv(1 << 20):
                    surplus, self.surplus = self.surplus, b""
                    if surplus:
                        client.sendall(surplus)
                        time.sleep(0.05)  # The true replies must not have arrived yet.
                    client.sendall(replies)
            with contextlib.suppress(OSError):  # The server may have reset the connection.
                client.shutdown(socket.SHUT_WR)
            asking.join()

    def _pass_commands(self, client, server):
        with contextlib.suppress(OSError):
            while commands := client.recv(1 << 20):
                if self.ahead_of_frames and re.search(rb"HGET\r\n.*\n.*\n\$1\r\n0\r", commands):
                    surplus, self.ahead_of_frames = self.ahead_of_frames, b""
                    client.sendall(surplus)
                server.sendall(commands)
        with contextlib.suppress(OSError):
            server.shutdown(socket.SHUT_RDWR)


@pytest.mark.parametrize("settings", ["", "/1", "?cluster=false"])
def test_refusal_in_protected_mode_is_logged_whole(boot, serve, cleanup, caplog, settings):
    proxy = Proxy(serve("--protected-mode", "yes"), source="127.0.0.2")
    cleanup.callback(proxy.close)
    with socket.create_connection(("127.0.0.1", proxy.port), 10) as raw, raw.makefile() as lines:
        raw.sendall(b"PING\r\n")
        refusal = lines.readline()[1:].strip()
    if refusal == "PONG":
        pytest.skip("this server trusts every loopback address")
    boot(remote=proxy.url + settings)
    assert len(refusal) > 512
    assert refusal in caplog.text


@pytest.mark.parametrize(
    ("options", "words"),
    [(["--maxclients", 1], "max number of clients reached"), (["--requirepass", "x"], "NOAUTH")],
)
def test_other_refusals_are_logged_in_the_servers_words(boot, serve, caplog, options, words):
    server = serve()
    server.client.config_set(options[0][2:], options[1])
    boot(remote=server.url)
    assert words in caplog.text


def test_server_that_cannot_save_is_still_read(boot, serve, caplog):
    server = serve()
    writer = boot(remote=server.url)
    writer.store(*prefix(1))
    (server.folder / "dump.rdb").mkdir()  # No snapshot can take this name.
    server.client.config_set("save", "3600 1")
    server.client.bgsave()
    eventually(lambda: server.client.info()["rdb_last_bgsave_status"] == "err")
    with pytest.raises(valkey.ResponseError, match="MISCONF"):
        server.client.ping()

    writer.cache.put_prefix(*prefix(2))
    eventually(lambda: "MISCONF" in caplog.text)
    reader = boot(remote=server.url)
    assert reader.fetch(*prefix(1)) == 4
    server.client.config_set("save", "")
    eventually(lambda: reader.fetch(*prefix(2)) == 4)


def test_daemon_refuses_a_server_that_is_too_old(serve):
    server = serve(*LIKE_REDIS_6_0)
    pool = f"test-old-server-{server.port}"
    command = [sys.executable, "-m", "shmcache", "daemon", "--pool", pool, "--size", "16MiB"]
    done = subprocess.run(
        [*command, "--remote", server.url], capture_output=True, text=True, timeout=60
    )
    assert done.returncode == 1
    assert "needs Valkey, or Redis 6.2 or later" in done.stderr.splitlines()[-1]
    assert not server.client.keys()


def test_server_that_comes_back_too_old_gets_no_record_until_it_is_upgraded(boot, serve):
    server = serve()
    writer, reader = boot(remote=server.url), boot(remote=server.url)
    server.kill()
    server.options = [*LIKE_REDIS_6_0]
    server.start()
    writer.cache.put_prefix(*prefix(1))
    errors = writer.tier("remote")["errors"]
    eventually(lambda: writer.tier("remote")["errors"] > errors + 1)
    assert not server.client.keys()
    server.kill()
    server.options = []
    server.start()
    assert recovers(writer, reader)


def test_certificate_with_no_authority_key_identifier_is_accepted(
    boot, serve, tmp_path, monkeypatch
):
    if not shutil.which("openssl"):
        pytest.skip("needs openssl")
    new_key = "req -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes"
    (tmp_path / "extensions").write_text("subjectAltName=IP:127.0.0.1\nauthorityKeyIdentifier=none")
    for command in (
        f"{new_key} -x509 -subj /CN=authority -keyout ca.key -out ca.crt",
        f"{new_key} -subj /CN=server -keyout key -out request",
        "x509 -req -in request -CA ca.crt -CAkey ca.key -extfile extensions -out crt",
    ):
        subprocess.run(["openssl", *command.split()], cwd=tmp_path, check=True, capture_output=True)
    default_context = ssl.create_default_context

    def context_of_python_3_13():
        context = default_context()
        context.verify_flags |= ssl.VERIFY_X509_STRICT
        return context

    monkeypatch.setattr(ssl, "create_default_context", context_of_python_3_13)
    port = free_port()
    files = ["--tls-cert-file", tmp_path / "crt", "--tls-key-file", tmp_path / "key"]
    serve("--tls-port", port, "--tls-auth-clients", "no", *files)
    node = boot(remote=f"valkeys://127.0.0.1:{port}?ssl_ca_certs={tmp_path}/ca.crt")
    assert node.tier("remote")["errors"] == 0
    node.store(*prefix(1))
    assert node.reboot().fetch(*prefix(1)) == 4


class Failures(list):
    """Takes the place of a tier's counters."""

    fail = list.append


@pytest.mark.parametrize("surplus", [b"+OK", b"+PONG", b":1", b"$1\r\n7", b"$-1", b"-ERR late"])
@pytest.mark.parametrize("moment", ["idle", "in a call"])
def test_surplus_reply_is_never_taken_for_an_answer(serve, cleanup, surplus, moment):
    server = serve()
    server.client.mset({str(number): number for number in range(3)})
    proxy = Proxy(server)
    cleanup.callback(proxy.close)
    topology = Topology(RemoteUrl.parse(proxy.url), Failures())
    topology.check()
    client = cleanup.enter_context(contextlib.closing(RemoteClient(topology)))
    commands, answers = [("GET", number) for number in range(3)], [b"0", b"1", b"2"]
    assert client.run(commands) == answers
    if moment == "idle":
        proxy.clients[-1].sendall(surplus + b"\r\n")
    else:
        proxy.surplus = surplus + b"\r\n"
        assert all(isinstance(reply, TierError) for reply in client.run(commands))
    assert client.run(commands) == answers


@pytest.mark.parametrize("surplus", [b"$-1", b"$3\r\nold"])
@pytest.mark.parametrize("length", [1, 4])
def test_surplus_reply_among_frames_costs_no_record(boot, serve, cleanup, surplus, length):
    proxy, prompt = Proxy(server := serve()), prefix(1, length)
    cleanup.callback(proxy.close)
    boot(remote=server.url).store(*prompt)
    reader = boot(remote=proxy.url)
    proxy.ahead_of_frames = surplus + b"\r\n"
    assert reader.fetch(*prompt) == length
    assert not proxy.ahead_of_frames
    assert len(server.records()) == length


def test_tier_works_on_after_surplus_replies(boot, serve, cleanup):
    proxy = Proxy(server := serve())
    cleanup.callback(proxy.close)
    writer, reader = boot(remote=proxy.url), boot(remote=proxy.url)
    writer.store(*prefix(1))
    for _ in range(3):
        proxy.surplus = b"+OK\r\n"
        reader.fetch(*prefix(2))
        eventually(lambda: not proxy.surplus)
    eventually(lambda: reader.fetch(*prefix(1)) == 4)
    assert len(server.records()) == 4
    assert recovers(writer, reader)
