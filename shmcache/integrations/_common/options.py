"""Reads an integration's options from the mapping that its engine hands over.

A parser takes the value as the user wrote it, and returns it in its real type or raises
`TypeError` or `ValueError`. Sizes and durations have theirs in `_util`.
"""

from __future__ import annotations

import difflib
from collections.abc import Callable, Mapping
from typing import Any

Parser = Callable[[Any], Any]

#: LMCache and SGLang have one mapping for all their plug-ins, in which ours begin with this.
PREFIX = "shmcache."


def read_options(
    given: Mapping[str, Any] | None, parsers: Mapping[str, Parser], *, where: str, prefix: str = ""
) -> dict[str, Any]:
    """Return the parsed options by name, without `prefix`. One that is null counts as not given.

    `where` names the mapping in errors. With a `prefix`, keys that are not meant for us are
    ignored. Raises `ValueError` for an unknown key or a bad value, and names the key.
    """
    names = {prefix + name: name for name in parsers}
    options = {}
    for key, value in (given or {}).items():
        if key not in names:
            if str(key).strip().lower().startswith(prefix.rstrip(".")):
                raise ValueError(_unknown(str(key), list(names), where, prefix))
        elif value is not None:
            try:
                options[names[key]] = parsers[names[key]](value)
            except (TypeError, ValueError) as error:
                raise ValueError(f"{key!r} in {where}: {error}") from None
    return options


def _unknown(key: str, known: list[str], where: str, prefix: str) -> str:
    what = f"option {key}" if prefix else f"key {key!r}"
    close = difflib.get_close_matches(key.lower(), known, n=1)
    hint = f"Did you mean {close[0]!r}? " if close else ""
    return f"{where} has the unknown {what}. {hint}The options are {', '.join(known)}."


def parse_pool(value: object) -> str:
    if not isinstance(value, str) or not value or value != value.strip():
        raise ValueError(f"give a pool's name or path, not {value!r}")
    return value


def parse_count(value: object) -> int:
    text = str(value).strip().removesuffix(".0")  # Some templates write a whole number so.
    if not text.isdecimal() or not int(text):
        raise ValueError(f"give a whole number above zero, not {value!r}")
    return int(text)


def parse_text(value: object) -> str:
    """Read a name or a version. A float is refused, because 1.10 would be the same as 1.1."""
    if isinstance(value, bool) or not isinstance(value, str | int):
        raise ValueError(f"give text in quotes, not {value!r}")
    return str(value)


def parse_switch(value: object) -> bool:
    text = str(value).strip().lower()
    if text not in ("true", "false"):
        raise ValueError(f"give true or false, not {value!r}")
    return text == "true"
