.PHONY: bench-compare bench-scale

LMCACHE_FOR_VLLM = $(CACHE)/lmcache-for-vllm

bench-compare: setup env-vllm ## Compare the tokens reused in chat with vLLM's offloading and LMCache
	@tools/envs/install.sh tools/envs/lmcache-for-vllm.txt $(LMCACHE_FOR_VLLM) $(VLLM_ENV)/venv
	@export PYTHONPATH=$(CURDIR):$(CURDIR)/tests/integrations/vllm:$(LMCACHE_FOR_VLLM) && \
		$(VLLM_RUN) -m bench.integrations.compare $(ARGS)

bench-scale: env-vllm ## Compare the tokens reused on a host of several engines with vLLM's two offloaders
	@export PYTHONPATH=$(CURDIR):$(CURDIR)/tests/integrations/vllm && \
		$(VLLM_RUN) -m bench.integrations.scale $(ARGS)
