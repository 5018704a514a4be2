"""What an engine's process changes in vLLM, so that tiny models run quickly with no GPU.

Nothing here touches the scheduler, the KV cache or the calls that a connector receives.
"""

import gc
import os
import sys
import types
from pathlib import Path

import torch
from torch.nn.functional import normalize, softplus


def apply():
    from vllm.platforms import current_platform

    # vLLM collects garbage several times, which takes seconds if it must visit every import.
    gc.freeze()
    gc.unfreeze = lambda: None
    inspect_models_in_this_process()
    if os.environ.get("TRITON_INTERPRET"):
        _patch_triton_language_once()
    if current_platform.is_cpu():
        _load_cpu_kernels()
        _undo_cpu_overrides(type(current_platform))
        _add_recurrent_kernels()


def inspect_models_in_this_process():
    """A new process would import vLLM again."""
    from vllm.model_executor.models import registry

    registry._run_in_subprocess = lambda inspect: inspect()
    _stub_image_processors()


def _patch_triton_language_once():
    """The interpreter patches the language anew for each call, which takes most of its time."""
    from triton.runtime import interpreter

    patch, seen = interpreter._patch_lang, set()

    def patch_once(function):
        if function.__module__ not in seen:
            seen.add(function.__module__)
            patch(function)
        return types.SimpleNamespace(restore=lambda: None)

    interpreter._patch_lang = patch_once


def _load_cpu_kernels():
    """A newer wheel that is put first on the path uses the kernels built for the installed one."""
    (library,) = Path(sys.prefix).glob("lib/*/site-packages/vllm/_C.abi3.so")
    torch.ops.load_library(library)


def _undo_cpu_overrides(platform):
    """As on a GPU, workers are forked, and asynchronous scheduling is on if it was asked for."""
    os.environ["VLLM_CPU_SIM_MULTI_NUMA"] = "0"  # or each data-parallel rank needs a NUMA node
    update = platform.check_and_update_config

    def update_less(config):
        asynchronous = config.scheduler_config.async_scheduling
        update(config)
        config.scheduler_config.async_scheduling = asynchronous
        os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "fork"

    platform.check_and_update_config = staticmethod(update_less)


def _stub_image_processors():
    """Qwen3.5 and LLaVA import these but do not use them here, and they need torchvision."""
    for name in (
        "qwen2_vl.image_processing_qwen2_vl",
        "qwen3_vl.video_processing_qwen3_vl",
        "pixtral.image_processing_pixtral",
    ):
        stub = sys.modules[f"transformers.models.{name}"] = types.ModuleType(name)
        stub.smart_resize = stub._num_image_tokens = None


def _add_recurrent_kernels():
    """The CPU build has gated delta-net only for AVX-512 with bfloat16, so this is it in torch."""
    from vllm.model_executor.layers.mamba.mamba_mixer2 import MambaMixer2
    from vllm.model_executor.layers.mamba.ops.cpu import gdn_attention

    # That module insists on bfloat16, whose rounding would hide a small error in a state.
    gdn_attention.torch = types.SimpleNamespace(**vars(torch) | {"bfloat16": torch.float32})
    ops = gdn_attention.ops  # Which module this is depends on the version of vLLM.
    ops.fused_gdn_gating_cpu = _gates
    ops.chunk_gated_delta_rule_cpu = _prefill
    ops.fused_sigmoid_gating_delta_rule_update_cpu = _decode
    # Mamba2 says that it exports states from inside a prefill. The CPU's does not.
    if "get_kv_cache_spec" in vars(MambaMixer2):
        del MambaMixer2.get_kv_cache_spec  # vLLM 0.33 says it here, and 0.35 below.
    MambaMixer2.get_cache_checkpoint_alignment = lambda _: None


def _gates(A_log, a, b, dt_bias):
    log_decay = -torch.exp(A_log.float()) * softplus(a.float() + dt_bias)
    return log_decay.unsqueeze(0), torch.sigmoid(b.float()).unsqueeze(0)


def _prefill(query, key, value, g, beta, initial_state, cu_seqlens, initial_state_indices, **_):
    """The gated delta rule, one token at a time. It updates each sequence's state in place."""
    queries = normalize(query[0].float(), dim=-1) / query.shape[-1] ** 0.5
    keys, decay = normalize(key[0].float(), dim=-1), g[0].exp()
    output = torch.empty_like(value)
    for sequence, slot in enumerate(initial_state_indices):
        state = initial_state[slot].float()  # [head, key, value]
        for token in range(cu_seqlens[sequence], cu_seqlens[sequence + 1]):
            state = state * decay[token].view(-1, 1, 1)
            error = value[0, token] - (keys[token].unsqueeze(1) @ state).squeeze(1)
            correction = beta[0, token].unsqueeze(1) * error
            state = state + keys[token].unsqueeze(2) * correction.unsqueeze(1)
            output[0, token] = (queries[token].unsqueeze(1) @ state).squeeze(1)
        initial_state[slot] = state
    return output, None


def _decode(A_log, dt_bias, q, k, v, a, b, initial_state_source, **sequences):
    output, _ = _prefill(q, k, v, *_gates(A_log, a, b, dt_bias), initial_state_source, **sequences)
    return output.transpose(0, 1)
