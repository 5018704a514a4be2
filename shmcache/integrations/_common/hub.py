"""Finds a model in the Hugging Face Hub's local cache. Nothing here makes a request."""

from __future__ import annotations

import re
from pathlib import Path

from shmcache.integrations._common.files import File, UnknownWeights

_HASH = re.compile(r"[0-9a-f]{40}|[0-9a-f]{64}")
_NAME_CHARACTERS = 80


def commit_of(repository: str, revision: object, since: int | None) -> str | None:
    """Return the commit that an engine loaded after `since`, or None if it is not a Hub model.

    Raises `UnknownWeights` if the branch may have pointed at another commit then.
    """
    name = str(getattr(revision, "resolved", revision) or "main")
    if _HASH.fullmatch(name):
        return name
    folder = _folder(repository, None)
    try:
        commit = (folder / "refs" / name).read_text().strip()
        moved = since is not None and (folder / "refs" / name).stat().st_ctime_ns > since
        snapshots = [snapshot.name for snapshot in (folder / "snapshots").iterdir()]
    except (OSError, ValueError):
        return None
    # The first download also writes the branch, but leaves no other snapshot to have loaded.
    if moved and len(snapshots) > 1:
        raise UnknownWeights(
            f"the branch {name} of {repository} moved after the engine started; restart it"
        )
    return commit if commit in snapshots else None


def snapshot_folder(repository: str, commit: str, cache_dir: str | None) -> Path:
    return _folder(repository, cache_dir) / "snapshots" / commit


def is_snapshot(path: Path) -> bool:
    return path.parent.name == "snapshots" and bool(_HASH.fullmatch(path.name))


def display_name(source: str) -> str:
    """Return a short name for a model. Offline, an engine knows a Hub model by its snapshot."""
    path = Path(source)
    kind, _, repository = path.parent.parent.name.partition("--")
    if is_snapshot(path) and kind == "models":
        source = repository.replace("--", "/")
    return source[-_NAME_CHARACTERS:]


def is_blob(path: Path) -> bool:
    return path.parent.name == "blobs" and bool(_HASH.fullmatch(path.name))


def is_as_downloaded(snapshot: Path, file: File) -> bool:
    """Whether a snapshot's file has been left alone since the Hub's client put it there.

    The client completes a blob, which it names by its content, and only then links to it.
    """
    return is_blob(file.path) and file.changed <= (snapshot / file.name).lstat().st_ctime_ns


def _folder(repository: str, cache_dir: str | None) -> Path:
    from huggingface_hub import constants  # Most engines have this package, but the core does not.

    name = "--".join(["models", *repository.split("/")])
    return Path(cache_dir or constants.HF_HUB_CACHE, name)
