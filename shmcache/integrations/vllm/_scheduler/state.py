"""What the scheduler knows of one request. Positions count chunks unless they say tokens."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeVar

from vllm.v1.request import Request

from shmcache import Cache
from shmcache._engine.pool import pool_id
from shmcache._engine.prefixes import Usage
from shmcache._engine.read_ahead import Read
from shmcache.integrations.vllm._identity import SchedulerIdentity, Scope
from shmcache.integrations.vllm._keys import Digests
from shmcache.integrations.vllm._messages import PoolEpoch
from shmcache.integrations.vllm._scheduler.controls import RequestControls

T = TypeVar("T")


@dataclass(eq=False)
class Match:
    """How much of a request one namespace holds, as of the last lookup."""

    identity: SchedulerIdentity
    scope: Scope
    digests: Digests
    #: The leading chunks that every chained group has.
    chain: int = 0
    #: The leading chunks that can be loaded, which also needs the other groups' windows.
    hit: int = 0

    def attempt(self, work: Callable[[Cache], T], miss: T) -> T:
        """Return `work(cache)`, or `miss` if the namespace is out of reach or the pool fails."""
        connection = self.identity.connection(self.scope)
        return connection.attempt(work, miss) if connection else miss

    def pool_epoch(self) -> PoolEpoch | None:
        return self.attempt(lambda cache: PoolEpoch(pool_id(cache), cache.epoch), None)


@dataclass
class Offer:
    """The answer to the last lookup, which vLLM may drop."""

    local_tokens: int
    #: What a load would add to the engine's own hit.
    tokens: int = 0
    #: The namespace with the longest hit, and the one in which the request's KV belongs.
    source: Match | None = None
    target: Match | None = None
    #: The tokens that the request itself did not allow to be loaded.
    skipped_tokens: int = 0
    #: The tokens of a hit that was too short to be worth a load.
    trivial_tokens: int = 0
    #: The positions, in tokens, at which the request should leave checkpoints.
    stops: list[int] = field(default_factory=list)


@dataclass
class Saving:
    """The progress of a request's saves since its admission."""

    target: Match
    #: This is None if nothing more may be stored, as after a reset.
    pool_epoch: PoolEpoch | None
    #: For each group, the chunk at which its next save begins.
    next_chunk: dict[int, int]
    #: A save is due once the request is past this chunk.
    planned: int
    #: The request's first step must not begin beyond this many tokens. None after that step.
    start_tokens: int | None
    #: What the pool is told about the chains while the request runs.
    usage: Usage
    #: Whether chunks of the chains are waiting for the request's end.
    deferred: bool = False
    #: The identity's number for the last step that computed for the request.
    step: int = 0
    in_flight: int = 0
    #: The deepest checkpoint so far, and the positions in tokens at which more are wanted.
    checkpoint: int = 0
    stops: list[int] = field(default_factory=list)


@dataclass(eq=False)
class RequestState:
    request: Request
    controls: RequestControls
    #: The time of its first lookup, as `time.time` gives it.
    began: float = field(default_factory=time.time)
    #: "stop", "tool_calls" or "length", once it has ended and if that is known.
    finish_reason: str | None = None
    matches: dict[Scope, Match] = field(default_factory=dict)
    #: This is set from a lookup until the admission that follows it.
    offer: Offer | None = None
    saving: Saving | None = None
    #: A load has failed at this chunk, so nothing from here on is offered again.
    limit: int = sys.maxsize
    #: Whether vLLM has already allocated blocks for a load, and taken them back.
    retrying: bool = False
    read: Read | None = None
    #: The request waits until this time for a prefill engine's save. 0 before it begins to.
    hand_over_deadline: float = 0.0
    hand_over_progress: int = 0
    #: The other requests whose loads it has waited for.
    leaders: set[str] = field(default_factory=set)
    #: Whether its hit has been counted, which happens once however often it is preempted.
    counted: bool = False
