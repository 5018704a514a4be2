"""Fails every test that breaks a rule of CUDA, and undoes its settings afterwards."""

from collections.abc import Iterator

import pytest

import stand_in


@pytest.fixture(autouse=True)
def _cuda_rules_hold() -> Iterator[None]:
    yield
    stand_in.reset()
    violations = stand_in.take_violations()
    assert not violations, "the test broke a rule of CUDA"
