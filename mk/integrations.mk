.PHONY: env-lmcache

env-lmcache: ## Install LMCache, without CUDA, in the user's cache folder
	@tools/envs/install.sh tools/envs/lmcache.txt $(CACHE)/lmcache
