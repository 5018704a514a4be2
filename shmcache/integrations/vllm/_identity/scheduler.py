"""The scheduler's side of identity: it decides where each request's KV may be read and written."""

from __future__ import annotations

import dataclasses
import logging
import time
from collections.abc import Sequence

from vllm.config import VllmConfig
from vllm.v1.request import Request

from shmcache import Cache
from shmcache.integrations._common import description
from shmcache.integrations._common.connection import ReconnectingCache
from shmcache.integrations._common.namespaces import EngineNamespaces
from shmcache.integrations.vllm._identity.adapters import SchedulerAdapters
from shmcache.integrations.vllm._identity.messages import (
    IdentityHandshake,
    IdentityQuery,
    IdentityReport,
    LoadedWeights,
    Scope,
    Scopes,
)
from shmcache.integrations.vllm._identity.namespace import Naming
from shmcache.integrations.vllm._options import Options

_ANSWER_SECONDS = 10.0  # After this, a request stops waiting for the workers and runs uncached.
_RECENT_SECONDS = 0.25  # A report that hashing goes on is believed for this long.
_MOST_STEPS_UNREPORTED = 64
_RESET_REASON = "vLLM reset its connector (pause, sleep or reset)"

logger = logging.getLogger(f"vllm.{__name__}")  # vLLM's logger is the one with a handler.


