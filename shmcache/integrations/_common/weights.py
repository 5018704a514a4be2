"""Identifies the weights that an engine has loaded by their whole content, in the background."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Mapping
from concurrent import futures
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from shmcache.integrations._common import hub
from shmcache.integrations._common.files import (
    File,
    UnknownWeights,
    has_weights,
    indexed_shards,
    list_files,
    require_unchanged,
)
from shmcache.integrations._common.hashing import FAST, SECURE, hash_files, stamp_of

T = TypeVar("T")

#: What reading a folder raises if it is missing, or if its index is not the JSON that it should be.
UNREADABLE = (OSError, ValueError, TypeError, AttributeError, RuntimeError)
_SMALL_MODEL_BYTES = 2 << 30
_NAME_THEM = "name them with the setting weights_id"


@dataclass(frozen=True)
class Weights:
    """The identity of one model's weights, which may still be being computed."""

    _content: futures.Future[str]
    #: Names this copy of the files, so that a pool can remember their digest. It may be empty.
    copy: str = ""
    size: int = 0
    #: Whether they are unknown only because they lie elsewhere, as in an object store.
    out_of_reach: bool = False

    @classmethod
    def unknown(cls, reason: str, *, out_of_reach: bool = False) -> Weights:
        """Weights that no other engine may be taken to have. `reason` completes "because"."""
        content: futures.Future[str] = futures.Future()
        content.set_exception(UnknownWeights(reason))
        return cls(content, out_of_reach=out_of_reach)

    def content(self, wait: float = 0.0) -> str | None:
        """Return a name that only identical weights have, or None while they are being hashed.

        Raises `UnknownWeights` if there will be none.
        """
        return self._content.result() if futures.wait([self._content], wait).done else None

    def start_up_wait(self) -> float:
        """The seconds worth waiting for `content` before serving: hardly any for a large model."""
        return 10.0 if self.size <= _SMALL_MODEL_BYTES else 0.5

    def when_known(self, call: Callable[[], None]) -> None:
        """Call this, on any thread, once `content` no longer gives None."""
        self._content.add_done_callback(lambda _: call())


def private_warning(reason: object) -> str:
    return f"this engine shares KV with no other, because {reason}"


def named_weights(name: str) -> Weights:
    """Weights for which the operator vouches: all that have this name are identical."""
    return Weights(_finished(f"named:{name}"))


def identify_weights(
    model: str,
    *,
    revision: object = None,
    loaded_after: int | None,
    cache_dir: str | None = None,
    adapter: bool = False,
    known: Mapping[str, str] | None = None,
    needs_weights: bool = True,
) -> Weights:
    """Begin to identify the weights that an engine has loaded. This never raises.

    Args:
        model: A path, or the name of a repository on the Hub.
        revision: The branch or commit of that repository.
        loaded_after: A time, as from `time.time_ns`, before the engine began to read them. If
            anything on the way to a file has changed since, the weights are unknown.
        cache_dir: Where the engine downloads weights to, if not to the Hub's own cache.
        adapter: Whether these are an adapter's weights, which a tenant may have chosen.
        known: Digests that need not be computed again, by `Weights.copy`.
        needs_weights: False if the engine makes up its weights, so that the folder may have none.
    """
    try:
        commit, root = None, Path(model)
        if not os.path.exists(model):
            if (commit := hub.commit_of(model, revision, loaded_after)) is None:
                reason = f"its weights are neither local files nor a Hub commit; {_NAME_THEM}"
                return Weights.unknown(reason, out_of_reach=True)
            root = hub.snapshot_folder(model, commit, cache_dir)
        files = list_files(root, depth=0 if adapter else 2) if root.exists() else []
        whole = has_weights(files) and all(shard.exists() for shard in indexed_shards(root))
        if commit and not whole:  # The loader keeps the weights somewhere else.
            return Weights(_finished(f"commit:{commit}"))
        if not files or (needs_weights and not has_weights(files)):
            raise UnknownWeights(f"{model} holds no weights; {_NAME_THEM}")
        if loaded_after is not None:
            _require_loaded(root, files, loaded_after)
        copy = stamp_of(files)[:16]
    except UnknownWeights as reason:
        return Weights.unknown(str(reason))
    except ImportError:
        cause = f"finding {model} in the Hub's cache needs huggingface_hub; {_NAME_THEM}"
        return Weights.unknown(cause, out_of_reach=True)
    except UNREADABLE as error:
        return Weights.unknown(f"its files cannot be read ({error})")
    if known and copy in known and not adapter:
        content = _finished(known[copy])
    else:
        content = in_background(lambda: hash_files(files, SECURE if adapter else FAST))
    return Weights(content, copy, sum(file.size for file in files))


def in_background(work: Callable[[], T]) -> futures.Future[T]:
    """Run `work` on a thread that does not delay the exit. Any error becomes `UnknownWeights`."""
    future: futures.Future[T] = futures.Future()

    def run() -> None:
        try:
            future.set_result(work())
        except UnknownWeights as reason:
            future.set_exception(reason)
        except Exception as error:
            future.set_exception(UnknownWeights(f"its files cannot be read ({error})"))

    try:
        threading.Thread(target=run, name="shmcache-hash", daemon=True).start()
    except RuntimeError as error:
        future.set_exception(UnknownWeights(f"its files cannot be hashed ({error})"))
    return future


def _require_loaded(root: Path, files: list[File], since: int) -> None:
    """Raise `UnknownWeights` unless `root` has held just these files from `since` until now."""
    if root.stat().st_ctime_ns > since and not all(map(Path.exists, indexed_shards(root))):
        raise UnknownWeights(f"files were removed from {root} after the engine started")
    for file in files:
        # A commit never changes, so it does not matter that the engine itself downloaded it.
        if not (hub.is_snapshot(root) and hub.is_as_downloaded(root, file)):
            require_unchanged(root / file.name, since, folder=root.resolve())


def _finished(content: str) -> futures.Future[str]:
    future: futures.Future[str] = futures.Future()
    future.set_result(content)
    return future
