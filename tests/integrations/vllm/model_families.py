"""Tiny random models of other architectures, which transformers writes."""

import torch
import transformers
from safetensors.torch import load_file, save_file
from tiny_models import HIDDEN, VOCABULARY, WINDOW

IMAGE_TOKEN = VOCABULARY - 1
IMAGE_TOKENS = 64  # for one image
IMAGE_PIXELS = 32

_COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": HIDDEN,
    "intermediate_size": HIDDEN,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "max_position_embeddings": 4096,
    "initializer_range": 0.12,  # large enough that every token depends on what came before
}
_SETTINGS = {
    "lfm2": {
        "layer_types": ["conv", "full_attention"],
        "block_auto_adjust_ff_dim": False,
        **dict.fromkeys(["conv_dim", "block_dim", "block_ff_dim"], HIDDEN),
    },
    "granitemoehybrid": {
        "layer_types": ["mamba", "attention"],
        "num_local_experts": 0,
        "shared_intermediate_size": HIDDEN,
        "mamba_n_heads": 4,
        "mamba_d_head": 64,
        "mamba_d_state": 16,
        "mamba_n_groups": 1,
        "mamba_chunk_size": 64,
    },
    "qwen3_5_text": {
        "layer_types": ["linear_attention", "full_attention"],
        "head_dim": 64,
        **dict.fromkeys(["linear_num_key_heads", "linear_num_value_heads"], 2),
        **dict.fromkeys(["linear_key_head_dim", "linear_value_head_dim"], 64),
    },
    "gemma4_text": {
        "num_hidden_layers": 4,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "num_kv_shared_layers": 2,
        "sliding_window": WINDOW,
        "head_dim": 64,
        "global_head_dim": 128,
        "vocab_size_per_layer_input": VOCABULARY,
        "hidden_size_per_layer_input": 16,
    },
    "llama4_text": {
        "head_dim": 64,
        "attention_chunk_size": 128,
        "no_rope_layers": [1, 0],
        "moe_layers": [],
        "interleave_moe_layer_step": 3,
        "intermediate_size_mlp": HIDDEN,
    },
}


def write_family(folder, model_type):
    """A model of one of the types in `_SETTINGS`."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **_COMMON | _SETTINGS[model_type])
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return str(folder)


def write_llava(folder):
    """A Llama with a vision encoder, and the processor that vLLM needs for it."""
    from tokenizers import Tokenizer, models

    torch.manual_seed(0)
    vision = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 1}
    vision |= {"num_hidden_layers": 2, "image_size": IMAGE_PIXELS, "patch_size": 4}
    config = transformers.LlavaConfig(
        text_config=transformers.LlamaConfig(**_COMMON),
        vision_config=transformers.CLIPVisionConfig(**vision),
        image_token_index=IMAGE_TOKEN,
        image_seq_length=IMAGE_TOKENS,
    )
    transformers.LlavaForConditionalGeneration(config).save_pretrained(folder)
    # vLLM expects the names that published checkpoints have.
    weights = load_file(file := folder / "model.safetensors")
    renamed = {
        k.replace("vision_tower.", "vision_tower.vision_model."): v for k, v in weights.items()
    }
    save_file({name: weight.clone() for name, weight in renamed.items()}, file)
    words = {f"w{token}": token for token in range(IMAGE_TOKEN)} | {"<image>": IMAGE_TOKEN}
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer(models.WordLevel(words, "w0")),
        extra_special_tokens={"image_token": "<image>"},
    )
    images = transformers.CLIPImageProcessorPil(
        size={"shortest_edge": IMAGE_PIXELS}, crop_size=IMAGE_PIXELS
    )
    transformers.LlavaProcessor(
        images,
        tokenizer,
        patch_size=4,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
    ).save_pretrained(folder)
    return str(folder)
