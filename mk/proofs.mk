.PHONY: test-proofs test-arm64 test-arm64-kernel test-storm test-all-stalls

KILLS ?= 10000
ARM64_MACHINE := $(CACHE)/arm64-machine
ARM64_TESTS := tests/proofs/arm64_machine.py $(addprefix tests/pool/,test_reports.py \
	$(patsubst %,hazards/test_%.py,format fork late_readers late_writers lock_holder racing_writers))
PROOFS = $(PY) -m pytest -n 2 --dist worksteal

test-proofs: setup ## Crash and stall points, Spin models, a short kill storm, sanitizers, fuzzing
	$(PROOFS) tests/proofs --ignore tests/proofs/test_arm64.py $(ARGS)

test-arm64: setup ## Cross-compile the C, and run its tests under qemu-user
	$(PY) -m pytest tests/proofs/test_arm64.py $(ARGS)

# These take minutes, and all checkouts share them. Remove the folder to build them again.
$(ARM64_MACHINE)/Image:
	tools/arm64-machine/kernel.sh $(ARM64_MACHINE)

$(ARM64_MACHINE)/root/.complete: | $(VENV)/.installed
	tools/arm64-machine/root.sh $(ARM64_MACHINE) $(abspath $(PY))

test-arm64-kernel: $(ARM64_MACHINE)/Image $(ARM64_MACHINE)/root/.complete ## The pool on an emulated arm64 kernel with 64 KiB pages
	tools/arm64-machine/run.sh $(ARM64_MACHINE) $(abspath $(PY)) $(or $(ARGS),$(ARM64_TESTS))

test-storm: setup ## A long kill storm, of KILLS=10000 kills
	PROOFS_KILLS=$(KILLS) $(PY) -m pytest tests/proofs/test_storm.py

test-all-stalls: setup ## Every rival at every instruction, where test-proofs skips repeats
	PROOFS_ALL_STALLS=1 $(PROOFS) tests/proofs/test_stepping.py -k stall_at_any
