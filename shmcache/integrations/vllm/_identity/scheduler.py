"""The scheduler's side of identity: it decides where each request's KV may be read and written."""

from __future__ import annotations

import enum
import logging
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from vllm.config import VllmConfig
from vllm.v1.request import Request

from shmcache._pool.remarks import WARNING
from shmcache.integrations._common.connection import Connection, Namespace
from shmcache.integrations._common.weights import private_warning
from shmcache.integrations.vllm._identity.adapters import Inquiry, SchedulerAdapters
from shmcache.integrations.vllm._identity.fields import Naming
from shmcache.integrations.vllm._messages import (
    IdentityQuery,
    LoadedWeights,
    RankReport,
    Ranks,
    Scope,
)
from shmcache.integrations.vllm._options import Options

_ANSWER_SECONDS = 10.0  # After this, a request stops waiting for the workers and runs uncached.
_RECENT_SECONDS = 0.25  # A report that hashing goes on is believed for this long.
_MOST_STEPS_UNREPORTED = 64
_RESET_REASON = "vLLM reset its connector (pause, sleep or reset)"

logger = logging.getLogger(f"vllm.{__name__}")  # vLLM's logger is the one with a handler.


class Access(enum.Flag):
    """What a request may do with the pool."""

    NONE = 0
    LOAD = enum.auto()
    SAVE = enum.auto()
    #: The workers have to be asked first, so the request waits.
    PENDING = enum.auto()


@dataclass
class RequestIdentity:
    #: The step and the time at which the request began to wait for the workers.
    waiting_since: tuple[int, float] | None = None
    #: The question that names its adapter's weights.
    inquiry: Inquiry | None = None
    #: Whether it may load KV of an adapter that an eviction would replace with other weights.
    needs_adapter_kept: bool = False


