"""LMCache's and AIBrix's own connectors in real vLLM engines, with the pool as their backend."""

import contextlib
import functools
from types import SimpleNamespace

import guest_patches
import pytest
import yaml
from engines import Engine, assert_same_output
from pages import code_blocks
from tiny_models import new_prompt, write_adapter, write_model, write_servable_model
from vllm.config import KVTransferConfig
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1, KVConnectorRole
from vllm.lora.request import LoRARequest

import shmcache
from shmcache.integrations.vllm import _guests

LENGTH, HIT = 300, 256
LORA = {"enable_lora": True, "max_lora_rank": 8}
ROPE = {"hf_overrides": {"rms_norm_eps": 0.01}}


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("models") / "llama")


@pytest.fixture
def pool(pool_name):
    with shmcache.create(pool_name, size="64MiB", min_chunk="16KiB") as cache:
        yield cache


@pytest.fixture
def start(llama, pool, pool_name):
    def start(transfer, env, **settings):
        transfer = KVTransferConfig(
            kv_role="kv_both", kv_load_failure_policy="recompute", **transfer
        )
        settings |= {"kv_transfer_config": transfer, "enable_prefix_caching": False}
        return engines.enter_context(
            Engine(llama, env=env | {"SHMCACHE_POOL": pool_name}, **settings)
        )

    with contextlib.ExitStack() as engines:
        yield start


@pytest.fixture
def with_lmcache(start, tmp_path):
    def with_lmcache(env=(), options=(), **settings):
        manual = yaml.safe_load(code_blocks("engines/lmcache.md", "yaml")[0])
        file = tmp_path / f"lmcache-{len(list(tmp_path.iterdir()))}.yaml"
        file.write_text(yaml.dump(manual | {"max_local_cpu_size": 0.02} | dict(options)))
        env = {"LMCACHE_CONFIG_FILE": str(file), "LMCACHE_TRACK_USAGE": "false", **dict(env)}
        connector = {
            "kv_connector": "LMCacheConnectorV1Dynamic",
            "kv_connector_module_path": "lmcache.integration.vllm.lmcache_connector_v1",
        }
        return start(connector, env, before_start=guest_patches.for_lmcache, **settings)

    return with_lmcache


@pytest.fixture
def with_aibrix(start, llama):
    def with_aibrix(env=(), **settings):
        package = "aibrix_kvcache.integration.vllm.kv_connector"
        connector = {
            "kv_connector": "AIBrixOffloadingConnector",
            "kv_connector_module_path": f"{package}.aibrix_offloading_connector_type1",
        }
        variables = {"L2_CACHE_BACKEND": "shmcache", "L1_CACHE_ENABLED": "0"}
        variables |= {"L2_CACHE_PER_TOKEN_TIMEOUT_MS": "5000"}
        env = {f"AIBRIX_KV_CACHE_OL_{name}": value for name, value in variables.items()} | dict(env)
        patch = functools.partial(guest_patches.for_aibrix, llama)
        return start(connector, env, before_start=patch, **settings)

    return with_aibrix


def bare_guest():
    """A connector with the name of AIBrix's and no engine, to which every request is a hit."""
    _guests.install()
    methods = dict.fromkeys(KVConnectorBase_V1.__abstractmethods__, lambda *_: (HIT, False))
    kind = type("AIBrixOffloadingConnector", (KVConnectorBase_V1,), methods)
    config = SimpleNamespace(kv_transfer_config=KVTransferConfig())
    return kind(config, KVConnectorRole.SCHEDULER, None)


def ask(engine, tokens, salt=None, **request):
    prompt = {"prompt_token_ids": tokens} | ({"cache_salt": salt} if salt else {})
    return engine.generate([prompt], **request)[0]


def test_lmcache_keeps_salts_adapters_and_new_weights_apart(with_lmcache, pool, tmp_path):
    first, second = (
        with_lmcache(**LORA),
        with_lmcache(options={"enable_async_loading": True}, **LORA),
    )
    tokens = new_prompt(LENGTH)
    plain = ask(first, tokens)
    again = ask(second, tokens)
    assert (plain.cached, again.cached, again.tokens) == (0, HIT, plain.tokens)

    salted = [(first, "a"), (second, "b"), (second, "a")]
    assert [ask(engine, tokens, salt).cached for engine, salt in salted] == [0, 0, HIT]
    pool.clear_tenant("a")
    assert [ask(first, tokens, salt).cached for salt in "aba"] == [0, HIT, HIT]

    chunks = pool.stats().chunks
    for seed, engine in enumerate((first, second)):
        adapter = LoRARequest("same", 1, write_adapter(tmp_path / "adapter", seed=seed))
        assert [ask(engine, tokens, lora_request=adapter).cached for _ in range(2)] == [0, 0]

    for engine in (first, second):
        engine.call(guest_patches.write_weights)
    changed = [ask(engine, tokens) for engine in (first, second, first)]
    assert_same_output(changed[:2], changed[2:] * 2)
    assert changed[2].cached == 0 and changed[2].logprobs != plain.logprobs
    ask(first, new_prompt(LENGTH))
    assert pool.stats().chunks == chunks


