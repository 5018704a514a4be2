"""All that the scheduler and the workers tell each other: keys and block numbers, never pins."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorHandshakeMetadata,
    KVConnectorMetadata,
    KVConnectorWorkerMetadata,
)

from shmcache._transfer.pages import BlockTable


class ShardGroup(NamedTuple):
    """One cache group on one shard of the model. Each has its own chunk for the same tokens."""

    shard: int
    group: int


class PoolEpoch(NamedTuple):
    """The pool and epoch at a request's admission. Its KV is stored in no other."""

    pool_id: int
    epoch: int


@dataclass
class HandshakeMetadata(KVConnectorHandshakeMetadata):
    """What a worker learns at start-up, and the scheduler cannot see."""

    node: str
    lanes: list[ShardGroup]
    fields: dict[str, str]


@dataclass
class Rows:
    """One group's blocks for consecutive chunks, from the chunk numbered `first`."""

    first: int
    table: BlockTable


@dataclass(eq=False)
class Job:
    """A load or a save for one request. `digests` start at the request's first chunk."""

    request_id: str
    pool_epoch: PoolEpoch | None  # a load without one fails
    digests: list[bytes]
    rows: dict[int, Rows]  # by group

    def blocks(self) -> set[int]:
        return {block for rows in self.rows.values() for block in rows.table.ravel().tolist()}


@dataclass
class ConnectorMetadata(KVConnectorMetadata):
    """One step's work."""

    pool: str  # a worker that Ray has started may lack the scheduler's environment
    namespace: str
    loads: list[Job] = field(default_factory=list)
    saves: list[Job] = field(default_factory=list)
    #: Blocks that this step begins to overwrite. Saves that still read them must end first.
    reused: set[int] = field(default_factory=set)


@dataclass
class WorkerMetadata(KVConnectorWorkerMetadata):
    """What has gone wrong since the last step, as a chunk's number by request."""

    lost: dict[str, int] = field(default_factory=dict)
    unsaved: dict[str, int] = field(default_factory=dict)
    busy: bool = False
    #: The weights are no longer those that the namespace stands for.
    reloaded: bool = False

    def aggregate(self, other: WorkerMetadata) -> WorkerMetadata:
        return WorkerMetadata(
            _least(self.lost, other.lost),
            _least(self.unsaved, other.unsaved),
            self.busy or other.busy,
            self.reloaded or other.reloaded,
        )


def _least(one: dict[str, int], other: dict[str, int]) -> dict[str, int]:
    return {**one, **{name: min(chunk, one.get(name, chunk)) for name, chunk in other.items()}}
