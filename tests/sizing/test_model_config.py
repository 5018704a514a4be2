"""Bytes per token come out right for each family of attention."""

import contextlib
import json

import pytest
from click.testing import CliRunner
from hypothesis import given, settings, strategies

from shmcache._sizing.model_config import ModelError, load_config, model_size
from shmcache.cli import main

LLAMA = {
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "hidden_size": 4096,
    "torch_dtype": "bfloat16",
}
MLA = {**LLAMA, "num_hidden_layers": 61, "kv_lora_rank": 512, "qk_rope_head_dim": 64}
GEMMA = {"model_type": "gemma3_text", "num_hidden_layers": 34, "sliding_window": 1024}


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (LLAMA, 131072),
        ({**LLAMA, "num_key_value_heads": None}, 524288),
        ({**LLAMA, "head_dim": 64}, 65536),
        ({**LLAMA, "dtype": "float32"}, 262144),
        ({**LLAMA, "multi_query": True}, 16384),
        ({**LLAMA, "multi_query": True, "new_decoder_architecture": True}, 131072),
        ({**LLAMA, "quantization_config": {"kv_cache_scheme": {"num_bits": 8}}}, 65536),
        ({**LLAMA, "quantization_config": {"quant_method": "fp8"}}, 131072),
        ({**LLAMA, "layer_types": ["linear_attention", "full_attention"] * 16}, 65536),
        ({**LLAMA, "attn_layer_period": 8, "attn_layer_offset": 4}, 16384),
        ({**LLAMA, "num_kv_shared_layers": 16}, 65536),
        ({"n_layer": 12, "n_head": 12, "n_embd": 768}, 36864),
        (MLA, 70272),
        ({**MLA, "index_head_dim": 128}, 70272 + 61 * 132),
        ({"num_hidden_layers": 2, "vision_config": LLAMA, "text_config": MLA}, 70272),
        ({"thinker_config": {"text_config": LLAMA}}, 131072),
        ({"text_config": GEMMA, "torch_dtype": "float32"}, 34 * 4 * 512 * 4),
    ],
)
def test_bytes_per_token(config, expected):
    assert model_size(config).bytes_per_token == expected


@pytest.mark.parametrize(
    ("config", "sliding"),
    [
        ({"text_config": GEMMA}, 29),
        ({**LLAMA, "sliding_window": 4096}, 32),
        ({**LLAMA, "sliding_window": 4096, "use_sliding_window": False}, 0),
        ({**LLAMA, "sliding_window": 4096, "max_window_layers": 28}, 4),
        ({**LLAMA, "sliding_window": 4096, "sliding_window_pattern": "LLLG"}, 24),
    ],
)
def test_sliding_layers_are_told_from_full_ones(config, sliding):
    assert model_size(config).sliding_layers == sliding


@pytest.mark.parametrize("family", ["llama", "mistral", "gemma2", "gemma3_text"])
def test_defaults_that_a_nested_config_omits_match_transformers(family):
    transformers = pytest.importorskip("transformers")
    whole = transformers.AutoConfig.for_model(family).to_dict()
    bare = {"text_config": {"model_type": family}}
    assert model_size(bare).bytes_per_token == model_size(whole).bytes_per_token


def repeated(*parts):
    """For example, repeated(("a", 2), ("b", 1)) is ["a", "a", "b"]."""
    return [item for item, count in parts for _ in range(count)]


def heads(layers, attention, kv, width):
    names = ("num_hidden_layers", "num_attention_heads", "num_key_value_heads", "head_dim")
    return {**dict(zip(names, (layers, attention, kv, width), strict=True)), "dtype": "bfloat16"}


