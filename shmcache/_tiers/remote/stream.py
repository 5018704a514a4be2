"""Reads large values straight to where they belong.

The client connects, logs in, finds each key's node and sends the commands. Only the replies pass
it by, because its parser copies each value four times, and so halves the speed of a prefetch.
"""

from __future__ import annotations

import io
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

import valkey

from shmcache._tiers.record import BadRecord
from shmcache._tiers.remote.connections import allowance

# The server holds what we have asked for and not yet read. We ask again when half is left.
_WINDOW_BYTES = 4 << 20
_LINE_BYTES = 512

Command = tuple[Any, ...]


class ValueStream:
    """The replies to a series of commands that each give one value, in order."""

    def __init__(
        self, requests: Iterable[tuple[Command, int]], pool_for: Callable[[str], Any]
    ) -> None:
        """A request is a command, whose first argument is its key, and about how much it gives."""
        self._requests = iter(requests)
        self._pool_for = pool_for
        self._lines: dict[Any, tuple[Any, io.BufferedReader]] = {}  # by the node's connection pool
        self._awaited: deque[tuple[io.BufferedReader, int]] = deque()
        self._awaited_bytes = 0

    def read_into(self, place: memoryview) -> int:
        """The next value's length. `BadRecord` if it is missing or does not fit `place`."""
        if self._awaited_bytes <= _WINDOW_BYTES // 2:
            self._ask()
        replies, nbytes = self._awaited[0]
        line = replies.readline(_LINE_BYTES)
        if line.startswith((b"$-1", b"-WRONGTYPE")):
            raise BadRecord("a frame is missing")
        if line.startswith(b"-"):
            raise valkey.ResponseError(line[1:].decode(errors="replace").strip())
        if not line.startswith(b"$") or not line[1:-2].isdigit():
            raise valkey.ConnectionError("the server hung up, or sent no value")
        if (length := int(line[1:-2])) > len(place):
            raise BadRecord(f"a frame has {length} bytes, which is too many")
        if replies.readinto(place[:length]) != length or replies.read(2) != b"\r\n":
            raise valkey.ConnectionError("the server hung up in the middle of a value")
        self._awaited.popleft()
        self._awaited_bytes -= nbytes
        return length

    def close(self) -> None:
        for pool, (connection, _) in self._lines.items():
            if self._awaited:
                connection.disconnect()  # Its next user would get our replies.
            pool.release(connection)

    def _ask(self) -> None:
        allowance.renew(_WINDOW_BYTES)
        batches: dict[Any, list[Command]] = {}
        for command, nbytes in self._requests:
            pool = self._pool_for(command[1])
            if pool not in self._lines:
                connection = pool.get_connection(command[0])
                self._lines[pool] = connection, connection.replies()
            connection, replies = self._lines[pool]
            batches.setdefault(connection, []).append(command)
            self._awaited.append((replies, nbytes))
            self._awaited_bytes += nbytes
            if self._awaited_bytes >= _WINDOW_BYTES:
                break
        for connection, commands in batches.items():
            connection.send_packed_command(connection.pack_commands(commands))
