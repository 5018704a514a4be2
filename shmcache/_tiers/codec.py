"""Lossless compression of KV, one frame at a time, so that no buffer grows with the chunk.

A float's mantissa is noise and its exponent is not. So a frame's elements are split into byte
planes, and only the top plane goes through zstandard:

    packed frame = the lower planes as they are, then one zstandard frame of the top plane

An engine's pages reach the pool without a dtype, so the method is chosen by trial on a sample.
"""

from __future__ import annotations

from collections.abc import Iterator

import zstandard

from shmcache._pool.tier.planes import join_planes, split_planes
from shmcache._tiers.record import BadRecord

# Whole pages, for direct I/O. With a server's own header it still fits a 512 KiB allocation, and
# it is below the lowest value limit that a server can be given (1 MiB).
FRAME_BYTES = 508 << 10
MAX_PACKED_BYTES = FRAME_BYTES + 4096

RAW = 0
# method: (bytes in an element, bits to rotate it left so that the exponent fills the top byte)
_PLANES = {
    1: (1, 0),  # float8, or anything else
    2: (2, 0),  # float16
    3: (2, 1),  # bfloat16
    4: (4, 1),  # float32
}

_SAMPLE_RUNS = 4
_SAMPLE_RUN_BYTES = 4096
_WORTH_IT = 0.92

# Exponents do not repeat in runs, so the search for matches is cut to the least that zstandard
# allows. What is left is its Huffman coder.
_PARAMETERS = zstandard.ZstdCompressionParameters(
    strategy=zstandard.STRATEGY_FAST,
    window_log=15,  # Also the size of a block, each with a Huffman table of its own.
    hash_log=6,
    min_match=7,
    write_content_size=True,
)


def frames(value: memoryview) -> Iterator[memoryview]:
    return (value[start : start + FRAME_BYTES] for start in range(0, len(value), FRAME_BYTES))


def frame_count(nbytes: int) -> int:
    return -(-nbytes // FRAME_BYTES)


class Codec:
    """One thread's compressor, decompressor and scratch space."""

    def __init__(self) -> None:
        self._compressor = zstandard.ZstdCompressor(compression_params=_PARAMETERS)
        self._decompressor = zstandard.ZstdDecompressor()
        self._top = memoryview(bytearray(FRAME_BYTES))
        self._trial = memoryview(bytearray(2 * _SAMPLE_RUNS * _SAMPLE_RUN_BYTES))

    def choose(self, value: memoryview) -> int:
        """The method that makes `value` smallest, or `RAW` if none pays for its time."""
        if len(value) < _SAMPLE_RUN_BYTES:
            return RAW  # A disk block is no smaller for it.
        # Runs start at odd fractions: K and V alternate in halves, and differ in their statistics.
        last = len(value) - _SAMPLE_RUN_BYTES
        starts = [int(last * (i * 0.618 % 1)) & ~63 for i in range(1, _SAMPLE_RUNS + 1)]
        if len(value) < _SAMPLE_RUNS * _SAMPLE_RUN_BYTES:
            starts = [0]  # Runs that overlap would look like repeats.
        sample = memoryview(b"".join(value[at : at + _SAMPLE_RUN_BYTES] for at in starts))
        size, method = min(
            (self.pack(method, sample, self._trial), method)
            for method, (width, _) in _PLANES.items()
            if len(value) % width == 0
        )
        return method if size < _WORTH_IT * len(sample) else RAW

    def pack(self, method: int, frame: memoryview, out: memoryview) -> int:
        """Packs `frame` into `out` and returns its length there, at most `MAX_PACKED_BYTES`."""
        width, rotation = _PLANES[method]
        count = len(frame) // width
        lower = len(frame) - count
        split_planes(frame, width, rotation, out, self._top)
        top = self._compressor.compress(self._top[:count])
        out[lower : lower + len(top)] = top
        return lower + len(top)

    def unpack(self, method: int, packed: memoryview, frame: memoryview) -> None:
        """Fills `frame` from `packed`, which is not trusted. Raises `BadRecord`."""
        if method not in _PLANES or len(frame) % _PLANES[method][0]:
            raise BadRecord(f"compression method {method} does not apply")
        width, rotation = _PLANES[method]
        count = len(frame) // width
        compressed = packed[len(frame) - count :]
        try:
            # `decompress` allocates whatever size the data claims.
            if zstandard.frame_content_size(compressed) != count:
                raise BadRecord("a frame claims the wrong size")
            top = self._decompressor.decompress(compressed)
        except zstandard.ZstdError as error:
            raise BadRecord(f"a frame does not decompress: {error}") from None
        if len(top) != count:
            raise BadRecord("a frame decompresses to the wrong size")
        join_planes(packed, memoryview(top), width, rotation, frame)
