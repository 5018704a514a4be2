"""Which of SGLang's settings keep servers apart: every one that is not listed here.

A setting is listed if something else in the namespace or the key covers it, or if it cannot change
KV by more than the order of floating-point operations, which differs from batch to batch anyway.
"""

from __future__ import annotations

from typing import Any

from shmcache._util.text import matches_any
from shmcache.integrations._common.settings import plain, set_variables
from shmcache.integrations.sglang import _internals

#: For each of SGLang's groups of arguments, patterns for the names that do not count.
_IGNORED = {
    "device": "*",
    "disagg": "*",
    "schedule": "*",
    "serving": "*",
    "exec.graph": "*",
    "exec.overlap": "*",
    "observability": """
        log_* *_log_* *_logging *metric* *_buckets bucket_* *trace* otlp_* kv_events_config
        load_* crash_dump_folder gc_* stat_loggers kv_canary* debug_* msprobe_*""",
    "model": """
        model_path revision download_dir trust_remote_code model_checksum delete_ckpt_*
        disable_normalize_embedding inkling2_tool_call_* *_save_path *_export_path
        startup_weight_load_mode custom_weight_loader weight_loader_* remote_instance_*
        engine_info_* checkpoint_engine_* weight_cache_socket weight_cache_timeout
        weight_cache_transport""",
    "exec.features": """
        enable_fp32_lm_head enable_memory_saver *_cpu_backup enable_custom_logit_processor
        *watermark* *return_* aux_hidden_state_capture enable_prefill_weight_versions sampling_*""",
    "exec.kernel": "sampling_backend grammar_backend *autotune* triton_attention_*",
    "exec.mamba": """
        disable_mamba_decode_tracking mamba_max_states_per_path hybrid_cache_checkpoints_level
        *radix* mamba_track_interval int8_mamba_ckpt_size""",
    "exec.comm": "*nvtx* *nccl* *symm_mem *all_reduce *allreduce* enable_mscclpp boundary_*",
    "exec.moe": """
        *all_reduce ep_* *eplb* expert_* *elastic_* init_expert_location deepep_mode deepep_config
        mooncake_* enable_waterfill *shared_experts_fusion *paged_experts* kt_cpuinfer
        kt_threadpool_count""",
    "exec.offload": "*offload*",
    "lora": """
        enable_lora* max_* lora_paths *_eviction_policy lora_backend lora_strict_loading
        lora_drain_*""",
    "memory": "*radix* *hicache* enable_hierarchical_cache *linker* *lmcache* *flexkv*",
    "mm": """
        *able_multimodal enable_broadcast_* *_cache* mm_enable_dp_encoder *_worker_num *media*
        limit_mm_* mm_feature_transport""",
    "parallel": """
        *_port dist_* nnodes node_rank *_size pp_* load_balance_method dcp_* *lm_head* *_attn_tp*
        enable_dp_attention_* *layernorm_sp* enable_p2p_check ep_join_*""",
    "spec": """
        speculative_draft_model_path *_revision *_num_steps *_topk *_num_draft_tokens *_block_size
        *_pool_size speculative_dspark_* speculative_accept_* speculative_use_* *_token_map
        *_reduction speculative_adaptive* spec_trace_dir speculative_ngram_*""",
}

#: Patterns for the names of environment variables that do not count, without "SGLANG_".
_IGNORED_VARIABLES = """
    LOG_* *_LOG_* *DEBUG* *TRACE* *PROFIL* *NVTX* *METRICS* OTLP_* *COREDUMP* CRASH_* PYSPY_*
    *_CHECK *_CHECK_* *_CHECKER* KV_CANARY_* ROLE_* RECORD_* DETECT_* IS_IN_CI* DIAG_*
    *TIMEOUT* *_INTERVAL* *_MB *_GB *_DIR *_WORKSPACE_SIZE *_THREADS *WARMUP* *_LIMIT
    *PORT PORT_* *_IP *_URL *API_KEY EXA_* HTTP_* UVICORN_* ZMQ_* GRPC_* RUST_* *REQUEST_* USAGE_*
    *HEALTH* *OPENAPI* EXPOSE_* GRAMMAR_* *TOOL* *TOKENIZER* *THINK* PARALLEL_PROMPT_* *LOGPROB*
    *SCHEDULER* *NEW_TOKEN* RETRACT_* PREFILL_DELAYER_* *WAITING* FORCE_STREAM_INTERVAL *SHUTDOWN
    HICACHE_* HUGEPAGE_* DISABLE_THP *MOONCAKE* *NIXL* DISAGG* ENCODER_* *NCCL* *NUMA* *AFFINITY
    RAY_* ONE_VISIBLE_* BLOCK_NONZERO_* DISTRIBUTED_* IS_FIRST_RANK_* *_IPC EPLB_* EXPERT_LOCATION_*
    *GRAPH* *COMPILE* JIT_* DG_* USE_MODELSCOPE HF_* WEIGHT_CACHE_* SORT_WEIGHT_FILES
    ALLOW_OVERWRITE_LONGER_CONTEXT_LEN CHUNKED_PREFIX_* SPEC_TP_SYNC *_STREAM_OVERLAP *_NO_COPY
    SYMM_MEM_*
"""


def changed_settings() -> dict[str, Any]:
    """Return the arguments and variables that may change KV and are not at their defaults."""
    changed = {
        name: value
        for group, name, read, default in _internals.arguments()
        if not _matches(name, f"_* {_IGNORED.get(group, '')}") and (value := read()) != default
    }
    declared = _internals.variables()
    changed |= {
        name: text
        for name, text in set_variables(declared, ()).items()
        if not _matches(name, _IGNORED_VARIABLES) and declared[name].get() != declared[name].default
    }
    return {name: plain(value) for name, value in changed.items()}


def _matches(name: str, patterns: str) -> bool:
    return matches_any(name.removeprefix("SGLANG_"), patterns.split())
