"""Sizes as people type them and as they like to read them."""

from __future__ import annotations

import operator
import re
from dataclasses import dataclass
from fractions import Fraction

from shmcache._util.text import normalize

KIB, MIB, GIB, TIB = 1 << 10, 1 << 20, 1 << 30, 1 << 40
MIN_POOL_BYTES = 16 * MIB
MAX_POOL_BYTES = 4 * TIB

_PREFIXES = {"k": "kilo", "m": "mega", "g": "giga", "t": "tera", "p": "peta"}
_SIZE = re.compile(
    r"\+?(?P<number>[0-9.,_' ]*[0-9][.]?)(?P<exponent>e\+?[0-9]{1,2})?(?P<unit>[a-z]*)"
)
_PLAIN = re.compile(r"[0-9]*\.?[0-9]*")
_GROUPED = re.compile(r"[1-9][0-9]{0,2}([,_' ])[0-9]{3}(\1[0-9]{3})*(\.[0-9]+)?")
_EXAMPLES = "Write it like 64GiB, 64Gi, 64 GB or 1.5t, or as a number of bytes."


def _units() -> dict[str, int]:
    units = {"": 1, "b": 1, "byte": 1, "bytes": 1}
    for power, (letter, word) in enumerate(_PREFIXES.items(), start=1):
        binary_word = word[:2] + "bi"
        for name in (letter, f"{letter}b", f"{word}byte", f"{word}bytes"):
            units[name] = 1000**power
        for name in (f"{letter}i", f"{letter}ib", f"{binary_word}byte", f"{binary_word}bytes"):
            units[name] = 1024**power
    return units


_UNITS = _units()


def _number(digits: str, unit: str, text: str) -> Fraction:
    if re.fullmatch(r"[1-9][0-9]{0,2},[0-9]{3}", digits) and _UNITS[unit] > 1:
        raise ValueError(
            f"the comma in {text!r} is ambiguous: did you mean "
            f"{digits.replace(',', '')} or {digits.replace(',', '.')}? Write it without a comma."
        )
    if _GROUPED.fullmatch(digits):
        digits = re.sub(r"[,_' ]", "", digits)
    elif re.fullmatch(r"[0-9]+,[0-9]{1,2}", digits):
        digits = digits.replace(",", ".")
    if re.fullmatch(r"[0-9]+ [0-9]+", digits):
        raise ValueError(
            f"the space in {text!r} is ambiguous: did you mean "
            f"{digits.replace(' ', '')} or {digits.replace(' ', '.')}? Write it without a space."
        )
    if not _PLAIN.fullmatch(digits):
        raise ValueError(f"{text!r} is not a size. {_EXAMPLES}")
    return Fraction(digits.rstrip("."))


def _parse_text(text: str) -> int:
    match = _SIZE.fullmatch(normalize(text))
    if match is None:
        raise ValueError(f"{text!r} is not a size. {_EXAMPLES}")
    unit = match["unit"]
    if unit not in _UNITS:
        raise ValueError(f"{text!r} has the unknown unit {unit!r}. {_EXAMPLES}")
    number = _number(match["number"], unit, text)
    if match["exponent"]:
        number *= 10 ** int(match["exponent"][1:])
    if _UNITS[unit] == 1 and number.denominator != 1:
        shown = match["number"]
        raise ValueError(
            f"{text!r} is not a whole number of bytes: did you mean {shown}GiB or {shown}TiB?"
        )
    return int(number * _UNITS[unit])


def parse_size(value: float | str) -> int:
    """The bytes in `value`, rounded down. `Gi` and `GiB` are binary; `G` and `GB` are decimal."""
    if isinstance(value, str):
        return _parse_text(value)
    if isinstance(value, float) and value.is_integer():  # as in 1.5 * 2**30, or JSON's 64e9
        value = int(value)
    if isinstance(value, bool | float) or not hasattr(value, "__index__"):
        raise TypeError(f"a size is a whole number of bytes or text like '64GiB', not {value!r}")
    size = operator.index(value)
    if size < 0:
        raise ValueError(f"a size cannot be negative, but got {size}")
    return size


def parse_large_size(value: int | str, *, least: int, what: str) -> int:
    """Like `parse_size`, but below `least` it refuses, and asks whether a unit was left out."""
    size = parse_size(value)
    if size >= least:
        return size
    rule = f"{what} is at least {format_size(least)}"
    if size and (not isinstance(value, str) or normalize(value)[-1].isdigit()):
        raise ValueError(
            f"{size} has no unit, so it means {size} bytes, and {rule}. "
            f"Did you mean {size}MiB or {size}GiB?"
        )
    raise ValueError(f"{value!r} is {format_size(size)}, but {rule}.")


def parse_pool_size(value: int | str) -> int:
    """The bytes in `value`, which must be a size that a pool can have."""
    size = parse_large_size(value, least=MIN_POOL_BYTES, what="a pool")
    if size > MAX_POOL_BYTES:
        raise ValueError(
            f"{value!r} is {format_size(size)}, but a pool is at most "
            f"{format_size(MAX_POOL_BYTES)}. Run several pools to use more."
        )
    return size


@dataclass(frozen=True)
class RelativeSize:
    """A size given as a percentage of what fits, or as `auto`, for which `percent` is None."""

    percent: Fraction | None


def parse_pool_request(value: int | str | RelativeSize) -> int | RelativeSize:
    """A pool's size, `auto`, or a percentage."""
    if isinstance(value, RelativeSize):
        return value
    text = normalize(value) if isinstance(value, str) else ""
    if text == "auto":
        return RelativeSize(None)
    if not text.endswith("%"):
        return parse_pool_size(value)
    number = text[:-1].replace(",", ".")
    if not re.fullmatch(r"[0-9]*\.?[0-9]+", number) or not 0 < Fraction(number) <= 100:
        raise ValueError(f"{value!r} is not a percentage above 0 and at most 100, such as 80%.")
    return RelativeSize(Fraction(number))


def format_size(n: int) -> str:
    """`n` bytes for people, in binary units and to about three digits: `1.5 GiB`."""
    value = float(n)
    for unit in ("B", "KiB", "MiB", "GiB", "TiB", "PiB"):
        if abs(value) < 1023.5 or unit == "PiB":
            break
        value /= 1024
    digits = 0 if abs(value) >= 99.95 else 1 if abs(value) >= 9.995 else 2
    return f"{round(value, digits):g} {unit}"


def size_flag(n: int) -> str:
    """Exactly `n` bytes as one word to paste after a flag: `64GiB`, `1500MiB`."""
    for unit, scale in (("TiB", TIB), ("GiB", GIB), ("MiB", MIB), ("KiB", KIB)):
        if n and n % scale == 0:
            return f"{n // scale}{unit}"
    return str(n)
