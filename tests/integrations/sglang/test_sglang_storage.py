"""The HiCache backend behind SGLang's real controller, factory and host pools."""

import pytest
import torch
from disk_pool import pool_on_disk
from sglang_server import PAGE, mamba_host_pool, prompt, same, save
from support import eventually

# isort: split
from sglang.srt.mem_cache.hicache_storage import PoolHitPolicy, PoolTransfer
from sglang.srt.mem_cache.memory_pool_host import LogicalHostPool

import shmcache


def test_a_prompt_of_several_batches_comes_back_whole(start, pool):
    with start() as server:
        sent = save(server, 150)
    with start() as server:
        assert same(server.prefetch(prompt(153)), sent)


@pytest.mark.parametrize("pointers", [1, 0], ids=["pointers", "tensors"])
@pytest.mark.parametrize("layout", ["layer_first", "page_first", "page_first_direct"])
@pytest.mark.parametrize("mla", [False, True], ids=["mha", "mla"])
def test_pages_come_back_whole_at_other_addresses(start, pool, mla, layout, pointers):
    model = {"mla": mla, "layout": layout, "extra": {"interface_v1": pointers}}
    with start(**model) as server:
        sent = save(server, 5)
    with start(**model) as server:
        assert same(server.prefetch(prompt(7)), sent)
        # Nothing but those pages was written.
        nonzero = server.hosts["kv"].kv_buffer.view(torch.uint8).count_nonzero()
        assert nonzero == torch.cat(sent).count_nonzero()
    assert pool.stats().chunks == 5


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({}, {"model_path": "other/model"}),
        ({}, {"revision": "v2"}),
        ({}, {"quantization": "fp8"}),
        ({}, {"json_model_override_args": '{"rope_theta": 1}'}),
        ({}, {"extra": {"shmcache.weights_version": "v2"}}),
        ({}, {"dtype": torch.float16}),
        ({"dtype": torch.float8_e4m3fn}, {"dtype": torch.float8_e5m2}),
        ({}, {"heads": 4}),
        ({}, {"page": 2 * PAGE}),
        ({}, {"layout": "page_first_direct"}),
        ({}, {"extra": {"interface_v1": 0}}),
        ({"tp": (0, 2)}, {"tp": (1, 2)}),
        ({"tp": (0, 2)}, {"tp": (0, 4)}),
        ({"mla": True, "pp": (0, 2)}, {"mla": True, "pp": (1, 2)}),
    ],
    ids=str,
)
def test_kv_of_another_model_dtype_layout_or_rank_is_a_miss(start, pool, first, second):
    with start(**first) as server:
        save(server, 2)
        keys = server.hashes(prompt(2))
    with start(**second) as server:
        assert server.storage.batch_exists(keys) == 0
    with start(**first) as server:
        assert server.storage.batch_exists(keys) == 2


def test_mla_is_stored_once_for_every_rank_and_world_size(start, pool):
    with start(mla=True, tp=(0, 2)) as server:
        sent = save(server, 4)
    for rank in [(1, 2), (3, 4)]:
        with start(mla=True, tp=rank) as server:
            assert same(server.prefetch(prompt(4)), sent)
            server.back_up(prompt(4), server.write(4, seed=1))
    assert pool.stats().chunks == 4


def window(server, name, keys, indices=None):
    if indices is None:
        indices = server.scattered(len(keys), seed=5, name=name)
    return PoolTransfer(name, indices, keys=keys, hit_policy=PoolHitPolicy.TRAILING_PAGES)


@pytest.mark.parametrize(
    ("name", "width", "side_state"), [("swa", 2, False), ("mamba", 1, False), ("mamba", 1, True)]
)
def test_a_hybrid_model_resumes_only_where_its_state_was_kept(start, pool, name, width, side_state):
    with start(sidecars=[name], side_state=side_state) as server:
        keys, state = server.hashes(prompt(6)), server.write(width, seed=3, name=name)
        transfer = window(server, name, keys[4 - width : 4], state)
        server.back_up(prompt(4), server.write(4, seed=1), transfers=[transfer])
        server.back_up(prompt(6), server.write(2, seed=2), first_page=4)
        sent = server.read(state, name)
    with start(sidecars=[name], side_state=side_state) as server:
        wanted = window(server, name, ["unknown yet"] * width)
        result = server.storage.batch_exists_v2(keys, [wanted])
        assert (result.kv_hit_pages, result.restorable_prefix_pages) == (4, [4])
        assert result.extra_pool_hit_pages == {"kv": 6, name: 4}
        assert len(server.prefetch(prompt(6), [wanted])) == 4
        assert same(server.read(wanted.host_indices, name), sent)


def test_sglang_itself_refuses_a_mamba_pool_under_layer_first():
    with pytest.raises(AssertionError, match="Unsupported layout"):
        mamba_host_pool(layout="layer_first")


@pytest.mark.parametrize(
    ("name", "layout"),
    [("draft", "page_first"), ("indexer", "page_first"), ("indexer", "layer_first")],
)
def test_a_pool_that_every_page_needs_limits_the_prefix(start, pool, name, layout):
    with start(sidecars=[name], layout=layout) as server:
        save(server, 5)
        keys, indices = server.hashes(prompt(5)), server.write(3, seed=3, name=name)
        transfer = PoolTransfer(name, indices, keys=keys[:3])
        assert server.storage.batch_set_v2([transfer]) == {name: [True] * 3}
        assert server.storage.batch_exists_v2(keys, [PoolTransfer(name)]).kv_hit_pages == 3

        target = server.scattered(4, seed=4, name=name)
        sent, transfer = server.read(indices, name), PoolTransfer(name, target, keys=keys[:4])
        assert server.storage.batch_get_v2([transfer]) == {name: [True, True, True, False]}
        assert same(server.read(target, name)[:3], sent)


