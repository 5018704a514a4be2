"""The storage plugin inside real LMCache engines, configured by the YAML in the manual."""

import multiprocessing
import queue
from concurrent.futures import ProcessPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from disk_pool import pool_on_disk
from lmcache.utils import CacheEngineKey
from lmcache.v1.memory_management import MemoryFormat, MemoryObjMetadata, TensorMemoryObj
from lmcache_requests import (
    CHUNK,
    CHUNK_BYTES,
    backend_of,
    configure,
    prompt,
    reused,
    staging_in_use,
)
from pages import code_blocks
from support import eventually

import shmcache
from bench.integrations import lmcache_leak
from bench.integrations.lmcache_engine import module, running_engine
from shmcache.integrations.lmcache import ShmCacheBackend


def other_worker(config_file):
    config = module("config").LMCacheEngineConfig.from_file(config_file)
    config.max_local_cpu_size = 16 / 1024
    with running_engine(config) as engine:
        tokens, kv = prompt(2, 3 * CHUNK)
        engine.store(tokens, kv=kv)
        return reused(engine, *prompt(1, 5 * CHUNK + 7))


def test_engines_in_two_processes_reuse_each_others_kv(
    start, pool, pool_name, tmp_path, monkeypatch
):
    config_file = tmp_path / "lmcache.yaml"
    config_file.write_text(
        code_blocks("engines/lmcache.md", "yaml")[0] + '  shmcache.weights_version: "1"\n'
    )
    monkeypatch.setenv("SHMCACHE_POOL", pool_name)
    engine = start()
    tokens, kv = prompt(1, 5 * CHUNK + 7)
    engine.store(tokens, kv=kv)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        assert process.submit(other_worker, str(config_file)).result() == 5 * CHUNK
    assert reused(engine, *prompt(2, 3 * CHUNK)) == 3 * CHUNK
    assert pool.stats().chunks == 8
    assert staging_in_use(engine) == 0


FORMS = [
    ([(2, 4, 256, 128)], [torch.bfloat16], MemoryFormat.KV_2LTD),
    ([(2, 4, 37, 128)], [torch.float8_e4m3fn], MemoryFormat.KV_2LTD),
    ([(1, 3, 256, 576)], [torch.float16], MemoryFormat.KV_MLA_FMT),
    ([(256, 2, 128)], [torch.float32], MemoryFormat.KV_T2D),
    ([(2, 5, 3)], [torch.uint8], MemoryFormat.KV_2TD),
    ([(1, 3, 64, 576), (1, 3, 64, 132)], [torch.bfloat16, torch.uint8], MemoryFormat.KV_MLA_FMT),
]


def test_shapes_dtypes_and_formats_survive(start, pool):
    writer, reader = start().storage_manager, start().storage_manager
    for number, (shapes, dtypes, fmt) in enumerate(FORMS):
        key = CacheEngineKey("example/model", 1, 0, number, torch.bfloat16)
        shapes = [torch.Size(shape) for shape in shapes]
        memory = writer.allocate(shapes, dtypes, fmt)
        memory.raw_tensor.random_(0, 120)
        sent = bytes(memory.byte_array)
        writer.batched_put([key], [memory])

        got = reader.get(key)
        assert (got.get_shapes(), got.get_dtypes(), got.get_memory_format()) == (
            shapes,
            dtypes,
            fmt,
        )
        assert bytes(got.byte_array) == sent
        got.ref_count_down()


def test_an_unfull_last_chunk_is_reused(start, pool):
    tokens, kv = prompt(1, CHUNK + 99)
    start(settings={"save_unfull_chunk": True}).store(tokens, kv=kv)
    assert reused(start(settings={"save_unfull_chunk": True}), tokens, kv) == CHUNK + 99


@pytest.mark.parametrize(
    "difference",
    [
        {"model_name": "other/model"},
        {"kv_dtype": torch.float16},
        {"kv_shape": (4, 2, CHUNK, 1, 128)},
        {"world_size": 4},
        {"worker_id": 1},
        {"options": {"weights_version": "v2"}},
        {"settings": {"use_gpu_connector_v3": True}},
    ],
    ids=lambda difference: next(iter(difference)),
)
def test_kv_of_another_model_or_rank_is_a_miss(start, pool, difference):
    tokens, kv = prompt(1, CHUNK)
    start(world_size=2).store(tokens, kv=kv)
    assert pool.stats().chunks == 1
    assert start(**{"world_size": 2, **difference}).lookup(tokens) == 0


def test_request_tags_keep_tenants_apart_even_when_they_print_the_same(start, pool):
    engine, (tokens, kv) = start(), prompt(1, CHUNK)
    mine = {"lmcache.tag.a": "1", "lmcache.tag.b": "2"}
    engine.store(tokens, kv=kv, request_configs=mine)
    assert reused(engine, tokens, kv, request_configs=mine) == CHUNK
    assert engine.lookup(tokens) == 0
    assert engine.lookup(tokens, request_configs={"lmcache.tag.a": "1@b%2"}) == 0


