"""A network with only loopback, for peers that listen on every address whatever they are told."""

from __future__ import annotations

import fcntl
import os
import shutil
import socket
import struct
import subprocess
import sys

_INSIDE = "SHMCACHE_BENCH_ISOLATED"
_SIOCSIFFLAGS, _IFF_UP = 0x8914, 1


def isolate() -> None:
    """Start this program again in a network namespace of its own, if the system allows one."""
    if is_isolated():
        with socket.socket() as handle:
            fcntl.ioctl(handle, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
        return
    unshare = ["unshare", "--net", *(["--map-root-user"] if os.getuid() else [])]
    if (
        shutil.which("unshare")
        and not subprocess.run([*unshare, "true"], capture_output=True).returncode
    ):
        command = [*unshare, sys.executable, "-m", "bench.client", *sys.argv[1:]]
        os.execvpe("unshare", command, {**os.environ, _INSIDE: str(os.getpid())})


def is_isolated() -> bool:
    return os.environ.get(_INSIDE) == str(os.getpid())


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])
