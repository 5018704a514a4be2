"""Identifies LoRA adapters: the workers know what they have loaded, and the scheduler asks them.

vLLM keeps an adapter by its number, and reads its path again whenever it has evicted it. Nothing
tells a connector of that, so the method that reads an adapter is wrapped.
"""

from __future__ import annotations

import copy
import os
import secrets
import time
import weakref
from concurrent import futures
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from shmcache.integrations._common.files import Snapshot, UnknownWeights
from shmcache.integrations._common.hashing import SECURE, hash_files
from shmcache.integrations._common.weights import UNREADABLE, in_background
from shmcache.integrations.vllm import _internals
from shmcache.integrations.vllm._messages import AdapterAnswer, AdapterQuestion, RankReport

# A load waits this long for its hash, since the files may be removed as soon as it returns.
_HASH_WAIT = 0.1
_LONGEST_CLOCK_TICK = 0.02


class _Identity(NamedTuple):
    #: None if it is not known which files were read.
    snapshot: Snapshot | None
    content: str = ""


class _Load(NamedTuple):
    snapshot: Snapshot | None
    identity: futures.Future[_Identity]
    manager: weakref.ref[Any]


def snapshot_at(path: str) -> Snapshot | None:
    """Return the state of an adapter's folder, or None if it is not a readable local folder."""
    try:
        return Snapshot.of(Path(os.path.expanduser(path)))
    except UNREADABLE:
        return None


class AdapterLoads:
    """Every load of an adapter in this process, the latest for each number."""

    def __init__(self) -> None:
        self._latest: dict[int, _Load] = {}
        #: The workers to tell of each load.
        self.observers: weakref.WeakSet[WorkerAdapters] = weakref.WeakSet()

    def load(self, read: Any, manager: Any, request: Any) -> Any:
        """Call vLLM's `read(manager, request)`, and note which files it read."""
        request = copy.copy(request)
        # The branch of an adapter on the Hub must be resolved only once.
        path = request.lora_path = _internals.get("get_adapter_absolute_path")(request.lora_path)
        before = _settled_snapshot(path)
        adapter = read(manager, request)
        snapshot = before if before == snapshot_at(path) else None
        identity = in_background(lambda: _identify(path, snapshot))
        self._latest[request.lora_int_id] = _Load(snapshot, identity, weakref.ref(manager))
        for observer in self.observers:
            observer.note_load(request.lora_int_id, snapshot)
        futures.wait([identity], _HASH_WAIT)
        return adapter

    def resident(self, number: int) -> _Load | None:
        """Return the load that vLLM still holds under this number, if there is one."""
        load = self._latest.get(number)
        manager = load and load.manager()
        if manager is None or number not in manager.list_adapters():
            self._latest.pop(number, None)
            return None
        return load


_LOADS = AdapterLoads()


def _watched_load(read: Any, manager: Any, lora_request: Any) -> Any:
    return _LOADS.load(read, manager, lora_request)


def loads_of_this_process() -> AdapterLoads:
    """Begin to watch vLLM's loads of adapters."""
    _internals.wrap(_internals.get("WorkerLoRAManager"), "_load_adapter", _watched_load)
    return _LOADS


class WorkerAdapters:
    """Answers the scheduler's questions, and revokes an answer once a load has contradicted it.

    For an adapter that is not loaded, the answer is what its path holds now.
    """

    def __init__(self, loads: AdapterLoads | None) -> None:
        self._loads = loads
        self._open: dict[AdapterQuestion, futures.Future[_Identity] | None] = {}
        #: By number: the files that the standing answers describe, and the last such question.
        self._standing: dict[int, tuple[Snapshot | None, int]] = {}
        self._revoked: dict[int, int] = {}
        self._newly_revoked: dict[int, int] = {}
        if loads:
            loads.observers.add(self)

    def ask(self, questions: list[AdapterQuestion]) -> None:
        self._open |= dict.fromkeys(questions)
        for question in questions:
            self._identity(question)

    def note_load(self, number: int, snapshot: Snapshot | None) -> None:
        if number in self._standing and (snapshot is None or snapshot != self._standing[number][0]):
            self._revoke(number)

    def holds(self, question: AdapterQuestion) -> bool:
        """Whether the next forward pass would use the weights that the answer named."""
        number = question.number
        if number in self._standing and not self._resident(question):
            on_disk = snapshot_at(question.path)
            if on_disk is not None and on_disk != self._standing[number][0]:
                return False
        return number in self._standing and question.serial > self._revoked.get(number, 0)

    def news(self) -> tuple[dict[int, AdapterAnswer], dict[int, int]]:
        """Return the answers that are ready by serial, and what has been revoked by number."""
        answers = {}
        for question in list(self._open):
            if (future := self._identity(question)) is None:
                answers[question.serial] = AdapterAnswer("")
            elif future.done():
                identity = _Identity(None) if future.exception() else future.result()
                answers[question.serial] = self._answer(question, identity)
        self._open = {q: future for q, future in self._open.items() if q.serial not in answers}
        revoked, self._newly_revoked = self._newly_revoked, {}
        return answers, revoked

    def close(self) -> None:
        if self._loads:
            self._loads.observers.discard(self)

    def _resident(self, question: AdapterQuestion) -> _Load | None:
        if self._loads is None or question.in_place:
            return None
        return self._loads.resident(question.number)

    def _identity(self, question: AdapterQuestion) -> futures.Future[_Identity] | None:
        if self._loads is None:
            return None
        if load := self._resident(question):
            return load.identity
        if self._open[question] is None:
            self._open[question] = in_background(lambda: _predict(question.path))
        return self._open[question]

    def _answer(self, question: AdapterQuestion, identity: _Identity) -> AdapterAnswer:
        number, snapshot = question.number, identity.snapshot
        if number in self._standing and self._standing[number][0] != snapshot:
            self._revoke(number)
        _, last = self._standing.get(number, (None, 0))
        self._standing[number] = snapshot, max(last, question.serial)
        on_disk = snapshot_at(question.path)
        matches_path = on_disk is not None and on_disk == snapshot
        outdated = on_disk is not None and on_disk != snapshot
        return AdapterAnswer(identity.content, matches_path, outdated)

    def _revoke(self, number: int) -> None:
        _, last = self._standing.pop(number)
        self._revoked[number] = self._newly_revoked[number] = max(
            last, self._revoked.get(number, 0)
        )


