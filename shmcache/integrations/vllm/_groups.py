"""How each kind of vLLM's cache groups maps to chunks, and which engines cannot be served.

A cache group is a set of layers that share one block table. Each group on each shard of the model
has its own chunk for the same tokens. Positions count chunks unless their names say otherwise.
"""

from __future__ import annotations

import math
import struct
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from shmcache._transfer import SKIP
from shmcache.integrations.vllm import _internals
from shmcache.integrations.vllm._internals import CacheGroup
from shmcache.integrations.vllm._options import SettingError

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.request import Request

#: Gives a request's block numbers from one index of its block table up to another.
BlockIds = Callable[[int, int], list[int]]

_DEFAULT_CHUNK_TOKENS = 256


class ShardGroup(NamedTuple):
    """One cache group on one shard of the model."""

    shard: int
    group: int

    def keys(self, digests: Sequence[bytes]) -> list[bytes]:
        """The keys of this shard group's chunks, given the digests of their tokens."""
        suffix = struct.pack("<HH", *self)
        return [digest + suffix for digest in digests]


class Rows(NamedTuple):
    """One group's blocks for the chunks from `first` to `end`, as equal rows in a flat list.

    SKIP stands for a block that a load must leave alone.
    """

    first: int
    end: int
    blocks: list[int]
    chained: bool

    @property
    def chunks(self) -> int:
        return self.end - self.first


