"""Keys, values and destinations that come one at a time, and may all be the same object."""

import numpy as np
import pytest
from support import KIB, MIB, chain

from shmcache import Spans

KEYS = chain("prompt", 5)
CHUNKS = [bytes([position + 1]) * 64 for position in range(5)]

#: Each form makes a value out of an array of bytes, with no copy.
FORMS = {
    "array": lambda memory: memory,
    "new view each time": memoryview,
    "parts": lambda memory: [memory[:10], memory[10:]],
    "spans": lambda memory: Spans([memory.ctypes.data], len(memory), owner=memory),
    "tensor": lambda memory: pytest.importorskip("torch").from_numpy(memory),
}


class Refilling:
    """A sequence, not an iterator, whose items are all the same buffer."""

    def __init__(self):
        self.buffer = bytearray(64)

    def __len__(self):
        return len(CHUNKS)

    def __getitem__(self, position):
        self.buffer[:] = CHUNKS[position]
        return self.buffer


def refilled(form=FORMS["array"], chunks=CHUNKS, step=1):
    memory = np.zeros(64 * step, np.uint8)[::step]
    for chunk in chunks:
        memory[:] = np.frombuffer(chunk, np.uint8)
        yield form(memory)


def emptied(results, form=FORMS["array"], count=5, step=1):
    memory = np.zeros(64 * step, np.uint8)[::step]
    for _ in range(count):
        yield form(memory)
        results.append(memory.tobytes())


@pytest.mark.parametrize("method", ["put_prefix", "end_prefix"])
@pytest.mark.parametrize("form", FORMS)
def test_each_key_gets_what_the_buffer_held_at_its_turn(cache, form, method):
    assert getattr(cache, method)(KEYS, refilled(FORMS[form])) == 5
    assert list(map(cache.get, KEYS)) == CHUNKS


@pytest.mark.parametrize("form", FORMS)
def test_one_buffer_holds_each_chunk_when_the_generator_resumes(cache, form):
    cache.put_prefix(KEYS, CHUNKS)
    assert cache.get_prefix(KEYS, emptied(results := [], FORMS[form])) == 5
    assert results == CHUNKS


def test_a_strided_buffer_can_be_reused_both_ways(cache):
    assert cache.put_prefix(KEYS, refilled(step=2)) == 5
    assert cache.get_prefix(KEYS, emptied(results := [], step=2)) == 5
    assert results == CHUNKS


def test_a_sequence_may_refill_one_buffer_too(cache):
    assert cache.put_prefix(KEYS, Refilling()) == 5
    assert list(map(cache.get, KEYS)) == CHUNKS


def test_a_miss_does_not_resume_the_generator_with_stale_bytes(cache):
    cache.put_prefix(KEYS, CHUNKS[:2])
    assert cache.get_prefix(KEYS, emptied(results := [])) == 2
    assert results == CHUNKS[:2]


def test_keys_may_be_one_refilled_bytearray(cache):
    def keys():
        key = bytearray()
        for name in KEYS:
            key[:] = name
            yield key

    assert cache.put_prefix(keys(), CHUNKS) == cache.lookup(keys()) == 5
    assert list(map(cache.get, KEYS)) == CHUNKS
    outs = [bytearray(64) for _ in KEYS]
    assert cache.get_prefix(keys(), outs) == cache.prefetch(keys()).result() == 5
    assert outs == CHUNKS


def test_a_generator_goes_on_from_start_and_past_chunks_that_exist(cache):
    assert cache.put_prefix(KEYS, refilled(chunks=CHUNKS[2:]), start=2) == 0
    cache.put_prefix(KEYS, CHUNKS[:3])
    assert cache.put_prefix(KEYS, refilled(chunks=CHUNKS[2:]), start=2) == 5
    assert list(map(cache.get, KEYS)) == CHUNKS
    with cache.pin(KEYS[4]) as pin:
        assert (pin.dtype, pin.shape) == ("uint8", (64,))


def test_a_generator_larger_than_the_pool_stores_its_head(cache):
    keys, buffer = chain("long", 80), np.zeros(MIB, np.uint8)
    stored = cache.put_prefix(keys, (buffer.fill(position) or buffer for position in range(80)))
    assert stored == cache.stats().capacity_bytes // MIB
    assert all(cache.get(keys[i]) == bytes([i]) * MIB for i in range(stored))


@pytest.mark.parametrize(
    ("values", "error"),
    [
        (lambda: refilled(), "do not fit"),
        (lambda: iter([b"good", b"good", "text"]), "a value must be"),
        (lambda: (bytes(KIB // size) for size in (1, 2, 0)), "by zero"),
    ],
)
def test_a_call_that_fails_keeps_none_of_its_values_and_loses_no_other(cache, values, error):
    cache.put_prefix(KEYS, CHUNKS[:2])
    with pytest.raises((ValueError, TypeError, ZeroDivisionError), match=error):
        cache.put_prefix(KEYS, values(), start=1)
    assert list(map(cache.get, KEYS)) == [*CHUNKS[:2], None, None, None]


@pytest.mark.parametrize("count", [4, 6])
def test_a_generator_must_give_one_destination_for_each_key(cache, count):
    cache.put_prefix(KEYS, CHUNKS)
    with pytest.raises(ValueError, match="there are 5 keys but"):
        cache.get_prefix(KEYS, emptied([], count=count))
