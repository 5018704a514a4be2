"""`ShmCacheConnector`: vLLM's interface, and the start of the scheduler's side or a worker's.

An engine must start whatever vLLM has changed. So the two sides are imported and made only under
`_starting`, and until one exists every hook here answers as an engine with no cache would.
"""

# ruff: noqa: E402
from __future__ import annotations

import contextlib
import functools
import inspect
import logging
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, TypeVar

import vllm

import shmcache
from shmcache.integrations.vllm import _internals, _plugin

_internals.require_supported_version()  # This comes before any import that an old vLLM lacks.

from vllm.distributed.kv_transfer.kv_connector.v1 import base

from shmcache._pool.remarks import WARNING
from shmcache._transfer.queue import CopyQueue
from shmcache.integrations._common.connection import Connection, Namespace
from shmcache.integrations._common.settings import digest
from shmcache.integrations.vllm import _groups, _messages, _metrics, _shards
from shmcache.integrations.vllm._options import Options, SettingError

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.request import Request

    from shmcache.integrations.vllm._scheduler.scheduler import Scheduler
    from shmcache.integrations.vllm._worker import Worker

F = TypeVar("F", bound=Callable[..., Any])

_HANDSHAKE_SECONDS = 30.0  # Requests wait this long for handshakes that come with a step's reports.
#: The engine only does less without these hooks, and older versions of vLLM lack them.
_OPTIONAL_HOOKS = {"may_load_async", "only_restores_canonical_kv", "supports_transfer_polling"}
#: What the hooks answer in an engine with no cache, where that is not None.
_UNCACHED_ANSWERS: dict[str, Callable[[], Any]] = {
    "get_num_new_matched_tokens": lambda: (0, False),
    "get_external_cache_hit_sources": dict,
    "build_connector_meta": _messages.ConnectorMetadata,
    "request_finished": lambda: (False, None),
    "request_finished_all_groups": lambda: (False, None),
    "reset_cache": lambda: True,
    "get_transfer_results": lambda: base.KVConnectorTransferResults(),
}

logger = logging.getLogger(f"vllm.{__name__}")


def _never_raises(hook: F) -> F:
    """For metrics: a failure is logged once, and gives the uncached answer."""

    @functools.wraps(hook)
    def guarded(*arguments: Any, **keywords: Any) -> Any:
        try:
            return hook(*arguments, **keywords)
        except Exception:
            _metrics.log_failure(hook.__name__)
            return _uncached_answer(hook.__name__)

    return guarded  # type: ignore[return-value]


def _uncached_answer(hook: str, *arguments: Any, **keywords: Any) -> Any:
    return _UNCACHED_ANSWERS.get(hook, lambda: None)()


