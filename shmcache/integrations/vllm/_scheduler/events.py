"""The scheduler's thread for KV events, which works whether or not the engine takes steps.

It has two jobs. While any engine of the namespace publishes events, it writes a transcript of each
chunk that this engine's requests find or save. And if this engine publishes, it runs the announcer.
"""

from __future__ import annotations

import functools
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from vllm.config import VllmConfig

from shmcache._client.engine import EngineClient, Transcript, id_of
from shmcache.integrations.vllm import _internals, _metrics
from shmcache.integrations.vllm._groups import DraftWindowGroup, Layout, ShardGroup
from shmcache.integrations.vllm._identity.scheduler import SchedulerIdentity
from shmcache.integrations.vllm._internals.events import EventMaker, EventStream, Stem
from shmcache.integrations.vllm._keys import root_digest
from shmcache.integrations.vllm._options import Options
from shmcache.integrations.vllm._scheduler.announcer import Announcer
from shmcache.integrations.vllm._scheduler.prefix import Prefix

POLL_SECONDS = 0.2
#: The pause between two turns while there is more to do, and after a fault or with no announcer.
_BUSY_SECONDS, _QUIET_SECONDS = 0.002, 1.0
_CLOSE_SECONDS = 2.0
#: An idle engine steps this long to learn its namespace. After that, its first request does so.
_HASH_SECONDS = 60.0
#: If the thread falls so many requests behind, later ones get transcripts at their next hit.
_MAX_WAITING = 1024


class _Prompt(NamedTuple):
    """As much of a request as the thread needs. Its tokens only ever grow."""

    namespace: str
    weights: str
    root: int
    stem: Stem
    digests: list[bytes]
    tokens: Sequence[int]
    media: list[tuple[str, int, int]]


