#!/usr/bin/env bash
# install.sh DIR: make DIR/venv, in which vLLM 0.33.0 serves small models on an x86-64 CPU.
# Everything comes from vLLM's own wheel and source release. About 6 minutes and 3 GB;
# nothing happens if it is there already.
set -euo pipefail
here=$(dirname "$(readlink -f "$0")")
version=0.33.0
sha256=f4c33c2503d52bb411146afa9618a4f48bed68912f617e6803ac8d76e4c74112
site=venv/lib/python3.11/site-packages
python=${VLLM_PYTHON:-python3.11}

mkdir -p "${1:?usage: install.sh DIR}"
cd "$1"
if [ -d "$site/vllm-$version.dist-info" ] && [ -e "$site/vllm/_C_AVX2.abi3.so" ] && [ ! -e unfinished ]; then
    exit 0
fi
if [ "$(uname -m)" != x86_64 ] || ! command -v "$python" >/dev/null || ! command -v g++ >/dev/null; then
    echo "error: building vLLM for the CPU needs x86-64, g++ and Python 3.11 with its headers." >&2
    echo "  Set VLLM_PYTHON if that Python is not called python3.11." >&2
    exit 1
fi
touch unfinished
echo "Building vLLM $version for the CPU in $PWD, which takes about 6 minutes"
"$python" -m venv venv
# The wheel asks for a CUDA stack; the lock holds only what the CPU backend imports.
venv/bin/pip install -q --no-deps torch==2.13.0 "vllm==$version" -r "$here/requirements.lock"

# `pip download` would run the source release's build to read its metadata; unearth only downloads.
"$python" -m venv tools
tools/bin/pip install -q unearth
tools/bin/unearth --no-binary --download . "vllm==$version" >/dev/null
echo "$sha256  vllm-$version.tar.gz" | sha256sum --check --quiet
tar xzf "vllm-$version.tar.gz" "vllm-$version/csrc"

venv/bin/python "$here/build_kernels.py" "vllm-$version" build "$site/vllm/_C.abi3.so"
# vLLM imports its kernels under one of three names, by what the processor can do.
ln -sf _C.abi3.so "$site/vllm/_C_AVX512.abi3.so"
ln -sf _C.abi3.so "$site/vllm/_C_AVX2.abi3.so"
venv/bin/python -c 'import torch, vllm._C'
rm -r unfinished build tools "vllm-$version" "vllm-$version.tar.gz"
echo "vLLM $version is ready in $PWD/venv after ${SECONDS}s"
