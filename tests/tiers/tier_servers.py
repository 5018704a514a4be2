"""Real Valkey or Redis servers on loopback."""

import contextlib
import functools
import queue
import shutil
import signal
import socket
import subprocess
import threading
import time

import pytest
import support
import valkey
from pages import code_blocks

PROGRAM = shutil.which("valkey-server") or shutil.which("redis-server")
NO_SERVER = "neither valkey-server nor redis-server is on PATH"
eventually = functools.partial(support.eventually, seconds=30)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class Server:
    """One server, which can be killed, frozen and started again on the same port."""

    def __init__(self, folder, *options, password=None):
        folder.mkdir(parents=True, exist_ok=True)
        self.folder = folder
        self.port = free_port()
        self.url = f"valkey://127.0.0.1:{self.port}"
        # A callable, such as `free_port`, gives each node of a cluster its own value.
        self.options = [str(option() if callable(option) else option) for option in options]
        self.options += ["--requirepass", password] if password else []
        self.client = valkey.Valkey("127.0.0.1", self.port, password=password, socket_timeout=10)
        self.start()

    def start(self):
        command = [PROGRAM, "--bind", "127.0.0.1", "--port", str(self.port), "--save", ""]
        with open(self.folder / "log", "ab") as log:
            self.process = subprocess.Popen(command + self.options, cwd=self.folder, stdout=log)
        try:
            eventually(self._answers)
        except BaseException:
            self.kill()
            raise

    def _answers(self):
        assert self.process.poll() is None, (self.folder / "log").read_text()
        try:
            return self.client.ping()
        except valkey.ConnectionError:
            return False

    def kill(self):
        self.process.kill()
        self.process.wait()
        self.client.connection_pool.disconnect()

    def freeze(self):
        self.process.send_signal(signal.SIGSTOP)

    def thaw(self):
        self.process.send_signal(signal.SIGCONT)

    def records(self):
        return sorted(self.client.scan_iter(_type="hash"))


class Cluster:
    """Three primaries, each with a third of the slots."""

    def __init__(self, folder, *options):
        self.nodes = []
        try:
            self._form(folder, options)
        except BaseException:
            self.kill()
            raise
        self.url = self.nodes[0].url

    def _form(self, folder, options):
        buses = [free_port() for _ in range(3)]
        for number, bus in enumerate(buses):
            clustered = ["--cluster-enabled", "yes", "--cluster-port", bus]
            node = Server(folder / f"node{number}", *clustered, *options)
            self.nodes.append(node)
            first, last = 16384 * number // 3, 16384 * (number + 1) // 3 - 1
            node.client.execute_command("CLUSTER", "ADDSLOTSRANGE", first, last)
            node.client.execute_command("CLUSTER", "SET-CONFIG-EPOCH", number + 1)
            for other, its_bus in zip(self.nodes[:-1], buses, strict=False):
                node.client.execute_command("CLUSTER", "MEET", "127.0.0.1", other.port, its_bus)
        eventually(self.is_whole)

    def is_whole(self):
        states = (node.client.execute_command("CLUSTER", "INFO") for node in self.nodes)
        return all(b"cluster_state:ok" in state for state in states)

    def kill(self):
        for node in self.nodes:
            node.kill()


class SlowProxy:
    """Stands in front of a server on loopback, and hands on each reply `delay` seconds late."""

    def __init__(self, server, delay=0.0):
        self.delay, self._target = delay, ("127.0.0.1", server.port)
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._sockets = [self._listener]
        self.url = f"valkey://127.0.0.1:{self._listener.getsockname()[1]}"
        _in_background(self._accept)

    def close(self):
        for sock in self._sockets:
            with contextlib.suppress(OSError):
                sock.shutdown(socket.SHUT_RDWR)
            sock.close()

    def _accept(self):
        while True:
            client = self._listener.accept()[0]
            server, replies = socket.create_connection(self._target), queue.SimpleQueue()
            self._sockets += [client, server]
            _in_background(self._receive, client, server.sendall)
            _in_background(self._receive, server, lambda raw, to=replies: to.put(self._dated(raw)))
            _in_background(self._deliver, replies, client)

    def _dated(self, raw):
        return time.monotonic() + self.delay, raw

    def _receive(self, sock, consume):
        raw = None
        try:
            while raw != b"":
                consume(raw := sock.recv(1 << 20))
        except OSError:
            consume(b"")

    def _deliver(self, replies, client):
        while (reply := replies.get())[1]:
            time.sleep(max(0, reply[0] - time.monotonic()))
            client.sendall(reply[1])


def _in_background(function, *arguments):
    def run():
        with contextlib.suppress(OSError):
            function(*arguments)

    threading.Thread(target=run, daemon=True).start()


def add_documented_user(server, *more_rights):
    (command,) = code_blocks("operating/tiers.md", "redis")
    server.client.execute_command(*command.replace("PASSWORD", "pw").split(), *more_rights)


def certificate(folder, name, subject):
    """Makes a self-signed certificate, and returns its path and that of its key."""
    if not shutil.which("openssl"):
        pytest.skip("needs openssl")
    crt, key = folder / f"{name}.crt", folder / f"{name}.key"
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 2"
    command += f" -subj /CN={name} -addext subjectAltName={subject}"
    subprocess.run([*command.split(), "-out", crt, "-keyout", key], check=True, capture_output=True)
    return crt, key
