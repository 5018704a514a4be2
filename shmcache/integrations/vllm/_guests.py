"""Keeps KV right when a guest, which is LMCache or AIBrix, stands between vLLM and the pool.

A guest's keys cover little more than tokens, and it never learns of new weights. So shmcache's
plugin follows the guest's connector. In the scheduler, it keeps apart the requests that those keys
would confuse. In a worker, it checks the weights before each step that loads or saves.

The guests also run without vLLM, so this module imports nothing of it until it is needed.
"""

from __future__ import annotations

import copy
import functools
import os
import re
import secrets
import sys
import weakref
from collections.abc import Callable, Iterable
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from shmcache._client.engine import name_of, tenant_of
from shmcache.integrations._common.connection import Connection, logger
from shmcache.integrations._common.settings import digest

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.request import Request

    from shmcache.integrations._common.live_weights import LiveWeights

_LMCACHE, _AIBRIX = "LMCacheConnectorV1", "AIBrixOffloadingConnector"
_AIBRIX_BACKEND = "AIBRIX_KV_CACHE_OL_L2_CACHE_BACKEND"
_TAG_NAME, _TENANT_MARK = "shmcache", "-tenant-"
_TAG = f"lmcache.tag.{_TAG_NAME}"

#: The host of the guest's connector that was made last, which is the one that makes a backend.
_latest: Callable[[], Host | None] = lambda: None  # noqa: E731


class Unsafe(ValueError):
    """The guest has to run without the pool."""

    def __init__(self, reason: str) -> None:
        super().__init__(f"this engine runs without the pool, because {reason}")


def install() -> None:
    from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1

    from shmcache.integrations.vllm import _internals

    _internals.wrap(KVConnectorBase_V1, "__init__", _follow_if_guest)


def find_host() -> Host | None:
    """Return the vLLM that is setting a guest up, or None if the caller is not in vLLM.

    Raises `Unsafe` if the guest's KV cannot be kept right in that vLLM.
    """
    current = getattr(sys.modules.get("vllm.config"), "get_current_vllm_config_or_none", None)
    config: Any = current and current()
    host = _latest()
    if getattr(config, "model_config", None) and not (
        host and host.config.instance_id == config.instance_id
    ):
        raise Unsafe(
            "its salts, adapters and weights cannot be followed. That needs shmcache among "
            f"VLLM_PLUGINS, if you set those, and the connector {_LMCACHE} or {_AIBRIX}"
        )
    if host:
        host.begin()
    return host


def tenant_in_tags(tags: Iterable[tuple[str, object]] | None) -> int:
    """The tenant that the plugin has named among the tags of one of LMCache's keys, or 0."""
    tag = str(dict(tags or ()).get(_TAG_NAME))
    match = re.search(f"{_TENANT_MARK}([0-3][0-9a-f]{{11}})$", tag)
    return int(match[1], 16) if match else 0


