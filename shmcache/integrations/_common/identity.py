"""Identifies weights by their files, for every integration whose namespace depends on them."""

from __future__ import annotations

import fnmatch
import hashlib
import json
import os
import re
from pathlib import Path
from typing import NamedTuple

#: Up to these sizes files are read, so that copies match. Above, reading would double the start-up
#: of an engine or stall its scheduler, and files are known by their size and times.
MODEL_READ_LIMIT = 2 << 30
ADAPTER_READ_LIMIT = 256 << 20

# What is known not to decide KV. Any other file counts: a needless miss beats a wrong hit.
_IRRELEVANT = (
    *(".*", "*.md", "*.txt", "*.log", "*.png", "*.jpg", "*.jinja", "license*", "notice*"),
    *("tokenizer*", "vocab.json", "*_tokens*.json", "chat_template*", "generation_config.json"),
)
HUB_HASH = re.compile(r"[0-9a-f]{40}|[0-9a-f]{64}")


class File(NamedTuple):
    name: str
    path: Path
    size: int
    modified: int
    changed: int  # unlike the time of modification, no tool can set this back


def list_files(root: Path) -> list[File]:
    paths = {root}
    if root.is_dir():
        paths = {
            path
            for path in root.iterdir()
            if path.is_file()
            and not any(fnmatch.fnmatch(path.name.lower(), pattern) for pattern in _IRRELEVANT)
        }
        for index in root.glob("*.safetensors.index.json"):  # it may point into folders
            shards = json.loads(index.read_bytes()).get("weight_map", {}).values()
            paths |= {root / shard for shard in set(shards) if (root / shard).is_file()}
    return [
        File(os.path.relpath(path, root), path, status.st_size, status.st_mtime_ns, changed)
        for path in sorted(paths)
        for status in [path.stat()]
        for changed in [max(status.st_ctime_ns, path.lstat().st_ctime_ns)]
    ]


def digest_files(files: list[File], read_limit: int) -> str:
    read_all = sum(file.size for file in files) <= read_limit
    digest = hashlib.sha256()
    for file in files:
        digest.update(repr((file.name, file.size)).encode())
        target = file.path.resolve()
        if read_all or file.size <= 1 << 20:
            with target.open("rb") as stream:
                while data := stream.read(1 << 20):
                    digest.update(data)
        elif target.parent.name == "blobs" and HUB_HASH.fullmatch(target.name):
            digest.update(target.name.encode())  # the Hub's cache names a file by its content
        else:
            with target.open("rb") as stream:
                stream.seek(file.size // 2)  # shards of two models may agree in size and times
                digest.update(stream.read(1 << 20))
            digest.update(repr((file.modified, file.changed)).encode())
    return digest.hexdigest()


def hub_snapshot(repository: str, member: str, revision: str | None = None) -> Path | None:
    """The folder in the Hub's local cache that holds `member`. It makes no request."""
    from huggingface_hub import try_to_load_from_cache  # every engine has it; the core does not

    try:
        found = try_to_load_from_cache(repository, member, revision=revision)
    except (OSError, ValueError):  # not a repository's name
        return None
    return Path(found).parent if isinstance(found, str) else None
