"""Where an engine's KV lies, and its order in a chunk.

An engine has one tensor per layer, indexed by block. A *page* is a contiguous run of bytes that
belongs to one block: usually one per layer, but one per head in some layouts, and one per token
if a tensor is a view of some heads. A chunk holds its blocks one after another, and each block its
pages in the order of the layers.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt
import torch

from shmcache._transfer import SKIP as SKIP
from shmcache._transfer.finite import Floats

#: One row of block numbers per chunk.
BlockTable = npt.NDArray[np.int64]

_WORDS = {8: torch.int64, 4: torch.int32, 2: torch.int16, 1: torch.uint8}


@dataclass
class _Stack:
    """Equally spaced pages of one size in one allocation, which a single kernel can move."""

    layer: torch.Tensor
    offset: int  # of block 0's first page in the allocation; this and all below are in bytes
    page_bytes: int
    block_stride: int
    pages: int = 1
    page_stride: int = 0

    @property
    def base(self) -> int:
        return int(self.layer.untyped_storage().data_ptr())

    def absorb(self, page: _Stack) -> bool:
        """Take in the next page if it continues the pattern."""
        step = page.offset - self.offset - (self.pages - 1) * self.page_stride
        fits = (
            (page.base, page.page_bytes, page.block_stride)
            == (self.base, self.page_bytes, self.block_stride)
            and step > 0
            and (self.pages == 1 or step == self.page_stride)
        )
        if fits:
            self.pages, self.page_stride = self.pages + 1, step
        return fits


def _pages_of(layer: torch.Tensor) -> Iterator[_Stack]:
    item = layer.element_size()
    dims = sorted((layer.stride(d) * item, layer.size(d)) for d in range(1, layer.dim()))
    page_bytes, outer = item, []
    for stride, size in dims:
        if stride == page_bytes:
            page_bytes *= size
        elif size > 1:
            outer.append(range(0, stride * size, stride))
    start = int(layer.storage_offset()) * item
    for steps in itertools.product(*reversed(outer)):
        yield _Stack(layer, start + sum(steps), page_bytes, layer.stride(0) * item)


class PagedKV:
    """The KV of some layers: tensors on one device, with any strides, indexed first by block.

    A block is saved only if all its `floats` are finite.
    """

    def __init__(self, layers: Sequence[torch.Tensor], floats: Sequence[Floats] = ()) -> None:
        if len({(layer.device, layer.size(0)) for layer in layers}) != 1:
            raise ValueError("give one or more layers, all on one device with as many blocks")
        self.device, self.floats = layers[0].device, floats
        self.blocks = layers[0].size(0)
        dtypes = {str(layer.dtype).removeprefix("torch.") for layer in layers}
        #: Recorded with each chunk, so that the lower tiers can compress it by its exponents.
        self.dtype = dtypes.pop() if len(dtypes) == 1 else "uint8"
        self._stacks: list[_Stack] = []
        for page in itertools.chain.from_iterable(map(_pages_of, layers)):
            if not (self._stacks and self._stacks[-1].absorb(page)):
                self._stacks.append(page)
        self.block_bytes = sum(stack.pages * stack.page_bytes for stack in self._stacks)

    def check(self, table: BlockTable, *, lowest: int) -> None:
        """Refuse a bad block number, which would make a copy touch memory that is not KV."""
        if table.ndim != 2:
            raise ValueError(f"give one row of blocks per chunk, not the shape {table.shape}")
        if table.size and not lowest <= table.min() <= table.max() < self.blocks:
            raise ValueError(
                f"block numbers run from {table.min()} to {table.max()}, "
                f"but there are {self.blocks} blocks"
            )

    def runs(self) -> npt.NDArray[np.int64]:
        """Three rows, for each run of bytes in block 0: address, length and step per block."""
        runs: list[list[int]] = []
        for stack in self._stacks:
            for page in range(stack.pages):
                address = stack.base + stack.offset + page * stack.page_stride
                if runs and (sum(runs[-1][:2]), runs[-1][2]) == (address, stack.block_stride):
                    runs[-1][1] += stack.page_bytes
                else:
                    runs.append([address, stack.page_bytes, stack.block_stride])
        return np.ascontiguousarray(np.array(runs, dtype=np.int64).T)

    def pages(self, block: int) -> list[torch.Tensor]:
        """One block's pages in their order in a chunk, as tensors of bytes by page and position."""
        return [view[block].view(torch.uint8) for view in self.views()]

    def views(self) -> list[torch.Tensor]:
        """The same bytes as `[block, page, word]` tensors, in the widest words that fit."""
        fields = [
            (stack.offset, stack.block_stride, stack.page_stride, stack.page_bytes)
            for stack in self._stacks
        ]
        word = int(np.gcd.reduce([8, *itertools.chain.from_iterable(fields)]))
        return [
            torch.empty(0, dtype=_WORDS[word], device=self.device).set_(
                stack.layer.untyped_storage(),
                stack.offset // word,
                (self.blocks, stack.pages, stack.page_bytes // word),
                (stack.block_stride // word, stack.page_stride // word, 1),
            )
            for stack in self._stacks
        ]
