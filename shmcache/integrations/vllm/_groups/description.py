"""Reads vLLM's description of a cache group, and names the strategy for each kind of group."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from vllm.config import VllmConfig
from vllm.v1.kv_cache_interface import KVCacheConfig

from shmcache._engine.groups import Group
from shmcache.integrations.vllm._groups.draft_window import DraftWindowGroup
from shmcache.integrations.vllm._groups.prompt_window import PromptWindowGroup
from shmcache.integrations.vllm._groups.state import StateGroup
from shmcache.integrations.vllm._groups.window import WindowGroup

# Kinds are known by their exact class, because a subclass may keep KV that is not a function of
# the tokens before it. Up to vLLM 0.34 a layer's spec tells the kind; from 0.35 on, the manager.
_STRATEGIES: dict[str, type[Group] | None] = {
    "FullAttention": Group,
    "MLAAttention": Group,
    "SinkFullAttention": Group,
    "RSWA": PromptWindowGroup,
    "SlidingWindow": WindowGroup,
    "SlidingWindowMLA": WindowGroup,
    "ChunkedLocalAttention": WindowGroup,
    "DFlashSlidingWindow": DraftWindowGroup,
    "Mamba": StateGroup,
    "CircularBuffer": None,  # It is empty at the end of every chunk.
    "Attention": None,  # From 0.35 on this spec describes only the pages.
}


@dataclass(frozen=True)
class GroupDescription:
    kind: str
    #: How many tokens a block covers, over all the ranks of decode context parallelism.
    block_tokens: int
    #: The distinct specs of the group's layers.
    specs: list[Any]
    #: How many tokens a sliding window keeps, or 0 if there is none.
    retained_tokens: int
    #: False for a group that vLLM rebuilds after a hit, which is neither saved nor loaded.
    stored: bool
    transferable: bool

    @property
    def unknown_kinds(self) -> list[str]:
        kinds = (self.kind, *(_kind(type(spec)) for spec in self.specs))
        return [kind for kind in kinds if kind not in _STRATEGIES]

    @property
    def is_state(self) -> bool:
        return _STRATEGIES.get(self.kind) is StateGroup

    @property
    def needs_whole_chunks(self) -> bool:
        """Whether computing a hit's last token a second time would corrupt this group."""
        return not self.stored or any(spec.tokens_per_state != 1 for spec in self.specs)

    def strategy(self, manager: Any, chunk_tokens: int) -> Group:
        make = _STRATEGIES[self.kind]
        assert make is not None
        if issubclass(make, WindowGroup):
            return make(manager, chunk_tokens, self.retained_tokens)
        return make(self.block_tokens, chunk_tokens)


def describe_groups(config: VllmConfig, kv_config: KVCacheConfig) -> list[GroupDescription]:
    dcp = config.parallel_config.decode_context_parallel_size
    return [_describe(group, dcp) for group in kv_config.kv_cache_groups]


def _describe(group: Any, dcp: int) -> GroupDescription:
    if hasattr(group, "manager_cls"):
        specs, policy, kind = list(group.distinct_specs), group, _kind(group.manager_cls)
        retained = group.sliding_window_reach
    else:
        by_layer = getattr(group.kv_cache_spec, "kv_cache_specs", {})
        specs = list(by_layer.values()) or [group.kv_cache_spec]
        policy, kind = specs[0], _kind(type(specs[0]))
        retained = getattr(policy, "num_retained_tokens", 0)
    return GroupDescription(
        kind,
        policy.block_size * (dcp if policy.dcp_sharded else 1),
        specs,
        retained,
        stored=policy.prefix_cacheable,
        transferable=group.enable_kv_transfer and not group.host_resident,
    )


def _kind(cls: type) -> str:
    return cls.__name__.removesuffix("Spec").removesuffix("Manager")
