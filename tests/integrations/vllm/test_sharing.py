"""Engines and requests share KV exactly when nothing that decides its bytes differs."""

import copy
import dataclasses
import os
import re
import shutil
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import simulation
import torch
import vllm
from daemons import invoke
from huggingface_hub import ResolvedRevision
from simulated_groups import SINCE_0_36
from simulation import CHUNK, Shape, warning_in
from support import eventually
from tiny_models import prompt, write_model
from vllm.config import (
    AttentionConfig,
    CacheConfig,
    LoRAConfig,
    ModelConfig,
    MultiModalConfig,
    SpeculativeConfig,
)
from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange
from vllm.v1.request import Request

from shmcache.integrations._common import hashing
from shmcache.integrations._common.live_weights import checksum
from shmcache.integrations._common.weights import Weights
from shmcache.integrations.vllm import _internals
from shmcache.integrations.vllm._identity import settings
from shmcache.integrations.vllm._keys import Digests

TOKENS = prompt(4 * CHUNK + 1, "sharing")
ALL = 4 * CHUNK


def setting(path, value):
    def change(config):
        *owners, name = path.split(".")
        for owner in owners:
            config = getattr(config, owner)
        setattr(config, name, value)

    return {"change": change}


def layer(backend="FLASH_ATTN", scale=1.0):
    layer = torch.nn.Module()
    layer.get_attn_backend = lambda: SimpleNamespace(get_name=lambda: backend)
    layer._k_scale = torch.tensor(scale)
    return setting("compilation_config.static_forward_context", {"0.0.0": layer})


def with_a_new_setting(value):
    """As in a later version of vLLM."""
    kind = dataclasses.make_dataclass("Later", [("novel", int, 0)], bases=(CacheConfig,))

    def change(config):
        config.cache_config.__class__, config.cache_config.novel = kind, value

    return {"change": change}


def fields_of(engine):
    name = engine.side.connection.namespace
    return next(space.fields for space in engine.cache.stats().namespaces if space.name == name)


def fields_that_differ(one, other):
    return {name for name, _ in fields_of(one).items() ^ fields_of(other).items()}


@pytest.mark.parametrize(
    ("field", "before", "after"),
    [
        ("weights_version", {}, {"options": {"weights_version": "2"}}),
        ("chunk_tokens", {}, {"options": {"chunk_tokens": 2 * CHUNK}}),
        ("config", {}, {"hf_overrides": {"rms_norm_eps": 1e-5}}),
        ("config", {}, setting("model_config.disable_sliding_window", True)),
        ("loader", {}, {"load_format": "dummy"}),
        ("loader", {"load_format": "dummy"}, {"load_format": "dummy", "seed": 5}),
        ("dtype", {}, {"dtype": "bfloat16"}),
        ("kv_dtype", {}, setting("cache_config.cache_dtype", "fp8")),
        ("quantization", {}, setting("model_config.quantization", "fp8")),
        ("attention", {}, setting("attention_config.flash_attn_version", 3)),
        ("kv_scales", layer(), layer(scale=0.5)),
        ("backend", layer(), layer(backend="FLASHINFER")),
        ("layout", {}, {"shape": Shape(layout="LBNHC")}),
        ("block_size", {}, {"shape": Shape(block=8)}),
        ("pages", {}, {"shape": Shape(mla=True)}),
        ("parallel", {}, {"shape": Shape(tp=2)}),
        ("parallel", {}, {"shape": Shape(pp=2)}),
        ("weights", {}, {"options": {"weights_id": "one"}}),
        ("format", {}, {"options": {"engine_version": "0.1"}}),
        ("additional_config", {}, {"additional_config": {"fused": True}}),
        ("kv_sharing_fast_prefill", {}, setting("cache_config.kv_sharing_fast_prefill", True)),
        ("linear_backend", {}, setting("kernel_config.linear_backend", "marlin")),
        ("worker_cls", {}, setting("parallel_config.worker_cls", "mine.Worker")),
        ("novel", with_a_new_setting(0), with_a_new_setting(1)),
    ],
)
def test_one_changed_field_is_a_miss_and_stats_name_it(simulate, field, before, after):
    first, second = simulate(**before), simulate(**after)
    assert (first.run(TOKENS), second.run(TOKENS), first.run(TOKENS)) == (0, 0, ALL)
    assert field in fields_that_differ(first, second)


