"""Durations in flags and settings."""

import math

import pytest

from shmcache._util.durations import parse_seconds

WRITTEN = {"30": 30, " 0.5 ": 0.5, ".5s": 0.5, "500 ms": 0.5, "2M": 120, "2min": 120, "1h": 3600}
WRITTEN |= {"1m30s": 90, "1h 30m": 5400, "1d2h3m4s5ms": 93784.005, "1.1h": 3960, "1,5 s": 1.5}
WRITTEN |= {"30 seconds": 30, "2 Days": 172800, "1 hour, 1 min and 5 secs": 3665, "1w": 604800}


@pytest.mark.parametrize(
    ("value", "seconds"), [*WRITTEN.items(), ("2d", 172800), ("1e-1", 0.1), (0, 0), (1.5, 1.5)]
)
def test_numbers_and_units_are_read(value, seconds):
    assert parse_seconds(value) == seconds


@pytest.mark.parametrize(
    "value", ["", "s", "soon", "-1", "nan", "inf", -1, math.nan, 10**400, True, None, [1]]
)
def test_anything_else_is_refused_with_an_example(value):
    with pytest.raises(ValueError, match="is not a time of 0 or more seconds. Write it like 30"):
        parse_seconds(value)


@pytest.mark.parametrize(
    "typed", ["1 5s", "1. 5s", "1,500ms", "1m30", "30s1m", "1s1s", "1m-5s", "1:30", "2³", "1 month"]
)
def test_doubtful_time_is_never_guessed(typed):
    with pytest.raises(ValueError, match="is not a time"):
        parse_seconds(typed)


def test_bounds_apply_after_the_unit():
    assert parse_seconds("1m", most=60) == 60
    with pytest.raises(ValueError, match="'2m' is not a time from 0 to 60 seconds"):
        parse_seconds("2m", most=60)
    with pytest.raises(ValueError, match="above 0 and up to 60 seconds"):
        parse_seconds("0ms", most=60, allow_zero=False)
