"""Paged KV in host memory goes to chunks and back unchanged. tests/gpu does the same on a GPU."""

import pytest

pytest.importorskip("torch")

from paged_cases import PagedCases


@pytest.fixture
def place():
    return ["cpu"]


class TestOnTheHost(PagedCases):
    pass
