.PHONY: test-install

# The oldest and the newest Python that the package supports.
PYTHON_VERSIONS ?= 3.10 3.15
PYTHONS ?= $(foreach version,$(PYTHON_VERSIONS),$(CACHE)/python-$(version)/bin/python)

$(CACHE)/python-%/bin/python:
	@command -v micromamba >/dev/null || \
		{ echo "install micromamba, or give interpreters in PYTHONS=..."; exit 1; }
	micromamba create -q -y -p $(CACHE)/python-$* --override-channels -c conda-forge python=$*

test-install: setup $(filter $(CACHE)/%,$(PYTHONS)) ## Install from a wheel and a git URL, and test that
	PYTHONS='$(PYTHONS)' $(PY) -m pytest tests/install $(ARGS)
