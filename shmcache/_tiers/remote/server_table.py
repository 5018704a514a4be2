"""The server's table of clears, the sorted set `PREFIX:clears`.

    member                  score
    SCOPE, as 16 hex digits   its stamp
    "tenant HASH"             minus a tenant's stamp
    "horizon"                 minus the stamp below which those are retired (see `tenant_rows`)
    "born"                    minus the table's random ID, after which the records are named
    "version"                 a negative number that changes with every write
    "last STAMP TEXT"         0.5; says who sent the latest clear, for the other nodes' logs
    "fleet ID"                0.25; the table replaces one that this fleet's server has lost

Tenants' stamps have a range of scores to themselves, so that one command can drop the old ones.

In a cluster, two copies lie a third and two thirds of the slots further on, and so on other
shards. They are read only while the table's own shard is down, so that the other shards' records
stay in use.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import re
import secrets
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from shmcache._pool.tenants import name_of
from shmcache._pool.tier.requests import EVERYTHING, tenant_in, tenant_scope
from shmcache._tiers.clear_table import FLEET_BITS
from shmcache._tiers.counters import TierCounters
from shmcache._tiers.record import TierError
from shmcache._tiers.remote.client import Clients
from shmcache._tiers.remote.connection import Command, ErrorReply, Unreachable
from shmcache._tiers.remote.topology import SLOTS, Topology, slot_of
from shmcache._tiers.tenant_rows import EVERY_TENANT_SCOPE, RETIRED_ROW, is_one_tenant

_COPIES = 2
_ORIGIN_SCORE, _FLEET_SCORE = 0.5, 0.25
_FLEET = re.compile(rb"fleet ((?!0{8})[0-9a-f]{8})")
_SCOPE = re.compile(rb"[0-7][0-9a-f]{15}")
_TENANT = re.compile(rb"tenant ([0-3][0-9a-f]{11})")
# Stamps of a clock that is past 2005 exceed this, and the ID and the version stay short of it.
_LEAST_STAMP = 1 << 50
_ORIGIN = re.compile(rb"last ([0-9]{1,16}) (.{1,400})")


@dataclass(frozen=True)
class Snapshot:
    """The table as it was read from `key`."""

    key: str
    is_primary: bool
    table_id: int
    version: list[bytes | None]
    stamps: dict[int, int]
    origins: dict[int, str]  # Who sent a clear, by its stamp.
    fleets: list[int]  # The IDs by which nodes know this fleet. A newcomer takes the first.
    is_new: bool = False  # Whether the table was missing, and this read has made it.
    horizon: int = 0

    @property
    def version_command(self) -> Command:
        """The command whose reply equals `version` as long as the table is unchanged."""
        return _version_command(self.key)

    def origin_of(self, scopes: Iterable[int]) -> str | None:
        return next(filter(None, (self.origins.get(self.stamps[s]) for s in scopes)), None)


class ServerTable:
    def __init__(self, topology: Topology, clients: Clients, counters: TierCounters) -> None:
        self._topology, self._clients, self._counters = topology, clients, counters
        self._key = f"{topology.url.prefix}:clears"

    def is_current(self, snapshot: Snapshot) -> bool:
        return self._clients.mine.run([snapshot.version_command]) == [snapshot.version]

    def read(self) -> Snapshot:
        """Reads the table, and creates it if it is missing. Raises `TierError`."""
        try:
            snapshot = self._read_primary()
        except Unreachable:
            for key in self._copies():
                with contextlib.suppress(TierError):
                    return self._parse(key, *self._clients.mine.require([_read_command(key)]))
            raise
        self._update_copies(snapshot)
        return snapshot

    def write(self, snapshot: Snapshot, stamps: Mapping[int, int], origin: str) -> None:
        """Raises these stamps in the table that `snapshot` came from. Raises `TierError`."""
        for key in [self._key] if snapshot.is_primary else self._copies():
            commands: list[Command] = [
                ("ZREMRANGEBYSCORE", key, _ORIGIN_SCORE, _ORIGIN_SCORE),
                ("ZADD", key, _ORIGIN_SCORE, f"last {max(stamps.values())} {origin}"),
                *_raise_commands(key, stamps),
                _new_version_command(key),
            ]
            client = self._clients.mine
            (client.require if key == snapshot.key else client.run)(commands)

    def raise_horizon(self, horizon: int) -> None:
        """Retires the tenants' stamps below this one. Raises `TierError`."""
        key = self._key
        self._clients.mine.require([*_horizon_commands(key, horizon), _new_version_command(key)])

    def add_fleet(self, fleet: int) -> None:
        """Tells nodes that start later that the table is this fleet's. A failure is left alone."""
        member = "ZADD", self._key, _FLEET_SCORE, f"fleet {fleet:08x}"
        self._clients.mine.run([member, _new_version_command(self._key)])

    def _read_primary(self) -> Snapshot:
        client, key = self._clients.mine, self._key
        (flat,) = client.run([_read_command(key)])
        commands: list[Command] = []
        if isinstance(flat, ErrorReply) and flat.code == "WRONGTYPE":
            self._counters.fail(f"{key} was overwritten; every record on the server is given up")
            commands.append(("UNLINK", key))
        elif isinstance(flat, TierError):
            raise client.failure(flat)
        if not isinstance(flat, list) or b"born" not in flat[::2]:
            commands.append(("ZADD", key, "NX", -1 - secrets.randbits(48), "born"))
            *_, added, flat = client.require([*commands, _read_command(key)])
            return replace(self._parse(key, flat), is_new=added == 1)
        return self._parse(key, flat)

    def _parse(self, key: str, flat: Any) -> Snapshot:
        try:
            table = dict(zip(flat[::2], flat[1::2], strict=True))
            scopes = {int(m, 16): float(score) for m, score in table.items() if _SCOPE.fullmatch(m)}
            for match in filter(None, map(_TENANT.fullmatch, table)):
                scope = tenant_scope(int(match[1], 16))
                scopes[scope] = max(scopes.get(scope, 0), -float(table[match[0]]))
            scopes.pop(RETIRED_ROW, None)  # An older release may take it for a clear.
            horizon = min(max(0, int(-float(table.get(b"horizon", 0)))), 2**53)
            origins = filter(None, map(_ORIGIN.fullmatch, table))
            fleets = sorted(int(match[1], 16) for match in map(_FLEET.fullmatch, table) if match)
            table_id = int(-float(table[b"born"]))
            return Snapshot(
                key,
                is_primary=key == self._key,
                table_id=table_id,
                version=[table[b"born"], table.get(b"version")],
                stamps={
                    s: int(value)
                    for s, value in scopes.items()
                    if s and max(1, horizon * is_one_tenant(s)) <= value < 2**53
                },
                origins={int(match[1]): match[2].decode(errors="replace") for match in origins},
                fleets=[*fleets, table_id % (1 << FLEET_BITS) or 1],
                horizon=horizon,
            )
        except (TypeError, ValueError, KeyError, OverflowError):
            raise TierError(f"{key} on {self._topology.url} is no table of clears") from None

    def _copies(self) -> tuple[str, ...]:
        return _copy_keys(self._key) if self._topology.is_cluster else ()

    def _update_copies(self, snapshot: Snapshot) -> None:
        """A failure is left for the next read to mend, since the table itself is whole."""
        client, keys = self._clients.mine, self._copies()
        born, version = snapshot.version[0] or b"", snapshot.version[1] or b"0"
        commands: list[Command] = []
        for key, found in zip(keys, client.run(list(map(_version_command, keys))), strict=True):
            if isinstance(found, list) and found != [born, version]:
                commands += _raise_commands(key, snapshot.stamps)
                commands += _horizon_commands(key, snapshot.horizon) if snapshot.horizon else []
                commands += [
                    ("ZADD", key, _FLEET_SCORE, f"fleet {f:08x}") for f in snapshot.fleets[:-1]
                ]
                commands.append(("ZADD", key, born, "born", version, "version"))
        client.run(commands)