class Group:
    """Full attention. Every other kind of group overrides what differs.

    `manager` is vLLM's manager of this group's blocks.
    """

    #: Whether each chunk is the child of the one before. The pool evicts only leaves, so a chain
    #: would make a group that needs just its latest chunks keep all the earlier ones as well.
    chained = True
    #: Whether the engine keeps every block until the request ends, so that a save can wait.
    keeps_blocks = True
    #: Whether the blocks are worth saving only at the positions that the engine offers.
    checkpointed = False
    #: Whether a hit may end inside a chunk, with a tail.
    has_tails = True

    def __init__(self, description: CacheGroup, manager: Any, chunk_tokens: int) -> None:
        self._manager = manager
        self.block_tokens, self.chunk_tokens = description.block_tokens, chunk_tokens
        #: How many blocks a chunk's tokens fill.
        self.chunk_blocks = chunk_tokens // self.block_tokens
        #: How many of those blocks, counted from the end, make up the chunk.
        self.stored_blocks = self._stored_blocks(description)

    def first_needed(self, hit: int, num_tokens: int) -> int:
        """The first chunk that a hit of `hit` chunks needs, for a request of `num_tokens`."""
        return 0

    def first_block(self, computed_tokens: int) -> int:
        """The first block that a request reads when it goes on from this position."""
        return 0

    def shareable_tokens(self, request: Request) -> int:
        """How many of a request's tokens have KV that depends only on the tokens before them."""
        return int(request.num_tokens)

    def prepare_load(self, request: Request) -> None:
        """Called when the engine has allocated a load's blocks, before they are listed."""

    def rows_to_load(self, ids: BlockIds, local_tokens: int, end: int) -> Rows:
        """Leaves out the blocks of the engine's own hit, which other requests may be reading."""
        held = local_tokens // self.block_tokens
        blocks = self._table(ids, held // self.chunk_blocks, end, held)
        needed = (index for index, block in enumerate(blocks) if block != SKIP)
        return self._rows(blocks, next(needed, len(blocks)) // self.stored_blocks, end)

    def rows_to_save(self, ids: BlockIds, first: int, end: int) -> Rows:
        """Leaves out every chunk up to the last one of which the engine has freed a block."""
        blocks = self._table(ids, first, end, 0)
        incomplete = len(blocks) - blocks[::-1].index(SKIP) if SKIP in blocks else 0
        return self._rows(blocks, -(-incomplete // self.stored_blocks), end)

    def tail_to_load(self, ids: BlockIds, local_tokens: int, chunk: int, tokens: int) -> Rows:
        """The row for a hit that ends at `tokens`. A tail has a place for each block of a chunk."""
        start = chunk * self.chunk_blocks
        begin = max(start, local_tokens // self.block_tokens)
        blocks = [SKIP] * (begin - start) + ids(begin, -(-tokens // self.block_tokens))
        blocks += [SKIP] * (self.chunk_blocks - len(blocks))
        return Rows(chunk, chunk + 1, blocks, self.chained)

    def tail_to_save(self, ids: BlockIds, tokens: int) -> Rows | None:
        """The row of the tail that ends at `tokens`, or None if a block that it needs is freed.

        Tails are as large as chunks, since mixed sizes waste the pool. The places that no hit reads
        repeat the last block, so that nothing stays of what the slot held before.
        """
        chunk, end = tokens // self.chunk_tokens, -(-tokens // self.block_tokens)
        start = chunk * self.chunk_blocks
        blocks = ids(start, end)
        needed = blocks[max(0, min(self.first_block(tokens), end - 1) - start) :]
        if len(blocks) < end - start or SKIP in needed:
            return None
        blocks += [SKIP] * (self.chunk_blocks - len(blocks))
        filled = [needed[-1] if block == SKIP else block for block in blocks]
        return Rows(chunk, chunk + 1, filled, self.chained)

    def _stored_blocks(self, description: CacheGroup) -> int:
        return self.chunk_blocks

    def _table(self, ids: BlockIds, first: int, end: int, held: int) -> list[int]:
        start, stop = first * self.chunk_blocks, end * self.chunk_blocks
        begin = max(held, start)
        blocks = [SKIP] * (begin - start) + ids(begin, stop)
        blocks += [SKIP] * (stop - start - len(blocks))
        if self.stored_blocks == self.chunk_blocks:
            return blocks
        row_ends = range(self.chunk_blocks, len(blocks) + 1, self.chunk_blocks)
        return [block for edge in row_ends for block in blocks[edge - self.stored_blocks : edge]]

    def _rows(self, blocks: list[int], dropped_rows: int, end: int) -> Rows:
        kept = blocks[dropped_rows * self.stored_blocks :]
        return Rows(end - len(kept) // self.stored_blocks, end, kept, self.chained)


class PromptWindowGroup(Group):
    """Attention to the whole prompt and to a window of the output, which vLLM calls R-SWA."""

    def shareable_tokens(self, request: Request) -> int:
        """The KV of an output token depends on where the prompt ended, which no key covers."""
        return int(request.num_prompt_tokens)


class WindowGroup(Group):
    """Sliding windows and chunked local attention. A hit loads only its last window."""

    chained = False
    keeps_blocks = False

    def first_needed(self, hit: int, num_tokens: int) -> int:
        # A hit that covers a whole prompt gives its last token back, which widens the window.
        return self.first_block(min(hit * self.chunk_tokens, num_tokens - 1)) // self.chunk_blocks

    def first_block(self, computed_tokens: int) -> int:
        return int(self._manager.get_num_skipped_tokens(computed_tokens)) // self.block_tokens

    def _stored_blocks(self, description: CacheGroup) -> int:
        """A hit ends with a chunk, so a shorter window never needs the chunk's first blocks."""
        if not description.retained_tokens:
            return self.chunk_blocks
        return min(self.chunk_blocks, description.retained_tokens // self.block_tokens + 1)


class DraftWindowGroup(WindowGroup):
    """The window of a drafter such as DFlash, which reads only from the end of a request.

    vLLM backs only that end with blocks, so most chunks are never stored, nor needed.
    """

    has_tails = False

    def first_needed(self, hit: int, num_tokens: int) -> int:
        return self.first_block(num_tokens - 1) // self.chunk_blocks

    def prepare_load(self, request: Request) -> None:
        """Free the blocks that the drafter will never read, as they stay unloaded."""
        self._manager.remove_skipped_blocks(request.request_id, request.num_tokens - 1)


class StateGroup(Group):
    """Recurrent state: Mamba, gated delta-net, KDA and short convolutions.

    One block holds the whole state after some tokens, so a chunk is a checkpoint.
    """

    chained = False
    keeps_blocks = False
    checkpointed = True

    def first_needed(self, hit: int, num_tokens: int) -> int:
        return hit - 1

    def first_block(self, computed_tokens: int) -> int:
        return (computed_tokens - 1) // self.block_tokens

    def tail_to_load(self, ids: BlockIds, local_tokens: int, chunk: int, tokens: int) -> Rows:
        index = self.first_block(tokens)
        return Rows(chunk, chunk + 1, ids(index, index + 1), self.chained)

    def _stored_blocks(self, description: CacheGroup) -> int:
        return 1


# Kinds are known by their exact class, because a subclass may keep KV that is not a function of
# the tokens before it.
_KINDS: dict[str, type[Group] | None] = {
    "FullAttention": Group,
    "MLAAttention": Group,
    "SinkFullAttention": Group,
    "RSWA": PromptWindowGroup,
    "SlidingWindow": WindowGroup,
    "SlidingWindowMLA": WindowGroup,
    "ChunkedLocalAttention": WindowGroup,
    "DFlashSlidingWindow": DraftWindowGroup,
    "Mamba": StateGroup,
    "CircularBuffer": None,  # It is empty at the end of every chunk.
    # These two specs describe only the pages, and leave the kind to the group's manager.
    "Attention": None,
    "NVFP4Attention": None,
}


def _kind(class_name: str) -> str:
    return class_name.removesuffix("Spec").removesuffix("Manager")


def kinds_of(description: CacheGroup) -> list[str]:
    """The kind of a group, and then the kinds of its layers' specs."""
    return [_kind(description.kind), *(_kind(type(spec).__name__) for spec in description.specs)]


def needs_whole_chunks(description: CacheGroup) -> bool:
    """Whether computing a hit's last token a second time would corrupt this group."""
    return not description.stored or any(spec.tokens_per_state != 1 for spec in description.specs)


def allows_tails(config: VllmConfig, description: CacheGroup) -> bool:
    """Whether a group's blocks hold all that a request needs to go on from any token."""
    kind = _KINDS.get(_kind(description.kind))
    if kind is StateGroup:
        return description.stored and _internals.state_is_exact(config, description)
    return kind is not None and kind.has_tails and not needs_whole_chunks(description)


def choose_chunk_tokens(descriptions: Sequence[CacheGroup], given: int) -> int:
    """By default, the smallest multiple of the block size that reaches 256 tokens."""
    unit = math.lcm(*(group.block_tokens for group in descriptions))
    tokens = math.ceil((given or _DEFAULT_CHUNK_TOKENS) / unit) * unit
    if given and given != tokens:
        raise SettingError(
            f"chunk_tokens is {given}, but must be a multiple of the block size, {unit}. "
            f"Set it to {tokens} in kv_connector_extra_config, or leave it out."
        )
    return tokens


class Layout:
    """How one engine's KV is divided into chunks.

    `managers` are vLLM's, one for each group. `block_bytes` gives the size of one block in each of
    the shard groups that a hit needs. With `whole_chunks`, a hit cannot give its last token back.
    """

    def __init__(
        self,
        descriptions: Sequence[CacheGroup],
        managers: Sequence[Any],
        block_bytes: Mapping[ShardGroup, int],
        chunk_tokens: int,
        *,
        whole_chunks: bool,
        tails: bool,
    ) -> None:
        self.chunk_tokens, self.whole_chunks, self.tails = chunk_tokens, whole_chunks, tails
        #: Tails end at a multiple of this.
        self.tail_unit = 1
        #: vLLM's own prefix cache works in multiples of this many tokens.
        self.block_tokens = math.lcm(*(group.block_tokens for group in descriptions))
        self.groups = groups = {
            index: kind(description, managers[index], chunk_tokens)
            for index, description in enumerate(descriptions)
            if description.stored and (kind := _KINDS[_kind(description.kind)])
        }
        self.checkpointed = [index for index, group in groups.items() if group.checkpointed]
        if not self.checkpointed and not any(group.chained for group in groups.values()):
            next(iter(groups.values())).chained = True  # A miss is cheap to find only in a chain.
        self.chunk_bytes = {
            part: nbytes * groups[part.group].stored_blocks
            for part, nbytes in sorted(block_bytes.items())
        }
        self.chained = [part for part in self.chunk_bytes if groups[part.group].chained]
        self.windowed = [part for part in self.chunk_bytes if not groups[part.group].chained]

    def bytes_per_chunk(self, parts: Iterable[ShardGroup]) -> int:
        return sum(self.chunk_bytes[part] for part in parts)

    def shareable_tokens(self, request: Request) -> int:
        """How many of the request's tokens may be stored."""
        return min(group.shareable_tokens(request) for group in self.groups.values())

    def shareable_chunks(self, request: Request) -> int:
        return self.shareable_tokens(request) // self.chunk_tokens

    def longest_tail(self, request: Request) -> int:
        """The last position at which a tail of this request's tokens may end, or 0."""
        if not self.tails or request.prompt_embeds is not None:  # Those are too slow to hash.
            return 0
        return self.shareable_tokens(request)

    def longest_early_tail(self, request: Request, most_tokens: int) -> int:
        """The same for a request that goes on, and allows only `most_tokens` to be saved.

        Its later tokens may fill the tail's last block before that is copied.
        """
        if most_tokens < request.num_prompt_tokens + request.max_tokens - 1:
            most_tokens -= most_tokens % self.block_tokens
        return min(most_tokens, self.longest_tail(request))

    def keep_old_kv_out_of_tails(self) -> None:
        """From now on, the unused end of a block may hold KV that must not reach the pool."""
        if not self.checkpointed:  # vLLM zeroes a hybrid's blocks before it uses them.
            self.tail_unit = self.block_tokens

    def can_give_back(self, tokens: int) -> bool:
        """Whether the tail that ends here also serves a request that goes on one token earlier."""
        return not self.whole_chunks and all(
            group.first_block(tokens - 1) == group.first_block(tokens)
            or group.first_block(tokens) <= tokens // self.chunk_tokens * group.chunk_blocks
            for group in self.groups.values()
        )

    def loadable_chunks(self, request: Request) -> int:
        """How many of the request's chunks a hit may cover."""
        chunks = self.shareable_chunks(request)
        if self.whole_chunks:
            return min(chunks, (int(request.num_tokens) - 1) // self.chunk_tokens)
        return chunks

    def hit_tokens(self, request: Request, chunks: int) -> int:
        """The engine must compute at least the last token, to sample the next."""
        return min(chunks * self.chunk_tokens, int(request.num_tokens) - 1)


# The engines that the connector cannot serve

_FAMILIES = {
    "CrossAttention": "encoder-decoder models such as Whisper, Canary and Nemotron Parse",
    "EncoderOnlyAttention": "encoder-only models such as BERT and RoBERTa",
    "HiddenStateCache": "the extraction of hidden states (HiddenStateCacheSpec)",
    "HiSparse": "HiSparse, which keeps the KV of DeepSeek-V3.2 and GLM-5 on the host",
}


class Unsupported(ValueError):
    """The connector cannot serve this engine."""

    def __init__(self, config: VllmConfig, what: str) -> None:
        self.what = what
        super().__init__(
            f"ShmCacheConnector does not support {what}, as in this engine "
            f"({config.model_config.architecture}). Change that, or start it without the connector."
        )


def refuse_unsupported(config: VllmConfig, groups: Sequence[CacheGroup]) -> None:
    reasons = [*_unsupported_settings(config), *_unsupported_groups(config, groups)]
    if reasons:
        raise Unsupported(config, " or ".join(dict.fromkeys(reasons)))


def _unsupported_settings(config: VllmConfig) -> Iterator[str]:
    parallel = config.parallel_config
    if parallel.prefill_context_parallel_size > 1:
        yield "context parallelism in prefill"
    if parallel.distributed_executor_backend == "external_launcher" and parallel.world_size > 1:
        yield "external_launcher, whose schedulers must all see the same hits"
    model, layers = config.model_config, _internals.layers_of(config).values()
    prefix_lm = _internals.get("PrefillPrefixLMAttention")
    reads_ahead = any(isinstance(layer, prefix_lm) for layer in layers)
    if reads_ahead or model.is_diffusion or config.attention_config.use_non_causal:
        yield "non-causal attention, which HRM-Text and diffusion language models use"
    if model.pooler_config and not model.is_prefix_caching_supported:
        yield "pooling that reads the whole prompt, which many embedding models use"


def _unsupported_groups(config: VllmConfig, groups: Sequence[CacheGroup]) -> Iterator[str]:
    if not any(group.stored for group in groups):
        yield "a model without a KV cache"
    for group in groups:
        kinds = kinds_of(group)
        unknown = [kind for kind in kinds if kind not in _KINDS]
        if group.stored and not unknown and _KINDS[kinds[0]] is None:
            unknown = kinds[:1]
        for kind in unknown:
            families = (text for name, text in _FAMILIES.items() if kind.startswith(name))
            yield next(families, f"KV of the kind {kind}")
        if not group.transferable and not unknown:
            yield "cache groups that vLLM keeps out of transfers"
        if _KINDS.get(kinds[0]) is StateGroup and not config.cache_config.enable_prefix_caching:
            yield (
                "Mamba state without --enable-prefix-caching, which Qwen3.5, Nemotron, Granite "
                "and other hybrid models need in order to keep a reusable state"
            )
