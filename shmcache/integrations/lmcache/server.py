"""An L2 adapter for `lmcache server`, which keeps the server's objects in the pool.

A chunk is the bytes of one object. Each model that the server is asked about has a namespace.
"""

from __future__ import annotations

import hashlib
import threading
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import lmcache
from lmcache.lmcache_native import Bitmap
from lmcache.v1.distributed import api
from lmcache.v1.distributed.api import MemoryLayoutDesc, ObjectKey
from lmcache.v1.distributed.internal_api import L2StoreResult
from lmcache.v1.distributed.l2_adapters.base import L2AdapterInterface
from lmcache.v1.memory_management import MemoryObj

from shmcache import Cache, PutResult
from shmcache._client.engine import EngineClient, Owner, checked_pool_name, tenant_of
from shmcache.integrations._common import plugin
from shmcache.integrations._common.connection import Connection, logger
from shmcache.integrations._common.options import parse_text, read_options
from shmcache.integrations._common.tenants import Owners
from shmcache.integrations.lmcache import _namespace
from shmcache.integrations.lmcache._lookups import Leases, Parents
from shmcache.integrations.lmcache._objects import bytes_of, layout_of
from shmcache.integrations.lmcache._tasks import TaskQueue

__all__ = ["ShmCacheL2Adapter"]

_FORMAT_VERSION = 1
_TIER_WAIT = 1.0  # Seconds for the lower tiers, for all the keys of one lookup.
_UNKNOWN = "`lmcache server` cannot see which weights an engine has loaded"


def _parse_ids(value: object) -> dict[str, str]:
    if not isinstance(value, dict):
        raise ValueError('give a name for each model, like {"/models/llama": "llama-3.1-8b"}')
    return {model: parse_text(name) for model, name in value.items()}


