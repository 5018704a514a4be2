"""The connector's hold on the blocks and the steps of vLLM's scheduler."""

from __future__ import annotations

import contextlib
import functools
import itertools
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from vllm.v1.request import Request

from shmcache._transfer import SKIP
from shmcache.integrations.vllm._internals import exported_states, get, require, version, wrap

#: vLLM offers a recurrent state as its group, its block, and the tokens that it has taken in.
OfferedState = tuple[int, int, int]


class EngineBlocks:
    """Holds, frees and reserves blocks in vLLM's `KVCacheManager`.

    vLLM has no hook around a reset of its prefix cache or an allocation, nor one that holds a
    request back without letting later ones pass. For those, this wraps methods of the one manager
    that vLLM binds to the connector.
    """

    def __init__(self, manager: Any) -> None:
        require("KVCacheManager", manager)
        require("BlockPool", manager.block_pool)
        require("KVCacheBlock", manager.block_pool.blocks[0])
        self._manager, self._pool = manager, manager.block_pool
        self.group_managers = manager.coordinator.single_type_managers
        for group_manager in self.group_managers:
            require("SingleTypeKVCacheManager", group_manager)
        self.prefix_caching = bool(manager.enable_caching)
        self._holds: Counter[int] = Counter()

    def watch_resets(self, before: Callable[[], None], after: Callable[[], None]) -> None:
        """Call `before` ahead of each reset of vLLM's prefix cache, and `after` if it succeeds."""
        reset = self._manager.reset_prefix_cache
        self._manager.reset_prefix_cache = functools.partial(self._reset, reset, before, after)

    def watch_allocations(self, note: Callable[[list[Any]], None]) -> None:
        """Call `note` with the blocks that vLLM hands out for new KV."""
        allocate = self._pool.get_new_blocks

        def get_new_blocks(*arguments: Any, **keywords: Any) -> Any:
            note(blocks := allocate(*arguments, **keywords))
            return blocks

        self._pool.get_new_blocks = get_new_blocks

    @property
    def free_blocks(self) -> int:
        return int(self._pool.get_num_free_blocks())

    @property
    def holds_any(self) -> bool:
        return bool(self._holds)

    def ids(self, request: Request, group: int) -> Callable[[int, int], list[int]]:
        """A function that gives a slice of the request's block table, with SKIP for its gaps."""
        blocks = self._manager.get_blocks(request.request_id).blocks[group]
        return lambda begin, end: [SKIP if b.is_null else b.block_id for b in blocks[begin:end]]

    def state_at(self, request: Request, group: int, tokens: int) -> OfferedState:
        """The state in the request's block table after so many tokens. Its block may be SKIP."""
        index = -(-tokens // self.group_managers[group].block_size)
        return group, next(iter(self.ids(request, group)(index - 1, index)), SKIP), tokens

    def offered_states(self, output: Any, request: Request) -> list[OfferedState]:
        """The states that will be whole after this step.

        An offer may be a step old, and vLLM may have given its block to another request since.
        """
        name, begin, whole = request.request_id, request.num_computed_tokens, []
        for offer in output.kv_connector_block_state.boundary_state_offloads.get(name, ()):
            group, block, tokens = offer
            if (tokens - begin, block) == exported_states(output).get(group, {}).get(name):
                whole.append(offer)
            elif tokens % self.group_managers[group].block_size:
                # The request goes on in its own block, which this step first copies.
                copy = self.state_at(request, group, tokens)[1], block
                if tokens == begin and copy in (output.kv_cache_block_copies or ()):
                    whole.append(offer)
            elif offer == self.state_at(request, group, tokens):
                whole.append(offer)
        return whole

    @contextlib.contextmanager
    def copied_states(
        self, output: Any, request: Request, groups: Sequence[int]
    ) -> Iterator[list[OfferedState]]:
        """Have this step copy the states with which it begins, if there are blocks for that.

        The copies are freed on leaving, unless they are held by then.
        """
        tokens, copies = request.num_computed_tokens, output.kv_cache_block_copies or []
        sources = [self.state_at(request, group, tokens)[1] for group in groups]
        unready = {SKIP, *(target for _, target in copies)}
        # vLLM may have freed already the blocks that this step copies or exports a state to.
        exports = (pair for group in exported_states(output).values() for pair in group.values())
        in_use = list({*itertools.chain(*copies), *(block for _, block in exports)})
        self.hold(in_use)
        is_possible = self.free_blocks >= len(groups) and unready.isdisjoint(sources)
        targets = self._pool.get_new_blocks(len(groups)) if is_possible else []
        self.release(in_use)
        if ids := [block.block_id for block in targets]:
            output.kv_cache_block_copies = [*copies, *map(get("KVCacheBlockCopy"), sources, ids)]
        try:
            yield [(group, block, tokens) for group, block in zip(groups, ids, strict=False)]
        finally:
            self._pool.free_blocks(targets)

    def last_kept_state(self, request: Request) -> int:
        """The position near the end of a hybrid's prompt at which vLLM keeps a state unasked."""
        tokens, unit = int(request.num_prompt_tokens), int(self._pool.hash_block_size)
        if version() < (0, 35) and self._manager.use_eagle:  # It backs off for a drafter.
            return tokens // unit * unit - unit
        return (tokens - max(1, int(self._pool.num_hash_lookahead_tokens))) // unit * unit

    def all_ids(self, request: Request, tokens: int = sys.maxsize) -> set[int]:
        """The blocks that hold the request's first tokens, in every group."""
        ends = (-(-tokens // manager.block_size) for manager in self.group_managers)
        tables = (self.ids(request, group)(0, end) for group, end in enumerate(ends))
        return set().union(*tables) - {SKIP}

    def uncache(self, ids: set[int] | None) -> None:
        """Keep later requests from hitting these blocks in vLLM's own cache. None means all."""
        self._manager.evict_blocks(set(range(len(self._pool.blocks))) if ids is None else ids)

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
        """Take back the blocks of a request that has yet to compute, so that it starts anew."""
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

    def _reset(
        self, reset: Callable[[], bool], before: Callable[[], None], after: Callable[[], None]
    ) -> bool:
        """vLLM refuses to reset while any block is in use, so the holds pause for the call."""
        before()
        held = self._blocks(self._holds.elements())
        self._pool.free_blocks(held)
        try:
            succeeded = reset()
        finally:
            self._pool.touch(held)
        if succeeded:
            after()
        return succeeded

    def _blocks(self, ids: Iterable[int]) -> list[Any]:
        return list(map(self._pool.blocks.__getitem__, ids))


def end_steps_at(request: Request, positions: Iterable[int]) -> None:
    """Have a hybrid's prefill end a step at each of these positions, so that a state is left."""
    wrap(get("Scheduler"), "_mamba_block_aligned_split", _split_step)
    vars(request)["shmcache_step_ends"] = sorted(positions)


def _split_step(
    split: Callable[..., int],
    scheduler: Any,
    request: Request,
    tokens: int,
    *hits: int,
    **more: Any,
) -> int:
    """`hits` are the tokens from vLLM's own cache and from a connector, at an admission."""
    tokens = split(scheduler, request, tokens, *hits, **more)
    start = request.num_computed_tokens + sum(hits[:2])
    lengths = (end - start for end in vars(request).get("shmcache_step_ends", ()))
    return min(tokens, next((length for length in lengths if length > 0), tokens))
