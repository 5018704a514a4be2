"""Running the real command line, and starting and stopping a real daemon.

with Daemon(pool_name, "--pin-timeout", "1", size="64MiB") as daemon:
    ...  # it is ready here, and is stopped afterwards; the pool is kept unless --rm is given
"""

import contextlib
import http.client
import os
import re
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from click.testing import CliRunner
from support import eventually

from shmcache.cli import main

COMMAND = [sys.executable, "-m", "shmcache"]
PATIENCE = 120


def environment(extra=None):
    """This process's, less any setting of the developer's own."""
    kept = {name: value for name, value in os.environ.items() if not name.startswith("SHMCACHE_")}
    return kept | (extra or {})


def run_cli(*arguments, env=None, prefix=()):
    """Run one command to its end. `prefix` is a wrapper such as `unshare`."""
    command = [*prefix, *COMMAND, *map(str, arguments)]
    done = subprocess.run(
        command, capture_output=True, text=True, env=environment(env), timeout=PATIENCE
    )
    assert "Traceback" not in done.stderr, done.stderr
    return done


def invoke(*arguments, env=None):
    """Run a command in this process, which is quicker. It must not be one that starts a daemon."""
    unset = {name: None for name in os.environ if name.startswith("SHMCACHE_")}
    arguments = list(map(str, arguments))
    return CliRunner().invoke(main, arguments, env=unset | (env or {}), catch_exceptions=False)


class Daemon:
    """A daemon process. Unless `wait` is false, it is ready when this returns."""

    def __init__(self, pool, *flags, size="64MiB", env=None, prefix=(), wait=True):
        self._folder = tempfile.TemporaryDirectory(prefix="shmcache-daemon-")
        self._out, self._err = Path(self._folder.name, "out"), Path(self._folder.name, "err")
        sized = ["--size", size] if size else []
        command = [*prefix, *COMMAND, "daemon", "--pool", pool, *sized, *flags]
        with self._out.open("w") as out, self._err.open("w") as err:
            self.process = subprocess.Popen(
                list(map(str, command)), stdout=out, stderr=err, env=environment(env)
            )
        if wait:
            self.wait_until_ready()

    @property
    def pid(self):
        return self.process.pid

    @property
    def stdout(self):
        return self._out.read_text()

    @property
    def log(self):
        return self._err.read_text()

    @property
    def url(self):
        """Where it serves, if started with `--metrics 0`: `http://127.0.0.1:PORT`."""
        return self.wait_for_log(r"(http://\S+)/metrics")[1]

    def get(self, route):
        """The status and the body of one of its routes."""
        connection = http.client.HTTPConnection(self.url.removeprefix("http://"), timeout=60)
        with contextlib.closing(connection):
            connection.request("GET", route)
            response = connection.getresponse()
            return response.status, response.read().decode()

    def wait_until_ready(self):
        try:
            eventually(lambda: "ready" in self.stdout or self.process.poll() is not None, PATIENCE)
            assert "ready" in self.stdout, f"the daemon did not start:\n{self.log}"
        except BaseException:
            self.kill()
            raise

    def wait_for_log(self, pattern):
        return eventually(lambda: re.search(pattern, self.log), 30)

    def stop(self, number=signal.SIGTERM):
        """Signal it if it still runs, and return its exit status."""
        self.process.send_signal(number)
        try:
            return self.process.wait(30)
        finally:
            self.process.kill()

    def kill(self):
        return self.stop(signal.SIGKILL)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.process.send_signal(signal.SIGCONT)
        self.stop()
