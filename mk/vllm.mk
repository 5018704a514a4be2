.PHONY: env-vllm env-vllm-newest test-vllm test-vllm-newest test-vllm-v2
.PHONY: test-vllm-storm test-vllm-between test-vllm-latest bench-vllm-scheduler bench-vllm-events
.PHONY: example-vllm bench-chat bench-vllm-overhead bench-vllm-traffic bench-vllm-agents

# Set VLLM_ENV to use a folder that tools/vllm-cpu/install.sh has filled already.
VLLM_ENV ?= $(CACHE)/vllm-0.33.0
VLLM_NEWEST ?= 0.36.0
VLLM_BETWEEN ?= 0.34.0 0.35.0
VLLM_TESTS ?= tests/integrations/vllm
VLLM_BIN = $(abspath $(VLLM_ENV))/venv/bin
# PYTHONSAFEPATH keeps the checkout off the path, so that the installed package is what runs.
VLLM_RUN = . tools/vllm-cpu/env.sh && PYTHONSAFEPATH=1 $(VLLM_BIN)/python

# The tests inspect servers with valkey, and run the last release, which needs sortedcontainers.
env-vllm: ## Build vLLM for the CPU in the user's cache folder, and install this package there
	@tools/vllm-cpu/install.sh $(VLLM_ENV)
	@$(VLLM_BIN)/pip install -q --no-warn-conflicts pytest sortedcontainers valkey .

test-vllm: env-vllm ## Test the connector on real vLLM
	$(VLLM_RUN) -m pytest $(VLLM_TESTS) $(ARGS)

test-vllm-storm: env-vllm ## Every feature at once, under KILLS=10000 kills of engines, clients and the daemon
	export SHMCACHE_TEST_KILLS=$(KILLS) && $(VLLM_RUN) -m pytest -s tests/integrations/vllm/test_kill_storm.py

$(CACHE)/vllm-wheel-%/vllm: | env-vllm
	@$(VLLM_BIN)/pip install -q --no-deps --no-compile --target $(@D) vllm==$*

env-vllm-newest: env-vllm $(CACHE)/vllm-wheel-$(VLLM_NEWEST)/vllm

test-vllm-newest: env-vllm-newest ## Run the tests that need no model against the newest vLLM that we support
	export PYTHONPATH=$(CACHE)/vllm-wheel-$(VLLM_NEWEST) && $(VLLM_RUN) -m pytest tests/integrations/vllm \
		--ignore-glob '*/test_engine_*' \
		$(patsubst %,--ignore=tests/integrations/vllm/test_%.py,kill_storm two_servers) $(ARGS)

BETWEEN_TESTS = $(patsubst %,tests/integrations/vllm/test_%.py,base_class cache_groups \
	connector_faults events multi_connector stored_names switch)

test-vllm-between: $(VLLM_BETWEEN:%=$(CACHE)/vllm-wheel-%/vllm) ## Run some of those against the versions in between
	for version in $(VLLM_BETWEEN); do export PYTHONPATH=$(CACHE)/vllm-wheel-$$version && \
		$(VLLM_RUN) -m pytest $(BETWEEN_TESTS) $(ARGS) || exit; done

test-vllm-latest: env-vllm ## Install the latest release of vLLM, whatever it is, and test on that
	rm -rf $(CACHE)/vllm-wheel-latest
	$(VLLM_BIN)/pip install -q --no-deps --no-compile --target $(CACHE)/vllm-wheel-latest vllm
	$(MAKE) --keep-going VLLM_NEWEST=latest test-vllm-newest test-vllm-v2 test-gpu-stand-in \
		STAND_IN_TESTS=tests/integrations/vllm/gpu

# Model Runner V2 needs Triton, which here is the interpreter from the stand-in's packages. That is
# slow, so this runs a few tests; `V2_TESTS=engine` runs all that start an engine.
V2_TESTS ?= (next_turn and not Mamba2 and not LFM2) or common_prefix_once or the_variable or \
	(a_reload and runner)
V2_RUN = export TRITON_INTERPRET=1 CUDA_VISIBLE_DEVICES= VLLM_USE_V2_MODEL_RUNNER=1 && $(VLLM_RUN) \
	-m pytest tests/integrations/vllm/test_engine_*.py -k '$(V2_TESTS)' $(ARGS)
TRITON = $(CACHE)/cuda-torch/only-triton

test-vllm-v2: env-gpu-stand-in ## Test real engines on Model Runner V2, on both versions of vLLM
	@mkdir -p $(TRITON) && ln -sfn ../triton $(TRITON)/triton
	export PYTHONPATH=$(TRITON) && $(V2_RUN)
	export PYTHONPATH=$(TRITON):$(CACHE)/vllm-wheel-$(VLLM_NEWEST) && $(V2_RUN)

example-vllm: env-vllm ## Run two vLLM servers that share KV
	@export PYTHONPATH=examples && $(VLLM_RUN) examples/two_engines.py

bench-chat: env-vllm ## Measure multi-turn chat over two vLLM servers
	@$(VLLM_RUN) bench/integrations/vllm_chat.py

bench-vllm-overhead: env-vllm ## Measure what the connector costs when nothing is reused
	@$(VLLM_RUN) bench/integrations/vllm_overhead.py $(ARGS)

bench-vllm-scheduler: env-vllm ## Measure the scheduler's processor time beside vLLM's own offloading
	@$(VLLM_RUN) bench/integrations/vllm_scheduler.py $(ARGS)

bench-vllm-events: env-vllm ## Measure how soon a router hears of the pool, and what that costs
	@$(VLLM_RUN) bench/integrations/vllm_events.py

bench-vllm-traffic: env-vllm ## Compare steps, preemptions and peak KV with no connector and with vLLM's own
	@$(VLLM_RUN) bench/integrations/vllm_traffic.py

bench-vllm-agents: env-vllm ## Compare the connector's hits on agent traffic with what `replay` predicts
	@export PYTHONPATH=$(CURDIR):$(CURDIR)/tests/integrations/vllm && \
		$(VLLM_RUN) -m bench.integrations.vllm_agents $(ARGS)
