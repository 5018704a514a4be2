"""Decides what to save for one request, and when. Positions count chunks unless they say tokens.

While the pool has room, each chunk is saved in the step that completes it, so that another engine
hits at once. In a full pool that copy would evict a waiting conversation for KV that is safe in
the engine anyway, so the chains of full attention then wait for the request's end.

A recurrent state exists only where a step ended, and one is as large as thousands of tokens of
attention KV. So a request of a hybrid model saves a checkpoint at three kinds of position:

1. At the last chunk boundaries of its prompt and of its answer, for a turn that has no tail.
2. Where its prompt leaves one that the pool or vLLM has seen, as after a shared system prompt.
3. Wherever else vLLM offers a state, if that adds at most a quarter to the attention KV.

vLLM ends a step and offers the state at `Request.shared_prefix_boundary`, so that field is moved
from each wanted position to the next.

A request also leaves a tail, so that the next turn resumes at the very token where it stopped:

1. At its end. A state's position is in doubt once drafts have been verified, so then there is none.
2. Near its prompt's end, if vLLM offers a state there, since a template may strip the answer.
3. Just before its prompt's last token, and nowhere else, if a decode engine will take over.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence

from vllm.v1.request import Request, RequestStatus

from shmcache._client.engine import Usage
from shmcache._transfer import SKIP
from shmcache.integrations.vllm._groups import Layout, Rows
from shmcache.integrations.vllm._internals.blocks import EngineBlocks, OfferedState
from shmcache.integrations.vllm._keys import Tail
from shmcache.integrations.vllm._messages import Job
from shmcache.integrations.vllm._metrics import Counters
from shmcache.integrations.vllm._scheduler.prefix import KEYS_AHEAD, Prefix

_ATTENTION_PER_PERIODIC_STATE = 4
#: In a full pool a tail takes the place of a whole chunk. With no state, only a long chain is
#: likely enough to come back for that to pay.
_CHAIN_FOR_TAIL_IN_FULL_POOL = 16


class SavePlan:
    """The progress of one request's saves since its admission.

    Args:
        most_tokens: How many leading tokens the request allows to be saved.
        start_tokens: The tokens that vLLM's own cache and our load supply.
        unreported_tokens: How many more vLLM's cache may supply without telling a connector.
        stops: The positions, in tokens, at which checkpoints are wanted.
        hand_over_tokens: Where the tail for a decode engine is to end, or 0.
        may_defer: Whether the chains may wait for the request's end.
        must_keep: Whether the pool may not decline them then.
        purges: The pool's mark of purges when the request arrived.
    """

    def __init__(
        self,
        prefix: Prefix,
        blocks: EngineBlocks,
        counters: Counters,
        *,
        most_tokens: int,
        start_tokens: int,
        unreported_tokens: int,
        stops: list[int],
        hand_over_tokens: int,
        may_defer: bool,
        must_keep: bool,
        purges: int | None,
    ) -> None:
        self.prefix, self._request, self._layout = prefix, prefix.request, prefix.layout
        self._blocks, self._counters, self._chunk = blocks, counters, prefix.layout.chunk_tokens
        self._most_tokens, self._stops, self._must_keep = most_tokens, stops, must_keep
        self._start_tokens, self._unreported_tokens = start_tokens, unreported_tokens
        groups = self._layout.groups.items()
        self._kept = [index for index, group in groups if group.keeps_blocks]
        #: The KV is stored nowhere else. With None, as after a reset, nothing more is stored.
        self.pool_epoch = prefix.pool_epoch(purges)
        #: What the pool is told about the chains while the request runs.
        self.usage = Usage.IN_USE if may_defer and self._kept else Usage.PLAIN
        #: For each group, the chunk at which its next save begins.
        self._next_chunk = {i: prefix.chain if group.chained else prefix.hit for i, group in groups}
        #: A save is due once the request is past this chunk.
        self.planned = prefix.hit
        self._deepest_checkpoint = prefix.hit
        #: Whether chunks of the chains are waiting for the request's end.
        self._deferred = False
        self._has_stepped = False
        self._hand_over_tokens, self._last_in_prompt = (
            hand_over_tokens,
            _last_in_prompt(prefix, blocks, most_tokens),
        )
        #: The request's longest tail that is in the pool or on its way there.
        self.tail = prefix.tail
        #: The tail that an earlier turn left. It is discarded once this one has saved more.
        self._outgrown = None if self._repeats_prompt(prefix.tail) else prefix.tail
        #: The ends of the tails whose attention KV waits with the chains.
        self._deferred_tails: list[int] = []
        #: Whether some step has verified drafts.
        self.has_drafted = False
        #: A step that ends before this position needs no call of `step`, unless it is `at_risk`.
        self.quiet_until = 0
        #: How many of its saves the workers have yet to report.
        self.in_flight = 0

    @property
    def reach(self) -> int:
        """How many chunks a hit can have, once the saves so far have ended."""
        return self._deepest_checkpoint if self._layout.checkpointed else self.planned

    def has_own_kv(self) -> bool:
        """False if another connector supplied KV before the first step."""
        most = self._start_tokens + self._unreported_tokens
        return self._has_stepped or bool(self._request.num_computed_tokens <= most)

    def needs_copy_of_states(self) -> bool:
        """Whether the step that is being planned overwrites the states that a hand-over needs."""
        tokens = self._request.num_computed_tokens
        return self._has_stepped and self._is_new_tail(tokens) and tokens == self._hand_over_tokens

    def step(self, tokens: int, states: Sequence[OfferedState], *, at_risk: bool) -> list[Job]:
        """The saves that follow a step which computes `tokens` more, and leaves `states`.

        `at_risk` says that vLLM may soon preempt the request, so that no save should wait.
        """
        request, jobs = self._request, []
        begin, end = request.num_computed_tokens, request.num_computed_tokens + tokens
        if not self._has_stepped:
            self._has_stepped = True
            if 0 < begin == self._start_tokens and not begin % self._chunk:
                # vLLM does not offer again the states of a hit in its own cache.
                local = [
                    self._blocks.state_at(request, g, begin) for g in self._layout.checkpointed
                ]
                states = [*states, *local]
        tail = self._tail_in_prompt(end, states) if states or self._hand_over_tokens else 0
        if (
            states
            or tail
            or end >= (self.planned + 1) * self._chunk
            or (at_risk and self._deferred)
        ):
            jobs = self._jobs(end, states, Usage.ENDED if at_risk else self.usage, tail)
        if self._stops:
            self._stops = _steer(request, self._stops, end)
        if not self._layout.checkpointed and not self._hand_over_tokens:
            self.quiet_until = (self.planned + 1) * self._chunk
        return jobs

    def mark_ended(self, finish_reason: str | None, *, hand_over: bool) -> int:
        """Tell the pool that the request has ended. Returns how much of its chain was marked."""
        if hand_over:
            if self.tail:
                self.prefix.mark_tail(self.tail, lease=True)
            return self.prefix.mark(self.planned, self.reach, lease=True)
        if self.usage is Usage.PLAIN:
            return 0
        end = min(self._layout.shareable_chunks(self._request), self._most_tokens // self._chunk)
        return self.prefix.mark(end, 0, usage=Usage.ended(finish_reason))

    def finish(self, finish_reason: str | None, present: int) -> tuple[list[Job], bool]:
        """Save what is missing of a request that has ended. `present` is its chain in the pool.

        Returns the jobs, and whether they hold more than the last chunk of a chain.
        """
        request = self._request
        has_computed = self._has_stepped and request.num_computed_tokens > 0
        if not has_computed or request.status == RequestStatus.FINISHED_ERROR:
            return [], False
        if self.usage is Usage.IN_USE and not self.in_flight:
            # Chunks that are in use are the first to be evicted, so some may have gone since.
            for index in self._kept:
                self._next_chunk[index] = min(present, self._next_chunk[index])
        # With asynchronous scheduling or drafts, a step is planned before its tokens are known.
        computed = request.num_computed_tokens - request.num_in_flight_tokens
        end, states = self._end(computed)
        edge = computed - computed % self._chunk
        if self._layout.tails and edge > request.num_prompt_tokens:
            # If the next turn cannot use the tail, or is repeated later, this is where it resumes.
            states += [self._blocks.state_at(request, g, edge) for g in self._layout.checkpointed]
            self._stops = [edge]
        before = dict(self._next_chunk)
        jobs = self._jobs(max(computed, end), states, Usage.ended(finish_reason), end)
        return jobs, any(self._next_chunk[index] > before[index] + 1 for index in self._kept)

    def fell_short(self, job: Job, chunk: int) -> None:
        """A save stopped at this chunk. Let the next one repair the prefix."""
        for index in job.rows:
            self._next_chunk[index] = min(self._next_chunk[index], chunk)
        self._deferred |= job.usage is Usage.IN_USE

    def _end(self, computed_tokens: int) -> tuple[int, list[OfferedState]]:
        """The position at which the next turn can resume, and the states there. 0 means none."""
        request, prefix, layout = self._request, self.prefix, self._layout
        most = min(self._most_tokens, prefix.digests.known_tokens(), layout.longest_tail(request))
        if self._hand_over_tokens:
            return 0, []
        if layout.checkpointed:
            # A step that is still in flight has moved the states on, by tokens that may be known.
            if self.has_drafted or (tokens := request.num_computed_tokens) > most:
                return 0, []
            return tokens, [self._blocks.state_at(request, g, tokens) for g in layout.checkpointed]
        # The last token ends the turn, and the next prompt may spell that in another way.
        tokens = min(computed_tokens, request.num_tokens - 1, most)
        tokens -= tokens % layout.tail_unit
        chunks, unsaved = (
            tokens // self._chunk,
            tokens // self._chunk - min(self._next_chunk.values()),
        )
        pays = (
            self._must_keep
            or chunks >= _CHAIN_FOR_TAIL_IN_FULL_POOL
            or prefix.has_room(max(0, unsaved) + 1)
        )
        return tokens if pays else 0, []

    def _tail_in_prompt(self, computed_tokens: int, states: Sequence[OfferedState]) -> int:
        """The end of the tail that this step makes it possible to save, or 0."""
        request, layout, offered = self._request, self._layout, {at for _, _, at in states}
        if tokens := self._hand_over_tokens:
            tokens -= tokens % layout.tail_unit  # The unit may have grown since the admission.
            is_ready = tokens in offered if layout.checkpointed else tokens <= computed_tokens
            return tokens if is_ready and self._is_new_tail(tokens) else 0
        known = self.prefix.digests.known_tokens()
        most = min(
            request.num_prompt_tokens, known, layout.longest_early_tail(request, self._most_tokens)
        )
        least = self._blocks.last_kept_state(request)
        return max(
            (at for at in offered if least <= at <= most and self._is_new_tail(at)), default=0
        )

    def _repeats_prompt(self, tail: Tail | None) -> bool:
        """Whether an equal prompt has left this tail, which the next equal one will want too."""
        ends = [self._request.num_prompt_tokens - back for back in (0, 1)]
        if self._layout.checkpointed:
            ends.append(self._blocks.last_kept_state(self._request))
        return tail is not None and tail.tokens in ends

    def _is_new_tail(self, tokens: int) -> bool:
        return tokens % self._chunk > 0 and (self.tail is None or tokens > self.tail.tokens)

    def _jobs(
        self, computed_tokens: int, states: Sequence[OfferedState], usage: Usage, resume: int
    ) -> list[Job]:
        """`resume` is a position, in tokens, at which a later request should be able to resume."""
        request, prefix, layout = self._request, self.prefix, self._layout
        most = min(computed_tokens, self._most_tokens) // self._chunk
        end, checkpoints = min(most, prefix.digests.known(), layout.shareable_chunks(request)), []
        if layout.checkpointed:
            checkpoints = self._checkpoints(states, end, resume)
            if self.has_drafted or not layout.tails:
                # No state will follow, and attention KV alone could never be part of a hit.
                end = min(end, max(self._deepest_checkpoint, self._last_in_prompt))
        new, self.planned = end - self.planned, max(self.planned, end)
        if self.pool_epoch is None:
            self._counters.drop(prefix.attempt(lambda client: "stale", "no_pool"), max(0, new))
            return []
        if self.usage is Usage.PLAIN or (self._must_keep and usage is not Usage.IN_USE):
            usage = Usage.PLAIN
        self._deferred = usage is Usage.IN_USE and not prefix.has_room(
            end - self._next_chunk[self._kept[0]]
        )
        rows = {}
        for index, group in layout.groups.items():
            waits = group.checkpointed or (self._deferred and group.keeps_blocks)
            if not waits and (first := self._next_chunk[index]) < end:
                rows[index] = group.rows_to_save(self._blocks.ids(request, index), first, end)
                self._next_chunk[index] = end
        planned = [self._job(rows, usage), *(self._job(rows, Usage.PLAIN) for rows in checkpoints)]
        jobs = [job for job in (*planned, *self._tail_jobs(resume, states)) if job]
        self._note_outgrown(jobs)
        return jobs

    def _tail_jobs(self, tokens: int, states: Sequence[OfferedState]) -> Iterator[Job | None]:
        """The tail that ends at `tokens`, if it is new, and any that waited for the chains."""
        if self._is_new_tail(tokens):
            groups = [i for i in self._layout.groups if not (self._deferred and i in self._kept)]
            if job := self._tail_job(tokens, groups, states):
                self.tail = Tail(tokens, job.digests[-1])
                self._deferred_tails += [tokens] if self._deferred else []
                yield job
        while self._deferred_tails and not self._deferred:
            yield self._tail_job(self._deferred_tails.pop(), self._kept, ())

    def _tail_job(
        self, tokens: int, groups: Sequence[int], states: Sequence[OfferedState]
    ) -> Job | None:
        request, prefix, chunk, rows = self._request, self.prefix, tokens // self._chunk, {}
        state_blocks = {group: block for group, block, at in states if at == tokens}
        for index in groups:
            if not (group := self._layout.groups[index]).checkpointed:
                row = group.tail_to_save(self._blocks.ids(request, index), tokens)
            elif (block := state_blocks.get(index, SKIP)) != SKIP:
                row = Rows(chunk, chunk + 1, [block], chained=False)
            else:
                row = None
            if row is None:
                return None
            rows[index] = row
        digests = [*prefix.digests.get(0, chunk), prefix.digests.tail(tokens).digest]
        return Job(request.request_id, prefix.scope, self.pool_epoch, digests, {}, tail=rows)

    def _note_outgrown(self, jobs: Sequence[Job]) -> None:
        """The last of these jobs discards the earlier turn's tail, if they lead further."""
        if (old := self._outgrown) is None or not jobs or self._deferred:
            return
        if self.tail != old or self.reach * self._chunk > old.tokens:
            jobs[-1].outgrown, self._outgrown = old.digest, None

    def _checkpoints(
        self, states: Sequence[OfferedState], end: int, resume: int
    ) -> list[dict[int, Rows]]:
        """The offered states up to `end` that are worth saving, as each group's one row."""
        layout, accepted = self._layout, []
        last, period = self._last_in_prompt, _period(layout)
        for tokens in sorted({tokens for _, _, tokens in states if tokens % self._chunk == 0}):
            position = tokens // self._chunk
            wanted = position == last or tokens == resume or tokens in self._stops
            due = wanted or position - self._deepest_checkpoint >= period
            rows = {
                group: Rows(position - 1, position, [block], chained=False)
                for group, block, at in states
                if at == tokens and block != SKIP and group in layout.checkpointed
            }
            whole = len(rows) == len(layout.checkpointed)
            if due and whole and self._deepest_checkpoint < position <= end:
                accepted.append(rows)
                self._deepest_checkpoint = position
        return accepted

    def _job(self, by_group: Mapping[int, Rows], usage: Usage) -> Job | None:
        if not (rows := {index: rows for index, rows in by_group.items() if rows.chunks}):
            return None
        prefix, request = self.prefix, self._request
        reach = max(max(some.end, some.first + KEYS_AHEAD) for some in rows.values())
        digests = prefix.digests.get(0, min(reach, self._layout.shareable_chunks(request)))
        return Job(request.request_id, prefix.scope, self.pool_epoch, digests, rows, usage)


