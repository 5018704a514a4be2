.PHONY: env-routers test-routers example-prefill-decode

ROUTERS_RUN = export PYTHONPATH=$(CURDIR)/examples:$(CACHE)/routers && $(VLLM_RUN)

env-routers: env-vllm
	@tools/envs/install.sh tools/envs/routers.txt $(CACHE)/routers $(VLLM_ENV)/venv

test-routers: env-routers ## Test KV events and prefill to decode with real vllm-router and Dynamo
	$(ROUTERS_RUN) -m pytest tests/integrations/routers $(ARGS)

example-prefill-decode: env-routers ## Prefill on one vLLM server and decode on another
	@$(ROUTERS_RUN) examples/prefill_decode.py
