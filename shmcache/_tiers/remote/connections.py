"""The client's connection classes, with limits that it lacks.

Its timeout starts anew with every packet, and it buffers a reply of any length. So a server that
trickles would hold a thread for good, and one oversized value would take as much of our memory.
"""

from __future__ import annotations

import io
import threading
import time
from typing import Any

import valkey

CALL_SECONDS = 5.0
_REPLY_BYTES = 2 << 20  # The longest that we ask for is a cluster's list of commands.


class TooLong(Exception):
    """The replies are longer than any that we ask for."""


class _Allowance(threading.local):
    """What is left to the call that this thread is making, over all its connections."""

    def renew(self, value_bytes: int = 0) -> None:
        self._bytes = _REPLY_BYTES + value_bytes
        self._deadline = time.monotonic() + CALL_SECONDS

    def spend(self, nbytes: int) -> None:
        self._bytes -= nbytes
        if self._bytes < 0:
            raise TooLong("a reply is far longer than it should be")
        if time.monotonic() > self._deadline:
            raise valkey.TimeoutError(f"one call took over {CALL_SECONDS:g} s")


allowance = _Allowance()


class _MeteredSocket:
    def __init__(self, socket: Any) -> None:
        self._socket = socket

    def __getattr__(self, name: str) -> Any:
        return getattr(self._socket, name)

    def sendall(self, data: Any) -> None:
        allowance.spend(0)
        self._socket.sendall(data)

    def recv(self, size: int) -> bytes:
        data: bytes = self._socket.recv(size)
        allowance.spend(len(data))
        return data

    def recv_into(self, buffer: Any) -> int:
        count: int = self._socket.recv_into(buffer)
        allowance.spend(count)
        return count


class _Replies(io.RawIOBase):
    def __init__(self, socket: _MeteredSocket) -> None:
        self._socket = socket

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        return self._socket.recv_into(buffer)


class _Metered:
    def _connect(self) -> Any:
        self._metered = _MeteredSocket(super()._connect())  # type: ignore[misc]
        return self._metered

    def replies(self) -> io.BufferedReader:
        """What the server sends from now on, past the client's parser."""
        return io.BufferedReader(_Replies(self._metered))


class TcpConnection(_Metered, valkey.Connection):
    pass


class UnixConnection(_Metered, valkey.UnixDomainSocketConnection):
    pass


class TlsConnection(_Metered, valkey.SSLConnection):
    """The client checks no host name by default, and its cluster form drops the argument."""

    def __init__(self, **settings: Any) -> None:
        super().__init__(ssl_check_hostname=True, **settings)  # type: ignore[no-untyped-call]
