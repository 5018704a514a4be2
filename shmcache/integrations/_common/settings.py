"""Turns an engine's settings into facts that are the same in every process.

An integration lists the settings that are known not to change KV. Every other one counts once it
leaves its default, so a setting that a new version of the engine adds causes a miss.
"""

from __future__ import annotations

import dataclasses
import enum
import hashlib
import json
import os
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from shmcache._util.text import matches_any

#: These say where a Hugging Face config came from, and nothing about the model.
_CONFIG_ORIGIN = {"_name_or_path", "_commit_hash", "transformers_version"}
_FIELD_LENGTH = 48  # A namespace's description has little room.


def changed_settings(settings: Any, ignored: Collection[str]) -> dict[str, Any]:
    """Return the fields of a dataclass that are not at their defaults, and match no `ignored`."""
    changed = {}
    for field in dataclasses.fields(settings):
        if not matches_any(field.name, ignored):
            value = plain(getattr(settings, field.name, None))
            if value != plain(_default(field)):
                changed[field.name] = value
    return changed


def set_variables(names: Iterable[str], ignored: Collection[str]) -> dict[str, str]:
    """Return those of the named environment variables that are set, and match no `ignored`."""
    return {n: os.environ[n] for n in names if n in os.environ and not matches_any(n, ignored)}


def pick(source: object, names: Iterable[str]) -> dict[str, Any]:
    return {name: getattr(source, name) for name in names if hasattr(source, name)}


# Stored namespaces and keys depend on the exact output of the three functions below.


def plain(value: Any) -> Any:
    """Return the value in JSON's types, the same in every process whatever its hash seed."""
    if isinstance(value, enum.Enum):
        return value.name
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if any(
        kind.__module__ == "torch" and kind.__name__ == "Tensor" for kind in type(value).__mro__
    ):
        return value.tolist()
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        members = pick(value, [field.name for field in dataclasses.fields(value)])
        return [type(value).__name__, plain(members)]
    if isinstance(value, Mapping):
        return {str(k): plain(v) for k, v in value.items() if k not in _CONFIG_ORIGIN}
    if isinstance(value, set | frozenset):
        return sorted(map(plain, value), key=repr)
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return repr(value)  # At worst this holds an address, which causes a miss.


def digest(facts: object) -> str:
    """Return a name for `facts` that is the same in every process."""
    text = json.dumps(facts, sort_keys=True, default=str)
    return hashlib.sha256(text.encode()).hexdigest()[:24]


def short(value: object) -> str:
    """Return the value as text, or its digest where the text is too long to show in stats."""
    facts = plain(value)
    text = facts if isinstance(facts, str) else json.dumps(facts, sort_keys=True)
    return text if len(json.dumps(text)) <= _FIELD_LENGTH + 2 else f"#{digest(facts)}"


def _default(field: dataclasses.Field[Any]) -> Any:
    if field.default_factory is not dataclasses.MISSING:
        return field.default_factory()
    if get_default := getattr(field.default, "get_default", None):  # It is pydantic's Field.
        return get_default(call_default_factory=True)
    return field.default