SPARSE = {**MLA, "index_head_dim": 128, "index_n_heads": 64, "index_topk": 2048}
V4 = {
    **heads(43, 64, 1, 512),
    "model_type": "deepseek_v4",
    "index_head_dim": 128,
    "qk_rope_head_dim": 64,
    "sliding_window": 128,
    "compress_ratios": [0, 0, *[4, 128] * 20, 4, 0],
}
# The windows of vLLM's CompressorStateCache, in the layers with each of the two ratios.
V4_STATES = 21 * 8 * (8192 + 2048) + 20 * 128 * 4096
NEMOTRON_NAS = {
    **heads(80, 64, None, 128),
    "block_configs": repeated(
        ({"attention": {"n_heads_in_group": 8, "no_op": False}, "ffn": {"ffn_mult": 2.6}}, 49),
        ({"attention": {"n_heads_in_group": None, "no_op": True}}, 30),
        ({"attention": {"n_heads_in_group": None, "replace_with_linear": True}}, 1),
    ),
}
KIMI = {
    **MLA,
    "num_hidden_layers": 93,
    "linear_attn_config": {
        "full_attn_layers": [*range(4, 93, 4), 93],
        "kda_layers": [layer for layer in range(1, 93) if layer % 4],
        "num_heads": 96,
        "head_dim": 128,
        "short_conv_kernel_size": 4,
    },
}
MIMO = {
    **heads(48, 64, 4, 192),
    "model_type": "mimo_v2_flash",
    "v_head_dim": 128,
    "swa_num_key_value_heads": 8,
    "hybrid_layer_pattern": repeated((0, 9), (1, 39)),
}
GEMMA4 = {
    **heads(30, 16, 8, 256),
    "model_type": "gemma4_text",
    "sliding_window": 1024,
    "attention_k_eq_v": True,
    "global_head_dim": 512,
    "num_global_key_value_heads": 2,
    "layer_types": repeated(("sliding_attention", 5), ("full_attention", 1)) * 5,
}
M3_INDEX = {"sparse_index_dim": 128, "sparse_attention_freq": repeated((0, 3), (1, 57))}
NEMOTRON_H = {
    **heads(None, 32, 2, 128),
    "model_type": "nemotron_h",
    "mamba_num_heads": 64,
    "mamba_head_dim": 64,
    "n_groups": 8,
    "ssm_state_size": 128,
    "conv_kernel": 4,
    "expand": 2,
}
QWEN3_NEXT = {
    **heads(48, 16, 2, 256),
    "full_attention_interval": 4,
    "linear_conv_kernel_dim": 4,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}
