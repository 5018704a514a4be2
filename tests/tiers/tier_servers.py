"""Real Valkey or Redis servers on loopback."""

import functools
import shutil
import signal
import socket
import subprocess

import support
import valkey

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
