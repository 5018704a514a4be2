"""Removes from the server the records that clears have put out of use.

A record's name is a hash, so only its header tells whose it is. The eraser therefore scans the
server's keys and reads each header. It keeps its progress in the sorted set `PREFIX:erased`:

    member                    score
    SCOPE, as 16 hex digits   the stamp below which that scope has no record left
    "beat"                    a negative number that changes for as long as a node is scanning

The node that sent a clear scans at once. Any other takes over when the beat stands still, so the
work outlasts that node, and covers the clears of daemons that do not erase.

A daemon with a maximum age also scans once as it starts, for records that were written without it.
"""

from __future__ import annotations

import logging
import random
import re
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from shmcache._pool.tier.requests import EVERYTHING
from shmcache._tiers.counters import TierCounters
from shmcache._tiers.record import BadRecord, Header, TierError, is_of_later_format, seconds_left
from shmcache._tiers.remote.client import Clients, require_serving
from shmcache._tiers.remote.connection import Command, ErrorReply, Unreachable
from shmcache._tiers.remote.server_table import ServerTable, Snapshot
from shmcache._tiers.remote.topology import Topology
from shmcache._tiers.tenant_rows import EVERY_TENANT_SCOPE, next_horizon, stamp_in
from shmcache._util.text import counted

log = logging.getLogger(__name__)

#: By this long after a clear, other nodes have ended the writes that they began before it.
SETTLE_SECONDS = 3.0

_TAKE_OVER_SECONDS = 3.0
_RETRY_SECONDS = 30.0
_KEYS_PER_SCAN = 500


class ServerEraser:
    """One thread calls `step`. Any thread may call the other methods."""

    def __init__(
        self,
        topology: Topology,
        clients: Clients,
        table: ServerTable,
        counters: TierCounters,
        max_age: int,
    ) -> None:
        self._backlog, self._table = 0, table
        self._max_age, self._has_checked_ages = max_age, not max_age
        self._owed_since: dict[tuple[int, int], float] = {}  # By scope and stamp.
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
        if any(v > max(snapshot.horizon, stamp_in(stamps, scope)) for scope, v in sent.items()):
            return  # The table is about to be read again.
        try:
            if not self._has_checked_ages and self._scan_once(stamps, pause) is None:
                return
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
        self, stamps: Mapping[int, int], owed: dict[int, int], pause: Callable[[float], bool]
    ) -> None:
        """Scans at once, and again for the records that were on their way during the first scan."""
        now, removed = time.monotonic(), 0
        self._owed_since = {row: self._owed_since.get(row, now) for row in owed.items()}
        while True:
            since = time.monotonic() - SETTLE_SECONDS
            settled = dict(row for row in owed.items() if self._owed_since[row] <= since)
            if (count := self._scan_once(stamps, pause)) is None:
                return
            removed += count
            if settled:
                owed = {scope: stamp for scope, stamp in owed.items() if scope not in settled}
                self._note_erased(stamps, settled, owed)
            if not owed:
                break
            # A newer clear need not wait, since its scans cover this one too.
            while time.monotonic() < now + SETTLE_SECONDS:
                self._clients.mine.run([self._beat_command()])
                if pause(0.1) or self._sent:
                    return
        log.info("remote tier: erased what was cleared: %s", counted(removed, "chunk"))

    def _note_erased(
        self, stamps: Mapping[int, int], erased: Mapping[int, int], owed: Collection[int]
    ) -> None:
        pairs = [part for scope, stamp in erased.items() for part in (stamp, f"{scope:016x}")]
        commands: list[Command] = [("ZADD", self._key, "GT", *pairs)]
        if horizon := next_horizon(stamps, owed):
            self._table.raise_horizon(horizon)
        # A namespace whose row goes with these is just scanned for once more.
        if covered := max(
            horizon or 0, erased.get(EVERYTHING, 0), erased.get(EVERY_TENANT_SCOPE, 0)
        ):
            commands.insert(0, ("ZREMRANGEBYSCORE", self._key, 1, f"({covered}"))
        self._clients.mine.require(commands)

    def _scan_once(self, stamps: Mapping[int, int], pause: Callable[[float], bool]) -> int | None:
        """Returns how many records it has removed, or None if it gave up."""
        removed = 0
        for names in self._scan():
            began = time.monotonic()
            removed += self._review(names, stamps)
            # Resting as long as it works leaves the daemon and the server to the tier's reads.
            if pause(time.monotonic() - began):
                return None
        self._has_checked_ages = True
        return removed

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

    def _review(self, names: Sequence[str], stamps: Mapping[int, int]) -> int:
        """Removes the records that are cleared or too old, and has the others expire in time."""
        client, expiry = self._clients.mine, self._topology.url.expiry
        # A full server refuses the beat, and needs the erasure all the more.
        _, *headers = client.run([self._beat_command(), *(("HGET", n, "header") for n in names)])
        removals: list[Command] = []
        limits: list[Command] = []
        for name, raw in zip(names, headers, strict=True):
            if isinstance(raw, TierError) and not _is_wrong_type(raw):
                raise client.failure(raw)
            if not isinstance(raw, bytes) or is_of_later_format(raw):
                continue
            try:
                header = Header.unpack(raw)
            except BadRecord:  # Nobody can read it, or tell whose it is.
                removals.append(("UNLINK", name))
                continue
            left = seconds_left(header.origin, self._max_age)
            if left < 1 or header.is_cleared(partial(stamp_in, stamps)):
                removals.append(("UNLINK", name))
            elif left < expiry and not self._has_checked_ages:
                limits.append(("EXPIRE", name, int(left)))
        return sum(client.require(removals + limits)[: len(removals)])

    def _beat_command(self) -> Command:
        return "ZINCRBY", self._key, -1, "beat"


def _is_wrong_type(reply: TierError) -> bool:
    return isinstance(reply, ErrorReply) and reply.code == "WRONGTYPE"
