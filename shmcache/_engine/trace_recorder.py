"""Records an engine's requests as a trace that `shmcache replay` reads.

A row holds times, lengths and salted hashes, and never a token. The engines that write to one
folder share its salt, so their files can be replayed together. The salt stays in the folder's
file `.salt`: without it nobody can test whether a trace holds a given prompt.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import logging
import os
import queue
import secrets
import tempfile
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

#: The most that the traces in one folder may take together, unless a setting says otherwise.
DEFAULT_BYTES = 1 << 30
_SALT_BYTES = 32
_MAX_WAITING = 4096
_CLOSE_SECONDS = 2.0


class RecordedRequest(NamedTuple):
    #: The time of the request's first lookup, as `time.time` gives it.
    began: float
    seconds: float
    #: "stop", "tool_calls" or "length", or None if it is not known.
    finish_reason: str | None
    prompt_tokens: int
    namespace: str
    #: One digest for each full chunk of the prompt.
    digests: Sequence[bytes]


class TraceRecorder:
    """Writes on a thread of its own. If the folder is full or fails, the trace just ends.

    Raises `ValueError` at once for a folder that it cannot write to.
    """

    def __init__(
        self, folder: str, chunk_tokens: int, logger: logging.Logger, limit: int = DEFAULT_BYTES
    ) -> None:
        self._folder = Path(os.path.expanduser(folder))
        self._chunk_tokens, self._logger, self._limit = chunk_tokens, logger, limit
        name = f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(4)}.jsonl"
        self.path = self._folder / name
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            self._salt = _shared_salt(self._folder)
            self.path.touch(exist_ok=False)
        except OSError as error:
            raise ValueError(f"a trace cannot be recorded in {folder}: {error}") from None
        self._waiting: queue.SimpleQueue[RecordedRequest | None] = queue.SimpleQueue()
        self._dropped = False
        self._thread = threading.Thread(target=self._run, name="shmcache-trace", daemon=True)
        self._thread.start()

    @property
    def recording(self) -> bool:
        return self._thread.is_alive()

    def record(self, request: RecordedRequest) -> None:
        """Queue one row. It never waits."""
        if self._waiting.qsize() < _MAX_WAITING:
            if self.recording:
                self._waiting.put(request)
        elif not self._dropped:
            self._dropped = True
            self._logger.warning("shmcache: %s lacks some requests, as it is slow", self.path)

    def close(self) -> None:
        self._waiting.put(None)
        self._thread.join(_CLOSE_SECONDS)

    def _run(self) -> None:
        try:
            with self.path.open("ab", buffering=0) as file:
                while (request := self._waiting.get()) is not None:
                    line = self._row(request)
                    if self._used_bytes() + len(line) > self._limit:
                        raise OSError(f"its folder has reached the limit of {self._limit} bytes")
                    if (written := file.write(line)) < len(line):
                        file.truncate(file.tell() - written)
                        raise OSError("its disk is full")
        except OSError as error:
            self._logger.warning("shmcache: the trace %s ends here: %s", self.path, error)

    def _used_bytes(self) -> int:
        return sum(path.stat().st_size for path in self._folder.glob("*.jsonl"))

    def _row(self, request: RecordedRequest) -> bytes:
        salted = hashlib.blake2b(request.namespace.encode() + b"\0", digest_size=8, key=self._salt)

        def hash_id(digest: bytes) -> int:
            state = salted.copy()
            state.update(digest)
            return int.from_bytes(state.digest(), "little") >> 1

        row = {
            "timestamp": round(request.began * 1000, 1),
            "duration_ms": round(request.seconds * 1000, 1),
            **({"finish_reason": request.finish_reason} if request.finish_reason else {}),
            "block_tokens": self._chunk_tokens,
            "input_length": request.prompt_tokens,
            "hash_ids": list(map(hash_id, request.digests)),
        }
        return json.dumps(row, separators=(",", ":")).encode() + b"\n"


def _shared_salt(folder: Path) -> bytes:
    """The folder's salt. Of engines that start together, the first to link its own file wins."""
    path = folder / ".salt"
    if not path.exists():
        with tempfile.NamedTemporaryFile(dir=folder, prefix=".salt-") as draft:
            draft.write(secrets.token_bytes(_SALT_BYTES))
            draft.flush()
            os.fchmod(draft.fileno(), 0o640)
            with contextlib.suppress(FileExistsError):
                os.link(draft.name, path)
    with path.open("rb") as file:
        if len(salt := file.read(_SALT_BYTES + 1)) != _SALT_BYTES:
            raise OSError(f"{path} is not a salt that shmcache wrote; remove it")
    return salt
