"""Bytes per token come out right for each family of attention."""

import json

import pytest

from shmcache._sizing.model_config import ModelError, load_config, model_size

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