def _settled_snapshot(path: str) -> Snapshot | None:
    """Like `snapshot_at`, but only once any further write is sure to change the snapshot."""
    if (snapshot := snapshot_at(path)) is None or not snapshot.files:
        return None
    wait = (max(file.settled_at() for file in snapshot.files) - time.time_ns()) / 1e9
    if 0 < wait <= _LONGEST_CLOCK_TICK:
        time.sleep(wait)
    # A longer wait means coarse times. A file from the future has just another machine's clock.
    coarse = any(not file.changed % 10**9 for file in snapshot.files)
    return None if coarse and wait > _LONGEST_CLOCK_TICK else snapshot


def _predict(path: str) -> _Identity:
    path = _internals.get("get_adapter_absolute_path")(path)
    return _identify(path, _settled_snapshot(path))


def _identify(path: str, snapshot: Snapshot | None) -> _Identity:
    if snapshot is None:
        return _Identity(None)
    try:
        return _Identity(snapshot, hash_files(snapshot.files, SECURE))
    except (UnknownWeights, *UNREADABLE):
        return _Identity(snapshot)


@dataclass
class Inquiry:
    """One question, and what each rank has answered."""

    question: AdapterQuestion
    #: The path as the scheduler saw it when it asked. It decides only when to ask again.
    snapshot: Snapshot | None
    answers: dict[int, AdapterAnswer] = field(default_factory=dict)

    @property
    def is_outdated(self) -> bool:
        return any(answer.outdated for answer in self.answers.values())


class SchedulerAdapters:
    """The scheduler's knowledge of adapters, all of which comes from the workers."""

    def __init__(self, ranks: int) -> None:
        self._ranks = ranks
        self._serial = 0
        self._unsent: list[AdapterQuestion] = []
        self._unanswered: dict[int, Inquiry] = {}
        self._latest: dict[tuple[int, str, bool], Inquiry] = {}
        self._revoked: dict[int, int] = {}
        #: By name and path, which is all that vLLM's own prefix cache knows of an adapter: the
        #: one set of weights that its KV there was made with, or None if there may be several.
        self._local: dict[tuple[str, str], str | None] = {}
        self._names: dict[int, set[tuple[str, str]]] = {}
        self._secret = secrets.token_hex(16)

    @property
    def in_use(self) -> bool:
        return self._serial > 0

    def inquiry(self, earlier: Inquiry | None, lora: Any) -> Inquiry:
        """Return the inquiry that serves a request, and ask the workers if none does."""
        key = lora.lora_int_id, lora.lora_path, lora.load_inplace
        snapshot = snapshot_at(lora.lora_path)
        inquiry = earlier or self._reusable(key)
        if inquiry is None or inquiry.snapshot != snapshot or not self.holds(inquiry.question):
            self._serial += 1
            inquiry = Inquiry(AdapterQuestion(self._serial, *key), snapshot)
            self._latest[key] = self._unanswered[self._serial] = inquiry
            self._unsent.append(inquiry.question)
        return inquiry

    def agreed(self, inquiry: Inquiry) -> str | None:
        """Return the digest that all ranks gave, or None until all have answered.

        If they differ or do not know, the result names weights that no other engine has.
        """
        if len(inquiry.answers) < self._ranks:
            return None
        contents = {answer.content for answer in inquiry.answers.values()}
        if len(contents) == 1 and all(contents):
            return contents.pop()
        number = inquiry.question.number
        # Any load that could change the weights revokes the answer, and so changes this name.
        return f"private:{self._secret}/{number}/{self._revoked.get(number, 0)}"

    def holds(self, question: AdapterQuestion) -> bool:
        return question.serial > self._revoked.get(question.number, 0)

    def note_use(self, lora: Any, content: str | None) -> bool:
        """Note the weights that a request runs with, if they are known.

        Returns whether vLLM's own cache can hold only their KV under the adapter's name and path.
        """
        name = lora.lora_name, lora.lora_path
        self._names.setdefault(lora.lora_int_id, set()).add(name)
        if self._local.setdefault(name, content) != content:
            self._local[name] = None
        return self._local[name] is not None

    def take_questions(self) -> list[AdapterQuestion]:
        questions, self._unsent = self._unsent, []
        return questions

    def update(self, rank: int, report: RankReport) -> None:
        for number, serial in report.revoked.items():
            self._revoked[number] = max(serial, self._revoked.get(number, 0))
            # Requests that were running went on with the new weights.
            self._local.update(dict.fromkeys(self._names.get(number, ())))
        for serial, answer in report.answers.items():
            if inquiry := self._unanswered.get(serial):
                inquiry.answers[rank] = answer
                if len(inquiry.answers) == self._ranks:
                    del self._unanswered[serial]

    def _reusable(self, key: tuple[int, str, bool]) -> Inquiry | None:
        """An earlier answer serves a new request only if no reload could have changed it."""
        inquiry = self._latest.get(key)
        if inquiry is None or inquiry.question in self._unsent:
            return inquiry
        matches = all(answer.matches_path for answer in inquiry.answers.values())
        return inquiry if matches and inquiry.snapshot is not None else None
