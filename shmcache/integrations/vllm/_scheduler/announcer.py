"""Tells cache-aware routers of every chunk that this engine could load, whoever saved it.

No router credits a machine as such, so each engine repeats what its twins have stored, under its
own block hashes. The pool is the medium `CPU`, and the disk is `STORAGE`.
"""

from __future__ import annotations

import operator
import time
from collections.abc import Callable, Iterator
from typing import Any

from vllm.distributed.kv_events import MEDIUM_CPU, MEDIUM_STORAGE

from shmcache._client.engine import Catalog, EngineClient, id_of
from shmcache.integrations.vllm._internals.events import EventMaker, EventStream, Stem
from shmcache.integrations.vllm._keys import root_digest
from shmcache.integrations.vllm._scheduler.medium import Medium

#: The most pairs of a salt and an adapter that are remembered.
MAX_STEMS = 32768
#: With a disk, the daemon says when a transcript is of no more use. This is for one that does not.
_DISK_SECONDS = 30.0
#: A long announcement is broken off after this time, so that newer changes do not wait for it.
_TURN_SECONDS = 0.25
#: A subscription arrives a round trip after its connection.
_SUBSCRIPTION_SECONDS = 0.1


class Announcer:
    """For one thread. With `reads_disk` false, the engine never waits for the tiers."""

    def __init__(
        self,
        stream: EventStream,
        maker: EventMaker,
        first_needed: Callable[[int], int],
        *,
        reads_disk: bool,
    ) -> None:
        self._stream, self._maker, self._reads_disk = stream, maker, reads_disk
        self._pool = Medium(MEDIUM_CPU, maker, first_needed)
        self._disk = Medium(MEDIUM_STORAGE, maker, first_needed)
        self._media = self._pool, self._disk
        self._source: object = None
        self._catalog: Catalog | None = None
        self._has_disk = False
        self._resets = stream.resets
        self._repeat_at: float | None = None
        self._weights: str | None = None
        #: By the id of their digest, the stems whose prompts this engine can hash.
        self._stems: dict[int, Stem] = {}
        #: That id for each salt and adapter's name, with the most recently seen last.
        self._roots: dict[tuple[str | None, str | None], int] = {}
        self._changed_roots: set[int] = set()

    def use_weights(self, variant: str) -> None:
        """Begin again if the engine's weights are no longer those of this variant."""
        if variant != self._weights:
            self._weights, self._stems, self._roots = variant, {}, {}
            self._stems[id_of(root_digest(None, variant))] = Stem()
            self.start_over()

    def learn(self, root: int, stem: Stem) -> None:
        """A request has shown a salt or an adapter, of which the pool holds only a hash."""
        name = stem.salt, stem.lora and stem.lora.name
        if name == (None, None):
            return
        if (earlier := self._roots.pop(name, root)) != root:  # The adapter has other weights now.
            self._forget(earlier)
        self._roots[name] = root
        if (known := self._stems.get(root)) is None or _is_moved(known, stem):
            self._stems[root] = stem
            self._changed_roots.add(root)
        if len(self._roots) > MAX_STEMS:
            self._forget(self._roots.pop(next(iter(self._roots))))

    def start_over(self) -> None:
        """Withdraw everything, and read the pool afresh in the next turn."""
        self._source = self._catalog = None
        for medium in self._media:
            medium.withdraw_all()

    def catch_up(self, client: EngineClient | None) -> None:
        """Find out what has changed."""
        if (source := (client, self._maker.seed())) != self._source:
            self.start_over()
            self._source = source
        if client is None or source[1] is None:
            return
        roots, self._changed_roots = self._changed_roots, set()
        if self._catalog is None:
            self._catalog, roots = Catalog(client.transcripts()), set(self._stems)
        catalog, has_disk = self._catalog, "disk" in client.served_tiers()
        catalog.transcripts.announce()
        changed = catalog.refresh(_DISK_SECONDS if has_disk else 0) | roots
        self._pool.update(catalog, changed, self._stems, operator.attrgetter("in_pool"))
        had_disk, self._has_disk = self._has_disk, has_disk and self._reads_disk
        if self._has_disk:
            changed = changed if had_disk else set(self._stems)
            self._disk.update(catalog, changed, self._stems, operator.attrgetter("on_disk"))
        elif had_disk:
            self._disk.withdraw_all()

    def publish(self) -> bool:
        """Tell routers what they do not know yet. True if there may be more to tell."""
        now = time.monotonic()
        if (resets := self._stream.resets) != self._resets:
            self._resets = resets
            for medium in self._media:
                medium.forget_told()
        if self._repeat_at is not None and now >= self._repeat_at:
            self._repeat_at = None
            for medium in self._media:
                medium.repeat_all()
        batches = self._batches()
        while self._stream.has_room() and time.monotonic() < now + _TURN_SECONDS:
            if self._stream.has_new_subscriber() and self._repeat_at is None:
                self._repeat_at = time.monotonic() + _SUBSCRIPTION_SECONDS
            if (batch := next(batches, None)) is None:
                return self._repeat_at is not None
            self._stream.publish(batch, resets)
        return True

    def _batches(self) -> Iterator[list[Any]]:
        for medium in self._media:
            yield from medium.removals()
        for medium in self._media:
            stores = medium.stores(self._catalog) if self._catalog else iter(())
            # What is told just before a repeat would only be withdrawn and hashed again.
            while self._repeat_at is None and (batch := next(stores, None)):
                yield batch

    def _forget(self, root: int) -> None:
        self._stems.pop(root, None)
        self._changed_roots.add(root)


def _is_moved(known: Stem, seen: Stem) -> bool:
    """Whether an adapter has been loaded again from another path, which vLLM's hashes cover."""
    old, new = known.lora, seen.lora
    return bool(old and new and old.name == new.name and old.path != new.path)
