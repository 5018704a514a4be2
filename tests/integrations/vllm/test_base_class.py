"""The connector's overrides match vLLM's base class."""

import inspect

from vllm.distributed.kv_transfer.kv_connector.v1 import base, metrics

from shmcache.integrations.vllm._messages import (
    ConnectorMetadata,
    Handshake,
    WorkerMetadata,
)
from shmcache.integrations.vllm._metrics import ConnectorStats, PromMetrics
from shmcache.integrations.vllm.connector import ShmCacheConnector

SINCE_0_35 = {"may_load_async", "supports_transfer_polling"}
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
    for ours in (ShmCacheConnector, Handshake, ConnectorMetadata, WorkerMetadata):
        assert not inspect.isabstract(ours)


def test_every_public_method_overrides_one_with_the_same_parameters():
    for ours, bases in PAIRS:
        for name, member in vars(ours).items():
            if name in SINCE_0_35 and not hasattr(base.KVConnectorBase_V1, "on_kv_cache_ready"):
                continue
            if not name.startswith("_") and hasattr(member, "__get__"):
                owners = [theirs for theirs in bases if hasattr(theirs, name)]
                assert owners, f"vLLM would never call {name}"
                assert form(ours, name) == form(owners[0], name), name
    assert form(ShmCacheConnector, "__init__") == form(base.KVConnectorBase_V1, "__init__")
