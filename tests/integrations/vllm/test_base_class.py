"""The connector's overrides match vLLM's base class, and it overlooks no hook."""

import inspect

from vllm.distributed.kv_transfer.kv_connector.v1 import base, metrics

from shmcache.integrations.vllm import connector
from shmcache.integrations.vllm._messages import (
    ConnectorMetadata,
    Handshake,
    WorkerMetadata,
)
from shmcache.integrations.vllm._metrics import ConnectorStats, PromMetrics
from shmcache.integrations.vllm.connector import ShmCacheConnector

LATER = {"may_load_async", "only_restores_canonical_kv", "supports_transfer_polling"}
#: The hooks that the connector leaves to the base class, by the reason why that is right.
IGNORED = {
    "The base class does it for us.": """
        role bind_kv_cache_manager clear_connector_metadata has_connector_metadata
        get_loaded_kv_cache_group_ids get_loaded_kv_cache_group_ids_for_prefix get_finished_count
        has_unordered_loads supports_sleep_mode supports_lookahead_block_hashes kv_cache_access""",
    "Another hook that we use covers it.": """
        bind_gpu_block_pool get_finished get_block_ids_with_load_errors set_xfer_handshake_metadata
        on_kv_cache_ready get_kv_connector_kv_cache_events""",
    "An idle engine would never call it, so a thread publishes our events.": "take_events",
    "We need nothing special of the KV's memory, its layout or the model's graphs.": """
        get_mem_pool_context set_host_xfer_buffer_ops get_required_kvcache_layout finish_forward
        requires_piecewise_for_cudagraph reset_capture_state requests_sliding_window_replay""",
    "We load a whole prefix, and never a range of one.": """
        supports_load_range load_range_alignment update_state_after_alloc_for_range
        get_loadable_window_group_ids supports_divergent_local_hybrid_hits""",
    "A mapped pool cannot be part of a process checkpoint.": """
        supports_checkpoint checkpoint_prepare checkpoint_restore""",
    "We save no state from inside a block.": "register_finished_partial_tail",
}
PAIRS = [
    (ShmCacheConnector, (base.KVConnectorBase_V1, base.SupportsHMA)),
    (WorkerMetadata, (base.KVConnectorWorkerMetadata,)),
    (ConnectorStats, (metrics.KVConnectorStats,)),
    (PromMetrics, (metrics.KVConnectorPromMetrics,)),
]


def form(owner, name):
    member = inspect.getattr_static(owner, name)
    if isinstance(member, property):
        return "property"
    parameters = inspect.signature(getattr(owner, name)).parameters.values()
    return type(member), [(p.name, p.kind, p.default) for p in parameters]


def test_no_abstract_method_is_left():
    assert not connector._NEW_ABSTRACT_HOOKS
    for ours in (Handshake, ConnectorMetadata, WorkerMetadata):
        assert not inspect.isabstract(ours)


def test_every_public_method_overrides_one_with_the_same_parameters():
    for ours, bases in PAIRS:
        for name, member in vars(ours).items():
            if name in LATER and not hasattr(base.KVConnectorBase_V1, name):
                continue
            if not name.startswith("_") and hasattr(member, "__get__"):
                owners = [theirs for theirs in bases if hasattr(theirs, name)]
                assert owners, f"vLLM would never call {name}"
                assert form(ours, name) == form(owners[0], name), name
    assert form(ShmCacheConnector, "__init__") == form(base.KVConnectorBase_V1, "__init__")


def test_each_hook_is_used_or_knowingly_ignored():
    hooks = {name for name in dir(base.KVConnectorBase_V1) if not name.startswith("_")}
    used, ignored = set(vars(ShmCacheConnector)), set(" ".join(IGNORED.values()).split())
    assert not hooks - used - ignored, "read what these do, and use them or list them"
    assert not used & ignored
