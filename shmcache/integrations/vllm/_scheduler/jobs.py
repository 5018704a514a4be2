"""The loads and saves that are planned or in flight, and the blocks that they hold.

A held block is freed only once every worker has reported its job's end. Cancelling a job just
brings that report sooner.
"""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from shmcache._client.engine import Origin
from shmcache._transfer import SKIP
from shmcache.integrations.vllm._groups import Layout
from shmcache.integrations.vllm._internals.blocks import EngineBlocks
from shmcache.integrations.vllm._messages import ConnectorMetadata, Job, Scope, WorkerMetadata
from shmcache.integrations.vllm._metrics import Counters
from shmcache.integrations.vllm._scheduler.ages import BlockAges
from shmcache.integrations.vllm._scheduler.prefix import Prefix
from shmcache.integrations.vllm._scheduler.request import Hit, RequestState
from shmcache.integrations.vllm._scheduler.saves import SavePlan

MAX_SAVES = 1024
#: If a cancelled save is not reported within this time, vLLM makes room by preempting instead.
CANCEL_SECONDS = 2.0
#: A request that has waited for so many loads in turn makes its own.
_MAX_LEADERS = 3


@dataclass(eq=False)
class Transfer:
    job: Job
    state: RequestState
    began: float = field(default_factory=time.monotonic, kw_only=True)
    held: list[int] = field(default_factory=list, kw_only=True)
    reports: int = field(default=0, kw_only=True)
    #: The first chunk that some worker did not move.
    stopped_at: int | None = field(default=None, kw_only=True)


@dataclass(eq=False)
class Load(Transfer):
    prefix: Prefix
    hit: Hit
    #: Whether the blocks have been taken from the request, as a reset does.
    abandoned: bool = False


@dataclass(eq=False)
class Save(Transfer):
    plan: SavePlan
    #: The identity's number for a step by whose end all the KV has been computed.
    step: int
    cancelled_at: float | None = None


