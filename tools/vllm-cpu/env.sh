# shellcheck shell=sh
# Source this before running vLLM from the environment that install.sh makes.
export VLLM_NO_USAGE_STATS=1 DO_NOT_TRACK=1 HF_HUB_DISABLE_TELEMETRY=1
# Without these vLLM looks for an outward-facing address.
export VLLM_HOST_IP=127.0.0.1 VLLM_LOOPBACK_IP=127.0.0.1 GLOO_SOCKET_IFNAME=lo
# Automatic binding reserves two cores per worker once a connector is set.
export VLLM_TARGET_DEVICE=cpu VLLM_CPU_OMP_THREADS_BIND=nobind OMP_NUM_THREADS=1 TORCHDYNAMO_DISABLE=1
# Without cached bytecode every start takes a minute longer.
unset PYTHONDONTWRITEBYTECODE
