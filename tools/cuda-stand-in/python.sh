#!/usr/bin/env bash
# python.sh ARGS...: run Python with CUDA torch and the newest vLLM on the stand-in for CUDA.
# `make env-gpu-stand-in` installs what it needs.
set -euo pipefail
here=$(dirname "$(readlink -f "$0")")
cache=${CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/shmcache}
python=${VLLM_ENV:-$cache/vllm-0.33.0}/venv/bin/python
if [ ! -e "$cache/cuda-torch/installed.txt" ]; then
    echo "error: CUDA torch is not in $cache; run \`make env-gpu-stand-in\` first" >&2
    exit 1
fi
built=$("$here/build.sh" "$cache/cuda-torch" "$python")

# shellcheck source=../vllm-cpu/env.sh
. "$here/../vllm-cpu/env.sh"
unset VLLM_TARGET_DEVICE
export TRITON_INTERPRET=1 VLLM_USE_FLASHINFER_SAMPLER=0 PYTHONSAFEPATH=1
export PYTHONPATH=$here:$built:$cache/cuda-torch:$cache/vllm-wheel-${VLLM_NEWEST:-0.36.0}
# A checkout that has been built comes before the copy that is installed beside vLLM.
if [ -e "$here/../../shmcache/_native.abi3.so" ]; then
    PYTHONPATH=$(readlink -f "$here/../.."):$PYTHONPATH
fi
export LD_LIBRARY_PATH=$built LD_PRELOAD=$built/libcuda.so.1:$built/libcudart.so.13
exec "$python" "$@"
