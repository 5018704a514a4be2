"""The scheduler's knowledge of LoRA adapters, all of which comes from the workers."""

from __future__ import annotations

import secrets
from dataclasses import dataclass, field
from typing import Any

from vllm.v1.request import RequestStatus

from shmcache.integrations._common.files import Snapshot
from shmcache.integrations.vllm._identity.adapter_loads import snapshot_at
from shmcache.integrations.vllm._identity.messages import AdapterAnswer, AdapterQuestion, RankReport


@dataclass
class Inquiry:
    """One question, and what each rank has answered."""

    question: AdapterQuestion
    #: The path as the scheduler saw it when it asked. It decides only when to ask again.
    snapshot: Snapshot | None
    answers: dict[int, AdapterAnswer] = field(default_factory=dict)


class SchedulerAdapters:
    def __init__(self, ranks: int) -> None:
        self._ranks = ranks
        self._serial = 0
        self._unsent: list[AdapterQuestion] = []
        self._unanswered: dict[int, Inquiry] = {}
        self._latest: dict[tuple[int, str, bool], Inquiry] = {}
        self._by_request: dict[str, Inquiry] = {}
        self._at_risk: dict[str, Any] = {}
        self._revoked: dict[int, int] = {}
        #: By name and path, which is all that vLLM's own prefix cache knows of an adapter: the
        #: one set of weights that its KV there was made with, or None if there may be several.
        self._local: dict[tuple[str, str], str | None] = {}
        self._names: dict[int, set[tuple[str, str]]] = {}
        self._secret = secrets.token_hex(16)

    @property
    def in_use(self) -> bool:
        return self._serial > 0

    def inquiry(self, request_id: str, lora: Any) -> Inquiry:
        """Return the inquiry that serves a request, and ask the workers if none does."""
        key = lora.lora_int_id, lora.lora_path, lora.load_inplace
        snapshot = snapshot_at(lora.lora_path)
        inquiry = self._by_request.get(request_id) or self._reusable(key)
        if inquiry is None or inquiry.snapshot != snapshot or not self.holds(inquiry.question):
            self._serial += 1
            inquiry = Inquiry(AdapterQuestion(self._serial, *key), snapshot)
            self._latest[key] = self._unanswered[self._serial] = inquiry
            self._unsent.append(inquiry.question)
        self._by_request[request_id] = inquiry
        return inquiry

    def agreed(self, inquiry: Inquiry) -> AdapterAnswer | None:
        """Return the ranks' common answer, or None until all have answered.

        If they differ or do not know, the answer names weights that no other engine has.
        """
        if len(inquiry.answers) < self._ranks:
            return None
        contents, released, _, _ = map(set, zip(*inquiry.answers.values(), strict=True))
        if len(contents) == 1 and all(contents):
            return AdapterAnswer(contents.pop(), released.pop() if len(released) == 1 else "")
        number = inquiry.question.number
        # Any load that could change the weights revokes the answer, and so changes this name.
        return AdapterAnswer(f"private:{self._secret}/{number}/{self._revoked.get(number, 0)}")

    def may_load(self, request: Any, inquiry: Inquiry) -> bool:
        """Whether the workers will still have these weights when the request's load has ended.

        If the path holds other weights by now, that is so only while no other adapter can evict
        them. A request that is allowed to load therefore makes those of other adapters wait.
        """
        if not any(answer.outdated for answer in inquiry.answers.values()):
            return True
        number = inquiry.question.number
        if any(other.question.number != number for other in self._by_request.values()):
            return False
        self._at_risk[request.request_id] = request
        return True

    def would_evict(self, lora: Any) -> bool:
        """Whether a request with this adapter has to wait for one that `may_load` allowed."""
        return any(
            request.lora_request.lora_int_id != lora.lora_int_id
            and request.num_computed_tokens
            and request.status != RequestStatus.RUNNING
            for request in self._at_risk.values()
        )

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

    def forget(self, request_id: str) -> None:
        self._by_request.pop(request_id, None)
        self._at_risk.pop(request_id, None)

    def _reusable(self, key: tuple[int, str, bool]) -> Inquiry | None:
        """An earlier answer serves a new request only if no reload could have changed it."""
        inquiry = self._latest.get(key)
        if inquiry is None or inquiry.question in self._unsent:
            return inquiry
        matches = all(answer.matches_path for answer in inquiry.answers.values())
        return inquiry if matches and inquiry.snapshot is not None else None
