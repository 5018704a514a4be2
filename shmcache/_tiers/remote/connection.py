"""One connection to one Valkey or Redis server, in the RESP2 protocol.

The tier needs what client libraries do not offer: a limit on the time and the size of a whole call,
so that a server which trickles or sends a huge value cannot hold a thread or take our memory, and
values that move between the socket and the pool with no copy.

A reply does not say which command it answers, so one surplus reply, as from a faulty proxy, would
shift all that follow. Each pipeline therefore ends with a PING, whose reply no other command gives.
"""

from __future__ import annotations

import contextlib
import io
import select
import socket
import ssl
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

from shmcache._tiers.record import BadRecord, TierError
from shmcache._tiers.remote.credentials import Credentials
from shmcache._tiers.remote.url import RemoteUrl

TIMEOUT_SECONDS = 1.0  # The longest silence.
CALL_SECONDS = 5.0  # The longest time from sending commands to their last reply.

_REPLY_BYTES = 2 << 20  # The longest reply that we ask for is a large cluster's list of slots.
_LINE_BYTES = 16 << 10  # An error is one line, and may hold several paragraphs of advice.
_MAX_DEPTH = 8

Command = tuple[str | bytes | int | float | memoryview, ...]
PING: Command = ("PING",)


class Address(NamedTuple):
    host: str  # For a Unix socket this is its path.
    port: int


class Unreachable(TierError):
    """The server did not answer, did not let us in, or cannot serve any key for now."""


class BadReply(TierError):
    """A reply is longer than any that we ask for, or answers no command of ours."""


class ServerTooOld(ConnectionError):
    """The server would accept our records, but lacks a command that reading them needs."""


class ErrorReply(TierError):
    """The server's refusal of one command. It is returned as that command's reply."""

    @property
    def code(self) -> str:
        return str(self).partition(" ")[0]


class _Receiver(io.RawIOBase):
    def __init__(self, sock: socket.socket) -> None:
        self._socket = sock
        self.deadline = 0.0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self.check_time()
        return self._socket.recv_into(buffer)

    def check_time(self) -> None:
        if time.monotonic() > self.deadline:
            raise TimeoutError(f"one call took over {CALL_SECONDS:g} s")


