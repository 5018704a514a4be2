"""How chunks map to the blocks of an engine's cache groups.

A cache group is a set of layers that share one block table. Each group on each shard of the model
has its own chunk for the same tokens. Positions count chunks unless their names say otherwise.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence
from typing import NamedTuple

#: Stands in a row for a block that the request lacks, or that a load must leave alone.
NO_BLOCK = -1

#: Gives a request's block numbers from one index of its block table up to another.
BlockIds = Callable[[int, int], list[int]]


class ShardGroup(NamedTuple):
    """One cache group on one shard of the model."""

    shard: int
    group: int

    def keys(self, digests: Sequence[bytes]) -> list[bytes]:
        """The keys of this shard group's chunks, given the digests of their tokens."""
        suffix = struct.pack("<HH", *self)
        return [digest + suffix for digest in digests]


class Rows(NamedTuple):
    """One group's blocks for the chunks from `first` to `end`, as equal rows in a flat list."""

    first: int
    end: int
    blocks: list[int]
    chained: bool

    @property
    def chunks(self) -> int:
        return self.end - self.first


class Group:
    """The strategy for full attention. Every other kind of group overrides what differs."""

    #: Whether each chunk is the child of the one before. The pool evicts only leaves, so a chain
    #: would make a group that needs just its latest chunks keep all the earlier ones as well.
    chained = True
    #: Whether the engine keeps every block until the request ends, so that a save can wait.
    keeps_blocks = True
    #: Whether the blocks are worth saving only at the positions that the engine offers.
    checkpointed = False

    def __init__(self, block_tokens: int, chunk_tokens: int) -> None:
        self.block_tokens, self.chunk_tokens = block_tokens, chunk_tokens
        #: How many blocks a chunk's tokens fill.
        self.chunk_blocks = chunk_tokens // block_tokens
        #: How many of those blocks, counted from the end, make up the chunk.
        self.stored_blocks = self.chunk_blocks

    def first_needed(self, hit: int, num_tokens: int) -> int:
        """The first chunk that a hit of `hit` chunks needs, for a request of `num_tokens`."""
        return 0

    def shareable_tokens(self, num_tokens: int, prompt_tokens: int) -> int:
        """How many of a request's tokens have KV that depends only on the tokens before them."""
        return num_tokens

    def prepare_load(self, request_id: str, num_tokens: int) -> None:
        """Called when the engine has allocated a load's blocks, before they are listed."""

    def rows_to_load(self, ids: BlockIds, local_tokens: int, end: int) -> Rows:
        """Leaves out the blocks of the engine's own hit, which other requests may be reading."""
        held = local_tokens // self.block_tokens
        blocks = self._table(ids, held // self.chunk_blocks, end, held)
        needed = (index for index, block in enumerate(blocks) if block != NO_BLOCK)
        return self._rows(blocks, next(needed, len(blocks)) // self.stored_blocks, end)

    def rows_to_save(self, ids: BlockIds, first: int, end: int) -> Rows:
        """Leaves out every chunk up to the last one of which the engine has freed a block."""
        blocks = self._table(ids, first, end, 0)
        incomplete = len(blocks) - blocks[::-1].index(NO_BLOCK) if NO_BLOCK in blocks else 0
        return self._rows(blocks, -(-incomplete // self.stored_blocks), end)

    def _table(self, ids: BlockIds, first: int, end: int, held: int) -> list[int]:
        start, stop = first * self.chunk_blocks, end * self.chunk_blocks
        begin = max(held, start)
        blocks = [NO_BLOCK] * (begin - start) + ids(begin, stop)
        blocks += [NO_BLOCK] * (stop - start - len(blocks))
        if self.stored_blocks == self.chunk_blocks:
            return blocks
        row_ends = range(self.chunk_blocks, len(blocks) + 1, self.chunk_blocks)
        return [block for edge in row_ends for block in blocks[edge - self.stored_blocks : edge]]

    def _rows(self, blocks: list[int], dropped_rows: int, end: int) -> Rows:
        kept = blocks[dropped_rows * self.stored_blocks :]
        return Rows(end - len(kept) // self.stored_blocks, end, kept, self.chained)
