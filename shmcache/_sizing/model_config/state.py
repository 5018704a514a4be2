"""The state that one recurrent layer keeps for a whole sequence, as vLLM lays it out."""

from __future__ import annotations

from typing import NamedTuple

from shmcache._sizing.model_config.dtypes import DTYPE_BYTES, named_dtype
from shmcache._sizing.model_config.fields import HEADS, HIDDEN, Fields

_MAMBA_STATE = ("mamba_d_state", "ssm_state_size", "mamba_state_dim")


class LayerState(NamedTuple):
    """The state over all ranks: the recent inputs of a convolution, and a recurrent part."""

    conv_channels: int
    conv_kernel: int
    recurrent_values: int = 0
    recurrent_dtype: str | None = None

    def nbytes(self, model_dtype: str) -> int:
        conv = self.conv_channels * (self.conv_kernel - 1) * DTYPE_BYTES[model_dtype]
        return conv + self.recurrent_values * DTYPE_BYTES[self.recurrent_dtype or model_dtype]


def layer_state(config: Fields, ranks: int) -> LayerState | None:
    """Return None if the config does not describe its recurrent layers."""
    dtype = named_dtype(config, "mamba_ssm_cache_dtype", "mamba_ssm_dtype")
    if config.count("linear_num_value_heads"):
        return _gated_delta_net(config, dtype)
    if linear := config.section("linear_attn_config"):
        linear.accept("kda_layers", "full_attn_layers")
        heads, width = linear.required("num_heads"), linear.required("head_dim")
        return _kimi_delta_attention(heads, width, linear.required("short_conv_kernel_size"))
    if config.count("linear_num_heads"):
        heads = config.required("linear_num_heads")
        kernel = config.required("linear_conv_kernel_dim", "short_conv_kernel_size")
        return _kimi_delta_attention(heads, config.required("linear_head_dim"), kernel)
    if config.count(*_MAMBA_STATE):
        return _mamba(
            config, dtype or ("float32" if config.family == "nemotron_h" else None), ranks
        )
    if config.count("conv_L_cache"):
        config.accept("block_dim", "conv_dim_out")
        return LayerState(config.required("conv_dim", *HIDDEN), config.required("conv_L_cache"))
    if config.family.startswith("minimax"):  # Lightning attention has no convolution.
        config.accept("block_size")
        heads = config.required(*HEADS)
        width = config.count("head_dim") or config.required(*HIDDEN) // heads
        return LayerState(0, 1, heads * width * width)
    return None


def _gated_delta_net(config: Fields, dtype: str | None) -> LayerState:
    key, value = config.required("linear_key_head_dim"), config.required("linear_value_head_dim")
    keys = config.required("linear_num_key_heads") * key
    values = config.required("linear_num_value_heads") * value
    kernel = config.required("linear_conv_kernel_dim")
    return LayerState(2 * keys + values, kernel, values * key, dtype)


def _kimi_delta_attention(heads: int, width: int, kernel: int) -> LayerState:
    return LayerState(3 * heads * width, kernel, heads * width * width, "float32")


def _mamba(config: Fields, dtype: str | None, ranks: int) -> LayerState:
    size = config.required(*_MAMBA_STATE)
    kernel = config.required("mamba_d_conv", "conv_kernel")
    heads = config.count("mamba_n_heads", "mamba_num_heads", "n_mamba_heads")
    width = config.count("mamba_d_head", "mamba_head_dim", "mamba_headdim")
    config.accept("mamba_expand", "expand", "mamba_d_ssm")
    if config.family.startswith("zamba"):
        config.accept("attention_hidden_size", "num_mem_blocks", "adapter_rank")
        config.accept("use_shared_attention_adapter")
    inner = config.count("mamba_d_ssm") or (heads and width and heads * width)
    inner = inner or config.required("mamba_expand", "expand") * config.required(*HIDDEN)
    # Only Mamba2 has groups, and convolves their B and C too. Each rank needs a whole group.
    groups = config.count("mamba_n_groups", "mamba_ngroups", "n_groups", "mamba_num_groups") or 0
    groups = groups if groups % ranks == 0 else ranks
    return LayerState(inner + 2 * groups * size, kernel, inner * size, dtype)
