"""The sizes to replay at, as people write them: a share of the trace, or an amount of memory."""

from __future__ import annotations

import math

from shmcache._util.sizes import format_size, parse_size
from shmcache._util.text import normalize

DEFAULT_SIZES = "1%,2%,5%,10%,20%,40%"


def parse_capacities(text: str, unique_blocks: int, block_bytes: int | None) -> list[int]:
    """How many blocks each size in a comma-separated list has room for, smallest first."""
    words = [word for word in map(normalize, text.split(",")) if word]
    if not words:
        raise ValueError(f"give one size or more, like {DEFAULT_SIZES}")
    return sorted({_capacity(word, unique_blocks, block_bytes) for word in words})


def _capacity(word: str, unique_blocks: int, block_bytes: int | None) -> int:
    if word.endswith("%"):
        try:
            percent = float(word[:-1])
        except ValueError:
            percent = math.nan
        if not 0 < percent <= 1e6:
            raise ValueError(f"{word!r} is not a share of the trace's blocks, like 5%")
        return max(int(unique_blocks * percent / 100), 1)
    size = parse_size(word)
    if word[-1].isdigit() and (block_bytes is None or size < block_bytes):
        raise ValueError(f"{word} has no unit: did you mean {word}% or {word}GiB?")
    if block_bytes is None:
        raise ValueError(f"{word!r} is memory, so say whose KV it holds with --model")
    if size < block_bytes:
        raise ValueError(f"{word!r} is less than one block, which is {format_size(block_bytes)}")
    return size // block_bytes
