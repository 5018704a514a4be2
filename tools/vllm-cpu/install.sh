#!/usr/bin/env bash
# install.sh DIR: make DIR/venv, in which vLLM 0.33.0 serves small models on an x86-64 CPU.
# Everything comes from vLLM's own wheel and source release, and takes 3 GB. DIR keeps a copy of
# the files that each step followed, so a step is repeated only when its file has changed.
set -euo pipefail
here=$(dirname "$(readlink -f "$0")")
version=0.33.0
sha256=f4c33c2503d52bb411146afa9618a4f48bed68912f617e6803ac8d76e4c74112
package=venv/lib/python3.11/site-packages/vllm
python=${VLLM_PYTHON:-python3.11}

require_tools() {
    if [ "$(uname -m)" != x86_64 ] || ! command -v "$python" >/dev/null || ! command -v g++ >/dev/null; then
        echo "error: building vLLM for the CPU needs x86-64, g++ and Python 3.11 with its headers." >&2
        echo "  Set VLLM_PYTHON if that Python is not called python3.11." >&2
        exit 1
    fi
}

install_packages() {
    echo "Installing vLLM $version in $PWD"
    "$python" -m venv venv
    # The wheel asks for a CUDA stack; the lock holds only what the CPU backend imports.
    # Python compiles the small part of these that is ever imported when it first needs it.
    venv/bin/pip install -q --no-deps --no-compile torch==2.13.0 "vllm==$version" \
        -r "$here/requirements.lock"
}

build_kernels() {
    echo "Building vLLM's kernels for the CPU, which takes a few minutes"
    rm -rf build
    # `pip download` would run the source release's build to read its metadata.
    venv/bin/pip install -q --no-compile --no-warn-conflicts --target build/tools unearth
    PYTHONPATH=build/tools venv/bin/python -m unearth --no-binary --download build "vllm==$version" >/dev/null
    echo "$sha256  build/vllm-$version.tar.gz" | sha256sum --check --quiet
    tar -C build -xzf "build/vllm-$version.tar.gz" "vllm-$version/csrc"
    venv/bin/python "$here/build_kernels.py" "build/vllm-$version" build build/_C.abi3.so
    venv/bin/python -c 'import torch; torch.ops.load_library("build/_C.abi3.so")'
    mv build/_C.abi3.so "$package" # a rename, so that running engines keep the old library
    # vLLM imports its kernels under one of three names, by what the processor can do.
    ln -sf _C.abi3.so "$package/_C_AVX512.abi3.so"
    ln -sf _C.abi3.so "$package/_C_AVX2.abi3.so"
    rm -r build
}

hide_instructions() {
    local cpu=$package/../torch/cpu line="from . import hide_instructions"
    cp "$here/hide_instructions.py" "$cpu"
    grep -qxF "$line" "$cpu/__init__.py" || echo "$line" >>"$cpu/__init__.py"
}

# step FILE FUNCTION
step() {
    cmp -s "$here/$1" "$1" && return
    require_tools
    "$2"
    cp "$here/$1" "$1"
    echo "Done after $SECONDS s"
}

mkdir -p "${1:?usage: install.sh DIR}"
cd "$1"
exec 9>lock
flock 9
step requirements.lock install_packages
step build_kernels.py build_kernels
step hide_instructions.py hide_instructions
