"""The stored format: it round-trips, it stays readable, and no damage gets past it."""

import random
import struct
import tempfile
import tracemalloc
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import zstandard
from tier_nodes import floats, noise

from shmcache._pool.tier.chunks import NO_PARENT
from shmcache._tiers import codec
from shmcache._tiers.disk.record_file import RecordFile
from shmcache._tiers.record import BadRecord, Header, Keyspace, checksum

SPACE, KEY = Keyspace("model", 7), b"\x03key".ljust(33, b"\0")
BELL = np.random.default_rng(0).standard_normal(1 << 16, dtype=np.float32)
SAMPLES = {
    1: (BELL.astype(np.float16).view(np.uint16) >> 8).astype(np.uint8).tobytes(),
    2: BELL.astype(np.float16).tobytes(),
    3: floats(0, 1 << 17),
    4: BELL.tobytes(),
    codec.RAW: noise(0),
}


def header_of(value, method):
    return Header(SPACE, KEY, NO_PARENT, bytes(40), len(value), method, checksum(value))


def write(path, header, value):
    path.unlink(missing_ok=True)
    with RecordFile(path, create=True) as file:
        file.write(header, memoryview(value))


def read(path):
    with RecordFile(path) as file:
        header = file.read_header(SPACE, KEY)
        # Guards on both sides show a write out of bounds.
        room = bytearray(header.nbytes + 128)
        try:
            file.read_value(header, memoryview(room)[64:-64])
        finally:
            assert room[:64] == room[-64:] == bytes(64)
    return bytes(room[64:-64])


@pytest.mark.parametrize("method", [1, 3, 4, codec.RAW])
def test_method_is_found_from_the_bytes_alone(method):
    assert codec.Codec().choose(memoryview(SAMPLES[method])) == method


@pytest.mark.parametrize("method", SAMPLES)
def test_every_method_is_lossless_even_on_data_that_it_makes_larger(tmp_path, method):
    for size in (4, 4100, 9 * codec.FRAME_BYTES + 12):
        value = noise(size, size)
        write(tmp_path / "record", header_of(value, method), value)
        assert read(tmp_path / "record") == value


def test_every_flipped_bit_and_every_cut_of_a_header_is_refused():
    raw = header_of(b"value", codec.RAW).pack()
    assert Header.parse(raw, SPACE, KEY) == header_of(b"value", codec.RAW)
    number = int.from_bytes(raw, "little")
    flips = [(number ^ 1 << bit).to_bytes(len(raw), "little") for bit in range(8 * len(raw))]
    released = len(raw) - 32  # Without the extension, it is the header that older releases write.
    for damaged in flips + [raw[:length] for length in range(len(raw)) if length != released]:
        with pytest.raises(BadRecord):
            Header.parse(damaged, SPACE, KEY)


@pytest.mark.parametrize(
    "change",
    [
        {"keyspace": Keyspace("model", 6)},
        {"keyspace": Keyspace("modem", 7)},
        {"key": KEY[:-1] + b"\x01"},
        {"nbytes": (1 << 30) + 1},
        {"nbytes": (1 << 64) - 1},
    ],
)
def test_intact_header_of_something_else_is_refused(change):
    with pytest.raises(BadRecord):
        Header.parse(replace(header_of(b"value", codec.RAW), **change).pack(), SPACE, KEY)


def test_later_format_version_is_refused_by_number():
    raw = bytearray(header_of(b"value", codec.RAW).pack())
    struct.pack_into("<H", raw, 6, 2)
    with pytest.raises(BadRecord, match="format version 2"):
        Header.parse(bytes(raw), SPACE, KEY)


@pytest.mark.parametrize("says_size", [True, False])
def test_frame_that_would_unpack_to_a_huge_size_allocates_nothing(says_size):
    bomb = zstandard.ZstdCompressor(write_content_size=says_size).compress(bytes(64 << 20))
    unpacker, frame = codec.Codec(), memoryview(bytearray(4096))
    tracemalloc.start()
    try:
        with pytest.raises(BadRecord, match="wrong size"):
            unpacker.unpack(1, memoryview(bomb), frame)
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()


def mutate(rng, raw):
    """A few edits, most of them where the parser looks: the header, and the ends of the frame."""
    raw = bytearray(raw)
    for _ in range(rng.randint(1, 3)):
        near = rng.choice([0, 130, 4096, 4100 + 4096, 4100 + 6144, rng.randrange(len(raw) + 1)])
        at, length = near + rng.randrange(12), rng.randint(1, 8)
        edit = rng.choice([rng.randbytes(length), b"\xff" * length, bytes(length), b""])
        raw[at : at + length if rng.random() < 0.9 else None] = edit
    return raw


@pytest.mark.parametrize("method", SAMPLES)
def test_fuzzed_record_gives_its_value_or_is_refused(cleanup, method):
    folder = cleanup.enter_context(tempfile.TemporaryDirectory(dir="/dev/shm"))  # For speed.
    rng, value, path = random.Random(method), SAMPLES[method][:8192], Path(folder, "record")
    write(path, header_of(value, method), value)
    good, refused = path.read_bytes(), 0
    for _ in range(1000):
        raw = mutate(rng, good)
        if rng.random() < 0.3:  # A header that passes its checksum, but lies about the body.
            lie = {"nbytes": rng.choice([0, 1, 8190, 8193, 1 << 20]), "method": rng.randrange(7)}
            forged = replace(header_of(value, method), **lie).pack()
            raw[: len(forged)] = forged
        path.unlink()
        path.write_bytes(raw)
        try:
            assert read(path) == value
        except BadRecord:
            refused += 1
    assert refused > 500
