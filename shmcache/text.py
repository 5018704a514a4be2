"""Making names that clients chose safe to show."""

from __future__ import annotations


def plain(text: str) -> str:
    """`text` on one line, with whatever a terminal or log reader would act on spelled out."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
