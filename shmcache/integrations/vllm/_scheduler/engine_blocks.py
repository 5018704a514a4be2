"""Holds, frees and reserves blocks in vLLM's `KVCacheManager`.

vLLM has no hook before a reset of its prefix cache, nor one that holds a request back without
letting later ones pass. For those two, this module wraps methods of the one manager that vLLM
binds to the connector.
"""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

from vllm.v1.request import Request

from shmcache._engine.groups import NO_BLOCK, BlockIds


class EngineBlocks:
    """The connector's access to vLLM's blocks.

    `before_reset` is called ahead of every reset of vLLM's own prefix cache.
    """

    def __init__(self, manager: Any, before_reset: Callable[[], None]) -> None:
        self._manager, self._pool = manager, manager.block_pool
        self.group_managers = manager.coordinator.single_type_managers
        self.prefix_caching = bool(manager.enable_caching)
        self._holds: Counter[int] = Counter()
        manager.reset_prefix_cache = functools.partial(
            self._reset, manager.reset_prefix_cache, before_reset
        )

    @property
    def free_blocks(self) -> int:
        return int(self._pool.get_num_free_blocks())

    def ids(self, request: Request, group: int) -> BlockIds:
        blocks = self.group_managers[group].req_to_blocks.get(request.request_id, ())
        return lambda begin, end: [NO_BLOCK if b.is_null else b.block_id for b in blocks[begin:end]]

    def local_hit(self, request: Request) -> int:
        return int(self._manager.get_computed_blocks(request)[1])

    def hold(self, ids: list[int]) -> None:
        """Keep vLLM from handing these blocks out, even if their request lets go of them."""
        self._holds.update(ids)
        self._pool.touch(self._blocks(ids))

    def release(self, ids: list[int]) -> None:
        holds = self._holds
        for block in ids:
            if (left := holds.pop(block) - 1) > 0:
                holds[block] = left
        # vLLM evicts in the order of freeing, and a prefix should lose its tail first.
        self._pool.free_blocks(self._blocks(reversed(ids)))

    def would_free_any(self, ids: list[int]) -> bool:
        """Whether no request has one of these held blocks any more."""
        return any(block.ref_cnt == self._holds[block.block_id] for block in self._blocks(ids))

    def cache_loaded(self, request: Request) -> None:
        """Put a loaded prefix into vLLM's own prefix cache, for other requests to share."""
        # vLLM keeps a window or a state only at a boundary that it believes to be shared.
        boundary = request.shared_prefix_boundary
        request.shared_prefix_boundary = request.num_computed_tokens
        self._manager.cache_blocks(request, request.num_computed_tokens)
        request.shared_prefix_boundary = boundary

    def restart(self, request: Request) -> None:
        """Take back the blocks of a request that has yet to compute, as a failed load does."""
        request.num_computed_tokens = 0
        self._manager.free(request)

    def reserve(self, request: Request, blocks: int) -> None:
        """Admit this request now only if that leaves so many blocks free.

        If it does not, vLLM ends this step's admissions, so the queue keeps its order.
        """

        def allocate_slots(owner: Request, *args: Any, **kwargs: Any) -> Any:
            self.end_reservation()
            if owner is request:
                kwargs["reserved_blocks"] = kwargs.get("reserved_blocks", 0) + blocks
            return self._manager.allocate_slots(owner, *args, **kwargs)

        self._manager.allocate_slots = allocate_slots

    def end_reservation(self) -> None:
        vars(self._manager).pop("allocate_slots", None)

    def _reset(self, reset: Callable[[], bool], before_reset: Callable[[], None]) -> bool:
        """vLLM refuses to reset while any block is in use, so the holds pause for the call."""
        before_reset()
        held = self._blocks(self._holds.elements())
        self._pool.free_blocks(held)
        try:
            return reset()
        finally:
            self._pool.touch(held)

    def _blocks(self, ids: Iterable[int]) -> list[Any]:
        return list(map(self._pool.blocks.__getitem__, ids))
