"""Lists the files that hold a model's weights, and proves that they have not been replaced.

The proof rests on the time of the last status change (ctime). The kernel sets it whenever a file
is written, linked or renamed, and no tool can set it back.
"""

from __future__ import annotations

import json
import os
import stat
from collections import deque
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from shmcache._util.text import matches_any

_WEIGHTS = ("*.safetensors", "*.bin", "*.pt", "*.pth", "*.gguf", "*.tensors")
# These are known not to decide KV. Any other file counts, because a miss is the safe mistake.
_IRRELEVANT = (
    *("*.md", "*.txt", "*.log", "*.png", "*.jpg", "*.pdf", "license*", "notice*"),
    *("tokenizer*", "vocab.json", "*_tokens*.json", "chat_template*", "*.jinja"),
    *("generation_config.json", "trainer_state.json", "*_results.json"),
    *("*.h5", "*.msgpack", "*.onnx", "*.ot", "*.tflite"),
)
_IRRELEVANT_WEIGHTS = (".*", "training_args.bin", "optimizer.*", "scheduler.pt", "rng_state*")
_IRRELEVANT_FOLDERS = (
    *(".*", "__pycache__", "checkpoint-*", "global_step*", "runs", "wandb"),
    *("original", "metal", "onnx", "openvino", "coreml"),
)
_MOST_LINKS = 40  # The kernel follows no more than this in one path.
_SECOND = 10**9


class UnknownWeights(Exception):
    """The weights in an engine cannot be identified. The message completes "because ..."."""


class File(NamedTuple):
    """One state of one file. `path` has no links in it, and times are in nanoseconds."""

    name: str
    path: Path
    inode: int
    size: int
    modified: int
    changed: int

    @classmethod
    def at(cls, name: str, path: Path) -> File:
        real = path.resolve()
        status = real.stat()
        return cls(
            name, real, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
        )

    def is_unchanged(self) -> bool:
        return self == File.at(self.name, self.path)

    def settled_at(self) -> int:
        """The time from which a write is sure to give this file another ctime."""
        return self.changed + (_SECOND // 50 if self.changed % _SECOND else 2 * _SECOND)


class Snapshot(NamedTuple):
    """What a path led to at one moment. If two are equal, so was everything read between them."""

    files: tuple[File, ...]
    links: tuple[tuple[int, int], ...]

    @classmethod
    def of(cls, root: Path) -> Snapshot:
        links = [status for _, status in _lookups(root) if stat.S_ISLNK(status.st_mode)]
        stamps = tuple((status.st_ino, status.st_ctime_ns) for status in (*links, root.stat()))
        return cls(tuple(list_files(root, depth=0)), stamps)


def list_files(root: Path, *, depth: int = 2) -> list[File]:
    """Return the files at `root` that may decide KV, and the weights in `depth` levels below."""
    if not root.is_dir():
        return [File.at(".", root)]
    paths = set(_weights_in(root, depth))
    paths.update(
        path
        for path in root.iterdir()
        if not _matches(path.name, _IRRELEVANT + _IRRELEVANT_WEIGHTS) and path.is_file()
    )
    paths.update(path for path in indexed_shards(root) if path.is_file())
    return [File.at(os.path.relpath(path, root), path) for path in sorted(paths)]


def indexed_shards(root: Path) -> set[Path]:
    """Return the files that the checkpoint's index names. They may lie in other folders."""
    return {
        root / shard
        for index in root.glob("*.safetensors.index.json")
        for shard in json.loads(index.read_bytes()).get("weight_map", {}).values()
    }


def has_weights(files: Sequence[File]) -> bool:
    return any(file.name == "." or _matches(file.name, _WEIGHTS) for file in files)


def require_unchanged(path: Path, since: int, *, folder: Path) -> None:
    """Raise `UnknownWeights` unless `path` has led to the same thing from `since` until now.

    `folder` is the model's own, without links. A folder's ctime also changes with its contents.
    But replacing a folder changes both its own ctime and its parent's, so if either of those is
    older than `since`, the folder was not replaced.
    """
    for entry, status in _lookups(path):
        if not _is_after(status.st_ctime_ns, since):
            continue
        if stat.S_ISDIR(status.st_mode):
            parent = entry.parent.stat()
            if not _is_after(parent.st_ctime_ns, since) or os.path.ismount(entry):
                continue
            # A rename leaves the mtime behind the ctime, and a change of contents does not.
            only_contents = status.st_mtime_ns == status.st_ctime_ns
            if only_contents and entry in folder.parents and _is_busy(entry.parent, parent):
                continue
        raise UnknownWeights(f"{entry} changed after the engine started; restart it")


def _is_busy(folder: Path, status: os.stat_result) -> bool:
    """Whether engines themselves write to this folder as they start, as they do to /tmp."""
    home = Path(os.path.expanduser("~"))
    return bool(status.st_mode & stat.S_ISVTX) or folder in (Path("/"), home, home / ".cache")


def _is_after(changed: int, since: int) -> bool:
    # Some file systems keep whole seconds only, and round down.
    return changed + (0 if changed % _SECOND else _SECOND) > since


def _lookups(path: Path) -> Iterator[tuple[Path, os.stat_result]]:
    """Yield each directory entry that the kernel visits to open `path`, links included."""
    folder, pending, links = Path("/"), deque(path.absolute().parts), 0
    while pending:
        name = pending.popleft()
        if name.startswith("/") or name == "..":
            folder = folder.parent if name == ".." else Path("/")
            continue
        entry = folder / name
        status = entry.lstat()
        yield entry, status
        if not stat.S_ISLNK(status.st_mode):
            folder = entry
        elif (links := links + 1) > _MOST_LINKS:
            raise OSError(f"{path} has too many levels of symbolic links")
        else:
            pending.extendleft(reversed(entry.readlink().parts))


def _weights_in(folder: Path, depth: int) -> Iterator[Path]:
    for path in folder.iterdir():
        if not path.is_dir():
            wanted = _matches(path.name, _WEIGHTS) and not _matches(path.name, _IRRELEVANT_WEIGHTS)
            if wanted and path.is_file():
                yield path
        # An engine cannot have loaded a folder that it may not read, such as lost+found.
        elif depth and not _matches(path.name, _IRRELEVANT_FOLDERS) and os.access(path, os.R_OK):
            yield from _weights_in(path, depth - 1)


def _matches(name: str, patterns: Sequence[str]) -> bool:
    return matches_any(name.lower(), patterns)
