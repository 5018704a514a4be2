"""The remote tier: records in Valkey or Redis, shared by every node that names the same prefix.

    PREFIX:clears       sorted set   scope -> clear mark, and two members of its own:
                                     "born", which names this table, and "version"
    PREFIX:BORN:NAME    hash         "header", then frames "0", "1", ...

A hash holds a chunk of any size in values that any server accepts, and expires or is evicted as a
whole. It is filled under a temporary name and renamed once the chunk's read is proven good. Records
are named after the table of marks, so a server that loses the table loses them too.
"""

from __future__ import annotations

import contextlib
import itertools
import re
import secrets
import threading
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import xxhash

from shmcache._pool.tier_requests import EVERYTHING
from shmcache._tiers import codec
from shmcache._tiers.base import Place
from shmcache._tiers.chunks import Outgoing
from shmcache._tiers.counters import TierCounters
from shmcache._tiers.record import BadRecord, Header, Keyspace, TierError
from shmcache._tiers.remote.client import RemoteClient, Unreachable, WrongType
from shmcache._tiers.remote.stream import Command, ValueStream
from shmcache._tiers.remote.url import RemoteUrl

# A pipeline carries this much, and so bounds both our memory and the bytes that we keep pinned.
_BATCH_BYTES = 4 << 20
_BATCH_FRAMES = 512
_UNFINISHED_SECONDS = 60
_RETRY_SECONDS = 1.0
_MEMORY_SECONDS = 2.0
_VERSION_SECONDS = 1.0


@dataclass
class _Batch:
    frames: list[tuple[str, int, memoryview]] = field(default_factory=list)  # hash, field, value
    # The chunks that have no more frames to send, with their temporary and final names.
    ending: list[tuple[Outgoing, Header, str, str]] = field(default_factory=list)
    nbytes: int = 0


class _PerThread(threading.local):
    def __init__(
        self, url: RemoteUrl, nodes: set[tuple[str, int]], links: list[RemoteClient]
    ) -> None:
        self.link = RemoteClient(url, nodes)
        self.codec = codec.Codec()
        self.packed = memoryview(bytearray(codec.MAX_PACKED_BYTES))
        links.append(self.link)


