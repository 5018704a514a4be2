.PHONY: test-tiers bench-tiers bench-tiers-scale bench-clears

test-tiers: setup ## Test the tiers' clears and faults, on real servers and daemons
	$(PY) -m pytest tests/tiers/slow $(ARGS)

bench-tiers: setup ## Measure the tiers' compression, and their speed beside the bare disk and client
	@$(PY) bench/tiers/speed.py $(ARGS)

bench-tiers-scale: setup ## Measure the tiers' cost with long prompts, and with a million records
	@$(PY) bench/tiers/scale.py $(ARGS)

bench-clears: setup ## Measure erasure in the pool and on a server, and an idle daemon after many clears
	@$(PY) bench/tiers/clears.py $(ARGS)