class Host:
    """One process's part of a vLLM engine that has a guest. Only vLLM's own thread may call it."""

    def __init__(self, connector: Any, config: VllmConfig, *, is_worker: bool) -> None:
        self.config, self._connector, self._is_worker = config, connector, is_worker
        #: The settings that may change KV, and are not at their defaults.
        self.settings: dict[str, Any] = {}
        #: A method that has to be followed, and that this version of vLLM lacks.
        self.missing_method = ""
        self._weights: LiveWeights | None = None
        self._loads_seen = 0
        self._has_started = self._has_changed = False
        self._connections: list[Connection] = []

    def begin(self) -> None:
        """Read the settings, and begin to watch the weights. Raises `Unsafe`."""
        if self.missing_method:
            raise Unsafe(f"this vLLM's connector has no {self.missing_method}")
        model, cache = self.config.model_config, self.config.cache_config
        if not cache.enable_prefix_caching and not model.is_prefix_caching_supported:
            raise Unsafe("vLLM cannot reuse this model's prefixes")
        if self._has_changed or (self._has_started and self._weights is None):
            raise Unsafe("its weights may have changed since it started")
        try:
            from shmcache.integrations.vllm._identity.fields import all_changed_settings

            self.settings = all_changed_settings(self.config)
            if self._is_worker and self._weights is None:
                self._watch()
        except Exception as error:  # Whatever the cause, what cannot be checked is not shared.
            raise Unsafe(f"its settings and weights cannot be checked ({error})") from error

    def guard(self, connection: Connection) -> Connection:
        """Have the connection closed as soon as the weights change."""
        self._connections.append(connection)
        return connection

    def intercept(
        self, hook: Callable[..., Any], original: Callable[..., Any], *arguments: Any
    ) -> Any:
        """Call `hook(original, ...)`, but leave a guest that does not use the pool as it is."""
        if self.missing_method or not (self._is_worker or self._may_use_pool()):
            return original(*arguments)
        return hook(original, *arguments)

    def end_start_up(self, handshake: Callable[[], Any]) -> Any:
        """vLLM has warmed the model up, in which some kernels rearrange their weights."""
        if self._weights and not self._has_started:
            self._weights.watch()
        self._has_started = True
        return handshake()

    def begin_step(self, bind: Callable[[Any], None], metadata: Any) -> None:
        if self._weights and metadata.requests and not self._weights_are_unchanged(self._weights):
            # The guest cannot tell which of vLLM's own blocks came from the old weights, so what
            # it would store from now on is right for neither.
            self._weights, self._has_changed = None, True
            logger.warning("shmcache: %s. Restart it.", reason := Unsafe("its weights changed"))
            for connection in self._connections:
                connection.close()
            if _is_a(self._connector, _LMCACHE):  # It may hold KV that it has read ahead.
                self._connector._lmcache_engine.lmcache_engine.mark_init_failed(str(reason))
        bind(metadata)

    def _may_use_pool(self) -> bool:
        """A scheduler makes no backend, so it has to tell from the guest's settings."""
        if _is_a(self._connector, _LMCACHE):
            settings = getattr(self._connector._lmcache_engine, "config", None)
            return bool(getattr(settings, "storage_plugins", True))
        is_registered = "shmcache.integrations.aibrix" in sys.modules
        return is_registered or "shmcache" in os.environ.get(_AIBRIX_BACKEND, "").lower()

    def _watch(self) -> None:
        from shmcache.integrations._common.live_weights import LiveWeights
        from shmcache.integrations.vllm import _internals

        if self.config.offload_config.prefetch.offload_group_size:
            raise ValueError("it streams its weights to the GPU")
        models, balances = (
            _internals.models_of(self.config),
            self.config.parallel_config.enable_eplb,
        )
        _internals.count_weight_loads(models)
        weights = LiveWeights(models, moves=lambda one: balances and _internals.holds_experts(one))
        weights.watch()
        self._weights, self._loads_seen = weights, _internals.weight_loads()

    def _weights_are_unchanged(self, weights: LiveWeights) -> bool:
        from shmcache.integrations.vllm import _internals

        try:
            return _internals.weight_loads() == self._loads_seen and weights.sample().matches()
        except Exception:
            logger.exception("shmcache: the weights could not be checked")
            return False


def _follow_if_guest(
    init: Callable[..., None], connector: Any, *arguments: Any, **named: Any
) -> None:
    global _latest
    init(connector, *arguments, **named)
    if not _is_a(connector, _LMCACHE) and not _is_a(connector, _AIBRIX):
        return
    host = Host(connector, connector._vllm_config, is_worker=connector.role.name == "WORKER")
    requests: _TaggedRequests | _HiddenRequests = _HiddenRequests()
    if _is_a(connector, _LMCACHE):
        is_native = host.config.kv_transfer_config.get_from_extra_config("use_native", False)
        requests = _TaggedRequests(is_native=is_native)
    hooks: dict[str, Callable[..., Any]] = {
        "get_handshake_metadata": host.end_start_up,
        "bind_connector_metadata": host.begin_step,
        "get_num_new_matched_tokens": requests.look_up,
        "build_connector_meta": requests.build_step,
    }
    for name, hook in hooks.items():
        if original := getattr(connector, name, None):
            setattr(connector, name, functools.partial(host.intercept, hook, original))
        else:
            host.missing_method = name
    _latest = weakref.ref(host)


