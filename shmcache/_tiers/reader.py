"""Serves what clients ask for through the pool's queue: prefetches and deletions.

A request passes from tier to tier. Each tier has its own queue and its own threads, so a slow tier
holds up only the requests that need it.
"""

from __future__ import annotations

import contextlib
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from shmcache._pool.chunk import Reservation
from shmcache._pool.tier.area import DISK, REMOTE, Outcome, Request, TierArea
from shmcache._pool.tier.chunks import NO_PARENT, Chunks, Loader
from shmcache._tiers.base import Tier
from shmcache._tiers.invalidation import Clears
from shmcache._tiers.record import DeleteNotKept, Header, TierError, seconds_left
from shmcache._tiers.remote.tier import TableChanged
from shmcache._tiers.server_sync import ServerSync
from shmcache.errors import PutRefused

_OTHER_WRITER_SECONDS = 1.0
# The pool's queue has 48 slots. When this many requests wait for one tier, more are sent back to
# be asked again, so that requests for the other tier still find a slot.
_MAX_WAITING = 24


class Withdrawn(Exception):
    """Nobody waits for this prefetch any more."""


class _Void(Exception):
    """A record is too old, or its tenant has been cleared. It is about to be erased."""


@dataclass(eq=False)
class _Task:
    request: Request
    tiers: list[Tier]  # The tiers that it has yet to visit.
    taken_at: float = field(default_factory=time.monotonic)
    reached: int = 0  # How many leading keys are present.
    before_remote: int | None = None
    misses: list[tuple[Tier, int]] = field(default_factory=list)
    is_wanted: Callable[[], bool] | None = None  # For a request that is not in the pool's queue.