def test_a_variable_counts_unless_it_is_at_its_default_or_known_not_to_matter(
    simulate, monkeypatch
):
    first = simulate()
    first.run(TOKENS)
    monkeypatch.setenv("VLLM_ENGINE_READY_TIMEOUT_S", "77")
    monkeypatch.setenv("VLLM_FLOAT32_MATMUL_PRECISION", "highest")
    assert simulate().run(TOKENS) == ALL
    monkeypatch.setenv("VLLM_FLOAT32_MATMUL_PRECISION", "medium")
    assert (second := simulate()).run(TOKENS) == 0
    assert fields_that_differ(first, second) >= {"VLLM_FLOAT32_MATMUL_PRECISION"}


def test_stats_and_doctor_say_why_two_engines_do_not_share(simulate, pool_name):
    simulate(), simulate(dtype="bfloat16")
    simulate(**setting("model_config.model_weights", "s3://bucket/model"))
    for command in ("stats", "doctor"):
        output = " ".join(invoke(command, "--pool", pool_name).output.split())
        assert re.search(r"dtype: torch.(bfloat16|float32), not torch.", output), output
        assert "neither local files nor a Hub commit" in output
        assert "format" not in re.findall(r"differs from \S+ in (\w+)", output)


def test_the_settings_that_the_fingerprint_reads_by_name_exist_in_this_vllm():
    for kind, names in (
        (ModelConfig, settings.MODEL),
        (MultiModalConfig, settings.MULTIMODAL),
        (AttentionConfig, settings.ATTENTION),
        (SpeculativeConfig, settings.DRAFTER),
        (LoRAConfig, settings.LORA),
    ):
        assert not set(names) - {field.name for field in dataclasses.fields(kind)}


def test_settings_that_leave_the_bytes_alone_leave_the_namespace_alone(simulate, llama, tmp_path):
    moved = Path(shutil.copytree(llama, tmp_path / "another name"))
    (moved / "README.md").write_text("A copy, with other times.")
    time.sleep(0.02)
    simulate().run(TOKENS)
    twin = simulate(
        Shape(blocks=99, step_tokens=11, max_tokens=100, async_scheduling=True),
        {"synchronous": True, "staging_size": "8MiB"},
        model=str(moved),
        seed=9,
        load_format="safetensors",
        trust_remote_code=True,
        gpu_memory_utilization=0.5,
        served_model_name="another",
        prefix_caching_hash_algo="sha256_cbor",
        enable_lora=True,
    )
    assert twin.run(TOKENS) == ALL


@pytest.mark.skipif(not SINCE_0_36, reason="needs vLLM 0.36")
def test_the_settings_that_vllm_0_36_added_count_only_if_they_change_kv(simulate):
    from vllm.config.model_share import ModelShareConfig

    simulate().run(TOKENS)
    for harmless in (
        setting("load_config.release_weight_page_cache", True),
        setting("parallel_config.all2all_timeout_seconds", 5),
        setting("kernel_config.deepep_v2_do_expand", True),
        setting("model_share_config", ModelShareConfig(token="a secret")),
    ):
        assert simulate(**harmless).run(TOKENS) == ALL
    copied = setting("model_share_config", ModelShareConfig(peers=["127.0.0.1:1"]))
    assert [simulate(**copied).run(TOKENS) for _ in range(2)] == [0, 0]


def test_reading_a_variables_default_leaves_the_environment_alone(monkeypatch):
    monkeypatch.setenv("VLLM_FLOAT32_MATMUL_PRECISION", "medium")
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "0")
    with monkeypatch.context() as patch:
        for call in ("putenv", "unsetenv"):
            patch.setattr(os, call, lambda *_: pytest.fail("other threads would see this"))
        assert settings.changed_variables() == {"VLLM_FLOAT32_MATMUL_PRECISION": "medium"}


def test_the_length_limit_counts_where_rope_depends_on_it(simulate):
    rope = setting("model_config.hf_config.rope_parameters", {"rope_type": "longrope"})
    simulate(Shape(max_tokens=100), **rope).run(TOKENS)
    assert simulate(Shape(max_tokens=200), **rope).run(TOKENS) == 0


def test_one_byte_changed_under_the_same_path_and_time_is_a_miss(simulate, tmp_path):
    model = write_model(tmp_path)
    simulate(model=model).run(TOKENS)
    assert simulate(model=model).run(TOKENS) == ALL
    file = tmp_path / "model.safetensors"
    status, content = file.stat(), bytearray(file.read_bytes())
    content[9999] ^= 1
    file.write_bytes(content)
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert simulate(model=model).run(TOKENS) == 0


