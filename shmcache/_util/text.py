"""Text that people type or read. The names that clients chose are made safe to show."""

from __future__ import annotations

import fnmatch
import unicodedata
from collections.abc import Iterable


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
    """`text` in lower case without white space, even the invisible kinds that pasting brings."""
    folded = unicodedata.normalize("NFKC", text).lower()
    return "".join(c for c in folded if not c.isspace() and unicodedata.category(c) != "Cf")
