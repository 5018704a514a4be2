"""Reads a series of large values straight to where they belong."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable

from shmcache._tiers.record import BadRecord, TierError
from shmcache._tiers.remote.client import REDIRECTS, RemoteClient, Route, require_serving
from shmcache._tiers.remote.connection import Address, Command, Connection, ErrorReply

# The server holds what we have asked for and not yet read. We ask again when half is left.
_WINDOW_BYTES = 4 << 20


class Redirected(TierError):
    """A key has moved to another node since the client last looked for it."""


class ValueStream:
    """The replies to commands that each give one value, in order.

    The client must make no other call until the stream is dropped.
    """

    def __init__(self, client: RemoteClient, requests: Iterable[tuple[Command, int]]) -> None:
        """A request is a command, and about how many bytes it gives."""
        self._client = client
        self._requests = iter(requests)
        self._connections: dict[Address | None, Connection] = {}
        self._awaited: deque[tuple[Route, int]] = deque()
        self._awaited_bytes = 0

    def read_into(self, place: memoryview) -> int:
        """The next value's length. Raises `BadRecord` if it is missing or does not fit `place`."""
        if self._awaited_bytes <= _WINDOW_BYTES // 2:
            self._ask()
        route, nbytes = self._awaited.popleft()
        self._awaited_bytes -= nbytes
        connection = self._connections[route.node]
        with self._client.guard(route.node):
            if route.asking:
                connection.read_reply()
            reply = require_serving(connection.read_value_into(place))
        if isinstance(reply, int):
            return reply
        if not isinstance(reply, ErrorReply) or reply.code == "WRONGTYPE":
            raise BadRecord("a frame is missing")
        raise Redirected(str(reply)) if reply.code in REDIRECTS else self._client.failure(reply)

    def disconnect(self) -> None:
        """Gives up the connections, whose replies may be out of step with their commands."""
        for node in filter(None, self._connections):
            self._client.disconnect(node)

    def _ask(self) -> None:
        batches: dict[Address | None, list[Command]] = {}
        for command, nbytes in self._requests:
            route = self._client.route_for(str(command[1]))
            batches.setdefault(route.node, []).extend(route.commands_for(command))
            self._awaited.append((route, nbytes))
            self._awaited_bytes += nbytes
            if self._awaited_bytes >= _WINDOW_BYTES:
                break
        for node, commands in batches.items():
            with self._client.guard(node):
                if node not in self._connections:
                    self._connections[node] = self._client.connection(node)
                self._connections[node].send(commands)
