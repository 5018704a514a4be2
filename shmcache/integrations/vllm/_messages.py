"""All that the scheduler and the workers tell each other: keys and block numbers, never pins."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorHandshakeMetadata,
    KVConnectorMetadata,
    KVConnectorWorkerMetadata,
)

from shmcache._client.engine import NO_ORIGIN, Origin, PoolEpoch, Usage
from shmcache.integrations.vllm._groups import Rows, ShardGroup

# At start-up


class Place(NamedTuple):
    """Processes in one place use one pool."""

    node: str
    pool_setting: str | None

    @classmethod
    def here(cls, pool_setting: str | None) -> Place:
        # Unlike a host name, this is the same in every container of a node.
        return cls(Path("/proc/sys/kernel/random/boot_id").read_text().strip(), pool_setting)


class LoadedWeights(NamedTuple):
    """The files that one worker loaded: the model's, and those of a drafter that has its own."""

    contents: tuple[str, ...] = ()
    copies: tuple[str, ...] = ()
    #: Why there are no `contents`. It completes "because".
    problem: str = ""


@dataclass
class Handshake(KVConnectorHandshakeMetadata):
    """What a worker learns at start-up, and the scheduler cannot see."""

    rank: int
    place: Place
    #: The worker's shard groups, each with the size of one block.
    block_bytes: dict[ShardGroup, int]
    #: Whether one of its groups cannot compute a hit's last token again.
    whole_chunks: bool
    #: Whether all its groups can resume inside a chunk.
    tails: bool
    #: Whether its KV would be the same at any tensor-parallel size, as under MLA.
    replicated: bool
    #: What would keep it from using `store_tp_size`, or "".
    size_obstacle: str
    #: Each of its stored ranks' share of the namespace's fields, and vLLM's variables that count.
    fields: list[dict[str, str]]
    variables: dict[str, str]
    #: None while they are being hashed.
    weights: LoadedWeights | None


@dataclass
class NoHandshake(KVConnectorHandshakeMetadata):
    """What a worker sends if it cannot use the cache. Its whole engine then runs uncached."""

    #: It completes "because".
    cause: str
    #: What the engine has that the connector does not support, if that is the cause.
    unsupported: str = ""


class Roles(NamedTuple):
    """The scheduler's answer to the handshakes."""

    pool: str  # A worker that Ray has started may lack the scheduler's environment.
    #: For each rank, the groups that it stores. Its replicas on the same node only load them.
    stored_groups: dict[int, set[int]]
    #: The ranks whose pool is not the scheduler's.
    remote_ranks: set[int]


class Ranks:
    """What the workers' handshakes add up to, for a scheduler that is `here`.

    The scheduler sees only its own node's pool. If a rank on another node misses, the load fails.
    """

    def __init__(self, handshakes: Iterable[Handshake], here: Place) -> None:
        self.handshakes = sorted(handshakes, key=lambda handshake: handshake.rank)
        self.remote = {one.rank for one in self.handshakes if one.place != here}
        #: The shard groups in the scheduler's pool, each with the size of one block.
        self.block_bytes: dict[ShardGroup, int] = {}
        for handshake in self.handshakes:
            if handshake.place == here:
                self.block_bytes |= handshake.block_bytes
        self.whole_chunks = any(handshake.whole_chunks for handshake in self.handshakes)
        self.tails = all(handshake.tails for handshake in self.handshakes)
        #: Whether every rank holds the same KV, whose bytes then do not depend on their number.
        self.all_replicas = all(handshake.replicated for handshake in self.handshakes)

    def roles(self, pool: str) -> Roles:
        """In each pool, the first rank that holds a shard group stores it."""
        stored: dict[int, set[int]] = {handshake.rank: set() for handshake in self.handshakes}
        taken = set()
        for handshake in self.handshakes:
            for part in handshake.block_bytes:
                if (handshake.place, part) not in taken:
                    taken.add((handshake.place, part))
                    stored[handshake.rank].add(part.group)
        return Roles(pool, stored, self.remote)


# From the scheduler, in each step


class AdapterQuestion(NamedTuple):
    """Asks which weights a LoRA adapter's number stands for. `serial` rises with each question."""

    serial: int
    number: int
    path: str
    #: Whether the request makes the workers read the path even if they hold the adapter.
    in_place: bool = False


