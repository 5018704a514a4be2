"""The pool as the L2 cache of AIBrix's KV cache manager. A chunk is one block of one rank.

AIBrix names no block's parent, so eviction knows the order of blocks only within one call that
stores them.
"""

from __future__ import annotations

import asyncio
import contextvars
import functools
import hashlib
import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor
from typing import Any

import aibrix_kvcache
import numpy as np
from aibrix_kvcache import KVCacheBlockSpec, MemoryRegion, Status, StatusCodes
from aibrix_kvcache.l2 import L2Cache
from aibrix_kvcache.l2.connectors import Connector, ConnectorConfig, ConnectorFeature

from shmcache import Cache, Spans
from shmcache._client.engine import EngineClient, checked_pool_name
from shmcache._transfer.finite import is_finite
from shmcache._util.procfs import process_start
from shmcache.integrations._common import plugin
from shmcache.integrations._common.connection import Connection, logger
from shmcache.integrations._common.options import read_options
from shmcache.integrations._common.settings import digest, plain
from shmcache.integrations.vllm._guests import Unsafe, find_host

__all__ = ["register"]

_BACKEND = "SHMCACHE"  # AIBrix turns the name in its variable into capitals.
_FORMAT_VERSION = 1
_TIER_WAIT_SECONDS = 0.1  # By default, AIBrix gives up on one block after 0.32 s.

# The block of the L2 cache that is being built. AIBrix does not tell a connector its dtype.
_block: contextvars.ContextVar[KVCacheBlockSpec] = contextvars.ContextVar("block")


def register(
    model: str,
    *,
    revision: str | None = None,
    settings: Mapping[str, object] | None = None,
    pool: str | None = None,
    size: int | str | None = None,
    weights_id: str | None = None,
    weights_version: str | None = None,
) -> None:
    """Make `AIBRIX_KV_CACHE_OL_L2_CACHE_BACKEND=shmcache` work in this process.

    AIBrix has a fixed list of backends, so this wraps its factory. Other backends are unaffected.
    Call it before you create a cache manager. A later call applies to later managers.

    Args:
        model: The path or Hub name of the model that this process serves. AIBrix's keys do not
            name it, so the namespace is made from the content of its weights and the KV's dtype.
        revision: The branch or commit, for a model on the Hub.
        settings: Whatever else changes the KV. In vLLM, its own settings are covered already.
        pool: The pool's name or path, as for `shmcache.attach`.
        size: If given, a pool of this size is created when there is none.
        weights_id: A name to use in place of the weights' content, as for an object store.
        weights_version: Like `weights_id`, but it only tells apart the versions of `model`.

    Raises:
        ValueError: An argument is invalid.

    Example:
        >>> from shmcache.integrations import aibrix
        >>> aibrix.register("/models/llama-3.1-8b")
    """
    if not isinstance(model, str) or not model:
        raise ValueError(f"model must be a path or a name on the Hub, not {model!r}")
    names = {"weights_id": weights_id, "weights_version": weights_version}
    options = read_options(
        {"pool": pool, "size": size, **names}, plugin.PARSERS, where="register()"
    )
    options["pool"], facts = checked_pool_name(pool), plain(settings) if settings else None
    # A wrapper from an earlier call is replaced, and not wrapped again.
    create, init = (getattr(f, "original", f) for f in (Connector.create, L2Cache.__init__))

    def connect(block: KVCacheBlockSpec) -> Connection:
        try:
            host = find_host()
        except Unsafe as reason:  # If this raised, AIBrix would stop the engine.
            logger.warning("shmcache: %s", reason)
            return Connection(options["pool"], "aibrix")
        is_made_up = host and host.config.load_config.load_format == "dummy"
        weights = plugin.model_weights(
            options,
            model,
            loaded_after=process_start(),
            revision=revision or (host.config.model_config.revision if host else None),
            unknown_because="vLLM made its weights up" if is_made_up else "",
        )
        identity = {
            "format": _FORMAT_VERSION,
            "aibrix": aibrix_kvcache.__version__,
            "dtype": str(block.block_dtype),
            "settings": facts,
        }
        if host is None:
            return plugin.connect("aibrix", model, identity, weights, options)
        identity |= host.settings
        return host.guard(plugin.connect("aibrix", model, identity, weights, options))

    def create_connector(config: ConnectorConfig, **others: Any) -> Connector:
        if config.backend_name != _BACKEND:
            return create(config, **others)
        return _PoolConnector(connect(_block.get()), config, _block.get())

    @functools.wraps(init)
    def init_l2_cache(*arguments: Any, **named: Any) -> None:
        bound = inspect.signature(init).bind(*arguments, **named).arguments
        token = _block.set(bound["block_spec"])
        try:
            init(*arguments, **named)
        finally:
            _block.reset(token)
        if bound["backend_name"] == _BACKEND and bound.get("meta_service") is not None:
            raise ValueError(
                "the pool is local to a node; unset AIBRIX_KV_CACHE_OL_META_SERVICE_BACKEND"
            )

    vars(create_connector)["original"], vars(init_l2_cache)["original"] = create, init
    Connector.create, L2Cache.__init__ = staticmethod(create_connector), init_l2_cache