def _is_a(connector: object, name: str) -> bool:
    return any(kind.__name__.startswith(name) for kind in type(connector).__mro__)


def _has_unnamed_inputs(request: Request) -> bool:
    """An adapter's name does not identify its weights, which only the workers have seen."""
    return request.lora_request is not None or request.prompt_embeds is not None


class _TaggedRequests:
    """Gives requests a tag, which LMCache makes a part of each of their keys."""

    def __init__(self, *, is_native: bool) -> None:
        self._is_native = is_native
        #: LMCache reads tags from the sampling parameters, which a pooling request must not have.
        #: So it is shown copies of such a request that have these, by the request's id.
        self._stand_ins: dict[str, SimpleNamespace] = {}

    def look_up(self, look_up: Callable[..., Any], request: Request, *rest: Any) -> Any:
        added = self._params_for(request)
        if (sampling := request.sampling_params) is None:
            self._stand_ins.pop(request.request_id, None)
            if added:
                stand_in = SimpleNamespace(extra_args={"kv_transfer_params": added})
                self._stand_ins[request.request_id] = stand_in
            return look_up(self._shown(request, request.request_id), *rest)
        extra = sampling.extra_args or {}
        given = extra.get("kv_transfer_params") or {}
        if added or _TAG in given:  # A client must not choose this tag.
            request.sampling_params = copy.copy(sampling)  # Other requests may share the object.
            params = {name: value for name, value in given.items() if name != _TAG} | added
            request.sampling_params.extra_args = {**extra, "kv_transfer_params": params}
        return look_up(request, *rest)

    def build_step(self, build: Callable[[Any], Any], output: Any) -> Any:
        shown = copy.copy(output)
        shown.scheduled_new_reqs = [self._shown(r, r.req_id) for r in output.scheduled_new_reqs]
        for finished in output.finished_req_ids:
            self._stand_ins.pop(finished, None)
        return build(shown)

    def _params_for(self, request: Request) -> dict[str, object]:
        if _has_unnamed_inputs(request):
            return {_TAG: secrets.token_hex(16), "lmcache.skip_save": True}
        # vLLM's own copy of LMCache's adapter keeps only 16 bits of an image's hash.
        media = [item.identifier for item in request.mm_features] if self._is_native else []
        if not request.cache_salt and not media:
            return {}
        tenant = tenant_of(str(request.cache_salt or ""))
        return {_TAG: f"{digest([request.cache_salt, media])}{_TENANT_MARK}{name_of(tenant)}"}

    def _shown(self, request: Any, request_id: str) -> Any:
        if stand_in := self._stand_ins.get(request_id):
            request = copy.copy(request)
            request.sampling_params = stand_in
        return request


class _HiddenRequests:
    """The requests of which AIBrix is not told, since its keys have room only for tokens."""

    def __init__(self) -> None:
        self._ids: set[str] = set()

    def look_up(self, look_up: Callable[..., Any], request: Request, *rest: Any) -> Any:
        if request.cache_salt or request.mm_features or _has_unnamed_inputs(request):
            self._ids.add(request.request_id)
            return 0, False
        return look_up(request, *rest)

    def build_step(self, build: Callable[[Any], Any], output: Any) -> Any:
        shown = copy.copy(output)
        shown.scheduled_new_reqs = [
            new for new in output.scheduled_new_reqs if new.req_id not in self._ids
        ]
        self._ids -= output.finished_req_ids - output.num_scheduled_tokens.keys()
        return build(shown)
