"""Naming a namespace by its model, in a quota or in `shmcache clear`.

An engine's namespace is named after the content of its weights, which no user can guess. So it also
answers to `FOLDER/DIGEST` for vLLM, and to `ENGINE/FOLDER/DIGEST` for the other engines. The folder
comes from the namespace's description. The C matches quotas to real names, and this file to these.
An engine that caches for itself alone has one such name as its real one, and answers to the others.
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
    *labels, digest = namespace.split("/")
    model = PurePosixPath(fields.get(MODEL, ""))
    if not (labels and digest and model.name):
        return []
    if labels[0] == "vllm" or len(labels) == 1:
        prefix, short = "", re.sub(r"[^\w.-]", "_", model.name, flags=re.ASCII)[:36]
    else:
        prefix, short = f"{labels[0]}/", model.name.encode("ascii", "replace").decode()[:24]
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
