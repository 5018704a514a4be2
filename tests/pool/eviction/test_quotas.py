"""A namespace over its quota pays for its own stores."""

import pytest
from daemons import Daemon, invoke
from support import KIB, MIB, eventually
from traffic import claim, new_prompt

import shmcache
from shmcache import PutResult
from shmcache._pool.native import lib


def usage(cache, namespace):
    return next(space for space in cache.stats().namespaces if space.name == namespace)


def test_streaming_namespace_evicts_its_own_chunks_and_keeps_storing(pool_name):
    with (
        Daemon(pool_name, "--quota", "batch/*=32MiB", size="70MiB"),
        shmcache.attach(pool_name, namespace="chat/1a2b") as chat,
        shmcache.attach(pool_name, namespace="batch/3c4d") as batch,
    ):
        hot = [new_prompt(10) for _ in range(22)]
        for keys in hot:
            claim(chat, keys, 128 * KIB)
        for _ in range(10 * 64 * MIB // (10 * 200 * KIB)):
            claim(batch, keys := new_prompt(10), 200 * KIB)
            assert batch.lookup(keys) == 10
        assert 31 * MIB < usage(batch, "batch/3c4d").bytes <= 32 * MIB
        assert all(chat.lookup(keys) == 10 for keys in hot)
        assert usage(chat, "chat/1a2b").quota_bytes is None
        chat._pool.check()


@pytest.fixture
def limited(cache):
    cache._pool.set_quotas({"def*": MIB})
    return cache


def test_chunk_larger_than_the_quota_is_refused_and_evicts_nothing(limited):
    assert limited.put("small", b"x")
    assert limited.put("large", bytes(2 * MIB)) is PutResult.QUOTA
    assert "small" in limited
    assert limited.stats().refused.quota == 1


def test_quota_full_of_pins_refuses_until_one_is_released(limited):
    for name in "abcd":
        limited.put(name, bytes(256 * KIB))
    pins = [limited.pin(name) for name in "abcd"]
    assert limited.put("e", bytes(256 * KIB)) is PutResult.QUOTA
    pins[2].release()
    assert limited.put("e", bytes(256 * KIB)) is PutResult.STORED
    assert [name in limited for name in "abcd"] == [True, True, False, True]


def test_lowered_quota_is_reached_without_refusing_a_store(cache):
    for _ in range(20):
        claim(cache, new_prompt(10), 128 * KIB)
    cache._pool.set_quotas({"default": 4 * MIB})
    for _ in range(20):
        claim(cache, new_prompt(10), 128 * KIB)
    assert usage(cache, "default").bytes <= 4 * MIB


DIGEST, OTHER_DIGEST = "a" * 24, "b" * 24
VLLM = f"vllm/qwen3/{DIGEST}"


@pytest.mark.parametrize(
    ("namespace", "model", "pattern", "matches"),
    [
        (VLLM, "/models/Qwen3-8B/", "Qwen3-8B/*", True),
        (VLLM, "Qwen/Qwen3-8B", "Qwen3-8B/*", True),
        (VLLM, "Qwen/Qwen3-8B", "Qwen/Qwen3-8B/*", True),
        (VLLM, "Qwen/Qwen3-8B", "Qwen3*", True),
        (VLLM, "Qwen/Qwen3-8B", f"Qwen3-8B/{OTHER_DIGEST}", True),
        (VLLM, "Qwen/Qwen3-8B", "*", True),
        (VLLM, "/models/modèle 8B", "mod_le_8B/*", True),
        (VLLM, "/models/modèle 8B", "modèle 8B/*", True),
        (VLLM, "x" * 50, "x" * 36 + "/*", True),
        (f"lmcache/weights/{DIGEST}", "Qwen/Qwen3-8B", "lmcache/Qwen3-8B/*", True),
        (f"sglang/weights/{DIGEST}", "/m/" + "x" * 30, f"sglang/{'x' * 24}/*", True),
        (f"Qwen3-8B/{DIGEST}", "Qwen/Qwen3-8B", "Qwen/Qwen3-8B/*", True),
        (f"Qwen3-8B/{DIGEST}", "Qwen/Qwen3-8B", "Qwen3-8B/*", True),
        (f"Qwen3-8B/{DIGEST}", "Qwen/Qwen3-8B", f"Qwen3-8B/{OTHER_DIGEST}", True),
        (f"sglang/Qwen3-8B/{DIGEST}", "Qwen/Qwen3-8B", "sglang/Qwen/Qwen3-8B/*", True),
        (f"sglang/Qwen3-8B/{DIGEST}", "Qwen/Qwen3-8B", "Qwen3-8B/*", False),
        (VLLM, "Qwen/Qwen3-8B-Base", "Qwen3-8B/*", False),
        (VLLM, "Qwen/Qwen3-8B", f"vllm/qwen3/{OTHER_DIGEST}", False),
        (f"sglang/weights/{DIGEST}", "Qwen/Qwen3-8B", "lmcache/Qwen3-8B/*", False),
        ("mine", "Qwen/Qwen3-8B", "Qwen3-8B/*", False),
    ],
)
def test_quota_can_name_a_model(cache, pool_name, namespace, model, pattern, matches):
    cache._pool.set_quotas({"default": 2 * MIB, pattern: MIB})
    with shmcache.attach(pool_name, namespace=namespace) as engine:
        engine.describe({"_model": model})
        for _ in ("set before the description", "set after it"):
            assert usage(cache, namespace).quota_bytes == (MIB if matches else None)
            assert cache.stats().quotas[1].namespaces == matches + (pattern == "*")
            cache._pool.set_quotas({"default": 2 * MIB, pattern: MIB})


@pytest.mark.parametrize("order", [1, -1])
def test_first_quota_wins_whether_it_names_the_model_or_the_namespace(cache, pool_name, order):
    quotas = dict([("Qwen3-8B/*", MIB), ("vllm/*", 2 * MIB)][::order])
    cache._pool.set_quotas(quotas)
    with shmcache.attach(pool_name, namespace=VLLM) as engine:
        engine.describe({"_model": "Qwen/Qwen3-8B"})
        assert usage(cache, VLLM).quota_bytes == next(iter(quotas.values()))


def test_daemon_applies_a_quota_by_model_for_a_client_that_does_not(pool_name):
    with (
        Daemon(pool_name, "--quota", "Qwen3-8B/*=1MiB"),
        shmcache.attach(pool_name, namespace=VLLM) as engine,
    ):
        lib.shmc_describe(engine._client, b'{"_model":"Qwen/Qwen3-8B"}')
        eventually(lambda: usage(engine, VLLM).quota_bytes == MIB)


def test_clear_can_name_a_model_and_spares_the_others(cache, pool_name):
    private = f"Qwen3-8B/{'c' * 24}"
    models = {VLLM: "Qwen3-8B", f"vllm/qwen3/{OTHER_DIGEST}": "Qwen3-4B", private: "Qwen3-8B"}
    engines = [shmcache.attach(pool_name, namespace=name) for name in models]

    def kept_after_clearing(name):
        for engine, model in zip(engines, models.values(), strict=True):
            engine.describe({"_model": f"/models/{model}"})
            engine.put("key", b"value")
        assert invoke("clear", "--pool", pool_name, "--namespace", name).exit_code == 0
        return ["key" in engine for engine in engines]

    assert kept_after_clearing(f"Qwen3-8B/{'d' * 24}") == [False, True, False]
    assert kept_after_clearing(private) == [True, True, False]
    assert kept_after_clearing("*") == [True, True, True]