class RemoteTier:
    def __init__(self, url: RemoteUrl, counters: TierCounters) -> None:
        self.counters = counters
        self._url = url
        self._links: list[RemoteClient] = []
        self._thread = _PerThread(url, set(), self._links)
        self._sender = ThreadPoolExecutor(1, "shmcache-remote-write")
        self._packed = [
            memoryview(bytearray(_BATCH_BYTES + codec.MAX_PACKED_BYTES)) for _ in range(2)
        ]
        self._marks_key = f"{url.prefix}:clears"
        self._marks: dict[int, int] = {}
        self._version: list[Any] = []
        self._trusted_until = 0.0
        self._born = 0
        self._next_probe = 0.0
        # Only the writer tries an unreachable server, so that no reader waits for a timeout twice.
        self.reachable = False
        # Set by `Clears`: no record is touched until both sides know the same clears.
        self.in_step = False

    @property
    def readable(self) -> bool:
        return self.reachable and self.in_step

    def prepare(self) -> bool:
        if time.monotonic() >= self._next_probe:
            try:
                self._run([("EXISTS", self._marks_key)])
                self.reachable = True
                self.counters.set_stored(self._thread.link.used_memory() or 0)
            finally:
                pause = _MEMORY_SECONDS if self.reachable else _RETRY_SECONDS
                self._next_probe = time.monotonic() + pause
        return self.readable

    def touch(self, keyspace: Keyspace, keys: Sequence[bytes]) -> list[bool]:
        expiry = self._url.expiry
        return [
            bool(r) for r in self._run([("EXPIRE", self._key(keyspace, k), expiry) for k in keys])
        ]

    def remove(self, keyspace: Keyspace, key: bytes) -> None:
        self._run([("UNLINK", self._key(keyspace, key))])

    def close(self) -> None:
        self._sender.shutdown()
        for link in self._links:
            link.close()

    def write(self, keyspace: Keyspace, chunks: Iterable[Outgoing]) -> None:
        """Checksums and packs each batch while the one before it is sent."""
        sending: Future[None] | None = None
        try:
            for batch in self._batches(keyspace, chunks):
                if sending:
                    sending.result()
                sending = self._sender.submit(self._send, batch)
        finally:
            if sending:
                sending.result()

    def _batches(self, keyspace: Keyspace, chunks: Iterable[Outgoing]) -> Iterator[_Batch]:
        buffers = itertools.cycle(self._packed)
        batch, room = _Batch(), next(buffers)
        for chunk in chunks:
            key = self._key(keyspace, chunk.source.key)
            temporary = f"{{{key}}}:{secrets.token_hex(6)}"  # The braces keep it on the same node.
            method, value_sum = self._thread.codec.choose(chunk.data), xxhash.xxh3_64()
            for number, frame in enumerate(codec.frames(chunk.data)):
                if batch.nbytes >= _BATCH_BYTES or len(batch.frames) >= _BATCH_FRAMES:
                    yield batch
                    batch, room = _Batch(), next(buffers)
                value_sum.update(frame)
                stored = frame
                if method != codec.RAW:
                    length = self._thread.codec.pack(method, frame, room)
                    stored, room = room[:length], room[length:]
                batch.nbytes += max(len(frame), len(stored))
                batch.frames.append((temporary, number, stored))
            header = chunk.header(keyspace, method, value_sum.intdigest())
            batch.ending.append((chunk, header, temporary, key))
        yield batch

    def _send(self, batch: _Batch) -> None:
        commands: list[Command] = []
        for temporary, number, frame in batch.frames:
            commands.append(("HSET", temporary, number, frame))
            # Any write may be the one that creates the hash: a full server refuses only some.
            commands.append(("EXPIRE", temporary, _UNFINISHED_SECONDS))
        self._run(commands)
        commands = []
        for chunk, header, temporary, key in batch.ending:
            if chunk.release():
                commands.append(("HSET", temporary, "header", header.pack()))
                commands.append(("EXPIRE", temporary, self._url.expiry))
                commands.append(("RENAME", temporary, key))
            else:
                commands.append(("UNLINK", temporary))
        self._run(commands)
        self.counters.add("written_bytes", sum(len(frame) for *_, frame in batch.frames))
        for chunk, *_ in batch.ending:
            chunk.stored = chunk.release()

    def read(self, keyspace: Keyspace, keys: Sequence[bytes], place: Place) -> int:
        names = [self._key(keyspace, key) for key in keys]
        headers: list[Header] = []
        damage = None
        raw_headers = self._run([("HGET", name, "header") for name in names])
        for key, raw in zip(keys, raw_headers, strict=True):
            if raw is None:
                break
            try:
                headers.append(Header.parse(raw if isinstance(raw, bytes) else b"", keyspace, key))
            except BadRecord as error:
                damage = error
                break
        loaded = 0
        requests = (
            (("HGET", name, number), min(header.nbytes, codec.FRAME_BYTES))
            for name, header in zip(names, headers, strict=False)
            for number in range(codec.frame_count(header.nbytes))
        )
        try:
            with self._link() as link, link.stream(requests) as values:
                for header in headers:
                    self._load(header, values, place)
                    loaded += 1
        except BadRecord as error:
            damage = error
        if damage is not None:
            self._condemn(names[loaded], raw_headers[loaded], damage)
        return loaded

    def _condemn(self, name: str, raw_header: Any, damage: BadRecord) -> None:
        """Removes a record that was bad, and not merely evicted or replaced while we read it."""
        (raw_now,) = self._run([("HGET", name, "header")])
        if raw_now == raw_header or isinstance(raw_now, WrongType):
            self.counters.fail(f"removed the record {name}: {damage}")
            self._run([("UNLINK", name)])

    def _load(self, header: Header, values: ValueStream, place: Place) -> None:
        packed = self._thread.packed
        chunk = place(header)
        if chunk is None:
            for _ in range(codec.frame_count(header.nbytes)):
                values.read_into(packed)
            return
        with chunk:
            value_sum, nbytes = xxhash.xxh3_64(), 0
            for frame in codec.frames(chunk.data):
                if header.method == codec.RAW:
                    # A short frame leaves old bytes behind, which the checksum finds.
                    length = values.read_into(frame)
                else:
                    length = values.read_into(packed)
                    self._thread.codec.unpack(header.method, packed[:length], frame)
                value_sum.update(frame)
                nbytes += length
            self.counters.add("read_bytes", nbytes)
            header.verify(value_sum.intdigest())
            chunk.commit()

    def read_marks(self) -> dict[int, int]:
        """The server's table of marks. Costs one short reply while it has not changed."""
        key = self._marks_key
        (version,) = self._run([("ZMSCORE", key, "born", "version")])
        # A daemon can die between writing a mark and the version, so the version is not enough.
        if version == self._version and time.monotonic() < self._trusted_until:
            return self._marks
        self._trusted_until = time.monotonic() + _VERSION_SECONDS
        commands: list[Command] = [("ZRANGE", key, 0, -1, "WITHSCORES")]
        if isinstance(version, WrongType) or version[0] is None:
            commands.insert(0, ("ZADD", key, "NX", -1 - secrets.randbits(48), "born"))
        if isinstance(version, WrongType):
            self.counters.fail(f"{key} was overwritten; every record on the server is given up")
            commands.insert(0, ("UNLINK", key))
        flat = self._run(commands)[-1]
        try:
            table = {name: float(score) for name, score in zip(flat[::2], flat[1::2], strict=True)}
            self._born = int(-table[b"born"])
        except (TypeError, ValueError, KeyError, OverflowError):
            raise TierError(f"{key} on {self._url} is no table of marks") from None
        self._version = [table[b"born"], table.get(b"version")]
        self._marks = {
            int(name, 16): int(score)
            for name, score in table.items()
            if re.fullmatch(rb"[0-9a-f]{16}", name) and int(name, 16) and 0 < score < 2**53
        }
        return self._marks

    def write_marks(self, marks: Mapping[int, int]) -> None:
        key = self._marks_key
        pairs = [part for scope, value in marks.items() for part in (value, f"{scope:016x}")]
        # A random step, so that a server which went back in time does not repeat a version.
        step: Command = ("ZINCRBY", key, -1 - secrets.randbits(24), "version")
        commands: list[Command] = [("ZADD", key, "GT", *pairs), step]
        if EVERYTHING in marks:
            commands.append(("ZREMRANGEBYSCORE", key, 1, f"({marks[EVERYTHING]}"))
        self._version = []
        if any(isinstance(reply, WrongType) for reply in self._run(commands)):
            raise TierError(f"{key} on {self._url} is no table of marks")

    def _key(self, keyspace: Keyspace, key: bytes) -> str:
        return f"{self._url.prefix}:{self._born:x}:{keyspace.name(key).hex()}"

    def _run(self, commands: Sequence[Command]) -> list[Any]:
        with self._link() as link:
            return link.run(commands)

    @contextlib.contextmanager
    def _link(self) -> Iterator[RemoteClient]:
        try:
            yield self._thread.link
        except Unreachable:
            self.reachable = self.in_step = False
            raise
