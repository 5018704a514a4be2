"""How chunks map to the blocks of each cache group, and which engines are refused."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from vllm.config import VllmConfig
from vllm.v1.kv_cache_interface import KVCacheConfig, UniformTypeKVCacheSpecs

from shmcache.integrations.vllm.messages import Rows
from shmcache.transfer.pages import SKIP, BlockTable

# By exact class: a subclass may keep state that is not a function of the tokens before it.
_FULL = {"FullAttentionSpec", "MLAAttentionSpec"}
_WINDOWED = {"SlidingWindowSpec", "SlidingWindowMLASpec", "ChunkedLocalAttentionSpec"}


@dataclass(frozen=True)
class Group:
    block_tokens: int
    #: Blocks that a chunk's tokens fill.
    span: int
    #: How many of those, from the end, are stored. A hit ends at the end of a chunk, so a
    #: window shorter than a chunk never needs the others, which the engine may have freed.
    stored: int
    #: Whether each chunk is the child of the one before. The pool evicts only leaves, so a
    #: chain would make a windowed group keep all its history for the sake of the last window.
    chained: bool

    def rows_to_load(self, blocks: Sequence[Any], local_tokens: int, end: int) -> Rows:
        """Leaves out blocks outside the window, and the local hit's, which others may read."""
        held = local_tokens // self.block_tokens
        table = self._table(blocks, held // self.span, end, held)
        needed = np.flatnonzero((table != SKIP).any(axis=1))
        table = table[needed[0] if len(needed) else len(table) :]
        return Rows(end - len(table), table)

    def rows_to_save(self, blocks: Sequence[Any], first: int, end: int) -> Rows:
        """Leaves out chunks that have slid out of the window, wholly or in part."""
        table = self._table(blocks, first, end, 0)
        broken = np.flatnonzero((table == SKIP).any(axis=1))
        table = table[broken[-1] + 1 if len(broken) else 0 :]
        return Rows(end - len(table), table)

    def _table(self, blocks: Sequence[Any], first: int, end: int, held: int) -> BlockTable:
        table = np.full((end - first) * self.span, SKIP, dtype=np.int64)
        begin = max(held, first * self.span)
        ids = [SKIP if b.is_null else b.block_id for b in blocks[begin : end * self.span]]
        table[begin - first * self.span :][: len(ids)] = ids
        return table.reshape(-1, self.span)[:, -self.stored :]


def layer_specs(group: Any) -> dict[str, Any]:
    spec = group.kv_cache_spec
    own = spec.kv_cache_specs if isinstance(spec, UniformTypeKVCacheSpecs) else {}
    return {name: own.get(name, spec) for name in group.layer_names}


def describe_groups(config: KVCacheConfig, chunk_tokens: int) -> list[Group]:
    specs = [_specs_in(group)[0] for group in config.kv_cache_groups]
    unit = math.lcm(*(spec.block_size for spec in specs))
    if chunk_tokens % unit:
        raise ValueError(
            f"chunk_tokens is {chunk_tokens}, but must be a multiple of the block size, {unit}. "
            f"Set it to {math.ceil(chunk_tokens / unit) * unit} in kv_connector_extra_config."
        )
    full = [type(spec).__name__ in _FULL for spec in specs]
    groups = []
    for index, spec in enumerate(specs):
        stored = span = chunk_tokens // spec.block_size
        if retained := getattr(spec, "num_retained_tokens", 0):
            stored = min(span, math.ceil((retained + 1) / spec.block_size))
        # With no full attention one group is chained even so, to keep a miss cheap to find.
        chained = full[index] or (index == 0 and not any(full))
        groups.append(Group(spec.block_size, span, stored, chained))
    return groups


def refuse_unsupported(config: VllmConfig, kv_config: KVCacheConfig) -> None:
    if reasons := list(dict.fromkeys(_unsupported(config, kv_config))):
        raise refusal(" or ".join(reasons))


def refusal(what: str) -> ValueError:
    return ValueError(
        f"ShmCacheConnector does not support {what}. "
        "Change that, or start this engine without the connector."
    )


def _specs_in(group: Any) -> list[Any]:
    spec = group.kv_cache_spec
    uniform = isinstance(spec, UniformTypeKVCacheSpecs)
    return list(spec.kv_cache_specs.values()) if uniform else [spec]


def _unsupported(config: VllmConfig, kv_config: KVCacheConfig) -> Iterator[str]:
    parallel = config.parallel_config
    if parallel.decode_context_parallel_size > 1 or parallel.prefill_context_parallel_size > 1:
        yield "context parallelism"
    if parallel.nnodes_within_dp > 1:
        yield "ranks on other nodes"
    if parallel.distributed_executor_backend == "external_launcher" and parallel.world_size > 1:
        yield "external_launcher, whose schedulers must all see the same hits"
    if config.model_config.is_diffusion or config.attention_config.use_non_causal:
        yield "non-causal attention"
    if not kv_config.kv_cache_groups:
        yield "a model without a KV cache"
    for group in kv_config.kv_cache_groups:
        if group.host_resident or not group.enable_kv_transfer:
            yield "cache groups that vLLM keeps out of transfers"
        for spec in _specs_in(group):
            kind = type(spec).__name__
            if "Mamba" in kind:
                yield "Mamba state"
            elif kind not in _FULL | _WINDOWED:
                yield f"KV of the kind {kind}"
            elif spec.tokens_per_state != 1 or not spec.prefix_cacheable:
                yield "compressed or replayed KV"
            elif getattr(spec, "non_causal", False):
                yield "non-causal attention"
