"""Sizes are read as people type them, and never guessed."""

import random

import numpy as np
import pytest

from shmcache._util.sizes import (
    GIB,
    MIB,
    format_size,
    parse_pool_request,
    parse_pool_size,
    parse_size,
    size_flag,
)


@pytest.mark.parametrize(
    ("typed", "size"),
    [
        ("64GiB", 64 * GIB),
        ("64Gi", 64 * GIB),
        ("64 GB", 64 * 10**9),
        ("64g", 64 * 10**9),
        ("1.5t", 1500 * 10**9),
        ("1,5 GiB", 1536 * MIB),
        (".5gib", 512 * MIB),
        ("0.07GB", 70_000_000),
        ("2 gibibytes", 2 * GIB),
        ("\ufeff 64\u00a0G i\u200bB\r\n", 64 * GIB),
        ("１６ＭｉＢ", 16 * MIB),
        ("17179869184", 16 * GIB),
        ("17,179,869,184", 16 * GIB),
        ("17_179_869_184 bytes", 16 * GIB),
        ("17\u202f179\u202f869\u202f184", 16 * GIB),
        ("1 500 MiB", 1500 * MIB),
        ("64e9", 64 * 10**9),
        ("1.0009KiB", 1024),
        (4096, 4096),
        (np.int64(4096), 4096),
        (1.5 * GIB, 1536 * MIB),
    ],
)
def test_size_is_read_as_typed(typed, size):
    assert parse_size(typed) == size


@pytest.mark.parametrize(
    "typed", ["", "GiB", "-1G", "1..5G", "1,2,3G", "64 gigs", "nan", "1e999", "80%", "1G2M", -1]
)
def test_nonsense_is_refused(typed):
    with pytest.raises(ValueError, match=r"size|unit"):
        parse_size(typed)


@pytest.mark.parametrize(
    "typed", ["1. 5GiB", "1 ,5GiB", "1 5 0M", "1e1 0", "2³⁰", "8 0%", "1 2.5G"]
)
def test_two_numbers_are_never_joined(typed):
    with pytest.raises(ValueError, match=r"is not a (size|percentage)"):
        parse_pool_request(typed)


@pytest.mark.parametrize("value", [None, True, 1.5, float("inf"), b"64GiB", [1]])
def test_other_types_are_refused(value):
    with pytest.raises(TypeError):
        parse_size(value)


@pytest.mark.parametrize(
    ("typed", "question"),
    [
        ("950", "950MiB or 950GiB?"),
        (950, "950MiB or 950GiB?"),
        ("1.5", "1.5GiB or 1.5TiB?"),
        ("1,500 MiB", "1500 or 1.500?"),
        ("1 5GiB", "15 or 1.5?"),
        ("1\u00a0\u200b 25 GiB", "125 or 1.25?"),
    ],
)
def test_doubtful_size_gets_a_question(typed, question):
    with pytest.raises(ValueError, match="you mean") as caught:
        parse_pool_size(typed)
    assert question in str(caught.value)


@pytest.mark.parametrize(
    ("typed", "rule"), [("16MB", "at least 16 MiB"), ("5TiB", "at most 4 TiB")]
)
def test_pool_size_out_of_range_is_told_the_range(typed, rule):
    with pytest.raises(ValueError, match=rule):
        parse_pool_size(typed)


def test_printed_sizes_read_back():
    rng = random.Random(1)
    for _ in range(2000):
        size = rng.randrange(1 << rng.randrange(1, 14)) << rng.randrange(36)
        assert parse_size(size_flag(size)) == size
        assert parse_size(format_size(size)) == pytest.approx(size, rel=0.006)
    assert [format_size(n) for n in (0, 1023, GIB - 1)] == ["0 B", "1023 B", "1 GiB"]
