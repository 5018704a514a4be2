.PHONY: bench bench-peers

bench: setup ## Measure speed beside the installed peers; ARGS=--help lists the options
	$(PY) -m bench.client --installed $(CACHE) $(ARGS)

bench-peers: setup env-lmcache ## Install the peers in the user's cache folder
	@tools/envs/install.sh bench/client/peers/requirements.txt $(CACHE)/bench/packages $(VENV)
	@if [ -x $(CACHE)/bench/valkey/bin/valkey-server ]; then :; \
	elif command -v micromamba >/dev/null; then \
		micromamba create -q -y -p $(CACHE)/bench/valkey -c conda-forge valkey-server; \
	elif ! command -v valkey-server >/dev/null && ! command -v redis-server >/dev/null; then \
		echo "To measure Valkey too, install valkey-server or redis-server."; \
	fi
