"""Valkey or Redis on a Unix socket, in its bare protocol, which is faster than any library."""

from __future__ import annotations

import re
import shutil
import socket
import subprocess
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from bench.client import payload
from bench.client.payload import MIB, WrongBytes
from bench.client.peers.base import Site, Store
from bench.client.processes import Process, shared_folder
from bench.client.settings import Settings, Skipped


class Valkey(Store):
    name = "Valkey"
    makes_requests = True

    @classmethod
    @contextmanager
    def serve(cls, settings: Settings) -> Iterator[Site]:
        choices = [f"{settings.installed}/bench/valkey/bin/valkey-server", "valkey-server"]
        program = next(filter(None, map(shutil.which, [*choices, "redis-server"])), None)
        if not program:
            raise Skipped("neither valkey-server nor redis-server is installed")
        banner = subprocess.check_output([program, "--version"], text=True)
        version = re.sub(r" server v=(\S+).*", r" \1", banner).strip().removeprefix("Valkey ")
        with shared_folder() as folder:
            path = str(folder / "socket")
            command = [program, "--port", 0, "--unixsocket", path, "--save", ""]
            # Its allocator rounds each of these values up by a quarter.
            command += ["--maxmemory", settings.capacity * 5 // 4]
            command += ["--maxmemory-policy", "allkeys-lru"]
            # Keeps freed memory mapped, as the other stores do.
            allocator = "dirty_decay_ms:-1,muzzy_decay_ms:-1,oversize_threshold:0"
            with Process(
                command, {"MALLOC_CONF": allocator, "JE_MALLOC_CONF": allocator}
            ) as server:
                server.wait_for(path)
                yield Site(path, version)

    def __init__(self, address: str, memory_bytes: int) -> None:
        super().__init__(address, memory_bytes)
        self.socket = socket.socket(socket.AF_UNIX)
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4 * MIB)
        self.socket.connect(address)

    def expect(self, size: int) -> None:
        self.size, self.head = size, b"$%d\r\n" % size

    def key(self, number: int) -> bytes:
        return b"$32\r\n%s\r\n" % payload.key(number)

    def clear(self) -> None:
        self.socket.sendall(b"FLUSHALL SYNC\r\n")
        self.socket.recv(64)

    def contains(self, keys: Iterable[bytes]) -> int:
        found = 0
        for key in keys:
            self.socket.sendall(b"*2\r\n$6\r\nEXISTS\r\n" + key)
            found += self.socket.recv(64) == b":1\r\n"
        return found

    def lookup(self, prompts: Iterable[list[bytes]]) -> int:
        found = 0
        for keys in prompts:
            self.socket.sendall(b"*%d\r\n$6\r\nEXISTS\r\n%s" % (len(keys) + 1, b"".join(keys)))
            found += int(self.socket.recv(64)[1:])
        return found

    def get(self, pairs: Iterable[Any]) -> int:
        return sum(self._get([key], [place]) for key, place in pairs)

    def put(self, pairs: Iterable[Any]) -> int:
        return sum(self._put([key], [place]) for key, place in pairs)

    def get_batch(self, batches: Iterable[Any]) -> int:
        return sum(self._get(keys, places) for keys, places in batches)

    def put_batch(self, batches: Iterable[Any]) -> int:
        return sum(self._put(keys, places) for keys, places in batches)

    def _get(self, keys: Sequence[bytes], places: Sequence[memoryview]) -> int:
        self.socket.sendall(b"".join(b"*2\r\n$3\r\nGET\r\n" + key for key in keys))
        head, tail = bytearray(len(self.head)), bytearray(2)
        for place in places:
            if self.socket.recv(2, socket.MSG_PEEK) == b"$-":
                raise WrongBytes("a value is missing")
            self.socket.recvmsg_into([head, place, tail], 0, socket.MSG_WAITALL)
        return len(keys)

    def _put(self, keys: Sequence[bytes], places: Sequence[memoryview]) -> int:
        for key, place in zip(keys, places, strict=True):
            self.socket.sendmsg([b"*3\r\n$3\r\nSET\r\n" + key + self.head, place, b"\r\n"])
        answers = b""
        while answers.count(b"\n") < len(keys):
            if not (more := self.socket.recv(65536)):
                raise ConnectionError("the server has gone")
            answers += more
        return answers.count(b"+OK")
