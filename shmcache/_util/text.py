"""Text that people type or read. The names that clients chose are made safe to show."""

from __future__ import annotations

import fnmatch
import re
import unicodedata
from collections.abc import Iterable

_SPACE_OUTSIDE_NUMBERS = re.compile(r"(?<![0-9.,_']) | (?![0-9.,_'])")


def printable(text: str) -> str:
    """`text` on one line, with whatever a terminal or log reader would act on spelled out."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def counted(number: int, noun: str) -> str:
    """`1 chunk`, `2,000 chunks`."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def matches_any(name: str, patterns: Iterable[str]) -> bool:
    """Whether `name` matches one of the globs. Case counts."""
    return any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)


def normalize(text: str) -> str:
    """`text` in lower case without white space, even the invisible kinds that pasting brings.

    It never makes one number of two: `1 5` keeps one space, and `2³` keeps its superscript.
    """
    folded = "".join(
        c if unicodedata.category(c) == "No" else unicodedata.normalize("NFKC", c)
        for c in text
        if unicodedata.category(c) != "Cf"
    )
    return _SPACE_OUTSIDE_NUMBERS.sub("", " ".join(folded.lower().split()))
