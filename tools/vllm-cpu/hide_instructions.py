"""Keeps vLLM from choosing kernels that build_kernels.py leaves out.

vLLM asks torch whether the processor has AMX or AVX-512 with bfloat16, and then calls kernels for
them without checking that they were built. install.sh has `torch.cpu` import this module.
"""

from torch import cpu

_HIDDEN = ("amx_tile", "amx_bf16", "amx_fp16", "amx_int8", "avx512_bf16")
_capabilities = cpu.get_capabilities

cpu.get_capabilities = lambda: {**_capabilities(), **dict.fromkeys(_HIDDEN, False)}
