"""Text for people, with the names that clients chose made safe to show."""

from __future__ import annotations


def plain(text: str) -> str:
    """`text` on one line, with whatever a terminal or log reader would act on spelled out."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def counted(number: int, noun: str) -> str:
    """`1 chunk`, `2,000 chunks`."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