class SchedulerIdentity:
    """Chooses the engine's namespaces from what its workers report, and each request's scopes.

    `any_tensor_parallel` says that chunks do not depend on the tensor-parallel size.
    """

    def __init__(
        self,
        config: VllmConfig,
        options: Options,
        handshakes: Sequence[IdentityHandshake],
        *,
        chunk_tokens: int,
        any_tensor_parallel: bool = False,
    ) -> None:
        self._config, self._clear_on_reset = config, options.clear_on_reset
        self._naming = Naming(config, options, handshakes, chunk_tokens, any_tensor_parallel)
        self._obstacle = max(handshake.reuse_obstacle for handshake in handshakes)
        self._adapters = SchedulerAdapters(len(handshakes))
        #: The number of the step that is being planned, or was planned last.
        self.step = 0
        self._resets = self._check_after_reset = 0
        self._waiting: dict[str, tuple[int, float]] = {}  # The step and time at which each began.

        # What each rank has last said.
        self._weights = [handshake.weights for handshake in handshakes]
        self._reported_steps = [0] * len(handshakes)
        self._checked = [(0, "")] * len(handshakes)
        self._reloaded = [False] * len(handshakes)
        self._reported_at = 0.0

        self._state: object = None
        shares = not self._obstacle and not any(w and w.problem for w in self._weights)
        self._namespaces = EngineNamespaces(
            options.pool,
            "vllm scheduler",
            released=self._naming.released() if shares else None,
            read_released=self._naming.may_read_released(),
            size=options.size,
            logger=logger,
        )
        self.pool = self._namespaces.pool
        self._choose_namespace()

    @property
    def namespace(self) -> str | None:
        """The namespace that is being written, if there is one yet."""
        return next((connection.namespace for connection in self._namespaces.readable()), None)

    @property
    def namespaces(self) -> tuple[str, ...]:
        return self._namespaces.names

    def scopes(self, request: Request, local_tokens: int) -> Scopes | None:
        """Return where a request's KV lies, or None if the workers have to be asked first."""
        if self._obstacle:
            return Scopes()
        self._check_after_reset = 0 if self._clear_on_reset else self._resets
        if request.lora_request is not None:
            return self._adapter_scopes(request, local_tokens)
        if self._waits(request.request_id, self._is_checking()):
            return None
        read = self._readable(request)
        return Scopes(read, read[0] if read else None)

    def connection(self, scope: Scope) -> ReconnectingCache | None:
        """Return None if the engine has left the scope's namespace, or has yet to clear it."""
        return self._namespaces.connection(scope.namespace)

    def cache(self, scope: Scope) -> Cache | None:
        connection = self.connection(scope)
        return connection.cache() if connection else None

    def query(self) -> IdentityQuery:
        self.step += 1
        wants_report = self._adapters.in_use or self._is_hashing() or self._is_checking()
        questions = self._adapters.take_questions()
        return IdentityQuery(self.step, wants_report, self._check_after_reset, questions)

    def update(self, report: IdentityReport | None) -> None:
        if report is None:
            return
        self._reported_at = time.monotonic()
        for rank, news in report.ranks.items():
            self._reported_steps[rank], self._weights[rank] = news.step, news.weights
            self._checked[rank], self._reloaded[rank] = news.checked, news.reloaded
            self._adapters.update(rank, news)
        self._choose_namespace()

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

    def forget(self, request_id: str) -> None:
        self._waiting.pop(request_id, None)
        self._adapters.forget(request_id)

    def reset(self) -> bool:
        """Clear the namespaces, or else have the weights checked before the next load or save.

        Returns False if the clear failed. Nothing is then read or stored until a retry works.
        """
        self._resets += 1
        self._waiting.clear()
        return not self._clear_on_reset or self._namespaces.clear(_RESET_REASON)

    def close(self) -> None:
        self._namespaces.close()

    def _readable(self, request: Request) -> tuple[Scope, ...]:
        if self._is_checking() or any(self._reloaded) or not self._keys_can_name(request):
            return ()
        earlier = self._namespaces.released_connection
        return tuple(
            Scope(str(connection.namespace), released=connection is earlier, resets=self._resets)
            for connection in self._namespaces.readable()
        )

    def _adapter_scopes(self, request: Request, local_tokens: int) -> Scopes | None:
        lora, adapters = request.lora_request, self._adapters
        inquiry = adapters.inquiry(request.request_id, lora)
        answer = adapters.agreed(inquiry)
        blocked = answer is None or self._is_checking() or adapters.would_evict(lora)
        if self._waits(request.request_id, blocked):
            return None
        local_hit_is_right = adapters.note_use(lora, answer.content if answer else None)
        if answer is None:
            return Scopes()
        if answer.content.startswith("private:"):
            self._warn_of_adapter(lora.lora_name)
        scopes = tuple(
            dataclasses.replace(scope, adapter=name, question=inquiry.question)
            for scope in self._readable(request)
            if (name := self._naming.adapter(lora, answer, is_released=scope.released))
        )
        writes = scopes and (local_hit_is_right or not local_tokens)
        read = scopes if adapters.may_load(request, inquiry) else ()
        return Scopes(read, scopes[0] if writes else None)

    def _is_hashing(self) -> bool:
        return None in self._weights

    def _is_checking(self) -> bool:
        return any(reset < self._check_after_reset for reset, _ in self._checked)

    def _waits(self, request_id: str, blocked: bool) -> bool:
        """Whether a request should wait for another report."""
        now = time.monotonic()
        step, since = self._waiting.get(request_id, (self.step, now))
        # Workers report only in a step, so an idle engine does not know that the hash has ended.
        may_have_hashed = (
            self._is_hashing()
            and now > self._reported_at + _RECENT_SECONDS
            and min(self._reported_steps) <= step
        )
        if not (blocked or may_have_hashed):
            self._waiting.pop(request_id, None)
            return False
        self._waiting[request_id] = step, since
        return now < since + _ANSWER_SECONDS

    def _keys_can_name(self, request: Request) -> bool:
        if request.resumable:  # A streaming session takes tokens back.
            return False
        media = self._config.model_config.multimodal_config
        # With neither cache, vLLM names an image by a counter and not by its content.
        by_content = not media or media.mm_processor_cache_gb
        return bool(
            not request.mm_features or by_content or self._config.cache_config.enable_prefix_caching
        )

    def _choose_namespace(self) -> None:
        changes = [change for _, change in self._checked]
        state = list(self._weights), changes, any(self._reloaded)
        if state == self._state:
            return
        self._state = state
        weights = _common_weights(self._weights)
        if self._obstacle:
            warning = (
                f"this engine runs uncached, because vLLM cannot reuse KV with {self._obstacle}"
            )
        elif any(self._reloaded):
            remedy = "restart it" if self._clear_on_reset else "reset its connector or restart it"
            warning = f"this engine runs uncached, because its weights were reloaded; {remedy}"
        elif any(changes):
            warning = description.private_warning("its weights have changed since it started")
        elif weights and weights.problem:
            warning = description.private_warning(weights.problem)
        else:
            shared = weights and self._naming.shared(weights)
            self._namespaces.use(shared, warning="" if shared else description.HASHING)
            return
        logger.warning("shmcache: %s", warning)
        self._namespaces.use(self._naming.private(changes), warning=warning, alone=True)

    def _warn_of_adapter(self, name: str) -> None:
        warning = (
            f"an engine does not share the KV of the adapter {name[:60]}, because its files "
            "changed while the workers read them; load it again"
        )
        if self._namespaces.warn(warning):
            logger.warning("shmcache: %s", warning)


def _common_weights(ranks: Sequence[LoadedWeights | None]) -> LoadedWeights | None:
    """Return the weights that all ranks have, or None while any of them is still hashing."""
    known = [weights for weights in ranks if weights]
    if problem := max((weights.problem for weights in known), default=""):
        return LoadedWeights(problem=problem)
    if len({weights.contents for weights in known}) > 1:
        return LoadedWeights(problem="its ranks have loaded different weights")
    return known[0] if len(known) == len(ranks) else None