def test_weights_that_change_while_an_engine_starts_are_shared_with_nobody(simulate, tmp_path):
    def replace(config):
        time.sleep(0.02)
        write_model(tmp_path, seed=1)

    model = write_model(tmp_path)
    simulate(model=model, change=replace).run(TOKENS)
    assert simulate(model=model).run(TOKENS) == 0


def test_a_link_that_moves_while_an_engine_starts_is_not_taken_for_its_weights(simulate, tmp_path):
    def move(config):
        time.sleep(0.02)
        live.unlink()
        live.symlink_to("v2")

    for seed in (1, 2):
        write_model(tmp_path / f"v{seed}", seed=seed)
    (live := tmp_path / "live").symlink_to("v1")
    engine = simulate(model=str(live), change=move)
    assert [engine.run(TOKENS), engine.run(TOKENS)] == [0, ALL]
    assert f"{live} changed" in fields_of(engine)["_warning"]
    assert simulate(model=str(live)).run(TOKENS, variant=2) == 0


def test_an_engine_serves_while_it_hashes_and_shares_from_its_next_request_on(
    simulate, llama, tmp_path, monkeypatch
):
    simulate().run(TOKENS)
    go_on, hash_file = threading.Event(), hashing._hash_file
    monkeypatch.setattr(hashing, "_hash_file", lambda *given: go_on.wait() and hash_file(*given))
    monkeypatch.setattr(Weights, "start_up_wait", lambda _: 0)
    assert simulate().run(TOKENS) == ALL  # The pool remembers the digest of these very files.

    elsewhere = shutil.copytree(llama, tmp_path / "copy")
    time.sleep(0.02)
    engine, other = simulate(model=str(elsewhere)), prompt(ALL + 1, "meanwhile")
    assert [engine.run(other), engine.run(other)] == [0, 0]
    go_on.set()
    eventually(engine.workers[0].side.identity.loaded)
    time.sleep(0.3)  # The engine is idle, so its scheduler does not hear of it.
    assert [engine.run(TOKENS), engine.run(other), engine.run(other)] == [ALL, 0, ALL]


def test_ranks_that_loaded_different_weights_share_with_nobody(simulate, tmp_path):
    other = write_model(tmp_path, seed=1)

    class OnItsOwnCopy(simulation.Worker):
        def connect(self, config, kv_config):
            if self.rank:
                config.model_config = copy.copy(config.model_config)
                config.model_config.model = other
            return super().connect(config, kv_config)

    simulate(Shape(tp=2)).run(TOKENS)
    engine = simulate(Shape(tp=2), worker=OnItsOwnCopy)
    assert engine.run(TOKENS) == 0
    assert "different weights" in fields_of(engine)["_warning"]


def test_weights_that_are_named_outright_share_from_any_address(simulate):
    def hit(name, address):
        remote = setting("model_config.model_weights", address)
        return simulate(options={"weights_id": name}, **remote).run(TOKENS)

    assert (hit("1.1", "s3://one/a"), hit("1.1", "gs://two/b"), hit("1.10", "s3://one/a")) == (
        0,
        ALL,
        0,
    )


def test_a_reset_leaves_weights_of_another_name_alone(simulate):
    first, second = (
        simulate(options={"weights_id": name, "clear_on_reset": True}) for name in ("one", "two")
    )
    first.run(TOKENS)
    assert second.scheduler.reset_prefix_cache(reset_connector=True)
    assert first.run(TOKENS) == ALL


def test_the_checksum_sees_any_change_of_a_bit_or_of_order():
    tensors = [
        torch.randn(1500, 1500).to(torch.bfloat16).t(),
        torch.tensor(0.5),
        torch.ones(3, dtype=torch.float8_e4m3fn),
        torch.arange(8, dtype=torch.int16)[1:5],
    ]
    seen = {checksum(tensors)}
    assert checksum([tensor.clone() for tensor in tensors]) in seen
    tensors[0][-1, -1] *= -1
    seen.add(checksum(tensors))
    tensors[0][[0, 1]] = tensors[0][[1, 0]]
    seen.add(checksum(tensors))
    tensors[2][2] = 2
    assert len(seen | {checksum(tensors), checksum(tensors[::-1])}) == 5


def test_versions_of_vllm_share_only_when_told_to(simulate, monkeypatch):
    simulate().run(TOKENS)
    earlier, release = vllm.__version__, _internals.version()
    for module in (_internals, _internals.blocks):  # Its insides stay as they are.
        monkeypatch.setattr(module, "version", lambda: release)
    monkeypatch.setattr(vllm, "__version__", "9.0.0")
    assert simulate(options={"engine_version": earlier}).run(TOKENS) == ALL
    assert simulate().run(TOKENS) == 0