class Reader:
    def __init__(
        self,
        area: TierArea,
        chunks: Chunks,
        clears: Clears,
        sync: ServerSync | None,
        tiers: Sequence[Tier],
        stopping: Callable[[], bool],
    ) -> None:
        self._area, self._chunks, self._clears, self._sync = area, chunks, clears, sync
        self._tiers, self._stopping = tiers, stopping
        self._lock = threading.Lock()
        self._waiting: dict[Tier, deque[_Task]] = {tier: deque() for tier in tiers}
        self._arrived = {tier: threading.Condition(self._lock) for tier in tiers}
        self._warming, self._has_warmed = threading.Lock(), False

    def dispatch(self) -> None:
        """Waits for one request, and puts it in the queue of its first tier."""
        if (request := self._area.next_request(self._stopping)) is None:
            return
        try:
            task = _Task(request, [t for t in self._tiers if request.allows(t.counters.tier)])
            if len(task.tiers) > 1 and not request.is_delete and self._surely_lacks(task):
                task.misses.append((task.tiers.pop(0), len(request.keys)))
            self._pass_on(task)
        except BaseException:
            self._area.answer(request)
            raise

    def serve(self, tier: Tier) -> None:
        """Waits for one request in the tier's queue, and does that tier's part of it."""
        waiting = self._waiting[tier]
        with self._lock:
            self._arrived[tier].wait_for(lambda: waiting or self._stopping())
            if not waiting:
                return
            task = waiting.popleft()
        try:
            if task.request.is_delete:
                self._delete(task, tier)
            else:
                self._prefetch(task, tier)
            self._pass_on(task)
        except Withdrawn:
            self._answer(task, Outcome.EXHAUSTED)
        except PutRefused:
            self._answer(task, Outcome.NO_ROOM)
        except BaseException:
            self._area.answer(task.request)
            raise

    def warm(
        self,
        disk: Tier,
        namespace: str,
        parent: bytes,
        keys: list[bytes],
        is_wanted: Callable[[], bool],
    ) -> bool:
        """Loads the chunks that follow `parent` into free room. True if the pool then has all.

        Raises `PutRefused`, or `Withdrawn` as soon as they are not wanted.
        """
        task = _Task(Request(0, False, namespace, keys, 0), [], is_wanted=is_wanted)
        if self._sync:
            self._sync.wait_until_trusted(task.taken_at)
        loader = self._chunks.loader(namespace, keys, lease=False)
        loader.only_warm()
        if parent != NO_PARENT and not loader.present([parent]):
            return False
        task.reached = loader.present(keys)
        with self._warming:
            self._has_warmed = True
            self._read(task, disk, loader)
        return loader.present(keys) == len(keys)

    def wake(self) -> None:
        """Ends the waits of `serve`."""
        with self._lock:
            for arrived in self._arrived.values():
                arrived.notify_all()

    def _surely_lacks(self, task: _Task) -> bool:
        tier = task.tiers[0]
        keyspace = self._clears.keyspace(task.request.namespace, tier.counters.tier)
        return not tier.may_have(keyspace, task.request.keys[0])

    def _pass_on(self, task: _Task) -> None:
        """Queues the task for the next tier that can be asked, or answers it."""
        request = task.request
        while task.tiers and task.reached < len(request.keys):
            tier = task.tiers.pop(0)
            if not tier.available and not request.is_delete:
                task.misses.append((tier, len(request.keys) - task.reached))
            elif self._enqueue(task, tier):
                return
            else:
                self._answer(task, Outcome.DEFERRED)
                return
        self._answer(task, Outcome.EXHAUSTED)

    def _enqueue(self, task: _Task, tier: Tier) -> bool:
        with self._lock:
            waiting = self._waiting[tier]
            if len(waiting) >= _MAX_WAITING:
                for withdrawn in [t for t in waiting if not self._area.is_wanted(t.request)]:
                    waiting.remove(withdrawn)
            if len(waiting) >= _MAX_WAITING and len(self._tiers) > 1 and not task.request.is_delete:
                return False
            waiting.append(task)
            self._arrived[tier].notify()
        return True

    def _answer(self, task: _Task, outcome: Outcome) -> None:
        try:
            for tier, count in task.misses if outcome != Outcome.DEFERRED else ():
                tier.counters.add("misses", count)
            self._set_reply(task, outcome)
        finally:
            self._area.answer(task.request)

    def _set_reply(self, task: _Task, outcome: Outcome) -> None:
        before_remote = len(task.request.keys) if task.before_remote is None else task.before_remote
        self._area.set_reply(task.request, before_remote, task.reached, outcome)

    def _delete(self, task: _Task, tier: Tier) -> None:
        keyspace = self._clears.keyspace(task.request.namespace, tier.counters.tier)
        try:
            for key in task.request.keys:
                tier.remove(keyspace, key)
        except DeleteNotKept as error:
            tier.counters.fail(f"{error}, so {keyspace.namespace!r} is cleared on the disk")
            self._clears.clear_on_disk(keyspace.namespace)
        except TierError as error:
            tier.counters.fail(str(error))
        if tier.counters.tier == DISK and self._has_warmed:
            # Warming may have loaded the chunks since the client deleted them from the pool.
            loader = self._chunks.loader(task.request.namespace, task.request.keys, lease=False)
            with self._warming:
                for key in task.request.keys:
                    loader.delete(key)

    def _prefetch(self, task: _Task, tier: Tier) -> None:
        keys = task.request.keys
        self._require_wanted(task)
        if self._sync and tier.counters.tier == DISK:
            self._sync.wait_until_trusted(task.taken_at)
        loader = self._chunks.loader(task.request.namespace, keys, lease=not task.request.is_pinned)
        task.reached = loader.present(keys)
        if tier.counters.tier == REMOTE:
            task.before_remote = task.reached
            self._set_reply(task, Outcome.EXHAUSTED)
        try:
            try:
                self._read(task, tier, loader)
            except TableChanged:
                assert self._sync
                self._sync.wait_for_exchange()
                self._read(task, tier, loader)
        except TableChanged:
            pass  # A second clear has overtaken the request, and a miss is the safe answer.
        except TierError as error:
            tier.counters.fail(str(error))
        finally:
            task.reached = loader.present(keys)
        task.misses.append((tier, len(keys) - task.reached))

    def _read(self, task: _Task, tier: Tier, loader: Loader) -> None:
        request = task.request
        if task.reached == len(request.keys) or not tier.available:
            return
        keyspace, epoch = self._clears.for_reading(
            request.namespace, tier.counters.tier, loader.epoch
        )
        others: list[bytes] = []  # The keys that someone else is writing at this moment.

        def reserve(header: Header) -> Reservation | None:
            self._require_wanted(task)
            is_too_old = seconds_left(header.origin, self._area.max_age()) <= 0
            if is_too_old or header.is_cleared(keyspace.stamp_of):
                raise _Void
            reservation = loader.reserve(
                header.key, header.parent, header.nbytes, header.label, epoch, header.origin
            )
            if reservation is None:
                others.append(header.key)
            return reservation

        with contextlib.suppress(_Void):  # The next tier may have a newer record.
            tier.read(keyspace, request.keys[task.reached :], reserve)
        deadline = time.monotonic() + _OTHER_WRITER_SECONDS
        while loader.present(others) < len(others) and time.monotonic() < deadline:
            self._require_wanted(task)
            time.sleep(0.002)

    def _require_wanted(self, task: _Task) -> None:
        is_wanted = task.is_wanted() if task.is_wanted else self._area.is_wanted(task.request)
        if self._stopping() or not is_wanted:
            raise Withdrawn
