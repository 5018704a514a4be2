.PHONY: test-docs

DOCS_TESTS ?= tests/docs/engines
DOCS_PATH = $(CURDIR)/examples:$(CURDIR)/tests/integrations/vllm

# The recipe that upgrades vLLM needs the newest wheel, and Triton from the stand-in's packages.
test-docs: env-gpu-stand-in ## Follow the tutorial and the recipes on real vLLM
	export PYTHONPATH=$(DOCS_PATH) NEWEST_VLLM_WHEEL=$(CACHE)/vllm-wheel-$(VLLM_NEWEST) \
		TRITON_PACKAGE=$(CACHE)/cuda-torch/triton && $(VLLM_RUN) -m pytest $(DOCS_TESTS) $(ARGS)
