"""The daemon's dealings with whatever started it: streams, signals, and systemd."""

from __future__ import annotations

import atexit
import logging
import os
import signal
import socket
import time
from types import FrameType

log = logging.getLogger(__name__)

_EXIT_SECONDS = 1.7


class Stopped(BaseException):
    """A signal asked the daemon to stop. Like `KeyboardInterrupt`, it is raised anywhere."""


def plug_closed_streams() -> None:
    """A closed stream's number goes to the next file opened, and the log would follow it there."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)


def stop_on_signals() -> None:
    """Raise `Stopped` on SIGTERM, SIGINT or SIGHUP. PID 1 ignores a signal that has no handler.

    So a daemon that is PID 1 misses one that arrives while Python is still starting.
    """

    def stop(number: int, frame: FrameType | None) -> None:
        begin_exit(status=0)
        raise Stopped(signal.Signals(number).name)

    signal.signal(signal.SIGTERM, stop)
    signal.signal(signal.SIGINT, stop)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as under nohup
        signal.signal(signal.SIGHUP, stop)


def pause(seconds: float) -> None:
    """Sleep in short steps: a signal that lands on another thread does not wake this one."""
    until = time.monotonic() + seconds
    while (left := until - time.monotonic()) > 0:
        time.sleep(min(left, 0.25))


def begin_exit(status: int) -> None:
    """Let no further signal interrupt the clean-up, and end the process if that takes too long.

    Leaving at any instruction is safe for the pool, so the limit costs at most some log lines.
    The last process to leave a destroyed pool still waits while the kernel frees it.
    """
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda number, frame: None)
    signal.signal(signal.SIGALRM, lambda number, frame: os._exit(status))
    # Python's own ending drops that handler, and the alarm would then kill the process.
    atexit.register(os._exit, status)
    if not signal.getitimer(signal.ITIMER_REAL)[0]:
        signal.setitimer(signal.ITIMER_REAL, _EXIT_SECONDS)


def notify_ready() -> None:
    """Tell systemd, if a unit of `Type=notify` started this process, that the pool is usable."""
    path = os.environ.get("NOTIFY_SOCKET")
    if not path:
        return
    try:
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as channel:
            channel.settimeout(1)
            channel.sendto(b"READY=1", "\0" + path[1:] if path.startswith("@") else path)
    except OSError as error:
        log.warning("cannot tell systemd that the pool is usable: %s", str(error))
