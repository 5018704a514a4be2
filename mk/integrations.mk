.PHONY: demo env-lmcache env-sglang test-integrations test-lmcache test-sglang test-size \
	test-aibrix test-in-vllm bench-lmcache-leak

# LMCache, SGLang and AIBrix share one environment, so that torch is installed once. They find
# shmcache in this checkout. Their imports are slow, so they always keep their bytecode.
PEER_PYTHON = $(CACHE)/lmcache/bin/python
PEER_ENV = PYTHONDONTWRITEBYTECODE= LMCACHE_TRACK_USAGE=false DO_NOT_TRACK=1 OMP_NUM_THREADS=1
PEER_PATH = $(CURDIR):$(CURDIR)/tests

demo: setup ## Share a prompt's KV between two processes, with a small real model
	$(PY) examples/demo.py

test-size: setup ## Compare `shmcache size` with what transformers allocates, for each architecture
	HF_HUB_OFFLINE=1 OMP_NUM_THREADS=1 $(PY) -m pytest tests/sizing/architectures $(ARGS)

env-lmcache: ## Install LMCache, without CUDA, in the user's cache folder
	@tools/envs/install.sh tools/envs/lmcache.txt $(CACHE)/lmcache

env-sglang: env-lmcache
	@tools/envs/install.sh tools/envs/sglang.txt $(CACHE)/sglang $(CACHE)/lmcache

test-integrations: setup ## Test the LMCache, SGLang and AIBrix backends against the real packages
	@$(MAKE) --no-print-directory --output-sync -j2 -o setup test-lmcache test-sglang test-aibrix

test-lmcache: setup env-lmcache
	@tools/envs/install.sh tools/envs/lmcache-newest.txt $(CACHE)/lmcache-newest $(CACHE)/lmcache
	$(PEER_ENV) PYTHONPATH=$(PEER_PATH) \
		$(PEER_PYTHON) -m pytest tests/integrations/lmcache $(ARGS)
	$(PEER_ENV) PYTHONPATH=$(PEER_PATH):$(CACHE)/lmcache-newest \
		$(PEER_PYTHON) -m pytest tests/integrations/lmcache $(ARGS)

# SGLang compiles its page hash at first use, which needs g++ and OpenSSL's headers (libssl-dev).
# Its servers listen on every address and leave files in /dev/shm, so they run in a sandbox.
test-sglang: setup env-sglang
	$(PEER_ENV) PATH="$(CACHE)/sglang/bin:$$PATH" \
		PYTHONPATH=$(PEER_PATH):$(CURDIR)/tests/integrations/sglang:$(CACHE)/sglang \
		SGLANG_CACHE_DIR=$(CACHE)/sglang/built TORCH_EXTENSIONS_DIR=$(CACHE)/sglang/built \
		unshare -rnp --kill-child --mount-proc \
		sh -c 'ip link set lo up && mount -t tmpfs shm /dev/shm && "$$@"' - \
		$(PEER_PYTHON) -m pytest tests/integrations/sglang $(ARGS)

test-aibrix: setup env-lmcache
	@tools/envs/install.sh tools/envs/aibrix.txt $(CACHE)/aibrix $(CACHE)/lmcache
	$(PEER_ENV) PYTHONPATH=$(PEER_PATH):$(CACHE)/aibrix \
		$(PEER_PYTHON) -m pytest tests/integrations/aibrix $(ARGS)

# vLLM's environment has the plugin's entry point, and the others are laid over it.
test-in-vllm: env-vllm ## Test LMCache's and AIBrix's own connectors in real vLLM engines
	@tools/envs/install.sh tools/envs/lmcache-for-vllm.txt $(LMCACHE_FOR_VLLM) $(VLLM_ENV)/venv
	@tools/envs/install.sh tools/envs/aibrix.txt $(CACHE)/aibrix $(VLLM_ENV)/venv
	export PYTHONPATH=$(CURDIR)/tests/integrations/vllm:$(LMCACHE_FOR_VLLM):$(CACHE)/aibrix && \
		export PYTHONHASHSEED=0 && $(VLLM_RUN) -m pytest tests/integrations/in_vllm $(ARGS)

bench-lmcache-leak: setup env-lmcache ## Leak LMCache's lookup pins, in its CPU backend and in ours
	$(PEER_ENV) $(PEER_PYTHON) -m bench.integrations.lmcache_leak $(ARGS)
