.PHONY: wheel test-install

WHEEL_ARCH ?= $(shell uname -m)
WHEEL_TOOLS := build/wheel-tools

$(WHEEL_TOOLS)/.installed: tools/wheel/requirements.txt
	$(PYTHON) -m venv --clear $(WHEEL_TOOLS)
	$(WHEEL_TOOLS)/bin/python -m pip install -q --no-compile -r $<
	touch $@

wheel: $(WHEEL_TOOLS)/.installed ## Build a manylinux wheel in dist/; WHEEL_ARCH=aarch64 cross-compiles
	ZIG_GLOBAL_CACHE_DIR="$$PWD/$(WHEEL_TOOLS)/cache" \
		$(WHEEL_TOOLS)/bin/python tools/wheel/build.py $(WHEEL_ARCH)

# The oldest and the newest Python that the package supports.
PYTHON_VERSIONS ?= 3.10 3.15
PYTHONS ?= $(foreach version,$(PYTHON_VERSIONS),$(CACHE)/python-$(version)/bin/python)

$(CACHE)/python-%/bin/python:
	@command -v micromamba >/dev/null || \
		{ echo "install micromamba, or give interpreters in PYTHONS=..."; exit 1; }
	micromamba create -q -y -p $(CACHE)/python-$* --override-channels -c conda-forge python=$*

test-install: setup $(filter $(CACHE)/%,$(PYTHONS)) ## Build the wheel, install it and a git URL, and test that
	PYTHONS='$(PYTHONS)' $(PY) -m pytest tests/install $(ARGS)