class Connection:
    """For one thread at a time. Calls raise `OSError` or `BadReply`. It must then be closed."""

    def __init__(self, url: RemoteUrl, credentials: Credentials, address: Address) -> None:
        """Connects, logs in, selects the database and checks the server's age."""
        self._credentials = credentials
        self._socket = _connect(url, credentials, address)
        self._receiver = _Receiver(self._socket)
        self._replies = io.BufferedReader(self._receiver)
        self._unread = self._budget = 0
        self._last_error = ""  # The text of this call's latest reply, if that was an error.
        try:
            self._greet(url)
        except BaseException:
            self.close()
            raise

    def _greet(self, url: RemoteUrl) -> None:
        steps: dict[str, Command] = {}
        if password := self._credentials.password():
            steps["the login"] = ("AUTH", *filter(None, [url.username]), password)
        if url.db:
            steps[f"database {url.db}"] = ("SELECT", url.db)
        # ZMSCORE is the newest command that the tier uses. INFO would give the version, but a
        # restricted user need not have it.
        self.send([*steps.values(), ("ZMSCORE", f"{url.prefix}:probe", "member"), PING])
        for step in steps:
            if isinstance(reply := self.read_reply(), ErrorReply):
                raise ConnectionError(f"{step} was refused: {reply}")
        reply = self.read_reply()
        if isinstance(reply, ErrorReply) and str(reply).startswith("ERR unknown command"):
            raise ServerTooOld(
                "the server lacks the command ZMSCORE. The remote tier needs Valkey, or Redis 6.2 "
                "or later."
            )
        self.read_pong()

    def close(self) -> None:
        self._socket.close()

    def is_reusable(self) -> bool:
        """False if replies were left unread, or the server has hung up or sent more."""
        if self._unread:
            return False
        readable = select.poll()
        readable.register(self._socket, select.POLLIN)
        return not readable.poll(0)

    def call(self, commands: Sequence[Command]) -> list[Any]:
        self.send([*commands, PING])
        replies = [self.read_reply() for _ in commands]
        self.read_pong()
        return replies

    def send(self, commands: Sequence[Command]) -> None:
        """Sends the commands as one pipeline. A `memoryview` in them is not copied."""
        self._unread += len(commands)
        self._last_error = ""
        self._budget, self._receiver.deadline = _REPLY_BYTES, time.monotonic() + CALL_SECONDS
        text = bytearray()
        for command in commands:
            text += b"*%d\r\n" % len(command)
            for part in command:
                raw = part if isinstance(part, bytes | memoryview) else str(part).encode()
                text += b"$%d\r\n" % len(raw)
                if isinstance(raw, memoryview) and len(raw) > io.DEFAULT_BUFFER_SIZE:
                    self._receiver.check_time()
                    self._socket.sendall(text)
                    self._socket.sendall(raw)
                    text.clear()
                else:
                    text += raw
                text += b"\r\n"
        self._socket.sendall(text)

    def read_reply(self) -> Any:
        """The next reply: bytes, an int, a list, None or an `ErrorReply`."""
        reply = self._parse(self._line(), _MAX_DEPTH)
        self._unread -= 1
        return reply

    def read_pong(self) -> None:
        """Reads the reply to the PING that ends a pipeline, which vouches for those before it."""
        reply = self._parse(self._line(), _MAX_DEPTH)
        if isinstance(reply, ErrorReply):
            # A server that cannot save its data refuses writes and PING, but still serves reads.
            if reply.code != "MISCONF":
                raise ConnectionError(str(reply))
        elif reply != b"PONG":
            raise BadReply("the server, or a proxy, sent a reply that no command asked for")
        self._unread -= 1

    def read_value_into(self, place: memoryview) -> int | ErrorReply | None:
        """Reads the next reply's value into `place`, and returns its length.

        Raises `BadRecord` if it does not fit.
        """
        line = self._line()
        reply: int | ErrorReply | None = None
        if line.startswith(b"-"):
            reply = self._parse(line, 0)
        elif not line.startswith(b"$"):
            raise ConnectionError("the server sent no value")
        elif (length := _number(line)) >= 0:
            if length > len(place):
                raise BadRecord(f"a frame has {length} bytes, which is too many")
            self._fill(place[:length])
            reply = length
        self._unread -= 1
        return reply

    def _parse(self, line: bytes, depth: int) -> Any:
        kind = line[:1]
        if kind == b"+":
            return line[1:]
        if kind == b"-":
            return ErrorReply(self._last_error)
        if kind == b":":
            return _number(line)
        if kind not in (b"$", b"*") or not depth:
            raise ConnectionError("the server does not speak the Redis protocol")
        if (length := _number(line)) < 0:
            return None
        if kind == b"*":
            return [self._parse(self._line(), depth - 1) for _ in range(length)]
        self._spend(length)
        value = bytearray(length)
        self._fill(memoryview(value))
        return bytes(value)

    def _line(self) -> bytes:
        try:
            line = self._replies.readline(_LINE_BYTES)
        except ConnectionResetError:
            line = b""
        self._spend(len(line))
        if line.startswith(b"-"):
            self._last_error = self._credentials.scrub(line[1:].decode(errors="replace")).strip()
        elif line:
            self._last_error = ""
        if not line.endswith(b"\r\n"):
            # A server that turns a client away gives its reason once, and then hangs up.
            raise ConnectionError(
                self._last_error or "the server hung up, or does not speak the Redis protocol"
            )
        return line[:-2]

    def _fill(self, place: memoryview) -> None:
        if self._replies.readinto(place) != len(place) or self._replies.read(2) != b"\r\n":
            raise ConnectionError("the server hung up in the middle of a value")

    def _spend(self, nbytes: int) -> None:
        self._budget -= nbytes
        if self._budget < 0:
            raise BadReply("a reply is far longer than it should be")


def _number(line: bytes) -> int:
    try:
        return int(line[1:])
    except ValueError:
        raise ConnectionError("the server does not speak the Redis protocol") from None


def _connect(url: RemoteUrl, credentials: Credentials, address: Address) -> socket.socket:
    if not url.tls:
        return _open_socket(url, address)
    try:
        return _open_tls(url, credentials, address, address.host)
    except ssl.SSLCertVerificationError:
        if address.host == url.host:
            raise
    # A cluster may announce its nodes by IP address, and have a certificate only for its DNS name.
    return _open_tls(url, credentials, address, url.host)


def _open_tls(
    url: RemoteUrl, credentials: Credentials, address: Address, name: str
) -> socket.socket:
    context = credentials.tls_context()
    with _open_socket(url, address) as plain:  # Wrapping it takes over its descriptor.
        return context.wrap_socket(plain, server_hostname=name)


def _open_socket(url: RemoteUrl, address: Address) -> socket.socket:
    with contextlib.ExitStack() as on_error:
        if url.scheme == "unix":
            sock = on_error.enter_context(socket.socket(socket.AF_UNIX))
            sock.settimeout(TIMEOUT_SECONDS)
            sock.connect(address.host)
        else:
            try:
                sock = on_error.enter_context(socket.create_connection(address, TIMEOUT_SECONDS))
            except UnicodeError:
                raise ConnectionError("that is no valid host name") from None
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        on_error.pop_all()
    return sock