PUBLISHED = {
    "Llama-3.3-Nemotron-Super-49B": (NEMOTRON_NAS, None, 200_704),
    "Kimi-K3": (KIMI, None, 27_648),
    "DeepSeek-V4-Flash": (V4, None, 28_962 + V4_STATES // 128),
    "MiMo-V2-Flash": (MIMO, None, 222_720),
    "Gemma-4-26B": ({"text_config": GEMMA4}, None, 225_280),
    "MiniMax-M3": ({**heads(60, 64, 4, 128), "sparse_attention_config": M3_INDEX}, None, 137_472),
    "GLM-5.2": (
        {**SPARSE, "num_hidden_layers": 78, "index_topk_freq": 4, "index_skip_topk_offset": 3},
        None,
        92_628,
    ),
    "DeepSeek-V3.2": (SPARSE, "fp8", 48_068),
    "Nemotron-3-Ultra": (
        {
            **NEMOTRON_H,
            "layers_block_type": repeated(("mamba", 48), ("moe", 48), ("attention", 12)),
        },
        None,
        12_288,
    ),
}


@pytest.mark.parametrize("name", PUBLISHED)
def test_shapes_of_published_models_give_what_vllm_allocates(name):
    config, dtype, expected = PUBLISHED[name]
    assert model_size(config, dtype, chunk_tokens=128).bytes_per_token == expected


GPT_OSS = {**heads(36, 64, 8, 64), "model_type": "gpt_oss", "sliding_window": 128}


@pytest.mark.parametrize(
    ("config", "chunk_tokens", "expected"),
    [
        (GPT_OSS, 256, 18 * 2048 + 18 * 1024),
        (GPT_OSS, 1024, 18 * 2048 + 18 * 256),
        (GPT_OSS, 64, 36 * 2048),
        ({**GPT_OSS, "sliding_window": 129}, 256, 18 * 2048 + 18 * 8 * 144),
        ({**GPT_OSS, "sliding_window": None, "attention_chunk_size": 128}, 256, 36 * 2048),
        (V4, 256, 28_962 - 43 * 584 // 2 + V4_STATES // 256),
    ],
)
def test_a_short_window_counts_only_at_the_end_of_each_chunk(config, chunk_tokens, expected):
    assert model_size(config, chunk_tokens=chunk_tokens).bytes_per_token == expected


def test_a_tail_is_a_whole_chunk_with_its_state():
    assert model_size(GPT_OSS).tail_bytes == 256 * 36 * 2048
    assert model_size(V4).tail_bytes == 0
    nemotron = {**NEMOTRON_H, "hybrid_override_pattern": "ME" * 23 + "*" * 6}
    for size, block in ((model_size(QWEN3_NEXT), 544), (model_size(nemotron), 2096)):
        assert size.tail_bytes == block * size.bytes_per_token + size.checkpoint_bytes


@pytest.mark.parametrize(
    "field",
    [
        {"kv_merge_ratio": 0.5},
        {"share_attention": True},
        {"attention_kind": "novel"},
        {"total_ut_steps": 4},
        {"novel_pattern": [0, 1] * 16},
        {"novel_config": {"rank": 8}},
        {"kv_embedding_size": 64},
        {"compress_ratios": [4] * 32},
        {"swa_num_key_value_heads": 2},
        {"global_head_dim": 512},
        {"index_head_dim": 128},
        {"mamba_d_state": 16},
    ],
    ids=str,
)
def test_a_field_that_may_change_the_kv_gives_no_number_unless_it_is_waived(field):
    (name,) = field
    for config in (
        {**LLAMA, **field},
        {"text_config": {**LLAMA, **field}},
        {**LLAMA, "per_layer_config": {"03": field}},
    ):
        with pytest.raises(ModelError, match=f"cannot know .* {name}"):
            model_size(config)
        waived = model_size(config, ignored=[name])
        assert waived.bytes_per_token == 131072
        assert name in waived.notes[-1]


def test_fields_about_other_things_do_not_stand_in_the_way():
    others = {"trained_by": "someone", "is_llama_config": True, "novel_router_size": 7}
    others |= {"image_token_id": 9, "novel_dropout": 0.1, "kv_novelty": None, "use_novel_kv": False}
    assert model_size({**LLAMA, **others}).bytes_per_token == 131072


@pytest.mark.parametrize(
    ("config", "ranks", "mebibytes"),
    [
        (QWEN3_NEXT, 1, 37.7),
        (QWEN3_NEXT, 8, 37.7),
        ({**QWEN3_NEXT, "num_hidden_layers": 40, "mamba_ssm_dtype": "float32"}, 1, 61.4),
        ({**NEMOTRON_H, "hybrid_override_pattern": "ME" * 23 + "*" * 6}, 1, 46.8),
        ({**NEMOTRON_H, "hybrid_override_pattern": "ME" * 23 + "*" * 6}, 16, 47.1),
        (LLAMA, 1, 0),
    ],
)
def test_a_checkpoint_holds_the_state_of_every_recurrent_layer(config, ranks, mebibytes):
    assert round(model_size(config, ranks=ranks).checkpoint_bytes / 2**20, 1) == mebibytes


def test_state_of_an_unknown_size_is_said_to_be_so():
    size = model_size({**LLAMA, "layer_types": ["linear_attention", "full_attention"] * 16})
    assert (size.state_layers, size.checkpoint_bytes) == (16, None)
    assert "cannot be known" in size.notes[0]


@pytest.mark.parametrize(
    ("config", "ranks", "each", "repeats"),
    [(LLAMA, 4, 32768, False), (LLAMA, 16, 16384, True), (MLA, 8, 70272, True)],
)
def test_kv_that_several_ranks_hold_is_counted_once(config, ranks, each, repeats):
    size = model_size(config, ranks=ranks)
    assert size.bytes_per_token == model_size(config).bytes_per_token
    assert size.rank_bytes_per_token == each
    assert any(f"{each * ranks:,} bytes" in note for note in size.notes) == repeats
    with pytest.raises(ModelError, match="cannot be divided among 3 ranks"):
        model_size(config, ranks=3)


def test_the_command_counts_checkpoints_and_ranks(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({**QWEN3_NEXT, "novel": 3}))

    def run(*flags):
        return CliRunner().invoke(main, ["size", str(tmp_path), "--size", "64GiB", *flags])

    assert run().exit_code == 1
    flags = ["--ignore-field", "novel", "--tensor-parallel-size", "2"]
    assert "37.7 MiB per checkpoint of 36 recurrent layers" in run(*flags).output
    report = json.loads(run(*flags, "--checkpoint-tokens", "1024", "--json").output)
    assert (report["bytes_per_token"], report["rank_bytes_per_token"]) == (24576, 12288)
    room = (64 << 30) / (24576 + report["checkpoint_bytes"] / 1024 + report["tail_bytes"] / 8192)
    assert 0.99 * room < report["pools"][0]["tokens"] <= room


def test_the_kv_dtype_is_also_read_from_the_file_beside_the_config(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA))
    for algorithm, expected in (("FP8", 65536), (None, 131072), ("NVFP4", None)):
        settings = {"quantization": {"quant_algo": "FP8", "kv_cache_quant_algo": algorithm}}
        (tmp_path / "hf_quant_config.json").write_text(json.dumps(settings))
        config = load_config(str(tmp_path))
        assert model_size(config, "bf16").bytes_per_token == 131072
        if expected is None:
            with pytest.raises(ModelError, match="NVFP4"):
                model_size(config)
        else:
            assert model_size(config).bytes_per_token == expected


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(strategies.data())
def test_a_damaged_field_gives_a_message_or_a_number(data):
    config = data.draw(strategies.sampled_from([config for config, _, _ in PUBLISHED.values()]))
    config = dict(config.get("text_config", config))
    junk = [None, 0, 3, -1, 1.5, True, "", "x", [], [[]], [{}], ["x"], {}, {"x": 1}, {"1": 1}]
    name = data.draw(strategies.sampled_from([*config, "per_layer_config", "quantization_config"]))
    config[name] = data.draw(strategies.sampled_from(junk))
    with contextlib.suppress(ModelError):
        assert model_size(config).bytes_per_token > 0


@pytest.mark.parametrize("path", ["~nosuchuser/config.json", "a/" * 3000, "x" * 300 + "/y/z"])
def test_a_path_that_leads_nowhere_gives_a_message(path):
    with pytest.raises(ModelError, match="does not exist"):
        load_config(path)


def test_kv_dtype_overrides_the_config():
    assert model_size(LLAMA, "fp8_e4m3").bytes_per_token == 65536
    with pytest.raises(ValueError, match="choose from"):
        model_size(LLAMA, "int3")


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"peft_type": "LORA"}, "num_hidden_layers"),
        ({**LLAMA, "num_hidden_layers": "32"}, "positive integer"),
        ({**LLAMA, "layer_types": ["novel"]}, "novel"),
        ({**LLAMA, "layer_types": ["mamba"]}, "no attention"),
        ({**LLAMA, "is_encoder_decoder": True}, "encoder-decoder"),
    ],
)
def test_config_that_cannot_be_sized_says_why(config, cause):
    with pytest.raises(ModelError, match=cause):
        model_size(config)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_config_is_read_from_a_file_or_its_folder(tmp_path, encoding):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA), encoding=encoding)
    assert load_config(str(tmp_path)) == load_config(str(tmp_path / "config.json")) == LLAMA


def test_unreadable_config_says_why(tmp_path):
    (tmp_path / "weights").write_bytes(b"\x80\x02junk")
    for name, cause in (("weights", "not JSON"), ("", "cannot read"), ("gone", "does not exist")):
        with pytest.raises(ModelError, match=cause):
            load_config(str(tmp_path / name))
