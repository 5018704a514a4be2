"""The chunk size of an engine, and the strategies for its cache groups."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from vllm.v1.request import Request

from shmcache.integrations.vllm._groups.description import GroupDescription

_DEFAULT_CHUNK_TOKENS = 256


def choose_chunk_tokens(groups: Sequence[GroupDescription], given: int) -> int:
    """By default, the smallest multiple of the block size that reaches 256 tokens."""
    unit = math.lcm(*(group.block_tokens for group in groups))
    tokens = math.ceil((given or _DEFAULT_CHUNK_TOKENS) / unit) * unit
    if given and given != tokens:
        raise ValueError(
            f"chunk_tokens is {given}, but must be a multiple of the block size, {unit}. "
            f"Set it to {tokens} in kv_connector_extra_config, or leave it out."
        )
    return tokens


class Layout:
    """How one engine's cache groups are divided into chunks.

    `managers` are vLLM's, one for each group. With `whole_chunks`, no hit ends inside a chunk.
    """

    def __init__(
        self,
        descriptions: Sequence[GroupDescription],
        managers: Sequence[Any],
        chunk_tokens: int,
        *,
        whole_chunks: bool,
    ) -> None:
        self.chunk_tokens, self._whole_chunks = chunk_tokens, whole_chunks
        #: vLLM's own prefix cache works in multiples of this many tokens.
        self.block_tokens = math.lcm(*(group.block_tokens for group in descriptions))
        self.groups = {
            index: description.strategy(managers[index], chunk_tokens)
            for index, description in enumerate(descriptions)
            if description.stored
        }
        groups = self.groups.values()
        self.has_checkpoints = any(group.checkpointed for group in groups)
        if not self.has_checkpoints and not any(group.chained for group in groups):
            next(iter(groups)).chained = True  # A miss is cheap to find only in a chain.

    def shareable_chunks(self, request: Request) -> int:
        """How many of the request's chunks may be stored."""
        sizes = request.num_tokens, request.num_prompt_tokens
        tokens = min(group.shareable_tokens(*sizes) for group in self.groups.values())
        return tokens // self.chunk_tokens

    def loadable_chunks(self, request: Request) -> int:
        """How many of the request's chunks a hit may cover."""
        chunks = self.shareable_chunks(request)
        if self._whole_chunks:
            return min(chunks, (int(request.num_tokens) - 1) // self.chunk_tokens)
        return chunks

    def hit_tokens(self, request: Request, chunks: int) -> int:
        """The engine must compute at least the last token, to sample the next."""
        return min(chunks * self.chunk_tokens, int(request.num_tokens) - 1)
