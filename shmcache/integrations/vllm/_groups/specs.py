"""Reads vLLM's description of a cache group, which changed shape in 0.35."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

# By exact class: a subclass may keep state that is not a function of the tokens before it.
# Up to 0.34 a layer's spec says how it attends; from 0.35 on, the group's manager does.
_FULL = {"FullAttentionSpec", "MLAAttentionSpec", "FullAttentionManager"}
_WINDOWED = {
    *("SlidingWindowSpec", "SlidingWindowMLASpec", "ChunkedLocalAttentionSpec"),
    *("SlidingWindowManager", "ChunkedLocalAttentionManager"),
}
_SERVED = _FULL | _WINDOWED | {"AttentionSpec"}


@dataclass(frozen=True)
class GroupSpec:
    block_tokens: int
    #: This pipeline stage's layers, each with the form of its pages.
    layers: dict[str, Any]
    #: Whether attention reads every earlier token.
    full: bool
    #: How many tokens a sliding window keeps, or 0 if there is none.
    retained_tokens: int
    #: What the connector cannot serve in this group, by name.
    obstacles: list[str]

    @classmethod
    def of(cls, group: Any) -> GroupSpec:
        if hasattr(group, "manager_cls"):
            layers, specs = group.kv_cache_specs, list(group.distinct_specs)
            policy, kind = group, group.manager_cls.__name__
            retained = group.sliding_window_reach
        else:
            own = getattr(group.kv_cache_spec, "kv_cache_specs", {})
            layers = {name: own.get(name, group.kv_cache_spec) for name in group.layer_names}
            specs = list(own.values()) or [group.kv_cache_spec]
            policy, kind = specs[0], type(specs[0]).__name__
            retained = getattr(policy, "num_retained_tokens", 0)
        obstacles = [
            "Mamba state" if "Mamba" in name else f"KV of the kind {name}"
            for name in (kind, *(type(spec).__name__ for spec in specs))
            if name not in _SERVED
        ]
        if not obstacles and not (
            policy.prefix_cacheable and all(spec.tokens_per_state == 1 for spec in specs)
        ):
            obstacles.append("compressed or replayed KV")
        if group.host_resident or not group.enable_kv_transfer:
            obstacles.append("cache groups that vLLM keeps out of transfers")
        return cls(policy.block_size, layers, kind in _FULL, retained, obstacles)
