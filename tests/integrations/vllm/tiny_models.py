"""Models and adapters with random weights, small enough to run in milliseconds."""

import itertools
import json
import random

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, models

VOCABULARY = 512
HIDDEN = 128
WINDOW = 96

_seeds = itertools.count(1000)
_COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": HIDDEN,
    "intermediate_size": HIDDEN,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "max_position_embeddings": 4096,
    "rms_norm_eps": 1e-6,
    "dtype": "float32",
}
_LLAMA = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "num_hidden_layers": 2}
_GEMMA = {
    "architectures": ["Gemma2ForCausalLM"],
    "model_type": "gemma2",
    "num_hidden_layers": 4,
    "sliding_window": WINDOW,
    "query_pre_attn_scalar": 64,
    "hidden_activation": "gelu_pytorch_tanh",
}
_PROJECTIONS = [
    *(f"self_attn.{name}_proj" for name in "qkvo"),
    *(f"mlp.{name}_proj" for name in ("gate", "up", "down")),
]


def write_model(folder, *, seed=0, sliding=False):
    """A Llama, or with `sliding` a Gemma 2, in which every other layer has a window."""
    config = _COMMON | (_GEMMA if sliding else _LLAMA)
    generator = torch.Generator().manual_seed(seed)
    norms = ["input_layernorm", "post_attention_layernorm"]
    norms += ["pre_feedforward_layernorm", "post_feedforward_layernorm"] if sliding else []

    def matrix(rows, scale):
        return torch.randn(rows, HIDDEN, generator=generator) * scale

    def norm():  # Gemma adds one to these
        return torch.full([HIDDEN], 0.0 if sliding else 1.0)

    # Small embeddings and large projections make every token depend on the KV before it.
    weights = {"model.embed_tokens.weight": matrix(VOCABULARY, 0.05), "model.norm.weight": norm()}
    if not sliding:
        weights["lm_head.weight"] = matrix(VOCABULARY, 0.2)
    for layer in range(config["num_hidden_layers"]):
        weights |= {f"model.layers.{layer}.{n}.weight": matrix(HIDDEN, 0.12) for n in _PROJECTIONS}
        weights |= {f"model.layers.{layer}.{n}.weight": norm() for n in norms}
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_file(weights, folder / "model.safetensors")
    return str(folder)


def write_servable_model(folder, seed=0):
    """A Llama with a tokenizer, which `vllm serve` needs."""
    write_model(folder, seed=seed)
    words = models.WordLevel({str(token): token for token in range(VOCABULARY)}, unk_token="0")
    Tokenizer(words).save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "PreTrainedTokenizerFast"}')


def write_adapter(folder, *, seed):
    """A LoRA adapter for the Llama, which changes its keys and values."""
    generator = torch.Generator().manual_seed(seed)
    targets = ["k_proj", "v_proj"]
    weights = {
        f"base_model.model.model.layers.{layer}.self_attn.{target}.lora_{half}.weight": (
            torch.randn(shape, generator=generator) * 0.2
        )
        for layer in range(_LLAMA["num_hidden_layers"])
        for target in targets
        for half, shape in (("A", (8, HIDDEN)), ("B", (HIDDEN, 8)))
    }
    folder.mkdir(parents=True, exist_ok=True)
    config = {"peft_type": "LORA", "r": 8, "lora_alpha": 8, "target_modules": targets}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    save_file(weights, folder / "adapter_model.safetensors")
    return str(folder)


def prompt(length, seed):
    """Token ids. For one seed, a shorter prompt is a prefix of a longer one."""
    rng = random.Random(f"prompt {seed}")
    return [rng.randrange(3, VOCABULARY) for _ in range(length)]


def new_prompt(length):
    """A prompt that shares no prefix with any other."""
    return prompt(length, next(_seeds))
