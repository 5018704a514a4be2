"""The remote tier: records in Valkey or Redis, shared by every node that names the same prefix.

    PREFIX:clears     sorted set   the table of clears (see `server_table`)
    PREFIX:erased     sorted set   how far they have been erased (see `eraser`)
    PREFIX:ID:NAME    hash         "header", and then the frames "0", "1", ...

A hash holds a chunk of any size in values that any server accepts, and expires or is evicted as a
whole. It is filled under a temporary name and renamed once the chunk's read is proven good. Records
are named after the table's ID, so a server that loses the table loses them too.
"""

from __future__ import annotations

import itertools
import logging
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import xxhash

from shmcache._pool.tenants import Origin
from shmcache._pool.tier.chunks import Outgoing
from shmcache._tiers import codec
from shmcache._tiers.base import Reserve
from shmcache._tiers.counters import TierCounters
from shmcache._tiers.jobs import Jobs
from shmcache._tiers.record import BadRecord, Header, Keyspace, TierError, seconds_left
from shmcache._tiers.remote import upload
from shmcache._tiers.remote.client import Clients
from shmcache._tiers.remote.connection import Address, Command, ErrorReply, Unreachable
from shmcache._tiers.remote.eraser import ServerEraser
from shmcache._tiers.remote.owed import OwedRemovals
from shmcache._tiers.remote.server_table import ServerTable, Snapshot
from shmcache._tiers.remote.stream import Redirected, ValueStream
from shmcache._tiers.remote.topology import Topology
from shmcache._tiers.remote.url import RemoteUrl
from shmcache._util.text import counted

log = logging.getLogger(__name__)

_MEMORY_SECONDS = 2.0
_READ_ATTEMPTS = 3
_REMOVALS_PER_CALL = 1024
_WRITE_BANS = ("OOM", "NOPERM", "MISCONF", "NOREPLICAS")


class TableChanged(Exception):
    """The server's table of clears is not the one that this node last read."""


class _ReadAgain(Exception):
    """A record's frames were bad, but a surplus reply among them would look the same."""


class _Scratch(threading.local):
    def __init__(self) -> None:
        self.codec = codec.Codec()
        self.packed = memoryview(bytearray(codec.MAX_PACKED_BYTES))