def test_a_users_own_choice_against_prefix_caching_keeps_the_pool(simulate):
    engine = simulate(Shape(prefix_caching=False))
    assert [engine.run(TOKENS), engine.run(TOKENS)] == [0, ALL]


@pytest.mark.parametrize(
    "cause", ["MLA on this processor", "FLASHINFER under VLLM_BATCH_INVARIANT"]
)
def test_nothing_is_reused_where_vllm_forbids_it(simulate, cache, pool_name, monkeypatch, cause):
    def change(config):
        if cause.startswith("MLA"):
            monkeypatch.setattr(ModelConfig, "use_mla", True)
            config.scheduler_config.enable_chunked_prefill = False
        else:
            monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
            layer("FLASHINFER")["change"](config)

    engine = simulate(Shape(prefix_caching=False), {"size": None}, change=change)
    assert [engine.run(TOKENS), engine.run(TOKENS)] == [0, 0]
    assert cache.stats().chunks == 0
    assert cause in warning_in(pool_name)


def test_vllm_turns_prefix_caching_off_only_in_places_that_have_been_reviewed():
    """Each new one needs a condition in `reuse_obstacle`, or a refusal."""
    root = Path(vllm.__file__).parent
    folders = ("config", "engine", "platforms", "v1", "model_executor/layers")
    files = [root / "model_executor/models/config.py"]
    files += [file for folder in folders for file in (root / folder).rglob("*.py")]
    found = sum(file.read_text().count("enable_prefix_caching = False") for file in files)
    assert found == {"0.33": 7, "0.34": 7, "0.35": 9, "0.36": 11}.get(vllm.__version__[:4], 11)


def test_a_hub_model_is_known_by_its_commit_not_its_branch(simulate):
    def at(commit):
        def change(config):
            config.model_config.model = "someone/model"
            config.model_config.revision = ResolvedRevision(commit * 40, "main")

        return simulate(change=change).run(TOKENS)

    assert (at("a"), at("b"), at("a")) == (0, 0, ALL)


def test_weights_out_of_reach_are_shared_only_under_a_weights_version(simulate):
    remote = setting("model_config.model_weights", "s3://bucket/model")
    for options, hit in (({}, 0), ({"weights_version": "1"}, ALL)):
        simulate(options=options, **remote).run(TOKENS)
        assert simulate(options=options, **remote).run(TOKENS) == hit


def test_another_drafter_is_a_miss(simulate, tmp_path):
    drafters = [write_model(tmp_path / str(seed), seed=seed) for seed in (1, 2)]

    def hit(drafter):
        settings = {"method": "draft_model", "model": drafter, "num_speculative_tokens": 2}
        return simulate(speculative_config=settings).run(TOKENS)

    assert [hit(drafter) for drafter in (*drafters, drafters[0])] == [0, 0, ALL]


def digests(tokens=TOKENS, lookahead=0, **extras):
    request = Request("r", list(tokens), simulation.SamplingParams(), None, **extras)
    return Digests(request, CHUNK, lookahead, "").get(0, 99)


def shared(one, other):
    return sum(a == b for a, b in zip(one, other, strict=False))


def image(name, offset):
    place = PlaceholderRange(offset=offset, length=5)
    return {"mm_features": [MultiModalFeatureSpec(None, "image", name, place)]}


def test_an_image_changes_the_keys_from_its_first_token_on():
    cat = digests(**image("cat", 14))
    assert cat == digests(**image("cat", 14))
    for other in ({}, image("dog", 14), image("cat", 15)):
        assert shared(cat, digests(**other)) == 1


def test_an_embedding_changes_the_keys_from_its_position_on():
    embeddings = torch.rand(len(TOKENS), 4).to(torch.bfloat16)
    before = digests(prompt_embeds=embeddings)
    embeddings[2 * CHUNK, 0] += 1
    assert shared(before, digests(prompt_embeds=embeddings)) == 2


def test_with_a_drafter_a_key_covers_the_token_that_it_reads_ahead():
    other = [*TOKENS[: 2 * CHUNK], 1, *TOKENS[2 * CHUNK + 1 :]]
    assert shared(digests(lookahead=1), digests(other, lookahead=1)) == 1
    assert len(digests(TOKENS[:ALL], lookahead=1)) == 3


def test_keys_are_the_same_in_every_release_of_this_format():
    (digest,) = digests(range(CHUNK), cache_salt="salt")
    assert digest.hex() == "2c0a9c4c3029f48ecfe630fb405c84cef582e3436ac3b2901441804b"
