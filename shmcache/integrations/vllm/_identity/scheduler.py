"""The scheduler's side of identity: it decides where each request's KV may be read and written.

The weights may change between any two steps, with no word to a connector. So the workers check:

1. They take a sample of the weights in each step that admits a request, loads or saves. A job runs
   only if the samples so far have matched. With several ranks, a save waits for all their samples.
2. A request that arrives at an idle engine waits for a sample, since trainers update idle engines.
3. After a sample that differs, a call that loads weights, or a reset, they take a checksum. That
   names the weights in the keys, so engines with the same weights share.
"""

from __future__ import annotations

import enum
import logging
import math
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from vllm.config import VllmConfig
from vllm.v1.request import Request

from shmcache._pool.remarks import WARNING
from shmcache.integrations._common.connection import Connection, Namespace
from shmcache.integrations._common.settings import digest
from shmcache.integrations._common.weights import private_warning
from shmcache.integrations.vllm._identity.adapters import Inquiry, SchedulerAdapters
from shmcache.integrations.vllm._identity.fields import Naming
from shmcache.integrations.vllm._internals import reads_no_cache
from shmcache.integrations.vllm._messages import (
    IdentityQuery,
    LoadedWeights,
    RankReport,
    Ranks,
    Scope,
    WeightsStatus,
)
from shmcache.integrations.vllm._options import Options

