"""vLLM's entry points. It loads this module while it is only partly imported itself."""


def platform_name() -> str:
    return "stand_in.vllm_platform.StandInPlatform"


def adapt() -> None:
    _use_our_runtime()
    _skip_warm_up()


def _use_our_runtime() -> None:
    """torch also loads NVIDIA's libcudart, and vLLM would call whichever is mapped lower."""
    from vllm.distributed.device_communicators import cuda_wrapper

    cuda_wrapper.find_loaded_library = lambda _: "libcudart.so.13"


def _skip_warm_up() -> None:
    """Warm-up compiles and tunes kernels, which here would only interpret them for minutes."""
    from vllm.v1.worker import gpu_worker
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner

    for name in ("kernel_warmup", "warmup_kernels", "run_kv_cache_sizing_warmup"):
        setattr(gpu_worker, name, lambda *_, **__: None)
    GPUModelRunner._dummy_sampler_run = lambda *_, **__: None
