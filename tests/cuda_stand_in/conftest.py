"""The stand-in's own rules. These tests run only on it: `make test-gpu-stand-in`."""

import importlib.util

import pytest

collect_ignore_glob = [] if importlib.util.find_spec("stand_in") else ["test_*.py"]


@pytest.fixture
def cuda():
    """The driver, with the first device's context current on this thread."""
    from cuda_driver import Driver

    with Driver() as driver:
        yield driver
