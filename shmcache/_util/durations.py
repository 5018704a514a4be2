"""Durations as people write them in flags and settings."""

from __future__ import annotations

import contextlib
import math
import numbers
import re

from shmcache._util.text import normalize

_UNITS = {"": 1, "s": 1, "sec": 1, "ms": 0.001, "m": 60, "min": 60, "h": 3600, "d": 86400}
_DURATION = re.compile(r"(?P<number>.*?)(?P<unit>ms|sec|min|s|m|h|d|)")


def parse_seconds(value: object, *, most: float = math.inf, allow_zero: bool = True) -> float:
    """The seconds in `value`, which is a number or text such as `30`, `0.5`, `500ms` or `2m`.

    Raises `ValueError` for anything else, and for a duration that is negative, infinite or above
    `most`. The message does not name the setting, so the caller should.
    """
    seconds = math.nan
    with contextlib.suppress(ValueError, OverflowError):
        if isinstance(value, str) and (match := _DURATION.fullmatch(normalize(value))):
            seconds = float(match["number"]) * _UNITS[match["unit"]]
        elif isinstance(value, numbers.Real) and not isinstance(value, bool):
            seconds = float(value)
    if math.isfinite(seconds) and 0 <= seconds <= most and (seconds or allow_zero):
        return seconds
    bounds = "of 0 or more seconds" if allow_zero else "above 0 seconds"
    if most < math.inf:
        bounds = f"{'from 0' if allow_zero else 'above 0 and up'} to {most:g} seconds"
    raise ValueError(f"{value!r} is not a time {bounds}. Write it like 30, 0.5, 500ms or 2m.")
