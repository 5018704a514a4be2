"""Naming a namespace by its model, in a quota or in `shmcache clear`.

An engine's namespace is named after the content of its weights, which no user can guess. So it also
answers to `FOLDER/DIGEST` for vLLM, and to `ENGINE/FOLDER/DIGEST` for the other engines. The folder
comes from the namespace's description. The C matches quotas to real names, and this file to these.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from fnmatch import fnmatchcase
from pathlib import PurePosixPath
from typing import Any

from shmcache._pool.native import ffi, lib, text_of
from shmcache._pool.remarks import MODEL

_DIGEST = re.compile(r"(?<=/)[0-9a-f]{24}\Z")


def names_by_model(namespace: str, fields: Mapping[str, str]) -> list[str]:
    """The other names of a namespace that has this description."""
    engine, _, rest = namespace.partition("/")
    kind, _, digest = rest.partition("/")
    model = PurePosixPath(fields.get(MODEL, ""))
    if not (digest and model.name):
        return []
    if engine == "vllm":
        prefix, short = "", re.sub(r"[^\w.-]", "_", model.name, flags=re.ASCII)[:36]
    elif kind == "weights":
        prefix, short = f"{engine}/", model.name.encode("ascii", "replace").decode()[:24]
    else:
        return []
    return [f"{prefix}{label}/{digest}" for label in (short, model.name, model)]


def names_model(pattern: str, namespace: str, fields: Mapping[str, str]) -> bool:
    """Whether a glob matches one of those names. A whole digest at its end stands for any."""
    stem, has_digest = _DIGEST.subn("", pattern)
    glob = f"{stem}*" if has_digest else pattern
    return any(fnmatchcase(name, glob) for name in names_by_model(namespace, fields))


def apply_by_model(client: Any, namespace: str, fields: Mapping[str, str]) -> None:
    """Give the namespace the first quota that matches its name or its model."""
    rules = ffi.new("shmc_quota[]", lib.SHMC_MAX_QUOTAS)
    patterns = (
        text_of(rule.pattern, len(rule.pattern))
        for rule in rules[0 : lib.shmc_read_quotas(client, rules)]
    )
    matching = sum(names_model(glob, namespace, fields) << i for i, glob in enumerate(patterns))
    lib.shmc_apply_quotas(client, namespace.encode(), matching)