def test_the_scheduler_can_look_up_without_a_worker(start, pool):
    tokens, kv = prompt(1, 2 * CHUNK)
    start().store(tokens, kv=kv)
    assert start(role="scheduler").lookup(tokens) == 2 * CHUNK


def test_asynchronous_loading_answers_the_scheduler_and_loads(start, pool):
    tokens, kv = prompt(1, 4 * CHUNK)
    start().store(tokens[: 3 * CHUNK], kv=kv)
    answers = queue.Queue()
    server = SimpleNamespace(send_response_to_scheduler=lambda *answer: answers.put(answer))
    engine = start({"lease": 30}, {"enable_async_loading": True}, lookup_server=server)
    engine.async_lookup_and_prefetch("request", tokens, pin=True)
    assert answers.get(timeout=60) == ("request", 3 * CHUNK)
    target = torch.zeros_like(kv)
    assert engine.retrieve(tokens, kv=target, req_id="request").sum() == 3 * CHUNK
    assert torch.equal(target[:, :, : 3 * CHUNK], kv[:, :, : 3 * CHUNK])
    assert staging_in_use(engine) == pool.stats().bytes.pinned == 0


def flood(engine, chunks):
    for seed in range(1000, 1000 + chunks):
        tokens, kv = prompt(seed, CHUNK)
        engine.store(tokens, kv=kv)


def test_a_pinning_lookup_keeps_its_chunks_until_the_load(start, pool):
    engine, (tokens, kv) = start({"lease": 30}), prompt(1, 4 * CHUNK)
    engine.store(tokens, kv=kv)
    engine.lookup(tokens, lookup_id="request", pin=True)
    flood(engine, 400)
    assert pool.stats().evictions > 200
    assert reused(engine, tokens, kv) == 4 * CHUNK


def test_a_lookup_that_is_never_unpinned_ends_by_itself(start, pool):
    engine, (tokens, kv) = start({"lease": 0.2}), prompt(1, 4 * CHUNK)
    engine.store(tokens, kv=kv)
    assert engine.lookup(tokens, lookup_id="aborted", pin=True) == 4 * CHUNK
    eventually(lambda: pool.stats().bytes.pinned == 0)


def test_a_lease_ends_when_the_last_lookup_that_holds_it_is_unpinned(start, pool):
    engine, (tokens, kv) = start({"lease": 30}), prompt(1, 4 * CHUNK)
    engine.store(tokens, kv=kv)
    for request in ("first", "second"):
        engine.lookup(tokens, lookup_id=request, pin=True)
    engine.lookup_unpin("first")
    assert pool.stats().bytes.pinned >= 4 * CHUNK_BYTES
    engine.lookup_unpin("second")
    assert pool.stats().bytes.pinned == 0


def test_leaked_lookups_stall_the_cpu_backend_but_not_the_pool(pool, pool_name):
    requests = 60  # Twelve turnovers of a cache that holds five chunks.
    own = lmcache_leak.run(lmcache_leak.cpu_backend(64), requests, interval=0)
    assert own.hit[0]
    assert not any(own.hit[-20:])

    ours = lmcache_leak.run(lmcache_leak.pool_backend(pool_name, lease=0.05), requests, 0.06)
    assert all(ours.stored)
    assert pool.stats().evictions >= requests - 5
    assert any(ours.hit[-20:])
    eventually(lambda: pool.stats().bytes.pinned == 0)


def test_a_prompt_stored_in_steps_is_evicted_from_its_end(start, pool):
    engine, (tokens, kv) = start({"lease": 0}), prompt(1, 8 * CHUNK)
    keys = [key for _, _, key in engine.token_database.process_tokens(tokens)]
    engine.lookup(tokens)
    for step in range(8):
        end = (step + 1) * CHUNK
        engine.store(tokens[:end], mask=torch.arange(end) >= step * CHUNK, kv=kv)
    seen = set()
    for seed in range(1000, 3000):
        other, other_kv = prompt(seed, CHUNK)
        engine.store(other, kv=other_kv)
        present = [backend_of(engine).unpin(key) for key in keys]  # Marks nothing as used.
        assert present == sorted(present, reverse=True)
        seen.add(sum(present))
        if not any(present):
            break
    assert min(seen) < 8 == max(seen)


def test_a_load_larger_than_the_staging_buffer_is_cut_short_and_does_not_wait(start, pool):
    tokens, kv = prompt(1, 8 * CHUNK)
    start().store(tokens, kv=kv)
    engine = start(settings={"max_local_cpu_size": 3 * CHUNK_BYTES / (1 << 30)})
    assert reused(engine, tokens, kv) == 3 * CHUNK
    assert staging_in_use(engine) == 0