@functools.cache
def _copy_keys(key: str) -> tuple[str, ...]:
    def key_in(slot: int) -> str:
        names = (f"{key}:{number}" for number in itertools.count())
        return next(name for name in names if slot_of(name) == slot)

    offsets = (SLOTS * copy // (_COPIES + 1) for copy in range(1, _COPIES + 1))
    return tuple(key_in((slot_of(key) + offset) % SLOTS) for offset in offsets)


def _read_command(key: str) -> Command:
    return "ZRANGE", key, 0, -1, "WITHSCORES"


def _version_command(key: str) -> Command:
    return "ZMSCORE", key, "born", "version"


def _new_version_command(key: str) -> Command:
    # The step is random, so that a server which went back in time repeats no version.
    return "ZINCRBY", key, -1 - secrets.randbits(24), "version"


def _drop_tenants_command(key: str, below: int) -> Command:
    return "ZREMRANGEBYSCORE", key, f"(-{below}", -_LEAST_STAMP


def _horizon_commands(key: str, horizon: int) -> list[Command]:
    return [("ZADD", key, "LT", -horizon, "horizon"), _drop_tenants_command(key, horizon)]


def _raise_commands(key: str, stamps: Mapping[int, int]) -> list[Command]:
    pairs: dict[str, list[str]] = {"GT": [], "LT": []}
    for scope, value in stamps.items():
        if is_one_tenant(scope):
            pairs["LT"] += str(-value), f"tenant {name_of(tenant_in(scope))}"
        else:
            pairs["GT"] += str(value), f"{scope:016x}"
    commands: list[Command] = [("ZADD", key, way, *some) for way, some in pairs.items() if some]
    if covered := max(stamps.get(EVERYTHING, 0), stamps.get(EVERY_TENANT_SCOPE, 0)):
        commands.append(_drop_tenants_command(key, covered))
    if EVERYTHING in stamps:
        commands.append(("ZREMRANGEBYSCORE", key, 1, f"({stamps[EVERYTHING]}"))
    return commands
