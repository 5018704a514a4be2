PYTHON ?= python3
CACHE ?= $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/shmcache
# Any torch will do. Without a GPU, point pip at a CPU build: see docs/internals/development.md.
TORCH ?= torch==2.13.0
VENV := .venv
PY := $(VENV)/bin/python
# These folders of tests each have a target of their own, in mk/.
OWN_TARGET := install proofs $(addprefix integrations/,aibrix in_vllm lmcache routers sglang vllm) \
	sizing/architectures tiers/slow
C_FILES = $(shell git ls-files -co --exclude-standard '*.c' '*.cpp' '*.h')

export DO_NOT_TRACK := 1
export HF_HUB_DISABLE_TELEMETRY := 1
export PIP_DISABLE_PIP_VERSION_CHECK := 1

.PHONY: help setup build test lint format clean

help: ## List these targets
	@grep -hE '^[a-z-]+:.*## ' $(MAKEFILE_LIST) | sed -E 's/:.*## /\t/' | expand -t 20

setup: build ## Make .venv, with this checkout installed in it

# The editable install gives the metadata and the command. `build` keeps the extension fresh.
# The pip that comes with Python 3.10 and with Debian 12 has no -C.
$(VENV)/.installed: pyproject.toml requirements-dev.txt
	$(PYTHON) -m venv $(VENV)
	$(PY) -m pip install -q $(TORCH:%='%') -r requirements-dev.txt -e . \
		$(addprefix --config-settings=,wheel.cmake=false wheel.py-api=py3 editable.mode=inplace)
	touch $@

build: $(VENV)/.installed ## Compile the C into shmcache/
	@$(VENV)/bin/cmake -S . -B build/native --log-level=WARNING -DCMAKE_BUILD_TYPE=Release \
		-DPython_EXECUTABLE=$(abspath $(PY)) -DSHMCACHE_WERROR=ON >/dev/null
	@$(VENV)/bin/cmake --build build/native -j 2 -- -s >/dev/null
	@cmp -s build/native/_native.abi3.so shmcache/_native.abi3.so || \
		install build/native/_native.abi3.so shmcache/

test: setup ## Run the tests that need no engine
	$(PY) -m pytest -n 2 --dist loadfile $(addprefix --ignore=tests/,$(OWN_TARGET)) $(ARGS)

lint: setup ## Check style, imports and types
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check -q .
	$(VENV)/bin/clang-format --dry-run --Werror $(C_FILES)
	$(VENV)/bin/lint-imports --no-cache --no-logo
	$(VENV)/bin/mypy

format: setup ## Apply the formatters
	$(VENV)/bin/ruff check -q --fix-only .
	$(VENV)/bin/ruff format -q .
	$(VENV)/bin/clang-format -i $(C_FILES)

clean: ## Remove what was built in this checkout
	rm -rf $(VENV) build dist shmcache/*.so

include $(wildcard mk/*.mk)