class Scope(NamedTuple):
    """Where one request's KV lies, and the weights for which that holds."""

    namespace: str
    #: Goes into the request's keys. It names an adapter and updated weights, and is else empty.
    variant: str = ""
    #: It rises whenever the weights may have changed, which voids all earlier scopes.
    generation: int = 0
    question: AdapterQuestion | None = None


@dataclass(eq=False)
class Job:
    """A load or a save for one request. `digests` start at the request's first chunk.

    With a `tail`, the last of them is the tail's.
    """

    request_id: str
    scope: Scope
    pool_epoch: PoolEpoch | None  # A load without one fails.
    digests: list[bytes]
    rows: dict[int, Rows]  # The keys are the numbers of the groups.
    usage: Usage = Usage.PLAIN
    tail: dict[int, Rows] = field(default_factory=dict)
    #: The digest of a tail that is of no more use once this save has succeeded.
    outgrown: bytes | None = None
    number: int = 0
    #: A save's tenant and age, and the first step after its request's arrival.
    origin: Origin = NO_ORIGIN
    first_step: int = 0

    @property
    def all_rows(self) -> list[tuple[int, Rows]]:
        """Each group's chunks, and then each group's tail."""
        return [*self.rows.items(), *self.tail.items()]

    @property
    def chunks(self) -> int:
        return sum(rows.chunks for _, rows in self.all_rows)


@dataclass
class IdentityQuery:
    step: int = 0
    generation: int = 0
    #: Whether every worker is to report this step, even with no news.
    wants_report: bool = False
    #: Whether to take a sample of the weights, and whether an idle engine is waiting for it.
    sample: bool = False
    is_awaited: bool = False
    #: How many checksums of the weights have been asked for since start-up.
    checksums: int = 0
    adapters: list[AdapterQuestion] = field(default_factory=list)


@dataclass
class ConnectorMetadata(KVConnectorMetadata):
    """One step's work."""

    #: Whether the workers are to put their handshakes into their reports.
    wants_handshakes: bool = False
    #: This is sent once after the handshakes.
    roles: Roles | None = None
    identity: IdentityQuery = field(default_factory=IdentityQuery)
    loads: list[Job] = field(default_factory=list)
    saves: list[Job] = field(default_factory=list)
    #: The numbers of earlier jobs that should end as soon as they can.
    cancel: list[int] = field(default_factory=list)
    #: A namespace that workers on other nodes must clear in their own pools.
    clear: str | None = None


# From the workers, after a step


class AdapterAnswer(NamedTuple):
    #: A digest of the weights, or "" if they could not be identified.
    content: str
    #: Whether reading the path again would give the same weights for as long as it is unchanged.
    matches_path: bool = False
    #: Whether the path holds other files now, which an eviction would make the worker read.
    outdated: bool = False


class WeightsStatus(NamedTuple):
    """What a worker knows of the weights in its memory."""

    #: It is "" from the moment that they may have changed, until the next checksum.
    checksum: str = "unreported"
    #: Whether they are those of start-up, which the files name.
    is_original: bool = True
    #: How often they may have changed, and how many of the checksums asked for have been taken.
    changes: int = 0
    checksums: int = 0
    #: The last step in which they were found to be those of `checksum`.
    verified_step: int = 0
    #: How long the last checksum took, or None if a check has failed since.
    seconds: float | None = 0.0


@dataclass
class RankReport:
    """What one worker knows of its weights and its adapters."""

    step: int
    files: LoadedWeights | None
    status: WeightsStatus
    answers: dict[int, AdapterAnswer]
    #: By adapter number, the last question whose answer no longer holds.
    revoked: dict[int, int]


@dataclass
class WorkerMetadata(KVConnectorWorkerMetadata):
    """What has happened on some workers since their last report."""

    #: The numbers of the jobs that have ended, once for each worker.
    ended: list[int] = field(default_factory=list)
    #: For each of those that fell short, its number and the first chunk that it did not move.
    shortfalls: list[tuple[int, int]] = field(default_factory=list)
    ranks: list[tuple[int, RankReport]] = field(default_factory=list)
    handshakes: list[Handshake | NoHandshake] = field(default_factory=list)

    def aggregate(self, other: WorkerMetadata) -> WorkerMetadata:
        return WorkerMetadata(
            self.ended + other.ended,
            self.shortfalls + other.shortfalls,
            self.ranks + other.ranks,
            self.handshakes + other.handshakes,
        )
