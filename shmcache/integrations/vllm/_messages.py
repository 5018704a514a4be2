"""All that the scheduler and the workers tell each other: keys and block numbers, never pins."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorHandshakeMetadata,
    KVConnectorMetadata,
    KVConnectorWorkerMetadata,
)

from shmcache._engine.groups import Rows, ShardGroup
from shmcache._engine.prefixes import Usage
from shmcache.integrations.vllm._identity import (
    IdentityHandshake,
    IdentityQuery,
    IdentityReport,
    Scope,
)


class Place(NamedTuple):
    """Processes in one place use one pool."""

    node: str
    pool_setting: str | None

    @classmethod
    def here(cls, pool_setting: str | None) -> Place:
        # Unlike a host name, this is the same in every container of a node.
        return cls(Path("/proc/sys/kernel/random/boot_id").read_text().strip(), pool_setting)


class PoolEpoch(NamedTuple):
    """The pool and epoch at a request's admission. Its KV is stored in no other."""

    pool_id: int
    epoch: int


@dataclass
class HandshakeMetadata(KVConnectorHandshakeMetadata):
    """What a worker learns at start-up, and the scheduler cannot see."""

    rank: int
    place: Place
    #: The worker's shard groups, each with the size of one block.
    block_bytes: dict[ShardGroup, int]
    #: Whether one of its groups cannot take a hit that ends inside a chunk.
    whole_chunks: bool
    #: Whether its KV would be the same at any tensor-parallel size, as under MLA.
    replicated: bool
    #: False if every method of copying failed its self-check.
    can_copy: bool
    identity: IdentityHandshake


class Roles(NamedTuple):
    """The scheduler's answer to the handshakes."""

    pool: str  # A worker that Ray has started may lack the scheduler's environment.
    #: For each rank, the groups that it stores. Its replicas on the same node only load them.
    stored_groups: dict[int, set[int]]
    #: The ranks whose pool is not the scheduler's.
    remote_ranks: set[int]


@dataclass(eq=False)
class Job:
    """A load or a save for one request. `digests` start at the request's first chunk."""

    request_id: str
    scope: Scope
    pool_epoch: PoolEpoch | None  # A load without one fails.
    digests: list[bytes]
    rows: dict[int, Rows]  # The keys are the numbers of the groups.
    usage: Usage = Usage.PLAIN
    number: int = 0

    @property
    def chunks(self) -> int:
        return sum(rows.chunks for rows in self.rows.values())


@dataclass
class ConnectorMetadata(KVConnectorMetadata):
    """One step's work."""

    #: None until the scheduler has the handshakes, which workers then put into their reports.
    identity: IdentityQuery | None = None
    #: This is sent once after each handshake.
    roles: Roles | None = None
    loads: list[Job] = field(default_factory=list)
    saves: list[Job] = field(default_factory=list)
    #: The numbers of earlier jobs that should end as soon as they can.
    cancel: list[int] = field(default_factory=list)
    #: The namespaces that workers on other nodes must clear in their own pools.
    clear: tuple[str, ...] = ()


@dataclass
class WorkerMetadata(KVConnectorWorkerMetadata):
    """What has happened on some workers since their last report."""

    #: The numbers of the jobs that have ended, once for each worker.
    ended: list[int] = field(default_factory=list)
    #: For each of those that fell short, its number and the first chunk that it did not move.
    shortfalls: list[tuple[int, int]] = field(default_factory=list)
    identity: IdentityReport | None = None
    handshakes: list[HandshakeMetadata] = field(default_factory=list)

    def aggregate(self, other: WorkerMetadata) -> WorkerMetadata:
        return WorkerMetadata(
            self.ended + other.ended,
            self.shortfalls + other.shortfalls,
            IdentityReport.merge(self.identity, other.identity),
            self.handshakes + other.handshakes,
        )
