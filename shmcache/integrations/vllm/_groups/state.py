"""Recurrent state: Mamba, gated delta-net, KDA and short convolutions."""

from __future__ import annotations

from shmcache._engine.groups import Group


class StateGroup(Group):
    """One block holds the whole state after some tokens, so a chunk is a checkpoint."""

    chained = False
    keeps_blocks = False
    checkpointed = True

    def __init__(self, block_tokens: int, chunk_tokens: int) -> None:
        super().__init__(block_tokens, chunk_tokens)
        self.stored_blocks = 1

    def first_needed(self, hit: int, num_tokens: int) -> int:
        return hit - 1
