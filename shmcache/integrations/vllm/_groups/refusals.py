"""The engines that the connector cannot serve. Each is refused at start-up, by name."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from vllm.config import VllmConfig
from vllm.model_executor.layers.attention import PrefillPrefixLMAttention

from shmcache.integrations.vllm._groups.description import GroupDescription

_FAMILIES = {
    "CrossAttention": "encoder-decoder models such as Whisper, Canary and Nemotron Parse",
    "EncoderOnlyAttention": "encoder-only models such as BERT and RoBERTa",
    "HiddenStateCache": "the extraction of hidden states (HiddenStateCacheSpec)",
    "HiSparse": "HiSparse, which keeps the KV of DeepSeek-V3.2 and GLM-5 on the host",
}


def refusal(config: VllmConfig, what: str) -> ValueError:
    return ValueError(
        f"ShmCacheConnector does not support {what}, as in this engine "
        f"({config.model_config.architecture}). Change that, or start it without the connector."
    )


def refuse_unsupported(config: VllmConfig, groups: Sequence[GroupDescription]) -> None:
    reasons = [*_unsupported_settings(config), *_unsupported_groups(config, groups)]
    if reasons:
        raise refusal(config, " or ".join(dict.fromkeys(reasons)))


def _unsupported_settings(config: VllmConfig) -> Iterator[str]:
    parallel = config.parallel_config
    if parallel.prefill_context_parallel_size > 1:
        yield "context parallelism in prefill"
    if parallel.distributed_executor_backend == "external_launcher" and parallel.world_size > 1:
        yield "external_launcher, whose schedulers must all see the same hits"
    model, layers = config.model_config, config.compilation_config.static_forward_context.values()
    reads_ahead = any(isinstance(layer, PrefillPrefixLMAttention) for layer in layers)
    if reads_ahead or model.is_diffusion or config.attention_config.use_non_causal:
        yield "non-causal attention, which HRM-Text and diffusion language models use"
    if model.pooler_config and not model.is_prefix_caching_supported:
        yield "pooling that reads the whole prompt, which many embedding models use"


def _unsupported_groups(config: VllmConfig, groups: Sequence[GroupDescription]) -> Iterator[str]:
    if not any(group.stored for group in groups):
        yield "a model without a KV cache"
    for group in groups:
        for kind in group.unknown_kinds:
            families = (text for name, text in _FAMILIES.items() if kind.startswith(name))
            yield next(families, f"KV of the kind {kind}")
        if not group.transferable and not group.unknown_kinds:
            yield "cache groups that vLLM keeps out of transfers"
        if group.is_state and not config.cache_config.enable_prefix_caching:
            yield (
                "Mamba state without --enable-prefix-caching, which Qwen3.5, Nemotron, Granite "
                "and other hybrid models need in order to keep a reusable state"
            )
