"""All that the scheduler knows of one request, and the one table of requests.

Positions count chunks unless their names say otherwise.
"""

from __future__ import annotations

import enum
import sys
import time
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field

from vllm.v1.request import Request, RequestStatus

from shmcache.integrations.vllm._identity.scheduler import Access, RequestIdentity
from shmcache.integrations.vllm._keys import Tail, tenant_in
from shmcache.integrations.vllm._scheduler.controls import RequestControls
from shmcache.integrations.vllm._scheduler.prefix import Prefix
from shmcache.integrations.vllm._scheduler.read_ahead import Read
from shmcache.integrations.vllm._scheduler.saves import SavePlan

#: A decode engine waits this long for a prefill engine's save to begin, or to go on.
HAND_OVER_SECONDS = 2.0


class Phase(enum.Enum):
    """Where a request is in its life. A preemption or a failed load leads back to WAITING."""

    #: It is in vLLM's queue, and has no blocks.
    WAITING = enum.auto()
    #: It still has no blocks, and the tiers are bringing its prefix into the pool.
    READING = enum.auto()
    #: It has blocks, which a load fills. It stays here until vLLM admits it again, to compute.
    LOADING = enum.auto()
    #: vLLM computes for it, and saves follow the steps.
    RUNNING = enum.auto()
    #: vLLM has finished it, and the workers have yet to report some of its jobs.
    ENDING = enum.auto()


@dataclass
class Hit:
    """The answer to a lookup, which vLLM may drop."""

    #: The tokens that vLLM's own prefix cache has.
    local_tokens: int
    access: Access = Access.NONE
    #: What a load would add to those.
    tokens: int = 0
    #: The tail with which that load would end.
    tail: Tail | None = None
    #: The tokens that the request itself did not allow to be loaded.
    skipped_tokens: int = 0
    #: The position up to which the lookup found tokens, whether or not they are loaded.
    found_tokens: int = 0
    #: The position up to which a read from the tiers was under way when it was given up.
    late_chunks: int = 0
    #: The positions, in tokens, at which the request should leave checkpoints.
    stops: list[int] = field(default_factory=list)

    @property
    def end_tokens(self) -> int:
        return self.local_tokens + self.tokens


@dataclass(eq=False)
class RequestState:
    request: Request
    controls: RequestControls
    #: The hash of its salt, or 0.
    tenant: int
    phase: Phase = Phase.WAITING
    #: The time of its arrival, as `time.time` gives it.
    began: float = field(default_factory=time.time)
    #: The first step after its arrival, and the pool's mark of purges then. A later purge of its
    #: tenant stops its saves.
    first_step: int = 0
    purges: int | None = None
    #: What it waits to hear from the workers, and the adapter that they have vouched for.
    identity: RequestIdentity = field(default_factory=RequestIdentity)
    #: Its chunks in the pool. None until it has a scope.
    prefix: Prefix | None = None

    # While it is WAITING or READING
    #: The answer to the last lookup, until the admission that follows it.
    hit: Hit | None = None
    #: Its read from the tiers. What that fetched stays pinned until it is loaded.
    read: Read | None = None
    #: The other requests whose loads it has waited for.
    leaders: set[str] = field(default_factory=set)
    #: It waits until this time for a prefill engine's save, which has come this far.
    hand_over_deadline: float = 0.0
    hand_over_progress: int = 0

    # After a load that failed
    #: Nothing from this chunk on is offered again.
    limit: int = sys.maxsize
    #: Whether vLLM has already allocated blocks for a load, which were taken back.
    retrying: bool = False

    # From its admission on
    saves: SavePlan | None = None
    #: How many of its loads and saves the workers have yet to report.
    jobs: int = 0
    #: Whether its hit has been counted, which happens once however often it is preempted.
    counted: bool = False

    # Once it is ENDING
    #: "stop", "tool_calls" or "length", if that is known.
    finish_reason: str | None = None
    #: Until this time its saves count against vLLM's limit on running requests.
    keeps_place_until: float = 0.0

    def awaits_hand_over(self, has_tokens: int, most_tokens: int) -> bool:
        """Whether a prefill engine is still saving what this request is to decode from."""
        hand_over, prefix, now = self.controls.hand_over, self.prefix, time.monotonic()
        if hand_over is None or prefix is None or hand_over.namespace != prefix.scope.namespace:
            return False
        if (here := prefix.pool_epoch()) is None or str(here.pool_id) != hand_over.pool:
            return False
        if not self.hand_over_deadline or prefix.chain > self.hand_over_progress:
            self.hand_over_deadline, self.hand_over_progress = now + HAND_OVER_SECONDS, prefix.chain
        coming = max(hand_over.chunks * prefix.layout.chunk_tokens, hand_over.tokens)
        return has_tokens < min(coming, most_tokens) and now < self.hand_over_deadline


class Requests:
    """Every request from its arrival, until it has ended and its jobs have too."""

    def __init__(self) -> None:
        self._by_id: dict[str, RequestState] = {}
        # This index keeps a long queue from costing each step a scan.
        self._by_phase: dict[Phase, dict[RequestState, None]] = {phase: {} for phase in Phase}
        #: `SavePlan.quiet_until` by request id, so that a step need not visit each request's state.
        self.quiet_until: dict[str, int] = {}
        #: This is called with each request that leaves the table.
        self.on_end: Callable[[RequestState], None] = lambda state: None

    def __iter__(self) -> Iterator[RequestState]:
        return (state for states in self._by_phase.values() for state in states)

    def __bool__(self) -> bool:
        return any(self._by_phase.values())

    def has_unfinished(self) -> bool:
        return bool(self._by_id)

    def get(self, request_id: str) -> RequestState | None:
        """The request of this name. An ENDING one has given up its name."""
        return self._by_id.get(request_id)

    def of(self, request: Request) -> RequestState:
        if (state := self._by_id.get(request.request_id)) is None:
            state = RequestState(request, RequestControls.of(request), tenant_in(request))
            self._by_id[request.request_id], self._by_phase[state.phase][state] = state, None
        return state

    def in_phase(self, phase: Phase) -> Collection[RequestState]:
        """The requests in this phase, in the order in which they entered it."""
        return self._by_phase[phase]

    def running(self) -> list[Request]:
        """vLLM tells no connector of a preemption, so some RUNNING requests may not be."""
        requests = (state.request for state in self._by_phase[Phase.RUNNING])
        return [request for request in requests if request.status == RequestStatus.RUNNING]

    def move(self, state: RequestState, phase: Phase) -> None:
        del self._by_phase[state.phase][state]
        state.phase, self._by_phase[phase][state] = phase, None
        self.quiet_until.pop(state.request.request_id, None)
        if phase is Phase.ENDING:
            del self._by_id[state.request.request_id]

    def forget_ended(self) -> None:
        ending = self._by_phase[Phase.ENDING]
        for state in [state for state in ending if not state.jobs]:
            del ending[state]
            self.on_end(state)
