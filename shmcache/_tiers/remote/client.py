"""One thread's connections to a server or a cluster."""

from __future__ import annotations

import contextlib
import re
import threading
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from shmcache._tiers.record import TierError
from shmcache._tiers.remote.connection import (
    PING,
    Address,
    BadReply,
    Command,
    Connection,
    ErrorReply,
    Unreachable,
)
from shmcache._tiers.remote.topology import Topology

REDIRECTS = ("MOVED", "ASK")

_MAX_REDIRECTS = 4
# After these a node serves no key of ours, until it has loaded, failed over or let us in again.
_NODE_FAULTS = ("LOADING", "BUSY", "READONLY", "MASTERDOWN", "CLUSTERDOWN", "NOAUTH")


class Route(NamedTuple):
    node: Address | None
    asking: bool = False  # The key's slot is on its way to this node.

    def commands_for(self, command: Command) -> list[Command]:
        return [("ASKING",), command] if self.asking else [command]


class RemoteClient:
    """Sends each command to the node that has its key, which must be its first argument."""

    def __init__(self, topology: Topology) -> None:
        self._topology = topology
        self._connections: dict[Address, tuple[Connection, int]] = {}
        self._asked: dict[str, Route] = {}

    def close(self) -> None:
        for address in list(self._connections):
            self.disconnect(address)

    def disconnect(self, node: Address) -> None:
        if node in self._connections:
            self._connections.pop(node)[0].close()

    def run(self, commands: Sequence[Command]) -> list[Any]:
        """Sends each node its commands as one pipeline, and follows redirects.

        A command that fails has a `TierError` as its reply, so a dead node costs only its own keys.
        """
        self._asked = {}
        replies: list[Any] = [None] * len(commands)
        routes = {i: self.route_for(str(command[1])) for i, command in enumerate(commands)}
        for _ in range(1 + _MAX_REDIRECTS):
            self._exchange(commands, routes, replies)
            routes = {
                i: route
                for i, (node, _) in routes.items()
                if node and (route := self._redirect(str(commands[i][1]), replies[i], node))
            }
            if not routes:
                break
        return replies

    def require(self, commands: Sequence[Command]) -> list[Any]:
        """As `run`, but raises `TierError` if any command fails."""
        replies = self.run(commands)
        for reply in replies:
            if isinstance(reply, TierError):
                raise self.failure(reply)
        return replies

    def failure(self, reply: TierError) -> TierError:
        """A new exception for a failed command's reply, which names the server."""
        kind = Unreachable if isinstance(reply, Unreachable) else TierError
        return kind(f"{self._topology.url}: {reply}")

    def route_for(self, key: str) -> Route:
        """Where the key is, going by the slots and by the redirects of the last `run`."""
        return self._asked.get(key) or Route(self._topology.node_for(key))

    def used_memory(self) -> int:
        """The bytes in use on the primaries that are up and tell us."""
        total = 0
        for node in self._topology.primaries:
            with contextlib.suppress(TierError), self.guard(node):
                (reply,) = self.connection(node).call([("INFO", "memory")])
                if isinstance(reply, bytes) and (used := re.search(rb"used_memory:(\d+)", reply)):
                    total += int(used[1])
        return total

    def connection(self, node: Address | None) -> Connection:
        """A connection with no reply outstanding. Call it, and use it, within `guard`."""
        if node is None or not self._topology.is_up(node):
            raise Unreachable(f"{self._topology.describe(node)} is down")
        failures = self._topology.failures[node]
        connection, failures_then = self._connections.get(node, (None, 0))
        if connection is None or failures_then != failures or not connection.is_reusable():
            self.disconnect(node)
            for departed in self._connections.keys() - self._topology.primaries:
                if self._connections[departed][0].is_reusable():
                    self.disconnect(departed)
            connection = self._topology.connect(node)
            self._connections[node] = connection, failures
        return connection

    @contextlib.contextmanager
    def guard(self, node: Address | None) -> Iterator[None]:
        """Turns a connection's failure into `Unreachable`, and takes its node out of use."""
        try:
            yield
        except OSError as error:
            assert node is not None
            self.disconnect(node)
            self._topology.note_failure(node, error)
            raise Unreachable(f"{self._topology.describe(node)} is down") from None

    def _exchange(
        self, commands: Sequence[Command], routes: dict[int, Route], replies: list[Any]
    ) -> None:
        """Sends to every node before it reads from any, so that the nodes work side by side."""
        by_node: dict[Address | None, list[int]] = {}
        for i, route in routes.items():
            by_node.setdefault(route.node, []).append(i)
        sent: dict[Address | None, Connection] = {}
        for node, positions in by_node.items():
            with self._failing(node, positions, replies):
                connection = self.connection(node)
                pipeline = [c for i in positions for c in routes[i].commands_for(commands[i])]
                connection.send([*pipeline, PING])
                sent[node] = connection
        for node, connection in sent.items():
            with self._failing(node, by_node[node], replies):
                for i in by_node[node]:
                    if routes[i].asking:
                        connection.read_reply()
                    replies[i] = require_serving(connection.read_reply())
                connection.read_pong()

    @contextlib.contextmanager
    def _failing(
        self, node: Address | None, positions: list[int], replies: list[Any]
    ) -> Iterator[None]:
        try:
            with self.guard(node):
                yield
        except (Unreachable, BadReply) as error:
            # A copy has no traceback, which would keep the commands and the pool's bytes alive.
            failure = type(error)(str(error))
            for i in positions:
                replies[i] = failure

    def _redirect(self, key: str, reply: Any, sender: Address) -> Route | None:
        if not isinstance(reply, ErrorReply) or reply.code not in REDIRECTS:
            return None
        if (target := self._topology.follow(reply, sender)) is None:
            return None
        self._asked[key] = Route(target, asking=reply.code == "ASK")
        return self._asked[key]


def require_serving(reply: Any) -> Any:
    """Returns `reply`, unless it shows that its node is out of service."""
    if isinstance(reply, ErrorReply) and reply.code in _NODE_FAULTS:
        raise ConnectionError(str(reply))
    return reply


class Clients:
    """Gives each thread a client of its own."""

    def __init__(self, topology: Topology) -> None:
        self._topology = topology
        self._by_thread: dict[int, RemoteClient] = {}

    @property
    def mine(self) -> RemoteClient:
        thread = threading.get_ident()
        if thread not in self._by_thread:
            self._by_thread[thread] = RemoteClient(self._topology)
        return self._by_thread[thread]

    def close(self) -> None:
        for client in self._by_thread.values():
            client.close()