_ANSWER_SECONDS = 10.0  # After this, a request stops waiting for the workers and runs uncached.
_RECENT_SECONDS = 0.25  # A report that hashing goes on is believed for this long.
#: Checksums may take this share of the engine's time, and may draw on so many earlier seconds.
_CHECKSUM_SHARE, _CHECKSUM_CREDIT_SECONDS = 0.1, 60.0
_RETRY_SECONDS = 30.0  # After a checksum has failed, requests run uncached for this long.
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
        self.generation = 0
        #: How many checksums have been asked for, and from what time on another may be.
        self._checksums, self._next_checksum_at = 0, -math.inf
        self._checksum_is_due = self._has_changed = False
        #: The last step with a sample, and the step that requests need to see verified.
        self._sampled_step, self._unverified_step = 0, 1
        self._wants_check = False

        # What each rank has last said.
        self._files = [handshake.weights for handshake in ranks.handshakes]
        self._statuses = [WeightsStatus()] * count
        self._reported_steps = [0] * count
        self._reported_at = 0.0

        #: The checksum of all ranks' weights, or "" while they are those of start-up.
        self._update = ""
        self._named = self._files.copy(), False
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
        if (lora := request.lora_request) is None:
            if self._waits(request, own, self._awaits_check()):
                return Access.PENDING, None
            scope = self._scope(request)
            return Access.LOAD | Access.SAVE if scope else Access.NONE, scope

        adapters, number = self._adapters, lora.lora_int_id
        own.inquiry = inquiry = adapters.inquiry(own.inquiry, lora)
        content = adapters.agreed(inquiry)
        would_evict = any(it.needs_adapter_kept and _has_other(it, number) for it in loading)
        if self._waits(request, own, content is None or self._awaits_check() or would_evict):
            return Access.PENDING, None
        local_hit_is_right = adapters.note_use(lora, content)
        if content is None or (scope := self._scope(request)) is None:
            return Access.NONE, None
        if content.startswith("private:"):
            self._warn_of_adapter(lora.lora_name)
        builds_on_own_caches = local_tokens or request.mm_features
        access = Access.SAVE if local_hit_is_right or not builds_on_own_caches else Access.NONE
        # If the path holds other weights by now, the workers keep these only while no other
        # adapter evicts them. So a request that loads their KV makes those of other adapters wait.
        if not inquiry.is_outdated or not any(_has_other(it, number) for it in others):
            access, own.needs_adapter_kept = access | Access.LOAD, inquiry.is_outdated
        variant = self._naming.adapter(lora, content) + scope.variant
        return access, scope._replace(variant=variant, question=inquiry.question)

    @property
    def has_ever_changed(self) -> bool:
        return any(status.changes for status in self._statuses)

    @property
    def variant(self) -> str:
        """That of a request with no adapter."""
        return self._update and f"@{self._update}"

    def doubt_weights(self, *, thoroughly: bool) -> None:
        """Have the weights sampled, or `thoroughly` summed, before the next request's lookup."""
        self._unverified_step = self.step + 1
        self._checksum_is_due |= thoroughly

    def check_weights(self) -> None:
        """Have the workers check their weights in the next step, in whichever way is due."""
        self._wants_check = True

    def begin_step(self) -> None:
        self.step += 1

    def may_save(self, scope: Scope, step: int, age: float) -> bool | None:
        """Whether KV that was computed up to `step` may be saved, or None if that is not known yet.

        One rank may have other weights or another adapter in any step, and its output reaches the
        others' KV. A single rank needs no round trip for its weights, since it checks by itself.
        """
        if scope.generation != self.generation:
            return False
        if scope.question is not None and not self._adapters.holds(scope.question):
            return False
        self._wants_check |= step > self._sampled_step
        if (scope.question is None and len(self._statuses) == 1) or self._verified_step() >= step:
            return True
        return None if age < _ANSWER_SECONDS else False

    def query(self, *, computes: bool) -> IdentityQuery:
        """What to ask of the workers in the step that is being planned."""
        checks, self._wants_check = self._wants_check, False
        if checks and self._needs_checksum() and time.monotonic() >= self._next_checksum_at:
            self._checksums, self._checksum_is_due = self._checksums + 1, False
        self._sampled_step = self.step if checks else self._sampled_step
        is_open = self._verified_step() < self._sampled_step and not self._needs_checksum()
        return IdentityQuery(
            self.step,
            self.generation,
            wants_report=is_open or self._adapters.in_use or self.is_hashing(),
            sample=checks,
            is_awaited=not computes and self._verified_step() < self._unverified_step,
            checksums=self._checksums,
            adapters=self._adapters.take_questions(),
        )

    def update(self, reports: Sequence[tuple[int, RankReport]]) -> bool:
        """Take in the workers' reports. True if they have just named weights that had changed."""
        for rank, news in reports:
            self._reported_at, earlier = time.monotonic(), self._statuses[rank]
            self._reported_steps[rank], self._files[rank] = news.step, news.files
            self._statuses[rank] = news.status
            self._adapters.update(rank, news)
            if news.status.changes != earlier.changes:
                self.generation, self._has_changed = self.generation + 1, True
            if news.status.checksums != earlier.checksums:
                self._charge_checksum(rank, news.status.seconds)
        if not reports or not self._knows_weights():
            return False
        has_changed, self._has_changed = self._has_changed, False
        if has_changed:
            is_original = all(status.is_original for status in self._statuses)
            self._update = "" if is_original else digest([it.checksum for it in self._statuses])
            now = f"the checksum {self._update}" if self._update else "those of its start"
            logger.info("shmcache: the engine's weights were updated, and are now %s", now)
        if (named := (self._files.copy(), bool(self._update))) != self._named:
            self._named, self._namespace = named, self._choose_namespace()
            self.connection.use(self._namespace)
        return has_changed

    def reset(self) -> bool:
        """Void every scope so far, and clear the namespace if the user has asked for that.

        Returns False if the clear failed. Nothing is then read or stored until a retry works.
        """
        self.generation += 1
        self.doubt_weights(thoroughly=True)
        return not self._clear_on_reset or self.connection.clear(_RESET_REASON)

    def _charge_checksum(self, rank: int, seconds: float | None) -> None:
        """Put off the next checksum. The ranks take theirs together, so only one is charged."""
        now, earliest = time.monotonic(), self._next_checksum_at
        if seconds is None:
            self._next_checksum_at = max(earliest, now + _RETRY_SECONDS)
        elif rank == 0:
            start = max(earliest, now - _CHECKSUM_CREDIT_SECONDS)
            self._next_checksum_at = start + seconds / _CHECKSUM_SHARE

    def _verified_step(self) -> int:
        return min(status.verified_step for status in self._statuses)

    def _needs_checksum(self) -> bool:
        """Whether one is due that has not been asked for."""
        doubted = (not it.checksum and it.checksums == self._checksums for it in self._statuses)
        return self._checksum_is_due or any(doubted)

    def _knows_weights(self) -> bool:
        known = (it.checksum and it.checksums == self._checksums for it in self._statuses)
        return not self._checksum_is_due and all(known)

    def _awaits_check(self) -> bool:
        """Weights that change too often for checksums leave a request uncached, with no wait."""
        is_barred = self._needs_checksum() and time.monotonic() < self._next_checksum_at
        is_checked = self._knows_weights() and self._verified_step() >= self._unverified_step
        return not is_barred and not is_checked

    def _scope(self, request: Request) -> Scope | None:
        if self._namespace is None or not self._knows_weights() or not self._has_keys(request):
            return None
        return Scope(self._namespace.name, self.variant, self.generation)

    def _has_keys(self, request: Request) -> bool:
        if request.resumable:  # A streaming session takes tokens back.
            return False
        media = self._config.model_config.multimodal_config
        # With neither cache, vLLM names an image by a counter and not by its content.
        by_content = not media or media.mm_processor_cache_gb
        return bool(
            not request.mm_features or by_content or self._config.cache_config.enable_prefix_caching
        )

    def is_hashing(self) -> bool:
        return None in self._files and not self._update

    def _waits(self, request: Request, own: RequestIdentity, blocked: bool) -> bool:
        """Whether a request should wait for another report."""
        if reads_no_cache(request):
            return False  # vLLM admits such a request whatever a connector answers.
        now = time.monotonic()
        step, since = own.waiting_since or (self.step, now)
        # Workers report only in a step, so an idle engine does not know that the hash has ended.
        may_have_hashed = (
            self.is_hashing()
            and now > self._reported_at + _RECENT_SECONDS
            and min(self._reported_steps) <= step
        )
        own.waiting_since = (step, since) if blocked or may_have_hashed else None
        return own.waiting_since is not None and now < since + _ANSWER_SECONDS

    def _choose_namespace(self) -> Namespace | None:
        if self._update:
            return self._naming.updated()
        if (files := _common_files(self._files)) is None:
            return None
        if files.problem:
            return _with_warning(self._naming.private(), private_warning(files.problem))
        return self._naming.shared(files)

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


def _common_files(ranks: Sequence[LoadedWeights | None]) -> LoadedWeights | None:
    """Return the files that all ranks have loaded, or None while any of them is still hashing."""
    known = [weights for weights in ranks if weights]
    if problem := max((weights.problem for weights in known), default=""):
        return LoadedWeights(problem=problem)
    if len({weights.contents for weights in known}) > 1:
        return LoadedWeights(problem="its ranks have loaded different weights")
    return known[0] if len(known) == len(ranks) else None
