.PHONY: env-gpu-stand-in test-gpu-stand-in test-gpu-old-driver bench-gpu-worker

STAND_IN = CACHE=$(CACHE) VLLM_ENV=$(abspath $(VLLM_ENV)) VLLM_NEWEST=$(VLLM_NEWEST) \
	tools/cuda-stand-in/python.sh
STAND_IN_TESTS ?= tests/cuda_stand_in tests/gpu tests/integrations/vllm/gpu

env-gpu-stand-in: env-vllm-newest ## Install CUDA torch (5 GB) for the stand-in for CUDA
	@tools/envs/install.sh tools/cuda-stand-in/requirements.txt $(CACHE)/cuda-torch $(VLLM_ENV)/venv

test-gpu-stand-in: env-gpu-stand-in ## Run the GPU tests with no GPU, on a strict stand-in for CUDA
	$(STAND_IN) -m pytest $(STAND_IN_TESTS) $(ARGS)

test-gpu-old-driver: env-gpu-stand-in ## Run tests/gpu on the stand-in for a CUDA 12.4 driver
	CUDA_STAND_IN=driver_version=12040 $(STAND_IN) -m pytest tests/gpu $(ARGS)

bench-gpu-worker: env-gpu-stand-in ## Compare time on the engine's thread with vLLM's own offloading
	@$(STAND_IN) bench/integrations/gpu_worker.py $(ARGS)