class RemoteTier:
    """The records on one server or cluster.

    Attributes:
        snapshot: The server's table, as `ServerSync` last merged it. While it is None, the two
            sides may not know the same clears, and no record is touched.
    """

    lanes = 1

    def __init__(
        self,
        url: RemoteUrl,
        counters: TierCounters,
        senders: int,
        owed_removals: OwedRemovals,
        max_age: int,
    ) -> None:
        self.counters = counters
        self.renew_seconds = self.hit_seconds = min(url.expiry / 8, 10.0)
        self.topology = Topology(url, counters)
        self._clients = Clients(self.topology)
        self.table = ServerTable(self.topology, self._clients, counters)
        self.eraser = ServerEraser(self.topology, self._clients, self.table, counters, max_age)
        self.snapshot: Snapshot | None = None
        self.owed_removals = owed_removals
        self._url, self._max_age = url, max_age
        self._scratch = _Scratch()
        self._senders = ThreadPoolExecutor(senders, "shmcache-remote-write")
        self._depth = senders + 1
        self._next_measure = 0.0

    @property
    def available(self) -> bool:
        return self.snapshot is not None and self.topology.any_up

    writable = available

    def close(self) -> None:
        if lost := self.owed_removals.only_in_memory():
            log.warning(
                "remote tier: the pool has no room to keep %s for the server, so those chunks can "
                "come back. Clear their namespaces to remove them.",
                counted(lost, "delete"),
            )
        self._senders.shutdown()
        self._clients.close()

    def check_health(self) -> None:
        """Tries the nodes that are down, and measures the server's memory, when that is due."""
        self.topology.check()
        if time.monotonic() >= self._next_measure and self.topology.any_up:
            self._next_measure = time.monotonic() + _MEMORY_SECONDS
            self.counters.set_stored(self._clients.mine.used_memory())

    def may_have(self, keyspace: Keyspace, key: bytes) -> bool:
        return True

    def touch(self, keyspace: Keyspace, keys: Sequence[bytes]) -> list[bool | None]:
        snapshot = self._require_snapshot()
        names = [self._name(snapshot, keyspace, key) for key in keys]
        lives: list[int | None] = [self._url.expiry] * len(names)
        if self._max_age:  # The server's record may be older than the pool's chunk.
            lives = list(map(self._life_of, self._run([("HGET", n, "header") for n in names])))
        renewed = {name: life for name, life in zip(names, lives, strict=True) if life}
        replies = dict(
            zip(renewed, self._run([("EXPIRE", *it) for it in renewed.items()]), strict=True)
        )
        answers = (replies.get(name, life) for name, life in zip(names, lives, strict=True))
        return [None if it is None or isinstance(it, TierError) else bool(it) for it in answers]

    def _life_of(self, raw_header: Any) -> int | None:
        """The seconds for which to renew a record. 0 if it is to be written anew."""
        if isinstance(raw_header, TierError) and not _is_wrong_type(raw_header):
            return None
        try:
            return self._life(
                Header.unpack(raw_header if isinstance(raw_header, bytes) else b"").origin
            )
        except BadRecord:
            return 0

    def _life(self, origin: Origin) -> int:
        return int(max(0, min(self._url.expiry, seconds_left(origin, self._max_age))))

    def remove(self, keyspace: Keyspace, key: bytes) -> None:
        """What cannot be removed now is removed as soon as the server is back."""
        snapshot, name = self.snapshot, keyspace.name(key)
        if snapshot is None or not self._unlink(snapshot, [name]):
            self.owed_removals.add(name)

    def retry_removals(self, snapshot: Snapshot) -> None:
        owed = self.owed_removals.names()
        for start in range(0, len(owed), _REMOVALS_PER_CALL):
            removed = self._unlink(snapshot, owed[start : start + _REMOVALS_PER_CALL])
            self.owed_removals.discard(removed)

    def _unlink(self, snapshot: Snapshot, names: Sequence[bytes]) -> list[bytes]:
        """Returns the names of the records that the server no longer has."""
        replies = self._run([("UNLINK", self._full_name(snapshot, name)) for name in names])
        return [n for n, reply in zip(names, replies, strict=True) if isinstance(reply, int)]

    def write(self, keyspace: Keyspace, chunks: Iterable[Outgoing], compress: bool) -> None:
        refusing: set[Address | None] = set()  # Sending more to a full node would be wasted.
        with Jobs(self._depth) as jobs:
            for group in self._groups(keyspace, chunks, refusing):
                jobs.add(self._senders.submit(self._send, keyspace, group, compress, refusing))
                jobs.wait_for_room()

    def _groups(
        self, keyspace: Keyspace, chunks: Iterable[Outgoing], refusing: set[Address | None]
    ) -> Iterator[list[upload.Upload]]:
        """The chunks whose nodes can take them, in groups that each fill a pipeline."""
        snapshot, nbytes = self._require_snapshot(), 0
        group: list[upload.Upload] = []
        for chunk in chunks:
            name = self._name(snapshot, keyspace, chunk.source.key)
            node = self.topology.node_for(name)
            if node in refusing or not self.topology.is_up(node):
                chunk.abandon()
                continue
            if not self._life(chunk.source.origin):
                chunk.refused = True
                chunk.abandon()
                continue
            group.append(upload.Upload(chunk, name))
            nbytes += len(chunk.data)
            if nbytes >= upload.PIPELINE_BYTES or len(group) == 64:
                yield group
                group, nbytes = [], 0
        if group:
            yield group

    def _send(
        self,
        keyspace: Keyspace,
        group: list[upload.Upload],
        compress: bool,
        refusing: set[Address | None],
    ) -> None:
        try:
            upload.send(self._clients.mine, keyspace, group, self._life, compress)
        finally:
            for member in group:
                member.chunk.abandon()
        self.counters.add("written_bytes", sum(m.nbytes for m in group if m.chunk.stored))
        self._count_refusal([member.error for member in group])
        for member in group:
            if isinstance(member.error, ErrorReply) and member.error.code in _WRITE_BANS:
                refusing.add(self.topology.node_for(member.name))

    def read(self, keyspace: Keyspace, keys: Sequence[bytes], reserve: Reserve) -> None:
        """As `Tier.read`, but it may also raise `TableChanged`."""
        if owed := self.owed_removals:  # The server may still have these chunks, which are deleted.
            keys = list(itertools.takewhile(lambda key: keyspace.name(key) not in owed, keys))
        loaded: list[Header] = []
        suspects: set[str] = set()  # The records whose frames have been bad once.
        for _ in range(_READ_ATTEMPTS):
            try:
                return self._read(keyspace, keys[len(loaded) :], reserve, loaded, suspects)
            except _ReadAgain:
                continue
            except Redirected:
                continue  # Reading the headers again finds where the records are now.
            except Unreachable:
                return None  # The topology has counted and logged it.
        return None

    def _read(
        self,
        keyspace: Keyspace,
        keys: Sequence[bytes],
        reserve: Reserve,
        loaded: list[Header],
        suspects: set[str],
    ) -> None:
        snapshot = self._require_snapshot()
        names = [self._name(snapshot, keyspace, key) for key in keys]
        commands: list[Command] = [("HGET", name, "header") for name in names]
        version, *raw_headers = self._run([snapshot.version_command, *commands])
        if isinstance(version, TierError) and not isinstance(version, Unreachable):
            return
        if version != snapshot.version:
            raise TableChanged
        headers: list[Header] = []
        damage, position = "", 0
        try:
            for key, raw in zip(keys, raw_headers, strict=True):
                if raw is None or (isinstance(raw, TierError) and not _is_wrong_type(raw)):
                    break
                headers.append(Header.parse(raw if isinstance(raw, bytes) else b"", keyspace, key))
        except BadRecord as error:
            damage = str(error)
        requests = (
            (("HGET", name, number), min(header.nbytes, codec.FRAME_BYTES))
            for name, header in zip(names, headers, strict=False)
            for number in range(codec.frame_count(header.nbytes))
        )
        values = ValueStream(self._clients.mine, requests)
        try:
            for header in headers:
                self._load(header, values, reserve)
                loaded.append(header)
                position += 1
        except BadRecord as error:
            if names[position] not in suspects:
                suspects.add(names[position])
                values.disconnect()
                raise _ReadAgain from None
            damage = str(error)
        if damage:
            self._remove_damaged(names[position], raw_headers[position], damage)

    def _remove_damaged(self, name: str, raw_header: Any, damage: str) -> None:
        """Removes a record that was bad, and not merely evicted or replaced while we read it."""
        (raw_now,) = self._run([("HGET", name, "header")])
        if raw_now == raw_header or _is_wrong_type(raw_now):
            self._run([("UNLINK", name)])
            self.counters.fail(f"removed the record {name}: {damage}")

    def _load(self, header: Header, values: ValueStream, reserve: Reserve) -> None:
        packed, reservation = self._scratch.packed, reserve(header)
        if reservation is None:
            for _ in range(codec.frame_count(header.nbytes)):
                values.read_into(packed)
            return
        try:
            value_sum, nbytes = xxhash.xxh3_64(), 0
            for frame in codec.frames(reservation.data):
                if header.method == codec.RAW:
                    # A short frame leaves old bytes behind, which the checksum finds.
                    length = values.read_into(frame)
                else:
                    length = values.read_into(packed)
                    self._scratch.codec.unpack(header.method, packed[:length], frame)
                value_sum.update(frame)
                nbytes += length
            self.counters.add("read_bytes", nbytes)
            header.verify(value_sum.intdigest())
            self.counters.add("hits", reservation.commit())
        finally:
            reservation.abort()

    def _require_snapshot(self) -> Snapshot:
        if (snapshot := self.snapshot) is None:
            raise Unreachable(f"{self._url} is down")
        return snapshot

    def _name(self, snapshot: Snapshot, keyspace: Keyspace, key: bytes) -> str:
        return self._full_name(snapshot, keyspace.name(key))

    def _full_name(self, snapshot: Snapshot, name: bytes) -> str:
        return f"{self._url.prefix}:{snapshot.table_id:x}:{name.hex()}"

    def _run(self, commands: Sequence[Command]) -> list[Any]:
        replies = self._clients.mine.run(commands)
        self._count_refusal(replies)
        return replies

    def _count_refusal(self, replies: Iterable[Any]) -> None:
        """Counts one error for a call. A dead node and a damaged record are counted elsewhere."""
        for reply in replies:
            if isinstance(reply, Unreachable) or _is_wrong_type(reply):
                continue
            if isinstance(reply, TierError):
                self.counters.fail(f"{self._url}: {reply}")
                return


def _is_wrong_type(reply: Any) -> bool:
    """Whether the command's key has been overwritten with something else."""
    return isinstance(reply, ErrorReply) and reply.code == "WRONGTYPE"