class SchedulerIdentity:
    """Chooses the engine's namespace from what its workers report, and each request's scope."""

    def __init__(self, config: VllmConfig, options: Options, ranks: Ranks, chunk: int) -> None:
        self._config, self._clear_on_reset = config, options.clear_on_reset
        self._naming, count = Naming(config, options, ranks, chunk), len(ranks.handshakes)
        self._adapters = SchedulerAdapters(count)
        #: The number of the step that is being planned, or was planned last.
        self.step = 0
        self._resets = self._check_after_reset = 0

        # What each rank has last said.
        self._weights = [handshake.weights for handshake in ranks.handshakes]
        self._reported_steps = [0] * count
        self._checked = [(0, "")] * count
        self._reloaded = [False] * count
        self._reported_at = 0.0

        self._state = self._reported_state()
        self._namespace = self._choose_namespace()
        self.connection = Connection(
            options.pool, "vllm scheduler", self._namespace, size=options.size, logger=logger
        )

    def resolve(
        self,
        request: Request,
        own: RequestIdentity,
        local_tokens: int,
        others: Iterable[RequestIdentity],
        loading: Iterable[RequestIdentity],
    ) -> tuple[Access, Scope | None]:
        """What a request may do, and where. `loading` are those of the `others` that load now."""
        self._check_after_reset = 0 if self._clear_on_reset else self._resets
        if (lora := request.lora_request) is None:
            if self._waits(own, self._is_checking()):
                return Access.PENDING, None
            scope = self._scope(request)
            return Access.LOAD | Access.SAVE if scope else Access.NONE, scope

        adapters, number = self._adapters, lora.lora_int_id
        own.inquiry = inquiry = adapters.inquiry(own.inquiry, lora)
        content = adapters.agreed(inquiry)
        would_evict = any(it.needs_adapter_kept and _has_other(it, number) for it in loading)
        if self._waits(own, content is None or self._is_checking() or would_evict):
            return Access.PENDING, None
        local_hit_is_right = adapters.note_use(lora, content)
        if content is None or (scope := self._scope(request)) is None:
            return Access.NONE, None
        if content.startswith("private:"):
            self._warn_of_adapter(lora.lora_name)
        access = Access.SAVE if local_hit_is_right or not local_tokens else Access.NONE
        # If the path holds other weights by now, the workers keep these only while no other
        # adapter evicts them. So a request that loads their KV makes those of other adapters wait.
        if not inquiry.is_outdated or not any(_has_other(it, number) for it in others):
            access, own.needs_adapter_kept = access | Access.LOAD, inquiry.is_outdated
        adapter = self._naming.adapter(lora, content)
        return access, scope._replace(adapter=adapter, question=inquiry.question)

    def query(self) -> IdentityQuery:
        self.step += 1
        wants_report = self._adapters.in_use or self._is_hashing() or self._is_checking()
        questions = self._adapters.take_questions()
        return IdentityQuery(self.step, wants_report, self._check_after_reset, questions)

    def update(self, reports: Sequence[tuple[int, RankReport]]) -> None:
        for rank, news in reports:
            self._reported_at = time.monotonic()
            self._reported_steps[rank], self._weights[rank] = news.step, news.weights
            self._checked[rank], self._reloaded[rank] = news.checked, news.reloaded
            self._adapters.update(rank, news)
        if reports and (state := self._reported_state()) != self._state:
            self._state, self._namespace = state, self._choose_namespace()
            self.connection.use(self._namespace)

    def may_save(self, scope: Scope, step: int) -> bool | None:
        """Whether KV that was computed up to `step` may be saved, or None if that is not known yet.

        One rank may read a changed adapter in any step, and its output reaches the others' KV.
        So an adapter's KV is saved only once every rank has reported that step.
        """
        if scope.resets != self._resets or any(self._reloaded):
            return False
        if scope.question is None:
            return True
        if not self._adapters.holds(scope.question):
            return False
        if min(self._reported_steps) >= step:
            return True
        return None if self.step - step < _MOST_STEPS_UNREPORTED else False

    def reset(self) -> bool:
        """Clear the namespace, or else have the weights checked before the next load or save.

        Returns False if the clear failed. Nothing is then read or stored until a retry works.
        """
        self._resets += 1
        return not self._clear_on_reset or self.connection.clear(_RESET_REASON)

    def _scope(self, request: Request) -> Scope | None:
        if self._namespace is None or self._is_checking() or any(self._reloaded):
            return None
        return Scope(self._namespace.name, resets=self._resets) if self._has_keys(request) else None

    def _has_keys(self, request: Request) -> bool:
        if request.resumable:  # A streaming session takes tokens back.
            return False
        media = self._config.model_config.multimodal_config
        # With neither cache, vLLM names an image by a counter and not by its content.
        by_content = not media or media.mm_processor_cache_gb
        return bool(
            not request.mm_features or by_content or self._config.cache_config.enable_prefix_caching
        )

    def _is_hashing(self) -> bool:
        return None in self._weights

    def _is_checking(self) -> bool:
        return any(reset < self._check_after_reset for reset, _ in self._checked)

    def _waits(self, own: RequestIdentity, blocked: bool) -> bool:
        """Whether a request should wait for another report."""
        now = time.monotonic()
        step, since = own.waiting_since or (self.step, now)
        # Workers report only in a step, so an idle engine does not know that the hash has ended.
        may_have_hashed = (
            self._is_hashing()
            and now > self._reported_at + _RECENT_SECONDS
            and min(self._reported_steps) <= step
        )
        own.waiting_since = (step, since) if blocked or may_have_hashed else None
        return own.waiting_since is not None and now < since + _ANSWER_SECONDS

    def _reported_state(self) -> object:
        return list(self._weights), [change for _, change in self._checked], any(self._reloaded)

    def _choose_namespace(self) -> Namespace | None:
        changes = [change for _, change in self._checked]
        weights = _common_weights(self._weights)
        if any(self._reloaded):
            remedy = "restart it" if self._clear_on_reset else "reset its connector or restart it"
            warning = f"this engine runs uncached, because its weights were reloaded; {remedy}"
        elif any(changes):
            warning = private_warning("its weights have changed since it started")
        elif weights and weights.problem:
            warning = private_warning(weights.problem)
        else:
            return weights and self._naming.shared(weights)
        return _with_warning(self._naming.private(changes), warning)

    def _warn_of_adapter(self, name: str) -> None:
        if self._namespace and WARNING not in self._namespace.fields:
            warning = (
                f"an engine does not share the KV of the adapter {name[:60]}, because its files "
                "changed while the workers read them; load it again"
            )
            self._namespace = _with_warning(self._namespace, warning)
            self.connection.use(self._namespace)


def _has_other(request: RequestIdentity, adapter_number: int) -> bool:
    return request.inquiry is not None and request.inquiry.question.number != adapter_number


def _with_warning(namespace: Namespace, warning: str) -> Namespace:
    """Log a warning, and have `stats` and `doctor` show it."""
    logger.warning("shmcache: %s", warning)
    return Namespace(namespace.name, {WARNING: warning, **namespace.fields})


def _common_weights(ranks: Sequence[LoadedWeights | None]) -> LoadedWeights | None:
    """Return the weights that all ranks have, or None while any of them is still hashing."""
    known = [weights for weights in ranks if weights]
    if problem := max((weights.problem for weights in known), default=""):
        return LoadedWeights(problem=problem)
    if len({weights.contents for weights in known}) > 1:
        return LoadedWeights(problem="its ranks have loaded different weights")
    return known[0] if len(known) == len(ranks) else None
