"""The work on raw bytes that the tiers leave to C (see src_c/tier/byte_shuffle.c)."""

from __future__ import annotations

from shmcache._pool.native import address_of, ffi, lib


def buffer_address(buffer: memoryview) -> int:
    return address_of(ffi.from_buffer(buffer))


def split_planes(
    source: memoryview, width: int, rotation: int, lower: memoryview, top: memoryview
) -> None:
    """Splits elements of `width` bytes into their top bytes and the planes of their other bytes."""
    count = _element_count(source, width, lower, top)
    buffers = map(ffi.from_buffer, (lower, top))
    lib.shmc_tier_split(ffi.from_buffer(source), count, width, rotation, *buffers)


def join_planes(
    lower: memoryview, top: memoryview, width: int, rotation: int, target: memoryview
) -> None:
    """Undoes `split_planes`."""
    count = _element_count(target, width, lower, top)
    buffers = map(ffi.from_buffer, (lower, top))
    lib.shmc_tier_join(*buffers, count, width, rotation, ffi.from_buffer(target))


def _element_count(whole: memoryview, width: int, lower: memoryview, top: memoryview) -> int:
    count = len(whole) // width
    if count > len(top) or len(whole) - count > len(lower):
        raise ValueError("the byte planes do not fit their buffers")
    return count
