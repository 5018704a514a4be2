"""Compile the CPU kernels that small dense and Mamba models need, from vLLM's source release.

The stock build clones oneDNN and needs GCC 12.3. This one needs neither, and
leaves out MoE, gated delta-net, MLA and quantised kernels.

usage: build_kernels.py SOURCE_DIR BUILD_DIR OUTPUT.so
"""

import importlib.util
import os
import re
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

KERNELS = [
    *("cpu_attn", "activation", "layernorm", "pos_encoding", "mamba_cpu"),
    *("utils", "spec_decode_utils", "sampling_kernels", "cpu_isa"),
]
ISA_FLAGS = ["-mf16c", "-mavx2", "-mfma"]
if "avx512bw" in Path("/proc/cpuinfo").read_text():
    ISA_FLAGS = ["-mf16c", "-mavx512f", "-mavx512vl", "-mavx512bw", "-mavx512dq"]
    KERNELS.append("shm")  # these collectives have no AVX2 form; without them vLLM uses Gloo
UNBUILT_OPS = re.compile(r"dnn|int8|moe|fp8_quant|wna16|delta_rule|conv1d(?!.*_vec)|gdn|mla_decode")
HEAD_SIZES = [64, 128]


def write_attention_dispatch(cpu: Path) -> None:
    """Attention is instantiated once per head size, which is most of the compile time."""
    spec = importlib.util.spec_from_file_location("dispatch", cpu / "generate_cpu_attn_dispatch.py")
    generator = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(generator)
    generator.HEAD_DIMS_32[:] = HEAD_SIZES
    generator.HEAD_DIMS_16[:] = []
    generator.main()


def write_bindings(cpu: Path, build: Path) -> Path:
    """Register only the operators whose code is compiled."""
    text = re.sub(
        r'ops\.(?:def|impl)\(\s*"(\w+).*?\);\n',
        lambda op: "\n" if UNBUILT_OPS.search(op[1]) else op[0],
        (cpu / "torch_bindings.cpp").read_text(),
        flags=re.S,
    )
    bindings = build / "torch_bindings.cpp"
    bindings.write_text(text)
    return bindings


def main() -> None:
    source, build, output = (Path(arg).resolve() for arg in sys.argv[1:4])
    build.mkdir(parents=True, exist_ok=True)
    cpu = source / "csrc/cpu"
    torch = Path(importlib.util.find_spec("torch").origin).parent
    includes = [
        cpu,
        source / "csrc",
        torch / "include",
        torch / "include/torch/csrc/api/include",
        sysconfig.get_paths()["include"],
    ]
    flags = [
        *("-std=gnu++20", "-O2", "-DNDEBUG", "-fPIC", "-fopenmp", "-w"),
        *("-DVLLM_CPU_EXTENSION", "-DVLLM_NUMA_DISABLED", "-DPy_LIMITED_API=3"),
        *ISA_FLAGS,
        *(f"-I{path}" for path in includes),
    ]

    # Every file includes these headers, and for most of them that is most of the compile time.
    common = build / "common.hpp"
    common.write_text("#include <torch/all.h>\n#include <torch/library.h>\n")
    subprocess.run(["g++", *flags, common], check=True)

    def compile_one(file: Path) -> Path:
        target = build / f"{file.stem}.o"
        subprocess.run(["g++", *flags, "-include", common, "-c", file, "-o", target], check=True)
        print("compiled", file.name, flush=True)
        return target

    write_attention_dispatch(cpu)
    files = [*(cpu / f"{name}.cpp" for name in KERNELS), write_bindings(cpu, build)]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        objects = list(pool.map(compile_one, files))
    libraries = [f"-L{torch}/lib", "-ltorch", "-ltorch_cpu", "-lc10"]
    subprocess.run(["g++", "-shared", "-fopenmp", *objects, *libraries, "-o", output], check=True)


if __name__ == "__main__":
    main()
