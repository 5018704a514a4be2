.PHONY: test-tiers bench-tiers

test-tiers: setup ## Test the tiers' clears and faults, on real servers and daemons
	$(PY) -m pytest tests/tiers/slow $(ARGS)

bench-tiers: setup ## Measure the tiers' compression, and their speed beside the bare disk and client
	@$(PY) bench/tiers/speed.py $(ARGS)