def test_lmcache_keeps_the_salts_of_pooling_requests_apart(with_lmcache, tmp_path):
    write_servable_model(tmp_path / "model")
    words = {"tokenizer": str(tmp_path / "model"), "skip_tokenizer_init": False}
    engine, tokens = with_lmcache(runner="pooling", convert="embed", **words), new_prompt(LENGTH)
    hits = [engine.call(guest_patches.embed, tokens, salt) for salt in ("a", None, "b", "a", None)]
    assert hits == [0, 0, 0, HIT, HIT]


def test_lmcache_shares_only_under_settings_that_it_can_follow(with_lmcache, pool):
    tokens = new_prompt(LENGTH)
    ask(with_lmcache(), tokens)
    (plain,) = (space for space in pool.stats().namespaces if space.chunks)
    # These are the fields that an engine without vLLM has too, as version 0.2.0 stored them.
    assert {name for name in plain.fields if not name.startswith("_")} <= {
        *("format", "lmcache", "kv_dtype", "kv_shape", "mla", "layer_groups", "chunk_tokens"),
        *("hash", "weights"),
    }
    unlisted = with_lmcache(additional_config={"new": 1})
    unfollowed = with_lmcache(env={"VLLM_PLUGINS": ""})
    assert [ask(unlisted, tokens).cached for _ in range(2)] == [0, HIT]
    assert [ask(unfollowed, tokens).cached for _ in range(2)] == [0, 0]


def test_lmcache_without_the_pool_is_left_alone(with_lmcache, tmp_path):
    alone = {"storage_plugins": None, "extra_config": None, "local_cpu": True}
    engine, tokens = with_lmcache(options=alone, **LORA), new_prompt(LENGTH)
    adapter = LoRARequest("adapter", 1, write_adapter(tmp_path / "adapter", seed=0))
    assert [ask(engine, tokens, lora_request=adapter).cached for _ in range(2)] == [0, HIT]


@pytest.mark.parametrize(("backend", "hit"), [("shmcache", 0), ("rocksdb", HIT)])
def test_aibrix_without_the_pool_is_left_alone(monkeypatch, backend, hit):
    monkeypatch.setenv("AIBRIX_KV_CACHE_OL_L2_CACHE_BACKEND", backend)
    salted = SimpleNamespace(request_id="0", cache_salt="a")
    assert bare_guest().get_num_new_matched_tokens(salted, 0) == (hit, False)


def test_a_guest_starts_without_the_pool_in_a_vllm_that_lacks_a_hook(monkeypatch):
    monkeypatch.delattr(KVConnectorBase_V1, "get_handshake_metadata")
    guest = bare_guest()
    with pytest.raises(_guests.Unsafe, match="has no get_handshake_metadata"):
        _guests.find_host()
    assert guest.get_num_new_matched_tokens(object(), 0) == (HIT, False)


def test_aibrix_is_given_only_what_its_keys_can_tell_apart(with_aibrix, pool, tmp_path):
    first, other = with_aibrix(**LORA), with_aibrix(**LORA, **ROPE)
    tokens, stored = new_prompt(LENGTH), LENGTH // 32 * 32
    adapter = LoRARequest("adapter", 1, write_adapter(tmp_path, seed=0))
    for request in ({"salt": "a"}, {"lora_request": adapter}, {}, {}, {"salt": "a"}):
        ask(first, tokens, **request)
    assert first.call(guest_patches.aibrix_hits) == [0, stored]
    ask(other, tokens)
    assert other.call(guest_patches.aibrix_hits) == [0]

    chunks = pool.stats().chunks
    first.call(guest_patches.write_weights)
    for prompt in (tokens, new_prompt(LENGTH)):
        ask(first, prompt)
    assert first.call(guest_patches.aibrix_hits) == [0, 0]
    assert pool.stats().chunks == chunks
