"""Follows the scheduler of this process, so that new weights never meet old KV.

The rules, where "the cache" is SGLang's own radix tree on the GPU and the host:

1. The weights are sampled before KV is loaded for a request, and before KV enters the cache, from
   where it is saved, or a decode instance saves it directly. An update through SGLang counts as a
   change without any sample.
2. After a change, the weights are named by a checksum of all their bytes on all ranks.
3. KV is shared only while all of the cache came from the weights that have the present name. So
   after an update without a flush, nothing is shared until the next flush.
"""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import torch

from shmcache.integrations._common.connection import logger
from shmcache.integrations._common.live_weights import LiveWeights
from shmcache.integrations._common.settings import digest
from shmcache.integrations._common.speed import PrefillSpeed, Step
from shmcache.integrations.sglang import _internals, _tenants
from shmcache.integrations.sglang._internals import Admitted, Uncached

#: The name of the weights with which the server started.
ORIGINAL = ""
_MIXED = "mixed"
_MOST_FALSE_ALARMS = 8

_is_installed = _was_updated = False
_followed: Followed | None = None


class Backend(Protocol):
    def use_weights(self, name: str | None) -> None:
        """Load and save the KV of these weights from now on, or none."""

    def count(self, request: Admitted, token_seconds: float) -> None: ...

    def report_speed(self, token_seconds: float) -> None: ...


def install() -> None:
    """Wrap the scheduler's methods. Until a backend calls `follow`, they only note an update."""
    global _is_installed
    if _is_installed:
        return
    _internals.check(scheduling=True)
    for method in _internals.update_methods():
        _internals.wrap("Updater", method, _update)
    _internals.wrap("Scheduler", "flush_cache", _flush)
    _internals.wrap("Scheduler", "_prefetch_kvcache", _arrive)
    _internals.wrap("Scheduler", "get_new_batch_prefill", _admit)
    _internals.wrap("Scheduler", "run_batch", _run_batch)
    _internals.wrap("Scheduler", "process_batch_result", _process_result)
    _internals.wrap("Tree", "checkpoint_into_tree", _insert)
    _internals.wrap("DecodeOffload", "_trigger_backup", _insert)
    _tenants.install()
    _is_installed = True


def follow() -> Followed:
    """Return the scheduler that is making a backend. Raises `Uncached`."""
    global _followed
    if _followed is None:
        scheduler = _internals.calling_scheduler()
        if _internals.has_started(scheduler) and not _is_installed:
            raise Uncached(
                "its weights may have changed before the backend was attached. Install shmcache "
                "with pip, and add it to SGLANG_PLUGINS if you set that"
            )
        install()
        _followed = Followed(scheduler)
    return _followed


