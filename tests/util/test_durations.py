"""Durations in flags and settings."""

import math

import pytest

from shmcache._util.durations import parse_seconds

WRITTEN = {"30": 30, " 0.5 ": 0.5, ".5s": 0.5, "500 ms": 0.5, "2M": 120, "2min": 120, "1h": 3600}


@pytest.mark.parametrize(
    ("value", "seconds"), [*WRITTEN.items(), ("2d", 172800), ("1e-1", 0.1), (0, 0), (1.5, 1.5)]
)
def test_numbers_and_units_are_read(value, seconds):
    assert parse_seconds(value) == seconds


@pytest.mark.parametrize(
    "value", ["", "s", "soon", "2 days", "-1", "nan", "inf", -1, math.nan, 10**400, True, None, [1]]
)
def test_anything_else_is_refused_with_an_example(value):
    with pytest.raises(ValueError, match="is not a time of 0 or more seconds. Write it like 30"):
        parse_seconds(value)


def test_bounds_apply_after_the_unit():
    assert parse_seconds("1m", most=60) == 60
    with pytest.raises(ValueError, match="'2m' is not a time from 0 to 60 seconds"):
        parse_seconds("2m", most=60)
    with pytest.raises(ValueError, match="above 0 and up to 60 seconds"):
        parse_seconds("0ms", most=60, allow_zero=False)
