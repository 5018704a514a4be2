"""Which of vLLM's settings keep engines apart: every one that is not listed here.

A setting is listed if another field of the namespace covers it, or if it cannot change KV by more
than the order of floating-point operations, which differs from batch to batch in any case.
"""

from __future__ import annotations

import dataclasses
import os
import types
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from shmcache.integrations._common.settings import changed_settings, set_variables
from shmcache.integrations.vllm import _internals

if TYPE_CHECKING:
    from vllm.config import VllmConfig

# These settings have fields of their own in the namespace.
MODEL = ("disable_sliding_window", "model_impl", "model_class_overrides")
DRAFTER = ("method", "quantization", "parallel_drafting")
MULTIMODAL = (
    *("language_model_only", "media_io_kwargs", "mm_processor_kwargs", "mm_device_do_normalize"),
    *("mm_encoder_attn_backend", "mm_encoder_attn_dtype", "mm_encoder_fp8_scale_path"),
    *("video_pruning_rate", "video_pruning_method"),
)
ATTENTION = (
    *("flash_attn_version", "use_trtllm_attention", "disable_flashinfer_q_quantization"),
    *("use_prefill_query_quantization", "indexer_kv_dtype"),
)
LORA = ("lora_dtype", "target_modules", "enable_tower_connector_lora")

#: By the name of a part of `VllmConfig`, patterns for the names of its fields. A part whose own
#: name is listed is left out whole.
IGNORED = {
    "vllm_config": (
        *("scheduler_config", "compilation_config", "device_config", "offload_config"),
        *("kv_*_config", "ec_*_config", "weight_transfer_config", "aux_output_config"),
        *("observability_config", "logging_config", "profiler_config", "watchdog_config"),
        *("structured_outputs_config", "reasoning_config", "watermark_config", "engram_config"),
        *("quant_config", "lora_config", "instance_id", "num_hash_lookahead_tokens"),
        *("optimization_level", "performance_mode", "shutdown_timeout"),
        "model_share_config",  # Weights that are copied from its peers count as unknown.
    ),
    "model_config": (
        *MODEL,
        *("model", "model_weights", "*revision", "served_model_name", "hf_*", "config_format"),
        *("dtype", "quantization*", "allow_deprecated_quantization", "seed", "*max_model_len"),
        *("runner", "convert", "pooler_config", "is_submodel_config", "word_embeddings_untied_*"),
        *("*tokenizer*", "trust_remote_code", "allowed_*media_*", "enable_prompt_embeds"),
        *("*logprobs*", "*generation_config", "logits_processors", "masked_token_ids"),
        *("return_sampling_mask", "use_fp64_gumbel", "enable_trace_replay", "io_processor_plugin"),
        *("enforce_eager", "disable_cascade_attn", "renderer_num_workers", "*sleep_*"),
        *("enable_nccl_comm_suspend", "enable_cumem_allocator", "checkpoint_prepare_on_startup"),
    ),
    "multimodal_config": (
        *MULTIMODAL,
        *("limit_per_prompt", "*mm_embed*", "mm_processor_cache_*", "mm_shm_cache_*", "*_ipc*"),
        *("mm_hasher_algorithm", "mm_encoder_tp_mode", "mm_encoder_fp8_scale_save_*"),
        *("interleave_mm_strings", "skip_mm_profiling"),
    ),
    "cache_config": (
        *("*block_size", "kv_cache_layout", "cache_dtype", "sliding_window", "is_attention_free"),
        *("*page_size_padded", "*num_*blocks*", "gpu_memory_utilization", "kv_cache_memory_bytes"),
        *("kv_cache_size_tokens", "kv_cache_max_concurrency", "*extensible_kv_cache*"),
        *("enable_prefix_caching", "prefix_*", "cache_hit_alignment_tokens", "kv_offloading_*"),
        *("mamba_cache_mode", "enable_mamba_shared_prefix_checkpoint", "_block_size_resolved"),
    ),
    "parallel_config": (
        *("tensor_parallel_size", "pipeline_parallel_size", "*data_parallel_*", "dp_sync_interval"),
        *("world_size", "rank", "node_rank", "nnodes", "master_*", "_coord_store_port", "_api_*"),
        *("is_moe_model", "enable_expert_parallel", "enable_ep_weight_filter", "*eplb*"),
        *(
            "expert_placement_strategy",
            "*all2all_backend*",
            "all2all_timeout_seconds",
            "*elastic_ep*",
            "mori_ep_v2",
        ),
        *("enable_dbo", "dbo_*", "ubatch_size", "enable_hc_sp", "enable_batch_sharded_sampling"),
        *("dcp_comm_backend", "dcp_q_replicate", "*cp_kv_cache_interleave_size", "_allow_auto_*"),
        *("disable_custom_all_reduce", "disable_nccl_for_dp_*", "enable_shm_tensor_arena"),
        *("ray_*", "placement_group", "*distributed_*", "*numa_bind*", "assigned_physical_gpu_ids"),
        *("max_parallel_loading_workers", "worker_extension_cls", "*fault_tolerance*"),
    ),
    "load_config": (
        *("load_format", "model_loader_extra_config", "ignore_patterns", "download_dir", "device"),
        *(
            "*safetensors_*",
            "use_tqdm_on_load",
            "pt_load_map_location",
            "release_weight_page_cache",
        ),
    ),
    "attention_config": (
        *ATTENTION,
        *("*backend", "backend_per_kind", "*_splits_for_cuda_graph", "*_min_split_kv", "flex_*"),
        *("indexer_tp_shard_min_rows", "indexer_sparse_logits", "*indexer*_cp", "sparse_mla_*"),
    ),
    "mamba_config": ("*backend", "ssu_algorithm"),
    "kernel_config": (
        "ir_op_priority",
        "*_autotune",
        "*_warmup",
        "sparse_indexer_topk_backend",
        "deepep_v2_do_*",
    ),
    "speculative_config": (
        *DRAFTER,
        *("model", "*revision", "max_model_len", "enforce_eager", "target_*", "draft_*_config"),
        *("num_speculative_tokens*", "*tensor_parallel_size", "*_eplb", "*_redundant_experts"),
        *("prompt_lookup_*", "suffix_decoding_*", "synthetic_*", "fly_*", "*_sample_method"),
        *("enable_adaptive_verification", "use_local_argmax_reduction", "*_topk", "xpress_topc"),
        *("draft_lm_head_quantization", "attention_backend", "disable_padded_drafter_batch"),
        *("disable_eagle_block_drop", "disable_lookahead_block_hashes", "custom_method"),
        *("draft_temperature_scale", "prefill_skip_draft_verification"),
    ),
    "lora_config": (
        *LORA,
        *("max_*", "default_mm_loras", "fully_sharded_loras", "specialize_active_lora"),
        "split_k_reduction",
    ),
}