class ShmCacheL2Adapter(L2AdapterInterface):
    """The `class_name` for an `--l2-adapter` of type `plugin`. The server creates and calls it.

    Any fault of the pool is a miss. The pool evicts by itself, so the adapter reports no usage.

    Args:
        params: The adapter's `adapter_params`: `pool`, `size`, `lease`, `weights_version`, and
            `weights_id`, which maps each model's name to a name for its weights. A model that
            has neither a version nor an id shares with no other server.
        l1_memory_desc: The server's own memory, which the adapter need not register.

    Raises:
        ValueError: A parameter is unknown or invalid.
    """

    def __init__(self, params: Mapping[str, Any], l1_memory_desc: object = None) -> None:
        super().__init__()
        parsers = {**_namespace.PARSERS, "weights_id": _parse_ids}
        self._options = read_options(params, parsers, where="adapter_params")
        self._pool = checked_pool_name(self._options.get("pool"))
        if not self._options.keys() & {"weights_id", "weights_version"}:
            logger.warning(
                "shmcache: this server shares KV with no other, and loses it at a restart, because "
                f"{_UNKNOWN}. Set weights_version or weights_id in adapter_params."
            )
        else:
            logger.warning(
                "shmcache: by naming the weights, you also promise that this server's engines use "
                "no LoRA adapters, never update their weights in place, and agree on every setting "
                f"that changes KV. {_UNKNOWN}, and its clear does not reach the pool."
            )
        self._connections: dict[str, Connection] = {}
        self._lock = threading.Lock()
        #: The shapes and dtypes last seen for each model and group, for calls that have only keys.
        self._layouts: dict[tuple[str, int], str] = {}
        self._leases = Leases(self._options.get("lease", _namespace.DEFAULT_LEASE))
        self._parents, self._owners = Parents(), Owners()
        self._stores: TaskQueue[L2StoreResult] = TaskQueue("store")
        self._lookups: TaskQueue[Bitmap] = TaskQueue("lookup")
        self._loads: TaskQueue[Bitmap] = TaskQueue("load")

    def get_store_event_fd(self) -> int:
        """Return the descriptor that becomes readable when a store has ended."""
        return self._stores.event_fd

    def get_lookup_and_lock_event_fd(self) -> int:
        """Return the descriptor that becomes readable when a lookup has ended."""
        return self._lookups.event_fd

    def get_load_event_fd(self) -> int:
        """Return the descriptor that becomes readable when a load has ended."""
        return self._loads.event_fd

    def submit_store_task(self, keys: list[ObjectKey], objects: list[MemoryObj]) -> int:
        """Begin to store each object under its key, and return the task's id."""
        return self._stores.submit(lambda: self._store(keys, objects), L2StoreResult(False, 0))

    def pop_completed_store_tasks(self) -> dict[int, L2StoreResult]:
        """Return the stores that have ended. One fails if the pool refused any of its objects."""
        return self._stores.pop_all()

    def submit_lookup_and_lock_task(
        self, keys: list[ObjectKey], group_layout_descs: dict[int, MemoryLayoutDesc]
    ) -> int:
        """Begin to look keys up and to lease those that are present. Return the task's id."""
        work = partial(self._look_up, keys, group_layout_descs)
        return self._lookups.submit(work, Bitmap(len(keys)))

    def query_lookup_and_lock_result(self, task_id: int) -> Bitmap | None:
        """Return which keys a lookup found, once only, or None until it has ended."""
        return self._lookups.pop(task_id)

    def submit_unlock(self, keys: list[ObjectKey]) -> None:
        """End the leases of these keys, unless another lookup still holds them."""
        for key in keys:
            if left := self._leases.release(pool_key := self._pool_key(key)):
                end = partial(EngineClient.end_lease, keys=[pool_key], within=left)
                self._connection(key).attempt(end, None)

    def submit_load_task(self, keys: list[ObjectKey], objects: list[MemoryObj]) -> int:
        """Begin to copy each key's chunk into its object, and return the task's id."""
        return self._loads.submit(lambda: self._load(keys, objects), Bitmap(len(keys)))

    def query_load_result(self, task_id: int) -> Bitmap | None:
        """Return which objects a load filled, once only, or None until it has ended."""
        return self._loads.pop(task_id)

    def delete(self, keys: list[ObjectKey]) -> None:
        """Remove these objects, for every server that shares them."""
        for key in keys:
            self._connection(key).attempt(partial(Cache.delete, key=self._pool_key(key)), False)

    def get_memory_tags(self) -> Any:
        """Say that the pool is memory on this host. LMCache asks from version 0.5.7 on."""
        return api.MemoryTags(api.MemorySegment.DRAM, api.MemoryResidency.LOCAL)

    def report_status(self) -> dict[str, Any]:
        """Return the pool and each model's namespace. A missing pool leaves the server healthy."""
        namespaces = {model: each.namespace for model, each in dict(self._connections).items()}
        return {"is_healthy": True, "pool": self._pool, "namespaces": namespaces}

    def close(self) -> None:
        """Wait for the running copies and detach. What was stored stays in the pool."""
        for queue in (self._stores, self._lookups, self._loads):
            queue.close()
        for connection in self._connections.values():
            connection.close()

    def _store(self, keys: Sequence[ObjectKey], objects: Sequence[MemoryObj]) -> L2StoreResult:
        complete, written = True, 0
        for key, memory in zip(keys, objects, strict=True):
            owner = self._owners.of_tenant(tenant_of(key.cache_salt))
            put = partial(self._put, owner, self._pool_key(key, layout_of(memory)), memory)
            result = self._connection(key).attempt(put, None)
            complete &= bool(result)
            written += memory.get_size() if result is PutResult.STORED else 0
        return L2StoreResult(complete, written)

    def _put(
        self, owner: Owner, key: bytes, memory: MemoryObj, cache: EngineClient
    ) -> PutResult | None:
        result = cache.put_as(owner, key, bytes_of(memory), self._parents.of(key))
        # The server may still hold the head of the prompt itself, so the tail is worth keeping.
        return (
            cache.put_as(owner, key, bytes_of(memory)) if result is PutResult.NO_PARENT else result
        )

    def _look_up(
        self, keys: Sequence[ObjectKey], layouts: Mapping[int, MemoryLayoutDesc]
    ) -> Bitmap:
        # The keys of one rank and group are the chunks of one prompt, in order.
        prompts: dict[object, list[int]] = defaultdict(list)
        for index, key in enumerate(keys):
            prompts[key.model_name, key.kv_rank, key.object_group_id, key.cache_salt].append(index)
        found, give_up = Bitmap(len(keys)), time.monotonic() + _TIER_WAIT
        for indices in prompts.values():
            first = keys[indices[0]]
            layout = layouts[first.object_group_id]
            chain = [self._pool_key(keys[i], (layout.shapes, layout.dtypes)) for i in indices]
            wait = max(give_up - time.monotonic(), 0.0)
            for position in self._lease(
                self._connection(first), chain, wait, tenant_of(first.cache_salt)
            ):
                found.set(indices[position])
        return found

    def _lease(
        self, connection: Connection, chain: list[bytes], wait: float, tenant: int
    ) -> list[int]:
        """Lease the chunks that are present, and return their positions.

        Those after a gap count too, because a window or a state needs only the last few.
        """
        lease = self._leases.seconds
        self._owners.note_request(tenant, connection.purges())
        leading = connection.lookup(chain, wait=wait, lease=lease, tenant=tenant)
        self._parents.remember(chain[max(leading - 1, 0) :])

        def after_gap(client: EngineClient) -> list[int]:
            later = range(leading + 1, len(chain))
            return [i for i in later if client.mark(chain[i : i + 1], lease=lease)]

        positions = [*range(leading), *connection.attempt(after_gap, list[int]())]
        self._leases.add([chain[position] for position in positions])
        return positions

    def _load(self, keys: Sequence[ObjectKey], objects: Sequence[MemoryObj]) -> Bitmap:
        loaded = Bitmap(len(keys))
        for index, (key, memory) in enumerate(zip(keys, objects, strict=True)):
            pool_key = self._pool_key(key, layout_of(memory))
            get = partial(Cache.get_into, key=pool_key, out=bytes_of(memory))
            if self._connection(key).attempt(get, False):
                loaded.set(index)
        return loaded

    def _pool_key(
        self, key: ObjectKey, layout: tuple[Sequence[Any], Sequence[Any]] | None = None
    ) -> bytes:
        """Hash a key with its object's shapes and dtypes, which LMCache's own keys leave out."""
        group = key.model_name, key.object_group_id
        if layout is None:
            text = self._layouts.get(group, "")
        else:
            text = self._layouts[group] = repr([(*s, d) for s, d in zip(*layout, strict=True)])
        parts = (key.chunk_hash, key.kv_rank, key.object_group_id, key.cache_salt, text)
        return hashlib.blake2b(repr(parts).encode(), digest_size=32).digest()

    def _connection(self, key: ObjectKey) -> Connection:
        model = key.model_name
        if model not in self._connections:
            with self._lock:
                if model not in self._connections:
                    self._connections[model] = self._connect(model)
        return self._connections[model]

    def _connect(self, model: str) -> Connection:
        options = {**self._options, "weights_id": self._options.get("weights_id", {}).get(model)}
        weights = plugin.model_weights(options, model, loaded_after=None, unknown_because=_UNKNOWN)
        identity = {"format": _FORMAT_VERSION, "lmcache": lmcache.__version__}
        return plugin.connect("lmcache-server", model, identity, weights, options)
