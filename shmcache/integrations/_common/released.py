"""How shmcache 0.1 identified weights, so that an upgraded engine can find what it stored.

Stored KV depends on every detail of this file, which therefore must not change.
"""

from __future__ import annotations

import fnmatch
import hashlib
import os
from pathlib import Path

from shmcache.integrations._common.files import File, indexed_shards
from shmcache.integrations._common.hashing import remembered
from shmcache.integrations._common.hub import is_blob

#: Up to these sizes, files were read in full. Larger ones were known by size, times and a sample.
MODEL_READ_LIMIT = 2 << 30
ADAPTER_READ_LIMIT = 256 << 20

_IGNORED = (
    *(".*", "*.md", "*.txt", "*.log", "*.png", "*.jpg", "*.jinja", "license*", "notice*"),
    *("tokenizer*", "vocab.json", "*_tokens*.json", "chat_template*", "generation_config.json"),
)


def released_digest(root: Path, read_limit: int) -> str:
    paths = {root}
    if root.is_dir():
        paths = {
            path
            for path in root.iterdir()
            if not any(fnmatch.fnmatch(path.name.lower(), pattern) for pattern in _IGNORED)
        }
        paths = {path for path in paths | indexed_shards(root) if path.is_file()}
    files = [File.at(os.path.relpath(path, root), path) for path in sorted(paths)]
    if files and sum(file.size for file in files) <= read_limit:
        return remembered("released", files, lambda: _digest(root, files, read_all=True))
    return _digest(root, files, read_all=False)


def _digest(root: Path, files: list[File], *, read_all: bool) -> str:
    digest = hashlib.sha256()
    for file in files:
        digest.update(repr((file.name, file.size)).encode())
        with file.path.open("rb") as stream:
            if read_all or file.size <= 1 << 20:
                while data := stream.read(1 << 20):
                    digest.update(data)
            elif is_blob(file.path):
                digest.update(file.path.name.encode())
            else:
                stream.seek(file.size // 2)
                digest.update(stream.read(1 << 20))
                changed = max(file.changed, (root / file.name).lstat().st_ctime_ns)
                digest.update(repr((file.modified, changed)).encode())
    return digest.hexdigest()