#: Patterns for the names of environment variables, without "VLLM_".
IGNORED_VARIABLES = (
    # How vLLM was built, and where it finds things.
    *("TARGET_DEVICE", "MAIN_CUDA_VERSION", "*PRECOMPILED*", "*BUILD_*", "IMAGE_TAG", "PLUGINS"),
    *("SKIP_VERSION_SUFFIX", "*_ROOT", "*_PATH", "*_DIR", "*_FOLDER", "ASSETS_CACHE*"),
    *("USE_MODELSCOPE", "HAS_FLASHINFER_CUBIN", "ENABLE_CUDA_COMPATIBILITY", "FASTSAFETENSORS_*"),
    # Logging, debugging and limits.
    *("*LOG_*", "*_LOG", "*LOGGING*", "*DEBUG*", "*USAGE_*", "DO_NOT_TRACK", "TRACE_FUNCTION"),
    *("*_PROFILING", "*_CHECK", "*_NANS*", "*TIMEOUT*", "*_INTERVAL", "MAX_*", "ALLOW_*"),
    *("*_MB", "*_BYTES", "*_SIZE", "*_THRESHOLD", "*_MIN_TOKENS", "*_THREADS", "*_NAME*"),
    # The server, tokens and sampling.
    *("*API_*", "ENABLE_COHERE_API", "HTTP_*", "SERVER_DEV_MODE", "*RUST_*", "USE_FASTOKENS"),
    *("CHAT_TEMPLATE_*", "*TOOL_*", "GPT_OSS_*", "SYSTEM_START_DATE", "*_PARSER_*", "MEDIA_*"),
    *("*SAMPLER*", "BEAM_*", "V1_USE_OUTLINES_CACHE", "DISABLE_REQUEST_ID_*", "KV_EVENTS_*"),
    *("LORA_*", "KEEP_ALIVE_*", "ADAPTIVE_VERIFICATION_*", "STRICT_QUANT_SCHEME", "RELOAD_MODE"),
    # Processes, memory and communication.
    *("*_IP", "*_HOST", "*PORT", "DP_*", "RAY_*", "WORKER_*", "ENABLE_V1_MULTIPROCESSING"),
    *("CPU_KVCACHE_SPACE", "CPU_OMP_*", "CPU_NUM_OF_*", "CPU_CI_ENV", "CPU_ATTN_SPLIT_KV"),
    *("*NCCL*", "*ALLREDUCE*", "DEEPEP_*", "MORI_*", "MOONCAKE_*", "P2P_*", "*NIC_*", "*DCP_*"),
    *("ELASTIC_EP_*", "DISTRIBUTED_*", "DBO_*", "*OFFLOAD*", "WSL2_*", "MEMORY_PROFILER_*"),
    *("USE_SPINLOOP_EXT", "RANDOMIZE_DP_*", "REPLICATE_EMBED", "*_SHARD_SP_*", "*_STREAM"),
    *("CONFIDENTIAL_COMPUTE", "*LOCALITY*", "*LOCALIZE*"),
    # Compilation, and choices between kernels of the same precision.
    *("*COMPILE*", "*AOT_*", "*CUDAGRAPH*", "*INDUCTOR*", "*AUTOTUNE*", "*WARMUP*", "*_PADDING"),
    *("USE_BYTECODE_HOOK", "USE_LAYERNAME", "ENABLE_PREGRAD_PASSES", "ENABLE_STARTUP_PLAN"),
    *("USE_V2_MODEL_RUNNER", "USE_TRITON_AWQ", "TRITON_*", "USE_FUSED_*", "*SKINNY_GEMM"),
    *("MARLIN_USE_ATOMIC_ADD", "ZENTORCH_WEIGHT_PREPACK"),
    # The fields that describe the pages cover these.
    *("KV_CACHE_LAYOUT", "PP_LAYER_PARTITION", "MLA_DISABLE"),
)


