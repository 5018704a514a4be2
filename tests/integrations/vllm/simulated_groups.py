"""The kinds of cache group in the simulation: how vLLM is told of each, and what its layers do.

A layer writes a value derived from the whole prefix at each position that it computes, and checks
every position that it would read. A recurrent state is the value of its last position.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from vllm.v1 import kv_cache_interface as specs
from vllm.v1.core import single_type_kv_cache_manager as managers

SINCE_0_35 = hasattr(specs, "ManagerConfig")
SINCE_0_36 = hasattr(specs, "MultiComponentSpec")
WRONG = "a layer would read wrong KV"


class Work(NamedTuple):
    """One request's share of a step. The last `rejected` of its tokens are rejected drafts."""

    values: np.ndarray
    tables: list
    begin: int
    end: int
    rejected: int
    request: object
    drafts: int = 0
    #: Whether an earlier step has computed for it, since it last got blocks.
    goes_on: bool = False


class Pages(NamedTuple):
    """A group's view of one worker's memory, which is indexed by layer, block, slot and word."""

    memory: np.ndarray
    table: np.ndarray
    marks: np.ndarray
    #: This worker has the positions that leave `shard` when divided by `shards`.
    shards: int
    shard: int


@dataclass(frozen=True)
class Full:
    spec, manager = "FullAttentionSpec", "FullAttentionManager"
    in_every_stage = True

    def params(self, shape):
        return {}

    def page_spec(self, shape, **extras):
        sizes = {"block_size": shape.block, "head_size": 2, "dtype": torch.int32}
        sizes["num_kv_heads"] = shape.rank_heads
        if shape.mla:
            return specs.MLAAttentionSpec(**sizes, max_tp_shards=1, **extras)
        if SINCE_0_35:
            return specs.AttentionSpec(**sizes, **extras)
        return getattr(specs, self.spec)(**sizes, **self.params(shape), **extras)

    def describe(self, shape, layers, spec=None):
        spec = spec or self.page_spec(shape)
        if not SINCE_0_35:
            return specs.KVCacheGroupSpec(layers, spec)
        manager = getattr(managers, self.manager)
        policy = specs.ManagerConfig(manager, manager.Params(**self.params(shape)))
        by_layer = dict.fromkeys(layers, spec)
        old = {} if SINCE_0_36 else {"unprojected_specs": (spec,)}
        return specs.KVCacheGroup(by_layer, policy, spec.block_size, spec.dcp_sharded, **old)

    def read(self, work):
        return np.arange(work.begin)

    def values(self, work):
        return work.values

    def forward(self, pages, work):
        values, accepted = self.values(work), work.end - work.rejected
        positions, blocks, slots = _locate(pages, np.arange(work.begin, work.end))
        written = np.where(positions < accepted, values[positions], -1)
        pages.memory[:, blocks, slots] = written[:, None] + pages.marks
        positions, blocks, slots = _locate(pages, self.read(work))
        assert (pages.memory[:, blocks, slots] == values[positions, None] + pages.marks).all(), (
            WRONG
        )


def _locate(pages, positions):
    positions = positions[positions % pages.shards == pages.shard]
    index, slots = np.divmod(positions // pages.shards, pages.memory.shape[2])
    return positions, pages.table[index], slots


@dataclass(frozen=True)
class Idle(Full):
    """Full attention that computes and checks nothing, for benchmarks of the scheduler."""


@dataclass(frozen=True)
class Sink(Full):
    spec, manager = "SinkFullAttentionSpec", "SinkFullAttentionManager"

    def params(self, shape):
        return {"sink_len": shape.block}


@dataclass(frozen=True)
class Compressed(Full):
    """Its pages are opaque to the connector, so only the description differs."""

    def page_spec(self, shape):
        return super().page_spec(shape, tokens_per_state=2)


@dataclass(frozen=True)
class Window(Full):
    tokens: int
    spec, manager = "SlidingWindowSpec", "SlidingWindowManager"
    in_every_stage = False

    def params(self, shape):
        return {"sliding_window": self.tokens}

    def read(self, work):
        return np.arange(max(0, work.begin - self.tokens + 1), work.begin)


@dataclass(frozen=True)
class ChunkedLocal(Window):
    spec, manager = "ChunkedLocalAttentionSpec", "ChunkedLocalAttentionManager"

    def params(self, shape):
        return {"attention_chunk_size": self.tokens}

    def read(self, work):
        return np.arange(work.begin // self.tokens * self.tokens, work.begin)


@dataclass(frozen=True)
class ReplayedWindow(Window):
    """vLLM keeps it out of prefix caching, and computes it again after a hit."""

    spec = "SlidingWindowMLASpec"

    def params(self, shape):
        return {"sliding_window": self.tokens, "bounded_replay": True}

    def read(self, work):
        positions = super().read(work)
        return positions[positions >= work.request.replay_start]


@dataclass(frozen=True)
class DraftWindow(Window):
    """A drafter reads it only after a request's last token. vLLM has it from 0.35 on."""

    manager = "DFlashSlidingWindowManager"

    def read(self, work):
        if work.request.is_prefill_chunk:
            return np.arange(0)
        return np.arange(max(0, work.end - self.tokens + 1), work.end)


@dataclass(frozen=True)
class PromptWindow(Window):
    """Output tokens attend to the prompt and a window, so their KV depends on the prompt's end."""

    spec, manager = "RSWASpec", "RSWAManager"

    def params(self, shape):
        return {"rswa_window": self.tokens}

    def read(self, work):
        prompt = np.arange(min(work.begin, work.request.num_prompt_tokens))
        return np.union1d(prompt, super().read(work))

    def values(self, work):
        length = work.request.num_prompt_tokens
        return work.values + length * (np.arange(len(work.values)) >= length)


@dataclass(frozen=True)
class Ring(Full):
    """One block for the tokens that have yet to be compressed, which is done in pairs."""

    spec, manager = "CircularBufferSpec", "CircularBufferManager"

    def forward(self, pages, work):
        ring = pages.memory[:, pages.table[0]]
        if work.begin % 2:
            assert (ring == work.values[work.begin - 1] + pages.marks).all(), WRONG
        ring[:] = work.values[work.end - work.rejected - 1] + pages.marks


@dataclass(frozen=True)
class State(Full):
    manager = "MambaManager"

    def params(self, shape):
        return {"enable_prefix_caching": True, "num_speculative_blocks": shape.drafts}

    def page_spec(self, shape):
        old = {"mamba_cache_mode": "align", "num_speculative_blocks": shape.drafts}
        return specs.MambaSpec(
            shape.block, ((shape.block, 4),), (torch.int32,), **{} if SINCE_0_35 else old
        )

    def forward(self, pages, work):
        block, accepted = pages.memory.shape[2], work.end - work.rejected
        if work.begin:
            state = pages.memory[:, pages.table[(work.begin - 1) // block]]
            right = work.values[work.begin - 1] + pages.marks
            assert (state == right).all() or (work.goes_on and (state == -right).all()), WRONG
        pages.memory[:, pages.table[(accepted - 1) // block + 1 :]] = -1  # Drafts use these.
        # A state is left where the step ends, and at an edge that accepted drafts have crossed.
        decoding = work.begin >= work.request.num_tokens - 1
        edge = accepted // block * block if decoding else 0
        for tokens in (edge, accepted):
            if tokens > work.begin:
                state = work.values[tokens - 1] + pages.marks
                # After drafts, only the worker knows where in a request's blocks its state lies.
                sign = -1 if work.drafts and tokens != edge else 1
                pages.memory[:, pages.table[(tokens - 1) // block]] = sign * state
