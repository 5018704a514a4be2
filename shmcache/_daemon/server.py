"""The HTTP routes: Prometheus metrics, liveness and readiness."""

from __future__ import annotations

import logging
import socket
import sys
import threading
from collections.abc import Callable
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from prometheus_client import CollectorRegistry
from prometheus_client.exposition import choose_encoder
from prometheus_client.registry import Collector

from shmcache.errors import ShmCacheError

log = logging.getLogger(__name__)

# Each connection has a thread, and the daemon's memory must not depend on who connects.
_CONNECTIONS = 64
_TEXT = "text/plain; charset=utf-8"


class MetricsServer(ThreadingHTTPServer):
    """Serves `/metrics`, and a route for each probe. A probe returns what is wrong, or None."""

    request_queue_size = _CONNECTIONS

    def __init__(
        self,
        address: tuple[str, int],
        collector: Collector,
        probes: dict[str, Callable[[], str | None]],
    ) -> None:
        self.registry = CollectorRegistry()
        self.registry.register(collector)
        self.probes = probes
        self.scraping = threading.Lock()
        self._connections: dict[Any, None] = {}
        self.address_family = socket.AF_INET6 if ":" in address[0] else socket.AF_INET
        try:
            super().__init__(address, _Handler)
        except OSError as error:
            raise ShmCacheError(
                f"cannot serve metrics on port {address[1]} of {address[0]}: {error.strerror}.\n"
                "  Give --metrics a free port, alone or after an address of this machine."
            ) from error
        threading.Thread(target=self.serve_forever, name="shmcache-http", daemon=True).start()

    @property
    def url(self) -> str:
        """Where the metrics are."""
        host, port = self.socket.getsockname()[:2]
        return f"http://{f'[{host}]' if ':' in host else host}:{port}/metrics"

    def server_bind(self) -> None:
        """Bind without the base class's reverse look-up, which hangs where DNS is broken."""
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self.socket.bind(self.server_address)

    def process_request(self, request: Any, client_address: Any) -> None:
        """Make room by hanging up on the oldest connection, so idle ones cannot fail a probe."""
        connections = list(self._connections)
        if len(connections) >= _CONNECTIONS:
            self._connections.pop(connections[0], None)
            try:
                connections[0].shutdown(socket.SHUT_RDWR)
            except OSError:
                log.debug("an idle metrics connection had ended already")
        self._connections[request] = None
        super().process_request(request, client_address)

    def close_request(self, request: Any) -> None:
        """Forget a connection that has ended."""
        self._connections.pop(request, None)
        super().close_request(request)

    def handle_error(self, request: Any, client_address: Any) -> None:
        """Log through `logging`: the base class writes to stderr, which may block."""
        log.debug("a metrics request failed: %s", repr(sys.exc_info()[1]))


class _Handler(BaseHTTPRequestHandler):
    server: MetricsServer
    timeout = 10

    def do_GET(self) -> None:
        status, kind, body = self._answer(self.path.partition("?")[0])
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def do_HEAD(self) -> None:
        self.do_GET()

    def _answer(self, route: str) -> tuple[HTTPStatus, str, bytes]:
        if route == "/metrics":
            encode, kind = choose_encoder(self.headers.get("Accept", ""))
            try:
                with self.server.scraping:
                    return HTTPStatus.OK, kind, encode(self.server.registry)
            except ShmCacheError as error:
                return HTTPStatus.SERVICE_UNAVAILABLE, _TEXT, f"{error}\n".encode()
        if route in self.server.probes:
            problem = self.server.probes[route]()
            status = HTTPStatus.SERVICE_UNAVAILABLE if problem else HTTPStatus.OK
            return status, _TEXT, f"{problem or 'ok'}\n".encode()
        routes = ", ".join(["/metrics", *self.server.probes])
        return HTTPStatus.NOT_FOUND, _TEXT, f"The routes are {routes}.\n".encode()

    def log_message(self, format: str, *args: Any) -> None:
        """Scrapes and probes are routine, and would drown the log."""
