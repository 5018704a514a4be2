"""Makes requests with one prefix wait for one load, and share its blocks in vLLM's prefix cache."""

from __future__ import annotations

from shmcache.integrations.vllm._groups.layout import Layout
from shmcache.integrations.vllm._scheduler.state import Offer, RequestState
from shmcache.integrations.vllm._scheduler.transfers import Load

#: A request that has waited for so many loads in turn makes its own.
_MAX_LEADERS = 3


class SharedLoads:
    def __init__(self, layout: Layout, *, prefix_caching: bool) -> None:
        self._layout, self._enabled = layout, prefix_caching
        self._any_chunk_helps = all(group.keeps_blocks for group in layout.groups.values())
        self._by_digest: dict[bytes, Load] = {}

    def add(self, load: Load) -> None:
        for digest in self._digests(load):
            self._by_digest.setdefault(digest, load)

    def remove(self, load: Load) -> None:
        for digest in self._digests(load):
            if self._by_digest.get(digest) is load:
                del self._by_digest[digest]

    def should_wait(self, state: RequestState, offer: Offer) -> bool:
        """Whether a load in flight will lengthen this request's hit in vLLM's own cache."""
        if not self._by_digest or offer.source is None:
            return False
        chunk, end = self._layout.chunk_tokens, offer.local_tokens + offer.tokens
        for digest in offer.source.digests.get(offer.local_tokens // chunk, -(-end // chunk)):
            if (load := self._by_digest.get(digest)) is None:
                continue
            shared = min(end, load.offer.local_tokens + load.offer.tokens)
            leaders = state.leaders | {load.job.request_id}
            helps = shared - offer.local_tokens >= self._layout.block_tokens
            if helps and len(leaders) <= _MAX_LEADERS:
                state.leaders = leaders
                return True
            break
        return False

    def _digests(self, load: Load) -> list[bytes]:
        """The chunks after which another request could take over what this load brings."""
        offer, chunk = load.offer, self._layout.chunk_tokens
        if not self._enabled:
            return []
        if self._any_chunk_helps:
            return load.job.digests[offer.local_tokens // chunk :]
        # A load brings a window or a state only for its very end.
        return [] if (offer.local_tokens + offer.tokens) % chunk else load.job.digests[-1:]
