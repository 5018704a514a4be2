"""The loads and saves that are planned or in flight, and the blocks that they hold.

A held block is freed only once every worker has reported its job's end. Cancelling a job just
brings that report sooner.
"""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from shmcache._engine.groups import NO_BLOCK
from shmcache.integrations.vllm._messages import ConnectorMetadata, Job, WorkerMetadata
from shmcache.integrations.vllm._metrics import Counters
from shmcache.integrations.vllm._scheduler.engine_blocks import EngineBlocks
from shmcache.integrations.vllm._scheduler.state import Offer, RequestState, Saving

_MAX_SAVES = 1024
#: If a cancelled save is not reported within this time, vLLM makes room by preempting instead.
_CANCEL_SECONDS = 2.0


@dataclass(eq=False)
class Transfer:
    job: Job
    state: RequestState
    held: list[int] = field(default_factory=list, kw_only=True)
    reports: int = field(default=0, kw_only=True)
    #: The first chunk that some worker did not move.
    stopped_at: int | None = field(default=None, kw_only=True)

    def block_ids(self) -> list[int]:
        return [b for rows in self.job.rows.values() for b in rows.blocks if b != NO_BLOCK]


@dataclass(eq=False)
class Load(Transfer):
    offer: Offer
    began: float = field(default_factory=time.monotonic)
    #: Whether a reset has taken the blocks from the request.
    abandoned: bool = False


@dataclass(eq=False)
class Save(Transfer):
    saving: Saving
    #: The identity's number for the step that computes the last of the KV.
    step: int
    began: float = field(default_factory=time.monotonic)
    cancelled_at: float | None = None


class Transfers:
    def __init__(self, blocks: EngineBlocks, workers: int, counters: Counters) -> None:
        self._blocks, self._workers, self._counters = blocks, workers, counters
        self._numbers = itertools.count(1)
        self.loads: dict[int, Load] = {}
        self.saves: dict[int, Save] = {}
        self._unsent_loads: list[Job] = []
        self._unsent_saves: list[Save] = []
        self._to_cancel: list[int] = []

    def __bool__(self) -> bool:
        return bool(self.loads or self.saves)

    def add_load(self, load: Load) -> None:
        load.job.number = next(self._numbers)
        self.loads[load.job.number] = load
        self._unsent_loads.append(load.job)

    def add_save(self, save: Save) -> None:
        if len(self.saves) >= _MAX_SAVES:
            self._counters.drop("backlog", save.job.chunks)
            return
        save.job.number = next(self._numbers)
        self.saves[save.job.number] = save
        self._unsent_saves.append(save)
        save.saving.in_flight += 1
        self.hold(save)

    def hold(self, transfer: Transfer) -> None:
        transfer.held = transfer.block_ids()
        self._blocks.hold(transfer.held)

    def send(self, plan: ConnectorMetadata, may_save: Callable[[Save], bool | None]) -> None:
        """Put the new jobs into a plan. A save for which `may_save` gives None stays back."""
        plan.loads, self._unsent_loads = self._unsent_loads, []
        plan.cancel, self._to_cancel = self._to_cancel, []
        unsent, self._unsent_saves = self._unsent_saves, []
        for save in unsent:
            if (allowed := may_save(save)) is None:
                self._unsent_saves.append(save)
            elif allowed:
                plan.saves.append(save.job)
            else:
                self._drop(save, "stale")

    def take_ended(self, report: WorkerMetadata) -> list[Load | Save]:
        """The jobs for which this report was the last one due. Their blocks are released."""
        for number, chunk in report.shortfalls:
            if transfer := self.loads.get(number) or self.saves.get(number):
                earlier = transfer.stopped_at
                transfer.stopped_at = chunk if earlier is None else min(earlier, chunk)
        ended: list[Load | Save] = []
        for number in report.ended:
            if transfer := self.loads.get(number) or self.saves.get(number):
                transfer.reports += 1
                if transfer.reports == self._workers:
                    self._remove(transfer)
                    ended.append(transfer)
        return ended

    def cancel(self, transfer: Transfer) -> None:
        self._to_cancel.append(transfer.job.number)

    def make_room(self, older_than: float = 0.0) -> bool:
        """Cancel the saves that keep blocks from being free. True if some will soon be."""
        now, coming = time.monotonic(), False
        for save in list(self.saves.values()):
            if save.cancelled_at is None:
                if now - save.began < older_than or not self._blocks.would_free_any(save.held):
                    continue
                save.cancelled_at = now
                if save in self._unsent_saves:
                    self._unsent_saves.remove(save)
                    self._drop(save, "reused")
                else:
                    self.cancel(save)
            coming |= now - save.cancelled_at < _CANCEL_SECONDS
        return coming

    def drop_unsent_saves(self) -> None:
        while self._unsent_saves:
            self._drop(self._unsent_saves.pop(), "stale")

    def _drop(self, save: Save, reason: str) -> None:
        self._counters.drop(reason, save.job.chunks)
        self._remove(save)

    def _remove(self, transfer: Load | Save) -> None:
        if isinstance(transfer, Save):
            del self.saves[transfer.job.number]
            transfer.saving.in_flight -= 1
        else:
            del self.loads[transfer.job.number]
        self._blocks.release(transfer.held)