class ShmCacheConnector(base.KVConnectorBase_V1, base.SupportsHMA):
    """Shares KV through a shmcache pool. Set `SHMCACHE_VLLM=1`, or name it in the KV settings."""

    #: What runs a worker's copies. A simulation puts in one that it can hold back.
    _make_queue: Callable[[str], CopyQueue] = CopyQueue

    def __init__(self, vllm_config: VllmConfig, role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        self._options = Options.parse(vllm_config.kv_transfer_config.kv_connector_extra_config)
        self._counters = _metrics.Counters()
        self._is_scheduler = role == base.KVConnectorRole.SCHEDULER
        # One of these is set during start-up, once vLLM has handed over what it needs.
        self._scheduler: Scheduler | None = None
        self._worker: Worker | None = None
        #: Why the engine runs uncached, and the connection through which `stats` shows that.
        self._failure: _messages.NoHandshake | None = None
        self._failure_notice: Connection | None = None
        self._has_siblings = self._siblings_keep_own_kv = False
        self._handshakes_in_reports = self._reset_is_due = False
        #: In the scheduler, those that have come. In a worker, its own until it is reported.
        self._handshakes: list[_messages.Handshake | _messages.NoHandshake] = []
        self._handshakes_due, self._idle_steps_end = 0.0, time.monotonic() + _HANDSHAKE_SECONDS
        #: The exception that was being handled when the step began, which is not the step's own.
        self._exception_before_step: BaseException | None = None
        with self._starting():
            self._check_hooks()
            _internals.check()
            self._engine = _internals.watch_scheduler()
            self._groups = _internals.cache_groups(vllm_config, kv_cache_config)
            _groups.refuse_unsupported(vllm_config, self._groups)
            _groups.choose_chunk_tokens(self._groups, self._options.chunk_tokens)
            _shards.check_store_size(vllm_config, self._groups, self._options.store_tp_size)
        with self._starting():
            self._meet_siblings()

    # Start-up

    @contextlib.contextmanager
    def _starting(self) -> Iterator[None]:
        """Whatever goes wrong in here, but for the user's own mistakes, leaves it uncached."""
        try:
            yield
        except SettingError:
            raise
        except _groups.Unsupported as refusal:
            self._fail(_messages.NoHandshake(f"it has {refusal.what}", refusal.what))
        except _internals.Uncached as cause:
            self._fail(_messages.NoHandshake(str(cause)))
        except Exception as error:
            logger.exception("shmcache: the connector could not start")
            self._fail(_messages.NoHandshake(f"its set-up raised {error!r}"))

    def _fail(self, failure: _messages.NoHandshake) -> None:
        if self._failure is not None:
            return
        self._failure = failure
        if not self._is_scheduler:  # The scheduler decides for the whole engine.
            return
        # Whoever names the connector for an engine that it is known not to serve should be told.
        if failure.unsupported and _internals.is_tested() and not _plugin.is_switched_on():
            raise _groups.Unsupported(self._vllm_config, failure.unsupported)
        warning = (
            f"shmcache {shmcache.__version__} leaves this engine of vLLM {vllm.__version__} "
            f"uncached, because {failure.cause}"
        )
        logger.warning("%s", warning)
        notice = Namespace(f"vllm/uncached/{digest(warning)}", {WARNING: warning})
        options = self._options
        self._failure_notice = Connection(options.pool, "vllm scheduler", notice, logger=logger)

    def _check_hooks(self) -> None:
        """Raise unless vLLM calls each of our hooks, and as we expect. Others become harmless."""
        ours, changed = vars(ShmCacheConnector), list(_NEW_ABSTRACT_HOOKS)
        for name in (name for name in ours if not name.startswith("_")):
            owners = (base.KVConnectorBase_V1, base.SupportsHMA)
            theirs = next((getattr(one, name) for one in owners if hasattr(one, name)), None)
            if theirs is None and name not in _OPTIONAL_HOOKS:
                changed.append(name)
            elif callable(theirs) and _parameters(theirs) != _parameters(getattr(type(self), name)):
                changed.append(name)
                setattr(self, name, functools.partial(_uncached_answer, name))
        if changed:
            raise _internals.Uncached(f"vLLM has changed the hooks {', '.join(sorted(changed))}")

    def _meet_siblings(self) -> None:
        config, enclosing = self._vllm_config, _internals.enclosing_config()
        self._has_siblings = enclosing is not None
        self._siblings_keep_own_kv = self._has_siblings and _plugin.keep_only_own_kv(enclosing)
        self._handshakes_in_reports = self._has_siblings and _internals.siblings_share_handshakes()
        if enclosing and config.kv_transfer_config.is_kv_consumer and not enclosing.is_kv_consumer:
            # vLLM would then reuse blocks for our loads while a step still writes to them.
            what = 'loading inside a MultiConnector whose kv_role is "kv_producer"'
            raise _groups.Unsupported(config, what)
        if self._is_scheduler:
            _plugin.refuse_unasked_embeddings(config, enclosing or config.kv_transfer_config)

    def _start_scheduler(self, handshakes: Iterable[Any]) -> None:
        config, options, handshakes = self._vllm_config, self._options, list(handshakes)
        if failures := [one for one in handshakes if isinstance(one, _messages.NoHandshake)]:
            self._fail(failures[0])
        if self._failure:
            return
        with self._starting():
            from shmcache.integrations.vllm._scheduler.scheduler import Scheduler

            if len(handshakes) != config.parallel_config.world_size:
                raise _internals.Uncached("some of its workers sent no handshake")
            ranks = _messages.Ranks(handshakes, _messages.Place.here(options.pool))
            if not ranks.block_bytes:
                what = "a scheduler on a node that has none of its workers"
                raise _groups.Unsupported(config, what)
            manager, counters = self._kv_cache_manager, self._counters
            self._scheduler = Scheduler(
                *(config, options, self._groups, manager, ranks, counters),
                engine=self._engine,
                siblings_keep_own_kv=self._siblings_keep_own_kv,
            )
            _plugin.keep_stepping(config, self._scheduler)
            if not _internals.is_tested():
                logger.warning(
                    "shmcache %s is untested with vLLM %s. It caches, since all its checks passed.",
                    *(shmcache.__version__, vllm.__version__),
                )
            if self._reset_is_due:
                self._scheduler.reset_cache()

    def register_kv_caches(self, kv_caches: dict[str, Any]) -> None:
        with self._starting():
            if self._worker is not None:
                self._worker.register_kv_caches(kv_caches)
            elif self._failure is None:
                from shmcache.integrations.vllm._worker import Worker

                self._worker = Worker(
                    *(self._vllm_config, self._kv_cache_config, self._groups, self._options),
                    *(kv_caches, self._counters, self._make_queue),
                )

    def get_handshake_metadata(self) -> Any:
        if self._worker is not None:
            with self._starting():
                self._worker.identity.end_start_up()
        if self._handshakes_in_reports:
            return None
        return self._failure or (self._worker and self._worker.handshake)

    def set_xfer_handshake_metadata_pp_aware(self, metadata: dict[tuple[int, int], Any]) -> None:
        if self._scheduler is not None:
            self._scheduler.wake_up()
        elif not self._handshakes_in_reports:
            self._start_scheduler(metadata.values())

    def shutdown(self) -> None:
        if side := self._scheduler or self._worker:
            side.shutdown()
        if self._failure_notice:
            self._failure_notice.close()

    # What the connector is

    @property
    def requires_kv_delivery(self) -> bool:
        return False

    @property
    def supports_transfer_polling(self) -> bool:
        return True

    @classmethod
    def only_restores_canonical_kv(cls, kv_transfer_config: Any) -> bool:
        """Each block that is loaded is a whole one that an engine with this layout computed."""
        return True

    # The scheduler

    def on_new_request(self, request: Request) -> None:
        if self._scheduler is not None:
            self._scheduler.on_new_request(request)

    def may_load_async(self, request: Request) -> bool:
        return self._scheduler is not None and self._scheduler.may_load_async(request)

    def get_num_new_matched_tokens(
        self, request: Request, num_computed_tokens: int
    ) -> tuple[int | None, bool]:
        if self._failure:
            return 0, False
        params = request.kv_transfer_params if self._has_siblings else None
        for_sibling = isinstance(params, dict) and bool(params.get("do_remote_prefill"))
        if self._scheduler is None:  # The handshakes will come with this step's reports.
            self._handshakes_due = self._handshakes_due or time.monotonic() + _HANDSHAKE_SECONDS
            if time.monotonic() > self._handshakes_due:
                self._start_scheduler(self._handshakes)
            return 0 if for_sibling else None, False
        tokens = self._scheduler.get_num_new_matched_tokens(
            request, num_computed_tokens, for_sibling=for_sibling
        )
        return tokens, bool(tokens)

    def update_state_after_alloc(
        self, request: Request, blocks: Any, num_external_tokens: int
    ) -> None:
        if self._scheduler is not None:
            self._scheduler.update_state_after_alloc(request, num_external_tokens)

    def build_connector_meta(self, scheduler_output: Any) -> _messages.ConnectorMetadata:
        if self._scheduler is None:
            return _messages.ConnectorMetadata(wants_handshakes=not self._failure)
        return self._scheduler.build_connector_meta(scheduler_output)

    def update_connector_output(self, connector_output: Any) -> None:
        if self._scheduler is not None:
            self._scheduler.update_connector_output(connector_output)
        elif not self._failure and (report := connector_output.kv_connector_worker_meta):
            self._handshakes += report.handshakes
            if len(self._handshakes) == self._vllm_config.parallel_config.world_size:
                self._start_scheduler(self._handshakes)

    def request_finished(
        self, request: Request, block_ids: list[int]
    ) -> tuple[bool, dict[str, Any] | None]:
        return self.request_finished_all_groups(request, (block_ids,))

    def request_finished_all_groups(
        self, request: Request, block_ids: tuple[list[int], ...]
    ) -> tuple[bool, dict[str, Any] | None]:
        """A save holds its own blocks, so vLLM need never keep a request's."""
        return False, self._scheduler.request_finished(request) if self._scheduler else None

    def has_pending_block_frees(self) -> bool:
        return self._scheduler is not None and self._scheduler.has_pending_block_frees()

    def has_pending_push_work(self) -> bool:
        if self._scheduler is None:  # Routers should not wait for a request to start this side.
            wanted = self._handshakes_in_reports and _internals.publishes_events(self._vllm_config)
            return wanted and not self._failure and time.monotonic() < self._idle_steps_end
        return self._scheduler.has_pending_push_work() or self._scheduler.events.awaits_namespace()

    def reset_cache(self) -> bool:
        self._reset_is_due = self._scheduler is None
        return self._scheduler is None or self._scheduler.reset_cache()

    # A worker

    def unregister_kv_caches(self) -> None:
        if self._worker is not None:
            self._worker.unregister_kv_caches()

    def restore_kv_caches(self) -> None:
        if self._worker is not None:
            self._worker.restore_kv_caches()

    def handle_preemptions(self, kv_connector_metadata: _messages.ConnectorMetadata) -> None:
        self._exception_before_step = sys.exc_info()[1]
        if kv_connector_metadata.wants_handshakes and not self._handshakes_due:
            handshake = self._failure or (self._worker and self._worker.handshake)
            self._handshakes, self._handshakes_due = [handshake] if handshake else [], time.time()
        if self._worker is not None:
            self._worker.handle_preemptions(kv_connector_metadata)

    def bind_connector_metadata(self, connector_metadata: _messages.ConnectorMetadata) -> None:
        super().bind_connector_metadata(connector_metadata)
        if self._worker is not None:
            self._worker.bind_connector_metadata(connector_metadata)

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        if self._worker is not None:
            self._worker.start_load_kv(self._get_connector_metadata())

    def wait_for_layer_load(self, layer_name: str) -> None:
        """Nothing happens by layer, because a replayed CUDA graph would skip it."""

    def save_kv_layer(
        self, layer_name: str, kv_layer: Any, attn_metadata: Any, **kwargs: Any
    ) -> None:
        """Nothing happens by layer, because a replayed CUDA graph would skip it."""

    def wait_for_save(self) -> None:
        # vLLM may call this from a `finally`, so also after a forward pass that died half-way.
        computed = sys.exc_info()[1] is self._exception_before_step
        if self._worker is not None:
            self._worker.wait_for_save(self._get_connector_metadata(), computed=computed)

    def get_transfer_results(self, finished_req_ids: set[str]) -> Any:
        if self._worker is None:
            return base.KVConnectorTransferResults()
        return self._worker.get_transfer_results()

    def build_connector_worker_meta(self) -> _messages.WorkerMetadata | None:
        if handshakes := self._handshakes:
            self._handshakes = []
            return _messages.WorkerMetadata(handshakes=handshakes)
        return self._worker.build_connector_worker_meta() if self._worker else None

    # Metrics

    @_never_raises
    def get_external_cache_hit_sources(
        self, request: Request, num_external_tokens: int
    ) -> dict[Any, int]:
        assert self._scheduler is not None
        return self._scheduler.get_external_cache_hit_sources(request, num_external_tokens)

    @_never_raises
    def get_kv_connector_stats(self) -> _metrics.ConnectorStats | None:
        if self._scheduler is not None:  # vLLM asks once, as it takes in each step's output.
            self._scheduler.reports.end_step()
        return self._counters.take()

    @classmethod
    @_never_raises
    def build_kv_connector_stats(
        cls, data: dict[str, Any] | None = None
    ) -> _metrics.ConnectorStats:
        return _metrics.ConnectorStats(data or {})

    @classmethod
    @_never_raises
    def build_prom_metrics(
        cls,
        vllm_config: VllmConfig,
        metric_types: dict[Any, Any],
        labelnames: list[str],
        per_engine_labelvalues: dict[int, list[object]],
    ) -> _metrics.PromMetrics:
        return _metrics.PromMetrics(vllm_config, metric_types, labelnames, per_engine_labelvalues)


def _parameters(function: Callable[..., Any]) -> list[tuple[str, object]]:
    return [(one.name, one.kind) for one in inspect.signature(function).parameters.values()]


# A later vLLM may require hooks that are not here. The class must still be one that can be made.
_NEW_ABSTRACT_HOOKS = vars(ShmCacheConnector).get("__abstractmethods__", ())
ShmCacheConnector.__abstractmethods__ = frozenset()
