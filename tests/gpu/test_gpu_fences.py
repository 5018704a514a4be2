"""Each fence between a copy, the engine and the pool is needed.

Every scenario passes as it is, and gives wrong bytes when its fence is taken out.
"""

import contextlib

import pytest
import torch
from gpu_support import (
    CHUNK_BYTES,
    FIRST_METHOD,
    KEYS,
    MIB,
    TABLE,
    USABLE_METHODS,
    chunks_of,
    delay,
    new_engine,
)
from support import as_engine

import shmcache
from shmcache._device.driver import DeviceError
from shmcache._device.stream import Stream
from shmcache._pool.prefix_store import ReservedBatch
from shmcache._transfer import device, job


class Passed:
    """An event that claims to have passed."""

    def synchronize(self):
        pass


def skip_wait_for_compute(patch):
    patch.setattr(Stream, "wait_event", lambda *arguments: None)


def skip_wait_for_batch(patch):
    record = Stream.record_event
    patch.setattr(Stream, "record_event", lambda self: Passed())
    patch.setattr(Stream, "finish", lambda self: record(self).synchronize())


def skip_wait_for_stream(patch):
    patch.setattr(Stream, "finish", lambda self: None)


def overwrite_late(tensors, value):
    fill = [torch.full(t.shape, value, dtype=t.dtype).cuda() for t in tensors]
    torch.cuda.synchronize()
    delay()
    for tensor, new in zip(tensors, fill, strict=True):
        tensor.copy_(new)
    return fill


def a_save_follows_the_compute(cache, engine, patch):
    with remove(patch):
        _kept = overwrite_late(engine.buffers, 3)
        engine.save(cache, KEYS, TABLE)
    return [cache.get(key) for key in KEYS] == [b"\3" * CHUNK_BYTES] * 4


def a_load_follows_the_zeroing_of_its_blocks(cache, engine, patch):
    expected = chunks_of(engine.buffers)
    engine.save(cache, KEYS, TABLE)
    with remove(patch):
        _kept = overwrite_late(engine.buffers, 0)
        engine.load(cache, KEYS, TABLE)
    return chunks_of(engine.buffers) == expected


def a_chunk_is_whole_when_it_is_committed(cache, engine, patch):
    expected, seen = chunks_of(engine.buffers), []
    commit = ReservedBatch.commit

    def commit_and_read(batch, end):
        reached = commit(batch, end)
        seen.extend(cache.get(KEYS[position]) for position in batch.positions)
        return reached

    with remove(patch) as patches:
        patches.setattr(ReservedBatch, "commit", commit_and_read)
        delay()
        engine.save(cache, KEYS, TABLE)
    return seen == expected


def a_chunk_stays_pinned_until_it_is_read(cache, engine, patch):
    expected = chunks_of(engine.buffers)
    engine.save(cache, KEYS, TABLE)
    release = device.try_release

    def release_and_reuse(pin):
        start = pin._address - cache._pool.address
        released = release(pin)
        cache._pool.writable[start : start + CHUNK_BYTES] = bytes(CHUNK_BYTES)  # as a store may
        return released

    with remove(patch) as patches:
        patches.setattr(device, "try_release", release_and_reuse)
        delay()
        engine.load(cache, KEYS, TABLE)
    return chunks_of(engine.buffers) == expected


def a_failed_save_writes_nothing_after_its_room_is_free(cache, engine, patch):
    def fail(self):
        patches.undo()
        if patch:
            patch(patches)
        raise DeviceError

    with pytest.MonkeyPatch.context() as patches, pytest.raises(DeviceError):
        patches.setattr(Stream, "record_event", fail)
        delay()
        engine.save(cache, KEYS, TABLE)
    cache.put("next", bytes(CHUNK_BYTES))
    torch.cuda.synchronize()
    return cache.get("next") == bytes(CHUNK_BYTES)


def put_follows_the_compute(cache, engine, patch):
    with remove(patch):
        _kept = overwrite_late(engine.buffers, 3)
        cache.put("key", engine.buffers[0])
    return cache.get("key") == b"\3" * 3 * MIB


def put_returns_only_when_the_chunk_is_whole(cache, engine, patch):
    expected = engine.buffers[0].cpu().numpy().tobytes()
    with remove(patch):
        delay()
        cache.put("key", engine.buffers[0])
        return cache.get("key") == expected


def get_into_follows_the_compute(cache, engine, patch):
    cache.put("key", b"\3" * 3 * MIB)
    with remove(patch):
        _kept = overwrite_late(engine.buffers, 0)
        cache.get_into("key", engine.buffers[0])
    return bool((engine.buffers[0].cpu() == 3).all())


@contextlib.contextmanager
def remove(patch):
    with pytest.MonkeyPatch.context() as patches:
        if patch:
            patch(patches)
        yield patches


FENCES = {
    a_save_follows_the_compute: skip_wait_for_compute,
    a_load_follows_the_zeroing_of_its_blocks: skip_wait_for_compute,
    a_chunk_is_whole_when_it_is_committed: skip_wait_for_batch,
    a_chunk_stays_pinned_until_it_is_read: skip_wait_for_batch,
    a_failed_save_writes_nothing_after_its_room_is_free: skip_wait_for_stream,
    put_follows_the_compute: skip_wait_for_compute,
    put_returns_only_when_the_chunk_is_whole: skip_wait_for_stream,
    get_into_follows_the_compute: skip_wait_for_compute,
}


def outcome(pool_name, scenario, method, patch):
    try:
        with as_engine(shmcache.create(pool_name, size="32MiB")) as cache:
            engine = new_engine(method)
            engine.copier.prepare(cache, wait=True)  # Copies to unregistered memory would wait.
            cache.put("first", engine.buffers[0][0])  # So would the self-check of a first `put`.
            cache.delete("first")
            return scenario(cache, engine, patch)
    finally:
        torch.cuda.synchronize()
        shmcache.destroy(pool_name)


@pytest.mark.parametrize("method", USABLE_METHODS)
@pytest.mark.parametrize("scenario", FENCES, ids=lambda scenario: scenario.__name__)
def test_the_fence_holds(pool_name, scenario, method, monkeypatch):
    monkeypatch.setattr(job, "BATCH_BYTES", CHUNK_BYTES)
    assert outcome(pool_name, scenario, method, None)


@pytest.mark.parametrize("scenario", FENCES, ids=lambda scenario: scenario.__name__)
def test_the_bytes_are_wrong_without_the_fence(pool_name, scenario):
    # The stand-in orders work at random, so it may take a few tries.
    assert not all(outcome(pool_name, scenario, FIRST_METHOD, FENCES[scenario]) for _ in range(8))