def changed(config: VllmConfig) -> dict[str, Any]:
    """Return the settings that may change KV, are not at their defaults, and have no field."""
    found = _changed_in("vllm_config", config)
    parallel = config.parallel_config
    if str(parallel.worker_cls).startswith("vllm."):  # The platform has replaced "auto".
        found.pop("worker_cls", None)
    if parallel.decode_context_parallel_size > 1:
        found["cp_kv_cache_interleave_size"] = parallel.cp_kv_cache_interleave_size
    else:  # vLLM 0.35 fills this in for every drafter.
        found.pop("draft_decode_context_parallel_size", None)
    return found


def changed_for_adapters(config: VllmConfig) -> dict[str, Any]:
    """Like `changed`, for the settings that matter only to requests with an adapter."""
    return _changed_in("lora_config", config.lora_config) if config.lora_config else {}


def changed_variables() -> dict[str, str]:
    """Return vLLM's environment variables that may change KV, and are not at their defaults."""
    readers = _internals.get("environment_variables")
    names = [name for name in readers if name.startswith("VLLM_")]
    found = {}
    for name, text in set_variables(names, [f"VLLM_{p}" for p in IGNORED_VARIABLES]).items():
        try:
            if (value := readers[name]()) != _default_of(readers[name], name):
                found[name] = str(value)
        except (ValueError, TypeError):  # vLLM would refuse this value if it ever read it.
            found[name] = text
    return found


def _changed_in(part_name: str, part: Any) -> dict[str, Any]:
    ignored = IGNORED.get(part_name, ())
    inner = {
        field.name: value
        for field in dataclasses.fields(part)
        if field.name in IGNORED and dataclasses.is_dataclass(value := getattr(part, field.name))
    }
    found = changed_settings(part, [*ignored, *inner])
    for name, value in inner.items():
        if name not in ignored:
            for setting, text in _changed_in(name, value).items():
                found[f"{name}.{setting}" if setting in found else setting] = text
    return found


def _default_of(read: Callable[[], Any], name: str) -> Any:
    """What vLLM's reader of a variable gives when that is unset.

    Other threads are using the real environment. So the reader, and each function of its module
    that it may call, is given an `os` of its own.
    """
    environment = {other: text for other, text in os.environ.items() if other != name}
    scope = dict(read.__globals__)

    def rebound(function: Any) -> Any:
        code, defaults, cells = function.__code__, function.__defaults__, function.__closure__
        return types.FunctionType(code, scope, None, defaults, cells)

    for other, value in read.__globals__.items():
        if isinstance(value, types.FunctionType) and value.__globals__ is read.__globals__:
            scope[other] = rebound(value)
    replaced = {"environ": environment, "getenv": environment.get}
    scope["os"] = types.SimpleNamespace(**vars(os) | replaced)
    return rebound(read)()
