.PHONY: test-proofs test-arm64 test-storm test-all-stalls

KILLS ?= 10000
PROOFS = $(PY) -m pytest -n 2 --dist worksteal

test-proofs: setup ## Crash and stall points, Spin models, a short kill storm, sanitizers, fuzzing
	$(PROOFS) tests/proofs --ignore tests/proofs/test_arm64.py $(ARGS)

test-arm64: setup ## Cross-compile the C, and run its tests under qemu-user
	$(PY) -m pytest tests/proofs/test_arm64.py $(ARGS)

test-storm: setup ## A long kill storm, of KILLS=10000 kills
	PROOFS_KILLS=$(KILLS) $(PY) -m pytest tests/proofs/test_storm.py

test-all-stalls: setup ## Every rival at every instruction, where test-proofs skips repeats
	PROOFS_ALL_STALLS=1 $(PROOFS) tests/proofs/test_stepping.py -k stall_at_any
