.PHONY: env-routers test-routers example-prefill-decode

ROUTERS_PATH = $(CURDIR)/examples:$(CURDIR)/tests/integrations/vllm:$(CACHE)/routers
ROUTERS_RUN = export PYTHONPATH=$(ROUTERS_PATH) && $(VLLM_RUN)

env-routers: env-vllm
	@tools/envs/install.sh tools/envs/routers.txt $(CACHE)/routers $(VLLM_ENV)/venv

test-routers: env-routers $(KUBERNETES)/.installed ## Test KV events and prefill to decode with real vllm-router, Dynamo and NIXL
	export PATH=$(KUBERNETES)/bin:$$PATH && $(ROUTERS_RUN) -m pytest tests/integrations/routers $(ARGS)

example-prefill-decode: env-routers ## Prefill on one vLLM server and decode on another
	@$(ROUTERS_RUN) examples/prefill_decode.py