class Followed:
    """A scheduler and its weights. Only the scheduler's thread may call it, and nothing raises."""

    def __init__(self, scheduler: Any) -> None:
        self.scheduler, self.ranks = scheduler, _internals.ranks()
        self.backends: list[Backend] = []
        #: These are called when the scheduler has admitted all the requests that it can for now.
        self.after_admission: list[Callable[[], None]] = []
        #: The name under which KV may be shared now, or None.
        self.shared_as: str | None = None
        self._live = LiveWeights(())
        self._stream: torch.cuda.Stream | None = None
        #: The name of the weights, or None if they may have changed since their last checksum.
        self._name: str | None = None
        #: The name of the weights that made the cache's KV. It is None while the cache is empty.
        self._cache_from: str | None = _MIXED if _was_updated else None
        self._original = self._checksum = ""
        self._false_alarms, self._sampled_step = 0, -1
        self._has_failed = False
        self._speed = PrefillSpeed()
        if _was_updated:
            until = "next flush_cache" if self.ranks.processes == 1 else "next update"
            self._warn("its weights changed before the backend was attached", until)
            return
        with self._guarded():
            self._original = self._take_checksum()
            self._name = self.shared_as = ORIGINAL
            self._cache_from = ORIGINAL if _internals.has_started(scheduler) else None

    def check(self, *, sample: bool = True) -> None:
        """KV is about to enter the cache."""
        if self._has_failed:
            return
        with self._guarded():
            if sample and self._name is not None and self._were_written():
                self._name = None
                if self.ranks.processes > 1:
                    self._warn("its weights were written outside SGLang's calls", "next update")
            # Several ranks can agree on a name only in a call that they all make.
            if self._name is None and self.ranks.processes == 1 and self._cache_from != _MIXED:
                self._rename(lambda own: [own])
            if self._cache_from is None and self._name is not None:
                self._cache_from = self._name
            elif self._cache_from != _MIXED and (
                self._name is None or self._cache_from != self._name
            ):
                self._cache_from = _MIXED
                self._warn("its cache holds KV of other weights", "next flush_cache")
            self._publish()

    def check_arrival(self) -> None:
        """A request that comes in the middle of an update only waits, and nothing is loaded."""
        with self._guarded():
            if not _internals.is_updating(self.scheduler):
                self.check()

    def check_computed(self) -> None:
        """Like `check`, but once for all the KV that one step has computed."""
        with self._guarded():
            if (step := self.scheduler.forward_ct) != self._sampled_step:
                self._sampled_step = step
                self.check()

    def begin_step(self, batch: Any) -> Step | None:
        """Returns what `end_step` needs, on the one rank that reports to `stats`."""
        self.check(sample=False)
        if not self.ranks.is_first:
            return None
        with self._guarded():
            for request in _internals.admitted(self.scheduler, batch):
                for backend in self.backends:
                    backend.count(request, self._speed.token_seconds)
            tokens = _internals.prefill_tokens(batch)
            return Step(time.monotonic(), tokens, tokens)
        return None

    def end_step(self, step: Step) -> None:
        for backend in self.backends if self._speed.step_ended(step) else ():
            backend.report_speed(self._speed.token_seconds)

    def begin_update(self) -> None:
        self._name, self._false_alarms = None, 0
        with self._guarded():
            self._publish()

    def end_update(self) -> None:
        """Every rank of a pipeline stage calls this together. A single one can wait for `check`."""
        with self._guarded():
            if self.ranks.processes > 1:
                self._rename(_internals.get("all_gather"))
                self._publish()

    def note_flush(self) -> None:
        self._cache_from = None
        if self.ranks.processes == 1:  # A flush may follow a write that no sample would see.
            self._name = None
        with self._guarded():
            self._publish()

    def _rename(self, gather: Callable[[Any], list[Any]]) -> None:
        if _internals.is_updating(self.scheduler):
            return
        own = ""
        with self._guarded():  # Whatever happens, the other ranks are waiting for an answer.
            own = "" if self._has_failed else self._take_checksum()
        checksums, originals = zip(*gather((own, self._original)), strict=True)
        if len(checksums) < self.ranks.processes or not all(checksums):
            raise Uncached("its weights changed, and its ranks cannot compare them")
        self._name = ORIGINAL if checksums == originals else digest(checksums)

    def _take_checksum(self) -> str:
        models = _internals.models_of(self.scheduler)
        if any(weight.is_cuda for model in models for weight in model.parameters()):
            self._stream = self._stream or torch.cuda.Stream()
            torch.cuda.synchronize()
        self._live = LiveWeights(models, _internals.hidden_weights, _internals.moves_experts)
        self._checksum = self._live.checksum()
        return self._checksum

    def _were_written(self) -> bool:
        # On a stream of its own, the sample does not wait for the forward pass that is running.
        with torch.cuda.stream(self._stream) if self._stream else contextlib.nullcontext():
            if self._live.sample().matches():
                return False
        if self._checksum != self._take_checksum():
            return True
        # Some models, such as those with MLA, attach modules in their first forward pass.
        self._false_alarms += 1
        if self._false_alarms > _MOST_FALSE_ALARMS:
            raise Uncached("its parameters keep moving, as they do when they are offloaded")
        return False

    def _publish(self) -> None:
        is_pure = not self._has_failed and self._cache_from in (None, self._name)
        if (name := self._name if is_pure else None) != self.shared_as:
            self.shared_as = name
            for backend in self.backends:
                backend.use_weights(name)

    def _warn(self, reason: str, until: str) -> None:
        logger.warning("shmcache: this server shares no KV until the %s, because %s", until, reason)

    @contextlib.contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Weights that cannot be checked are not known to be the same.
            if not self._has_failed:
                self._has_failed = True
                self._warn(explain(error), "next restart")
                self._publish()


def explain(error: Exception) -> str:
    """Complete "because" for any failure in a reach into SGLang."""
    if isinstance(error, Uncached):
        return str(error)
    return f"shmcache cannot follow it ({error!r}), and was tested with SGLang {_internals.TESTED}"


def _update(update: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
    global _was_updated
    _was_updated = True
    if _followed is None:
        return update(*arguments, **named)
    _followed.begin_update()
    result = update(*arguments, **named)
    _followed.end_update()
    return result


def _flush(flush: Callable[..., bool], *arguments: Any, **named: Any) -> bool:
    if (is_flushed := flush(*arguments, **named)) and _followed:
        _followed.note_flush()
    return is_flushed


def _arrive(prefetch: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
    if _followed:
        _followed.check_arrival()
    return prefetch(*arguments, **named)


def _admit(admit: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
    plan = admit(*arguments, **named)
    for call in _followed.after_admission if _followed else ():
        call()
    return plan


def _run_batch(
    run: Callable[..., Any], scheduler: Any, batch: Any, *rest: Any, **named: Any
) -> Any:
    step = _followed.begin_step(batch) if _followed else None
    result = run(scheduler, batch, *rest, **named)
    # A GPU has only begun the step, which ends when this result is processed.
    getattr(result, "__dict__", {})["shmcache_step"] = step
    return result


def _process_result(process: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
    outcome = process(*arguments, **named)
    if _followed and (step := getattr(arguments[-1], "shmcache_step", None)):
        _followed.end_step(step)
    return outcome


def _insert(insert: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
    if _followed:
        _followed.check_computed()
    return insert(*arguments, **named)
