"""The steps of storing a prefix, as a device or a tier takes them."""

import ctypes

import pytest
from stand_in import stand_in_pool
from traffic import new_prompt

from shmcache import CacheClosed, PutResult
from shmcache._pool.keys import pack_keys
from shmcache._pool.prefix_store import MAX_BATCH, PrefixStore
from shmcache._pool.tensor_meta import label_for_bytes


def begin(cache, keys, **options):
    return PrefixStore(cache._pool, cache._client, pack_keys(keys), **options)


def test_two_open_batches_publish_their_bytes_in_order(cache):
    keys = new_prompt(6)
    cache.put(keys[0], b"head")
    store = begin(cache, keys)
    assert store.present == 1
    batches = [store.reserve(first, 3, 4, label_for_bytes(4, "int16", None)) for first in (0, 3)]
    assert [batch.positions for batch in batches] == [[1, 2], [3, 4, 5]]
    assert (cache.lookup(keys), store.count()) == (1, 6)
    for batch in batches:
        for position, address in zip(batch.positions, batch.addresses, strict=True):
            ctypes.memset(address, position, 4)
        assert batch.commit() == batch.end == cache.lookup(keys)
    assert [cache.get(key) for key in keys] == [b"head", *(bytes([i]) * 4 for i in range(1, 6))]
    with cache.pin(keys[5]) as pin:
        assert (pin.dtype, pin.shape) == ("int16", (2,))


def test_chunks_may_differ_in_size_and_label(cache):
    keys = new_prompt(2)
    store, chunks = (
        begin(cache, keys),
        [(b"abc", None), (b"12345678", label_for_bytes(8, "int64", None))],
    )
    for position, (data, label) in enumerate(chunks):
        batch = store.reserve(position, 1, len(data), label)
        ctypes.memmove(batch.addresses[0], data, len(data))
        assert batch.commit() == position + 1
    with cache.pin(keys[0]) as plain, cache.pin(keys[1]) as typed:
        assert (plain.dtype, bytes(plain.data)) == (None, b"abc")
        assert (typed.dtype, bytes(typed.data)) == ("int64", b"12345678")


def test_batch_that_ends_at_its_limit_is_not_a_refusal(cache):
    with begin(cache, new_prompt(200)).reserve(0, 200, 16) as batch:
        assert (batch.end, batch.refusal) == (MAX_BATCH, None)
    with begin(cache, new_prompt(20)).reserve(0, 20, 1 << 20) as batch:
        assert (batch.end, batch.refusal) == (cache.stats().capacity_bytes // 8 >> 20, None)


def test_batch_ends_at_the_first_refusal():
    with stand_in_pool(16) as cache:
        keys = new_prompt(18)
        cache.put_prefix(keys, [b""] * 15)
        batch = begin(cache, keys, start=15).reserve(15, 3, 0)
        assert (batch.positions, batch.end, batch.refusal) == ([15], 16, PutResult.FULL)


def test_store_whose_head_is_missing_is_refused(cache):
    store = begin(cache, new_prompt(4), start=2)
    batch = store.reserve(2, 2, 16)
    assert (batch.positions, batch.refusal, store.count()) == ([], PutResult.NO_PARENT, 0)


@pytest.mark.parametrize("ending", ["abort", "drop", "commit one"])
def test_room_that_is_not_committed_is_given_back(cache, ending):
    keys = new_prompt(4)
    batch = begin(cache, keys).reserve(0, 4, 16)
    if ending == "abort":
        batch.abort()
        assert batch.commit() == 0
    elif ending == "drop":
        del batch
    else:
        assert batch.commit(1) == 1
    stats = cache.stats()
    assert (stats.chunks, stats.clients[0].writing_bytes) == (ending == "commit one", 0)


def test_store_overtaken_by_a_clear_publishes_nothing(cache):
    keys = new_prompt(4)
    store = begin(cache, keys)
    batch = store.reserve(0, 2, 16)
    cache.clear()
    assert store.reserve(2, 2, 16).refusal is PutResult.BUSY
    assert (batch.commit(), store.count(), cache.lookup(keys)) == (0, 0, 0)


def test_store_overtaken_by_a_close_publishes_nothing(cache):
    store = begin(cache, new_prompt(4))
    batch = store.reserve(0, 2, 16)
    cache.close()
    assert batch.commit() == 0
    with pytest.raises(CacheClosed):
        store.reserve(2, 2, 16)


@pytest.mark.parametrize(("first", "count"), [(0, 1), (3, 2), (5, 0)])
def test_positions_outside_the_store_are_an_error(cache, first, count):
    with pytest.raises(ValueError, match="not within"):
        begin(cache, new_prompt(4), start=1).reserve(first, count, 16)