@pytest.mark.parametrize("successor", [None, (4, 2), (2, 8)], ids=["gone", "reshaped", "larger"])
def test_a_chunk_that_changes_during_its_load_is_a_miss(start, pool, monkeypatch, successor):
    reader, writer = start(), start().storage_manager
    key = CacheEngineKey("example/model", 1, 0, 1, torch.uint8)
    staging = reader.storage_manager.local_cpu_backend
    allocate = staging.allocate

    def put(shape):
        writer.batched_put([key], [writer.allocate(torch.Size(shape), torch.uint8)])

    def change_and_allocate(*form, **options):
        assert writer.remove(key) == 1
        if successor:
            put(successor)
        return allocate(*form, **options)

    put((2, 4))
    monkeypatch.setattr(staging, "allocate", change_and_allocate)
    assert reader.storage_manager.get(key) is None
    assert staging_in_use(reader) == 0


def test_a_chunk_over_the_pools_limit_is_dropped_with_a_warning(start, pool, caplog):
    backend, key = backend_of(start()), CacheEngineKey("example/model", 1, 0, 1, torch.uint8)
    untouched = torch.empty(1 << 30, dtype=torch.uint8)
    form = MemoryObjMetadata(untouched.shape, untouched.dtype, 0, len(untouched), 1)
    backend.batched_submit_put_task([key], [TensorMemoryObj(untouched, form, None)])
    assert not backend.contains(key)
    assert "use fewer tokens a chunk" in caplog.text


def test_a_missing_or_replaced_pool_is_a_miss_until_there_is_one(start, pool_name):
    engine, (tokens, kv) = start(), prompt(1, CHUNK)
    engine.store(tokens, kv=kv)
    assert reused(engine, tokens, kv) == engine.clear() == staging_in_use(engine) == 0
    for _ in range(2):
        with shmcache.create(pool_name, size="16MiB") as pool:
            eventually(lambda: engine.store(tokens, kv=kv) or pool.stats().chunks)
            assert reused(engine, tokens, kv) == CHUNK
        shmcache.destroy(pool_name)


def test_a_new_pool_gets_the_prompt_from_the_disk_tier(start, pool_name, tmp_path):
    tokens, kv = prompt(1, 3 * CHUNK)
    with pool_on_disk(pool_name, tmp_path):
        start().store(tokens, kv=kv)
    with pool_on_disk(pool_name, tmp_path):
        engine = start()
        eventually(lambda: reused(engine, tokens, kv) == 3 * CHUNK, 60)


def test_size_creates_the_pool(start):
    engine, (tokens, kv) = start({"size": "16MiB"}), prompt(1, CHUNK)
    eventually(lambda: engine.store(tokens, kv=kv) or reused(engine, tokens, kv))


def test_clear_removes_this_model_for_every_worker_and_no_other_model(start, pool):
    first, second, other = start(), start(), start(model_name="other/model")
    (tokens, kv), (more, more_kv) = prompt(1, 2 * CHUNK), prompt(2, 3 * CHUNK)
    for engine in (first, other):
        engine.store(tokens, kv=kv)
        engine.store(more, kv=more_kv)
    assert first.clear(tokens) == 2
    assert (second.lookup(tokens), second.lookup(more)) == (0, 3 * CHUNK)
    assert first.clear() == 3 * CHUNK
    assert (second.lookup(more), other.lookup(more)) == (0, 3 * CHUNK)


def test_each_stored_key_is_reported_even_if_a_callback_fails(start, pool):
    engine, told = start(), []
    keys = [CacheEngineKey("example/model", 1, 0, number, torch.uint8) for number in range(2)]
    memory = engine.storage_manager.allocate(torch.Size([8]), torch.uint8)

    def callback(key):
        told.append(key)
        raise RuntimeError("a listener's own fault")

    backend_of(engine).batched_submit_put_task(keys, [memory] * 2, on_complete_callback=callback)
    memory.ref_count_down()
    assert told == keys


@pytest.mark.parametrize(
    ("options", "settings", "message"),
    [
        ({"pol": "x"}, {}, "unknown option shmcache.pol"),
        ({"lease": "long"}, {}, "shmcache.lease.* is not a time"),
        ({"weights_version": 1.10}, {}, "shmcache.weights_version.* text in quotes"),
        ({"size": "plenty"}, {}, "plenty"),
        ({}, {"use_layerwise": True}, "use_layerwise"),
        ({}, {"max_local_cpu_size": 0}, "max_local_cpu_size above 0"),
    ],
)
def test_a_bad_configuration_is_refused_by_name(start, pool_name, options, settings, message):
    engine, config = start(), configure(pool_name, options, **settings)
    staging = engine.storage_manager.local_cpu_backend if config.max_local_cpu_size else None
    with pytest.raises(ValueError, match=message):
        ShmCacheBackend("cpu", config, engine.metadata, staging)


@pytest.mark.parametrize("value", [torch.nan, -torch.inf])
def test_kv_that_is_not_finite_is_not_shared(start, pool, caplog, value):
    tokens, kv = prompt(1, 3 * CHUNK)
    kv[1, 3, CHUNK + 5, 7] = value
    start().store(tokens, kv=kv)
    assert reused(start(), tokens, kv) == CHUNK
    assert "a NaN or an infinity" in caplog.text
