"""vLLM's CUDA platform, choosing only kernels that are written in torch or Triton."""

from typing import Any

from vllm.platforms.cuda import NonNvmlCudaPlatform
from vllm.v1.attention.backends.registry import AttentionBackendEnum


class StandInPlatform(NonNvmlCudaPlatform):
    dist_backend = "gloo"

    @classmethod
    def apply_config_platform_defaults(cls, vllm_config: Any) -> None:
        vllm_config.compilation_config.custom_ops = ["none"]
        vllm_config.attention_config.backend = AttentionBackendEnum.TRITON_ATTN

    @classmethod
    def is_arch_support_pdl(cls) -> bool:
        return False  # Triton's interpreter has no programmatic dependent launch.

    @classmethod
    def get_default_ir_op_priority(cls, vllm_config: Any) -> Any:
        from vllm.config.kernel import IrOpPriorityConfig  # vllm.config imports the platform

        return IrOpPriorityConfig.with_default(["native"])
