"""Which node has each key, and which nodes answer. A single server is a cluster of one node."""

from __future__ import annotations

import binascii
import contextlib
import logging
import threading
import time
from collections import Counter
from typing import Any

from shmcache._tiers.counters import TierCounters
from shmcache._tiers.remote.connection import (
    Address,
    BadReply,
    Connection,
    ErrorReply,
    ServerTooOld,
)
from shmcache._tiers.remote.credentials import Credentials
from shmcache._tiers.remote.url import RemoteUrl
from shmcache.errors import ShmCacheError

log = logging.getLogger(__name__)

SLOTS = 16384
_RETRY_SECONDS = 1.0
_CAUSE_CHARACTERS = 2000  # Redis explains its protected mode in over 1,000.


def slot_of(key: str) -> int:
    """The cluster's hash slot. Only the part in braces counts, if there is one."""
    tag = key.partition("{")[2].partition("}")[0]
    return binascii.crc_hqx((tag or key).encode(), 0) % SLOTS


class Topology:
    """Threads share it. They skip a node that has failed, and only `check` tries it again.

    So no reader or writer waits for the timeout of a dead node twice.
    """

    def __init__(self, url: RemoteUrl, counters: TierCounters) -> None:
        self.url, self._counters = url, counters
        self._credentials = Credentials(url)
        self._seed = Address(url.host, url.port)
        self._owners: list[Address | None] | None = None  # By slot. None for a single server.
        self._members: list[Address] = []  # Any of these can tell where the slots are.
        self.primaries = {self._seed}
        self._lock = threading.Lock()
        self._down = {self._seed}
        #: How often each node has failed. A connection from before a failure is not used again,
        #: since after a failover its name may lead to another server.
        self.failures: Counter[Address] = Counter()
        self._outdated = False
        self._next_check = 0.0
        self._too_old: str | None = None

    @property
    def is_cluster(self) -> bool:
        return self._owners is not None

    @property
    def any_up(self) -> bool:
        return any(map(self.is_up, self.primaries))

    def require_new_enough(self) -> None:
        """Raises `ShmCacheError` if a node has turned out to be too old, which no retry mends."""
        if self._too_old:
            raise ShmCacheError(self._too_old)

    def is_up(self, address: Address | None) -> bool:
        return address is not None and address not in self._down

    def node_for(self, key: str) -> Address | None:
        """None if no node serves the key's slot."""
        owners = self._owners
        return self._seed if owners is None else owners[slot_of(key)]

    def connect(self, address: Address) -> Connection:
        return Connection(self.url, self._credentials, address)

    def describe(self, address: Address | None) -> str:
        if address is None or address == self._seed:
            return str(self.url)
        return f"{self.url}, node {address.host}:{address.port}"

    def note_failure(self, address: Address, error: Exception) -> None:
        with self._lock:
            self._down.add(address)
            self.failures[address] += 1
        cause = f"{self.describe(address)}: {str(error)[:_CAUSE_CHARACTERS]}"
        if isinstance(error, ServerTooOld):
            self._too_old = cause
        self._counters.fail(cause)

    def follow(self, redirect: ErrorReply, sender: Address) -> Address | None:
        """The node to which a MOVED or ASK reply leads. None if it is not to be followed."""
        try:
            code, slot, place = str(redirect).split(" ")
            host, _, port = place.rpartition(":")
            target = _address(host, int(port), sender)
            if self.url.cluster is False or self.url.scheme == "unix":
                return None
            if code == "MOVED":
                self._outdated = True
                if (owners := self._owners) is not None:
                    owners[int(slot)] = target
        except (ValueError, IndexError):
            return None
        return target

    def check(self) -> None:
        """If a node is down or a slot has moved, learns the slots and tries the node again."""
        unserved = self._owners is not None and None in self._owners
        if not (self._down or self._outdated or unserved) or time.monotonic() < self._next_check:
            return
        self._outdated, tried = False, set()
        if self.url.cluster is not False and self.url.scheme != "unix":
            candidates = dict.fromkeys([*self._members, self._seed])
            for address in sorted(candidates, key=self.is_up, reverse=True):
                tried.add(address)
                if self._probe(address, with_slots=True):
                    break
        with self._lock:
            self._down &= self.primaries  # Others have been replaced, and have no key.
            down = self._down - tried
        for address in down:
            self._probe(address, with_slots=False)
        self._next_check = time.monotonic() + _RETRY_SECONDS

    def _probe(self, address: Address, *, with_slots: bool) -> bool:
        try:
            with contextlib.closing(self.connect(address)) as connection:
                if with_slots:
                    self._learn(connection.call([("CLUSTER", "SLOTS")])[0], address)
        except (OSError, BadReply) as error:
            self.note_failure(address, error)
            return False
        with self._lock:
            was_down = address in self._down
            self._down.discard(address)
        if was_down and self.failures[address]:
            log.info("remote tier: %s answers again", self.describe(address))
        return True

    def _learn(self, reply: Any, sender: Address) -> None:
        if isinstance(reply, ErrorReply):
            if self.url.cluster or (self.is_cluster and sender != self._seed):
                raise ConnectionError(f"CLUSTER SLOTS was refused: {reply}")
            self._owners, self._members, self.primaries = None, [], {self._seed}
            return
        owners: list[Address | None] = [None] * SLOTS
        members: dict[Address, None] = {}
        try:
            for first, last, *nodes in reply:
                listed = [_address((n[0] or b"").decode(), int(n[1]), sender) for n in nodes]
                covered = range(SLOTS)[first : last + 1]
                owners[covered.start : covered.stop] = [listed[0]] * len(covered)
                members.update(dict.fromkeys(listed))
        except (TypeError, ValueError, IndexError, AttributeError):
            raise ConnectionError("its reply to CLUSTER SLOTS is no list of slots") from None
        if not members:
            raise ConnectionError("the cluster has no slots assigned")
        self._owners, self._members = owners, list(members)
        self.primaries = {owner for owner in set(owners) if owner}


def _address(host: str, port: int, sender: Address) -> Address:
    """A node that does not know its own name announces none, and is on the sender's host."""
    if not 0 < port < 65536:
        raise ValueError(port)
    return Address(sender.host if host in ("", "?") else host.strip("[]"), port)
