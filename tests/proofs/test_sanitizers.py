"""The C under AddressSanitizer, UndefinedBehaviorSanitizer and ThreadSanitizer."""

import os

import pytest
from programs import build, run

FUZZ_CASES = int(os.environ.get("PROOFS_FUZZ_CASES", "6000"))
# The sanitizers of GCC 12 cannot start where the kernel randomizes addresses by 32 bits.
FIXED_ADDRESSES = ["setarch", "--addr-no-randomize"]


@pytest.mark.parametrize("flavour", ["asan", "tsan"])
def test_threads_on_one_mapping(flavour, tally):
    figures = run(*FIXED_ADDRESSES, build("threads", flavour), 10_000)
    tally("sanitized threads", figures)
    assert min(figures.values()) > 1000


@pytest.mark.parametrize("flavour", ["asan", "tsan"])
def test_copy_loops_and_their_threads(flavour):
    assert run(*FIXED_ADDRESSES, build("copies", flavour))["copies"] >= 48


def test_damaged_and_truncated_pools_neither_crash_nor_hang(tally):
    figures = run(*FIXED_ADDRESSES, build("fuzz", "asan"), 0, FUZZ_CASES, seconds=600 + FUZZ_CASES)
    tally("fuzzed pools", figures)
    assert sum(figures.values()) == FUZZ_CASES
    assert min(figures.values()) > FUZZ_CASES / 100
