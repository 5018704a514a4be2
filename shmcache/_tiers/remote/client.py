"""One thread's connection to a server or a cluster."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import valkey
from valkey.cluster import ClusterNode, ValkeyCluster
from valkey.exceptions import MovedError, ResponseError, ValkeyClusterException

from shmcache._tiers.record import TierError
from shmcache._tiers.remote.connections import (
    TcpConnection,
    TlsConnection,
    TooLong,
    UnixConnection,
    allowance,
)
from shmcache._tiers.remote.stream import Command, ValueStream
from shmcache._tiers.remote.url import RemoteUrl

TIMEOUT_SECONDS = 1.0


class Unreachable(TierError):
    """The server did not answer, or did not let us in."""


class WrongType:
    """The reply to a command on a key that something else has overwritten."""


class RemoteClient:
    def __init__(self, url: RemoteUrl, nodes: set[tuple[str, int]]) -> None:
        """`nodes` is shared by all links: a cluster's members, any of which can let us back in."""
        self._url = url
        self._nodes = nodes
        self._client: Any = None

    def run(self, commands: Sequence[Command]) -> list[Any]:
        """Sends `commands` as one pipeline and returns their replies. Raises `TierError`."""
        replies = self._send(commands)
        moved = [i for i, reply in enumerate(replies) if isinstance(reply, MovedError)]
        if moved:
            self.close()  # A new client learns where the slots are now.
            for i, reply in zip(moved, self._send([commands[i] for i in moved]), strict=True):
                replies[i] = reply
        for i, reply in enumerate(replies):
            if isinstance(reply, ResponseError) and str(reply).startswith("WRONGTYPE"):
                replies[i] = WrongType()
            elif isinstance(reply, Exception):
                raise self._failure(reply)
        return replies

    @contextlib.contextmanager
    def stream(self, requests: Iterable[tuple[Command, int]]) -> Iterator[ValueStream]:
        """For commands that give large values. No other call may be made meanwhile."""
        try:
            with contextlib.closing(ValueStream(requests, self._pool_for)) as values:
                yield values
        except (valkey.ValkeyError, ValkeyClusterException, OSError, TooLong) as error:
            raise self._failure(error) from None

    def used_memory(self) -> int | None:
        """Bytes in use on all primaries, or None if the server does not tell us."""
        try:
            client = self._connected()
            servers = [client]
            if isinstance(client, ValkeyCluster):
                servers = [node.valkey_connection for node in client.get_primaries()]
            return sum(int(server.info("memory").get("used_memory", 0)) for server in servers)
        except ResponseError:
            return None
        except Exception as error:
            raise self._failure(error) from None

    def close(self) -> None:
        client, self._client = self._client, None
        if isinstance(client, ValkeyCluster):
            client.disconnect_connection_pools()
        elif client is not None:
            client.connection_pool.disconnect()

    def _pool_for(self, key: str) -> Any:
        server = self._client or self._connected()
        if isinstance(server, ValkeyCluster):
            server = server.get_valkey_connection(server.get_node_from_key(key))
        return server.connection_pool

    def _send(self, commands: Sequence[Command]) -> list[Any]:
        if not commands:
            return []
        try:
            client = self._connected()
            pipeline = client.pipeline(transaction=False)
            for command in commands:
                pipeline.execute_command(*command)
            if isinstance(client, ValkeyCluster):
                # `execute` would retry each command by itself, at one timeout apiece.
                stack = pipeline.command_stack
                return list(pipeline.send_cluster_commands(stack, False, allow_redirections=False))
            # With `raise_on_error`, the message would quote the command, values and all.
            return list(pipeline.execute(raise_on_error=False))
        except Exception as error:
            # Besides its own errors, the client raises anything from ValueError to IndexError
            # when the other end talks nonsense.
            raise self._failure(error) from None

    def _failure(self, error: Exception) -> TierError:
        # Start afresh whatever the cause: after a failover the name leads to another server.
        connected = self._client is not None
        self.close()
        kind = (
            TierError if connected and isinstance(error, ResponseError | TooLong) else Unreachable
        )
        # The traceback would keep the commands, and so the pool's bytes, referenced.
        error.__traceback__ = None
        text = self._url.scrub(str(error))[:300]
        return kind(f"{self._url}: {type(error).__name__}: {text}")

    def _connected(self) -> Any:
        """The client, for one call."""
        allowance.renew()
        if self._client is None:
            self._client = self._connect()
        return self._client

    def _connect(self) -> Any:
        url = self._url
        settings: dict[str, Any] = {
            "username": url.username,
            "password": url.password,
            "socket_timeout": TIMEOUT_SECONDS,
            "connection_class": TcpConnection,
        }
        if url.scheme == "unix":
            settings.update(connection_class=UnixConnection, path=url.host)
            return valkey.Valkey(connection_pool=valkey.ConnectionPool(**settings))
        if url.tls:
            settings.update(url.tls_files, connection_class=TlsConnection)
        if not url.cluster and not self._nodes:
            pool = valkey.ConnectionPool(host=url.host, port=url.port, db=url.db, **settings)
            single = valkey.Valkey(connection_pool=pool)
            if url.cluster is False or not _is_cluster(single):
                return single
            pool.disconnect()
        host = f"[{url.host}]" if ":" in url.host else url.host
        cluster = ValkeyCluster(
            url=f"valkey://{host}:{url.port}",  # Only this form honours `connection_class`.
            startup_nodes=[ClusterNode(*node) for node in self._nodes.copy()],
            cluster_error_retry_attempts=0,
            **settings,
        )
        members = {(node.host, node.port) for node in cluster.get_nodes()}
        self._nodes.update(members)
        self._nodes.intersection_update(members)
        return cluster


def _is_cluster(client: Any) -> bool:
    client.ping()  # So that a refused login is not taken for the answer below.
    try:
        client.execute_command("CLUSTER", "SLOTS")
    except ResponseError:
        return False
    return True
