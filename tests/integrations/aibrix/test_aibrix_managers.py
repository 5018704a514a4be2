"""Real AIBrix cache managers, with the pool as their L2 cache."""

import multiprocessing
import os
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from unittest import mock

import aibrix_kvcache as kvcache
import pytest
import torch
from aibrix_kvcache import cache_manager
from disk_pool import pool_on_disk
from pages import code_blocks
from support import eventually

import shmcache
from shmcache.integrations import aibrix

BLOCK = 16
PREFIX = "AIBRIX_KV_CACHE_OL_"


def manager(dtype=torch.bfloat16, heads=(0, 1), head_size=64, **variables):
    """A manager with the variables in the manual. Without a GPU, its memory cannot be pinned."""
    lines = [
        line.split(" #")[0].split()
        for line in code_blocks("engines/aibrix.md", "sh")[0].splitlines()
    ]
    manual = dict(words[1].split("=") for words in lines if words[:1] == ["export"])
    manual |= {PREFIX + name: value for name, value in variables.items()}
    tensors = kvcache.KVCacheTensorSpec(list(heads), [0, 1, 2, 3], head_size)
    block = kvcache.KVCacheBlockSpec(BLOCK, dtype, kvcache.KVCacheBlockLayout.LCND, tensors)
    with (
        mock.patch.dict(os.environ, manual | {PREFIX + "L2_CACHE_PER_TOKEN_TIMEOUT_MS": "5000"}),
        mock.patch.object(cache_manager, "TESTING_DISABLE_PIN_MEMORY", True),
    ):
        config = kvcache.KVCacheConfig(block, kvcache.ModelSpec(1024))
        return closing(kvcache.BaseKVCacheManager(config))


def tokens(blocks, first=0):
    return kvcache.TokenListView(list(range(first, first + blocks * BLOCK)))


def put(cache, query):
    """Store blocks whose bytes depend on their first token."""
    handle = cache.allocate_for(None, query).get()
    for index, tensor in enumerate(handle.to_tensors()):
        tensor.view(torch.uint8).fill_((int(query[index * BLOCK]) // BLOCK + 1) % 101)
    status = cache.put(None, query, handle)
    assert status.is_ok() or status.error_code == kvcache.StatusCodes.DENIED
    return status.get() if status.is_ok() else 0


def reused(cache, query):
    """Load a prompt, check its bytes, and return how many tokens came."""
    status = cache.acquire(None, query)
    if not status.is_ok():
        return 0
    count, handle = status.get()
    for index, tensor in enumerate(handle.to_tensors()):
        assert (tensor.view(torch.uint8) == (int(query[index * BLOCK]) // BLOCK + 1) % 101).all()
    handle.release()
    return count


@pytest.fixture
def pool(pool_name):
    aibrix.register("s3://bucket/model", pool=pool_name, weights_id="model")
    with shmcache.create(pool_name, size="32MiB", min_chunk="16KiB") as cache:
        yield cache


def other_process(model):
    exec(code_blocks("engines/aibrix.md", "python")[0].replace("/models/llama-3.1-8b", model), {})
    with manager() as cache:
        put(cache, tokens(3, first=1600))
        return reused(cache, tokens(50))


def test_managers_in_two_processes_share_blocks(pool, pool_name, tmp_path, monkeypatch):
    for copy in "ab":
        (tmp_path / copy).mkdir()
        (tmp_path / copy / "model.safetensors").write_bytes(b"weights")
    time.sleep(0.05)  # A process's start is known only to a hundredth of a second.
    monkeypatch.setenv("SHMCACHE_POOL", pool_name)
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn) as first, ProcessPoolExecutor(1, spawn) as second:
        assert first.submit(first_process, str(tmp_path / "a")).result() == 20 * BLOCK
        assert second.submit(other_process, str(tmp_path / "b")).result() == 20 * BLOCK
    assert pool.stats().chunks == 23


def first_process(model):
    aibrix.register(model)
    with manager() as cache:
        return put(cache, tokens(20))


@pytest.mark.parametrize(
    ("registration", "other"),
    [
        ({"weights_id": "other"}, {}),
        ({"weights_id": None}, {}),
        ({"settings": {"quantization": "fp8"}}, {}),
        ({}, {"dtype": torch.float16}),
        ({}, {"heads": (2, 3)}),
        ({}, {"dtype": torch.uint8, "head_size": 128}),
        ({}, {"L2_CACHE_NAMESPACE": "other"}),
    ],
    ids=str,
)
def test_kv_of_another_model_dtype_or_rank_is_a_miss(pool, pool_name, registration, other):
    with manager() as first, manager() as twin:
        put(first, tokens(4))
        aibrix.register(
            "s3://bucket/model", pool=pool_name, **{"weights_id": "model"} | registration
        )
        with manager(**other) as second:
            assert (reused(twin, tokens(4)), reused(second, tokens(4))) == (4 * BLOCK, 0)


@pytest.mark.parametrize("builder", ["ROLLING_HASH", "RAW"])
def test_a_hit_ends_at_the_first_missing_block(pool, builder):
    with manager(L2_CACHE_KEY_BUILDER=builder, L2_CACHE_OP_BATCH="2") as cache:
        prompt = tokens(8)
        assert put(cache, prompt) == 8 * BLOCK
        cache.delete(prompt[: 3 * BLOCK], prompt[3 * BLOCK : 4 * BLOCK])
        assert cache.exists(None, prompt).get() == reused(cache, prompt) == 3 * BLOCK


def test_without_a_pool_every_call_misses_until_there_is_one(pool_name):
    aibrix.register("model", pool=pool_name, weights_version="1")
    with manager() as cache:
        assert put(cache, tokens(2)) == reused(cache, tokens(2)) == 0
        with shmcache.create(pool_name, size="16MiB"):
            eventually(lambda: put(cache, tokens(2)))
            assert reused(cache, tokens(2)) == 2 * BLOCK


def test_a_new_pool_gets_the_prompt_from_the_disk_tier(pool_name, tmp_path):
    aibrix.register("model", pool=pool_name, weights_version="1")
    with pool_on_disk(pool_name, tmp_path), manager() as cache:
        put(cache, tokens(4))
    with pool_on_disk(pool_name, tmp_path), manager() as cache:
        eventually(lambda: reused(cache, tokens(4)) == 4 * BLOCK, 60)


def test_kv_that_is_not_finite_is_not_shared(pool):
    with manager() as cache:
        handle = cache.allocate_for(None, tokens(3)).get()
        for index, tensor in enumerate(handle.to_tensors()):
            tensor.view(torch.uint8).fill_(index + 1)
        handle.to_tensors()[1].view(-1)[-1] = torch.nan
        cache.put(None, tokens(3), handle)
        assert reused(cache, tokens(3)) == BLOCK


def test_other_backends_still_work(pool):
    with manager(L2_CACHE_BACKEND="mock") as cache:
        assert put(cache, tokens(2)) == reused(cache, tokens(2)) == 2 * BLOCK
    assert pool.stats().chunks == 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"model": ""}, "model must be"),
        ({"size": "plenty"}, "plenty"),
        ({"weights_id": 1.1}, "quotes"),
    ],
)
def test_a_bad_argument_is_refused_by_name(arguments, message):
    with pytest.raises(ValueError, match=message):
        aibrix.register(**{"model": "model"} | arguments)
