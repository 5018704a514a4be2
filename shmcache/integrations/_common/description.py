"""What an engine records on a namespace, for `stats`, `doctor` and other engines to read.

The namespace's name is a digest of these fields, but for the remarks (see `_engine.remarks`).
"""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping

from shmcache._engine.descriptions import read_descriptions
from shmcache._engine.remarks import ALIASES, COPIES, WARNING
from shmcache.integrations._common.connection import FAULTS

HASHING = (
    "an engine has not reported its weights' digest yet, and until then shares only with engines "
    "that load the same files under the same name"
)

_MOST_BYTES = 2047
_MOST_ENTRIES = 4
_WARNING_CHARACTERS = 300


def merged(ours: Mapping[str, str], present: Mapping[str, str]) -> dict[str, str]:
    """Return our description, with what other engines have listed kept as far as there is room."""
    lists = {}
    for name in (ALIASES, COPIES):
        own, others = (entries(fields, name) for fields in (ours, present))
        if not set(own) <= set(others):
            others = list(dict.fromkeys(own + others))[:_MOST_ENTRIES]
        if others:
            lists[name] = ",".join(others)
    fields = {**lists, **{name: text for name, text in ours.items() if name not in lists}}
    if WARNING in fields:
        fields[WARNING] = fields[WARNING][:_WARNING_CHARACTERS]
    while len(json.dumps(fields, separators=(",", ":"))) > _MOST_BYTES:
        fields.popitem()
    return fields


def private_warning(reason: object) -> str:
    return f"this engine shares KV with no other, because {reason}"


def entries(fields: Mapping[str, str], name: str) -> list[str]:
    return [entry for entry in fields.get(name, "").split(",") if entry]


def copies_entry(digests: Iterable[tuple[str, str]]) -> dict[str, str]:
    text = ",".join(dict.fromkeys(f"{copy}={digest}" for copy, digest in digests if copy))
    return {COPIES: text} if text else {}


def known_copies(pool: str | None) -> dict[str, str]:
    """Return the digests that engines have recorded in this pool, by `Weights.copy`."""
    try:
        descriptions = read_descriptions(pool)
    except (*FAULTS, ValueError):
        return {}
    pairs = (entry.partition("=") for fields in descriptions for entry in entries(fields, COPIES))
    return {copy: digest for copy, _, digest in pairs if digest}
