"""Removes from the server the records that clears have put out of use.

A record's name is a hash, so only its header tells whose it is. The eraser therefore scans the
server's keys and reads each header. It keeps its progress in the sorted set `PREFIX:erased`:

    member                    score
    SCOPE, as 16 hex digits   the stamp below which that scope has no record left
    "beat"                    a negative number that changes for as long as a node is scanning

The node that sent a clear scans at once. Any other takes over when the beat stands still, so the
work outlasts that node, and covers the clears of daemons that do not erase.
"""

from __future__ import annotations

import logging
import random
import re
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from shmcache._pool.tier.requests import EVERYTHING, scope_of
from shmcache._tiers.counters import TierCounters
from shmcache._tiers.record import Keyspace, TierError, keyspace_in
from shmcache._tiers.remote.client import Clients, require_serving
from shmcache._tiers.remote.connection import Command, ErrorReply, Unreachable
from shmcache._tiers.remote.server_table import Snapshot
from shmcache._tiers.remote.topology import Topology
from shmcache._util.text import counted

log = logging.getLogger(__name__)

#: By this long after a clear, other nodes have ended the writes that they began before it.
SETTLE_SECONDS = 3.0

_TAKE_OVER_SECONDS = 3.0
_RETRY_SECONDS = 30.0
_KEYS_PER_SCAN = 500


class ServerEraser:
    """One thread calls `step`. Any thread may call the other methods."""

    def __init__(self, topology: Topology, clients: Clients, counters: TierCounters) -> None:
        self._backlog = 0
        self._topology, self._clients, self._counters = topology, clients, counters
        prefix = topology.url.prefix
        self._key = f"{prefix}:erased"
        self._is_record = re.compile(re.escape(prefix).encode() + rb":[0-9a-f]+:[0-9a-f]{32}")
        self._finished: Snapshot | None = None  # The last table that left nothing to erase.
        self._sent: dict[int, int] = {}  # The last clears that this node sent, until it scans.
        self._beat: Any = None
        self._take_over_at: float | None = None

    def note_sent(self, stamps: Mapping[int, int]) -> None:
        """This node has sent a clear, so it need not wait to see whether another one erases."""
        self._sent = dict(stamps)

    def backlog(self, snapshot: Snapshot | None) -> int:
        """About how many scopes have been cleared and may still have records on the server."""
        last = self._finished
        is_unseen = snapshot is not None and last is not None and last.version != snapshot.version
        return max(self._backlog, len(self._sent), is_unseen)

    def step(self, snapshot: Snapshot, pause: Callable[[float], bool]) -> None:
        """Erases if that is due and this node's turn. `pause` waits, and is True to give up."""
        last, sent, stamps = self._finished, self._sent, snapshot.stamps
        if last is snapshot and not sent:
            return
        if last and not sent and (last.version, last.stamps) == (snapshot.version, stamps):
            self._finished = snapshot
            return
        floor = stamps.get(EVERYTHING, 0)
        if any(stamp > max(floor, stamps.get(scope, 0)) for scope, stamp in sent.items()):
            return  # The table is about to be read again.
        try:
            owed = self._read_progress(stamps) if stamps else {}
            self._backlog = len(owed)
            if self._sent is sent:
                self._sent = {}
            if not owed:
                self._finished, self._take_over_at = snapshot, None
            elif sent or time.monotonic() >= (self._take_over_at or 0):
                self._erase(stamps, owed, pause)
        except Unreachable:
            pass  # The topology has counted and logged it.
        except TierError as error:
            self._counters.fail(f"cleared chunks stay on the server until they expire: {error}")
            pause(_RETRY_SECONDS)

    def _read_progress(self, stamps: Mapping[int, int]) -> dict[int, int]:
        """The stamps that have not been erased. Also watches the beat."""
        (flat,) = self._clients.mine.require([("ZRANGE", self._key, 0, -1, "WITHSCORES")])
        done = dict(zip(flat[::2], map(float, flat[1::2]), strict=True))
        if self._take_over_at is None or done.get(b"beat") != self._beat:
            self._beat = done.get(b"beat")
            # The waits differ, so that the nodes do not all take over at once.
            self._take_over_at = time.monotonic() + _TAKE_OVER_SECONDS * random.uniform(1, 1.5)
        return {s: stamp for s, stamp in stamps.items() if stamp > done.get(b"%016x" % s, 0)}

    def _erase(
        self, stamps: Mapping[int, int], owed: Mapping[int, int], pause: Callable[[float], bool]
    ) -> None:
        """Scans at once, and again for the records that were on their way during the first scan."""
        client, removed = self._clients.mine, 0
        settled_at = time.monotonic() + SETTLE_SECONDS
        for is_last in (False, True):
            for names in self._scan():
                began = time.monotonic()
                removed += self._remove_cleared(names, stamps)
                # Resting as long as it works leaves the daemon and the server to the tier's reads.
                if pause(time.monotonic() - began):
                    return
            # A newer clear need not wait, since its scans cover this one too.
            while not is_last and time.monotonic() < settled_at:
                client.run([self._beat_command()])
                if pause(0.1) or self._sent:
                    return
        pairs = [part for scope, stamp in owed.items() for part in (stamp, f"{scope:016x}")]
        commands: list[Command] = [("ZADD", self._key, "GT", *pairs)]
        if EVERYTHING in stamps:
            commands.append(("ZREMRANGEBYSCORE", self._key, 1, f"({stamps[EVERYTHING]}"))
        client.require(commands)
        log.info("remote tier: erased what was cleared: %s", counted(removed, "chunk"))

    def _scan(self) -> Iterator[list[str]]:
        """The names of all records, a batch at a time."""
        client, pattern = self._clients.mine, f"{self._topology.url.prefix}:*"
        for node in list(self._topology.primaries):
            cursor = b"0"
            while True:
                with client.guard(node):
                    scan = "SCAN", cursor, "MATCH", pattern, "COUNT", _KEYS_PER_SCAN
                    reply = require_serving(*client.connection(node).call([scan]))
                if isinstance(reply, TierError):
                    raise client.failure(reply)
                cursor, keys = reply
                yield [key.decode() for key in keys if self._is_record.fullmatch(key)]
                if cursor == b"0":
                    break

    def _remove_cleared(self, names: Sequence[str], stamps: Mapping[int, int]) -> int:
        def is_cleared(keyspace: Keyspace | None) -> bool:
            if keyspace is None:
                return False
            scopes = EVERYTHING, scope_of(keyspace.namespace)
            return any(keyspace.stamp < stamps.get(scope, 0) for scope in scopes)

        client = self._clients.mine
        # A full server refuses the beat, and needs the erasure all the more.
        _, *headers = client.run([self._beat_command(), *(("HGET", n, "header") for n in names)])
        cleared: list[Command] = []
        for name, header in zip(names, headers, strict=True):
            if isinstance(header, bytes) and is_cleared(keyspace_in(header)):
                cleared.append(("UNLINK", name))
            elif isinstance(header, TierError) and not _is_wrong_type(header):
                raise client.failure(header)
        return sum(client.require(cleared))

    def _beat_command(self) -> Command:
        return "ZINCRBY", self._key, -1, "beat"


def _is_wrong_type(reply: TierError) -> bool:
    return isinstance(reply, ErrorReply) and reply.code == "WRONGTYPE"
