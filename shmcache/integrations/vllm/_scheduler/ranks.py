"""What the workers' handshakes add up to: who holds which KV, and on which node."""

from __future__ import annotations

import logging
from collections.abc import Sequence

from vllm.config import VllmConfig

from shmcache._engine.groups import ShardGroup
from shmcache.integrations.vllm._groups.refusals import refusal
from shmcache.integrations.vllm._messages import HandshakeMetadata, Place, Roles
from shmcache.integrations.vllm._options import Options

logger = logging.getLogger(f"vllm.{__name__}")


class Ranks:
    """The workers of one engine.

    The scheduler sees only its own node's pool. If a rank on another node misses, the load fails.
    """

    def __init__(
        self, config: VllmConfig, options: Options, handshakes: Sequence[HandshakeMetadata]
    ) -> None:
        self._handshakes, here = handshakes, Place.here(options.pool)
        self.remote = {handshake.rank for handshake in handshakes if handshake.place != here}
        self.local_block_bytes: dict[ShardGroup, int] = {}
        for handshake in handshakes:
            if handshake.place == here:
                self.local_block_bytes |= handshake.block_bytes
        if not self.local_block_bytes:
            raise refusal(config, "a scheduler on a node that has none of its workers")
        self.whole_chunks = any(handshake.whole_chunks for handshake in handshakes)
        #: Whether every rank holds the same KV, whose bytes then do not depend on their number.
        self.all_replicas = all(handshake.replicated for handshake in handshakes)
        self.can_copy = all(handshake.can_copy for handshake in handshakes)
        if not self.can_copy:
            logger.warning("shmcache: this engine runs uncached, since a worker cannot copy KV")

    def roles(self, pool: str) -> Roles:
        """In each pool, the first rank that holds a shard group stores it."""
        stored: dict[int, set[int]] = {handshake.rank: set() for handshake in self._handshakes}
        taken = set()
        for handshake in self._handshakes:
            for shard_group in handshake.block_bytes:
                if (handshake.place, shard_group) not in taken:
                    taken.add((handshake.place, shard_group))
                    stored[handshake.rank].add(shard_group.group)
        return Roles(pool, stored, self.remote)
