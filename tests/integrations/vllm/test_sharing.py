"""Engines and requests share KV exactly when nothing that decides its bytes differs."""

import dataclasses
import os
import shutil
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import simulation
import torch
from huggingface_hub import ResolvedRevision
from simulation import CHUNK, Shape
from tiny_models import prompt, write_adapter, write_model
from vllm.config import (
    AttentionConfig,
    LoRAConfig,
    ModelConfig,
    MultiModalConfig,
    SpeculativeConfig,
)
from vllm.lora.request import LoRARequest
from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange
from vllm.v1.request import Request

from shmcache.integrations.vllm._identity import fingerprint, weights
from shmcache.integrations.vllm._keys import Digests
from shmcache.integrations.vllm._scheduler import scheduler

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
    kind = SimpleNamespace(get_name=lambda: backend)
    fake = SimpleNamespace(get_attn_backend=lambda: kind, _k_scale=torch.tensor(scale))
    return setting("compilation_config.static_forward_context", {"0.0.0": fake})


def fields_that_differ(one, other):
    spaces = {s["name"]: s for s in one.side._link.cache().stats().as_dict()["namespaces"]}
    first, second = (spaces[sim.side.namespace]["fields"] for sim in (one, other))
    return {name for name in first if first[name] != second[name]}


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
    ],
)
def test_one_changed_field_is_a_miss_and_stats_name_it(simulate, field, before, after):
    first, second = simulate(**before), simulate(**after)
    assert (first.run(TOKENS), second.run(TOKENS), first.run(TOKENS)) == (0, 0, ALL)
    assert field in fields_that_differ(first, second)


def test_the_settings_that_the_fingerprint_reads_by_name_exist_in_this_vllm():
    for kind, names in (
        (ModelConfig, fingerprint._MODEL),
        (MultiModalConfig, fingerprint._MULTIMODAL),
        (AttentionConfig, fingerprint._ATTENTION),
        (SpeculativeConfig, fingerprint._DRAFTER),
        (LoRAConfig, scheduler._LORA_SETTINGS),
    ):
        assert not set(names) - {field.name for field in dataclasses.fields(kind)}


def test_settings_that_leave_the_bytes_alone_leave_the_namespace_alone(simulate, llama, tmp_path):
    moved = Path(shutil.copytree(llama, tmp_path / "llama"))
    (moved / "README.md").write_text("A copy, with other times.")
    time.sleep(0.02)
    simulate().run(TOKENS)
    twin = simulate(
        Shape(blocks=99, step_tokens=11, max_tokens=100, async_scheduling=True),
        {"synchronous": True, "staging_size": "8MiB"},
        model=str(moved),
        seed=9,
        served_model_name="another",
        prefix_caching_hash_algo="sha256_cbor",
        enable_lora=True,
    )
    assert twin.run(TOKENS) == ALL


def test_the_length_limit_counts_where_rope_depends_on_it(simulate):
    rope = setting("model_config.hf_config.rope_parameters", {"rope_type": "longrope"})
    simulate(Shape(max_tokens=100), **rope).run(TOKENS)
    assert simulate(Shape(max_tokens=200), **rope).run(TOKENS) == 0


@pytest.mark.parametrize("read_limit", [weights.MODEL_READ_LIMIT, 0], ids=["small", "huge"])
def test_one_byte_changed_under_the_same_path_and_time_is_a_miss(
    simulate, tmp_path, monkeypatch, read_limit
):
    monkeypatch.setattr(weights, "MODEL_READ_LIMIT", read_limit)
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


def test_an_engine_whose_weights_can_be_replaced_shares_with_nobody(simulate):
    live = setting("weight_transfer_config", object())
    simulate(**live).run(TOKENS)
    assert simulate(**live).run(TOKENS) == 0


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


@pytest.fixture
def lora_engine(simulate):
    def start():
        time.sleep(0.02)  # files' times are coarse
        sim = simulate(**setting("lora_config", LoRAConfig(max_loras=4)))
        time.sleep(0.02)
        return sim

    return start


def adapter(folder, number, version):
    return {"lora_request": LoRARequest("tuned", number, str(folder)), "variant": version}


def test_an_adapter_number_that_stood_for_two_sets_of_weights_is_not_cached(lora_engine, tmp_path):
    write_adapter(tmp_path, seed=1)
    sim = lora_engine()
    assert [sim.run(TOKENS, **adapter(tmp_path, 1, 1)) for _ in range(2)] == [0, ALL]
    write_adapter(tmp_path, seed=2)  # the workers keep the old weights
    assert [sim.run(TOKENS, **adapter(tmp_path, 1, 1)) for _ in range(2)] == [0, 0]
    assert [lora_engine().run(TOKENS, **adapter(tmp_path, 1, 2)) for _ in range(2)] == [0, ALL]


def test_an_adapter_written_since_the_start_is_cached_but_not_shared(lora_engine, tmp_path):
    write_adapter(tmp_path, seed=1)
    sim = lora_engine()  # its workers load that as number 1, before any request
    write_adapter(tmp_path, seed=2)
    assert [sim.run(TOKENS, **adapter(tmp_path, 1, 1)) for _ in range(2)] == [0, ALL]
    assert sim.run(TOKENS, **adapter(tmp_path, 2, 2)) == 0
    assert lora_engine().run(TOKENS, **adapter(tmp_path, 1, 2)) == 0


def test_a_local_hit_on_an_adapters_old_weights_is_not_saved_for_the_new(lora_engine, tmp_path):
    sim = lora_engine()
    for number in (1, 2):  # vLLM's prefix cache serves the second request the first one's KV
        write_adapter(tmp_path, seed=number)
        sim.add(TOKENS, **adapter(tmp_path, number, 1))
        sim.drain()
    assert sim.run(TOKENS, **adapter(tmp_path, 2, 2)) == 0


def test_an_adapter_replaced_during_a_request_ends_its_saves(lora_engine, tmp_path):
    write_adapter(tmp_path, seed=1)
    sim = lora_engine()
    chat = sim.add(TOKENS, 20, **adapter(tmp_path, 1, 1))
    sim.step(release=9)
    write_adapter(tmp_path, seed=2)
    sim.drain()
    write_adapter(tmp_path, seed=1)
    assert lora_engine().run(chat, **adapter(tmp_path, 1, 1)) == ALL
