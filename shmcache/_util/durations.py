"""Durations as people write them in flags and settings."""

from __future__ import annotations

import contextlib
import math
import numbers
import re
from fractions import Fraction

from shmcache._util.text import normalize

_UNITS = {
    name: seconds
    for seconds, names in {
        Fraction(1, 1000): "ms msec msecs millisecond milliseconds",
        Fraction(1): "s sec secs second seconds",
        Fraction(60): "m min mins minute minutes",
        Fraction(3600): "h hr hrs hour hours",
        Fraction(86400): "d day days",
        Fraction(604800): "w week weeks",
    }.items()
    for name in names.split()
}
# A comma before three digits could be a decimal point or a separator of thousands.
_NUMBER = r"(?:[0-9]+,[0-9]{1,2}|[0-9][0-9_]*(?:\.[0-9]*)?|\.[0-9]+)(?:e[+-]?[0-9]{1,3})?"
_PART = re.compile(rf"({_NUMBER})({'|'.join(sorted(_UNITS, key=len, reverse=True))})")
_DURATION = re.compile(rf"{_PART.pattern}(?:(?:, ?)?(?:and)?{_PART.pattern})*")


def parse_seconds(value: object, *, most: float = math.inf, allow_zero: bool = True) -> float:
    """The seconds in `value`, which is a number or text such as `0.5`, `1m30s` or `30 seconds`.

    Raises `ValueError` for anything else, and for a duration that is negative, infinite or above
    `most`. The message does not name the setting, so the caller should.
    """
    seconds = math.nan
    with contextlib.suppress(ValueError, OverflowError):
        if isinstance(value, str):
            seconds = _parse_text(normalize(value).removeprefix("+"))
        elif isinstance(value, numbers.Real) and not isinstance(value, bool):
            seconds = float(value)
    if math.isfinite(seconds) and 0 <= seconds <= most and (seconds or allow_zero):
        return seconds
    bounds = "of 0 or more seconds" if allow_zero else "above 0 seconds"
    if most < math.inf:
        bounds = f"{'from 0' if allow_zero else 'above 0 and up'} to {most:g} seconds"
    raise ValueError(f"{value!r} is not a time {bounds}. Write it like 30, 0.5, 500ms or 1m30s.")


def _parse_text(text: str) -> float:
    """NaN if `text` is no duration. Of several parts, each has a smaller unit than the last."""
    if re.fullmatch(_NUMBER, text):
        text += "s"
    parts = _PART.findall(text) if _DURATION.fullmatch(text) else []
    units = [_UNITS[unit] for _, unit in parts]
    if not parts or units != sorted(set(units), reverse=True):
        return math.nan
    amounts = (Fraction(number.replace(",", ".").replace("_", "")) for number, _ in parts)
    return float(sum(amount * unit for amount, unit in zip(amounts, units, strict=True)))
