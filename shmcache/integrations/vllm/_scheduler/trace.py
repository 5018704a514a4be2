"""How a request ended, and the trace of requests that `shmcache replay` reads.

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
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

from vllm.config import VllmConfig
from vllm.v1.request import Request, RequestStatus

from shmcache.integrations.vllm import _internals
from shmcache.integrations.vllm._options import SettingError
from shmcache.integrations.vllm._scheduler.prefix import Prefix

#: The special tokens with which Qwen, GLM, gpt-oss, Llama, DeepSeek and Kimi close a tool call.
_TOOL_CALL_ENDS = (
    *("</tool_call>", "<|call|>", "<|eom_id|>", "<|tool_calls_section_end|>"),
    "<\uff5ctool\u2581calls\u2581end\uff5c>",
)
_LAST_TOKENS = 3  # A line break and the end of the turn may follow the call.
_SALT_BYTES = 32
_MAX_WAITING = 4096
_CLOSE_SECONDS = 2.0

logger = logging.getLogger(f"vllm.{__name__}")


def tool_call_ends(config: VllmConfig) -> set[int]:
    """The tokens with which this model closes a tool call, as far as they are known."""
    try:
        tokenizer = _internals.get("cached_tokenizer_from_config")(config.model_config)
        vocabulary = tokenizer.get_added_vocab() if tokenizer else {}
    except Exception as error:  # Eviction does nearly as well without knowing of tool calls.
        logger.info("shmcache: the tokenizer's special tokens are not known: %s", error)
        return set()
    return {vocabulary[token] for token in _TOOL_CALL_ENDS if token in vocabulary}


def finish_reason(request: Request, call_ends: Collection[int]) -> str | None:
    """Return "stop", "tool_calls" or "length", which eviction learns from, or else None."""
    if request.status == RequestStatus.FINISHED_LENGTH_CAPPED:
        return "length"
    if any(token in call_ends for token in request.output_token_ids[-_LAST_TOKENS:]):
        return "tool_calls"
    return "stop" if request.status == RequestStatus.FINISHED_STOPPED else None


class RecordedRequest(NamedTuple):
    #: The time of the request's arrival, as `time.time` gives it.
    began: float
    seconds: float
    #: "stop", "tool_calls" or "length", or None if it is not known.
    finish_reason: str | None
    prompt_tokens: int
    namespace: str
    #: One digest for each full chunk of the prompt.
    digests: Sequence[bytes]
    #: One for each further chunk that the answer filled.
    output_digests: Sequence[bytes] = ()
    #: The tokens that were computed after the last full chunk, if they may be saved.
    tail_tokens: int = 0


class TraceRecorder:
    """Writes on a thread of its own. If the folder is full or fails, the trace just ends.

    The traces in the folder may take `limit` bytes together. Raises `SettingError` at once for a
    folder that it cannot write to.
    """

    def __init__(self, folder: str, chunk_tokens: int, limit: int) -> None:
        self._folder = Path(os.path.expanduser(folder))
        self._chunk_tokens, self._limit = chunk_tokens, limit
        name = f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(4)}.jsonl"
        self.path = self._folder / name
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            self._salt = _shared_salt(self._folder)
            self.path.touch(exist_ok=False)
        except OSError as error:
            raise SettingError(f"a trace cannot be recorded in {folder}: {error}") from None
        self._waiting: queue.SimpleQueue[RecordedRequest | None] = queue.SimpleQueue()
        self._dropped = False
        self._thread = threading.Thread(target=self._run, name="shmcache-trace", daemon=True)
        self._thread.start()

    @property
    def recording(self) -> bool:
        return self._thread.is_alive()

    def record_request(
        self, prefix: Prefix, began: float, reason: str | None, most_tokens: int
    ) -> None:
        """Queue the row of a request that has just ended, and lets `most_tokens` be saved.

        The row says what a pool with room would get, so that it can be replayed at any size.
        """
        if not self.recording:
            return
        request, layout, size = prefix.request, prefix.layout, self._chunk_tokens
        tokens, namespace = request.num_prompt_tokens, prefix.scope.namespace
        # A preemption takes back the computed tokens, even while a step is still in flight.
        computed = max(0, request.num_computed_tokens - request.num_in_flight_tokens)
        end = min(computed, request.num_tokens - 1, most_tokens, prefix.digests.known_tokens())
        end = min(end, layout.shareable_tokens(request))
        digests = prefix.digests.get(0, tokens // size)
        output = prefix.digests.get(len(digests), end // size)
        has_tail = len(digests) * size < end <= layout.longest_tail(request)
        tail, seconds = end % size if has_tail else 0, time.time() - began
        self.record(
            RecordedRequest(began, seconds, reason, tokens, namespace, digests, output, tail)
        )

    def record(self, request: RecordedRequest) -> None:
        """Queue one row. It never waits."""
        if self._waiting.qsize() < _MAX_WAITING:
            if self.recording:
                self._waiting.put(request)
        elif not self._dropped:
            self._dropped = True
            logger.warning("shmcache: %s lacks some requests, as it is slow", self.path)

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
            logger.warning("shmcache: the trace %s ends here: %s", self.path, error)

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
        if request.output_digests:
            row["output_hash_ids"] = list(map(hash_id, request.output_digests))
        if request.tail_tokens:
            row["tail_tokens"] = request.tail_tokens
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