class KVEvents:
    """`manager` is vLLM's `KVCacheManager`, and `engine` gives its scheduler."""

    def __init__(
        self,
        config: VllmConfig,
        options: Options,
        layout: Layout,
        identity: SchedulerIdentity,
        manager: Any,
        engine: Callable[[], Any],
    ) -> None:
        self._identity, self._connection = identity, identity.connection
        self._chunk, self._lookahead = layout.chunk_tokens, config.num_prefill_lookahead_tokens
        windows, states = _windows_and_states(layout)
        kinds = layout.chained, windows, states
        self._parts = tuple(tuple(part.keys([b""])[0] for part in kind) for kind in kinds)
        self._waiting: dict[str, _Prompt] = {}
        self._wake = threading.Event()
        self._thread: threading.Thread | None = None
        self._closed = False
        self._engine, self._idle_steps_end = engine, time.monotonic() + _HASH_SECONDS
        self._stream: EventStream | None = None
        self._announcer: Announcer | None = None
        # What an engine will not load is no reason to send it a prompt.
        if _internals.publishes_events(config) and config.kv_transfer_config.is_kv_consumer:
            try:
                # Routers match prompts in one group, and would count a second twice.
                group = (layout.chained or layout.windowed)[0].group
                block = layout.groups[group].block_tokens
                maker = EventMaker(config, manager, group, block, self._chunk)
                self._stream = EventStream(engine())
                reach = functools.partial(_first_needed, layout, windows)
                reads_disk = options.prefetch_timeout != 0
                self._announcer = Announcer(self._stream, maker, reach, reads_disk=reads_disk)
                self._connection.attempt(lambda client: client.transcripts().announce(), None)
                self._start()
            except Exception:
                _metrics.log_failure("the set-up of KV events")

    # On the scheduler's thread

    def notice(self, prefix: Prefix, most_tokens: int) -> None:
        """The pool may have chunks of this prefix that lack transcripts: it hit, or a save ended.

        `most_tokens` is how many leading tokens the request allows to be saved.
        """
        request, scope = prefix.request, prefix.scope
        if not self._announcer and not prefix.attempt(_wants_transcripts, False):
            return
        # No router can match embeddings, and an earlier generation may be of other weights.
        if request.prompt_embeds is not None or scope.generation != self._identity.generation:
            return
        if len(self._waiting) >= _MAX_WAITING:
            return
        salt = request.cache_salt or None
        self._waiting[request.request_id] = _Prompt(
            scope.namespace,
            self._identity.variant,
            id_of(root_digest(salt, scope.variant)),
            Stem(salt, request.lora_request),
            prefix.digests.made(most_tokens // self._chunk),
            request.all_token_ids,
            [
                (item.identifier, item.mm_position.offset, item.mm_position.length)
                for item in request.mm_features or ()
            ],
        )
        self._start()
        if not self._announcer:  # Otherwise the thread comes round by itself.
            self._wake.set()

    def after_reset(self) -> None:
        """vLLM has reset its own cache, which makes routers forget the pool's chunks too."""
        if self._stream:
            try:
                self._stream.after_reset()
            except Exception:
                _metrics.log_failure("publishing a reset")

    def awaits_namespace(self) -> bool:
        """Whether the engine should step, since workers report only then that a hash has ended.

        A pause, a sleep and a shutdown all wait until the engine has no more reason to step.
        """
        if self._announcer is None or not self._identity.is_hashing():
            return False
        return time.monotonic() < self._idle_steps_end and not _internals.is_paused(self._engine())

    def close(self) -> None:
        """The thread first writes the transcripts that are due."""
        self._closed = True
        self._wake.set()
        if self._thread:
            self._thread.join(_CLOSE_SECONDS)

    def _start(self) -> None:
        if self._thread is None:
            arguments = weakref.ref(self), self._wake
            self._thread = threading.Thread(
                target=_run, args=arguments, name="shmcache-events", daemon=True
            )
            try:
                self._thread.start()
            except RuntimeError:
                self._thread = None
                _metrics.log_failure("starting the thread for KV events")

    # On the thread for events

    def turn(self) -> float | None:
        """Do what is due. Returns how long to wait for more, or None once closed."""
        announcer, is_last = self._announcer, self._closed
        try:
            weights = self._identity.variant
            if announcer:
                announcer.use_weights(weights)
            for name in list(self._waiting):
                prompt = self._waiting.pop(name)
                self._connection.attempt(functools.partial(self._transcribe, prompt), None)
                if announcer and prompt.weights == weights:
                    announcer.learn(prompt.root, prompt.stem)
            if announcer and not is_last:
                announcer.catch_up(self._connection.client())
                return _BUSY_SECONDS if announcer.publish() else POLL_SECONDS
        except Exception:
            if not self._closed:
                _metrics.log_failure("announcing the pool to routers")
            if announcer:
                announcer.start_over()
        if is_last and self._stream:
            self._stream.close()
        return None if is_last else _QUIET_SECONDS

    def _transcribe(self, prompt: _Prompt, client: EngineClient) -> None:
        is_wanted = self._announcer or _wants_transcripts(client)
        if not is_wanted or client.namespace != prompt.namespace:
            return
        transcripts, digests, (chain, _, states) = client.transcripts(), prompt.digests, self._parts
        if (first := transcripts.count(digests)) == len(digests):
            return
        keys = [[digest + suffix for digest in digests[first:]] for suffix in chain or states[:1]]
        # With no chain, the chunks before a checkpoint exist only as its past.
        count = min(map(client.find, keys)) if chain else client.find_last(keys[0])
        for position in range(first, first + count):
            start = position * self._chunk
            end = start + self._chunk + self._lookahead
            transcript = Transcript(
                digests[position],
                id_of(digests[position - 1]) if position else prompt.root,
                position,
                self._parts,
                prompt.tokens[start:end],
                [
                    (name, offset - start, length)
                    for name, offset, length in prompt.media
                    if offset < end and start < offset + length
                ],
            )
            if not transcripts.put(transcript, keys[0][position - first if chain else count - 1]):
                return


def _run(reference: weakref.ref[KVEvents], wake: threading.Event) -> None:
    """Run until the events are closed or no longer referenced."""
    while (events := reference()) is not None and (pause := events.turn()) is not None:
        del events
        if wake.wait(pause):
            wake.clear()
            time.sleep(_BUSY_SECONDS)  # The scheduler's step goes first.


def _wants_transcripts(client: EngineClient) -> bool:
    return client.transcripts().are_wanted()


def _windows_and_states(layout: Layout) -> tuple[list[ShardGroup], list[ShardGroup]]:
    """A drafter's window is in neither list, since it lies at a request's end, not at a hit's."""
    states = [part for part in layout.windowed if part.group in layout.checkpointed]
    others = (part for part in layout.windowed if part not in states)
    return [p for p in others if not isinstance(layout.groups[p.group], DraftWindowGroup)], states


def _first_needed(layout: Layout, windows: Sequence[ShardGroup], hit: int) -> int:
    tokens = hit * layout.chunk_tokens + 1
    return min(
        (layout.groups[part.group].first_needed(hit, tokens) for part in windows), default=hit
    )