def choose_stops(
    prefix: Prefix, blocks: EngineBlocks, hit_tokens: int, most_tokens: int
) -> list[int]:
    """The positions, in tokens, at which a hybrid's request should leave checkpoints.

    Call this at a lookup, since vLLM then sizes the first step.
    """
    request, layout = prefix.request, prefix.layout
    last = _last_in_prompt(prefix, blocks, most_tokens) * layout.chunk_tokens
    stops = {request.shared_prefix_boundary, last}
    if layout.chained:
        stops.add(min(prefix.chain * layout.chunk_tokens, last))
    # vLLM keeps this state unasked, and some kernels export it without ending the step.
    stops.discard(blocks.last_kept_state(request) // layout.block_tokens * layout.block_tokens)
    return _steer(request, sorted(stops), hit_tokens)


def _steer(request: Request, stops: list[int], computed_tokens: int) -> list[int]:
    """Point vLLM at the next stop, and return those that are still ahead."""
    if ahead := [stop for stop in stops if stop > computed_tokens]:
        request.shared_prefix_boundary = ahead[0]
    return ahead


def _last_in_prompt(prefix: Prefix, blocks: EngineBlocks, most_tokens: int) -> int:
    tokens = max(0, min(blocks.last_kept_state(prefix.request), most_tokens))
    return min(tokens // prefix.layout.chunk_tokens, prefix.digests.known())


def _period(layout: Layout) -> float:
    """How many chunks of attention KV pay for one periodic checkpoint."""
    states = layout.bytes_per_chunk(p for p in layout.chunk_bytes if p.group in layout.checkpointed)
    attention = layout.bytes_per_chunk(layout.chunk_bytes) - states
    return _ATTENTION_PER_PERIODIC_STATE * states / attention if attention else math.inf
