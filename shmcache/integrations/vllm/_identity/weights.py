"""A worker's side of identity: which weights it loaded, and whether it still has them."""

from __future__ import annotations

import secrets
import time
from collections import deque
from collections.abc import Mapping
from typing import Any

from vllm.config import VllmConfig

from shmcache.integrations._common.connection import known_copies
from shmcache.integrations._common.files import UnknownWeights
from shmcache.integrations._common.live_weights import LiveWeights, Sample
from shmcache.integrations._common.weights import Weights, identify_weights, named_weights
from shmcache.integrations.vllm import _internals
from shmcache.integrations.vllm._identity.adapters import WorkerAdapters, loads_of_this_process
from shmcache.integrations.vllm._identity.fields import draft_model, source_of
from shmcache.integrations.vllm._messages import (
    IdentityQuery,
    LoadedWeights,
    RankReport,
    Scope,
    WeightsStatus,
)
from shmcache.integrations.vllm._metrics import log_failure
from shmcache.integrations.vllm._options import Options


class WorkerIdentity:
    """The identity of one worker's weights. Only the engine's own thread may call it.

    Raises `Uncached` if the weights cannot be watched.
    """

    def __init__(self, config: VllmConfig, options: Options) -> None:
        if config.offload_config.prefetch.offload_group_size:
            raise _internals.Uncached(
                "it streams its weights to the GPU, where none can be checked"
            )
        known = {} if options.weights_id else known_copies(options.pool)
        self._files = [_identify(config, options, config.model_config, config.load_config, known)]
        if draft := draft_model(config):
            load = config.speculative_config.draft_load_config or config.load_config
            self._files.append(_identify(config, options, draft, load, known))
        self._adapters = WorkerAdapters(loads_of_this_process() if config.lora_config else None)

        parallel = config.parallel_config
        #: Whether other engines hold some of the experts that this one's KV passes through.
        self._shares_experts = bool(parallel.is_moe_model) and parallel.data_parallel_size > 1
        models = _internals.models_of(config)
        _internals.count_weight_loads(models)
        self._loads_seen = _internals.weight_loads()
        self._live = LiveWeights(
            models,
            _internals.hidden_weights,
            lambda module: parallel.enable_eplb and _internals.holds_experts(module),
        )
        try:
            self._original = self._own_checksum = self._live.checksum()
        except Exception as error:
            raise _internals.Uncached(f"its weights cannot be checked ({error})") from error
        self._status = self._reported = WeightsStatus(self._original, is_original=True)
        self._query, self._is_starting = IdentityQuery(), True
        #: The samples whose outcome is not in `_status` yet, each with its step.
        self._samples: deque[tuple[int, Sample]] = deque()
        #: Jobs of this generation or an earlier one were planned for other weights.
        self._void_generation = -1

    def end_start_up(self) -> None:
        """vLLM has warmed the model up, in which some kernels rearrange their weights.

        Only the first call counts. vLLM repeats its handshake on waking, perhaps after an update.
        """
        was_starting, self._is_starting = self._is_starting, False
        is_untouched = was_starting and _internals.weight_loads() == self._loads_seen
        if is_untouched and not self._live.sample().matches():
            self._original = self._own_checksum = self._live.checksum()
            self._status = self._reported = WeightsStatus(self._original, is_original=True)

    def loaded(self, *, at_start_up: bool = False) -> LoadedWeights | None:
        """Return the identity of the files, or None while they are being hashed."""
        contents = []
        for part in self._files:
            try:
                content = part.content(part.start_up_wait() if at_start_up else 0.0)
            except UnknownWeights as reason:
                return LoadedWeights(problem=str(reason))
            if content is None:
                return None
            contents.append(content)
        return LoadedWeights(tuple(contents), tuple(part.copy for part in self._files))

    def begin_step(self, query: IdentityQuery, *, is_awake: bool) -> None:
        """Answer the scheduler's query. In a sleeping engine, the weights may have no memory."""
        self._query = query
        if query.adapters:
            self._adapters.ask(query.adapters)
        if _internals.weight_loads() != self._loads_seen:
            self._note_change()
        if not is_awake:
            return
        try:
            if query.checksums > self._status.checksums:
                self._take_checksum()
            elif query.sample and self._status.checksum:
                self._samples.append((query.step, self._live.sample()))
            self._collect_samples(wait=query.is_awaited)
        except Exception:  # Weights that cannot be read are not known to be unchanged.
            log_failure("a check of the weights")
            self._note_change()
            self._status = self._status._replace(checksums=query.checksums, seconds=None)

    def allows(self, scope: Scope) -> bool:
        """Whether the weights are those that a job was planned for, but for `pending_samples`."""
        if not self._status.checksum or scope.generation <= self._void_generation:
            return False
        return scope.question is None or self._adapters.holds(scope.question)

    def pending_samples(self) -> list[Sample]:
        """A job that is allowed may begin once all of these match."""
        return [sample for _, sample in self._samples]

    def report(self) -> RankReport | None:
        self._collect_samples(wait=False)
        answers, revoked = self._adapters.news()
        if not (self._query.wants_report or answers or revoked or self._has_news()):
            return None
        self._reported = self._status
        return RankReport(self._query.step, self.loaded(), self._status, answers, revoked)

    def finish_samples(self) -> None:
        """Wait until no kernel of ours reads the weights."""
        self._collect_samples(wait=True)

    def close(self) -> None:
        self.finish_samples()
        self._adapters.close()
        self._live = LiveWeights(())  # This lets the model go.

    def _has_news(self) -> bool:
        return self._status._replace(verified_step=0) != self._reported._replace(verified_step=0)

    def _collect_samples(self, *, wait: bool) -> None:
        while self._samples and (wait or self._samples[0][1].is_ready()):
            step, sample = self._samples.popleft()
            if not sample.matches():
                self._note_change()
            elif self._status.checksum:
                self._status = self._status._replace(verified_step=step)

    def _note_change(self) -> None:
        if self._status.checksum:
            self._void_generation = self._query.generation
            self._status = self._status._replace(checksum="", changes=self._status.changes + 1)

    def _take_checksum(self) -> None:
        self._collect_samples(wait=True)
        began, loads = time.perf_counter(), _internals.weight_loads()
        checksum = self._live.checksum()
        if self._shares_experts and checksum == self._own_checksum:
            # An update that left these weights alone may have changed another engine's experts.
            is_touched = not self._status.checksum
            name = secrets.token_hex(16) if is_touched else self._status.checksum
        else:
            name = checksum
        self._own_checksum, self._loads_seen = checksum, loads
        if name != self._status.checksum:
            self._note_change()
        self._status = WeightsStatus(
            name,
            is_original=name == self._original,
            changes=self._status.changes,
            checksums=self._query.checksums,
            verified_step=self._query.step,
            seconds=time.perf_counter() - began,
        )


def _identify(
    config: VllmConfig, options: Options, model: Any, load: Any, known: Mapping[str, str]
) -> Weights:
    source = source_of(model)
    if options.weights_id and source == source_of(config.model_config):
        return named_weights(options.weights_id)
    if _internals.weights_come_from_peers(config):
        return Weights.unknown("it copied its weights from a live engine; set weights_id")
    weights = identify_weights(
        source,
        revision=None if model.model_weights else model.revision,
        loaded_after=_internals.started_ns(config),
        cache_dir=load.download_dir,
        known=known,
        needs_weights=load.load_format not in ("dummy", "tensorizer"),
    )
    if weights.out_of_reach and (options.weights_version or options.weights_id):
        return named_weights(f"source:{source}@{model.revision}{options.weights_id}")
    return weights
