"""What shmcache does to an engine from outside the connector's hooks.

It turns the connector on for `SHMCACHE_VLLM=1`. It keeps the connector from opening the server to
raw image embeddings, which vLLM accepts from any client once an engine loads KV. And it has an
offline engine take the steps that its last saves need.
"""

from __future__ import annotations

import contextlib
import dataclasses
import logging
import os
import time
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from shmcache.integrations.vllm import _guests, _internals

if TYPE_CHECKING:
    from vllm.config import KVTransferConfig, VllmConfig

SWITCH = "SHMCACHE_VLLM"
NAME = "ShmCacheConnector"
_ON, _OFF = ("1", "true", "yes", "on"), ("", "0", "false", "no", "off")
_LAST_SAVES_SECONDS = 2.0
_OURS = {"kv_connector": NAME, "kv_role": "kv_both"}

logger = logging.getLogger(f"vllm.{__name__}")
_installed = False
#: The connector's side in each scheduler of this process, by its engine's `instance_id`.
_schedulers: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()


def install() -> None:
    global _installed
    try:
        from vllm.config import VllmConfig
        from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
        from vllm.engine.arg_utils import EngineArgs

        with contextlib.suppress(ValueError):  # The name is registered already.
            KVConnectorFactory.register_connector(NAME, f"{__package__}.connector", NAME)
        _internals.wrap(EngineArgs, "create_engine_config", _create_engine_config)
        _internals.wrap_embedding_inputs(VllmConfig, _resolve_embedding_inputs)
        _guests.install()
        _installed = True
    except Exception:  # An engine that does not use shmcache must start all the same.
        logger.exception("shmcache: its plugin does not fit this vLLM, so %s has no effect", SWITCH)


def is_switched_on() -> bool:
    text = os.environ.get(SWITCH, "").strip().lower()
    if text not in _ON + _OFF:
        raise ValueError(f"{SWITCH} must be 1 or 0, not {os.environ[SWITCH]!r}")
    return text in _ON


def refuse_unasked_embeddings(config: VllmConfig, transfer: KVTransferConfig) -> None:
    """Without the plugin, nothing has undone what vLLM opens for a connector that loads."""
    from shmcache.integrations.vllm._options import SettingError

    media = config.model_config.multimodal_config
    opened = getattr(media, "allow_missing_mm_embeddings", False)
    if opened and not _installed and _only_we_load(config, transfer):
        raise SettingError(
            "without shmcache's plugin, vLLM would accept raw image embeddings from any client "
            "because of this connector. Add shmcache to VLLM_PLUGINS."
        )


def keep_only_own_kv(transfer: KVTransferConfig | None) -> bool:
    """Whether every other connector that loads is one of vLLM's private caches in host memory."""
    loaders = (child for child in _children(transfer) if child.get("kv_role") != "kv_producer")
    return all(
        _internals.offloads_to_own_memory(child.get("kv_connector_extra_config", {}))
        if child.get("kv_connector") == "OffloadingConnector"
        else child.get("kv_connector") in (NAME, "SimpleCPUOffloadConnector")
        for child in loaders
    )


def _create_engine_config(
    create: Callable[..., VllmConfig], args: Any, *rest: Any, **more: Any
) -> Any:
    theirs = args.kv_transfer_config
    named = any(child.get("kv_connector") == NAME for child in _children(theirs))
    if args.kv_offloading_size is not None and (named or is_switched_on()):
        logger.warning(
            "shmcache is off, because --kv-offloading-size replaces every other connector. "
            "Drop that flag, or name both connectors in a MultiConnector."
        )
    elif not named and is_switched_on():
        _internals.require_supported_version()
        args.kv_transfer_config = _with_ours(theirs)
    try:
        config = create(args, *rest, **more)
    finally:
        added, args.kv_transfer_config = args.kv_transfer_config is not theirs, theirs
    if added and config.model_config.is_encoder_decoder:
        logger.warning("shmcache is off, because vLLM allows an encoder-decoder no connector.")
        config.kv_transfer_config = theirs
    media = config.model_config.multimodal_config
    if media is not None and _only_we_load(config, config.kv_transfer_config):
        media.enable_mm_embeds = bool(args.enable_mm_embeds)
        media.allow_missing_mm_embeddings = False
    return config


def _with_ours(theirs: KVTransferConfig | None) -> KVTransferConfig:
    """Ours comes last, since vLLM loads from the first connector that has a hit."""
    from vllm.config import KVTransferConfig

    if not (children := _children(theirs)):
        return KVTransferConfig(**_OURS)
    assert theirs is not None
    names = ", ".join(str(child.get("kv_connector")) for child in children)
    logger.info("shmcache: %s adds %s beside %s", SWITCH, NAME, names)
    extra = theirs.kv_connector_extra_config if theirs.kv_connector == "MultiConnector" else {}
    return dataclasses.replace(
        theirs,
        kv_connector="MultiConnector",
        kv_connector_module_path=None,
        kv_role="kv_both",
        kv_connector_extra_config=extra | {"connectors": [*children, dict(_OURS)]},
    )


def _children(transfer: KVTransferConfig | None) -> list[dict[str, Any]]:
    """The settings of each of an engine's connectors, as a MultiConnector lists them."""
    if transfer is None or transfer.kv_connector is None:
        return []
    if transfer.kv_connector == "MultiConnector":
        return list(transfer.kv_connector_extra_config.get("connectors", []))
    own = dataclasses.asdict(transfer)
    del own["engine_id"]  # A child inherits it, after vLLM has added the data-parallel rank.
    return [own]


def _only_we_load(config: VllmConfig, transfer: KVTransferConfig | None) -> bool:
    """Whether this connector is all that makes the engine a consumer of KV or of embeddings."""
    loaders = [child for child in _children(transfer) if child.get("kv_role") != "kv_producer"]
    others = config.ec_transfer_config is not None and config.ec_transfer_config.is_ec_consumer
    return not others and {child.get("kv_connector") for child in loaders} == {NAME}


def _resolve_embedding_inputs(resolve: Callable[[VllmConfig], None], config: VllmConfig) -> None:
    """vLLM decides on embeddings whenever it copies its settings. It does so without us."""
    transfer = config.kv_transfer_config
    if _only_we_load(config, transfer):
        config.kv_transfer_config = None
    try:
        resolve(config)
    finally:
        config.kv_transfer_config = transfer


def keep_stepping(config: VllmConfig, scheduler: Any) -> None:
    """A server steps while the connector has work. Make an `LLM` in this process do so too."""
    if config.parallel_config.data_parallel_size == 1:  # Such ranks must all step together.
        _schedulers[config.instance_id] = scheduler
        _internals.wrap(_internals.get("LLMEngine"), "step", _step)


def _step(step: Callable[..., list[Any]], engine: Any, *rest: Any, **more: Any) -> list[Any]:
    outputs = step(engine, *rest, **more)
    scheduler = _schedulers.get(engine.vllm_config.instance_id)
    give_up = time.monotonic() + _LAST_SAVES_SECONDS
    while scheduler and not scheduler.requests.has_unfinished() and time.monotonic() < give_up:
        if not scheduler.has_pending_push_work():
            break
        outputs += step(engine, *rest, **more)
        time.sleep(0.0005)  # The thread that saves needs the interpreter too.
    return outputs
