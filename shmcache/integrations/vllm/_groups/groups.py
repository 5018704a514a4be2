"""How chunks map to the blocks of each cache group, and which engines are refused."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from vllm.config import VllmConfig
from vllm.model_executor.layers.attention import PrefillPrefixLMAttention
from vllm.v1.kv_cache_interface import KVCacheConfig

from shmcache._transfer.pages import SKIP, BlockTable
from shmcache.integrations.vllm._groups.specs import GroupSpec
from shmcache.integrations.vllm._messages import Rows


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
        if table.min() == SKIP:
            table = table[np.flatnonzero((table == SKIP).any(axis=1))[-1] + 1 :]
        return Rows(end - len(table), table)

    def _table(self, blocks: Sequence[Any], first: int, end: int, held: int) -> BlockTable:
        table = np.full((end - first) * self.span, SKIP, dtype=np.int64)
        begin = max(held, first * self.span)
        ids = [SKIP if b.is_null else b.block_id for b in blocks[begin : end * self.span]]
        table[begin - first * self.span :][: len(ids)] = ids
        return table.reshape(-1, self.span)[:, -self.stored :]


def describe_groups(config: KVCacheConfig, chunk_tokens: int) -> list[Group]:
    specs = [GroupSpec.of(group) for group in config.kv_cache_groups]
    unit = math.lcm(*(spec.block_tokens for spec in specs))
    if chunk_tokens % unit:
        raise ValueError(
            f"chunk_tokens is {chunk_tokens}, but must be a multiple of the block size, {unit}. "
            f"Set it to {math.ceil(chunk_tokens / unit) * unit} in kv_connector_extra_config."
        )
    groups = []
    for index, spec in enumerate(specs):
        stored = span = chunk_tokens // spec.block_tokens
        if spec.retained_tokens:
            stored = min(span, math.ceil((spec.retained_tokens + 1) / spec.block_tokens))
        # With no full attention one group is chained even so, to keep a miss cheap to find.
        chained = spec.full or (index == 0 and not any(other.full for other in specs))
        groups.append(Group(spec.block_tokens, span, stored, chained))
    return groups


def refuse_unsupported(config: VllmConfig, kv_config: KVCacheConfig) -> None:
    if reasons := list(dict.fromkeys(_unsupported(config, kv_config))):
        raise refusal(" or ".join(reasons))


def refusal(what: str) -> ValueError:
    return ValueError(
        f"ShmCacheConnector does not support {what}. "
        "Change that, or start this engine without the connector."
    )


def _unsupported(config: VllmConfig, kv_config: KVCacheConfig) -> Iterator[str]:
    parallel = config.parallel_config
    if parallel.decode_context_parallel_size > 1 or parallel.prefill_context_parallel_size > 1:
        yield "context parallelism"
    if parallel.nnodes_within_dp > 1:
        yield "ranks on other nodes"
    if parallel.distributed_executor_backend == "external_launcher" and parallel.world_size > 1:
        yield "external_launcher, whose schedulers must all see the same hits"
    model, layers = config.model_config, config.compilation_config.static_forward_context.values()
    reads_ahead = any(isinstance(layer, PrefillPrefixLMAttention) for layer in layers)
    if reads_ahead or model.is_diffusion or config.attention_config.use_non_causal:
        yield "non-causal attention"
    if model.pooler_config and not model.is_prefix_caching_supported:
        yield "pooling that reads the whole prompt"
    if not kv_config.kv_cache_groups:
        yield "a model without a KV cache"
    for group in kv_config.kv_cache_groups:
        yield from GroupSpec.of(group).obstacles
