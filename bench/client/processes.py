"""Workers and servers: processes that the benchmark starts, and always stops."""

from __future__ import annotations

import os
import socket
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

_ROOT = Path(__file__).resolve().parents[2]
_PATIENCE = 300.0
_QUIET = {
    "DO_NOT_TRACK": "1",
    "LMCACHE_TRACK_USAGE": "false",
    "LMCACHE_LOG_LEVEL": "ERROR",
    "GLOG_minloglevel": "2",
    "OPENBLAS_NUM_THREADS": "1",
}


class Process:
    """A child whose output is kept, to be shown only if it fails."""

    def __init__(
        self, command: Sequence[object], env: Mapping[str, str] | None = None, keep_fd: int = -1
    ) -> None:
        self._name = str(command[0])
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (closed by __exit__)
        self._child = subprocess.Popen(
            [str(word) for word in command],
            env={**os.environ, **_QUIET, **(env or {})},
            cwd=_ROOT,
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=self._log,
            pass_fds=[keep_fd] if keep_fd >= 0 else [],
        )

    def wait_for(self, address: str | int) -> None:
        """Wait until the child listens on this Unix socket or loopback port."""
        local = isinstance(address, str)
        give_up = time.monotonic() + _PATIENCE
        while self._child.poll() is None and time.monotonic() < give_up:
            with socket.socket(socket.AF_UNIX if local else socket.AF_INET) as probe:
                if probe.connect_ex(address if local else ("127.0.0.1", address)) == 0:
                    return
            time.sleep(0.05)
        raise self._failure("did not start")

    def _failure(self, what: str) -> RuntimeError:
        self._log.seek(0)
        output = self._log.read()[-3000:].decode(errors="replace")
        return RuntimeError(f"{self._name} {what}\n{output}")

    def __enter__(self) -> Any:
        return self

    def __exit__(self, *exception: object) -> None:
        # Nothing here needs saving, and whoever made a file for the child removes it.
        self._child.kill()
        self._child.wait()
        self._log.close()


class Worker(Process):
    """An object in another process, which may be another environment's Python."""

    def __init__(
        self,
        kind: type,
        *arguments: Any,
        python: object = sys.executable,
        env: Mapping[str, str] | None = None,
    ) -> None:
        self._pipe, theirs = Pipe()
        with theirs:
            command = [python, "-m", "bench.client.processes", theirs.fileno()]
            super().__init__(command, env, theirs.fileno())
        self._pipe.send((kind, arguments))

    def start(self, method: str, *arguments: Any) -> None:
        self._pipe.send((method, arguments))

    def finish(self) -> Any:
        try:
            if not self._pipe.poll(_PATIENCE):
                raise self._failure("does not answer")
            result, error = self._pipe.recv()
        except (EOFError, ConnectionError):
            raise self._failure("has died") from None
        if error:
            raise self._failure(f"failed:\n{error}")
        return result

    def call(self, method: str, *arguments: Any) -> Any:
        self.start(method, *arguments)
        return self.finish()

    def __exit__(self, *exception: object) -> None:
        super().__exit__(*exception)
        self._pipe.close()


def together(workers: Sequence[Worker], method: str, *arguments: Any) -> list[Any]:
    for worker in workers:
        worker.start(method, *arguments)
    return [worker.finish() for worker in workers]


@contextmanager
def shared_folder() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="bench-", dir="/dev/shm") as folder:
        yield Path(folder)


def _serve(pipe: Connection) -> None:
    kind, arguments = pipe.recv()
    target = kind(*arguments)
    while True:
        method, arguments = pipe.recv()
        try:
            answer = getattr(target, method)(*arguments), None
        except Exception:
            answer = None, traceback.format_exc()
        pipe.send(answer)


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])))
