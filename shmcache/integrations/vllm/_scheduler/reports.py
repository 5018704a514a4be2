"""What the scheduler tells `stats`: the outcome of each request's tokens, and the engine's speed.

The manual turns each reason for a miss into advice, so a reason is given only on evidence: the
lookup, the ghost that an eviction leaves, or the sightings that an earlier request has left.
Positions count chunks unless their names say otherwise.
"""

from __future__ import annotations

import sys
import time
from collections import deque

from vllm.v1.core.sched.output import SchedulerOutput

from shmcache._client.engine import EngineClient
from shmcache.integrations._common.connection import Connection
from shmcache.integrations._common.outcomes import Outcomes, mark_spacing
from shmcache.integrations._common.speed import PrefillSpeed, Step
from shmcache.integrations.vllm._scheduler.prefix import Prefix
from shmcache.integrations.vllm._scheduler.request import Hit, RequestState

#: A sighting of a tail's digest with this suffix says that the tail itself was to be saved.
_SAVED = b"+"


class Reports:
    """The engine has up to `depth` steps in flight.

    vLLM's own cache may supply `unreported_tokens` more than it tells a connector.
    """

    def __init__(
        self, connection: Connection, speed: PrefillSpeed, depth: int, unreported_tokens: int
    ) -> None:
        self._connection, self._speed = connection, speed
        self._unreported_tokens = unreported_tokens
        self._steps: deque[Step] = deque(maxlen=depth)
        self._admitted: list[tuple[RequestState, Hit]] = []

    def settle(self, state: RequestState, hit: Hit, *, loaded: bool) -> None:
        """Count a request whose hit is final. As in vLLM, a preemption does not count it again."""
        if state.counted:
            return
        state.counted = True
        if state.read and state.read.too_late:
            hit.late_chunks = state.read.end
        if loaded:
            self._count(state, hit, hit.end_tokens, "served")
        else:  # Only when the step is planned does it show what the request starts from.
            self._admitted.append((state, hit))

    def begin_step(self, output: SchedulerOutput) -> None:
        for state, hit in self._admitted:
            start_tokens = state.request.num_computed_tokens
            if start_tokens <= hit.local_tokens + self._unreported_tokens:
                hit.local_tokens = start_tokens
            self._count(state, hit, start_tokens, "elsewhere")
        self._admitted.clear()
        tokens, drafts = output.total_num_scheduled_tokens, output.scheduled_spec_decode_tokens
        decoded = len(output.num_scheduled_tokens) + sum(map(len, drafts.values()))
        self._steps.append(Step(time.monotonic(), tokens, tokens - decoded))

    def end_step(self) -> None:
        if self._steps and self._speed.step_ended(self._steps.popleft()):
            seconds = self._speed.token_seconds
            self._connection.attempt(lambda client: client.report_speed(seconds), None)

    def request_ended(self, state: RequestState) -> None:
        """Leave sightings of its chunks, and of places in those where a later prompt may branch."""
        request, prefix = state.request, state.prefix
        if prefix is None or not state.counted:
            return
        digests, size = prefix.digests, prefix.layout.chunk_tokens
        end_tokens = min(
            request.num_computed_tokens,
            state.controls.max_offload_tokens,
            digests.known_tokens(),
            prefix.layout.shareable_tokens(request),
        )
        keys = digests.get(0, end_tokens // size)
        if request.prompt_embeds is None:  # A tail's digest does not cover those.
            ends = {min(request.num_prompt_tokens, end_tokens), end_tokens}
            for chunk in {prefix.chain, *(tokens // size for tokens in ends)}:
                keys += digests.spaced_tails(chunk, end_tokens, mark_spacing(size))
            keys += (digests.tail(tokens).digest for tokens in ends if tokens % size)
        if tail := state.saves and state.saves.tail:
            keys += (tail.digest, tail.digest + _SAVED)
        prefix.attempt(lambda client: client.note_seen(keys), None)

    def _count(self, state: RequestState, hit: Hit, start_tokens: int, source: str) -> None:
        """`source` has supplied the tokens from the engine's own hit up to `start_tokens`."""
        request, prefix = state.request, state.prefix
        outcomes = Outcomes(hit.local_tokens, request.num_tokens)
        outcomes.until(start_tokens, source)

        def report(client: EngineClient) -> None:
            if prefix is None or not hit.access:
                outcomes.until(request.num_tokens, "skipped")
            else:
                outcomes.beyond(request.num_tokens - hit.skipped_tokens, "skipped")
                _explain(outcomes, prefix, hit, has_failed=state.limit < sys.maxsize)
                found = max(start_tokens, hit.found_tokens)
                _count_chunks(client, outcomes, prefix, found, state.tenant)
            seconds = self._speed.token_seconds
            client.report_request(missed=outcomes.missed, token_seconds=seconds, **outcomes.counts)

        self._connection.attempt(report, None)


def _count_chunks(
    client: EngineClient, outcomes: Outcomes, prefix: Prefix, found: int, tenant: int
) -> None:
    """Count the lookup, which has found so many tokens."""
    layout, counts = prefix.layout, outcomes.counts
    missing = max(0, layout.hit_tokens(prefix.request, prefix.loadable_chunks()) - found)
    tokens = counts["served"], missing, min(missing, counts["evicted"])
    hits, misses, evicted = (-(-count // layout.chunk_tokens) for count in tokens)
    client.report_lookup(hits=hits, misses=misses, evicted=evicted)
    client.report_tenant_lookup(tenant, hits=hits, misses=misses)


def _explain(outcomes: Outcomes, prefix: Prefix, hit: Hit, *, has_failed: bool) -> None:
    """Give the reasons for the tokens that could have been loaded."""
    layout, end = prefix.layout, prefix.loadable_chunks()
    size, chain, usable = layout.chunk_tokens, prefix.find_chain(end, prefix.chain), prefix.hit
    outcomes.until(hit.found_tokens, "declined")
    outcomes.until(hit.late_chunks * size, "too_late")
    if has_failed:  # The lookup did not go past the chunk that a load had stopped at.
        usable = prefix.usable(chain)
        outcomes.until(layout.hit_tokens(prefix.request, usable), "declined")
    elif chain > prefix.chain:  # The rest has been saved only since the lookup.
        return
    if outcomes.position == outcomes.end:
        return

    present = chain if layout.chained else usable
    evicted, seen = _traces(prefix, present, end)
    known = max(evicted, seen)
    if usable < present or not layout.chained:
        # Attention KV is of no use without the windows and the states at its end.
        last = present if layout.chained else known
        was_whole = any(_had_windows(prefix, n) for n in {last, evicted} if n > usable)
        outcomes.until(
            last * size if last > usable else 0, "evicted" if was_whole else "incomplete"
        )
    if evicted > present:
        outcomes.until(evicted * size, "evicted")
    if known > max(present, evicted):
        outcomes.until(known * size, "not_kept")
    if prefix.request.prompt_embeds is None:
        # A tail cannot be stored without the chunk before it.
        lost_as = "evicted" if known == evicted > present else "not_kept"
        _explain_tail(outcomes, prefix, known, lost_as, has_failed=has_failed)


def _traces(prefix: Prefix, start: int, end: int) -> tuple[int, int]:
    """How far the chains would go on from `start` but for evictions, and how far they were seen."""
    evicted = seen = start
    # One chunk is tried first, so that a new prompt is not hashed to its end.
    for stop in (start + 1, end) if start < end else ():
        digests = prefix.digests.get(start, stop)
        counts = (_had(prefix, part.keys(digests)) for part in prefix.layout.chained)
        evicted, seen = start + min(counts, default=0), start + _last_seen(prefix, digests)
        if evicted == seen == start:
            break
    return evicted, seen


def _explain_tail(
    outcomes: Outcomes, prefix: Prefix, chunk: int, lost_as: str, *, has_failed: bool
) -> None:
    """Give the reasons for the part of this chunk that an earlier request has had."""
    request, parts = prefix.request, prefix.layout.chunk_bytes
    digests = prefix.digests.tails(chunk, request.num_tokens)
    begin = chunk * prefix.layout.chunk_tokens
    for part in {part.group: part for part in parts}.values():  # One shard stands for all.
        outcomes.until(begin + _last_evicted(prefix, part.keys(digests)), "evicted")
    count = _last_seen(prefix, digests)
    if count and _last_seen(prefix, [digests[count - 1] + _SAVED]):
        keys = [part.keys([digests[count - 1]])[0] for part in parts]
        if prefix.count_present(keys) < len(keys):
            outcomes.until(begin + count, lost_as)
        elif has_failed:
            outcomes.until(min(begin + count, request.num_tokens - 1), "declined")
    outcomes.until(begin + count, "too_short")


def _had_windows(prefix: Prefix, hit: int) -> bool:
    return all(_had(prefix, [key]) for keys in prefix.windows(hit).values() for key in keys)


def _had(prefix: Prefix, keys: list[bytes]) -> int:
    """How many leading keys are present or were evicted recently."""
    present = prefix.count_present(keys)
    return present + _last_evicted(prefix, keys[present:])


def _last_evicted(prefix: Prefix, keys: list[bytes]) -> int:
    return prefix.attempt(lambda client: client.find_evicted(keys), 0)


def _last_seen(prefix: Prefix, keys: list[bytes]) -> int:
    return prefix.attempt(lambda client: client.find_last_seen(keys), 0)