class Jobs:
    def __init__(
        self, layout: Layout, blocks: EngineBlocks, workers: int, counters: Counters
    ) -> None:
        self._layout, self._blocks = layout, blocks
        self._workers, self._counters = workers, counters
        self.ages = BlockAges(blocks)
        self._numbers = itertools.count(1)
        self._loads: dict[int, Load] = {}
        self._saves: dict[int, Save] = {}
        #: The load that brings each chunk, for other requests to wait for.
        self._load_by_digest: dict[bytes, Load] = {}
        self._unsent_loads: list[Job] = []
        self._unsent_saves: list[Save] = []
        self._to_cancel: list[int] = []

    def __bool__(self) -> bool:
        return bool(self._loads or self._saves or self._load_by_digest)

    # Loads

    def add_load(self, state: RequestState, prefix: Prefix, hit: Hit) -> None:
        """Plan the load of a request whose blocks vLLM has just allocated."""
        request, layout = state.request, self._layout
        size, rows, tail_rows = layout.chunk_tokens, {}, {}
        # vLLM may take less than was offered.
        tail = hit.tail if hit.tail and hit.end_tokens > hit.tail.tokens // size * size else None
        end = tail.tokens // size if tail else -(-hit.end_tokens // size)
        for index, group in layout.groups.items():
            group.prepare_load(request)
            ids = self._blocks.ids(request, index)
            if (some := group.rows_to_load(ids, hit.local_tokens, end)).chunks:
                rows[index] = some
            if tail:
                tail_rows[index] = group.tail_to_load(ids, hit.local_tokens, end, hit.end_tokens)
        if tail:
            is_whole = hit.end_tokens == min(tail.tokens, request.num_tokens - 1)
            any_part_serves = all(group.keeps_blocks for group in layout.groups.values())
        else:
            is_whole = hit.end_tokens == layout.hit_tokens(
                request, min(end, prefix.loadable_chunks())
            )
            any_part_serves = all(
                not group.checkpointed and group.stored_blocks == group.chunk_blocks
                for group in layout.groups.values()
            )
        # Part of a hit may need a window or a state that was not stored.
        pool_epoch = prefix.pool_epoch() if is_whole or any_part_serves else None
        digests = prefix.digests.get(0, end) + ([tail.digest] if tail else [])
        job = Job(request.request_id, prefix.scope, pool_epoch, digests, rows, tail=tail_rows)
        job.number = next(self._numbers)
        self._loads[job.number] = load = Load(job, state, prefix, hit)
        self._unsent_loads.append(job)
        self.ages.note_load(prefix, job)
        state.jobs += 1
        for digest in self._shared_digests(load):
            self._load_by_digest.setdefault(digest, load)

    def will_lengthen(self, state: RequestState, prefix: Prefix, hit: Hit) -> bool:
        """Whether to wait for a load in flight, and then share its blocks in vLLM's own cache."""
        if not self._load_by_digest:
            return False
        chunk = self._layout.chunk_tokens
        digests = prefix.digests.get(hit.local_tokens // chunk, -(-hit.end_tokens // chunk))
        if (load := next(filter(None, map(self._load_by_digest.get, digests)), None)) is None:
            return False
        shared = min(hit.end_tokens, load.hit.end_tokens) - hit.local_tokens
        leaders = state.leaders | {load.job.request_id}
        if shared < self._layout.block_tokens or len(leaders) > _MAX_LEADERS:
            return False
        state.leaders = leaders
        return True

    def cancel_load(self, state: RequestState) -> None:
        for load in self._loads.values():
            if load.state is state:
                self._to_cancel.append(load.job.number)
                self._unshare(load)

    def abandon_load(self, state: RequestState) -> bool:
        """Hold the blocks of the request's load until the workers have stopped, if it has one."""
        for load in self._loads.values() if state.jobs else ():
            if load.state is state and not load.abandoned:
                load.abandoned = True
                self._hold(load)
                self._unshare(load)
                return True
        return False

    # Saves

    def add_saves(
        self, state: RequestState, plan: SavePlan, jobs: Iterable[Job], step: int
    ) -> None:
        for job in jobs:
            if len(self._saves) >= MAX_SAVES:
                self._counters.drop("backlog", job.chunks)
                continue
            job.number = next(self._numbers)
            self._saves[job.number] = save = Save(job, state, plan, step)
            self._unsent_saves.append(save)
            state.jobs += 1
            plan.in_flight += 1
            self._hold(save)
            job.origin = Origin(state.tenant, self.ages.oldest(save.held))
            job.first_step = state.first_step

    def make_room(self, older_than: float = 0.0) -> bool:
        """Cancel the saves that keep blocks from being free. True if some will soon be."""
        now, coming = time.monotonic(), False
        for save in list(self._saves.values()):
            if save.cancelled_at is None:
                if now - save.began < older_than or not self._blocks.would_free_any(save.held):
                    continue
                save.cancelled_at = now
                if save in self._unsent_saves:
                    self._unsent_saves.remove(save)
                    self._drop(save, "reused")
                else:
                    self._to_cancel.append(save.job.number)
            coming |= now - save.cancelled_at < CANCEL_SECONDS
        return coming

    def drop_unsent_saves(self) -> None:
        while self._unsent_saves:
            self._drop(self._unsent_saves.pop(), "stale")

    # A step

    def send(
        self, plan: ConnectorMetadata, may_save: Callable[[Scope, int, float], bool | None]
    ) -> None:
        """Put the new jobs into a plan. A save for which `may_save` gives None stays back."""
        plan.loads, self._unsent_loads = self._unsent_loads, []
        plan.cancel, self._to_cancel = self._to_cancel, []
        unsent, self._unsent_saves, now = self._unsent_saves, [], time.monotonic()
        for save in unsent:
            if (allowed := may_save(save.job.scope, save.step, now - save.began)) is None:
                self._unsent_saves.append(save)
            elif allowed:
                plan.saves.append(save.job)
            else:
                self._drop(save, "stale")

    def take_ended(self, report: WorkerMetadata) -> list[Load | Save]:
        """The jobs for which this report was the last one due. Their blocks are released."""
        for number, chunk in report.shortfalls:
            if transfer := self._loads.get(number) or self._saves.get(number):
                earlier = transfer.stopped_at
                transfer.stopped_at = chunk if earlier is None else min(earlier, chunk)
        ended: list[Load | Save] = []
        for number in report.ended:
            if transfer := self._loads.get(number) or self._saves.get(number):
                transfer.reports += 1
                if transfer.reports == self._workers:
                    self._remove(transfer)
                    ended.append(transfer)
        return ended

    def _hold(self, transfer: Transfer) -> None:
        blocks = (block for _, rows in transfer.job.all_rows for block in rows.blocks)
        transfer.held = [block for block in dict.fromkeys(blocks) if block != SKIP]
        self._blocks.hold(transfer.held)

    def _drop(self, save: Save, reason: str) -> None:
        self._counters.drop(reason, save.job.chunks)
        self._remove(save)

    def _remove(self, transfer: Load | Save) -> None:
        if isinstance(transfer, Save):
            del self._saves[transfer.job.number]
            transfer.plan.in_flight -= 1
        else:
            del self._loads[transfer.job.number]
            self._unshare(transfer)
        transfer.state.jobs -= 1
        self._blocks.release(transfer.held)

    def _shared_digests(self, load: Load) -> list[bytes]:
        """The chunks after which another request could take over what this load brings."""
        hit, layout = load.hit, self._layout
        if not self._blocks.prefix_caching:
            return []
        if all(group.keeps_blocks for group in layout.groups.values()):
            return load.job.digests[hit.local_tokens // layout.chunk_tokens :]
        # A load brings a window or a state only for its very end.
        return [] if hit.end_tokens % layout.chunk_tokens else load.job.digests[-1:]

    def _unshare(self, load: Load) -> None:
        for digest in self._shared_digests(load):
            if self._load_by_digest.get(digest) is load:
                del self._load_by_digest[digest]