@pytest.mark.parametrize("name", ["mamba", "draft"])
def test_sharded_state_beside_mla_stays_with_its_rank(start, pool, name):
    sent = {}
    for rank in range(2):
        with start(mla=True, tp=(rank, 2), sidecars=[name]) as server:
            keys, state = server.hashes(prompt(1)), server.write(1, seed=rank, name=name)
            transfers = [window(server, name, keys, state)]
            server.back_up(prompt(1), server.write(1, seed=7), transfers=transfers)
            sent[rank] = server.read(state, name)
    for rank in range(2):
        with start(mla=True, tp=(rank, 2), sidecars=[name]) as server:
            wanted = window(server, name, keys)
            assert len(server.prefetch(prompt(1), [wanted])) == 1
            assert same(server.read(wanted.host_indices, name), sent[rank])


def test_a_logical_pool_records_its_pages_without_bytes(start, pool):
    with start() as server:
        storage, keys, indices = server.storage, ["a", "b"], torch.arange(2 * PAGE)
        storage.register_mem_pool_host(LogicalHostPool(4 * PAGE, PAGE))
        assert storage.batch_set_v1(keys[:1], indices[:PAGE]) == [True]
        assert storage.batch_get_v1(keys, indices) == [True, False]


def test_a_prompt_backed_up_in_steps_is_evicted_from_its_end(start, pool):
    with start() as server:
        for page in range(8):
            server.back_up(prompt(page + 1), server.write(1, seed=page), first_page=page)
        (namespace,) = (space.name for space in pool.stats().namespaces if space.chunks)
        keys = [server.storage._prefixes["kv"] + one for one in server.hashes(prompt(8))]
        indices, seen = server.write(1, seed=9), set()
        with shmcache.attach(pool.stats().pool, namespace=namespace) as observer:
            for number in range(20_000):
                server.storage.batch_set_v1([str(number)], indices)
                present = [key in observer for key in keys]
                assert present == sorted(present, reverse=True)
                seen.add(sum(present))
                if not any(present):
                    break
        assert min(seen) < 8 == max(seen)


def test_a_tail_is_kept_though_its_head_is_gone(start, pool):
    with start() as server:
        assert server.back_up(prompt(5), server.write(2, seed=1), first_page=3) == 2 * PAGE
        assert server.storage.batch_exists(server.hashes(prompt(5))[3:]) == 2


def test_single_tensors_keep_their_dtype_and_shape(start, pool):
    with start(extra={"interface_v1": 0}) as server:
        storage, value = server.storage, torch.randn(3, 5).bfloat16()
        assert storage.set("key", value)
        assert storage.exists("key")
        assert torch.equal(storage.get("key"), value)
        assert torch.equal(storage.get("key", torch.empty_like(value)), value)
        assert storage.batch_get(["absent"]) == [None]


def test_a_missing_or_replaced_pool_is_a_miss_until_there_is_one(start, pool_name):
    with start() as server:
        indices = server.write(2, seed=1)
        sent = server.read(indices)
        assert server.back_up(prompt(2), indices) == 0
        assert server.prefetch(prompt(2)) == []
        assert server.controller.clear_storage_backend()
        for _ in range(2):
            with shmcache.create(pool_name, size="16MiB") as pool:
                eventually(lambda: server.back_up(prompt(2), indices) and pool.stats().chunks)
                assert same(server.prefetch(prompt(2)), sent)
            shmcache.destroy(pool_name)


def test_a_new_pool_gets_pages_and_state_from_the_disk_tier(start, pool_name, tmp_path):
    with pool_on_disk(pool_name, tmp_path), start(sidecars=["mamba"]) as server:
        keys, state = server.hashes(prompt(4)), server.write(1, seed=3, name="mamba")
        indices = server.write(4, seed=1)
        server.back_up(prompt(4), indices, transfers=[window(server, "mamba", keys[3:], state)])
        sent, sent_state = server.read(indices), server.read(state, "mamba")
    with pool_on_disk(pool_name, tmp_path), start(sidecars=["mamba"]) as server:
        wanted = window(server, "mamba", ["unknown yet"])
        eventually(lambda: same(server.prefetch(prompt(4), [wanted]), sent), 60)
        assert same(server.read(wanted.host_indices, "mamba"), sent_state)


def test_clear_removes_this_model_and_no_other(start, pool):
    with start(model_path="other/model") as server:
        save(server, 2)
    with start() as server:
        save(server, 2)
        server.controller.clear_storage_backend()
        assert server.prefetch(prompt(2)) == []
    with start(model_path="other/model") as server:
        assert len(server.prefetch(prompt(2))) == 2


def test_indices_that_do_not_match_the_keys_are_refused(start, pool):
    with start() as server, pytest.raises(ValueError, match="2 pages of 16 tokens do not match"):
        server.storage.batch_set_v1(["a", "b"], server.scattered(4, seed=1))


def test_a_page_of_an_unexpected_size_is_a_miss_and_is_logged(start, pool, caplog):
    with start(extra={"interface_v1": 0}) as server:
        assert server.storage.set(server.hashes(prompt(1))[0], torch.zeros(7))
        assert server.prefetch(prompt(1)) == []
    assert "treating this as a miss" in caplog.text


@pytest.mark.parametrize("key", ["shmcache.sise", "shmcache_size", "SHMCACHE.size"])
def test_an_unknown_option_is_refused_by_name(start, key):
    with pytest.raises(ValueError, match=f"unknown option {key}"), start(extra={key: "1GiB"}):
        pass