class _PoolConnector(Connector):
    """Any fault of the pool is a miss, or a store that was not made."""

    name = "shmcache"
    feature = ConnectorFeature(mput_mget=True)

    def __init__(
        self, connection: Connection, config: ConnectorConfig, block: KVCacheBlockSpec
    ) -> None:
        self._connection, self._executor = connection, config.executor
        self._dtype = block.block_dtype
        self._kv_bytes = math.prod(block.block_shape) * block.block_dtype.itemsize
        signatures = (config.key_builder_signature, config.layout_signature)
        shape = (config.block_spec_signature, plain(block.tensor_spec))
        self._prefix = digest([config.namespace, *signatures, *shape]).encode()

    @classmethod
    def from_envs(cls, conn_id: str, executor: Executor, **others: Any) -> Connector:
        raise ValueError("the environment does not name the model; use register()")

    def open(self) -> Status:
        return Status.ok()

    def close(self) -> Status:
        self._connection.close()
        return Status.ok()

    async def exists(self, key: bytes) -> Status:
        chain = self._keys([key])
        found = self._connection.attempt(lambda cache: chain[0] in cache, False)
        if not found and self._connection.attempt(EngineClient.served_tiers, None):
            found = await self._run(lambda: self._look_up(chain), []) == 1
        return _status(found)

    async def get(self, key: bytes, mr: MemoryRegion) -> Status:
        return (await self.mget([key], [mr]))[0]

    async def put(self, key: bytes, mr: MemoryRegion) -> Status:
        return _status(await self._store([key], [mr]), StatusCodes.DENIED)

    async def delete(self, key: bytes) -> Status:
        self._connection.attempt(lambda cache: cache.delete(self._keys([key])[0]), False)
        return Status.ok()

    def get_batches(
        self, keys: Sequence[Any], mrs: Sequence[MemoryRegion], batch_size: int
    ) -> list[list[tuple[Any, MemoryRegion]]]:
        """Make one batch, because AIBrix would count the hits of a later one despite a gap."""
        return [list(zip(keys, mrs, strict=True))] if keys else []

    async def mget(self, keys: Sequence[bytes], mrs: Sequence[MemoryRegion]) -> list[Status]:
        chain = self._keys(keys)

        def load() -> int:
            found = self._look_up(chain)
            pages = _spans(mrs[:found])
            return self._connection.attempt(lambda c: c.get_prefix(chain[:found], pages), 0)

        loaded = await self._run(load, mrs)
        return [_status(index < loaded) for index in range(len(keys))]

    async def mput(
        self, keys: Sequence[bytes], mrs: Sequence[MemoryRegion]
    ) -> list[Status] | Status:
        """Report a refusal as one status, because AIBrix raises on a failure in a list."""
        stored = await self._store(keys, mrs)
        return [Status.ok() for _ in keys] if stored else Status(StatusCodes.DENIED)

    async def _store(self, keys: Sequence[bytes], mrs: Sequence[MemoryRegion]) -> bool:
        def store(cache: Cache) -> int:
            pages = _spans(mrs)
            finite = [is_finite(mr.data_ptr(), self._kv_bytes, self._dtype) for mr in mrs]
            if (count := [*finite, False].index(False)) < len(pages):
                self._connection.warn_not_finite()
            return cache.put_prefix(self._keys(keys[:count]), pages[:count])

        return await self._run(lambda: self._connection.attempt(store, 0), mrs) == len(keys)

    def _look_up(self, chain: Sequence[bytes]) -> int:
        return self._connection.lookup(chain, wait=_TIER_WAIT_SECONDS)

    async def _run(self, work: Callable[[], int], regions: Sequence[MemoryRegion]) -> int:
        """Run `work` off the event loop, and keep `regions` even if AIBrix gives up on it."""

        def let_go(_: object) -> None:
            for region in regions:
                region.ref_down()

        future = self._executor.submit(work)
        for region in regions:
            region.ref_up()
        future.add_done_callback(let_go)
        return int(await asyncio.wrap_future(future))

    def _keys(self, keys: Sequence[bytes]) -> list[bytes]:
        # Some of AIBrix's key builders spell out every token of the prefix.
        return [hashlib.blake2b(self._prefix + key, digest_size=32).digest() for key in keys]


def _spans(regions: Sequence[MemoryRegion]) -> list[Spans]:
    if any(region.slab.device.type != "cpu" for region in regions):
        raise ValueError("shmcache needs AIBRIX_KV_CACHE_OL_DEVICE=cpu")
    return [Spans(np.array([r.data_ptr()]), r.length, owner=r) for r in regions]


def _status(ok: bool, otherwise: StatusCodes = StatusCodes.NOT_FOUND) -> Status:
    return Status.ok() if ok else Status(otherwise)
